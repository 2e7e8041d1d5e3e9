"""A queue of work on one GPU, and that GPU's memory, through the vendor's runtime library.

ONNX Runtime's own calls wait for whichever device the calling thread has selected, and leave another one selected.
"""

import ctypes
import enum
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ortclip.errors import Error

_NON_BLOCKING = 1


class Direction(enum.IntEnum):
    TO_DEVICE = 1
    TO_HOST = 2
    ON_DEVICE = 3


class Stream:
    """There is one for each device, so all that ortclip does there is in order. CUDA and HIP differ by a prefix."""

    def __init__(self, library: ctypes.CDLL, prefix: str, device_id: int) -> None:
        self._library, self._prefix, self._device_id = library, prefix, device_id
        # While one thread records a graph, another's work would become part of it.
        self._lock = threading.RLock()
        self._handle = ctypes.c_void_p()
        with self.selected():
            self._call("StreamCreateWithFlags", ctypes.byref(self._handle), _NON_BLOCKING)
        self.address = self._handle.value or 0

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Makes this the calling thread's device, and then puts the caller's back."""
        with self._lock:
            before = ctypes.c_int()
            self._call("GetDevice", ctypes.byref(before))
            self._call("SetDevice", self._device_id)
            try:
                yield
            finally:
                self._call("SetDevice", before)

    def allocate(self, size: int) -> int:
        address = ctypes.c_void_p()
        with self.selected():
            self._call("Malloc", ctypes.byref(address), ctypes.c_size_t(size))
        return address.value or 0

    def free(self, address: int) -> None:
        with self.selected():
            self._call("Free", ctypes.c_void_p(address))

    def copy(self, to: int, source: int, size: int, direction: Direction) -> None:
        """Only queues it. Both sides must stay as they are until the next `wait`."""
        if size:
            addresses = map(ctypes.c_void_p, (to, source))
            with self.selected():
                self._call("MemcpyAsync", *addresses, ctypes.c_size_t(size), int(direction), self._handle)

    def wait(self) -> None:
        with self.selected():
            self._call("StreamSynchronize", self._handle)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, self._prefix + name)(*arguments):
            getattr(self._library, f"{self._prefix}GetLastError")()  # or the provider would take it for its own
            describe = getattr(self._library, f"{self._prefix}GetErrorString")
            describe.restype = ctypes.c_char_p
            problem = (describe(status) or b"error").decode()
            raise Error(f"GPU {self._device_id} failed in {self._prefix}{name}: {problem} ({status}).")


@functools.cache
def cuda_stream(device_id: int, toolkit: str) -> Stream:
    major = toolkit.partition(".")[0] or "12"  # the wheels that do not tell are for CUDA 12
    name = f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"
    return Stream(_library(name), "cuda", device_id)


@functools.cache
def hip_stream(device_id: int) -> Stream:
    return Stream(hip_library(), "hip", device_id)


def hip_library() -> ctypes.CDLL:
    return _library("libamdhip64.so.7", "libamdhip64.so.6")


def _library(name: str, *older: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name, winmode=0)
    except OSError as error:
        if older:
            return _library(*older)
        raise Error(f"The GPU's runtime library did not load ({error}).") from error
