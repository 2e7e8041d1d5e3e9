"""Compares tensors piece by piece, so that weights in a file never have to fit in memory."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors

from ortclip.errors import Error, first_line
from ortclip.files import Array
from ortclip.tensor_files import read_metadata, tensor_places

_PIECE = 2**18
_MOST_SHOWN = 8


def type_name(dtype: ir.DataType | None) -> str:
    names = {None: "?", ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}
    return names[dtype] if dtype is None or dtype in names else dtype.name.lower()


class Data:
    """A tensor that equals another with the same type, shape and bits."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self.tensor, self.dtype, self.dims = tensor, tensor.dtype, tuple(tensor.shape.numpy())
        self.size = math.prod(self.dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and self.form == other.form and self.digest == other.digest

    def __hash__(self) -> int:
        return hash((self.form, self.digest))

    @property
    def form(self) -> str:
        return f"{type_name(self.dtype)}{list(self.dims)}"

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(repr(piece.tolist()).encode() if self.dtype == ir.DataType.STRING else piece.tobytes())
        return digest.digest()

    def pieces(self) -> Iterator[Array]:
        tensor, starts = self.tensor, range(0, self.size, _PIECE)
        if isinstance(tensor, ir.ExternalTensor) and self.dtype.bitwidth >= 8:
            with open(tensor.path, "rb") as file:  # a mapping would keep every page that it touched
                file.seek(tensor.offset or 0)
                for start in starts:
                    yield np.fromfile(file, self.dtype.numpy(), min(_PIECE, self.size - start))
        elif starts:
            flat = tensor.numpy().reshape(-1)
            yield from (flat[start : start + _PIECE] for start in starts)

    def shown(self) -> Any:
        """The values of a small tensor, and the type and shape of a large one."""
        if self.size > _MOST_SHOWN or self.dtype.name.startswith("COMPLEX"):
            return self.form
        values = [plain_number(x) for piece in self.pieces() for x in piece]
        return values if self.dims else values[0]


def plain_number(x: Any) -> Any:
    """The number for JSON, with the fewest digits that tell a float from its neighbours."""
    if isinstance(x, bytes | str):
        return x.decode(errors="backslashreplace") if isinstance(x, bytes) else str(x)
    if isinstance(x, np.integer | np.bool_):
        return x.item()
    return float(str(x)) if math.isfinite(x) else str(float(x))


@dataclass(frozen=True)
class Distance:
    # The largest |b - a|, and |b - a| / |a| in the L2 norm. A NaN that only one side has counts as infinitely far.
    largest: float
    relative: float


def distance(a: Data, b: Data) -> Distance | None:
    """How far `b` is from `a`. None where there is no arithmetic: for text, and for different shapes."""
    if a.dims != b.dims or ir.DataType.STRING in (a.dtype, b.dtype):
        return None
    largest = moved = size = 0.0
    with np.errstate(all="ignore"):
        for left, right in zip(a.pieces(), b.pieces(), strict=True):
            x, y = (p.astype(np.complex128 if p.dtype.kind == "c" else np.float64) for p in (left, right))
            change, magnitude = np.abs(y - x), np.abs(x)
            if not np.isfinite(change).all():
                change = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.where(np.isnan(change), np.inf, change))
                magnitude = np.where(np.isfinite(magnitude), magnitude, 0)
            largest = max(largest, float(change.max()))
            moved, size = moved + float(np.square(change).sum()), size + float(np.square(magnitude).sum())
    return Distance(largest, math.sqrt(moved / size) if size else math.inf if moved else 0.0)


def open_tensors(path: Path) -> tuple[dict[str, ir.TensorProtocol], dict[str, str]]:
    """The tensors of a safetensors file, still on disk, and its metadata."""
    path = path.resolve()
    try:
        places = tensor_places(path)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise Error(f"{path}: is not a whole safetensors file ({first_line(error)}).") from error
    tensors = dict[str, ir.TensorProtocol]()
    for name, (offset, dtype, shape) in places.items():
        place = path.name, offset, math.prod(shape) * dtype.itemsize, ir.DataType.from_numpy(dtype)
        tensors[name] = ir.ExternalTensor(*place, shape=ir.Shape(shape), name=name, base_dir=path.parent)
    return tensors, read_metadata(path)
