"""Encoded rows in a temporary file, so that data may be larger than memory and still be shuffled as a whole."""

import tempfile
import threading
import weakref
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from ortclip.errors import Error
from ortclip.files import Array
from ortclip.format.signature import IGNORED_LABEL

_BYTES_IN_MEMORY = 2**22
# A buffer about as small as a row, since the next read is somewhere else.
_BUFFER_BYTES = 256


@contextmanager
def writing() -> Iterator[None]:
    """Around writes to a temporary file."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"Its rows cannot be written to {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with more room."
        ) from error


class _Spool:
    """Rows are read, not mapped: every page that a map has touched counts as the process's memory."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.checksum, self._dtype = 0, np.dtype(dtype)
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, buffering=_BUFFER_BYTES)  # noqa: SIM115
        self._turn = threading.Lock()
        weakref.finalize(self, self._file.close)

    def _write(self, values: Array) -> None:
        data = np.asarray(values, self._dtype).tobytes()
        self.checksum = zlib.crc32(data, self.checksum)
        with writing():
            self._file.write(data)
            self._file.flush()

    def _read(self, starts: Array, counts: Array) -> Array:
        parts, size = [], self._dtype.itemsize
        with self._turn:
            for start, count in zip((starts * size).tolist(), (counts * size).tolist(), strict=True):
                self._file.seek(start)
                parts.append(self._file.read(count))
        return np.frombuffer(bytearray().join(parts), self._dtype)


class EvenRows(_Spool):
    """All of one shape."""

    def __init__(self, dtype: DTypeLike) -> None:
        super().__init__(dtype)
        self._count = 0
        self.shape: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return self._count

    def extend(self, rows: Array) -> None:
        self._write(rows)
        self._count, self.shape = self._count + len(rows), rows.shape[1:]

    def take(self, rows: Array) -> Array:
        shape = self.shape or ()
        size = np.prod(shape, dtype=np.int64)
        return self._read(rows.astype(np.int64) * size, np.full(len(rows), size)).reshape(len(rows), *shape)


class RaggedRows(_Spool):
    """Sequences of any length."""

    def __init__(self, dtype: DTypeLike, padding: int = IGNORED_LABEL) -> None:
        super().__init__(dtype)
        self._bounds, self._padding = array("q", [0]), padding

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def extend(self, rows: Sequence[Sequence[int] | Array]) -> None:
        self._write(np.concatenate(rows))
        self._bounds.extend((self._bounds[-1] + np.cumsum([len(row) for row in rows])).tolist())

    def lengths(self) -> Array:
        return np.diff(np.frombuffer(self._bounds, np.int64)).astype(np.int32)

    def row(self, row: int) -> Array:
        bounds = np.array(self._bounds[row : row + 2])
        return self._read(bounds[:1], np.diff(bounds))

    def take(self, rows: Array, mask: Array | None = None, padding: int | None = None) -> Array:
        """The rows fill the places that `mask` marks. Without one, they are padded at their end."""
        bounds = np.frombuffer(self._bounds, np.int64)
        lengths = bounds[rows + 1] - bounds[rows]
        mask = np.arange(max(lengths.max(), 1)) < lengths[:, None] if mask is None else mask
        padded = np.full(mask.shape, self._padding if padding is None else padding, self._dtype)
        padded[mask] = self._read(bounds[rows], lengths)
        return padded
