"""Which samples form each step."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.plan.options import PlanOptions
from datastream.plan.order import MixedOrder, Order, SourceOrder
from datastream.plan.schedule import Schedule
from datastream.plan.tree import Prefixes


class Units:
    """Unit u holds the samples `members[starts[u] : starts[u + 1]]`. Units are in the order of their first samples.

    Args:
        kept: Which samples take part.
        leader: For each sample, the first sample of its unit.
        rollout: For each sample, the first sample of its rollout.
    """

    def __init__(self, kept: NDArray[np.bool_], leader: NDArray[np.int64], rollout: NDArray[np.int64]) -> None:
        self.members = np.arange(len(kept), dtype=np.int32)
        self.are_single_samples = np.array_equal(leader, self.members)
        if not kept.all():
            self.members = self.members[kept]
        if self.are_single_samples:
            self.starts = np.arange(len(self.members) + 1, dtype=np.int32)
            self.leaders = self.members
            return
        keys = leader[self.members] << 31 | rollout[self.members]
        if (keys[1:] < keys[:-1]).any():
            self.members = self.members[np.argsort(keys, kind="stable")]
        leaders = leader[self.members]
        firsts = np.flatnonzero(np.diff(leaders, prepend=-1))
        self.starts = np.append(firsts, len(leaders)).astype(np.int32)
        self.leaders = leaders[firsts].astype(np.int32)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def totals(self, per_sample: NDArray[Any]) -> NDArray[Any]:
        """Return the sum over each unit of a value that is given for every sample."""
        if self.are_single_samples:
            return per_sample if len(per_sample) == len(self) else per_sample[self.members]
        return np.add.reduceat(per_sample[self.members], self.starts[:-1], dtype=np.int64)

    def expand(self, units: NDArray[np.int32]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the samples of some units, and for each sample the place of its unit in `units`."""
        places = np.arange(len(units))
        if self.are_single_samples:
            return self.members.take(units).astype(np.int64), places
        # starts [0 2 3 6], units [2 0]  ->  members[3 4 5 0 1], places [0 0 0 1 1]
        sizes = self.starts[units + 1] - self.starts[units]
        places = np.repeat(places, sizes)
        within = np.arange(len(places)) - (np.cumsum(sizes) - sizes)[places]
        return self.members[self.starts[units][places] + within].astype(np.int64), places


MAX_SAMPLES = 2**31 - 1
Cut = Callable[[NDArray[np.int32], int], NDArray[np.int32]]
"""Maps all lengths and a limit to the lengths after truncation, if some samples must end before the limit."""


class Index(Protocol):
    """What the planner knows of each sample. A rollout or a group is named by the number of its first sample."""

    @property
    def length(self) -> NDArray[np.int32]: ...
    @property
    def targets(self) -> NDArray[np.int32]: ...
    @property
    def first_target(self) -> NDArray[np.int32]: ...
    @property
    def zero_advantages(self) -> NDArray[np.uint8]: ...
    @property
    def rollout(self) -> NDArray[np.int64]: ...
    @property
    def group(self) -> NDArray[np.int64]: ...


@dataclass(frozen=True)
class Sources:
    """Where each source's shards start among all samples, and how several sources are mixed."""

    shard_starts: Sequence[NDArray[np.int64]]
    weights: tuple[float, ...] | None = None
    by: Literal["samples", "tokens"] = "samples"


class OverlongCounts(NamedTuple):
    """What `max_length` did to the data, in samples. `lost_all_targets` counts among the truncated ones."""

    dropped: int
    truncated: int
    lost_all_targets: int


class PlannedStep(NamedTuple):
    """The samples of one step over all ranks. `units` and `rollouts` number those of this step, from 0, in order."""

    epoch: int
    samples: NDArray[np.int64]
    lengths: NDArray[np.int64]
    units: NDArray[np.int64]
    rollouts: NDArray[np.int64]
    prefixes: Prefixes | None = None
    """Only a stream of trees looks for them."""

    def take(self, chosen: NDArray[np.bool_]) -> "PlannedStep":
        columns = self.samples[chosen], self.lengths[chosen], self.units[chosen], self.rollouts[chosen]
        return PlannedStep(self.epoch, *columns, self.prefixes and self.prefixes.among(chosen))

    def alone(self) -> "PlannedStep":
        """Return these samples as a step of their own, in data that has no others."""
        units, rollouts = (np.unique(owners, return_inverse=True)[1] for owners in (self.units, self.rollouts))
        return PlannedStep(self.epoch, np.arange(len(self.samples)), self.lengths, units, rollouts)


Step = PlannedStep


class Planner:
    """Plans any step from the index alone. Set-up and each epoch's order take time and memory linear in the data.

    Args:
        leader: Names the unit that each sample is shuffled with, if that is not its rollout or group.
        drops_rollouts: Whether an overlong sample that is dropped takes the rest of its rollout with it.
    """

    def __init__(
        self,
        index: Index,
        sources: Sources,
        options: PlanOptions,
        cut: Cut | None = None,
        leader: NDArray[np.int64] | None = None,
        drops_rollouts: bool = True,
    ) -> None:
        if len(index.length) > MAX_SAMPLES:
            raise ConfigError(f"the data has {len(index.length)} samples, but a stream takes at most {MAX_SAMPLES}.")
        self.index, self.options, self._sources = index, options, sources
        longest = int(index.length.max(initial=1))
        self.max_length = options.max_length or longest
        self.longest = min(longest, self.max_length)
        self._units_are_rollouts = leader is None and not options.keep_groups
        if leader is None:
            leader = index.group if options.keep_groups else index.rollout
        kept, self.overlong = self._apply_max_length(leader, drops_rollouts)
        self._cut_lengths = self._checked_cut(cut) if cut and self.overlong.truncated else None
        self.units = Units(kept, leader, index.rollout)
        self.schedule = Schedule(self._order(), options, self._checked_unit_tokens())

    def in_pass(self, number: int) -> "Planner":
        """Return the plan of a later pass over shuffled data. It has as many steps, in an order of its own."""
        later, salt = copy.copy(self), f"/pass {number}"
        if self.schedule.has_fixed_length:
            later.schedule = Schedule(self._order(salt), self.options, None)
        else:  # other neighbours would give another count of steps, and a framework asks for that only once
            shards = max(len(starts) - 1 for starts in self._sources.shard_starts)
            windows = -(-shards // self.options.shuffle_window)
            later.schedule = self.schedule.with_shuffled_steps(f"{self.options.seed}{salt}", windows)
        return later

    def _apply_max_length(
        self, leader: NDArray[np.int64], drops_rollouts: bool
    ) -> tuple[NDArray[np.bool_], OverlongCounts]:
        index, limit = self.index, self.max_length
        kept = index.length <= limit
        overlong = np.flatnonzero(~kept)
        self.overlong_samples = len(overlong)
        if len(overlong) == 0:
            return kept, OverlongCounts(0, 0, 0)
        if self.options.overlong == "error":
            raise ConfigError(
                f"sample {overlong[0]} has {index.length[overlong[0]]} tokens, but max_length is {limit} "
                f"({len(overlong)} of {len(kept)} samples are longer). "
                f"Raise it to {index.length.max()}, or set overlong to 'truncate' or 'drop'."
            )
        if self.options.overlong == "truncate":
            emptied = (index.targets[overlong] > 0) & (index.first_target[overlong] >= limit)
            return np.ones_like(kept), OverlongCounts(0, len(overlong), int(emptied.sum()))
        if self.options.keep_groups or drops_rollouts:  # a reward is for the whole of an answer, or of a pair
            kept = ~np.isin(leader, leader[overlong])
        if not kept.any():
            raise ConfigError(f"max_length is {limit}, which drops all {len(kept)} samples. Raise it.")
        return kept, OverlongCounts(int((~kept).sum()), 0, 0)

    def _checked_cut(self, cut: Cut) -> NDArray[np.int32]:
        lengths = cut(self.index.length, self.max_length)
        if not lengths.all():
            raise ConfigError(
                f"sample {lengths.argmin()} starts with an image that has more tokens than max_length, "
                f"{self.max_length}, and an image cannot be cut. Raise max_length, or set overlong to 'drop'."
            )
        return lengths

    def lengths(self) -> NDArray[np.int32]:
        """Return every sample's length after truncation."""
        if self._cut_lengths is not None:
            return self._cut_lengths
        return np.minimum(self.index.length, self.max_length) if self.overlong.truncated else self.index.length

    def _checked_unit_tokens(self) -> NDArray[np.int64] | None:
        budget = self.options.step_tokens
        if budget is None:
            return None
        tokens = self.units.totals(self.lengths())
        if tokens.max(initial=0) > budget:
            raise ConfigError(
                f"the {self.options.unit_name} of sample {self.units.leaders[tokens.argmax()]} has {tokens.max()} "
                f"tokens and must stay in one step, but step_tokens is {budget}. Raise it, or lower max_length."
            )
        return tokens

    def _order(self, salt: str = "") -> Order:
        options, sources, orders = self.options, self._sources, []
        for number, starts in enumerate(sources.shard_starts):
            seed = f"{options.seed}/{number}{salt}" if options.shuffle else None
            orders.append(
                SourceOrder(self.units.leaders.searchsorted(starts.astype(np.int32)), options.shuffle_window, seed)
            )
        if len(orders) == 1:
            return orders[0]
        sizes = [order.size_of(0) for order in orders]
        if 0 in sizes:
            raise ConfigError(
                f"source {sizes.index(0)} of the mixture is empty, or max_length drops all of its samples. "
                "Remove it, or raise max_length."
            )
        costs = self.units.totals(self.lengths()) if sources.by == "tokens" else np.diff(self.units.starts)
        return MixedOrder(orders, sources.weights, costs)

    def step(self, number: int) -> PlannedStep:
        epoch, units = self.schedule.units(number)
        samples, places = self.units.expand(units)
        rollouts = places
        if not self._units_are_rollouts:
            # By change, not by id: a mixture may bring one rollout twice into a step.
            changes = (np.diff(places) != 0) | (np.diff(self.index.rollout[samples]) != 0)
            rollouts = np.concatenate([[0], np.cumsum(changes)])
        lengths = self.index.length if self._cut_lengths is None else self._cut_lengths
        return PlannedStep(
            epoch, samples, np.minimum(lengths.take(samples), self.max_length, dtype=np.int64), places, rollouts
        )

    def filtered(self, step: PlannedStep, whole_rollouts: bool = False) -> PlannedStep:
        """Return the part of a step that passes the zero-advantage filter."""
        if not self.options.filter_zero_advantages:
            return step
        has_signal = self.index.zero_advantages[step.samples] == 0
        if not self.options.keep_groups and not whole_rollouts:
            return step.take(has_signal)
        owners = step.units if self.options.keep_groups else step.rollouts
        return step.take(np.isin(owners, owners[has_signal]))
