"""Steers Python's collector. A graph is full of cycles, so nothing else frees it or the weights that it holds."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_BYTES_WORTH_COLLECTING = 64 * 2**20


@contextmanager
def without_collecting() -> Iterator[None]:
    """While a large graph is built, the collector would walk all of it again and again, and free little."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def reclaim(size: int) -> None:
    """After so many bytes of weights were let go of. The collector counts objects, and so would be in no hurry."""
    if size >= _LEAST_BYTES_WORTH_COLLECTING:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":  # it keeps freed blocks of up to 32 MiB for itself
            ctypes.CDLL(None).malloc_trim(0)
