"""Samples that exist already, in a dataset or an export. They travel as Arrow columns, many to a record."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from datastream.convert.read.records import Provenance, Record
from datastream.convert.read.rows import as_provenance, sample_as_row, sample_fields
from datastream.sample.channel import TOKENS, Channel
from datastream.sample.chunk import Chunk
from datastream.sample.images.column import IMAGES, IMAGES_FIELD, ImageColumn, has_image_column, image_array
from datastream.sample.images.encoded import checked_images
from datastream.sample.images.settings import ImageSettings
from datastream.sample.images.spans import find_spans
from datastream.sample.sample import Sample
from datastream.sample.samples import SampleSequence
from datastream.sample.schema import METADATA_KEY, declared_channels, image_processor_of, sample_schema
from datastream.sample.scopes import batches_apart
from datastream.sample.validate import checked_chunk
from datastream.sample.values import as_numbers, naming_sample
from datastream.store.shards import cut_shards

PROVENANCE_KEY = b"datastream.provenance"
_RECORD_BYTES = 4 << 20
_PART_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.parquet$)")
PLAIN_FIELD = pa.field(IMAGES, pa.list_(pa.struct([("bytes", pa.binary()), ("path", pa.string())])))
_FEATURES = {b"huggingface": b'{"info":{"features":{"images":{"_type":"List","feature":{"_type":"Image"}}}}}'}
"""The metadata by which `datasets` and the Hub take the column for images."""
_BYTES_AT_ONCE = 32 << 20


def holds_samples(schema: pa.Schema) -> bool:
    return METADATA_KEY in (schema.metadata or {}) and {"tokens", "response_length", "status"} <= set(schema.names)


def provenance_of(schema: pa.Schema, name: str) -> Provenance | None:
    """Return what an export says of itself. Where it says nothing, the files of one export share a scope."""
    stated = (schema.metadata or {}).get(PROVENANCE_KEY)
    if stated is not None:
        return as_provenance(stated.decode())
    return Provenance(_PART_NUMBER.sub("", name)) if holds_samples(schema) else None


def sequence_records(samples: SampleSequence, name: str, scope: str) -> Iterator[Record]:
    return _records(batches_apart(samples, verify=True), name, Provenance(scope, samples.origin))


def export_records(schema: pa.Schema, batches: Iterable[pa.RecordBatch], name: str) -> Iterator[Record]:
    def checked() -> Iterator[pa.RecordBatch]:
        first, channels, settings = 0, declared_channels(schema), image_processor_of(schema)
        for batch in batches:
            shared = with_shared_images(batch, settings, first) if settings else batch
            yield checked_chunk(shared.cast(sample_schema(channels, schema.names, settings)), channels, first).batch
            first += len(batch)

    return _records(checked(), name, provenance_of(schema, name))


def _records(batches: Iterable[pa.RecordBatch], name: str, provenance: Provenance | None) -> Iterator[Record]:
    first = 0
    for piece in cut_shards(batches, (), _RECORD_BYTES):
        yield Record(f"{name}, sample {first}", as_stream([piece], piece.schema), "arrow", provenance=provenance)
        first += len(piece)


def as_stream(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return bytes(sink.getvalue())


def chunk_of(record: Record) -> Chunk:
    batch = pa.ipc.open_stream(record.payload).read_next_batch()
    return Chunk(batch, declared_channels(batch.schema))


class CopiedSample(NamedTuple):
    """One sample of a record of columns, for options that look at each. It stands in for a `Record`."""

    where: str
    provenance: Provenance | None
    sample: Sample
    channels: list[Channel]
    image_processor: ImageSettings | None
    folder: None = None

    def fields(self) -> dict[str, Any]:
        return sample_fields(self.sample, self.channels, self.image_processor)

    def text(self) -> str:
        return msgspec.json.encode(sample_as_row(self.sample, self.channels, self.image_processor)).decode()


def one_by_one(record: Record) -> list[CopiedSample]:
    chunk, (name, _, first) = chunk_of(record), record.where.rpartition(" ")
    channels, samples = declared_channels(chunk.batch.schema), enumerate(chunk.samples(0, len(chunk)), int(first))
    settings = image_processor_of(chunk.batch.schema)
    return [CopiedSample(f"{name} {n}", record.provenance, sample, channels, settings) for n, sample in samples]


def plain_schema(schema: pa.Schema) -> pa.Schema:
    if not has_image_column(schema):
        return schema
    return schema.set(schema.get_field_index(IMAGES), PLAIN_FIELD).with_metadata((schema.metadata or {}) | _FEATURES)


def with_plain_images(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Give each row its own bytes, as Parquet needs. It yields parts, as all the copies may not fit in memory."""
    if not has_image_column(batch.schema):
        yield batch
        return
    images = ImageColumn(batch[IMAGES])
    sizes = np.array([len(images.data(number)) for number in range(len(images.dictionary))], np.int64)
    before = np.append(0, sizes[images.numbers].cumsum())[images.offsets[:-1]]
    starts = np.flatnonzero(np.diff(before // _BYTES_AT_ONCE, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True):
        rows = [[(image, None) for image in row] for row in images.copies(start, stop)]
        yield batch[start:stop].drop_columns(IMAGES).append_column(PLAIN_FIELD, pa.array(rows, PLAIN_FIELD.type))


def with_shared_images(batch: pa.RecordBatch, settings: ImageSettings, first: int) -> pa.RecordBatch:
    """Undo `with_plain_images`. The batch's first sample has the number `first`."""
    if has_image_column(batch.schema):  # a shard, or a table of `Samples`
        return batch
    images, spans = [], []
    for number, (tokens, row) in enumerate(zip(batch[TOKENS.name], batch[IMAGES].cast(PLAIN_FIELD.type), strict=True)):
        with naming_sample(first + number):
            images.append(checked_images(IMAGES, [entry and entry["bytes"] for entry in row.as_py() or ()]))
            if images[-1]:
                spans.append(find_spans(as_numbers(TOKENS.name, tokens.values), len(images[-1]), settings))
    return batch.drop_columns(IMAGES).append_column(IMAGES_FIELD, image_array(images, spans))
