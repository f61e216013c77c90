"""Several datasets as one, and the other kinds of data that a stream takes."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from numbers import Real
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from datastream.errors import ConfigError, check_choice, check_count
from datastream.sample.channel import merge_channels
from datastream.sample.chunk import Chunk
from datastream.sample.ids import Numbers
from datastream.sample.images.settings import common_settings
from datastream.sample.images.spans import ImageSpans
from datastream.sample.index import SampleIndex
from datastream.sample.lazy import cached_property
from datastream.sample.origin import common_facts
from datastream.sample.samples import MixBy, Samples, SampleSequence
from datastream.sample.schema import sample_schema
from datastream.sample.source_records import RecordRefs, by_value
from datastream.store.dataset import Dataset, open_dataset
from datastream.store.importing.hf import hf_samples, is_hf_dataset


class Mixture(SampleSequence):
    """Sources that a stream interleaves by weight. As a sequence, it is their samples end to end.

    An epoch is as large as all sources that have had a share so far. A source repeats no sample until it has used
    them all, however its share changes.

    Args:
        sources: Anything that `DataStream` takes, other than a mixture. Ids mean nothing outside their own source.
        weights: Each source's share, in any unit. By default its size, so that an epoch has every sample once.
            A schedule gives the shares from certain steps on, as in `{0: [9, 1], 500: [1, 1]}`. There, one may be 0.
        by: Whether the shares are of `"samples"` or of `"tokens"`.
        mixed_templates: Allows sources that were converted with different chat templates.
    """

    def __init__(
        self,
        sources: Iterable[Any],
        weights: Iterable[float] | Mapping[int, Iterable[float]] | None = None,
        *,
        by: MixBy = "samples",
        mixed_templates: bool = False,
    ) -> None:
        check_choice("by", by, get_args(MixBy))
        if isinstance(sources, str | os.PathLike | Mapping | SampleSequence) or is_hf_dataset(sources):
            raise ConfigError(f"sources is a {type(sources).__name__}. Write Mixture([first, second], [3, 1]).")
        self._sources = tuple(map(as_samples, sources))
        if not self.sources or any(source.sources[0] is not source for source in self.sources):
            raise ConfigError("a mixture needs one or more sources, and none of them can be a mixture.")
        self.changes: dict[int, tuple[float, ...]] = {}
        """The weights from each later step on. `weights` has those of step 0."""
        if isinstance(weights, Mapping):
            self.changes = _checked_schedule(weights, len(self.sources))
            self.weights = self.changes.pop(0)
        elif weights is not None:
            self.weights = _checked_weights(weights, len(self.sources), "weights", may_be_zero=False)
        self.by = by
        self.names = [source.location or f"source {number}" for number, source in enumerate(self.sources)]
        facts = common_facts(zip(self.names, (source.facts for source in self.sources), strict=True), mixed_templates)
        self.origin, self.scorers = facts.origin, facts.scorers
        self.channels = merge_channels(*(source.channels for source in self.sources))
        images = common_settings(zip(self.names, (source.image_processor for source in self.sources), strict=True))
        stored = {name for source in self.sources for name in source.schema.names}
        self.schema = sample_schema(self.channels, stored, images)
        self._source_starts = _starts(self.sources)
        self._chunks = [(source, n) for source in self.sources for n in range(len(source.chunk_starts) - 1)]
        self.chunk_starts = np.cumsum([0, *(size for source in self.sources for size in np.diff(source.chunk_starts))])

    @property
    def sources(self) -> tuple[SampleSequence, ...]:
        return self._sources

    @property
    def datasets(self) -> tuple[Dataset, ...]:
        return tuple(dataset for source in self.sources for dataset in source.datasets)

    @cached_property
    def sample_index(self) -> SampleIndex:
        index = SampleIndex.concat([source.sample_index for source in self.sources])
        for source, first in zip(self.sources[1:], self._source_starts[1:], strict=True):
            index.rollout[first : first + len(source)] += first
            index.group[first : first + len(source)] += first
        return index

    def _fingerprinted(self) -> Iterator[bytes]:
        return (source.fingerprint.encode() for source in self.sources)

    def with_unscoped_ids(self) -> "Mixture":
        weights = self.weights and {0: self.weights, **self.changes}
        sources = [source.with_unscoped_ids() for source in self.sources]
        return Mixture(sources, weights, by=self.by, mixed_templates=True)

    @property
    def whole(self) -> SampleSequence:
        return self._within[0] if self._within else self

    def numbers_in_whole(self, indices: Numbers) -> Numbers:
        return self._within[1].take(indices) if self._within else indices

    @cached_property
    def _within(self) -> tuple["Mixture", Numbers] | None:
        """If some sources are subsets: the mixture of their wholes, and each sample's number in it."""
        if all(source.whole is source for source in self.sources):
            return None
        wholes = [source.whole for source in self.sources]
        parts = zip(self.sources, _starts(wholes), strict=True)
        numbers = [first + source.numbers_in_whole(np.arange(len(source))) for source, first in parts]
        return Mixture([part for whole in wholes for part in whole.sources], mixed_templates=True), np.concatenate(
            numbers
        )

    def chunk(self, number: int) -> Chunk:
        source, own_number = self._chunks[number]
        return source.chunk(own_number)

    def verified_chunk(self, number: int) -> Chunk:
        source, own_number = self._chunks[number]
        return source.verified_chunk(own_number)

    def image_spans(self) -> ImageSpans:
        return ImageSpans.concat(zip(self._source_starts, (s.image_spans() for s in self.sources), strict=True))

    def copy_rows(self, number: int, rows: Numbers) -> pa.RecordBatch:
        source, own_number = self._chunks[number]
        return source.copy_rows(own_number, rows)

    def chunk_with(self, number: int, rows: Numbers) -> Chunk:
        source, own_number = self._chunks[number]
        return source.chunk_with(own_number, rows)

    def is_checked(self, number: int) -> bool:
        source, own_number = self._chunks[number]
        return source.is_checked(own_number)

    @cached_property
    def scope_names(self) -> Sequence[str]:
        return [f"{number}/{name}" for number, source in enumerate(self.sources) for name in source.scope_names]

    def scopes(self, indices: Numbers) -> Numbers:
        firsts = _starts(source.scope_names for source in self.sources)
        scopes = np.empty(len(indices), np.int64)
        for number, places, own in self._by_source(indices):
            scopes[places] = firsts[number] + self.sources[number].scopes(own)
        return scopes

    def record_refs(self, indices: Numbers) -> RecordRefs:
        parts = ((places, self.sources[number].record_refs(own)) for number, places, own in self._by_source(indices))
        return RecordRefs.joined(len(indices), parts)

    def _by_source(self, indices: Numbers) -> Iterator[tuple[int, Numbers, Numbers]]:
        """Yield the number of a source, the places of its samples among `indices`, and their indices in it."""
        for number, places in by_value(np.searchsorted(self._source_starts, indices, "right") - 1):
            yield number, places, indices[places] - self._source_starts[number]


def _checked_weights(given: Iterable[float], count: int, name: str, *, may_be_zero: bool) -> tuple[float, ...]:
    if not isinstance(given, Iterable):
        raise ConfigError(f"{name} is {given!r}, but it must be a list with one weight for each source.")
    weights = tuple(given)
    if len(weights) != count:
        raise ConfigError(f"the mixture has {count} sources, but {len(weights)} {name}. Give one for each.")
    for number, weight in enumerate(weights):
        is_number = isinstance(weight, Real) and 0 <= weight < math.inf
        if not is_number or (weight == 0 and not may_be_zero):
            least = "of at least 0" if may_be_zero else "above 0"
            raise ConfigError(f"{name}[{number}] is {weight!r}, but it must be a finite number {least}.")
    if not any(weights):
        raise ConfigError(f"all {name} are 0. Give some source a share.")
    return tuple(float(weight) or 0.0 for weight in weights)


def _checked_schedule(schedule: Mapping[int, Iterable[float]], count: int) -> dict[int, tuple[float, ...]]:
    """Return the weights in the order of their steps, without those that leave the shares as they are."""
    for step in schedule:
        check_count("a step of the mixture's schedule", step, minimum=0)
    if 0 not in schedule:
        raise ConfigError("the mixture's schedule has no weights for step 0. Write it as {0: [9, 1], 500: [1, 1]}.")
    checked, shares_before = {}, None
    for step in sorted(schedule):
        weights = _checked_weights(schedule[step], count, f"weights at step {step}", may_be_zero=True)
        shares = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
        if shares != shares_before:
            checked[int(step)], shares_before = weights, shares
    return checked


def _starts(parts: Iterable[Sequence[Any]]) -> list[int]:
    return list(accumulate(map(len, parts), initial=0))[:-1]


def as_samples(data: Any) -> SampleSequence:
    if isinstance(data, SampleSequence):
        return data
    if isinstance(data, str | os.PathLike):
        return open_dataset(data)
    if is_hf_dataset(data):
        return Samples(hf_samples(data))
    if isinstance(data, Iterable):
        return Samples(data)
    raise ConfigError(
        f"data is a {type(data).__name__}. Pass a dataset or its path, Samples, a list of Sample, "
        "a tokenized datasets.Dataset, or a Mixture."
    )
