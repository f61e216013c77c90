"""The per-sample index, from which steps are planned without touching tokens."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.sample.channel import ADVANTAGES
from datastream.sample.chunk import Chunk, buffer_view
from datastream.sample.ids import Grouping, Ids, Numbers
from datastream.sample.images.column import SPAN_FIELDS
from datastream.sample.images.spans import NO_SPANS, ImageSpans
from datastream.sample.targets import count_targets

INDEX_SCHEMA = pa.schema(
    pa.field(name, kind, nullable=False)
    for name, kind in {
        "length": pa.int32(),
        "targets": pa.int32(),
        "first_target": pa.int32(),
        "zero_advantages": pa.uint8(),
        "rollout": pa.int64(),
        "group": pa.int64(),
    }.items()
)
_SPANS = pa.field("image_spans", pa.list_(pa.struct(SPAN_FIELDS)), nullable=False)
IMAGE_INDEX_SCHEMA = INDEX_SCHEMA.append(_SPANS)
"""That of a write which has images."""
_DTYPES = [field.type.to_pandas_dtype() for field in INDEX_SCHEMA]


class SampleIndex(NamedTuple):
    """One entry for each sample, 29 bytes in all. A rollout or a group is named by the number of its first sample."""

    length: NDArray[np.int32]
    targets: NDArray[np.int32]
    first_target: NDArray[np.int32]
    zero_advantages: NDArray[np.uint8]
    rollout: NDArray[np.int64]
    group: NDArray[np.int64]

    @classmethod
    def of(cls, chunks: Iterable[Chunk], scopes: Numbers | None = None) -> "SampleIndex":
        builder = IndexBuilder(chunks)
        return builder.finish(builder.ids.grouping(scopes))

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> "SampleIndex":
        return cls(*(buffer_view(c.buffers()[1], t, 0, len(c)) for c, t in zip(batch.columns, _DTYPES, strict=False)))

    @classmethod
    def concat(cls, parts: Sequence["SampleIndex"]) -> "SampleIndex":
        if len(parts) == 1:
            return parts[0]
        return cls._make(map(np.concatenate, zip([np.empty(0, dtype) for dtype in _DTYPES], *parts, strict=True)))

    def starting_at(self, first: int) -> "SampleIndex":
        """Return the index of the same samples when `first` others come before them."""
        return self._replace(rollout=self.rollout + first, group=self.group + first)

    def of_whole_groups(self, numbers: Numbers) -> "SampleIndex":
        """Return the index of some samples, which ascend and leave no group in part."""
        part = SampleIndex._make(column[numbers] for column in self)
        return part._replace(rollout=numbers.searchsorted(part.rollout), group=numbers.searchsorted(part.group))

    def matches(self, other: "SampleIndex", first: int) -> bool:
        """Tell whether `other` is the part of this index that starts at sample `first`."""
        return bool(self.to_arrow().slice(first, len(other.length)).equals(other.to_arrow()))

    def to_arrow(self) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays([pa.array(column) for column in self], schema=INDEX_SCHEMA)


def with_spans(index: pa.RecordBatch, spans: ImageSpans) -> pa.RecordBatch:
    if len(spans.sample) == 0:
        return index
    entries = pa.StructArray.from_arrays([pa.array(spans.start), pa.array(spans.stop)], fields=SPAN_FIELDS)
    offsets = spans.sample.searchsorted(np.arange(len(index) + 1)).astype(np.int32)
    return index.append_column(_SPANS, pa.ListArray.from_arrays(offsets, entries, _SPANS.type))


def stored_spans(index: pa.RecordBatch) -> ImageSpans:
    if _SPANS.name not in index.schema.names:
        return NO_SPANS
    column = index[_SPANS.name]
    column.validate(full=True)
    starts, stops = (part.to_numpy() for part in column.flatten().flatten())
    return ImageSpans(np.repeat(np.arange(len(index)), column.value_lengths().to_numpy()), starts, stops)


class IndexBuilder:
    """Builds an index a chunk at a time, and keeps no chunk."""

    def __init__(self, chunks: Iterable[Chunk] = ()) -> None:
        self._facts: list[tuple[NDArray[Any], ...]] = []
        self._spans: list[ImageSpans] = []
        self.ids = Ids()
        for chunk in chunks:
            self.add(chunk)

    def __len__(self) -> int:
        return sum(len(facts[0]) for facts in self._facts)

    def add(self, chunk: Chunk) -> None:
        self._facts.append((chunk.lengths, *count_targets(chunk), _zero_advantages(chunk)))
        self.ids.add(chunk.batch)
        # Copied, or the views would keep the chunk.
        spans = chunk.images.spans() if chunk.images else NO_SPANS
        self._spans.append(ImageSpans(spans.sample.copy(), spans.start.copy(), spans.stop.copy()))

    def spans(self) -> ImageSpans:
        firsts = accumulate((len(facts[0]) for facts in self._facts), initial=0)
        return ImageSpans.concat(zip(firsts, self._spans, strict=False))

    def finish(self, grouping: Grouping) -> SampleIndex:
        if not self._facts:
            return SampleIndex.concat([])
        return SampleIndex._make((*map(np.concatenate, zip(*self._facts, strict=True)), *grouping))

    def to_store(self, first: int) -> SampleIndex:
        """Return the index file of a write whose first sample has the number `first`. Its groups span tenants."""
        return self.finish(self.ids.grouping_within(self.ids.spaces(None), None)).starting_at(first)

    def describes(self, stored: SampleIndex, first: int) -> bool:
        """Tell whether these chunks are those of the write that starts at sample `first`."""
        # An index file may also leave the tenants out of its rollouts.
        return stored.matches(self.to_store(first), first) or stored.matches(
            self.finish(self.ids.grouping_within(None, None)).starting_at(first), first
        )


def _zero_advantages(chunk: Chunk) -> NDArray[np.uint8]:
    column = chunk.columns.get(ADVANTAGES.name)
    if column is None:
        return np.zeros(len(chunk), np.uint8)
    starts, has_values = column.offsets[:-1] - column.offsets[0], np.diff(column.offsets) > 0
    is_nonzero, has_nonzero = column.values[column.offsets[0] : column.offsets[-1]] != 0, np.zeros(len(chunk), bool)
    has_nonzero[has_values] = np.logical_or.reduceat(is_nonzero, starts[has_values])
    return np.asarray(column.is_set & ~has_nonzero, np.uint8)
