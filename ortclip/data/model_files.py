"""Finds a model by path, folder or hub name, with the settings that lie beside it. None of them is code."""

import glob
import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ortclip.data.options import data_extra
from ortclip.errors import Error, first_line, listing
from ortclip.files import PathLike, as_path, existing_file
from ortclip.frontends import ort_training
from ortclip.frontends.encoder_decoder import PART_NAMES, parts_in
from ortclip.frontends.layout import MODULES, RESULTS, SETTINGS, files_in
from ortclip.frontends.layout import ModelFiles as ModelFiles
from ortclip.frontends.layout import beside as beside

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext", ".json", ".safetensors")
_USUAL_NAMES = ("model.onnx", "onnx/model.onnx")
# Optimum's name for the task of each kind of architecture. It cannot tell that of a local folder by itself.
_EXPORT_TASKS = {
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "CausalLM|LMHeadModel": "text-generation-with-past",
    "ForCTC": "automatic-speech-recognition",
    "(Wav2Vec2|Hubert|WavLM)ForSequenceClassification|ForAudioClassification": "audio-classification",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "VisionEncoderDecoder": "image-to-text-with-past",
    ".": "feature-extraction",
}


def is_hub_name(given: PathLike) -> bool:
    """OWNER/NAME, unless it could be meant as a path."""
    path = as_path(given)
    named = bool(_HUB_NAME.fullmatch(os.fspath(given))) and path.suffix.lower() not in _FILE_SUFFIXES
    return named and not os.path.exists(path.parent)


def find_model(given: PathLike, file: str | None = None) -> Path:
    """`file` chooses among the models of a folder or a repository.

    The result is a folder if several files are one model: an encoder and its decoder, or onnxruntime-training's.
    """
    if is_hub_name(given):
        return _download(os.fspath(given), file)
    path = as_path(given)
    if not os.path.isdir(path):
        if file is not None:
            raise Error(f"{path}: is no folder, so model_file does not apply.")
        return existing_file(path)
    if file is None and holds_training_artifacts(path):
        return path
    found = list(files_in(path, ["*.onnx"]) or files_in(path, ["*.ort"]))
    if file is None and parts_in(path) and not any(name in found for name in _USUAL_NAMES):
        return path
    return existing_file(path / (file or _chosen(path, found, beside(path))))


def find_settings(given: PathLike) -> ModelFiles:
    """Of a folder, a file in it, or a hub name."""
    if is_hub_name(given):
        return ModelFiles((_snapshot(os.fspath(given), list(SETTINGS)),))
    path = as_path(given)
    return beside(path if os.path.isdir(path) else existing_file(path))


def holds_training_artifacts(folder: Path) -> bool:
    try:
        return ort_training.model_in(folder) != folder
    except Error:
        return False


def _chosen(place: object, models: list[str], files: ModelFiles) -> str:
    own = [name for name in models if not name.endswith(RESULTS)]
    if name := next((name for name in _USUAL_NAMES if name in own), own[0] if len(own) == 1 else None):
        return name
    if not models:
        raise Error(f"{place}: has no .onnx file. {_how_to_export(str(place), files)}")
    raise Error(f"{place}: has several models: {listing(sorted(models))}. Choose one with --model-file.")


def _how_to_export(model: str, files: ModelFiles) -> str:
    if not (config := files.settings("config.json")):
        return "Export the model to ONNX first, or choose one that is published so."
    architecture = str(config.get("architectures") or "")
    task = next((["--task", task] for kind, task in _EXPORT_TASKS.items() if re.search(kind, architecture)), [])
    library = " sentence-transformers" if files.file("modules.json") else " timm" if "pretrained_cfg" in config else ""
    folder = f"{Path(os.path.abspath(model)).name}-onnx"
    return (
        f"Export it, and then give the folder {folder!r}. Optimum needs its own versions, so use a new environment:\n"
        f'    pip install "optimum-onnx[onnxruntime]"{library}\n'
        f"    {shlex.join(['optimum-cli', 'export', 'onnx', '--model', model, *task, f'./{folder}'])}"
    )


def _download(name: str, file: str | None) -> Path:
    """A model that is in the cache under a usual name opens without the network."""
    wanted = [file] if file else _USUAL_NAMES
    folder = _snapshot(name, [*SETTINGS, *MODULES, *_with_data(*wanted)])
    if found := next((folder / model for model in wanted if (folder / model).is_file()), None):
        return found
    if file is None and parts_in(_snapshot(name, _with_data(*PART_NAMES, *(f"onnx/{part}" for part in PART_NAMES)))):
        return folder
    with _hub(name) as hub:
        models = [path for path in hub.list_repo_files(name) if path.endswith(".onnx")]
    if file is not None:
        raise Error(f"{name}: has no file {file!r}. It has {listing(sorted(models))}.")
    chosen = _chosen(name, models, beside(folder))
    return existing_file(_snapshot(name, _with_data(chosen)) / chosen)


def _with_data(*models: str) -> list[str]:
    return [glob.escape(model) + ending for model in models for ending in ("", ".data", "_data", "_data_*")]


def _snapshot(name: str, patterns: list[str]) -> Path:
    with _hub(name) as hub:
        logging.getLogger(hub.snapshot_download.__module__).addFilter(_is_news)
        return Path(hub.snapshot_download(name, allow_patterns=patterns))


def _is_news(record: logging.LogRecord) -> bool:
    """Looking for each layout in turn is expected to miss."""
    return "No files matched allow_patterns=['encoder_model" not in record.getMessage()


@contextmanager
def _hub(name: str) -> Iterator[Any]:
    with data_extra():
        import huggingface_hub
    try:
        yield huggingface_hub
    except Exception as error:  # the hub's client and its HTTP library each have their own
        problem = f"no such file or folder, and the Hugging Face hub did not give it ({first_line(error)})"
        raise Error(f"{name}: {problem}.") from error


def default_place(model: PathLike) -> Path:
    """What default names are made from. For a model of the hub, they are in the working folder."""
    if is_hub_name(os.fspath(model)):
        return Path(f"{Path(model).name}.onnx")
    return Path(f"{os.path.abspath(model)}.onnx") if os.path.isdir(model) else Path(model)


def tuned_path(step: Path) -> Path:
    """model.train.onnx gives model.tuned.onnx."""
    return step.parent / f"{step.stem.removesuffix('.train')}.tuned.onnx"
