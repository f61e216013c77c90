"""Which samples form each step."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.plan.lanes import EVERY_LANE, LanedOrder
from datastream.plan.mixing import MixedOrder
from datastream.plan.options import PlanOptions
from datastream.plan.order import SourceOrder
from datastream.plan.schedule import FixedSchedule, Schedule, WalkedSchedule
from datastream.plan.tree import Prefixes
from datastream.plan.units import MAX_SAMPLES, Units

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
    changes: Mapping[int, tuple[float, ...]] = field(default_factory=dict)
    """The weights from each later step on, in the order of the steps."""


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
    starts: NDArray[np.int64] | None = None
    """If the stream cuts documents into pieces: the token of its sample at which each piece starts."""
    lanes: NDArray[np.int64] | None = None

    def take(self, chosen: NDArray[np.bool_]) -> "PlannedStep":
        columns = self.samples[chosen], self.lengths[chosen], self.units[chosen], self.rollouts[chosen]
        starts, lanes = (None if column is None else column[chosen] for column in (self.starts, self.lanes))
        return PlannedStep(self.epoch, *columns, self.prefixes and self.prefixes.among(chosen), starts, lanes)

    def alone(self) -> "PlannedStep":
        """Return these samples as a step of their own, in data that has no others."""
        units, rollouts = (np.unique(owners, return_inverse=True)[1] for owners in (self.units, self.rollouts))
        return PlannedStep(self.epoch, np.arange(len(self.samples)), self.lengths, units, rollouts, starts=self.starts)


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
        self.index, self.options, self.sources = index, options, sources
        longest = int(index.length.max(initial=1))
        self.max_length = options.max_length or longest
        self.longest = min(longest, self.max_length, options.step_tokens or longest)
        """No sample of a step has more tokens."""
        self._units_are_rollouts = leader is None and not options.keep_groups
        if leader is None:
            leader = index.group if options.keep_groups else index.rollout
        kept, self.overlong = self._apply_max_length(leader, drops_rollouts)
        self._cut_lengths = self._checked_cut(cut) if cut and self.overlong.truncated else None
        self.units = Units(kept, leader, index.rollout)
        if options.overlong == "split" and len(self.overlong_samples):
            self._check_are_documents(index.length > self.max_length, "overlong='split'", "Raise max_length")
            self.units.split(index.length, self.max_length)
        if options.fill:
            self._check_are_documents(kept, "fill", "Leave fill off")
        self.makes_pieces = options.fill or self.units.offsets is not None
        self._unit_tokens = self._checked_unit_tokens()
        self.orders = self._orders()
        self._shard_lanes = self._lanes_of_shards()
        self.schedule: Schedule
        if len(self.orders) == 1 and options.batch_size:
            self.schedule = FixedSchedule(self.orders[0], options)
        else:
            self.schedule = WalkedSchedule(self._mixed(self.orders), options, self._unit_tokens)

    def in_pass(self, number: int) -> "Planner":
        """Return the plan of a later pass over shuffled data. It has as many steps, in an order of its own."""
        later, salt, schedule = copy.copy(self), f"/pass {number}", self.schedule
        if not isinstance(schedule, WalkedSchedule):
            later.schedule = FixedSchedule(self._orders(salt)[0], self.options)
        elif self.options.batch_size and schedule.order.counts_units:
            later.schedule = schedule.reordered(self._mixed(self._orders(salt)))
        else:  # other neighbours would give another count of steps, and a framework asks for that only once
            later.schedule = schedule.with_shuffled_steps(f"{self.options.seed}{salt}")
        return later

    def _apply_max_length(
        self, leader: NDArray[np.int64], drops_rollouts: bool
    ) -> tuple[NDArray[np.bool_], OverlongCounts]:
        index, limit = self.index, self.max_length
        kept = index.length <= limit
        self.overlong_samples = overlong = np.flatnonzero(~kept)
        self.dropped_with_them = overlong[:0]
        """The samples that fit, but are dropped with an overlong one."""
        if len(overlong) == 0:
            return kept, OverlongCounts(0, 0, 0)
        if self.options.overlong == "error":
            raise ConfigError(
                f"sample {overlong[0]} has {index.length[overlong[0]]} tokens, but max_length is {limit} "
                f"({len(overlong)} of {len(kept)} samples are longer). "
                f"Raise it to {index.length.max()}, or set overlong to 'truncate', 'drop' or, for documents, 'split'."
            )
        if self.options.overlong == "split":
            return np.ones_like(kept), OverlongCounts(0, 0, 0)
        if self.options.overlong == "truncate":
            emptied = (index.targets[overlong] > 0) & (index.first_target[overlong] >= limit)
            return np.ones_like(kept), OverlongCounts(0, len(overlong), int(emptied.sum()))
        if self.options.keep_groups or drops_rollouts:  # a reward is for the whole of an answer, or of a pair
            is_dropped = np.isin(leader, leader[overlong])
            self.dropped_with_them, kept = np.flatnonzero(is_dropped & kept), ~is_dropped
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

    def _check_are_documents(self, is_cut: NDArray[np.bool_], cause: str, remedy: str) -> None:
        """Refuse to cut what a piece would be trained out of context in: an answer, or a part of a rollout."""
        index, units = self.index, self.units
        is_wrong = is_cut & (index.targets != index.length - 1)
        if is_wrong.any():
            sample = is_wrong.argmax()
            raise ConfigError(
                f"{cause} cuts documents, in which every token after the first is trained. But sample {sample} trains "
                f"{index.targets[sample]} of its {index.length[sample]} tokens, as a chat does, and a piece of it "
                f"would lack its prompt. {remedy}."
            )
        if units.are_single_samples:
            return
        sizes = np.diff(units.starts)
        shared = units.members[(sizes > 1).repeat(sizes)]
        if is_cut[shared].any():
            raise ConfigError(
                f"{cause} cuts documents, but sample {shared[is_cut[shared].argmax()]} has to stay in one step with "
                f"the rest of its {self.options.unit_name}. {remedy}."
            )

    def member_lengths(self) -> NDArray[np.int32]:
        """Return the length of each of `units.members`, after truncation or splitting."""
        lengths = self.units.of_members(self.index.length if self._cut_lengths is None else self._cut_lengths)
        if self.units.offsets is not None:
            lengths = lengths - self.units.offsets
        return np.minimum(lengths, self.max_length) if len(self.overlong_samples) else lengths

    def _checked_unit_tokens(self) -> NDArray[Any] | None:
        budget = self.options.step_tokens
        if budget is None:
            return None
        tokens = self.units.totals(self.member_lengths())
        largest = tokens.max(initial=0)
        if largest > budget and not self.options.fill:
            raise ConfigError(
                f"the {self.options.unit_name} of sample {self.units.leaders[tokens.argmax()]} has {largest} "
                f"tokens and must stay in one step, but step_tokens is {budget}. Raise it, or lower max_length."
            )
        narrow = np.min_scalar_type(largest)  # they are read in shuffled order, which is faster from a smaller table
        return tokens.astype(narrow) if narrow.itemsize < tokens.itemsize else tokens

    def _orders(self, salt: str = "") -> list[SourceOrder]:
        options, orders = self.options, list[SourceOrder]()
        for number, starts in enumerate(self.sources.shard_starts):
            seed = f"{options.seed}/{number}{salt}" if options.shuffle else None
            bounds = self.units.leaders.searchsorted(starts.astype(np.int32)).tolist()
            shards = [range(start, stop) for start, stop in pairwise(bounds)]
            if 1 < (options.lanes or 1) <= sum(map(bool, shards)):
                orders.append(LanedOrder(shards, options.shuffle_window, seed, options.lanes or 1, self._unit_tokens))
            else:
                orders.append(SourceOrder(shards, options.shuffle_window, seed))
        return orders

    def _mixed(self, orders: list[SourceOrder]) -> MixedOrder:
        sources, sizes = self.sources, [order.size for order in orders]
        if len(orders) == 1:
            return MixedOrder(orders, None, {}, None)
        if 0 in sizes:
            raise ConfigError(
                f"source {sizes.index(0)} of the mixture is empty, or max_length drops all of its samples. "
                "Remove it, or raise max_length."
            )
        costs = None
        if sources.by == "tokens":
            costs = self.units.totals(self.member_lengths()) if self._unit_tokens is None else self._unit_tokens
        elif len(self.units) < len(self.units.members):
            costs = np.diff(self.units.starts)
        return MixedOrder(orders, sources.weights, sources.changes, costs)

    def _lanes_of_shards(self) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
        """Return the first unit and the lane of each shard, if some source is dealt to lanes."""
        if not any(isinstance(order, LanedOrder) for order in self.orders):
            return None
        lanes = [o.lane_of_shard if isinstance(o, LanedOrder) else [EVERY_LANE] * len(o.shards) for o in self.orders]
        return np.array([shard.start for order in self.orders for shard in order.shards]), np.concatenate(lanes)

    def lanes_of(self, units: NDArray[np.int32]) -> NDArray[np.int64] | None:
        if self._shard_lanes is None:
            return None
        starts, lanes = self._shard_lanes
        return lanes.take(starts.searchsorted(units, "right") - 1)

    def step(self, number: int) -> PlannedStep:
        epoch, units, first_from, last_until = self.schedule.step(number)
        members, places = self.units.expand(units)
        samples = self.units.members.take(members).astype(np.int64)
        rollouts = places
        if not self._units_are_rollouts:
            # By change, not by id: a mixture may bring one rollout twice into a step.
            changes = (np.diff(places) != 0) | (np.diff(self.index.rollout[samples]) != 0)
            rollouts = np.concatenate([[0], np.cumsum(changes)])
        whole = (self.index.length if self._cut_lengths is None else self._cut_lengths).take(samples)
        lanes = None if self._shard_lanes is None else self.lanes_of(units.take(places))
        if not self.makes_pieces:
            lengths = np.minimum(whole, self.max_length, dtype=np.int64)
            return PlannedStep(epoch, samples, lengths, places, rollouts, lanes=lanes)
        starts = np.zeros_like(samples)
        if self.units.offsets is not None:
            starts += self.units.offsets.take(members)
        lengths = np.minimum(whole - starts, self.max_length)
        if last_until is not None:
            lengths[-1] = last_until
        starts[0] += first_from
        lengths[0] -= first_from
        return PlannedStep(epoch, samples, lengths, places, rollouts, starts=starts, lanes=lanes)

    def filtered(self, step: PlannedStep, whole_rollouts: bool = False) -> PlannedStep:
        """Return the part of a step that passes the zero-advantage filter."""
        if not self.options.filter_zero_advantages:
            return step
        has_signal = self.index.zero_advantages[step.samples] == 0
        if not self.options.keep_groups and not whole_rollouts:
            return step.take(has_signal)
        owners = step.units if self.options.keep_groups else step.rollouts
        return step.take(np.isin(owners, owners[has_signal]))
