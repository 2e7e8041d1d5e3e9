"""The files of a published model's folder, by their usual names, and the settings in them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ortclip.errors import Error, first_line

TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "*.spm", "spiece.model", "sentencepiece*.model", "spm.model"),
    *("tokenizer.model", "*.jinja", "chat_template.json"),
)
SETTINGS = (*TOKENIZER_FILES, "config.json", "*_config.json", "modules.json", "config_sentence_transformers.json")
# The folders of sentence-transformers' modules, such as 1_Pooling.
MODULES = ("[0-9]_*/config.json", "[0-9]_*/model.safetensors", "[0-9]_*/pytorch_model.bin")
# What ortclip itself writes beside a model.
RESULTS = (".train.onnx", ".tuned.onnx")


@dataclass(frozen=True)
class ModelFiles:
    """The folders in which a model's settings are looked for. There are none for a model in memory."""

    folders: tuple[Path, ...] = ()

    def file(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def settings(self, name: str, kind: type = dict) -> Any:
        """A JSON file's object, or its list. Empty if there is no such file."""
        if (path := self.file(name)) is None:
            return kind()
        try:
            return msgspec.convert(json.loads(path.read_bytes() or b"{}"), kind)
        except (OSError, ValueError, msgspec.ValidationError, RecursionError) as error:
            raise Error(f"{path}: cannot be read as JSON ({first_line(error)}).") from error


def beside(model: Path) -> ModelFiles:
    """Hub repositories keep their ONNX files in a folder `onnx`, below the settings."""
    folder = model.absolute() if model.is_dir() else model.absolute().parent
    return ModelFiles((folder, folder.parent) if folder.name == "onnx" else (folder,))


def files_in(root: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """Those at the top or under onnx/, by their names from the top."""
    found = (file for pattern in patterns for place in (root, root / "onnx") for file in sorted(place.glob(pattern)))
    return {file.relative_to(root).as_posix(): file for file in found if file.is_file()}
