"""Which files a stored step was made from, so that it never overwrites them, wherever it or they have moved."""

import json
from pathlib import Path

import msgspec
import onnx_ir as ir

from ortclip.files import fingerprint
from ortclip.graph.io import files_of

ORIGIN_KEY = "ortclip.origin"


def record_origin(step: ir.Model) -> None:
    """Names and fingerprints, and no folders: a step is passed on to others."""
    if files := files_of(step):
        step.metadata_props[ORIGIN_KEY] = json.dumps({file.name: fingerprint(file) for file in files})


def origin_of(step: ir.Model) -> dict[str, str]:
    try:
        return msgspec.json.decode(step.metadata_props.get(ORIGIN_KEY, "{}"), type=dict[str, str])
    except (msgspec.DecodeError, TypeError):
        return {}


def is_origin(file: Path, step: ir.Model, step_file: Path) -> bool:
    """The name must match too, because an untrained export may equal the model byte for byte."""
    if not file.is_file():
        return False
    if not (origin := origin_of(step)):  # all that is left to go by is the default name, MODEL.train.onnx
        model = step_file.with_name(step_file.name.replace(".train.", "."))
        return model != step_file and _leads_to(file, model)
    folders = (file.parent, file.resolve().parent, step_file.parent)
    names = [name for name in origin if any(_leads_to(file, folder / name) for folder in folders)]
    return bool(names) and fingerprint(file) in {origin[name] for name in names}


def find_origin(step: ir.Model, step_file: Path, given: Path | None) -> list[Path]:
    """The model's files, in the folder of `given`, or else beside the step or in the folder that it is named after."""
    models = {name: mark for name, mark in origin_of(step).items() if name.endswith((".onnx", ".onnxtxt", ".onnxtext"))}
    usual = step_file.parent, step_file.with_name(step_file.stem.removesuffix(".train"))
    for folder in usual if given is None else [given if given.is_dir() else given.parent]:
        for place in (folder.absolute(), folder.absolute() / "onnx"):
            if all(fingerprint(place / Path(name).name) == mark for name, mark in models.items()):
                return [place / Path(name).name for name in models]
    return []


def _leads_to(file: Path, other: Path) -> bool:
    try:
        return file.samefile(other)
    except (OSError, ValueError):
        return False
