"""Sequences of samples that are held as Arrow record batches."""

import copy
import hashlib
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, overload

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from datastream.errors import OutOfRangeError, SampleError
from datastream.sample.channel import BUILT_IN, LOSS_MASK, Channel, merge_channels
from datastream.sample.chunk import Chunk, Column
from datastream.sample.encode import encode_samples
from datastream.sample.ids import Ids, Numbers
from datastream.sample.images.settings import ImageSettings, as_settings, common_settings
from datastream.sample.images.spans import ImageSpans
from datastream.sample.index import SampleIndex
from datastream.sample.lazy import cached_property
from datastream.sample.origin import Origin
from datastream.sample.sample import Sample, covered_length
from datastream.sample.schema import declared_channels, image_processor_of, sample_schema, trimmed, widen
from datastream.sample.scopes import all_scopes, batches_apart, is_constant, own_chunks
from datastream.sample.validate import check_images, checked_chunk
from datastream.sample.values import as_numbers, cast_values, naming_sample

if TYPE_CHECKING:
    from datastream.store.dataset import Dataset

MixBy = Literal["samples", "tokens"]

_CHUNK_BYTES = 64 << 20
_ROWS_AT_ONCE = 1024


class SampleSequence(Sequence[Sample]):
    """The interface of datasets, samples in memory, mixtures and every view of them: rows that lie in chunks."""

    channels: tuple[Channel, ...]
    """The built-in channels that some sample sets, and all user-declared ones."""
    schema: pa.Schema
    chunk_starts: NDArray[np.int64]
    """The number of each chunk's first sample, and then the count of samples."""
    origin: Origin | None = None
    """The tokenizer and template that made the tokens, if they are known."""
    location: str | None = None
    """The folder or the URL of a dataset, without credentials, and so fit to print."""
    weights: tuple[float, ...] | None = None
    """The shares that were given for the `sources`."""
    by: MixBy = "samples"
    known_prefixes: tuple[Numbers, Numbers] | None = None
    """What `common_prefixes` gives for all samples at their full lengths, if that is known without reading them."""

    @property
    def sources(self) -> tuple["SampleSequence", ...]:
        """The sources of a mixture. Any other sequence is its own source."""
        return (self,)

    @property
    def datasets(self) -> tuple["Dataset", ...]:
        """The stored datasets from which the samples are read."""
        return ()

    @property
    def is_remote(self) -> bool:
        """Whether reading a sample may have to download a shard."""
        return any(dataset.is_remote for dataset in self.datasets)

    @property
    def shard_starts(self) -> Numbers:
        """Where the runs of samples start that a shuffle takes together, and then the count of samples."""
        # Samples in memory are one shard, since how they happen to be chunked must not change their order.
        return np.array([0, len(self)])

    @cached_property
    def sample_index(self) -> SampleIndex:
        """Each sample's length, targets, rollout and group. A dataset stores them, so none of its shards is read."""
        return SampleIndex.of(own_chunks(self), all_scopes(self))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the data that does not depend on where it is kept. Stored loader states rely on its value."""
        digest = hashlib.sha256()
        for part in self._fingerprinted():
            digest.update(part)
        return digest.hexdigest()[:32]

    def _fingerprinted(self) -> Iterator[bytes | memoryview]:
        for column in self.sample_index:
            yield np.asarray(column).data
        for name in self.schema.names:
            for chunk in own_chunks(self):
                if name in chunk.columns:
                    offsets, values, _ = chunk.columns[name]
                    yield values[offsets[0] : offsets[-1]].data
        for chunk in own_chunks(self):
            if chunk.images:
                yield from map(chunk.images.digest, chunk.images.numbers.tolist())

    def with_unscoped_ids(self) -> "SampleSequence":
        """Return the samples with the index and the fingerprint that the first release's loader states rely on.

        There, equal ids of samples in memory matched across writes and adapters.
        """
        return self

    @property
    def whole(self) -> "SampleSequence":
        """The sequence that a subset was taken from, or that of a mixture's subsets. Any other is its own whole."""
        return self

    def numbers_in_whole(self, indices: Numbers) -> Numbers:
        return indices

    def holding(self, indices: Numbers) -> tuple["SampleSequence", Numbers]:
        """Return a sequence whose chunks have some samples without a copy, and the number of each there."""
        return self.whole, self.numbers_in_whole(indices)

    @property
    def image_processor(self) -> ImageSettings | None:
        """The settings of the processor that the images are for, or None if there are no images."""
        return image_processor_of(self.schema)

    def image_spans(self) -> ImageSpans:
        """Return where every image is. A dataset has that in its index, so none of its shards is read."""
        chunks = zip(self.chunk_starts.tolist(), own_chunks(self) if self.image_processor else (), strict=False)
        return ImageSpans.concat((first, chunk.images.spans()) for first, chunk in chunks if chunk.images)

    @abstractmethod
    def chunk(self, number: int) -> Chunk: ...

    def chunks(self) -> Iterator[Chunk]:
        return own_chunks(self)

    def verified_chunk(self, number: int) -> Chunk:
        """Return a chunk that is fit to be copied: a stored one is checked in full."""
        return self.chunk(number)

    def copy_rows(self, number: int, rows: Numbers) -> pa.RecordBatch:
        return trimmed(self.chunk(number).batch.take(rows))

    def scopes(self, indices: Numbers) -> Numbers:
        """Return the scope of some samples' ids, as numbers below `len(self)`."""
        return np.zeros(len(indices), np.int64)

    def locate(self, indices: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the chunk that holds each sample, and its row there."""
        numbers = self.chunk_starts.searchsorted(indices, "right") - 1
        return numbers, indices - self.chunk_starts.take(numbers)

    def __len__(self) -> int:
        return int(self.chunk_starts[-1])

    @overload
    def __getitem__(self, index: SupportsIndex) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "Sample | Samples":
        if isinstance(index, slice):
            return self.take(np.arange(*index.indices(len(self))))
        (number,), (row,) = self.locate(self._checked_indices([operator.index(index)]))
        return self.chunk(int(number)).samples(row, row + 1)[0]

    def __iter__(self) -> Iterator[Sample]:
        for chunk in own_chunks(self):
            for start in range(0, len(chunk), _ROWS_AT_ONCE):
                yield from chunk.samples(start, start + _ROWS_AT_ONCE)

    def take(self, indices: ArrayLike) -> "Samples":
        """Return a copy of the samples at `indices`, in that order."""
        wanted = self._checked_indices(indices)
        blocks = (wanted[start : start + _ROWS_AT_ONCE] for start in range(0, len(wanted), _ROWS_AT_ONCE))
        return Samples.from_checked(map(self._take_block, blocks), self.channels, self.scopes(wanted), self.origin)

    def _take_block(self, indices: NDArray[np.int64]) -> pa.RecordBatch:
        numbers, rows = self.locate(indices)
        parts = [self.copy_rows(number, rows[numbers == number]) for number in np.unique(numbers).tolist()]
        by_chunk = pa.concat_batches([widen(part, self.schema) for part in parts])
        return by_chunk.take(np.argsort(np.argsort(numbers, kind="stable")))

    def _checked_indices(self, indices: ArrayLike) -> NDArray[np.int64]:
        array = np.asarray(indices)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise OutOfRangeError(f"indices must be a list of whole numbers, not {array.dtype} of shape {array.shape}.")
        outside = (array < -len(self)) | (array >= len(self))
        if outside.any():
            raise OutOfRangeError(f"there is no sample {array[outside][0]} among {len(self)} samples.")
        return array.astype(np.int64) % max(len(self), 1)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SampleSequence | list):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} samples, channels {[c.name for c in self.channels]}>"


class Samples(SampleSequence):
    """Validated samples in columnar form: an immutable sequence of `Sample` over one Arrow table.

    Args:
        samples: `Sample` objects, another `Samples`, or a `Dataset`.
        channels: The declaration of every name that the samples use in `Sample.channels`.
        image_processor: For samples with images: the model's processor, or the `image_processor` of other data.
    """

    def __init__(
        self, samples: Iterable[Sample] = (), channels: Iterable[Channel] = (), *, image_processor: Any = None
    ) -> None:
        settings = as_settings(image_processor)
        if isinstance(samples, SampleSequence):
            common_settings([("the samples", samples.image_processor), ("the argument", settings)])
            batches = (chunk.batch for chunk in own_chunks(samples))
            self._adopt(batches, merge_channels(channels, samples.channels), all_scopes(samples), samples.origin)
        else:
            channels = merge_channels(channels)
            self._adopt(checked_batches(samples, channels, _CHUNK_BYTES, settings), channels, None, None)

    @classmethod
    def from_checked(
        cls,
        batches: Iterable[pa.RecordBatch],
        channels: Iterable[Channel],
        scopes: Numbers | None = None,
        origin: Origin | None = None,
    ) -> Self:
        """Wrap record batches that have been validated. Without `scopes`, one for each row, they are one scope."""
        samples = cls.__new__(cls)
        samples._adopt(batches, channels, scopes, origin)
        return samples

    def _adopt(
        self,
        batches: Iterable[pa.RecordBatch],
        channels: Iterable[Channel],
        scopes: Numbers | None,
        origin: Origin | None,
    ) -> None:
        batches = [trimmed(batch) for batch in batches if len(batch)]
        named = ((f"part {n} of the samples", image_processor_of(batch.schema)) for n, batch in enumerate(batches))
        stored = {name for batch in batches for name in batch.schema.names}
        self.channels = merge_channels(channels, (channel for name, channel in BUILT_IN.items() if name in stored))
        self.schema = sample_schema(self.channels, stored, common_settings(named))
        self._chunks = [Chunk(widen(batch, self.schema), self.channels) for batch in batches]
        self.chunk_starts = np.cumsum([0, *map(len, batches)])
        self.origin = origin
        self._scopes = None if scopes is None or is_constant(scopes) else np.unique(scopes, return_inverse=True)[1]

    def chunk(self, number: int) -> Chunk:
        return self._chunks[number]

    def scopes(self, indices: Numbers) -> Numbers:
        return super().scopes(indices) if self._scopes is None else self._scopes.take(indices)

    def with_unscoped_ids(self) -> "Samples":
        if not self:
            return self
        grouping = Ids(chunk.batch for chunk in self._chunks).grouping_within(None, None)
        unscoped = copy.copy(self)
        unscoped.sample_index = self.sample_index._replace(rollout=grouping.rollout, group=grouping.group)
        return unscoped

    def chunks(self) -> Iterator[Chunk]:
        """Yield the chunks as one scope, as `table` has them, so that they can be sent or stored as they are."""
        return iter(self._chunks if self._scopes is None else self._chunks_apart)

    @cached_property
    def _chunks_apart(self) -> list[Chunk]:
        return [Chunk(batch, self.channels) for batch in batches_apart(self)]

    @cached_property
    def table(self) -> pa.Table:
        """The Arrow table, with one row for each sample. Where two scopes use one id, the later gets a suffix."""
        return pa.Table.from_batches([chunk.batch for chunk in self.chunks()], self.schema)

    def with_channel(self, channel: Channel | str, values: Iterable[ArrayLike | None]) -> "Samples":
        """Return a copy in which `channel` has `values`: one array for each sample, or None to leave it unset."""
        if isinstance(channel, str):
            known = BUILT_IN | {declared.name: declared for declared in self.channels}
            if channel not in known:
                raise SampleError(f"channel {channel} is not declared. Pass Channel({channel!r}, dtype) instead.")
            channel = known[channel]
        rows = list(values)
        if len(rows) != len(self):
            raise SampleError(f"{channel.name} has values for {len(rows)} samples, but there are {len(self)}.")
        channels = merge_channels(self.channels, [channel])
        batches = []
        for chunk, (start, stop) in zip(self._chunks, pairwise(self.chunk_starts.tolist()), strict=True):
            column = _cast_column(channel, rows[start:stop], chunk, start)
            batches.append(with_column(chunk.batch, channels, channel, column))
            if channel == LOSS_MASK:
                check_images(Chunk(batches[-1], channels), start)
        return Samples.from_checked(batches, channels, self._scopes, self.origin)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_checked, ([chunk.batch for chunk in self._chunks], self.channels, self._scopes, self.origin)


class SameRows(SampleSequence):
    """The base of a view that has the rows of `base` and makes its own chunks of them, with some more `channels`."""

    def __init__(self, base: SampleSequence, channels: Iterable[Channel] = ()) -> None:
        added = tuple(channels)
        self.base = base
        self.channels = merge_channels(base.channels, added)
        stored = [*base.schema.names, *(channel.name for channel in added)]
        self.schema = sample_schema(self.channels, stored, base.image_processor)
        self.chunk_starts, self.origin = base.chunk_starts, base.origin

    def scopes(self, indices: Numbers) -> Numbers:
        return self.base.scopes(indices)


def with_column(batch: pa.RecordBatch, channels: Iterable[Channel], channel: Channel, column: Column) -> pa.RecordBatch:
    """Return the batch with these values, which must be valid, for one of the `channels` that it then declares."""
    schema = sample_schema(channels, [*batch.schema.names, channel.name], image_processor_of(batch.schema))
    place = schema.get_field_index(channel.name)
    return widen(batch, schema).set_column(place, schema.field(place), column.to_arrow(channel))


def with_records(samples: Samples, **columns: list[Any]) -> Samples:
    """Return a copy with other values, which must be valid, in some record columns such as `status`."""
    table = pa.Table.from_batches([chunk.batch for chunk in own_chunks(samples)], samples.schema)
    for name, values in columns.items():
        field = table.field(name)
        table = table.set_column(table.schema.get_field_index(name), field, pa.array(values, field.type))
    return Samples.from_checked(table.to_batches(), samples.channels, all_scopes(samples), samples.origin)


class SampleBatches(Iterable[Sample]):
    """Samples that arrive as validated record batches, each of which declares its channels. They can be read once.

    `origin` gives what is known of their tokenizer so far, which reading them may add to.
    """

    def __init__(self, batches: Iterator[pa.RecordBatch], origin: Callable[[], Origin | None] = lambda: None) -> None:
        self.batches, self.origin = batches, origin

    def __iter__(self) -> Iterator[Sample]:
        for batch in self.batches:
            yield from Samples.from_checked([batch], declared_channels(batch.schema))


def _cast_column(channel: Channel, rows: list[Any], chunk: Chunk, first: int) -> Column:
    cast = []
    for number, (row, covered) in enumerate(
        zip(rows, covered_length(channel, chunk.lengths, chunk.response_lengths).tolist(), strict=True), first
    ):
        with naming_sample(number):
            cast.append(None if row is None else cast_values(channel, as_numbers(channel.name, row), covered))
    return Column.from_rows(cast, channel)


def checked_batches(
    samples: Iterable[Sample], channels: Iterable[Channel], size: int, image_processor: ImageSettings | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield validated record batches of one scope. Those made from `Sample` objects take about `size` bytes."""
    if isinstance(samples, SampleBatches):
        yield from samples.batches
        return
    first = 0
    for batch in encode_samples(samples, channels, image_processor, size):
        # A sample was checked when it was made, but its arrays can have been written to since.
        yield checked_chunk(batch, declared_channels(batch.schema), first).batch
        first += len(batch)
