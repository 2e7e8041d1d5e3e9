"""Tensors whose data is in a file beside the model."""

import mmap
import weakref
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir

from ortclip.errors import Error, first_line
from ortclip.files import REPLACES_MAPPED_FILES, Array

# Smaller files are read whole: that holds no descriptor, and the file may then change or go.
_LEAST_MAPPED_BYTES = 256 * 2**20


class DataFiles:
    """Opens each of a model's data files once, at load time.

    `ir.ExternalTensor` opens its path again on every read, so it would return other weights once the file
    is replaced, as it is when a step is saved over itself.
    """

    def __init__(self, model: Path | None) -> None:
        self._model = model
        self.contents: dict[Path, bytes | mmap.mmap] = {}

    def tensor(self, data: ir.ExternalTensor) -> ir.TensorProtocol:
        subject = f"{self._model or 'The model'}: the data of {data.name!r}"
        file, start = self._find(data, subject), data.offset or 0
        if start < 0 or data.length not in (None, 0, data.nbytes):
            raise Error(f"{subject} has an offset or a length that does not fit its shape. Export the model again.")
        if not file.is_file() or file.stat().st_size < start + data.nbytes:
            raise Error(f"{subject} should be in {str(file)!r}, which is missing or cut short.")
        if file not in self.contents:
            try:
                self.contents[file] = _opened(file)
            except OSError as error:
                raise Error(f"{subject} cannot be read: {first_line(error)}.") from error
        return _Stored(data, file, self.contents[file])

    def _find(self, data: ir.ExternalTensor, subject: str) -> Path:
        if self._model is not None:
            # In a download cache, the model and its data are links from one folder into another.
            folders = [self._model.parent.resolve(), self._model.resolve().parent]
        elif data.base_dir:
            folders = [Path(data.base_dir).resolve()]
        else:
            raise Error(f"{subject} is in a separate file. Pass the model's path, so that it can be found.")
        location = Path(data.location)
        places = [(folder / location).resolve() for folder in folders]
        file = next((place for place in places if place.exists()), places[0])
        if ".." in location.parts or not any(file.is_relative_to(folder) for folder in folders):
            raise Error(f"{subject} is outside the model's folder, at {str(location)!r}. Put it beside the model.")
        return file


def _opened(path: Path) -> bytes | mmap.mmap:
    if path.stat().st_size < _LEAST_MAPPED_BYTES or not REPLACES_MAPPED_FILES:
        return path.read_bytes()
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def is_mapped(tensor: ir.TensorProtocol) -> bool:
    """Whether its memory is a file's, and so changes or vanishes with that."""
    return isinstance(tensor, _Stored) and isinstance(tensor._contents, mmap.mmap)


class _Stored(ir.LazyTensor):
    def __init__(self, data: ir.ExternalTensor, path: Path, contents: bytes | mmap.mmap) -> None:
        shape = ir.Shape(data.shape.numpy())
        super().__init__(self._unpacked, data.dtype, shape, name=data.name, metadata_props=dict(data.metadata_props))
        self._path, self._contents, self._start = path, contents, data.offset or 0
        self._opened = path.stat()

    def __repr__(self) -> str:
        """The base's shows its function, which shows this tensor again, without end."""
        return f"{self._repr_base()}(path={str(self._path)!r}, name={self.name!r})"

    def tobytes(self) -> bytes:
        return self._view().tobytes()

    def tofile(self, file: IO[bytes]) -> None:
        file.write(self._view().data)

    def _view(self) -> Array:
        """The bytes. A mapped file's pages leave the process again when nothing refers to this array."""
        end = self._start + self.nbytes
        if isinstance(self._contents, mmap.mmap) and self._contents.size() < end:  # reading would kill the process
            raise Error(f"{self._path}: was cut short while in use. Load the model again.")
        if isinstance(self._contents, mmap.mmap) and self._was_rewritten():
            raise Error(f"{self._path}: was changed while in use. Load the model again.")
        view = np.frombuffer(self._contents, np.uint8, self.nbytes, self._start)
        if isinstance(self._contents, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and self.nbytes > mmap.PAGESIZE:
            first = self._start - self._start % mmap.PAGESIZE
            weakref.finalize(view, self._contents.madvise, mmap.MADV_DONTNEED, first, end - first)
        return view

    def _was_rewritten(self) -> bool:
        """In place. A file that was replaced or removed stays as it was for the map."""
        now = self._path.stat() if self._path.exists() else self._opened
        return now.st_ino == self._opened.st_ino and now.st_mtime_ns != self._opened.st_mtime_ns

    def _unpacked(self) -> ir.TensorProtocol:
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(self._view(), self.dtype, shape=self.shape)
        return ir.Tensor(self._view().view(self.dtype.numpy()).reshape(self.shape.numpy()), self.dtype)
