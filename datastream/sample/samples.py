"""Sequences of samples that are held as Arrow record batches."""

import copy
import hashlib
import operator
import secrets
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex, overload

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from datastream.errors import OutOfRangeError, SampleError
from datastream.sample.channel import BUILT_IN, LOSS_MASK, SAMPLING_IDS, Channel, merge_channels
from datastream.sample.chunk import Chunk, Column
from datastream.sample.encode import encode_samples
from datastream.sample.ids import Ids, Numbers, keep_apart
from datastream.sample.images.settings import ImageSettings, as_settings, common_settings
from datastream.sample.images.spans import ImageSpans
from datastream.sample.index import SampleIndex
from datastream.sample.lazy import cached_property
from datastream.sample.lineage import TRAINING_SIGNAL, Lineage, record_refs_of
from datastream.sample.origin import NO_FACTS, Facts, Origin, Scorers, common_facts
from datastream.sample.ragged import Ragged
from datastream.sample.sample import Sample, covered_length
from datastream.sample.schema import declared_channels, image_processor_of, sample_schema, trimmed, widen
from datastream.sample.scopes import all_scopes, batches_apart, batches_by_scope, is_constant, own_chunks
from datastream.sample.source_records import RecordRefs, SourceRecord, by_value
from datastream.sample.validate import check_images, check_sampling_ids, checked_chunk
from datastream.sample.values import as_channel_values, cast_values, naming_sample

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
    scorers: Scorers = NO_FACTS.scorers
    """For each channel that `datastream score` stored, the models and temperatures behind it."""
    location: str | None = None
    """The folder or the URL of a dataset, without credentials, and so fit to print."""
    weights: tuple[float, ...] | None = None
    """The shares that were given for the `sources`."""
    by: MixBy = "samples"
    known_prefixes: tuple[Numbers, Numbers] | None = None
    """What `common_prefixes` gives for all samples at their full lengths, if that is known without reading them."""

    @property
    def facts(self) -> Facts:
        """The `origin` and the `scorers` together, as they travel."""
        return Facts(self.origin, self.scorers)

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
                    used: Any = values[offsets[0] : offsets[-1]]
                    if isinstance(used, Ragged):
                        yield _entry_by_entry(used)
                    else:
                        yield used.data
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
        """Return a chunk that is fit to be copied: each value of a stored one is validated too."""
        return self.chunk(number)

    def batches_by_scope(self) -> Iterable[Iterable[pa.RecordBatch]]:
        """Return the verified batches of one scope after another, or of a single one if the scopes are interleaved."""
        return batches_by_scope(self)

    def chunk_with(self, number: int, rows: Numbers) -> Chunk:
        """Return a chunk in which at least these rows have been checked for damage. Read no other row's channels."""
        return self.chunk(number)

    def is_checked(self, number: int) -> bool:
        """Tell whether `chunk` has nothing left to check, and so is as quick as `chunk_with`."""
        return True

    def copy_rows(self, number: int, rows: Numbers) -> pa.RecordBatch:
        return trimmed(self.chunk_with(number, rows).batch.take(rows))

    def scopes(self, indices: Numbers) -> Numbers:
        """Return the scope of some samples' ids, as places in `scope_names`."""
        return np.zeros(len(indices), np.int64)

    @cached_property
    def scope_names(self) -> Sequence[str]:
        """The names under which single samples remember their scopes."""
        return [_new_scope()]

    def record_refs(self, indices: Numbers) -> RecordRefs:
        """Return where the records of some samples are, and read none."""
        return RecordRefs.none(len(indices))

    def records(self, indices: ArrayLike) -> list[SourceRecord | None]:
        """Return what some samples were converted from. Consecutive ones are the quickest to read."""
        return self.record_refs(self._checked_indices(indices)).read()

    def record_ids(self, indices: ArrayLike) -> NDArray[np.uint64]:
        """Return each `Sample.record_id` as a number. A dataset of version 3 reads no shard and no record for that."""
        wanted = self._checked_indices(indices)
        ids: NDArray[np.uint64] = self.record_refs(wanted).keys()["record_id"].copy()
        unknown = np.flatnonzero(ids == 0)
        numbers, rows = self.locate(wanted[unknown])
        for number, places in by_value(numbers):
            ids[unknown[places]] = self.chunk(number).token_hashes()[rows[places]]
        return ids

    def place_of(self, index: int) -> str | None:
        """Return the file and line of a sample for a message, if that is known without a download."""
        refs = self.record_refs(self._checked_indices([index]))
        (record,) = refs.read() if all(store.is_at_hand for store in refs.stores) else [None]
        return record.place if record else None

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
        wanted = self._checked_indices([operator.index(index)])
        numbers, rows = self.locate(wanted)
        chunk = self.chunk_with(int(numbers[0]), rows)
        return self._with_lineage(chunk.samples(rows[0], rows[0] + 1), int(wanted[0]))[0]

    def __iter__(self) -> Iterator[Sample]:
        for first, chunk in zip(self.chunk_starts.tolist(), own_chunks(self), strict=False):
            for start in range(0, len(chunk), _ROWS_AT_ONCE):
                yield from self._with_lineage(chunk.samples(start, start + _ROWS_AT_ONCE), first + start)

    def _with_lineage(self, samples: list[Sample], first: int) -> list[Sample]:
        indices, facts = np.arange(first, first + len(samples)), self.facts
        refs = self.record_refs(indices)
        rows = zip(samples, self.scopes(indices).tolist(), refs.store.tolist(), refs.number.tolist(), strict=True)
        for sample, scope, place, number in rows:
            store = refs.stores[place] if place >= 0 else None
            values = sample.channels | vars(sample)
            vars(sample)["lineage"] = Lineage(self.scope_names[scope], facts, store, number, values)
        return samples

    def take(self, indices: ArrayLike) -> "Samples":
        """Return a copy of the samples at `indices`, in that order."""
        wanted = self._checked_indices(indices)
        blocks = (wanted[start : start + _ROWS_AT_ONCE] for start in range(0, len(wanted), _ROWS_AT_ONCE))
        batches = map(self._take_block, blocks)
        return Samples.from_checked(
            batches, self.channels, self.scopes(wanted), self.facts, self.scope_names, self.record_refs(wanted)
        )

    def regroup(self) -> "Samples":
        """Return the samples in memory as one new scope, in which equal ids match wherever they came from."""
        batches = [chunk.batch for chunk in own_chunks(self)]
        records = self.record_refs(np.arange(len(self)))
        return Samples.from_checked(batches, self.channels, facts=self.facts, records=records)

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
        mixed_templates: Allows samples that were converted with different chat templates.
    """

    def __init__(
        self,
        samples: Iterable[Sample] = (),
        channels: Iterable[Channel] = (),
        *,
        image_processor: Any = None,
        mixed_templates: bool = False,
    ) -> None:
        settings = as_settings(image_processor)
        if isinstance(samples, SampleSequence):
            common_settings([("the samples", samples.image_processor), ("the argument", settings)])
            self._adopt((chunk.batch for chunk in own_chunks(samples)), merge_channels(channels, samples.channels))
            indices = np.arange(len(samples))
            self._describe(samples.scopes(indices), samples.facts, samples.scope_names, samples.record_refs(indices))
        elif isinstance(samples, SampleBatches):
            batches = list(samples.batches)
            self._adopt(batches, merge_channels(channels, *(declared_channels(batch.schema) for batch in batches)))
            self._describe(None, samples.facts(), None, samples.next_records(len(self)))
        else:
            channels = merge_channels(channels)
            encoded = EncodedSamples(samples, channels, _CHUNK_BYTES, settings, mixed_templates)
            scoped = list(encoded.scoped_batches)
            self._adopt((batch for batch, _ in scoped), channels)
            scopes = np.concatenate([own for _, own in scoped]) if scoped else None
            self._describe(scopes, encoded.facts(), encoded.scope_names(), encoded.next_records(len(self)))

    @classmethod
    def from_checked(
        cls,
        batches: Iterable[pa.RecordBatch],
        channels: Iterable[Channel],
        scopes: Numbers | None = None,
        facts: Facts = NO_FACTS,
        scope_names: Sequence[str] | None = None,
        records: RecordRefs | None = None,
    ) -> Self:
        """Wrap record batches that have been validated.

        Args:
            scopes: A number for each row. Without them, the rows are one scope.
            scope_names: The name of each of those numbers. Without them, the scopes are new.
        """
        samples = cls.__new__(cls)
        samples._adopt(batches, channels)
        samples._describe(scopes, facts, scope_names, records)
        return samples

    def _adopt(self, batches: Iterable[pa.RecordBatch], channels: Iterable[Channel]) -> None:
        batches = [trimmed(batch) for batch in batches if len(batch)]
        named = ((f"part {n} of the samples", image_processor_of(batch.schema)) for n, batch in enumerate(batches))
        stored = {name for batch in batches for name in batch.schema.names}
        self.channels = merge_channels(channels, (channel for name, channel in BUILT_IN.items() if name in stored))
        self.schema = sample_schema(self.channels, stored, common_settings(named))
        self._chunks = [Chunk(widen(batch, self.schema), self.channels) for batch in batches]
        self.chunk_starts = np.cumsum([0, *map(len, batches)])

    def _describe(
        self, scopes: Numbers | None, facts: Facts, names: Sequence[str] | None, records: RecordRefs | None
    ) -> None:
        self.origin, self.scorers = facts.origin, facts.scorers
        self._records = records if records and records.stores else None
        self._scopes: Numbers | None = None
        if scopes is None or len(scopes) == 0:
            used = [0]
        elif is_constant(scopes):
            used = [scopes[0]]
        else:
            distinct, self._scopes = np.unique(scopes, return_inverse=True)
            used = distinct.tolist()
        self.scope_names = [names[scope] if names else _new_scope() for scope in used]

    def chunk(self, number: int) -> Chunk:
        return self._chunks[number]

    def scopes(self, indices: Numbers) -> Numbers:
        return super().scopes(indices) if self._scopes is None else self._scopes.take(indices)

    def record_refs(self, indices: Numbers) -> RecordRefs:
        return super().record_refs(indices) if self._records is None else self._records.take(indices)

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

    def batches_by_scope(self) -> Iterable[Iterable[pa.RecordBatch]]:
        # Rows in memory are cheap to look at twice. If no ids meet, that saves the files that each scope takes.
        if all(apart.batch is own.batch for apart, own in zip(self.chunks(), self._chunks, strict=True)):
            return [[chunk.batch for chunk in self._chunks]]
        return super().batches_by_scope()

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
            elif channel == SAMPLING_IDS:
                check_sampling_ids(Chunk(batches[-1], channels), start)
        records = self._records
        if records and channel.name in TRAINING_SIGNAL:
            records = records.without_content()
        facts = self.facts.without_scorers([channel.name])
        return Samples.from_checked(batches, channels, self._scopes, facts, self.scope_names, records)

    def __reduce__(self) -> tuple[Any, ...]:
        batches, records = [chunk.batch for chunk in self._chunks], self._records and self._records.detached()
        return self.from_checked, (batches, self.channels, self._scopes, self.facts, self.scope_names, records)


def _entry_by_entry(lists: Ragged) -> bytes:
    """Each list's length and then its numbers, so that the bytes do not depend on where chunks end."""
    return np.insert(lists.flat.astype(np.float64), lists.offsets[:-1] - lists.offsets[0], lists.lengths).tobytes()


def _new_scope() -> str:
    return secrets.token_hex(8)


class SameRows(SampleSequence):
    """The base of a view that has the rows of `base` and makes its own chunks of them, with some new `channels`."""

    def __init__(self, base: SampleSequence, channels: Iterable[Channel] = ()) -> None:
        new = tuple(channels)
        self.base, self._new_names = base, {channel.name for channel in new}
        self.channels = merge_channels(base.channels, new)
        self.schema = sample_schema(self.channels, {*base.schema.names, *self._new_names}, base.image_processor)
        self.chunk_starts, self.scope_names = base.chunk_starts, base.scope_names
        self.origin, self.scorers = base.origin, base.facts.without_scorers(self._new_names).scorers

    def scopes(self, indices: Numbers) -> Numbers:
        return self.base.scopes(indices)

    def record_refs(self, indices: Numbers) -> RecordRefs:
        refs = self.base.record_refs(indices)
        return refs if self._new_names.isdisjoint(TRAINING_SIGNAL) else refs.without_content()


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
    indices = np.arange(len(samples))
    scopes, records = samples.scopes(indices), samples.record_refs(indices)
    return Samples.from_checked(
        table.to_batches(), samples.channels, scopes, samples.facts, samples.scope_names, records
    )


class SampleBatches(Iterable[Sample]):
    """Samples that arrive as validated record batches of one scope, each of which declares its channels.

    They can be read once.

    Args:
        facts: Gives what is known of them so far, which reading them may add to.
        records: Has an entry for each row by the time that its batch arrives. A later piece of a record may leave
            out the content.
    """

    def __init__(
        self,
        batches: Iterator[pa.RecordBatch],
        facts: Callable[[], Facts] = lambda: NO_FACTS,
        records: deque[SourceRecord | None] | None = None,
    ) -> None:
        self.batches, self.facts, self._records = batches, facts, records
        self._content: bytes | None = None

    def next_records(self, count: int) -> RecordRefs:
        """Return the records of the next rows that have arrived."""
        if self._records is None:
            return RecordRefs.none(count)
        records = [self._records.popleft() for _ in range(count)]
        for place, record in enumerate(records):
            if record and record.piece and record.content is None:
                records[place] = msgspec.structs.replace(record, content=self._content)
            else:
                self._content = record.content if record else None
        return RecordRefs.holding(records)

    def __iter__(self) -> Iterator[Sample]:
        names = [_new_scope()]
        for batch in self.batches:
            channels, records = declared_channels(batch.schema), self.next_records(len(batch))
            yield from Samples.from_checked([batch], channels, None, self.facts(), names, records)


class EncodedSamples(SampleBatches):
    """`Sample` objects as record batches of about `size` bytes, with all that they carry.

    Attributes:
        scoped_batches: The batches with their ids as they are, each with its rows' scopes. Read these or `batches`.
    """

    def __init__(
        self,
        samples: Iterable[Sample],
        channels: Iterable[Channel],
        size: int,
        image_processor: ImageSettings | None,
        mixed_templates: bool,
    ) -> None:
        self._mixed_templates, self._joined = mixed_templates, NO_FACTS
        self._lineages: deque[Lineage | None] = deque()
        self._scopes: deque[int] = deque()
        self._scope_numbers: dict[str | None, int] = {}
        self.scoped_batches = self._checked(encode_samples(self._noted(samples), channels, image_processor, size))
        super().__init__(keep_apart(self.scoped_batches), lambda: self._joined)

    def _noted(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        seen = NO_FACTS
        for number, sample in enumerate(samples):
            lineage = getattr(sample, "lineage", None)  # the encoder refuses what is no sample
            if lineage and lineage.facts is not seen:
                seen = lineage.facts
                parts = [("an earlier sample", self._joined), (f"sample {number}", seen)]
                self._joined = common_facts(parts, self._mixed_templates)
            self._lineages.append(lineage)
            self._scopes.append(self._scope_number(lineage))
            yield sample

    def _scope_number(self, lineage: Lineage | None) -> int:
        return self._scope_numbers.setdefault(lineage.scope if lineage else None, len(self._scope_numbers))

    def _checked(self, batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, Numbers]]:
        first = 0
        for batch in batches:
            # A sample was checked when it was made, but its arrays can have been written to since.
            checked_chunk(batch, declared_channels(batch.schema), first)
            yield batch, np.array([self._scopes.popleft() for _ in range(len(batch))])
            first += len(batch)

    def scope_names(self) -> list[str]:
        return [name or _new_scope() for name in self._scope_numbers]

    def next_records(self, count: int) -> RecordRefs:
        return record_refs_of([self._lineages.popleft() for _ in range(count)])


def _cast_column(channel: Channel, rows: list[Any], chunk: Chunk, first: int) -> Column:
    cast = []
    for number, (row, covered) in enumerate(
        zip(rows, covered_length(channel, chunk.lengths, chunk.response_lengths).tolist(), strict=True), first
    ):
        with naming_sample(number):
            cast.append(None if row is None else cast_values(channel, as_channel_values(channel.name, row), covered))
    return Column.from_rows(cast, channel)
