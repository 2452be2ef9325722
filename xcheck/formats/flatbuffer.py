"""FlatBuffers, read with no library, as a worker must. Every offset is checked before it is followed."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator
from typing import Any

_LONGEST_VECTOR = 2**16  # of names, shapes and ports; a longer one is damage


class FlatTable:
    """A table, whose fields go by their number in the schema. Damage raises ValueError, which says what is wrong."""

    def __init__(self, content: bytes | mmap.mmap, reference: int = 0, root: FlatTable | None = None) -> None:
        self._content, self._root = content, root or self
        self._start = self._follow(reference)
        # Vectors may point at one table many times over, which would let a small file take hours.
        self._items_left = len(content) // 4

    def scalar(self, field: int, code: str, default: int = 0) -> int:
        """`code` is the type's letter in `struct`."""
        place = self._place(field)
        return int(self._read(code, place)[0]) if place else default

    def vector(self, field: int, code: str) -> tuple[Any, ...]:
        start, length = self._extent(field)
        if length > _LONGEST_VECTOR:
            raise ValueError(f"a name or a list claims {length:,} items")
        return self._read(f"{length}{code}", start)

    def text(self, field: int) -> str:
        return str(self.vector(field, "s")[0].decode(errors="replace"))

    def texts(self, field: int) -> list[str]:
        start, _ = self._extent(field)
        places = [start + 4 * index + offset for index, offset in enumerate(self.vector(field, "I"))]
        sizes = [min(self._read("I", place)[0], _LONGEST_VECTOR) for place in places]
        return [self._read(f"{size}s", place + 4)[0].decode(errors="replace") for place, size in zip(places, sizes)]

    def table(self, field: int) -> FlatTable | None:
        place = self._place(field)
        return FlatTable(self._content, place, self._root) if place else None

    def element(self, field: int, index: int) -> FlatTable:
        start, length = self._extent(field)
        if not 0 <= index < length:
            raise ValueError("an index is out of range")
        return FlatTable(self._content, start + 4 * index, self._root)

    def elements(self, field: int) -> Iterator[FlatTable]:
        start, length = self._extent(field)
        self._root._items_left -= length
        if self._root._items_left < 0:
            raise ValueError(f"a list claims {length:,} items")
        return (FlatTable(self._content, start + 4 * index, self._root) for index in range(length))

    def _extent(self, field: int) -> tuple[int, int]:
        place = self._place(field)
        if not place:
            return 0, 0
        start = self._follow(place)
        return start + 4, self._read("I", start)[0]

    def _place(self, field: int) -> int:
        """Where a field's value lies, or 0 if it is absent."""
        vtable, slot = self._start - self._read("i", self._start)[0], 4 + 2 * field
        offset = self._read("H", vtable + slot)[0] if slot < self._read("H", vtable)[0] else 0
        return int(self._start + offset) if offset else 0

    def _follow(self, place: int) -> int:
        return int(place + self._read("I", place)[0])

    def _read(self, code: str, place: int) -> tuple[Any, ...]:
        if not 0 <= place <= len(self._content) - struct.calcsize(f"<{code}"):
            raise ValueError(f"an offset points to byte {place:,} of {len(self._content):,}")
        return struct.unpack_from(f"<{code}", self._content, place)
