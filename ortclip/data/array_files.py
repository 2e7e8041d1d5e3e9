"""Opens named arrays on disk. Only those that are asked for are read, and all but .npz a few rows at a time."""

import functools
import math
import os
import warnings
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ortclip.errors import Error, first_line
from ortclip.files import Array, existing_file
from ortclip.tensor_files import TensorPlace, tensor_places


class StoredArray:
    """An array whose rows are read when they are asked for. With a map, a file that shrinks would kill the process."""

    def __init__(self, path: Path, place: TensorPlace) -> None:
        self._path, (self._offset, self.dtype, self.shape) = path, place
        self._file = path.open("rb")  # without a buffer, one read stops at 2 GiB
        self._opened = self._version()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Array) -> Array:
        size, data = math.prod(self.shape[1:]) * self.dtype.itemsize, bytearray()
        run = range(len(self))[rows] if isinstance(rows, slice) else range(0)
        for row, count in [(run.start, len(run))] if isinstance(rows, slice) else ((x, 1) for x in rows.tolist()):
            self._file.seek(self._offset + row * size)
            data += self._file.read(count * size)
        if self._version() != self._opened:
            raise Error(f"{self._path}: has changed during the run. Put it back and resume, or start again.")
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])

    def __array__(self, *_: Any, **__: Any) -> Array:
        return self[:]

    def _version(self) -> tuple[int, int]:
        return (status := os.fstat(self._file.fileno())).st_size, status.st_mtime_ns


class ArrayFiles:
    """An .npz file, a safetensors file, or a folder of .npy files. A file is known by its contents, not its name."""

    def __init__(self, path: Path) -> None:
        self.files = npy_files(path) if path.is_dir() else [existing_file(path)]
        try:
            self._readers = _readers(path)
        except (OSError, ValueError, RuntimeError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
            raise Error(
                f"is not a whole .npz or safetensors file ({first_line(error)}). Save named arrays with numpy.savez."
            ) from error
        self.keys = self._readers.keys

    def __getitem__(self, name: str) -> Array | StoredArray:
        try:
            with warnings.catch_warnings(action="ignore"):  # about headers that old versions of NumPy wrote
                return self._readers[name]()
        except Exception as error:  # zipfile, zlib and numpy each have their own
            if "allow_pickle" in str(error) or "Python objects" in str(error):
                raise Error(
                    f"{name!r} holds pickled objects, which are never loaded. Save numbers, in rows of one length."
                ) from error
            raise Error(f"{name!r} cannot be read ({first_line(error)}).") from error


def holds_arrays(path: Path) -> bool:
    try:
        return bool(ArrayFiles(path).keys())  # a spreadsheet is a zip archive too, without any
    except Error:
        return path.suffix in (".npy", ".npz", ".safetensors")


def npy_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.[nN][pP][yY]"))


def _readers(path: Path) -> dict[str, Callable[[], Array | StoredArray]]:
    if path.is_dir():
        return {file.stem: functools.partial(_npy, file) for file in npy_files(path)}
    with path.open("rb") as file:
        start = file.read(8)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            raise Error("holds one array without a name. Give its folder, with a file NAME.npy for each input.")
        if not start.startswith((b"PK\3\4", b"PK\5\6")):
            return {name: functools.partial(_stored, path, place) for name, place in tensor_places(path).items()}
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    return {member.removesuffix(".npy"): functools.partial(_read_member, path, member) for member in members}


def _npy(path: Path) -> Array | StoredArray:
    """Only the header is read through the map. In Fortran's order a row is all over the file, so all is read."""
    array: np.memmap[Any, Any] = np.lib.format.open_memmap(path, "r")
    _refuse_excess(path.stat().st_size - array.offset - array.nbytes)
    place = TensorPlace(array.offset, array.dtype, array.shape)
    return _stored(path, place) if array.flags.c_contiguous else np.load(path)


def _stored(path: Path, place: TensorPlace) -> Array | StoredArray:
    if place.shape and all(place.shape):
        return StoredArray(path, place)
    return np.fromfile(path, place.dtype, math.prod(place.shape), offset=place.offset).reshape(place.shape)


def _read_member(path: Path, member: str) -> Array:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
        _refuse_excess(archive.getinfo(member).file_size - file.tell())
        return array


def _refuse_excess(size: int) -> None:
    """NumPy reads the first array and ignores the rest, so rows that were appended would be dropped unseen."""
    if size > 0:
        raise ValueError(f"{size:,} bytes follow the array. Join the pieces with numpy.concatenate, and save them once")
