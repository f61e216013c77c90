"""What a stream reads: samples with their index."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.errors import FormatError
from datastream.plan.planner import Sources
from datastream.plan.tree import Prefixes
from datastream.sample.channel import BUILT_IN, LOSS_MASK, Channel, merge_channels
from datastream.sample.chunk import Chunk
from datastream.sample.images.column import PlacedImage
from datastream.sample.prefixes import common_prefixes
from datastream.sample.samples import SampleSequence
from datastream.sample.targets import response_targets
from datastream.store.mixture import Mixture


class Rows(NamedTuple):
    """Some samples, ready to be copied."""

    chunks: list[Chunk]
    places: NDArray[np.int64]
    """Each sample's chunk, as a place in `chunks`."""
    rows: NDArray[np.int64]
    targets: NDArray[np.int32]
    prompts: NDArray[np.int32]
    origins: NDArray[np.int32]
    """`[2, samples]`: the value of position p is at origin + p in a dense channel of all tokens, or of responses."""
    starts: NDArray[np.int64] | None = None
    """For pieces of documents, the token at which each starts. Positions and `prompts` then count from there."""

    def from_tokens(self, starts: NDArray[np.int64]) -> "Rows":
        """Return each sample without the tokens before its start."""
        moved = starts.astype(np.int32)
        return self._replace(prompts=self.prompts - moved, origins=self.origins + moved, starts=starts)

    def values(self, place: int, channel: Channel) -> NDArray[Any] | None:
        """Return one sample's values from position 0 or from the end of its prompt, or None if it leaves them unset."""
        column = self.chunks[self.places[place]].columns.get(channel.name)
        values: NDArray[Any] | None = None if column is None else column.row(self.rows[place])
        if values is None or self.starts is None or channel.span == "response":
            return values
        return values[self.starts[place] :]

    def images(self, place: int) -> list[PlacedImage]:
        column = self.chunks[self.places[place]].images
        is_later_piece = self.starts is not None and self.starts[place] > 0  # all of its tokens are trained
        return [] if column is None or is_later_piece else column.row(self.rows[place])

    def count_targets(self, max_length: int) -> list[int]:
        """Return the count of targets that each sample keeps if it is cut at `max_length`, which it is longer than."""
        counts = []
        for place, prompt in enumerate(self.prompts.tolist()):
            mask, kept = self.values(place, LOSS_MASK), max(max_length - prompt, 0)
            is_target = response_targets(prompt, kept, None if mask is None else mask[:kept])
            counts.append(int(is_target.sum()) if self.targets[place] else 0)
        return counts


class Source:
    """Samples with their index, and the channels that their batches have."""

    def __init__(self, samples: SampleSequence) -> None:
        self.samples = samples
        self.index = samples.sample_index
        self.sources = _describe_sources(samples)
        # A channel with a default has a value for every sample, so a loop can always rely on its key.
        declared = merge_channels(samples.channels, BUILT_IN.values())
        self.channels = [c for c in declared if c.default is not None or c.name in samples.schema.names]
        # The origins and the prompt of every sample. One table makes a batch's look-up one operation.
        # A chunk's part is filled when the chunk is first read, and takes no memory until then.
        self._extents = np.empty((len(samples), 3), np.int32)
        self._measured: set[int] = set()
        self._checked: set[int] = set()
        self._holder: Source | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.samples,)

    def rows(self, indices: NDArray[np.int64]) -> Rows:
        held, places = self.samples.holding(indices)
        if held is not self.samples:
            holder = self._holder
            if holder is None or holder.samples is not held:
                holder = self._holder = Source(held)
            return holder.rows(places)
        located, rows = self.samples.locate(indices)
        numbers = sorted(set(located.tolist()))
        if self._checked.issuperset(numbers):
            chunks = list(map(self.samples.chunk, numbers))
        else:
            chunks = [self._checked_chunk(number, located, rows) for number in numbers]
        places, extents = np.array(numbers).searchsorted(located), self._extents.take(indices, axis=0).T
        return Rows(chunks, places, rows, self.index.targets.take(indices), extents[2], extents[:2])

    def prefixes(
        self, indices: NDArray[np.int64], lengths: NDArray[np.int64], starts: NDArray[np.int64] | None = None
    ) -> Prefixes:
        """Read some samples, each up to its length, and return what they share. A later piece shares nothing."""
        if starts is not None and starts.any():
            firsts, later = np.flatnonzero(starts == 0), np.flatnonzero(starts)
            order, common = self.prefixes(indices[firsts], lengths[firsts])
            return Prefixes(np.append(firsts[order], later), np.append(common, np.zeros_like(later)))
        if self.samples.known_prefixes:
            whole = Prefixes(*self.samples.known_prefixes)
            places = whole.order.argsort().take(indices)
            order = places.argsort(kind="stable")
            shorter = np.minimum(lengths[order], np.roll(lengths[order], 1))
            return Prefixes(order, np.minimum(whole.between(places[order]), shorter))
        rows = self.rows(indices)
        each = zip([rows.chunks[place] for place in rows.places.tolist()], rows.rows.tolist(), strict=True)
        return Prefixes(*common_prefixes(each, lengths.tolist(), self.channels))

    def _checked_chunk(self, number: int, located: NDArray[np.int64], rows: NDArray[np.int64]) -> Chunk:
        if number in self._checked:
            return self.samples.chunk(number)
        chunk = self.samples.chunk_with(number, rows[located == number])
        if number not in self._measured:
            self._measure(number, chunk)
        if self.samples.is_checked(number):
            self._checked.add(number)
        return chunk

    def _measure(self, number: int, chunk: Chunk) -> None:
        held = slice(*self.samples.chunk_starts[number : number + 2])
        lengths, responses = chunk.lengths, chunk.response_lengths
        if not np.array_equal(lengths, self.index.length[held]):
            raise FormatError(
                f"shard {number} does not have the lengths that the index gives. Run `datastream verify`."
            )
        # Not `pc.equal`, whose Python argument would import pandas and so delay the first batch by half a second.
        is_pending = pc.starts_with(chunk.batch["status"], "pending")
        if is_pending.true_count and self.index.targets[held][np.asarray(is_pending)].any():
            raise FormatError(
                f"shard {number} has pending samples, which are not to be trained, but its older index counts them. "
                "Copy the dataset with `datastream select DIR --out NEW`, which corrects the index."
            )
        extents = self._extents[held]
        np.subtract(lengths.cumsum(dtype=np.int32), lengths, out=extents[:, 0])
        np.subtract(responses.cumsum(dtype=np.int32), lengths, out=extents[:, 1])
        np.subtract(lengths, responses, out=extents[:, 2])
        self._measured.add(number)  # last: a thread or a fork that comes sooner writes the same values again

    @property
    def fingerprint(self) -> str:
        return self.samples.fingerprint


def _describe_sources(samples: SampleSequence) -> Sources:
    shard_starts, first = [], 0
    for source in samples.sources:
        shard_starts.append(first + source.shard_starts)
        first += len(source)
    changes = samples.changes if isinstance(samples, Mixture) else {}
    return Sources(shard_starts, samples.weights, samples.by, changes)
