"""A queue of work on one GPU, and that GPU's memory, through the vendor's runtime library.

ONNX Runtime's own calls wait for whichever device the calling thread has selected, and leave another one selected.
"""

import ctypes
import enum
import functools
import importlib.util
import mmap
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ortclip.errors import Error
from ortclip.graph.gc_pause import without_collecting

_CUDA_DRIVER, _MAJOR_VERSION = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1", 75
_NON_BLOCKING, _UNTIMED, _THREAD_LOCAL = 1, 2, 1


class Direction(enum.IntEnum):
    TO_DEVICE = 1
    TO_HOST = 2
    ON_DEVICE = 3


class Handle(ctypes.c_void_p):
    """Memory, an event or a graph, which is given back when this object goes."""


class Stream:
    """All that ortclip computes on a device is on one of these, and so in order. CUDA and HIP differ by a prefix."""

    def __init__(self, library: ctypes.CDLL, prefix: str, device_id: int) -> None:
        self._library, self._prefix, self._device_id = library, prefix, device_id
        # While one thread records a graph, another's work would become part of it.
        self._lock = threading.RLock()
        self._handle = ctypes.c_void_p()
        with self.selected():
            self._call("StreamCreateWithFlags", ctypes.byref(self._handle), _NON_BLOCKING)
        self.address = self._handle.value or 0

    @functools.cached_property
    def uploads(self) -> "Stream":
        """A second one on this device, which copies while this one computes."""
        return type(self)(self._library, self._prefix, self._device_id)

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
                if before.value != self._device_id:
                    self._return_to(before.value)

    def allocate(self, size: int) -> Handle:
        return self._create("Malloc", "Free", ctypes.c_size_t(size))

    def allocate_pinned(self, size: int) -> Handle:
        """Memory of the host that the device can copy from by itself."""
        return self._create("HostAlloc", "FreeHost", ctypes.c_size_t(size), 0)

    def copy(self, to: int, source: int, size: int, direction: Direction) -> None:
        """Only queues it. Both sides must stay as they are until the next `wait`."""
        if size:
            addresses = map(ctypes.c_void_p, (to, source))
            with self.selected():
                self._call("MemcpyAsync", *addresses, ctypes.c_size_t(size), int(direction), self._handle)

    def wait(self, event: Handle | None = None) -> None:
        """The host waits for all that is queued, or only for the event."""
        with self.selected():
            if event is None:
                self._call("StreamSynchronize", self._handle)
            else:
                self._call("EventSynchronize", event)

    def event(self) -> Handle:
        """Until it is recorded, nobody waits for it."""
        return self._create("EventCreateWithFlags", "EventDestroy", _UNTIMED)

    def record(self, event: Handle) -> None:
        """From now on, the event stands for the end of all that is queued so far."""
        with self.selected():
            self._call("EventRecord", event, self._handle)

    def follow(self, event: Handle) -> None:
        """What is queued from now on waits for the event. The host does not."""
        with self.selected():
            self._call("StreamWaitEvent", self._handle, event, 0)

    def capture(self, queue: Callable[[], object]) -> Handle:
        """A graph of the work that `queue` gives this stream, which is not done now.

        The call may neither wait nor allocate nor free. Other threads may, as a data loader's does.
        """
        graph = ctypes.c_void_p()
        with self.selected(), without_collecting():  # a finalizer might free memory
            try:
                self._call("StreamBeginCapture", self._handle, _THREAD_LOCAL)
                queue()
            except BaseException:
                with suppress(Error):  # this frees the stream even if it fails
                    self._call("StreamEndCapture", self._handle, ctypes.byref(graph))
                raise
            else:
                self._call("StreamEndCapture", self._handle, ctypes.byref(graph))
                return self._create("GraphInstantiateWithFlags", "GraphExecDestroy", graph, ctypes.c_ulonglong(0))
            finally:
                if graph:
                    self._destroy("GraphDestroy", graph.value)

    def replay(self, graph: Handle) -> None:
        with self.selected():
            self._call("GraphLaunch", graph, self._handle)

    def _return_to(self, device_id: int) -> None:
        self._call("SetDevice", device_id)

    def _create(self, create: str, destroy: str, *arguments: object) -> Handle:
        handle = Handle()
        with self.selected():
            self._call(create, ctypes.byref(handle), *arguments)
        weakref.finalize(handle, self._destroy, destroy, handle.value).atexit = False
        return handle

    def _destroy(self, destroy: str, address: int | None) -> None:
        with suppress(Error), self.selected():  # a device that has failed has been reported already
            self._call(destroy, ctypes.c_void_p(address))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, self._prefix + name)(*arguments):
            getattr(self._library, f"{self._prefix}GetLastError")()  # or the provider would take it for its own
            describe = getattr(self._library, f"{self._prefix}GetErrorString")
            describe.restype = ctypes.c_char_p
            problem = (describe(status) or b"error").decode()
            raise Error(f"GPU {self._device_id} failed in {self._prefix}{name}: {problem} ({status}).")


class _CudaStream(Stream):
    def _return_to(self, device_id: int) -> None:
        """Since CUDA 12, selecting a device opens a context there. If the caller's had none, it stays so."""
        flags, is_open = ctypes.c_uint(), ctypes.c_int()
        driver = _library(_CUDA_DRIVER)
        driver.cuDevicePrimaryCtxGetState(device_id, ctypes.byref(flags), ctypes.byref(is_open))
        if is_open:
            super()._return_to(device_id)
        else:
            driver.cuCtxSetCurrent(None)


@functools.cache
def cuda_stream(device_id: int, toolkit: str) -> Stream:
    major = toolkit.partition(".")[0] or "12"  # the wheels that do not tell are for CUDA 12
    name = f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"
    return _CudaStream(_library(name), "cuda", device_id)


def compute_capability(device_id: int) -> int:
    """The major number of an NVIDIA GPU's. Asking opens no context on it."""
    driver, major = _library(_CUDA_DRIVER), ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_VERSION, device_id):
        raise Error(f"GPU {device_id} did not answer, with error {status}.")
    return major.value


@functools.cache
def hip_stream(device_id: int) -> Stream:
    return Stream(hip_library(), "hip", device_id)


def hip_library() -> ctypes.CDLL:
    """The version that the provider links: a stream of another would mean nothing to it."""
    spec = importlib.util.find_spec("onnxruntime")
    assert spec is not None and spec.origin is not None
    for path in Path(spec.origin).parent.glob("capi/libonnxruntime_providers_*.so"):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            if found := re.search(rb"libamdhip64[\w.-]+", image):
                name = found[0].decode()
                return _library(name, f"/opt/rocm/lib/{name}")  # where the provider looks too
    raise Error("No provider of this ONNX Runtime links HIP.")


@functools.cache
def _library(name: str, *others: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name, winmode=0)
    except OSError as error:
        if others:
            return _library(*others)
        raise Error(f"The GPU's runtime library did not load ({error}).") from error
