"""Loads kernels onto the calling thread's GPU, or into Triton's interpreter, for the launcher to start."""

import ctypes
import functools
import logging
import re
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from ortclip.backends.gpu.codegen import TritonKernel
from ortclip.backends.gpu.compiler import Target, choose_assembler, compiled, digest, function_of
from ortclip.backends.stream import hip_library
from ortclip.errors import Error

_ADDRESS = ctypes.c_void_p
_log = logging.getLogger("ortclip")


@dataclass(frozen=True)
class Loaded:
    function: int
    threads: int
    shared_bytes: int
    # Names the folder in Triton's cache that has its binary.
    key: str


class Driver:
    # The runtime's name for the provider, and what tells this kind of device from others.
    provider: str
    model: str
    # The functions of `Driver` in launch.c, in its order.
    entries: Sequence[Any]

    def __init__(self) -> None:
        # A kernel stays loaded for as long as the process.
        self.load = functools.cache(self._load)

    def suits(self, kernel: TritonKernel) -> bool:
        """Whether the kernel fits the device's registers and shared memory. Several threads may ask at once."""
        return True

    def _load(self, kernel: TritonKernel) -> Loaded:
        raise NotImplementedError


class _GpuDriver(Driver):
    _library: ctypes.CDLL
    _prefix: str
    _target: Target
    _shared_bytes: int

    def suits(self, kernel: TritonKernel) -> bool:
        binary = compiled(kernel, self._target)
        return not binary.spills and binary.shared_bytes <= self._shared_bytes

    def _load(self, kernel: TritonKernel) -> Loaded:
        binary, module, function = compiled(kernel, self._target), _ADDRESS(), _ADDRESS()
        if binary.shared_bytes > self._shared_bytes:
            raise Error(f"it needs {binary.shared_bytes} bytes of shared memory, and the GPU has {self._shared_bytes}")
        self._call("ModuleLoadData", ctypes.byref(module), binary.image)
        self._call("ModuleGetFunction", ctypes.byref(function), module, kernel.name.encode())
        self._allow_shared(function, binary.shared_bytes)
        return Loaded(function.value or 0, binary.threads, binary.shared_bytes, binary.key)

    def _allow_shared(self, function: ctypes.c_void_p, size: int) -> None:
        """Asks for more shared memory than is usual, where the driver needs that."""

    def _find_entries(self, *names: str) -> None:
        self.entries = [self._library[self._prefix + name] for name in (*names, "CtxGetCurrent", "CtxSetCurrent")]

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, self._prefix + name)(*arguments):
            raise Error(f"the GPU's driver failed in {self._prefix}{name}, with error {status}")


class _Nvidia(_GpuDriver):
    provider, _prefix = "CUDAExecutionProvider", "cu"
    _MAJOR, _MINOR, _MOST_SHARED, _DYNAMIC_SHARED = 75, 76, 97, 8

    def __init__(self, device_id: int) -> None:
        super().__init__()
        self._library = ctypes.CDLL("libcuda.so.1")
        device, name, version = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_int()
        self._call("Init", 0)
        self._call("DeviceGet", ctypes.byref(device), device_id)
        self._call("DeviceGetName", name, len(name), device)
        self._call("DriverGetVersion", ctypes.byref(version))
        major, minor, self._shared_bytes = (
            self._attribute(n, device) for n in (self._MAJOR, self._MINOR, self._MOST_SHARED)
        )
        self._target, self.model = Target("cuda", 10 * major + minor), f"{name.value!r} {version.value}"
        choose_assembler(self._target, version.value)
        self._find_entries("LaunchKernel", "MemcpyHtoDAsync_v2", "StreamIsCapturing", "MemAlloc_v2", "MemFree_v2")

    def _attribute(self, number: int, device: ctypes.c_int) -> int:
        value = ctypes.c_int()
        self._call("DeviceGetAttribute", ctypes.byref(value), number, device)
        return value.value

    def _allow_shared(self, function: ctypes.c_void_p, size: int) -> None:
        if size > 48 << 10:
            self._call("FuncSetAttribute", function, self._DYNAMIC_SHARED, size)


class _Amd(_GpuDriver):
    provider, _prefix, _shared_bytes = "ROCMExecutionProvider", "hip", 64 << 10

    def __init__(self, device_id: int) -> None:
        super().__init__()
        self._library = hip_library()
        properties = ctypes.create_string_buffer(4096)
        self._call("GetDevicePropertiesR0600", properties, device_id)
        if (found := re.search(rb"\0(gfx[0-9a-f]+)", properties.raw)) is None:
            raise Error("the GPU does not tell its architecture")
        self._target, self.model = Target("hip", found[1].decode()), repr(properties.value)
        self._find_entries("ModuleLaunchKernel", "MemcpyHtoDAsync", "StreamIsCapturing", "Malloc", "Free")


class _Interpreter(Driver):
    """The launcher calls back into Python, with the addresses of host memory."""

    provider, model = "CPUExecutionProvider", "interpreter"

    def __init__(self, device_id: int) -> None:
        super().__init__()
        self._functions: list[tuple[TritonKernel, Any]] = []
        self._lock = threading.Lock()  # while it runs, the interpreter replaces the functions of Triton's language
        # It would check each addition for overflow, at several times the cost, and then drop the result.
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=False)
        words = ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))
        launch = ctypes.CFUNCTYPE(ctypes.c_int, _ADDRESS, *[ctypes.c_uint] * 7, _ADDRESS, words, _ADDRESS)
        self.entries = [launch(self._launch)]

    def _load(self, kernel: TritonKernel) -> Loaded:
        with self._lock:
            self._functions.append((kernel, function_of(kernel)))
            return Loaded(len(self._functions), 1, 0, digest(kernel.source))

    def _launch(self, number: int, programs: int, *rest: Any) -> int:
        (kernel, function), arguments = self._functions[number - 1], []
        try:
            for (name, _), word in zip(kernel.signature, rest[-2], strict=False):
                kind = tl.str_to_ty(name, None)
                data = np.array([word[0]]).astype(np.uint64 if kind.is_ptr() else np.int32)
                arguments.append(tl.tensor(interpreter.TensorHandle(data, kind), kind))
            with (
                self._lock,
                np.errstate(all="ignore"),
                warnings.catch_warnings(action="ignore", category=RuntimeWarning),
            ):
                function[(programs,)](*arguments)
        except BaseException:  # nothing can be raised through the runtime
            _log.exception("Triton's interpreter failed in %s.", kernel.name)
            return 1
        return 0


@functools.cache
def driver_for(provider: str, device_id: int) -> Driver:
    """`provider` is the runtime's name for it."""
    if triton.knobs.runtime.interpret != (provider == _Interpreter.provider):
        raise Error("TRITON_INTERPRET is set, and the interpreter cannot reach a GPU's memory")
    try:
        return {kind.provider: kind for kind in (_Nvidia, _Amd, _Interpreter)}[provider](device_id)
    except (OSError, AttributeError) as error:  # no such library, or no such function in it
        raise Error(f"the GPU's driver did not load: {error}") from error
