"""Lanes: fixed shares of a source's shards, so that a rank reads only those of its own."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.plan.balance import balance
from datastream.plan.order import SourceOrder

EVERY_LANE = -1
"""The lane of a source with too few shards, which any rank may train."""


def deal(sizes: NDArray[np.int64], lanes: int) -> NDArray[np.int64]:
    """Return each shard's lane. Halves are evened out first, then quarters and so on, as ranks take such runs."""
    dealt = np.zeros(len(sizes), np.int64)
    if lanes == 1 or len(sizes) == 0:
        return dealt
    parts = next(factor for factor in range(2, lanes + 1) if lanes % factor == 0)
    owners = balance(sizes, parts)
    for part in range(parts):
        dealt[owners == part] = part * (lanes // parts) + deal(sizes[owners == part], lanes // parts)
    return dealt


def teams(lanes: int, ranks: int) -> int:
    """Return into how many equal runs both the lanes and the ranks divide. Run n of the ranks trains run n."""
    return math.gcd(lanes, ranks)


def assign(costs: NDArray[np.int64], lane_of: NDArray[np.int64], lanes: int, ranks: int) -> NDArray[np.int64]:
    """Return each item's rank, which is one of its lane's team. Items of every lane then even the ranks out."""
    # 4 lanes, 6 ranks: 2 teams. Ranks 0 to 2 balance lanes 0 and 1 among them, and ranks 3 to 5 the others.
    count = teams(lanes, ranks)
    team_of, team_size = lane_of // (lanes // count), ranks // count
    is_free = lane_of == EVERY_LANE
    owners = np.where(is_free, 0, team_of * team_size)
    if team_size > 1:
        for team in range(count):
            owners[team_of == team] += balance(costs[team_of == team], team_size)
    loads = np.bincount(owners[~is_free], costs[~is_free], ranks).astype(np.int64)
    owners[is_free] = balance(costs[is_free], ranks, loads)
    return owners


class LanedOrder(SourceOrder):
    """Each lane is shuffled by itself, and is spread evenly over the lap. A lap is ordered whole, when first read.

    Args:
        tokens: Those of each unit, if steps are measured in tokens. Else each unit counts as one.
    """

    def __init__(
        self, shards: list[range], window: int, seed: str | None, lanes: int, tokens: NDArray[Any] | None
    ) -> None:
        super().__init__([shard for shard in shards if shard], window, seed)
        self._tokens, self._lanes = tokens, lanes
        sizes = [len(s) if tokens is None else tokens[s.start : s.stop].sum(dtype=np.int64) for s in self.shards]
        self.lane_of_shard = deal(np.array(sizes, np.int64), lanes)
        self.lane_sizes = np.bincount(self.lane_of_shard, sizes, lanes)
        self._ordered: dict[int, NDArray[np.int32]] = {}

    def _run_of(self, number: int, start: int, count: int) -> NDArray[np.int32]:
        units = self._ordered.get(number)
        if units is None:
            units = self._interleaved(number)
            self._ordered = dict([*list(self._ordered.items())[-1:], (number, units)])
        return units[start : start + count]

    def _interleaved(self, number: int) -> NDArray[np.int32]:
        window, units, times = -(-self._window // self._lanes), [], []
        for lane in np.unique(self.lane_of_shard).tolist():
            shards = [self.shards[shard] for shard in np.flatnonzero(self.lane_of_shard == lane)]
            order = SourceOrder(shards, window, self._seed and f"{self._seed}/lane {lane}")
            units.append(order.take(number * order.size, order.size))
            sizes = np.ones(order.size, np.int8) if self._tokens is None else self._tokens.take(units[-1])
            times.append((sizes.cumsum(dtype=np.int64) - sizes / 2) / self.lane_sizes[lane])
        return np.concatenate(units).take(np.argsort(np.concatenate(times), kind="stable"))
