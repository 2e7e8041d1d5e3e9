"""Copies each batch to where a step reads it, so that the caller may reuse its own memory at once."""

import ctypes
from collections.abc import Mapping
from typing import Any

from ortclip.backends.stream import Direction, Stream
from ortclip.runtime.memory import Buffer, Memory, device_aligned


class Staging:
    """For a provider whose runs are over when they return."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._buffers: dict[str, Buffer] = {}

    def put(self, side: int, batch: Mapping[str, Any]) -> dict[str, Buffer]:
        for name, x in batch.items():
            if name not in self._buffers or self._buffers[name].shape != x.shape:
                self._buffers[name] = self._memory.allocate(x.shape, x.dtype)
            self._memory.write(self._buffers[name], x)
        return {name: self._buffers[name] for name in batch}


class GpuStaging:
    """Double buffering: a batch goes through pinned memory on a second stream, while the other side's step runs."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._uploads = stream, stream.uploads
        self._finished, self._uploaded = (stream.event(), stream.event()), stream.event()
        self._rooms: dict[str, _Room] = {}

    def put(self, side: int, batch: Mapping[str, Any]) -> dict[str, Buffer]:
        """Takes arrays, and buffers on the device. Sides take turns, and keep their addresses until an input grows."""
        sources = {name: x if isinstance(x, Buffer) else Buffer.of_array(x) for name, x in batch.items()}
        self._stream.record(self._finished[1 - side])
        # For the step before the last, which read this side. So the host is at most one step ahead.
        self._uploads.wait(self._finished[side])
        staged = {name: self._copy(self._room(name, x.size), side, x) for name, x in sources.items()}
        self._uploads.record(self._uploaded)
        self._stream.follow(self._uploaded)
        if not all(x.on_host for x in sources.values()):  # the device still reads the caller's memory
            self._uploads.wait()
        return staged

    def _room(self, name: str, size: int) -> "_Room":
        if name not in self._rooms or self._rooms[name].size < size:
            if name in self._rooms:  # the last step may still use it
                self._uploads.wait()
                self._stream.wait()
            self._rooms[name] = _Room(self._stream, size)
        return self._rooms[name]

    def _copy(self, room: "_Room", side: int, x: Buffer) -> Buffer:
        pinned, to = ((memory.value or 0) + side * room.size for memory in (room.pinned, room.device))
        if x.on_host:
            ctypes.memmove(pinned, x.address or 0, x.size)
            self._uploads.copy(to, pinned, x.size, Direction.TO_DEVICE)
        else:
            self._uploads.copy(to, x.address or 0, x.size, Direction.ON_DEVICE)
        return Buffer(x.shape, x.dtype, to, False, room.device)


class _Room:
    """For one input, on both sides."""

    def __init__(self, stream: Stream, size: int) -> None:
        self.size = device_aligned(size)
        self.device, self.pinned = stream.allocate(2 * self.size), stream.allocate_pinned(2 * self.size)
