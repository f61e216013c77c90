"""Splitting a step whose samples share prefixes, so that few prefixes are computed twice."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from datastream.plan.balance import balance
from datastream.plan.tree import Prefixes

Integers = NDArray[np.int64]
# One more micro-batch is worth computing this share of a full one twice.
_PRICE_OF_A_BATCH = 1 / 16
_PIECES_FOR_A_RANK = (2, 4, 8)


class SortedItems:
    """A step's items, which are samples or groups that stay together, in the order of their first sorted samples.

    Some items in this order take the sum of their own nodes, less what each shares with the one before. For groups
    that is an upper bound, as only the prefixes of their first samples are compared.

    Args:
        item_of: Each sample's item, numbered from 0.
        cost: What a sample of some length costs alone.
    """

    def __init__(
        self, prefixes: Prefixes, lengths: Integers, item_of: Integers, cost: Callable[[Integers], Integers]
    ) -> None:
        by_item = np.argsort(item_of[prefixes.order], kind="stable")
        samples = prefixes.order[by_item]
        firsts = np.flatnonzero(np.diff(item_of[samples], prepend=-1))
        common = prefixes.between(by_item)
        common[firsts] = 0
        order = by_item[firsts].argsort()
        self.prefixes = Prefixes(order, prefixes.between(by_item[firsts][order]))
        self.nodes = np.add.reduceat(lengths[samples] - common, firsts)[order]
        self._costs = np.add.reduceat(cost(lengths[samples]) - cost(common), firsts)[order]
        self._cost = cost

    def split(self, ranks: int, capacity: int | None) -> tuple[Integers, Integers]:
        """Return each item's rank, and its micro-batch there."""
        owners = min(self._ways_to_share(ranks), key=self._slowest_and_total)
        batches = np.zeros_like(owners)
        if capacity is not None:
            places, firsts, common = self._by_owner(owners)
            for start, stop in pairwise([*firsts.tolist(), len(places)]):
                own = places[start:stop]
                batches[own] = _cut_to_fit(self.nodes[own], common[start:stop], capacity)
        unsorted = self.prefixes.order.argsort()
        return owners[unsorted], batches[unsorted]

    def _ways_to_share(self, ranks: int) -> Iterator[Integers]:
        """Runs of neighbours lose little sharing. Whole subtrees lose none, and small ones balance best."""
        if ranks == 1:
            yield np.zeros(len(self.nodes), np.int64)
            return
        shared = self._cost(self.prefixes.common)
        yield _even_runs(self._costs, shared, ranks)
        by_all = shared[1:].min() if len(shared) > 1 else 0  # each rank pays for that once, whatever it gets
        cheapest = np.argsort(shared, kind="stable")
        for pieces in sorted({min(count * ranks, len(shared)) for count in (*_PIECES_FOR_A_RANK, len(shared))}):
            firsts = np.sort(cheapest[:pieces])
            costs = np.add.reduceat(self._costs - shared, firsts) + shared[firsts] - by_all
            yield np.repeat(balance(costs, ranks), np.diff(firsts, append=len(shared)))

    def _by_owner(self, owners: Integers) -> tuple[Integers, Integers, Integers]:
        """Return the items rank by rank, where each rank starts, and what each item shares on its rank."""
        places = np.argsort(owners, kind="stable")
        firsts = np.flatnonzero(np.diff(owners[places], prepend=-1))
        common = self.prefixes.between(places)
        common[firsts] = 0
        return places, firsts, common

    def _slowest_and_total(self, owners: Integers) -> tuple[int, int]:
        places, firsts, common = self._by_owner(owners)
        loads = np.add.reduceat(self._costs[places] - self._cost(common), firsts)
        return int(loads.max()), int(loads.sum())


def _even_runs(costs: Integers, shared: Integers, ranks: int) -> Integers:
    """Cut the items into runs, so that the costliest run is as cheap as it can be."""
    ends = np.append(0, np.cumsum(costs - shared)).tolist()
    again = shared.tolist()  # what a run that starts at each item computes a second time

    def cuts(limit: int) -> list[int]:
        found = [0]
        while found[-1] < len(costs) and len(found) <= ranks:
            found.append(bisect_right(ends, ends[found[-1]] - again[found[-1]] + limit) - 1)
        return found

    def is_enough(limit: int) -> bool:
        return cuts(limit)[-1] == len(costs)

    limits = range(int(costs.max()), ends[-1] + 1)
    lowest = limits[bisect_right(limits, False, key=is_enough)]
    sizes = np.diff(cuts(lowest))
    return np.repeat(np.arange(len(sizes)), sizes)


def _cut_to_fit(nodes: Integers, common: Integers, capacity: int) -> Integers:
    """Cut items into runs of at most `capacity` nodes, where the least is lost, and return each item's run."""
    ends = np.append(0, np.cumsum(nodes - common)).tolist()
    again = common.tolist()
    price = capacity * _PRICE_OF_A_BATCH
    # The places where the last run could start, each with all that is lost if it does. The cheapest is first.
    starts: deque[tuple[float, int]] = deque()
    lost, last_start = 0.0, []
    for item in range(len(nodes)):
        lost += again[item] + price
        while starts and starts[-1][0] >= lost:
            starts.pop()
        starts.append((lost, item))
        while ends[item + 1] - ends[starts[0][1]] + again[starts[0][1]] > capacity:
            starts.popleft()
        lost, start = starts[0]
        last_start.append(start)
    is_first, stop = np.zeros(len(nodes), np.int64), len(nodes)
    while stop:
        stop = last_start[stop - 1]
        is_first[stop] = 1
    return np.cumsum(is_first) - 1
