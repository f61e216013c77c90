"""Downloading remote shards in the order in which the plan needs them."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.plan.lanes import EVERY_LANE, LanedOrder, teams
from datastream.plan.planner import PlannedStep, Planner
from datastream.sample.samples import SampleSequence
from datastream.store.manifest import FileEntry
from datastream.store.objects.background import Background
from datastream.store.objects.cache import Cache
from datastream.store.objects.remote import RemoteFolder
from datastream.stream.parallel import Parallel


class Prefetcher:
    """Looks one shuffle window ahead, keeps those shards from eviction, and downloads the ones that are not there."""

    def __init__(self, samples: SampleSequence, planner: Planner, parallel: Parallel) -> None:
        self._samples, self._planner, self._parallel = samples, planner, parallel
        self._lanes = planner.options.lanes or 1
        self._teams = teams(self._lanes, parallel.dp_size)
        self._shards: dict[int, tuple[RemoteFolder, FileEntry]] = {}
        self._indexes: list[tuple[Cache, FileEntry]] = []
        options, first, needed = planner.options, 0, Counter[Cache]()
        window = options.shuffle_window if options.shuffle else 1
        if all(isinstance(order, LanedOrder) for order in planner.orders):
            window = -(-window // self._lanes) * self._lanes // self._teams
        for source in samples.whole.sources:
            for dataset in source.datasets:
                if isinstance(dataset.folder, RemoteFolder):
                    folder, shards, index = dataset.folder, dataset.manifest.shards, dataset.manifest.index
                    self._shards |= {number: (folder, entry) for number, entry in enumerate(shards, first)}
                    self._indexes += [(folder.cache, entry) for entry in index]
                    largest = sorted(entry.cached_bytes for entry in shards)[-window:]
                    needed[folder.cache] += sum(largest) + sum(entry.cached_bytes for entry in index)
            first += len(source.chunk_starts) - 1
        for cache, size in needed.items():
            if size > cache.capacity:
                raise ConfigError(
                    f"the index and shuffle_window shards take {size} bytes, but cache_bytes is "
                    f"{cache.capacity}, so each step would download shards again. Raise it, or lower shuffle_window."
                )
        windows = options.shuffle_window * len(samples.sources)
        self._lookahead = len(planner.units) * min(windows, first) // max(first, 1)
        self._background = Background()
        # Steps, and the shards that are on their way for them. It is one value, so that threads see a matching pair.
        self._arranged: tuple[range, set[int]] = range(0), set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._samples, self._planner, self._parallel)

    def prepare(self, step: PlannedStep, upcoming: range) -> None:
        """Call before a step is read. `upcoming` has the numbers of that step and of those after it."""
        number, (steps, shards) = upcoming[0], self._arranged
        if number in steps and shards.issuperset(self._remote_shards(self._own(step.samples, step.lanes))):
            return
        units = self._planner.schedule.upcoming(number, max(number, upcoming[-1]), self._lookahead)
        wanted, room = [], Counter[Cache]()
        for cache, entry in self._indexes:
            room[cache] -= entry.cached_bytes
        units = self._own(units, self._planner.lanes_of(units))
        for shard in self._remote_shards(self._planner.units.samples(units)):
            folder, entry = self._shards[shard]
            room[folder.cache] -= entry.cached_bytes
            if folder.cache.capacity + room[folder.cache] < 0:
                break
            wanted.append(shard)
        # In reverse, so that the shard which is needed first is evicted last.
        files = [self._shards[shard] for shard in reversed(wanted)]
        absent = [(folder, entry) for folder, entry in files if not folder.cache.want(entry)]
        for cache, entry in self._indexes:
            cache.want(entry)
        self._background.replace(partial(folder.map, entry, delays=()) for folder, entry in reversed(absent))
        self._arranged = range(number, number + 1 + self._lookahead // 8 // len(step.samples)), set(wanted)

    def _own(self, items: NDArray[Any], lanes: NDArray[np.int64] | None) -> NDArray[Any]:
        """Return the items whose lanes this rank may train."""
        if lanes is None:
            return items
        team = self._parallel.dp_rank * self._teams // self._parallel.dp_size
        return items.compress((lanes == EVERY_LANE) | (lanes * self._teams // self._lanes == team))

    def _remote_shards(self, samples: NDArray[np.int64]) -> list[int]:
        """Return the remote shards of some samples, in the order of their first use."""
        whole = self._samples.whole
        shards, _ = whole.locate(self._samples.numbers_in_whole(samples))
        first_use = np.full(len(whole.chunk_starts), len(shards))
        np.minimum.at(first_use, shards, np.arange(len(shards)))
        in_order = shards[np.sort(first_use[first_use < len(shards)])]
        return [shard for shard in in_order.tolist() if shard in self._shards]
