"""Which keys each query may see, in a few integers for each token. A packed row is a forest without forks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Ancestry(NamedTuple):
    """The tokens of all context ranks in depth-first order, in which the tokens that see a key follow it without a gap.

    A *path* is a run of tokens in which each is the parent of the next. It ends at a leaf.
    """

    # samples  a b c d | a b c e | a f      order   a b c d e f       paths [a b c d] [e] [f]
    #                                       stops   6 5 5 4 5 6
    #                                       depths  0 1 2 3 3 1
    stops: Integers
    """Where each token's descendants stop."""
    depths: Integers
    image_stops: Integers
    """Where a token's image stops, if the tokens of an image also see the later ones. Otherwise 0."""
    is_own: Integers
    """1 for the tokens of this context rank, which are its queries."""

    def path_stops(self) -> Integers:
        return np.flatnonzero(self.stops == np.arange(1, len(self.stops) + 1)) + 1

    def lineages(self) -> Iterator[Integers]:
        """Yield, for each path with a query, the tokens from its root to its last query."""
        lineage = np.empty(self.depths.max() + 1, np.int64)
        start = 0
        for stop in self.path_stops().tolist():
            depth = self.depths[start]
            lineage[depth : depth + stop - start] = np.arange(start, stop)
            queries = np.flatnonzero(self.is_own[start:stop])
            if len(queries):
                yield lineage[: depth + queries[-1] + 1].copy()
            start = stop


def depth_first(parents: Integers) -> tuple[Integers, Integers]:
    """Return each node's place in depth-first order, and where its descendants stop there. Parents come first.

    The largest branch of a fork goes on first. So the way from a root to any node changes paths only a few times.
    """
    nodes = np.arange(len(parents))
    has_siblings = np.bincount(parents + 1)[parents + 1] > 1
    # The loops go over runs of nodes without a fork, of which there are at most two for each sample.
    starts = np.flatnonzero((parents < 0) | (parents != nodes - 1) | has_siblings)
    lengths = np.diff(starts, append=len(parents))
    above = (starts.searchsorted(parents[starts], "right") - 1).tolist()
    sizes = [*lengths.tolist(), 0]  # the last entry stands for the roots' parent, -1
    for run in reversed(range(len(starts))):
        sizes[above[run]] += sizes[run]
    subtrees = np.array(sizes[:-1])
    places = np.zeros(len(starts), np.int64)
    next_free = np.zeros(len(starts) + 1, np.int64)
    for run in np.argsort(-subtrees, kind="stable").tolist():
        places[run] = next_free[above[run]]
        next_free[above[run]] += subtrees[run]
        next_free[run] = places[run] + lengths[run]
    return nodes + np.repeat(places - starts, lengths), np.repeat(places + subtrees, lengths)
