"""What a batch keeps of its samples' records, so that no loss or check has to read the samples again."""

import weakref
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.sample.channel import Channel
from datastream.sample.chunk import Chunk
from datastream.sample.records import AdapterRef
from datastream.stream.source import Rows


class BatchRecords(NamedTuple):
    unset: dict[str, NDArray[np.bool_]]
    """For a channel without a default, which samples have targets but leave it unset, if any does."""
    adapters: dict[AdapterRef, int]
    """The place of each adapter's first sample."""
    rewards: NDArray[np.float64] | None
    """NaN for a sample whose reward is not one number. None if the data has no rewards there."""


_NONE = BatchRecords({}, {}, None)


class _ChunkRecords(NamedTuple):
    """Only what some sample of the chunk has, so that plain data costs nothing."""

    unset: dict[str, NDArray[np.bool_]]
    adapters: pa.Array | None
    rewards: NDArray[np.float64] | None


class FieldReader:
    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels
        self._known: weakref.WeakKeyDictionary[Chunk, _ChunkRecords] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[Sequence[Channel]]]:
        return FieldReader, (self._channels,)

    def read(self, rows: Rows, sizes: Sequence[int]) -> Iterator[BatchRecords]:
        """Yield the records of some batches, which have `sizes` of the rows in turn."""
        unset: dict[str, NDArray[np.bool_]] = {}
        adapters: list[tuple[int, AdapterRef]] = []
        rewards = None
        for number, chunk in enumerate(rows.chunks):
            known = self._known.get(chunk) or self._of_chunk(chunk)
            if not known.unset and known.adapters is None and known.rewards is None:
                continue
            places = np.flatnonzero(rows.places == number)
            own = rows.rows[places]
            for name, is_unset in known.unset.items():
                lacks = unset.setdefault(name, np.zeros(len(rows.rows), bool))
                lacks[places] = is_unset[own] & (rows.targets[places] > 0)
            if known.adapters is not None:
                found = zip(places.tolist(), known.adapters.take(own).to_pylist(), strict=True)
                adapters += [(place, AdapterRef(**fields)) for place, fields in found if fields]
            if known.rewards is not None:
                rewards = np.full(len(rows.rows), np.nan) if rewards is None else rewards
                rewards[places] = known.rewards[own]
        if not unset and not adapters and rewards is None:
            yield from [_NONE] * len(sizes)
            return
        adapters.sort(key=lambda pair: -pair[0])
        for start, stop in pairwise(np.cumsum([0, *sizes]).tolist()):
            yield BatchRecords(
                {name: lacks[start:stop] for name, lacks in unset.items() if lacks[start:stop].any()},
                {adapter: place - start for place, adapter in adapters if start <= place < stop},
                None if rewards is None else rewards[start:stop],
            )

    def _of_chunk(self, chunk: Chunk) -> _ChunkRecords:
        unset = {}
        for channel in (channel for channel in self._channels if channel.default is None):
            if channel.name not in chunk.columns:
                unset[channel.name] = np.broadcast_to(True, len(chunk))
            elif not chunk.columns[channel.name].is_set.all():
                unset[channel.name] = ~chunk.columns[channel.name].is_set
        adapters, rewards, parts = (chunk.batch[name] for name in ("adapter", "reward", "reward_parts"))
        has_rewards = min(rewards.null_count, parts.null_count) < len(chunk)
        known = self._known[chunk] = _ChunkRecords(
            unset,
            adapters if adapters.null_count < len(chunk) else None,
            rewards.to_numpy(zero_copy_only=False) if has_rewards else None,
        )
        return known
