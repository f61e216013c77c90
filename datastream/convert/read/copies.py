"""Samples that exist already, in a dataset or an export. They travel as Arrow columns, many to a record."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from datastream.convert.read.records import Provenance, Record
from datastream.convert.read.rows import as_provenance, as_record_id, sample_as_row, sample_fields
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
from datastream.sample.source_records import SourceRecord
from datastream.sample.validate import checked_chunk
from datastream.sample.values import as_numbers, naming_sample
from datastream.store.importing.hf import PROVENANCE, RECORD_ID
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
    provenance, first = Provenance(scope, samples.origin, samples.scorers), 0
    for piece in cut_shards(batches_apart(samples, verify=True), (), _RECORD_BYTES):
        yield _record(piece, f"{name}, sample {first}", provenance, samples.records(range(first, first + len(piece))))
        first += len(piece)


def export_records(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], name: str, provenance: Provenance | None
) -> Iterator[Record]:
    """Read rows that have a dataset's own columns. `provenance` is for those that state none."""
    channels, settings = declared_channels(schema), image_processor_of(schema)
    added = [column for column in (PROVENANCE, RECORD_ID) if column in schema.names and column not in _names(channels)]
    ids: deque[int | None] = deque()

    def checked() -> Iterator[tuple[str | None, pa.RecordBatch]]:
        first = 0
        for batch in batches:
            stated = batch[PROVENANCE].to_pylist() if PROVENANCE in added else [None] * len(batch)
            ids.extend(map(as_record_id, batch[RECORD_ID].to_pylist() if RECORD_ID in added else [None] * len(batch)))
            batch = batch.drop_columns(added)
            batch = with_shared_images(batch, settings, first) if settings else batch
            batch = checked_chunk(batch.cast(sample_schema(channels, schema.names, settings)), channels, first).batch
            first += len(batch)
            for text, same in groupby(stated):
                count = len(list(same))
                yield text, batch[:count]
                batch = batch[count:]

    first = 0
    for text, run in groupby(checked(), itemgetter(0)):
        own = provenance if text is None else as_provenance(text).within(provenance)
        for piece in cut_shards(map(itemgetter(1), run), (), _RECORD_BYTES):
            sources = (SourceRecord(ids.popleft(), None, None, None) for _ in range(len(piece)))
            yield _record(piece, f"{name}, sample {first}", own, list(sources))
            first += len(piece)


def _names(channels: Iterable[Channel]) -> set[str]:
    return {channel.name for channel in channels}


def _record(
    piece: pa.RecordBatch, where: str, provenance: Provenance | None, sources: list[SourceRecord | None]
) -> Record:
    for place in reversed(range(1, len(sources))):  # or a long document would be there once for each of its pieces
        source, before = sources[place], sources[place - 1]
        if source and before and source.piece and source.content == before.content:
            sources[place] = msgspec.structs.replace(source, content=None)
    return Record(where, as_stream([piece], piece.schema), "arrow", provenance=provenance, sources=sources)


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
    source: SourceRecord | None
    folder: None = None

    def content(self) -> dict[str, Any]:
        return sample_fields(self.sample, self.channels, self.image_processor)

    def text(self) -> str:
        return msgspec.json.encode(sample_as_row(self.sample, self.channels, self.image_processor)).decode()


def one_by_one(record: Record) -> list[CopiedSample]:
    chunk, (name, _, first) = chunk_of(record), record.where.rpartition(" ")
    channels, samples = declared_channels(chunk.batch.schema), enumerate(chunk.samples(0, len(chunk)), int(first))
    settings = image_processor_of(chunk.batch.schema)
    copies: list[CopiedSample] = []
    for (number, sample), source in zip(samples, record.sources, strict=True):
        if source and source.piece and source.content is None and copies and copies[-1].source:
            source = msgspec.structs.replace(source, content=copies[-1].source.content)
        where = f"{name} {number} ({source.place})" if source and source.place else f"{name} {number}"
        copies.append(CopiedSample(where, record.provenance, sample, channels, settings, source))
    return copies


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
