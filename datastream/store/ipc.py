"""Each file of a dataset, but for its manifest, is an Arrow IPC file of one record batch."""

import io
from typing import Any

import pyarrow as pa

from datastream.store import flatbuffers
from datastream.store.flatbuffers import MalformedError, Table, number_at, part_of
from datastream.store.manifest import damaged

# Swapping bytes would walk buffers that are not validated yet. A foreign byte order fails as a foreign schema.
READ_OPTIONS = pa.ipc.IpcReadOptions(ensure_native_endian=False, ensure_alignment=pa.ipc.Alignment.DataTypeSpecific)


class _Parts(io.RawIOBase):
    """A file that keeps what is written to it without a copy. Arrow hands over its buffers, or bytes."""

    def __init__(self) -> None:
        self.parts: list[pa.Buffer] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.parts.append(pa.py_buffer(data))
        return len(data)


def serialize(batch: pa.RecordBatch) -> list[pa.Buffer]:
    """Return the file's bytes in parts, of which the large ones are views of the batch."""
    sink = _Parts()
    with pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema) as writer:
        writer.write_batch(batch)
    return sink.parts


def deserialize(
    content: pa.Buffer, rows: int | None, schema: pa.Schema, where: str, *others: pa.Schema
) -> pa.RecordBatch:
    """Return the file's record batch as a view of `content`. It has `schema`, or one of the `others`."""
    try:
        reader = pa.ipc.open_file(content, options=READ_OPTIONS)
        if reader.num_record_batches != 1 or not any(map(reader.schema.equals, (schema, *others))):
            raise damaged(where, "its columns or its record batches are not what the manifest implies")
        if _may_be_compressed(memoryview(content).cast("B")):
            raise damaged(where, "its record batch is compressed or has custom metadata, which the format rules out")
        batch = reader.get_batch(0)
        batch.validate()
    except (pa.ArrowException, OSError, UnicodeDecodeError, MalformedError) as error:
        raise damaged(where, f"it is not a valid Arrow file ({error})") from None
    if rows is not None and len(batch) != rows:
        raise damaged(where, f"it has {len(batch)} rows, but the manifest says {rows}")
    return batch.replace_schema_metadata(schema.metadata)


def _may_be_compressed(file: memoryview) -> bool:
    """Arrow allocates whatever size a compressed buffer claims. Custom metadata can turn on an old compression."""
    end = len(file) - len(b"size" + b"ARROW1")
    size = number_at(file, end, "<i")
    footer = Table(part_of(file, end - size, size), 0)
    for kind in (flatbuffers.RECORD_BATCHES, flatbuffers.DICTIONARIES):
        blocks = footer.vector(kind, 24)
        if len(blocks) > 1:
            raise MalformedError("it has several dictionaries")
        for block in blocks:
            framed = part_of(file, number_at(footer.data, block, "<q"), number_at(footer.data, block + 8, "<i"))
            message = Table(framed[8 if number_at(framed, 0, "<i") == -1 else 4 :], 0)
            header = message.table(flatbuffers.HEADER)
            batch = header.table(flatbuffers.DICTIONARY_DATA) if kind == flatbuffers.DICTIONARIES else header
            if batch.find(flatbuffers.COMPRESSION) is not None or message.vector(flatbuffers.CUSTOM_METADATA, 4):
                return True
    return False
