"""Reads FlatBuffers tables, checking every offset and size. The flatbuffers package's Python reader checks none."""

import struct
from typing import Any

# Writers share short strings, but a file whose parts overlap more than this is built to take forever.
_MOST_READS_PER_BYTE = 8


class Damaged(Exception):
    """The bytes break the format."""


class FlatBuffer:
    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)
        self._allowance = _MOST_READS_PER_BYTE * len(data)

    def root(self) -> "FlatTable":
        return FlatTable(self, self.follow(0))

    def check(self, start: int, size: int) -> None:
        if start < 0 or start + size > len(self._data):
            raise Damaged(f"it has {len(self._data):,} bytes, but refers to {size:,} more from byte {start:,}")

    def take(self, start: int, size: int) -> memoryview:
        self.check(start, size)
        self._allowance -= size
        if self._allowance < 0:
            raise Damaged("its parts overlap")
        return self._data[start : start + size]

    def number(self, code: str, start: int) -> Any:
        """`code` is one of the struct module's."""
        return struct.unpack(f"<{code}", self.take(start, struct.calcsize(f"<{code}")))[0]

    def follow(self, start: int) -> int:
        offset: int = self.number("I", start)
        if offset < 4:
            raise Damaged(f"the offset at byte {start:,} points at itself")
        return start + offset


class FlatTable:
    """Fields go by their slot, which is their position in the schema. One that is absent reads as empty."""

    def __init__(self, buffer: FlatBuffer, start: int) -> None:
        self._buffer, self._start = buffer, start
        self._slots: int = start - buffer.number("i", start)
        self._slots_size: int = buffer.number("H", self._slots)
        self._size: int = buffer.number("H", self._slots + 2)
        if self._slots_size < 4 or self._slots_size % 2 or self._size < 4:
            raise Damaged(f"the table at byte {start:,} has no valid list of fields")
        buffer.check(self._slots, self._slots_size)
        buffer.check(start, self._size)

    def number(self, slot: int, code: str, default: int = 0) -> Any:
        place = self._place(slot, struct.calcsize(f"<{code}"))
        return default if place is None else self._buffer.number(code, place)

    def table(self, slot: int) -> "FlatTable | None":
        place = self._place(slot, 4)
        return None if place is None else FlatTable(self._buffer, self._buffer.follow(place))

    def tables(self, slot: int) -> list["FlatTable"]:
        start, count = self._vector(slot, 4)
        return [FlatTable(self._buffer, self._buffer.follow(start + 4 * index)) for index in range(count)]

    def elements(self, slot: int, width: int = 1) -> memoryview:
        """The bytes of a vector whose elements have `width` bytes each."""
        start, count = self._vector(slot, width)
        return self._buffer.take(start, count * width)

    def text(self, slot: int) -> str:
        start, count = self._vector(slot, 1)
        if start and self._buffer.number("B", start + count):
            raise Damaged(f"the text at byte {start:,} does not end where it should")
        try:
            return str(self._buffer.take(start, count), "utf-8")
        except UnicodeDecodeError:
            raise Damaged(f"the text at byte {start:,} is not UTF-8") from None

    def _place(self, slot: int, size: int) -> int | None:
        entry = 4 + 2 * slot
        offset: int = self._buffer.number("H", self._slots + entry) if entry < self._slots_size else 0
        if offset and not 4 <= offset <= self._size - size:
            raise Damaged(f"a field lies outside its table at byte {self._start:,}")
        return self._start + offset if offset else None

    def _vector(self, slot: int, width: int) -> tuple[int, int]:
        if (place := self._place(slot, 4)) is None:
            return 0, 0
        start = self._buffer.follow(place)
        count: int = self._buffer.number("I", start)
        self._buffer.check(start + 4, count * width)
        return start + 4, count
