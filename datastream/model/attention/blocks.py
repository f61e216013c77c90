"""Covering what each query sees with blocks: neighbouring queries, and neighbouring keys that are read in place.

All branches of a fork meet their shared keys in the same block, so no key is copied for a branch. Each pair of a query
and a key that it sees is in exactly one block.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from datastream.model.attention.ancestry import Ancestry


class Block(NamedTuple):
    queries: slice
    """Among this rank's tokens."""
    keys: slice
    """Among the tokens of all context ranks."""
    pattern: Literal["full", "causal", "masked"]
    """In a causal block, the queries and the keys are the same tokens."""


class BlockLimits(NamedTuple):
    """What suits a kernel."""

    small: int
    """Within this many tokens squared, one masked block costs less than a call for each of its parts."""
    pairs: int
    """The most pairs of a query and a key in a block that takes memory for each pair, as a mask does."""
    stores_scores: bool = False
    """Whether every block does."""
    takes_window: bool = False
    """Whether a causal block may be longer than the sliding window."""


def length_of(span: slice) -> int:
    return int(span.stop - span.start)


class Covering:
    """The blocks of a row, for layers with one sliding window or none. A window counts the query itself."""

    def __init__(self, ancestry: Ancestry, window: int | None, limits: BlockLimits) -> None:
        self._ancestry, self._window, self._limits = ancestry, window, limits
        self._positions = np.flatnonzero(ancestry.is_own)
        self._queries_before = np.append(0, ancestry.is_own.cumsum())

    def __iter__(self) -> Iterator[Block]:
        for block in self._whole_blocks():
            if length_of(block.queries):
                yield from self._fitted(block)

    def _queries(self, start: int, stop: int) -> slice:
        return slice(int(self._queries_before[start]), int(self._queries_before[stop]))

    def _whole_blocks(self) -> Iterator[Block]:
        stops, path_stops = self._ancestry.stops, self._ancestry.path_stops()
        start = 0
        while start < len(stops):
            path_stop = int(path_stops[path_stops.searchsorted(start, "right")])
            small_stop = start
            while small_stop < len(stops) and stops[small_stop] - start <= self._limits.small:
                small_stop = int(stops[small_stop])
            if small_stop > path_stop:  # whole subtrees
                yield Block(self._queries(start, small_stop), slice(start, small_stop), "masked")
                start = small_stop
            else:
                forks = start + 1 + np.flatnonzero(np.diff(stops[start:path_stop]))
                yield from self._within_path(start, path_stop)
                yield from self._of_branches(start, forks.tolist())
                start = path_stop

    def _within_path(self, start: int, stop: int) -> Iterator[Block]:
        """Cover a path's own queries. They are one causal block, unless context ranks or images divide them."""
        image_stops, is_own = self._ancestry.image_stops[start:stop], self._ancestry.is_own[start:stop]
        cuts = start + 1 + np.flatnonzero(np.diff(image_stops) | np.diff(is_own))
        for first, last in pairwise([start, *cuts.tolist(), stop]):
            queries, image_stop = self._queries(first, last), int(image_stops[first - start])
            if image_stop:
                yield Block(queries, slice(start, image_stop), "full")
                continue
            yield Block(queries, slice(first, last), "causal")
            if first > start:
                yield Block(queries, slice(start, first), "full")

    def _of_branches(self, start: int, forks: list[int]) -> Iterator[Block]:
        """Cover the branches that leave a path. Each sees the keys from `start` up to its fork.

        They form stairs. Halving those puts each query in a few blocks, however many forks there are.
        """
        #                   start   fork 1  fork 2  fork 3
        # from fork 3         A A A   A A A   C C C
        # from fork 2         A A A   A A A
        # from fork 1         B B B
        if not forks:
            return
        stops = self._ancestry.stops
        everything = Block(self._queries(stops[forks[-1]], stops[start]), slice(start, forks[-1]), "masked")
        if len(forks) > 1 and length_of(everything.queries) * length_of(everything.keys) < self._limits.small**2:
            yield everything
            return
        middle = len(forks) // 2
        fork = forks[middle]
        yield Block(self._queries(stops[forks[-1]], stops[fork - 1]), slice(start, fork), "full")
        yield from self._of_branches(start, forks[:middle])
        yield from self._of_branches(fork, forks[middle + 1 :])

    def _fitted(self, block: Block) -> Iterator[Block]:
        """Apply the window to a block, and cut it into pieces if it takes memory for each pair."""
        if block.pattern == "causal":
            yield from self._fitted_causal(block)
            return
        for part in self._within_window(block) if block.pattern == "full" else [block]:
            if part.pattern == "full" and not self._limits.stores_scores:
                yield part
            else:
                pieces = _pieces(part.queries, self._limits.pairs // length_of(part.keys))
                yield from (part._replace(queries=queries) for queries in pieces)

    def _fitted_causal(self, block: Block) -> Iterator[Block]:
        limits, length = self._limits, length_of(block.keys)
        window = min(self._window or length, length)
        if not limits.stores_scores and (window == length or limits.takes_window):
            yield block
            return
        # A taller piece would spend most of its time on pairs that are outside the window.
        rows = min(max(window // 2, limits.small), limits.pairs // min(2 * window, length))
        shift = block.keys.start - block.queries.start
        for queries in _pieces(block.queries, rows):
            first_key = max(queries.start + shift - window + 1, block.keys.start)
            yield Block(queries, slice(first_key, queries.stop + shift), "masked")

    def _within_window(self, block: Block) -> list[Block]:
        """Leave out the keys of a full block that are too far from all its queries, and the other way round."""
        if self._window is None:
            return [block]
        depths = self._ancestry.depths
        # The keys lie on one path. For each query, this is the first of them that it can see.
        firsts = depths[self._positions[block.queries]] - self._window + 1 - depths[block.keys.start] + block.keys.start
        near = np.flatnonzero(firsts < block.keys.stop)
        if not len(near):
            return []
        start, stop = int(near[0]), int(near[-1]) + 1
        queries = slice(block.queries.start + start, block.queries.start + stop)
        keys = slice(max(int(firsts.min()), block.keys.start), block.keys.stop)
        return [Block(queries, keys, "full" if firsts[start:stop].max() <= keys.start else "masked")]


def _pieces(span: slice, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size)]


def disjoint_groups(blocks: Iterable[Block], tokens: int, most: int) -> Iterator[list[Block]]:
    """Yield up to `most` blocks of one pattern that have no query and no key in common, for one call of a kernel."""
    groups: dict[tuple[str, int], list[Block]] = defaultdict(list)
    free_for_query, free_for_key = np.zeros((2, tokens), np.int64)  # the first group of full blocks that lacks each
    for block in blocks:
        number = 0
        if block.pattern == "full":
            number = int(max(free_for_query[block.queries].max(), free_for_key[block.keys].max()))
            free_for_query[block.queries] = free_for_key[block.keys] = number + 1
        groups[block.pattern, number].append(block)
    for group in groups.values():
        yield from (group[start : start + most] for start in range(0, len(group), most))
