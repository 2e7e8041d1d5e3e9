"""Safetensors files, whole or a tensor at a time."""

import functools
import json
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from ortclip.errors import Error, first_line
from ortclip.files import Array, PathLike, existing_file

_SAFETENSORS_TYPES = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (2, 4, 8)},
    "BOOL": "?",
    "I8": "i1",
    "U8": "u1",
    "C64": "<c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


@dataclass(frozen=True)
class Deferred:
    """A tensor that is fetched whenever NumPy asks for it. A state made of these is never in memory as a whole."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[], Array]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.asarray(self.fetch(), dtype)
        return array.copy() if copy else array


TensorData: TypeAlias = Array | Deferred


def write_tensors(path: Path, tensors: Mapping[str, Array], metadata: dict[str, str]) -> None:
    # safetensors writes a transposed view with the wrong contents.
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(contiguous, path, metadata)
    path.chmod(mode)  # safetensors makes its file private, whatever the umask


@contextmanager
def streamed(
    path: Path, tensors: Mapping[str, TensorData], metadata: Mapping[str, str]
) -> Iterator[Callable[[str, Array], None]]:
    """Yields the function that writes one of the tensors, where the library would need them all at once.

    The header is written last, so the metadata may still change, as long as it gets no longer.
    """
    codes = {np.dtype(dtype): code for code, dtype in _SAFETENSORS_TYPES.items()}
    entries: dict[str, Any] = {}
    end = 0
    for name, x in sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):  # which aligns each
        start, end = end, end + math.prod(x.shape) * x.dtype.itemsize
        entries[name] = {"dtype": codes[x.dtype], "shape": x.shape, "data_offsets": [start, end]}

    def header() -> bytes:
        return json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()

    def write(name: str, array: Array) -> None:
        file.seek(8 + length + entries[name]["data_offsets"][0])
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    length = -(-len(header()) // 8) * 8
    with path.open("wb") as file:
        yield write
        file.seek(0)
        file.write(length.to_bytes(8, "little") + header().ljust(length))


def read_tensors(path: PathLike) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors and the metadata of a safetensors file."""
    with _opened(path) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


class TensorPlace(NamedTuple):
    """Where a tensor lies in its file, with its type and shape."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def tensor_places(path: Path) -> dict[str, TensorPlace]:
    """The library checks the header of a safetensors file. It cannot map a tensor, so the offsets are read here."""
    with safetensors.safe_open(path, framework="numpy") as checked, path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header, names = json.loads(file.read(length)), sorted(checked.keys())
    places = {}
    for name in names:
        entry = header[name]
        if (dtype := _SAFETENSORS_TYPES.get(entry["dtype"])) is None:
            raise ValueError(f"NumPy has no type {entry['dtype']}")
        places[name] = TensorPlace(8 + length + entry["data_offsets"][0], np.dtype(dtype), tuple(entry["shape"]))
    return places


def defer_tensors(path: PathLike) -> tuple[dict[str, TensorData], dict[str, str]]:
    """`read_tensors` that reads only single numbers at once. The file stays open, so it may be replaced meanwhile."""

    def read(place: TensorPlace) -> Array:
        file.seek(place.offset)
        if file.readinto((array := np.empty(place.shape, place.dtype)).reshape(-1).view(np.uint8).data) < array.nbytes:
            raise Error(f"{path}: was cut short while it was read.")
        return array

    with _opened(path) as checked:
        places, file = tensor_places(Path(path)), Path(path).open("rb")  # noqa: SIM115
        weakref.finalize(read, file.close)
        return {
            name: read(x) if math.prod(x.shape) == 1 else Deferred(x.shape, x.dtype, functools.partial(read, x))
            for name, x in places.items()
        }, checked.metadata() or {}


def read_metadata(path: PathLike) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    source = existing_file(path)
    try:
        with safetensors.safe_open(source, framework="numpy") as file:
            yield file
    except (OSError, TypeError, ValueError, AttributeError, safetensors.SafetensorError) as error:
        raise Error(f"{source}: is not a whole safetensors file ({first_line(error)}).") from error
