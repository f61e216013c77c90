"""The outline of an Arrow IPC stream, read before Arrow sees the bytes.

Arrow allocates whatever size a compressed buffer claims, and takes a stream that stops between two messages as whole.
"""

import struct
from typing import NamedTuple

from datastream.errors import WireError
from datastream.store import flatbuffers
from datastream.store.flatbuffers import Table, number_at, part_of

CHECKSUM_KEY = b"datastream.xxh3"
CHECKSUM_DIGITS = 16
PROVENANCE_KEY = b"datastream.provenance"
MAX_PROVENANCE_BYTES = 8 << 20
MAX_BATCHES = 4096
_MAX_HEADER_BYTES = 1 << 20
_CONTINUATION = 0xFFFFFFFF
_SCHEMA, _DICTIONARY, _RECORD_BATCH = 1, 2, 3


class Outline(NamedTuple):
    unpacked_bytes: int
    checksum_at: int | None
    provenance: bytes | None


def corrupt(cause: object) -> WireError:
    return WireError(f"the bytes are truncated or corrupt, or wire.encode did not make them: {cause}.")


def read_outline(data: memoryview, max_header_bytes: int = _MAX_HEADER_BYTES) -> Outline:
    """Return how many bytes the stream's buffers take once decompressed, and its custom metadata."""
    position = unpacked = 0
    checksum_at, provenance, has_images = None, None, False
    for number in range(MAX_BATCHES + 2):
        marker, size = number_at(data, position, "<I"), number_at(data, position + 4, "<I")
        position += 8
        if marker != _CONTINUATION or size > max_header_bytes + (MAX_PROVENANCE_BYTES if number else 0):
            raise corrupt(f"no Arrow IPC message starts at byte {position - 8}")
        if size == 0:
            if position != len(data):
                raise corrupt(f"{len(data) - position} bytes follow the end of the stream")
            return Outline(unpacked, checksum_at, provenance)
        header = part_of(data, position, size)
        message = Table(header, 0)
        body = part_of(data, position + size, message.number(flatbuffers.BODY_LENGTH, "<q"))
        if has_images and number > 2:  # or the one dictionary would be checked again for each
            raise WireError("a stream with images must have one dictionary and one record batch. Use wire.encode.")
        kind = message.number(flatbuffers.HEADER_TYPE, "<B")
        if kind == _DICTIONARY and number == 1:
            has_images = True
            unpacked += _unpacked_bytes(message.table(flatbuffers.HEADER).table(flatbuffers.DICTIONARY_DATA), body)
        elif kind != (_RECORD_BATCH if number else _SCHEMA):
            raise corrupt(f"message {number} is not a {'record batch' if number else 'schema'}")
        elif number:
            unpacked += _unpacked_bytes(message.table(flatbuffers.HEADER), body)
        for place in message.vector(flatbuffers.CUSTOM_METADATA, 4):
            entry = Table(header, place)
            key, value = entry.vector(flatbuffers.KEY, 1), entry.vector(flatbuffers.VALUE, 1)
            name = header[key.start : key.stop]
            if name == CHECKSUM_KEY and len(value) == CHECKSUM_DIGITS and checksum_at is None:
                checksum_at = position + value.start
            elif name == PROVENANCE_KEY and provenance is None:
                provenance = bytes(header[value.start : value.stop])
            else:  # another key could turn on an old kind of compression, or be ours with a bit flipped
                raise corrupt(f"message {number} has custom metadata other than one checksum and one provenance")
        position += size + len(body)
    raise WireError(f"the stream has more than {MAX_BATCHES} record batches. Put more samples in each.")


def _unpacked_bytes(batch: Table, body: memoryview) -> int:
    total, is_compressed = 0, batch.find(flatbuffers.COMPRESSION) is not None
    places = batch.vector(flatbuffers.BUFFERS, 16)
    for start, size in struct.iter_unpack("<qq", part_of(batch.data, places.start, 16 * len(places))):
        buffer = part_of(body, start, size)
        # A compressed buffer starts with its full size, or with -1 if it was left as it is.
        total += max(len(buffer), number_at(buffer, 0, "<q") if is_compressed and len(buffer) else 0)
    return total
