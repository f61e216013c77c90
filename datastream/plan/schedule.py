"""Cutting epochs into steps."""

import copy
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.plan.options import PlanOptions
from datastream.plan.order import Order, SourceOrder
from datastream.plan.shuffle import shuffled_in_windows

_BLOCK = 1 << 16  # keeps running totals in the processor's cache


class Schedule:
    """Maps a step's number to its epoch and its units. It keeps one epoch's order in memory, 4 bytes a unit.

    Where only its order tells how many steps an epoch has, finding a step orders the epochs before it, once.
    Threads may repeat each other's work, but store only equal values. So there is no lock for a fork to inherit.
    """

    def __init__(self, order: Order, options: PlanOptions, unit_tokens: NDArray[Any] | None) -> None:
        if unit_tokens is not None:  # they are read in shuffled order, which is faster from a smaller table
            narrow = np.min_scalar_type(unit_tokens.max(initial=0))
            unit_tokens = unit_tokens.astype(narrow) if narrow.itemsize < unit_tokens.itemsize else unit_tokens
        self._order, self._options, self._unit_tokens = order, options, unit_tokens
        self._epoch_starts = [0]
        self._cached: tuple[int, NDArray[np.int32], Sequence[int]] | None = None
        self._step_shuffle: tuple[str, int] | None = None
        self._steps_in_each_epoch = None
        if isinstance(order, SourceOrder) and unit_tokens is None:
            self._steps_in_each_epoch = self._steps_in(0)

    @property
    def has_fixed_length(self) -> bool:
        """Whether an epoch has as many steps in any order."""
        return self._unit_tokens is None and self._order.size_of(0) is not None

    def with_shuffled_steps(self, seed: str, windows: int) -> "Schedule":
        """Return the same steps in another order. Each stays in its window, which so needs no other shards."""
        shuffled = copy.copy(self)
        shuffled._step_shuffle, shuffled._cached = (seed, windows), None
        return shuffled

    def steps_before(self, epoch: int) -> int:
        if self._steps_in_each_epoch is not None:
            return epoch * self._steps_in_each_epoch
        starts = self._epoch_starts
        while (known := len(starts)) <= epoch:
            # Not an append: another thread may have put the same value in this place meanwhile.
            starts[known : known + 1] = [starts[known - 1] + self._steps_in(known - 1)]
        return starts[epoch]

    def _steps_in(self, epoch: int) -> int:
        size = self._order.size_of(epoch) if self._unit_tokens is None else None
        if size is not None:
            return self._count(self._cuts_by_count(size), size)
        units, cuts = self._epoch(epoch)
        return self._count(cuts, len(units))

    def units(self, step: int) -> tuple[int, NDArray[np.int32]]:
        epoch, place = self._find(step)
        units, cuts = self._epoch(epoch)
        return epoch, units[cuts[place] : cuts[place + 1]]

    def upcoming(self, step: int, last_step: int, count: int) -> NDArray[np.int32]:
        """Return the units of a step and up to `count` that follow it, in a run that ends with `last_step`."""
        epoch, place = self._find(step)
        units, cuts = self._epoch(epoch)
        end, wanted = place + last_step - step + 1, cuts[place + 1] + count
        ahead = units[cuts[place] : min(wanted, cuts[min(end, len(cuts) - 1)])]
        if end >= len(cuts) and wanted > len(units):
            return np.concatenate([ahead, self._order.epoch(epoch + 1)[: wanted - len(units)]])
        return ahead

    def _find(self, step: int) -> tuple[int, int]:
        """Return a step's epoch, and its place there."""
        if self._steps_in_each_epoch is not None:
            epoch = step // self._steps_in_each_epoch
        else:
            while self._epoch_starts[-1] <= step:
                self.steps_before(len(self._epoch_starts))
            epoch = bisect_right(self._epoch_starts, step) - 1
        return epoch, step - self.steps_before(epoch)

    def _epoch(self, number: int) -> tuple[NDArray[np.int32], Sequence[int]]:
        cached = self._cached
        if cached is None or cached[0] != number:
            units = self._order.epoch(number)
            by_tokens = self._unit_tokens
            cuts = self._cuts_by_count(len(units)) if by_tokens is None else self._cuts_by_tokens(by_tokens, units)
            if self._step_shuffle and len(cuts) > 2:
                seed, windows = self._step_shuffle
                units, cuts = _shuffle_steps(units, cuts, f"{seed}/{number}", windows)
            cached = self._cached = number, units, cuts
        return cached[1:]

    def _cuts_by_count(self, count: int) -> Sequence[int]:
        size = self._options.batch_size
        assert size is not None
        return range(0, count + (1 if self._options.drop_last else size), size)

    def _cuts_by_tokens(self, unit_tokens: NDArray[Any], units: NDArray[np.int32]) -> Sequence[int]:
        assert self._options.step_tokens is not None
        budget = int(self._options.step_tokens)
        # `limit` is the total at which the open step is full. No step is empty, since every unit fits in one.
        cuts, total, limit = [0], 0, budget
        for first in range(0, len(units), _BLOCK):
            tokens = unit_tokens.take(units[first : first + _BLOCK])
            totals = np.append(total, tokens).cumsum().data
            total, place = totals[-1], 0
            while total > limit:
                place = bisect_right(totals, limit, place) - 1
                cuts.append(first + place)
                limit = totals[place] + budget
        is_dropped = self._options.drop_last and total < limit
        return cuts if is_dropped or len(units) == 0 else [*cuts, len(units)]

    def _count(self, cuts: Sequence[int], units: int) -> int:
        if units and len(cuts) == 1:
            raise ConfigError(
                f"drop_last=True leaves no step, as an epoch has only {units} {self._options.unit_name}s. "
                "Make the step smaller, or keep the short step."
            )
        return len(cuts) - 1


def _shuffle_steps(
    units: NDArray[np.int32], cuts: Sequence[int], seed: str, windows: int
) -> tuple[NDArray[np.int32], Sequence[int]]:
    window_starts = np.linspace(0, len(cuts) - 1, windows + 1).astype(np.int64)
    steps = [units[cuts[step] : cuts[step + 1]] for step in shuffled_in_windows(window_starts, 1, seed).tolist()]
    return np.concatenate(steps), np.cumsum([0, *map(len, steps)]).tolist()
