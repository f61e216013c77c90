"""The advantages that a trainer gave a step's samples, as the bytes that its queue keeps."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import FormatError, SampleError, WireError
from datastream.sample.channel import ADVANTAGES
from datastream.sample.chunk import Column, is_valid
from datastream.sample.samples import Samples
from datastream.sample.schema import channel_type
from datastream.sample.validate import locate_bad_value
from datastream.sample.values import wrong_length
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


def check_advantages(content: memoryview, response_lengths: NDArray[np.int32], max_bytes: int) -> None:
    """Raise a `WireError` unless the bytes hold advantages for samples with these response lengths."""
    try:
        _check_fit(_read(content, max_bytes), response_lengths)
    except WireError as error:
        raise WireError(f"the advantages were not recorded: {error}") from None


def decode_advantages(content: bytes) -> list[NDArray[Any] | None]:
    try:
        column = Column.from_arrow(_read(memoryview(content), MAX_PUT_BYTES), ADVANTAGES)
    except (WireError, TypeError) as error:
        raise FormatError(f"the advantages that were recorded for the step are damaged: {error}") from None
    return [column.row(row) for row in range(len(column.is_set))]


def _read(content: memoryview, max_bytes: int) -> pa.ListArray:
    try:
        if max(len(content), read_outline(content).unpacked_bytes) > max_bytes:
            raise WireError(f"they are over the limit of {max_bytes} bytes.")
        reader = open_stream(pa.py_buffer(content))
        if reader.schema != _SCHEMA:
            raise WireError(f"they must be one column, {ADVANTAGES.name}: {_SCHEMA[0].type}.")
        table = reader.read_all()
        table.validate(full=True)
        return table.column(0).combine_chunks()
    except (MalformedError, pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise WireError(f"they are not a whole Arrow IPC stream: {error}.") from None


def _check_fit(rows: pa.ListArray, response_lengths: NDArray[np.int32]) -> None:
    if len(rows) != len(response_lengths):
        raise WireError(f"they are for {len(rows)} samples, but the step has {len(response_lengths)}.")
    offsets, values, is_set = Column.from_arrow(rows, ADVANTAGES)
    counts, wanted = np.diff(offsets), response_lengths * is_set
    if (counts != wanted).any():
        row = int((counts != wanted).argmax())
        raise WireError(f"sample {row}: {wrong_length(ADVANTAGES, counts[row], wanted[row])}")
    values, is_present = values[offsets[0] : offsets[-1]], is_valid(rows.flatten())
    is_good = is_present & np.isfinite(values)
    if not is_good.all():
        place = int(is_good.argmin())
        row, problem = locate_bad_value(ADVANTAGES, offsets, (place,), values[place] if is_present[place] else "null")
        raise WireError(f"sample {row}: {problem}")
