"""A step's index: all that a rank needs to plan its share, in a few bytes for each sample."""

from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import DatastreamError, WireError
from datastream.sample.images.spans import ImageSpans
from datastream.sample.index import IMAGE_INDEX_SCHEMA, SampleIndex, stored_spans, with_spans
from datastream.sample.origin import NO_FACTS, Facts
from datastream.sample.prefixes import common_prefixes
from datastream.sample.samples import Samples
from datastream.store.flatbuffers import MalformedError
from datastream.wire.codec import checked_channels, open_stream
from datastream.wire.framing import read_outline

_NOTES_KEY, _SCHEMA_KEY = b"datastream.step", b"datastream.schema"
_COLUMNS = pa.schema(pa.field(name, pa.int32(), False) for name in (*SampleIndex._fields, "order", "common"))
_MAX_BYTES = 256 << 20  # 8 million samples


class _IndexNotes(msgspec.Struct):
    chunk_starts: list[int]
    facts: Facts = NO_FACTS


class StepIndex(NamedTuple):
    samples: SampleIndex
    order: NDArray[np.int64]
    common: NDArray[np.int64]
    """`order[i]` shares its first `common[i]` tokens with `order[i - 1]`."""
    schema: pa.Schema
    chunk_starts: NDArray[np.int64]
    spans: ImageSpans
    facts: Facts


def encode_index(samples: Samples) -> pa.Buffer:
    index = samples.sample_index
    rows = ((chunk, row) for chunk in samples.chunks() for row in range(len(chunk)))
    order, common = common_prefixes(rows, index.length.tolist(), samples.channels)
    # Counted back from its own row, a sample's rollout or group is a small number, which compresses well.
    own = np.arange(len(samples))
    columns = index._replace(rollout=own - index.rollout, group=own - index.group)._asdict()
    columns |= {"order": order, "common": common}
    metadata = {
        _NOTES_KEY: msgspec.json.encode(_IndexNotes(samples.chunk_starts.tolist(), samples.facts)),
        _SCHEMA_KEY: samples.schema.serialize().to_pybytes(),
    }
    batch = pa.record_batch([column.astype(np.int32) for column in columns.values()], _COLUMNS.with_metadata(metadata))
    batch = with_spans(batch, samples.image_spans())
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def decode_index(content: pa.Buffer) -> StepIndex:
    """Return an index from which any stream can be planned, or raise a `WireError`."""
    try:
        if read_outline(memoryview(content).cast("B"), len(content)).unpacked_bytes > _MAX_BYTES:
            raise ValueError(f"it unpacks to over {_MAX_BYTES} bytes")
        (batch,) = open_stream(content)
        if batch.schema not in (_COLUMNS, _COLUMNS.append(IMAGE_INDEX_SCHEMA[-1])):
            raise ValueError("it has other columns")
        batch.validate(full=True)
        notes = msgspec.json.decode(batch.schema.metadata[_NOTES_KEY], type=_IndexNotes)
        schema = pa.ipc.read_schema(pa.py_buffer(batch.schema.metadata[_SCHEMA_KEY]))
        checked_channels(schema)
        length, targets, first, zero, rollout, group, order, common = (batch[n].to_numpy() for n in _COLUMNS.names)
        own, starts = np.arange(len(batch)), np.array(notes.chunk_starts, np.int64)
        samples = SampleIndex(length, targets, first, zero.astype(np.uint8), own - rollout, own - group)
        order, common = order.astype(np.int64), common.astype(np.int64)
        index = StepIndex(samples, order, common, schema, starts, stored_spans(batch), notes.facts)
        _check(index)
    except (
        DatastreamError,
        MalformedError,
        pa.ArrowException,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        OverflowError,
    ) as error:
        raise WireError(f"the step's index is corrupt: {error}.") from None
    return index


def _check(index: StepIndex) -> None:
    samples, starts, spans = index.samples, index.chunk_starts, index.spans
    own, length = np.arange(len(samples.length)), samples.length
    if not len(own) or not np.array_equal(np.sort(index.order), own):
        raise ValueError("its order does not have each sample once")
    shorter = np.minimum(length[index.order], np.roll(length[index.order], 1)) * (own > 0)
    for what, is_possible in {
        "lengths": (samples.targets >= 0) & (samples.targets < length),
        "first targets": (samples.targets == 0) | ((samples.first_target > 0) & (samples.first_target < length)),
        "rollouts": (samples.rollout >= 0) & (samples.rollout <= own),
        "groups": (samples.group >= 0) & (samples.group <= samples.rollout),
        "first samples": np.array([ids.take(ids, mode="clip") == ids for ids in (samples.rollout, samples.group)]),
        "common prefixes": (index.common >= 0) & (index.common <= shorter),
        "chunks": np.append(np.diff(starts) > 0, (starts[0], starts[-1]) == (0, len(own))),
        "images": (spans.start >= 0) & (spans.start < spans.stop) & (spans.stop <= length[spans.sample]),
    }.items():
        if not is_possible.all():
            raise ValueError(f"its {what} are not possible")
