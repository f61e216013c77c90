"""Spreading items over ranks so that the slowest rank has as little to do as it can."""

import heapq

import numpy as np
from numpy.typing import NDArray

# Swapping ends when the slowest rank is within one part in this many of the mean.
_CLOSE_ENOUGH = 400
_MAX_SWAPS = 256


def balance(costs: NDArray[np.int64], ranks: int, busy: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
    """Return each item's rank: the costliest first, each to the idlest rank, and then swaps that help the slowest.

    Args:
        busy: What each rank has to do besides.
    """
    order = np.argsort(-costs, kind="stable")
    heap = sorted(zip([0] * ranks if busy is None else busy.tolist(), range(ranks), strict=True))
    chosen = []
    for cost in costs[order].tolist():
        load, rank = heap[0]
        heapq.heapreplace(heap, (load + cost, rank))
        chosen.append(rank)
    loads = np.array([load for load, _ in sorted(heap, key=lambda entry: entry[1])])
    owners = np.empty(len(costs), np.int64)
    owners[order] = chosen
    good_load = int(loads.sum()) // ranks * (_CLOSE_ENOUGH + 1) // _CLOSE_ENOUGH
    for _ in range(_MAX_SWAPS):
        if loads.max() <= good_load or not _swap_from_slowest(costs, owners, loads):
            break
    return owners


def _swap_from_slowest(costs: NDArray[np.int64], owners: NDArray[np.int64], loads: NDArray[np.int64]) -> bool:
    """Make the swap between the slowest and the idlest rank that evens them most, if any helps."""
    slowest, idlest = loads.argmax(), loads.argmin()
    given, taken = np.flatnonzero(owners == slowest), np.flatnonzero(owners == idlest)
    if len(given) == 0 or len(taken) == 0:
        return False
    taken = taken[np.argsort(costs[taken], kind="stable")]
    gap = loads[slowest] - loads[idlest]
    # The best partner of an item is cheaper by half of the gap, so it is one of the two around that cost.
    above = costs[taken].searchsorted(costs[given] - gap // 2)
    partners = taken[np.clip([above - 1, above], 0, len(taken) - 1)]
    moved = costs[given] - costs[partners]
    gains = np.minimum(moved, gap - moved)
    best = np.unravel_index(gains.argmax(), gains.shape)
    if gains[best] <= 0:
        return False
    owners[[given[best[1]], partners[best]]] = idlest, slowest
    loads[[idlest, slowest]] += moved[best], -moved[best]
    return True
