"""Tensors in a provider's memory, and copies to and from there."""

import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from ortclip.backends.stream import Direction, Stream
from ortclip.files import Array
from ortclip.runtime.providers import onnxruntime

# Kernels load 16 bytes at a time.
ALIGNMENT = 16
_CACHE_LINE = 64
# Of the driver's own allocations, which the vendor's libraries may count on.
_DEVICE_ALIGNMENT = 256

Layouts: TypeAlias = Mapping[str, tuple[Sequence[int], np.dtype[Any]]]


def device_aligned(size: int) -> int:
    return -(-max(size, 1) // _DEVICE_ALIGNMENT) * _DEVICE_ALIGNMENT


@dataclass(frozen=True)
class Buffer:
    """A contiguous tensor that the runtime can be told to read or write where it lies."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # None where memory has no addresses. The owner is then the runtime's own value.
    address: int | None
    on_host: bool
    # Keeps the memory alive.
    owner: Any = None

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def of_array(cls, array: Array) -> "Buffer":
        return cls(array.shape, array.dtype, array.ctypes.data, True, array)

    @classmethod
    def of_value(cls, value: Any) -> "Buffer":
        """An OrtValue's memory."""
        dtype = ir.DataType(value.element_type()).numpy()
        return cls(tuple(value.shape()), dtype, value.data_ptr(), value.device_name() == "cpu", value)

    def as_array(self) -> Array:
        """Shares the memory, which is the host's."""
        return np.asarray(self).view(self.dtype).reshape(self.shape) if self.size else np.empty(self.shape, self.dtype)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """As bytes, because the protocol has no bfloat16."""
        assert self.on_host
        return self.bytes_interface()

    def bytes_interface(self) -> dict[str, Any]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 3}


class Memory:
    """The host's. On a GPU, `write` is only queued: its source must stay as it is until `wait`."""

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Buffer:
        raw = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
        return Buffer(tuple(shape), dtype, raw.ctypes.data + -raw.ctypes.data % _CACHE_LINE, True, raw)

    def allocate_all(self, layouts: Layouts) -> dict[str, Buffer]:
        return {key: self.allocate(*layout) for key, layout in layouts.items()}

    def write(self, buffer: Buffer, array: Array) -> None:
        """The array is contiguous, and has the buffer's shape and type."""
        buffer.as_array()[...] = array

    def put(self, buffer: Buffer, array: Array) -> None:
        """Writes, and waits."""
        self.write(buffer, array)
        self.wait()

    def read(self, buffer: Buffer) -> Array:
        """On the host this is the buffer itself."""
        return buffer.as_array()

    def wait(self) -> None:
        """Until the device has done all that it was given."""

    def selected(self) -> AbstractContextManager[None]:
        """For calls into the runtime, which may change the thread's device."""
        return nullcontext()


class GpuMemory(Memory):
    """Straight from the driver. The runtime's allocator for values takes up to twice as much, and never returns it."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Buffer:
        allocation = self.stream.allocate(max(math.prod(shape) * dtype.itemsize, 1))
        return Buffer(tuple(shape), dtype, allocation.value, False, allocation)

    def allocate_all(self, layouts: Layouts) -> dict[str, Buffer]:
        """In one block, since the driver rounds each up to 2 MiB."""
        sizes = (device_aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in layouts.values())
        *starts, total = itertools.accumulate(sizes, initial=0)
        block = self.allocate([total], np.dtype(np.uint8))
        return {
            key: replace(block, shape=tuple(shape), dtype=dtype, address=(block.address or 0) + start)
            for (key, (shape, dtype)), start in zip(layouts.items(), starts, strict=True)
        }

    def write(self, buffer: Buffer, array: Array) -> None:
        assert buffer.size == array.nbytes
        self.stream.copy(buffer.address or 0, array.ctypes.data, buffer.size, Direction.TO_DEVICE)

    def read(self, buffer: Buffer) -> Array:
        array = np.empty(buffer.shape, buffer.dtype)
        self.stream.copy(array.ctypes.data, buffer.address or 0, buffer.size, Direction.TO_HOST)
        self.wait()
        return array

    def wait(self) -> None:
        self.stream.wait()

    def selected(self) -> AbstractContextManager[None]:
        return self.stream.selected()


class OpaqueMemory(Memory):
    """A plug-in's, which has no addresses, and for which only the session has an allocator."""

    def __init__(self, session: Any, device: str) -> None:
        self._session, self._device = session, device

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Buffer:
        value = self._session.create_ortvalue_from_shape_and_type(list(shape), dtype, self._device)
        return Buffer(tuple(shape), dtype, None, False, value)

    def write(self, buffer: Buffer, array: Array) -> None:
        buffer.owner.update_inplace(array)

    def read(self, buffer: Buffer) -> Array:
        array, runtime = np.empty(buffer.shape, buffer.dtype), onnxruntime()
        if array.size:
            runtime.copy_tensors([buffer.owner], [runtime.OrtValue.ortvalue_from_numpy(array)])
        return array


class Scalars:
    """Side by side in one buffer, so that they cross to the device or back in one copy."""

    def __init__(self, memory: Memory, initial: Mapping[str, Array]) -> None:
        offsets = dict(zip(initial, range(0, ALIGNMENT * len(initial), ALIGNMENT), strict=True))
        self._memory, self._whole = memory, (whole := memory.allocate([ALIGNMENT * len(initial)], np.dtype(np.uint8)))
        self._bytes = whole.as_array() if whole.on_host else np.zeros(whole.shape, whole.dtype)
        self._views: dict[str, Array] = {
            key: np.ndarray((), x.dtype, self._bytes, offsets[key]) for key, x in initial.items()
        }
        self.buffers = {
            key: replace(whole, shape=(), dtype=x.dtype, address=(whole.address or 0) + offsets[key])
            for key, x in initial.items()
        }
        self.write(initial)

    def write(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if key in self._views:
                self._views[key][()] = value
        if not self._whole.on_host:
            self._memory.put(self._whole, self._bytes)

    def read(self) -> Mapping[str, Array]:
        if not self._whole.on_host:
            self._bytes[:] = self._memory.read(self._whole)
        return self._views
