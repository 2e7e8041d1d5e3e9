"""Opens named arrays on disk. Only those that are asked for are read, and all but .npz are mapped."""

import functools
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from ortclip.errors import Error, first_line
from ortclip.files import Array, existing_file, tensor_places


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
        self.names = list(self._readers)

    def __getitem__(self, name: str) -> Array:
        try:
            with warnings.catch_warnings(action="ignore"):  # about headers that old versions of NumPy wrote
                return np.asarray(self._readers[name]())
        except Exception as error:  # zipfile, zlib and numpy each have their own
            if "allow_pickle" in str(error) or "Python objects" in str(error):
                raise Error(
                    f"{name!r} holds pickled objects, which are never loaded. Save numbers, in rows of one length."
                ) from error
            raise Error(f"{name!r} cannot be read ({first_line(error)}).") from error


def holds_arrays(path: Path) -> bool:
    """By its first bytes. A spreadsheet is a zip archive too."""
    try:
        with existing_file(path).open("rb") as file:
            start = file.read(9)
        if start.startswith(b"PK\3\4"):
            return bool(_readers(path))
    except (Error, OSError, zipfile.BadZipFile):
        return False
    return start.startswith(np.lib.format.MAGIC_PREFIX) or start[4:] == b"\0\0\0\0{"


def npy_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.[nN][pP][yY]"))


def _readers(path: Path) -> dict[str, Callable[[], Array]]:
    if path.is_dir():
        return {file.stem: functools.partial(_mapped_npy, file) for file in npy_files(path)}
    with path.open("rb") as file:
        start = file.read(8)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            raise Error("holds one array without a name. Give its folder, with a file NAME.npy for each input.")
        if not start.startswith((b"PK\3\4", b"PK\5\6")):
            return _safetensors_readers(path)
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
    return {member.removesuffix(".npy"): functools.partial(_read_member, path, member) for member in members}


def _mapped_npy(path: Path) -> Array:
    array: np.memmap[Any, Any] = np.lib.format.open_memmap(path, "r")
    _refuse_excess(path.stat().st_size - array.offset - array.nbytes)
    return array


def _read_member(path: Path, member: str) -> Array:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
        _refuse_excess(archive.getinfo(member).file_size - file.tell())
        return array


def _refuse_excess(size: int) -> None:
    """NumPy reads the first array and ignores the rest, so rows that were appended would be dropped unseen."""
    if size > 0:
        raise ValueError(f"{size:,} bytes follow the array. Join the pieces with numpy.concatenate, and save them once")


def _safetensors_readers(path: Path) -> dict[str, Callable[[], Array]]:
    places = tensor_places(path).items()
    return {name: functools.partial(np.memmap, path, at.dtype, "r", at.offset, at.shape) for name, at in places}
