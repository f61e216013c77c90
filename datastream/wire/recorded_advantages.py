"""The advantages that a trainer gave a step's samples, as the bytes that its queue keeps."""

from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import FormatError, SampleError, WireError
from datastream.sample.channel import ADVANTAGES
from datastream.sample.chunk import Column
from datastream.sample.samples import Samples
from datastream.sample.schema import channel_type
from datastream.store.flatbuffers import MalformedError
from datastream.wire.codec import open_stream
from datastream.wire.framing import read_outline
from datastream.wire.protocol import MAX_PUT_BYTES

_SCHEMA = pa.schema([(ADVANTAGES.name, channel_type(ADVANTAGES))])


def encode_advantages(samples: Samples) -> memoryview:
    if ADVANTAGES.name not in samples.schema.names:
        raise SampleError("the samples have no advantages to record.")
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, _SCHEMA, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(pa.table([samples.table[ADVANTAGES.name]], _SCHEMA))
    return memoryview(sink.getvalue()).cast("B")


def decode_advantages(content: bytes) -> list[NDArray[Any] | None]:
    try:
        if read_outline(memoryview(content)).unpacked_bytes > MAX_PUT_BYTES:
            raise WireError("they are too large")
        table = open_stream(pa.py_buffer(content)).read_all()
        table.validate(full=True)
        if table.schema != _SCHEMA:
            raise WireError("they have other columns")
    except (WireError, MalformedError, pa.ArrowException, OSError, TypeError) as error:
        raise FormatError(f"the advantages that were recorded for the step are damaged: {error}") from None
    columns = [Column.from_arrow(array, ADVANTAGES) for array in table.column(0).chunks]
    return [column.row(row) for column in columns for row in range(len(column.is_set))]
