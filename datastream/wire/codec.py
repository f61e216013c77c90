"""Samples to one Arrow IPC stream, and back from bytes that nobody vouches for."""

import math
import re
import secrets
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, Literal, get_args

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from datastream.errors import FormatError, SampleError, WireError, check_choice, check_count
from datastream.sample.channel import Channel, merge_channels
from datastream.sample.origin import Facts
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples, SampleSequence
from datastream.sample.schema import METADATA_KEY, declared_channels, image_processor_of, sample_schema
from datastream.sample.validate import checked_chunk
from datastream.store.flatbuffers import MalformedError
from datastream.store.ipc import READ_OPTIONS
from datastream.store.shards import cut_shards
from datastream.wire.framing import (
    CHECKSUM_DIGITS,
    CHECKSUM_KEY,
    MAX_BATCHES,
    MAX_PROVENANCE_BYTES,
    PROVENANCE_KEY,
    corrupt,
    read_outline,
)
from datastream.wire.provenance import WireProvenance, decode_provenance, encode_provenance, with_own_scopes

Compression = Literal["zstd", "lz4"]

DEFAULT_MAX_BYTES = 1 << 30
MAX_CHANNELS = 256
_MAX_VALUES_A_TOKEN = 1 << 20
_MAX_METADATA_BYTES = 16 << 20
_BATCH_BYTES = 64 << 20
_PLACEHOLDER = secrets.token_hex(CHECKSUM_DIGITS // 2).encode()
"""Stands for the checksum until that is known. It is random, so nothing else in the bytes is like it."""


def encode(samples: Iterable[Sample], *, compression: Compression | None = None) -> memoryview:
    """Return the samples as one Arrow IPC stream. It has the schema of a shard, a checksum, their scopes and origin.

    Args:
        samples: `Sample` objects, or a `Samples`, which is needed if they have user channels or images.
        compression: `"zstd"` or `"lz4"`. Compressed bytes cannot be decoded without a copy.
    """
    if isinstance(samples, SampleSequence):
        return _encoded(samples if isinstance(samples, Samples) else Samples(samples), compression, with_scopes=True)
    listed = list(samples)
    return _encoded(Samples(listed), compression, with_scopes=has_lineage(listed))


def encode_as_one_scope(samples: Samples, compression: Compression | None = None) -> memoryview:
    """Return wire bytes that decode as a new scope, as a put and a step do. Ids that would meet get a suffix."""
    return _encoded(samples, compression, with_scopes=False)


def has_lineage(samples: list[Sample]) -> bool:
    """Tell whether any sample was not made by hand."""
    return any(isinstance(sample, Sample) and sample.lineage for sample in samples)


def _encoded(samples: Samples, compression: Compression | None, *, with_scopes: bool) -> memoryview:
    check_compression(compression)
    provenance = encode_provenance(samples, with_scopes=with_scopes)
    if provenance is not None and len(provenance) > MAX_PROVENANCE_BYTES:
        raise WireError(
            f"the scopes and the origin take over {MAX_PROVENANCE_BYTES} bytes. Send fewer samples at a time."
        )
    batches = [chunk.batch for chunk in samples.chunks()] or [pa.RecordBatch.from_pylist([], samples.schema)]
    _check_channel_limits(samples.channels)
    for first, batch in zip(samples.chunk_starts.tolist(), batches, strict=False):
        _check_metadata_size(batch, first)
    if samples.image_processor and len(batches) > 1:  # so that each image is there once
        batches = [pa.concat_batches(batches)]
    elif len(batches) > MAX_BATCHES:
        batches = list(cut_shards(batches, samples.channels, _BATCH_BYTES))
    return _sealed(batches, compression, provenance)


def encode_batch(batch: pa.RecordBatch) -> memoryview:
    """Return wire bytes with rows that were taken from other wire bytes, and so are within the limits."""
    return _sealed([batch], None, None)


def check_compression(compression: Compression | None) -> None:
    if compression is not None:
        check_choice("compression", compression, get_args(Compression))


def _sealed(batches: list[pa.RecordBatch], compression: Compression | None, provenance: bytes | None) -> memoryview:
    metadata = {CHECKSUM_KEY: _PLACEHOLDER}
    if provenance is not None:
        metadata[PROVENANCE_KEY] = provenance

    def write(sink: pa.NativeFile) -> pa.NativeFile:
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with pa.ipc.new_stream(sink, batches[0].schema, options=options) as writer:
            writer.write_batch(batches[0], custom_metadata=metadata)
            for batch in batches[1:]:
                writer.write_batch(batch)
        return sink

    if compression is None:
        # Measured first, since a growing buffer would copy everything again.
        content = pa.allocate_buffer(write(pa.MockOutputStream()).size())
        write(pa.FixedSizeBufferWriter(content))
    else:
        content = write(pa.BufferOutputStream()).getvalue()
    data = memoryview(content).cast("B")
    found = re.search(_PLACEHOLDER, data)
    assert found is not None
    at = found.start()
    data[at : at + CHECKSUM_DIGITS] = _checksum(data, at)
    return data.toreadonly()


def _checksum(data: memoryview, at: int) -> bytes:
    digest = xxhash.xxh3_64(data[:at])
    digest.update(data[at + CHECKSUM_DIGITS :])
    return digest.hexdigest().encode()


def decode(buffer: Any, *, max_bytes: int = DEFAULT_MAX_BYTES) -> Samples:
    """Return the samples in `buffer` after checking every byte, or raise a `WireError`.

    Args:
        buffer: Any bytes-like object. The samples are views of it, so do not write to it afterwards.
        max_bytes: The limit on its size, and on its size once decompressed.
    """
    return with_own_scopes(*_decoded(buffer, max_bytes))


def decode_as_one_scope(buffer: Any, max_bytes: int) -> Samples:
    """Like `decode`, but return one new scope with the ids that the columns have."""
    return _decoded(buffer, max_bytes)[0]


def stored_facts(content: pa.Buffer) -> Facts:
    """Return the facts of wire bytes that have been decoded before."""
    return decode_provenance(read_outline(memoryview(content).cast("B")).provenance).facts


def _decoded(buffer: Any, max_bytes: int) -> tuple[Samples, WireProvenance]:
    check_count("max_bytes", max_bytes)
    try:
        data = memoryview(buffer).cast("B")
    except (TypeError, ValueError):
        raise WireError(f"decode takes contiguous bytes, but it was given a {type(buffer).__name__}.") from None
    check_size("has", len(data), max_bytes)
    try:
        unpacked, at, text = read_outline(data)
    except MalformedError as error:
        raise corrupt(error) from None
    check_size("unpacks to", unpacked, max_bytes)
    if at is not None and data[at : at + CHECKSUM_DIGITS] != _checksum(data, at):
        raise corrupt("the checksum does not match")
    try:
        provenance = decode_provenance(text)
        return _read(pa.py_buffer(data), provenance.facts), provenance
    except (SampleError, FormatError) as error:
        raise WireError(str(error)) from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise corrupt(error) from None


def check_size(verb: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise WireError(
            f"the stream {verb} {size} bytes, but the limit is {max_bytes}. Send fewer samples at a time, or raise it."
        )


def open_stream(content: pa.Buffer) -> pa.RecordBatchStreamReader:
    return pa.ipc.open_stream(content, options=READ_OPTIONS)


def _read(content: pa.Buffer, facts: Facts) -> Samples:
    reader = open_stream(content)
    channels = checked_channels(reader.schema)
    batches: list[pa.RecordBatch] = []
    first = 0
    for batch in reader:
        _check_metadata_size(batch, first)
        if len(batch):
            batches.append(checked_chunk(batch, channels, first).batch)
        first += len(batch)
    return Samples.from_checked(batches, channels, facts=facts)


def checked_channels(schema: pa.Schema) -> Sequence[Channel]:
    if METADATA_KEY not in (schema.metadata or {}):
        raise WireError("the Arrow schema has no datastream metadata, so it is not one of samples. Use wire.encode.")
    channels = merge_channels(declared_channels(schema))
    _check_channel_limits(channels)
    expected = sample_schema(channels, schema.names, image_processor_of(schema))
    if not schema.equals(expected):
        for place, (actual, wanted) in enumerate(zip_longest(schema, expected)):
            if actual is None or wanted is None or not actual.equals(wanted):
                raise WireError(f"column {place} is {_describe(actual)}, but it must be {_describe(wanted)}.")
        raise WireError("the stream has another byte order than this machine.")
    return channels


def _check_channel_limits(channels: Sequence[Channel]) -> None:
    if len(channels) > MAX_CHANNELS:
        raise WireError(f"the stream declares {len(channels)} channels, but the limit is {MAX_CHANNELS}.")
    for channel in channels:
        if not channel.is_ragged and math.prod(channel.shape) > _MAX_VALUES_A_TOKEN:
            raise WireError(
                f"channel {channel.name} has the shape {channel.shape!r:.80}, but the limit is "
                f"{_MAX_VALUES_A_TOKEN} values for each token."
            )


def _describe(field: pa.Field | None) -> str:
    return (
        "absent" if field is None else f"{field.name:.80}: {field.type!s:.200}{'' if field.nullable else ' not null'}"
    )


def _check_metadata_size(batch: pa.RecordBatch, first: int) -> None:
    """Parsed JSON can take twenty times the memory of its text."""
    batch.validate()
    if batch["metadata"].get_total_buffer_size() > _MAX_METADATA_BYTES:
        batch["metadata"].validate(full=True)
        row = pc.index(pc.greater(pc.binary_length(batch["metadata"]), _MAX_METADATA_BYTES), True).as_py()
        if row >= 0:
            raise WireError(f"sample {first + row}: metadata is over the limit of {_MAX_METADATA_BYTES} bytes.")
