"""Each file of a dataset, but for its manifest, is an Arrow IPC file of one record batch."""

import io
import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from datastream.store import flatbuffers
from datastream.store.flatbuffers import MalformedError, Table, number_at, part_of
from datastream.store.manifest import damaged

# Swapping bytes would walk buffers that are not validated yet. A foreign byte order fails as a foreign schema.
READ_OPTIONS = pa.ipc.IpcReadOptions(ensure_native_endian=False, ensure_alignment=pa.ipc.Alignment.DataTypeSpecific)
_ZSTD_LEVEL = 3


class _Parts(io.RawIOBase):
    """A file that keeps what is written to it without a copy. Arrow hands over its buffers, or bytes."""

    def __init__(self) -> None:
        self.parts: list[pa.Buffer] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.parts.append(pa.py_buffer(data))
        return len(data)


def serialize(batch: pa.RecordBatch, compress: bool = False) -> list[pa.Buffer]:
    """Return the file's bytes in parts, of which the large ones are views of the batch."""
    sink = _Parts()
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", _ZSTD_LEVEL) if compress else None)
    with pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.parts


def deserialize(
    content: pa.Buffer, rows: int | None, schema: pa.Schema, where: str, *others: pa.Schema
) -> pa.RecordBatch:
    """Return the file's record batch as a view of `content`. It has `schema`, or one of the `others`."""
    batch = read_batch(content, where, (schema, *others))
    if rows is not None and len(batch) != rows:
        raise damaged(where, f"it has {len(batch)} rows, but the manifest says {rows}")
    return batch.replace_schema_metadata(schema.metadata)


def read_batch(
    content: pa.Buffer, where: str, schemas: Sequence[pa.Schema] = (), unpacks_to: int | None = None
) -> pa.RecordBatch:
    """Return a file's one record batch. It may be compressed only if `unpacks_to` gives a limit on its bytes."""
    try:
        reader = pa.ipc.open_file(content, options=READ_OPTIONS)
        if reader.num_record_batches != 1 or (schemas and not any(map(reader.schema.equals, schemas))):
            raise damaged(where, "its columns or its record batches are not what the manifest implies")
        # Arrow allocates whatever size a compressed buffer claims.
        claimed = _claimed_bytes(memoryview(content).cast("B"))
        if claimed and unpacks_to is None:
            raise damaged(where, "its record batch is compressed, which the manifest does not say")
        if claimed > (unpacks_to or 0):
            raise damaged(where, "it unpacks to more bytes than the manifest says")
        batch = reader.get_batch(0)
        batch.validate(full=unpacks_to is not None)
    except (pa.ArrowException, OSError, UnicodeDecodeError, MalformedError) as error:
        raise damaged(where, f"it is not a valid Arrow file ({error})") from None
    return batch


def _claimed_bytes(file: memoryview) -> float:
    """Return the bytes to which a file's compressed buffers say that they unpack."""
    end = len(file) - len(b"size" + b"ARROW1")
    size = number_at(file, end, "<i")
    footer, claimed = Table(part_of(file, end - size, size), 0), 0
    for kind in (flatbuffers.RECORD_BATCHES, flatbuffers.DICTIONARIES):
        blocks = footer.vector(kind, 24)
        if len(blocks) > 1:
            raise MalformedError("it has several dictionaries")
        for block in blocks:
            start = number_at(footer.data, block, "<q")
            framed = part_of(file, start, number_at(footer.data, block + 8, "<i"))
            message = Table(framed[8 if number_at(framed, 0, "<i") == -1 else 4 :], 0)
            if message.vector(flatbuffers.CUSTOM_METADATA, 4):  # which can turn on an old kind of compression
                return math.inf
            header = message.table(flatbuffers.HEADER)
            batch = header.table(flatbuffers.DICTIONARY_DATA) if kind == flatbuffers.DICTIONARIES else header
            if batch.find(flatbuffers.COMPRESSION) is not None:
                claimed += _claimed_by_buffers(batch, file[start + len(framed) :])
    return claimed


def _claimed_by_buffers(batch: Table, body: memoryview) -> int:
    """A compressed buffer starts with its size once unpacked, or with -1 if it is stored as it is."""
    claimed = 0
    for place in batch.vector(flatbuffers.BUFFERS, 16):
        start, size = number_at(batch.data, place, "<q"), number_at(batch.data, place + 8, "<q")
        if size:
            claimed += max(number_at(body, start, "<q"), 1)
    return claimed
