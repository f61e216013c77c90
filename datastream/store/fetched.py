"""Samples that lie in another process. Their index is at hand, and each reader fetches just the rows that it needs."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from datastream.sample.chunk import Chunk
from datastream.sample.images.spans import ImageSpans
from datastream.sample.index import SampleIndex
from datastream.sample.samples import Samples, SampleSequence


class FetchedSamples(SampleSequence):
    """Its ids are of one scope.

    Args:
        order: With `common`, what `common_prefixes` gives for all of the samples at their full lengths.
        name: Differs between any two sequences whose samples differ.
    """

    def __init__(
        self,
        index: SampleIndex,
        order: NDArray[np.int64],
        common: NDArray[np.int64],
        name: str,
        spans: ImageSpans,
    ) -> None:
        self.sample_index, self.known_prefixes = index, (order, common)
        self.scope_names, self._spans = [name], spans
        self._held: tuple[NDArray[np.int64], Samples] | None = None
        self._chunks: dict[int, Chunk] = {}

    @abstractmethod
    def _fetch(self, indices: NDArray[np.int64]) -> Samples:
        """Return the samples at some ascending indices."""

    def _fingerprinted(self) -> Iterator[bytes]:
        yield self.scope_names[0].encode()

    def image_spans(self) -> ImageSpans:
        return self._spans

    def holding(self, indices: NDArray[np.int64]) -> tuple[Samples, NDArray[np.int64]]:
        """Return samples in memory that include those at `indices`, and the place of each among them."""
        if len(indices) == 0:
            return Samples.from_checked([], self.channels), indices
        # The last fetch is kept, as a batch's samples are often asked for after the batch.
        held = self._held
        if held is None or not np.isin(indices, held[0]).all():
            wanted = np.unique(indices)
            held = self._held = wanted, self._fetch(wanted)
        return held[1], held[0].searchsorted(indices)

    def take(self, indices: ArrayLike) -> Samples:
        samples, places = self.holding(self._checked_indices(indices))
        if not np.array_equal(places, np.arange(len(samples))):
            samples = samples.take(places)
        batches = [chunk.batch for chunk in samples.chunks()]
        return Samples.from_checked(batches, samples.channels, None, self.facts, self.scope_names)

    def chunk(self, number: int) -> Chunk:
        chunk = self._chunks.get(number)
        if chunk is None:
            fetched = self._fetch(np.arange(*self.chunk_starts[number : number + 2]))
            chunk = self._chunks[number] = Chunk(pa.concat_batches(fetched.table.to_batches()), self.channels)
        return chunk
