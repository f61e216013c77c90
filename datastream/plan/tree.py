"""A batch as a tree, in which each distinct prefix of its samples is one node."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.plan.geometry import Geometry, Placement


class Prefixes(NamedTuple):
    """Samples in the order of their tokens. `order[i]` shares its first `common[i]` tokens with `order[i - 1]`."""

    order: NDArray[np.int64]
    common: NDArray[np.int64]

    def between(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return what each of some places in the order shares with the one before it, if they ascend there."""
        if not len(places):
            return places
        least = np.minimum.reduceat(np.append(self.common, 0), places + 1)
        ascends = np.diff(places, prepend=len(self.order)) > 0
        return np.where(ascends, np.roll(least, 1), 0)

    def among(self, chosen: NDArray[np.bool_]) -> "Prefixes":
        """Return the prefixes of some of the samples, which are numbered anew."""
        places = np.flatnonzero(chosen[self.order])
        return Prefixes((np.cumsum(chosen) - 1)[self.order[places]], self.between(places))


class Nodes(NamedTuple):
    """The nodes of a whole batch, before context slicing, numbered in the order of their first positions.

    So each sample adds one chain of nodes, which may be empty, to those before it. Padding follows as one more.
    """

    # samples  a b c d | a b c e | a f
    # index    0 1 2 3   0 1 2 4   0 5      sources 0 1 2 3 7 9,  depths 0 1 2 3 3 1,  parents -1 0 1 2 2 0
    of_positions: NDArray[np.int64]
    """Each position's node, or -1 on padding."""
    sources: NDArray[np.int64]
    """Each node's first position. Padding is left out."""
    depths: NDArray[np.int64]
    width: int
    """The count of nodes, with padding."""

    @classmethod
    def of(cls, prefixes: Prefixes, placement: Placement, geometry: Geometry) -> "Nodes":
        # Number the nodes in sorted order first, where a sample's path starts with that of the one before it.
        index = np.full(placement.width, -1)
        count = before = 0
        starts = placement.bounds[prefixes.order].tolist()
        lengths = placement.lengths[prefixes.order].tolist()
        for start, length, common in zip(starts, lengths, prefixes.common.tolist(), strict=True):
            index[start : start + common] = index[before : before + common]
            index[start + common : start + length] = np.arange(count, count + length - common)
            count += length - common
            before = start
        firsts = np.full(count + 1, placement.width)
        np.minimum.at(firsts, index, np.arange(placement.width))
        order = firsts[:-1].argsort()
        sources = firsts[order]
        numbers = np.append(order.argsort(), -1)
        return cls(numbers[index], sources, placement.offsets()[0, sources], geometry.round_width(max(count, 1)))

    def padded(self, values: NDArray[np.generic], fill: float) -> NDArray[np.generic]:
        """Map a value for each real node to `[1, width, ...]`."""
        padding = np.full((self.width - len(values), *values.shape[1:]), fill, values.dtype)
        return np.concatenate([values, padding])[None]

    def parents(self) -> NDArray[np.int64]:
        return np.where(self.depths > 0, self.of_positions[self.sources - 1], -1)
