"""Reading a few fields of Arrow's IPC headers, which pyarrow does not show, with every offset checked."""

import struct

# The places of fields in the tables of Arrow's Message.fbs and File.fbs.
HEADER_TYPE, HEADER, BODY_LENGTH, CUSTOM_METADATA = 1, 2, 3, 4
BUFFERS, COMPRESSION = 2, 3
KEY, VALUE = 0, 1
DICTIONARIES, RECORD_BATCHES = 2, 3
DICTIONARY_DATA = 1


class MalformedError(ValueError):
    """A header points outside its bytes. The caller names the file or the stream."""


def part_of(data: memoryview, start: int, size: int) -> memoryview:
    if start < 0 or size < 0 or start + size > len(data):
        raise MalformedError(f"it needs {size} bytes at offset {start} of a part that has {len(data)}")
    return data[start : start + size]


def number_at(data: memoryview, start: int, layout: str) -> int:
    return int(struct.unpack(layout, part_of(data, start, struct.calcsize(layout)))[0])


class Table:
    """The FlatBuffers table to which the offset at `pointer` leads."""

    def __init__(self, data: memoryview, pointer: int) -> None:
        self.data = data
        self._start = pointer + number_at(data, pointer, "<I")
        self._vtable = self._start - number_at(data, self._start, "<i")

    def find(self, field: int) -> int | None:
        slot = 4 + 2 * field
        if slot >= number_at(self.data, self._vtable, "<H"):
            return None
        offset = number_at(self.data, self._vtable + slot, "<H")
        return self._start + offset if offset else None

    def number(self, field: int, layout: str) -> int:
        place = self.find(field)
        return 0 if place is None else number_at(self.data, place, layout)

    def table(self, field: int) -> "Table":
        place = self.find(field)
        if place is None:
            raise MalformedError("a message has no header")
        return Table(self.data, place)

    def vector(self, field: int, item_bytes: int) -> range:
        """Return where each item of a vector, or each byte of a string, starts."""
        place = self.find(field)
        if place is None:
            return range(0)
        start = place + number_at(self.data, place, "<I") + 4
        items = part_of(self.data, start, number_at(self.data, start - 4, "<I") * item_bytes)
        return range(start, start + len(items), item_bytes)
