"""The training API's checkpoint: a flatbuffer of parameters, optimizer state and properties."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, first_line
from ortclip.files import REPLACES_MAPPED_FILES, Array, PathLike, as_path, existing_file
from ortclip.frontends.ort_training.flatbuffer import Damaged, FlatBuffer, FlatTable

_T = TypeVar("_T")
IDENTIFIER = b"ODTC"
_VERSIONS = (1, 2)
_MOST_AXES = 32
_TYPES = {
    int(kind): kind.numpy()
    for kind in ir.DataType
    if kind.name in ("BOOL", "FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16") or (kind.is_integer() and kind.bitwidth >= 8)
}


@dataclass
class Progress:
    """What the optimizer had reached."""

    updates: int
    # The rate that a scheduler started from. The runtime does not save one given to `set_learning_rate`.
    lr: float
    # By parameter, then by the runtime's names "momentum0" and "momentum1".
    moments: dict[str, dict[str, Array]]


@dataclass
class Checkpoint:
    path: Path
    # Empty for a nominal checkpoint, which has names but no values.
    parameters: dict[str, Array]
    progress: Progress | None = None
    properties: dict[str, int | float | str] = field(default_factory=dict)
    # The names of the parameters that do not train.
    frozen: set[str] = field(default_factory=set)


def read_checkpoint(given: PathLike) -> Checkpoint:
    if os.path.isdir(as_path(given)):
        raise Error(f"{given}: is a folder, but a checkpoint of onnxruntime-training 1.16 or later is one file.")
    path = existing_file(given)
    try:
        with path.open("rb") as file:
            if file.read(8)[4:] != IDENTIFIER:
                raise Error(
                    f"{path}: is not a checkpoint of onnxruntime-training. Give a safetensors or .npz file as weights, "
                    "and one of ortclip's checkpoints to Trainer.load."
                )
        return _checkpoint(path, FlatBuffer(path.read_bytes()).root())
    except Damaged as error:
        raise Error(f"{path}: the checkpoint is cut off or damaged: {error}. Copy or save it again.") from error
    except OSError as error:
        raise Error(f"{path}: cannot be read: {error.strerror or first_line(error)}.") from error


def _checkpoint(path: Path, root: FlatTable) -> Checkpoint:
    if (version := root.number(0, "i")) not in _VERSIONS:
        raise Error(f"{path}: has checkpoint version {version}. Save it with onnxruntime-training 1.16 to 1.19.")
    if (module := root.table(1)) is None:
        raise Damaged("it has no parameters")
    nominal = module.number(2, "B")
    checkpoint = Checkpoint(path, {} if nominal else _tensors(path, module.tables(0) + module.tables(1)))
    checkpoint.frozen = {table.text(0) for table in module.tables(1)}
    groups = root.tables(2)
    if len(groups) > 1:
        raise Damaged(f"it has {len(groups)} optimizer groups, where the runtime writes one")
    for group in groups:
        moments = _by_name((state.text(0), _tensors(path, state.tables(1))) for state in group.tables(3))
        checkpoint.progress = progress = Progress(group.number(1, "q"), group.number(2, "f"), moments)
        if progress.updates < 0 or not 0 <= progress.lr < math.inf:
            raise Damaged(f"its step count is {progress.updates} and its learning rate {progress.lr}")
    if (bag := root.table(3)) is not None:
        for slot, code in enumerate("qf"):
            checkpoint.properties |= {entry.text(0): entry.number(1, code) for entry in bag.tables(slot)}
        checkpoint.properties |= {entry.text(0): entry.text(1) for entry in bag.tables(2)}
    return checkpoint


def _by_name(entries: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    named: dict[str, _T] = {}
    for name, entry in entries:
        if not name or name in named:
            raise Damaged(f"the name {name!r} is empty or occurs twice")
        named[name] = entry
    return named


def _tensors(path: Path, tables: Iterable[FlatTable]) -> dict[str, Array]:
    return _by_name(_tensor(path, table) for table in tables)


def _tensor(path: Path, table: FlatTable) -> tuple[str, Array]:
    name, dims, kind = table.text(0), np.frombuffer(table.elements(2, 8), "<i8").tolist(), table.number(3, "i")
    if kind not in _TYPES:
        raise Damaged(f"{name!r} has the element type {kind}, which no parameter has")
    if len(dims) > _MOST_AXES or min(dims, default=0) < 0 or math.prod(filter(None, dims)) > 2**48:
        raise Damaged(f"{name!r} has an impossible shape")
    size, offset = math.prod(dims) * _TYPES[kind].itemsize, table.number(6, "q", default=-1)
    data = table.elements(4) if offset < 0 else _external(path, name, offset, size)
    if len(data) != size:
        raise Damaged(f"{name!r} has {len(data):,} bytes, but its shape {dims} needs {size:,}")
    return name, np.frombuffer(data, _TYPES[kind]).reshape(dims)


def _external(path: Path, name: str, offset: int, size: int) -> memoryview:
    """A flatbuffer ends at 2 GiB, so a larger checkpoint keeps its tensors in a second file."""
    file = path.with_name(f"{path.name}.data")
    if not file.is_file() or file.stat().st_size < offset + size:
        raise Error(f"{path}: the data of {name!r} should be in {file.name!r} beside it, which is missing or cut off.")
    if size and REPLACES_MAPPED_FILES:
        return np.memmap(file, np.uint8, "r", offset, size).data
    return np.fromfile(file, np.uint8, size, offset=offset).data
