"""Joining the rows of several puts."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from datastream.sample.channel import merge_channels
from datastream.sample.ids import ID_COLUMNS, Ids, Numbers
from datastream.sample.origin import NO_FACTS, Facts
from datastream.sample.samples import Samples
from datastream.sample.schema import declared_channels
from datastream.sample.scopes import batches_apart

_LARGE_BYTES = 1 << 20
BATCH_BYTES = 256 << 20
"""Well below the 2 GiB of an Arrow array, and of a gRPC message."""


def concatenated(parts: Sequence[pa.Table], facts: Facts = NO_FACTS) -> Samples:
    """Return the rows with their ids as they are. Small record batches are merged, and large ones are not copied."""
    schemas = {frozenset(part.schema.metadata.items()): part.schema for part in parts}
    channels = merge_channels(*map(declared_channels, schemas.values()))
    batches = [batch for part in parts for batch in part.to_batches() if len(batch)]
    return Samples.from_checked(_merged(batches), channels, facts=facts)


def _merged(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    run: list[pa.RecordBatch] = []
    room = BATCH_BYTES
    for batch in batches:
        size = batch.get_total_buffer_size()
        if size >= _LARGE_BYTES:
            size = BATCH_BYTES
        if run and (size > room or not batch.schema.equals(run[0].schema, check_metadata=True)):
            yield _as_one(run)
            run, room = [], BATCH_BYTES
        run.append(batch)
        room -= size
    if run:
        yield _as_one(run)


def _as_one(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def without_unset(table: pa.Table) -> pa.Table:
    """Drop the column of each channel that no row sets. A trainer would take it for one that they should set."""
    names = {channel.name for channel in declared_channels(table.schema)}.intersection(table.schema.names)
    unset = [name for name in names if table[name].null_count == len(table)]
    return table.drop_columns(unset) if unset else table


def _is_shared(ids: pa.ChunkedArray, spaces: Numbers) -> bool:
    first = pc.index_in(ids, ids, skip_nulls=True).fill_null(-1).to_numpy()
    return bool(((first >= 0) & (spaces[first] != spaces)).any())


def with_ids_apart(samples: Samples, scopes: Numbers) -> Samples:
    """Return the samples as one scope. Where two of `scopes`, or two tenants, use one id, the later gets a suffix."""
    batches = [chunk.batch for chunk in samples.chunks()]
    ids = Ids(batches)
    spaces = ids.spaces(scopes)
    if spaces is None or not any(_is_shared(ids.column(name), spaces) for name in ID_COLUMNS):
        return samples
    apart = batches_apart(Samples.from_checked(batches, samples.channels, spaces))
    return Samples.from_checked(apart, samples.channels, facts=samples.facts)
