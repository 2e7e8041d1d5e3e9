"""Writes a tuned model in the layout that it came in, with its tokenizer, its processor and its settings."""

import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, listing
from ortclip.files import FOLDER, Claim, check_writable
from ortclip.folders import check_folder, staged_folder
from ortclip.format.origin import find_origin, origin_of
from ortclip.frontends.encoder_decoder import load_whole, parts_in
from ortclip.frontends.layout import MODULES, RESULTS, SETTINGS, TOKENIZER_FILES, ModelFiles, beside, files_in
from ortclip.frontends.ort_training.folder import TRAINING_MODEL
from ortclip.graph.io import DATA_NAME, files_of, write_model
from ortclip.tensor_files import TensorData
from ortclip.transforms.step import Step, exported_model, inputs_of
from ortclip.transforms.tuned_settings import has_added_head, tuned_settings
from ortclip.transforms.write_back import Mismatch, TrainedWeights

_USUAL_NAME = "model.onnx"
# A model with code of its own does not open without it.
_COPIED = (*SETTINGS, *MODULES, "LICENSE*", "NOTICE*", "configuration_*.py", "tokenization_*.py", "processing_*.py")
_WEIGHTS = ("*.onnx", "*.ort", "model.safetensors", "model-*.safetensors", "pytorch_model*.bin")
# These serve embeddings or text, which a model with a new head no longer gives.
_OF_THE_OLD_HEAD = re.compile(r"modules\.json|\d_.*/.*|gen(ai|eration)_config\.json")
_CONVERTED = re.compile(r"_(quantized|q?u?int[48]|q4|bnb4|fp16)")


class FolderExport:
    """`original` tells where the model of a stored step is. `tokenizer` replaces the model's own."""

    def __init__(self, step: Step, folder: Path, original: Path | None = None, tokenizer: Path | None = None) -> None:
        self._step, self._folder = step, folder
        # Entries that the run has changed in the model's JSON files, by the file's name.
        self.changes: dict[str, dict[str, Any]] = {}
        self._sources = _source_files(step, original)
        self.settings = beside(self._sources[0]) if self._sources else ModelFiles()
        self._root = self.settings.folders[-1] if self._sources else None
        self._copies = files_in(self._root, _COPIED) if self._root else {}
        if tokenizer is not None:
            own = files_in(self._root, TOKENIZER_FILES) if self._root else {}
            self._copies = {name: file for name, file in self._copies.items() if name not in own}
            self._copies |= files_in(tokenizer, TOKENIZER_FILES)
        if any(folder.exists() and folder.samefile(place) for place in self.settings.folders):
            raise Error(f"{folder}: is the model's own folder, so it is also an input. Choose another.")
        self._inputs = [*inputs_of(step, folder), *self._sources, *self._copies.values()]

    def check(self, reads: Sequence[Path]) -> None:
        """Refuses now what would fail after training. To find out, each parameter gets a value of its own."""
        self._inputs += reads
        models = [self._name(file) for file in self._sources] or [_USUAL_NAME]
        check_folder(self._folder, [*self._copies, *models], self._inputs)
        for name in ("config.json", "generation_config.json"):
            self.settings.settings(name)  # which refuses a damaged one
        if len(self._sources) > 1:
            shapes = {x.name: x.shape.numpy() for x in self._step.model.graph.inputs if x.shape and x.shape.is_static()}
            names = enumerate((*self._step.parameters, *self._step.signature.statistics), 1)
            state = {name: np.broadcast_to(np.float32(1e-3 * n), shapes.get(name, ())) for n, name in names}
            self._models(exported_model(self._step, state), [])

    @contextmanager
    def staged(self, state: Mapping[str, TensorData]) -> Iterator[Path]:
        """Yields the written folder, before it moves into place."""
        check_writable(self._folder, claim=Claim(FOLDER))
        tuned = exported_model(self._step, state)
        is_published = self._root is not None and self.settings.file("config.json") is not None
        others = _weight_files(self._root) if self._root and is_published else {}
        models = self._models(tuned, [file for file in others.values() if file not in self._sources])
        has_new_head = has_added_head(tuned)
        copies = {
            name: x for name, x in self._copies.items() if not (has_new_head and _OF_THE_OLD_HEAD.fullmatch(name))
        }
        settings = {name: self.settings.settings(name) | entries for name, entries in self.changes.items()}
        settings |= tuned_settings(self.settings, tuned)

        def fill(new: Path) -> None:
            for name in (*copies, *settings, *models):
                (new / name).parent.mkdir(parents=True, exist_ok=True)
            for name, file in copies.items():
                shutil.copyfile(file, new / name)
            for name, contents in settings.items():
                (new / name).write_text(json.dumps(contents, indent=2) + "\n")
            for name, model in models.items():
                write_model(model, new / name, model.meta.get(DATA_NAME))

        with staged_folder(self._folder, fill, self._inputs) as new:
            yield new
        if left_out := [name for name in others if name not in models]:
            problem = "which cannot take the tuned weights. Quantize or convert the tuned model again"
            warnings.warn(f"{self._folder}: left out {listing(left_out, most=99)}, {problem}.", stacklevel=2)
        found = {**_weight_files(self._folder), **files_in(self._folder, SETTINGS)}
        if stale := [name for name in found if name not in {*copies, *settings, *models}]:
            problem = "which is not of the tuned model. Remove what a library could take for it"
            warnings.warn(f"{self._folder}: also holds {listing(stale, most=99)}, {problem}.", stacklevel=2)

    def _name(self, source: Path) -> str:
        if source.suffix != ".onnx" or source.name.endswith(TRAINING_MODEL):
            return _USUAL_NAME
        return source.relative_to(self.settings.folders[-1]).as_posix()

    def _models(self, tuned: ir.Model, others: Sequence[Path]) -> dict[str, ir.Model]:
        """The model's own files, and those of the others that can take its weights."""
        others = [file for file in others if file.suffix == ".onnx" and not _CONVERTED.search(file.name)]
        if not self._sources:
            return {_USUAL_NAME: tuned}
        first, *decoder = self._sources
        untrained = load_whole(first.parent if decoder else first)
        tuned.meta[DATA_NAME] = untrained.meta.get(DATA_NAME)
        models = {} if decoder else {self._name(first): tuned}
        if not (decoder or others):
            return models
        try:
            weights = TrainedWeights(untrained, tuned)
            for file in self._sources if decoder else ():  # an encoder may have a pooler, which the decoder ignores
                models[self._name(file)] = weights.written_into(file, may_have_more=file == first)
        except Mismatch as error:
            if not decoder:
                return models
            problem = f"the encoder and the decoder cannot be written back: {error}"
            raise Error(f"{self._folder}: {problem}. Give -o a file name, to write them as one model.") from error
        for file in others:
            with suppress(Error):  # it is named later, as left out
                models[self._name(file)] = weights.written_into(file)
        return models


def _weight_files(root: Path) -> dict[str, Path]:
    return {name: file for name, file in files_in(root, _WEIGHTS).items() if not name.endswith(RESULTS)}


def _source_files(step: Step, original: Path | None) -> list[Path]:
    """The model's file, or its encoder's and its decoder's. There are none for a model in memory."""
    files = files_of(step.model)
    if step._sources and (files := find_origin(step.model, step._sources[0], original)) == [] and origin_of(step.model):
        where = "beside the step" if original is None else f"in {original}"
        raise Error(
            f"A folder needs the model that the step was made from, and {next(iter(origin_of(step.model)))!r} is not "
            f"{where}, or has changed. Write a file instead, or use `ortclip export --model` with its place."
        )
    parts = parts_in(files[0].parent) if files else None
    joined = [file for file in parts or () if file in files]
    return joined if len(joined) > 1 else files[:1]
