"""Some groups of a dataset, without a copy."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from datastream.sample.chunk import Chunk
from datastream.sample.ids import Numbers
from datastream.sample.images.spans import ImageSpans
from datastream.sample.index import SampleIndex
from datastream.sample.lazy import cached_property
from datastream.sample.samples import SampleSequence
from datastream.sample.source_records import RecordRefs

if TYPE_CHECKING:
    from datastream.store.dataset import Dataset


class Subset(SampleSequence):
    """The samples of `whole` that have the given `numbers`, which ascend and leave no group in part.

    A stream reads them where they lie in `whole`. Each call of `chunk` copies what is kept of one shard.
    """

    def __init__(self, whole: SampleSequence, numbers: Numbers) -> None:
        self._whole, self.numbers = whole, numbers
        self.channels, self.schema, self.scope_names = whole.channels, whole.schema, whole.scope_names
        self.origin, self.scorers = whole.origin, whole.scorers
        starts = numbers.searchsorted(whole.chunk_starts)
        self._whole_chunks = np.flatnonzero(np.diff(starts))
        self.chunk_starts = np.append(starts[self._whole_chunks], len(numbers))

    @property
    def whole(self) -> SampleSequence:
        return self._whole

    def numbers_in_whole(self, indices: Numbers) -> Numbers:
        return self.numbers.take(indices)

    @property
    def datasets(self) -> tuple["Dataset", ...]:
        return self.whole.datasets

    @property
    def shard_starts(self) -> Numbers:
        return np.unique(self.numbers.searchsorted(self.whole.shard_starts))

    @cached_property
    def sample_index(self) -> SampleIndex:
        return self.whole.sample_index.of_whole_groups(self.numbers)

    def _fingerprinted(self) -> Iterator[bytes]:
        yield self.whole.fingerprint.encode()
        yield self.numbers.tobytes()

    def rest(self) -> "Subset":
        return Subset(self.whole, np.delete(np.arange(len(self.whole)), self.numbers))

    def place(self, number: int) -> tuple[int, Numbers]:
        """Return the chunk of `whole` that a chunk comes from, and its rows there."""
        own = int(self._whole_chunks[number])
        return own, self.numbers[slice(*self.chunk_starts[number : number + 2])] - self.whole.chunk_starts[own]

    def chunk(self, number: int) -> Chunk:
        own, rows = self.place(number)
        return self._part(self.whole.chunk(own), rows)

    def verified_chunk(self, number: int) -> Chunk:
        own, rows = self.place(number)
        return self._part(self.whole.verified_chunk(own), rows)

    def _part(self, chunk: Chunk, rows: Numbers) -> Chunk:
        return chunk if len(rows) == len(chunk) else Chunk(chunk.take(rows), self.channels)

    def copy_rows(self, number: int, rows: Numbers) -> pa.RecordBatch:
        own, kept = self.place(number)
        return self.whole.copy_rows(own, kept[rows])

    def image_spans(self) -> ImageSpans:
        return self.whole.image_spans().of_samples(self.numbers)

    def scopes(self, indices: Numbers) -> Numbers:
        return self.whole.scopes(self.numbers.take(indices))

    def record_refs(self, indices: Numbers) -> RecordRefs:
        return self.whole.record_refs(self.numbers.take(indices))
