"""Splitting a step over data-parallel ranks, and a rank's share into micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.plan.balance import balance
from datastream.plan.geometry import Geometry
from datastream.plan.lanes import assign
from datastream.plan.planner import PlannedStep, Planner
from datastream.plan.tree import Prefixes
from datastream.plan.tree_split import SortedItems

# A unit that is larger than this many shares of a rank holds up the step for longer than a second pass would.
_COST_OF_TWO_PASSES = 4 / 3


class _Item(NamedTuple):
    """A sample, or a group that must stay together."""

    number: int
    rows: int
    widest: int
    total: int


@dataclass(frozen=True, kw_only=True)
class Splitter:
    """Splits steps. A sample of n tokens costs `n + attention_cost * n * n`, less what a tree shares."""

    geometry: Geometry
    dp_size: int
    attention_cost: float
    keep_groups: bool
    max_tokens: int | None = None
    prefer_whole: Literal["rollout", "group"] | None = None
    """Keeps such a unit in one micro-batch where it can, which spares a loss that couples it a second pass."""
    lanes: int = 1

    def costs(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._cost_of(self.geometry.footprints(lengths))

    def _cost_of(self, room: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(room + (self.attention_cost * room * room).astype(np.int64))

    def split(self, step: PlannedStep, dp_rank: int) -> list[PlannedStep]:
        """Return a rank's micro-batches, each in the step's order. Every rank gets as many, so some may be empty."""
        lengths = step.lengths
        if len(lengths) == 0 or (self.dp_size == 1 and self.max_tokens is None):
            return [step]
        is_first = self._starts_an_item(step)
        starts, item_of = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        if step.prefixes is not None:
            capacity = self.max_tokens and self.geometry.capacity(self.max_tokens)
            owners, bin_of = SortedItems(step.prefixes, lengths, item_of, self._cost_of).split(self.dp_size, capacity)
            own = np.where(owners == dp_rank, bin_of, -1)[item_of]
            return [step.take(own == number) for number in range(bin_of.max() + 1)]
        costs = np.add.reduceat(self.costs(lengths), starts)
        if step.lanes is None:
            owners = balance(costs, self.dp_size)
        else:
            owners = assign(costs, step.lanes[starts], self.lanes, self.dp_size)
        if self.max_tokens is None:
            return [step.take(owners[item_of] == dp_rank)]

        # Each rank fills the micro-batches of all ranks, to learn without asking how many the busiest one needs.
        rows, widest, total = self._measure(lengths, starts)
        order = np.argsort(-(widest if self.geometry.layout == "padded" else total), kind="stable")
        shares: list[list[_Item]] = [[] for _ in range(self.dp_size)]
        for owner, *item in zip(
            *(a[order].tolist() for a in (owners, np.arange(len(starts)), rows, widest, total)), strict=True
        ):
            shares[owner].append(_Item(*item))
        fill = _fill_padded if self.geometry.layout == "padded" else _fill_packed
        bins = [fill(share, self.geometry.capacity(self.max_tokens)) for share in shares]
        bin_of = np.full(len(starts), -1)
        for number, items in enumerate(bins[dp_rank]):
            bin_of[items] = number
        bin_of = bin_of[item_of]
        return [step.take(bin_of == number) for number in range(max(map(len, bins)))]

    def _starts_an_item(self, step: PlannedStep) -> NDArray[np.bool_]:
        if not self.keep_groups and self.prefer_whole is None:
            return np.ones(len(step.lengths), bool)
        is_group = self.keep_groups or self.prefer_whole == "group"
        is_first: NDArray[np.bool_] = np.diff(step.units if is_group else step.rollouts, prepend=-1) != 0
        if self.keep_groups:
            return is_first
        item_of = np.cumsum(is_first) - 1
        if step.prefixes is None:
            rows, widest, total = self._measure(step.lengths, np.flatnonzero(is_first))
            sizes = rows * widest if self.geometry.layout == "padded" else total
        else:
            items = SortedItems(step.prefixes, step.lengths, item_of, self._cost_of)
            sizes = items.nodes[items.prefixes.order.argsort()]
        room = self.geometry.capacity(self.max_tokens) if self.max_tokens else np.inf
        is_large = sizes > min(room, sizes.sum() / self.dp_size * _COST_OF_TWO_PASSES)
        starts_item: NDArray[np.bool_] = is_first | is_large[item_of]
        return starts_item

    def _measure(self, lengths: NDArray[Any], starts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return each item's count of samples, and the largest and the sum of their footprints."""
        room = self.geometry.footprints(lengths.astype(np.int64))
        return np.diff(starts, append=len(room)), np.maximum.reduceat(room, starts), np.add.reduceat(room, starts)

    def check_fits(
        self, planner: Planner, find_prefixes: Callable[[NDArray[np.int64], NDArray[np.int64]], Prefixes]
    ) -> None:
        """Refuse, before the first step, a sample or a kept group that no micro-batch can hold."""
        units, geometry = planner.units, self.geometry
        if self.max_tokens is None or len(units) == 0:
            return
        lengths, capacity = np.minimum(planner.member_lengths(), planner.longest), geometry.capacity(self.max_tokens)
        advice = "Raise it, lower max_length, or split samples over more GPUs with context parallelism."
        longest = lengths.max(keepdims=True)
        culprit = f"sample {units.members[lengths.argmax()]}"
        size = (longest if geometry.layout == "tree" else geometry.footprints(longest))[0]
        if self.keep_groups:
            rows, widest, total = self._measure(lengths, units.starts[:-1])
            sizes = rows * widest if geometry.layout == "padded" else total
            for unit in np.flatnonzero(sizes > capacity) if geometry.layout == "tree" else ():
                own = slice(*units.starts[unit : unit + 2])
                shared = find_prefixes(units.members[own].astype(np.int64), lengths[own].astype(np.int64)).common
                sizes[unit] = lengths[own].sum() - shared.sum()
            if size <= capacity:
                advice += " Or let a group spread over micro-batches, with keep_groups='step'."
            culprit, size = f"the group of sample {units.leaders[sizes.argmax()]}", sizes.max()
        if size > capacity:
            needed = geometry.round_width(int(size)) // geometry.cp_size
            raise ConfigError(
                f"{culprit} takes {needed} tokens on one GPU, padding included, but max_tokens is {self.max_tokens}. "
                + advice
            )


def _fill_packed(items: list[_Item], capacity: int) -> list[list[int]]:
    """Put each item, the largest first, into the first micro-batch that has room."""
    bins: list[list[int]] = []
    rooms: list[int] = []
    for item in items:
        place = next((place for place, room in enumerate(rooms) if item.total <= room), len(rooms))
        if place == len(rooms):
            bins.append([])
            rooms.append(capacity)
        bins[place].append(item.number)
        rooms[place] -= item.total
    return bins


def _fill_padded(items: list[_Item], capacity: int) -> list[list[int]]:
    """Fill micro-batches in turn, the widest item first, so that rows of like length share one."""
    bins: list[list[int]] = []
    free_rows = 0
    for item in items:
        if item.rows > free_rows:
            bins.append([])
            free_rows = capacity // item.widest
        bins[-1].append(item.number)
        free_rows -= item.rows
    return bins
