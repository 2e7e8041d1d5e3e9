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


def _leads_to(file: Path, other: Path) -> bool:
    try:
        return file.samefile(other)
    except (OSError, ValueError):
        return False
