"""Keeps the process from holding memory that its tensors do not use. A run's peak would else be at its start."""

import ctypes
import gc
import math
import mmap
import platform
from typing import Any

import numpy as np

_LEAST_MAPPED_BYTES = 2**20
_LEAST_RECLAIMED_BYTES = 64 * 2**20


def untouched_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray[Any, Any]:
    """Fresh pages, which take no memory until they are written. NumPy may recycle old ones, and then clears them."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) < _LEAST_MAPPED_BYTES:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape)


def reclaim(size: int) -> None:
    """After a graph with so many bytes of weights was dropped. It has cycles, and the collector counts only objects."""
    if size >= _LEAST_RECLAIMED_BYTES:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":  # it keeps freed blocks of up to 32 MiB for itself
            ctypes.CDLL(None).malloc_trim(0)
