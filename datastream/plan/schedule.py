"""Cutting epochs into steps."""

import copy
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right, insort
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.plan.mixing import Cursor, MixedOrder
from datastream.plan.options import PlanOptions
from datastream.plan.order import SourceOrder
from datastream.plan.shuffle import shuffled

# A stretch has about the larger of these. The order of a later pass, and so a state saved in one, depends on them.
_STRETCH_UNITS, _STRETCH_STEPS = 1 << 16, 32


class StepUnits(NamedTuple):
    """With `fill`, a step may share its first unit with earlier steps, and its last with later ones."""

    epoch: int
    units: NDArray[np.int32]
    first_from: int = 0
    """The token of the first unit at which the step starts."""
    last_until: int | None = None
    """The token of the last unit before which the step ends, if that is cut."""


class Schedule(ABC):
    """Maps a step's number to its units."""

    @abstractmethod
    def steps_before(self, epoch: int) -> int: ...

    @abstractmethod
    def step(self, number: int) -> StepUnits: ...

    @abstractmethod
    def upcoming(self, step: int, last_step: int, count: int) -> NDArray[np.int32]:
        """Return the units of a step and about `count` that follow it, in a run that ends with `last_step`."""


class FixedSchedule(Schedule):
    """Steps of `batch_size` units from one source, whose places are plain arithmetic."""

    def __init__(self, order: SourceOrder, options: PlanOptions) -> None:
        assert options.batch_size is not None
        self._order, self._size = order, int(options.batch_size)
        self._steps = order.size // self._size if options.drop_last else -(-order.size // self._size)
        if order.size and not self._steps:
            raise _no_step(order.size, options)

    def steps_before(self, epoch: int) -> int:
        return epoch * self._steps

    def _span(self, number: int) -> tuple[int, int, int]:
        """Return a step's epoch, its place in the source's order, and its count of units."""
        epoch, place = divmod(number, self._steps)
        start = place * self._size
        return epoch, epoch * self._order.size + start, min(self._size, self._order.size - start)

    def step(self, number: int) -> StepUnits:
        epoch, first, count = self._span(number)
        return StepUnits(epoch, self._order.take(first, count))

    def upcoming(self, step: int, last_step: int, count: int) -> NDArray[np.int32]:
        (_, first, own), (_, last, last_count) = self._span(step), self._span(last_step)
        return self._order.take(first, min(own + count, last + last_count - first))


class Landmark(NamedTuple):
    """The start of a step, from which the later ones can be found without the earlier ones."""

    step: int
    cursor: Cursor
    epoch_step: int = 0
    """The first step of the cursor's epoch."""
    cut_unit: int = 0
    given: int = 0
    """How many tokens of `cut_unit` the steps before have, or 0 if they have cut no unit."""


class _Stretch(NamedTuple):
    """Some steps of one epoch and one phase. Step i starts in `units[cuts[i]]`, of which `given[i]` tokens are used."""

    start: Landmark
    stop: Landmark
    units: NDArray[np.int32]
    cuts: list[int]
    given: list[int]
    places: list[int] | None = None
    """The order of the steps, in a pass that shuffles them."""

    def step(self, number: int) -> StepUnits:
        place = number - self.start.step
        if self.places is not None:
            place = self.places[place]
        before, until = self.given[place : place + 2]
        units = self.units[self.cuts[place] : self.cuts[place + 1] + (until > 0)]
        # The last token of the piece before comes again, since the first of this one is predicted from it.
        return StepUnits(self.start.cursor.epoch, units, max(before - 1, 0), until or None)


class WalkedSchedule(Schedule):
    """Steps whose start depends on all before them: those of `step_tokens`, and those of a mixture.

    It walks through the order a stretch at a time, and remembers where each stretch starts. Threads may repeat each
    other's work, but store only right values. So there is no lock for a fork to inherit.
    """

    def __init__(self, order: MixedOrder, options: PlanOptions, unit_tokens: NDArray[Any] | None) -> None:
        self.order, self._options, self._unit_tokens = order, options, unit_tokens
        step_units = options.batch_size or 0
        if options.step_tokens and unit_tokens is not None and len(unit_tokens):
            step_units = int(options.step_tokens) * len(unit_tokens) // int(unit_tokens.sum(dtype=np.int64))
        self._stretch_units = max(_STRETCH_UNITS, _STRETCH_STEPS * int(step_units))
        self._landmarks = [Landmark(0, order.start)]
        self._stops: dict[Landmark, Landmark] = {}
        self._epoch_starts = {0: 0}
        self._current: _Stretch | None = None
        self._step_seed: str | None = None

    def reordered(self, order: MixedOrder) -> "WalkedSchedule":
        """Return the schedule of sources that are shuffled anew. Only for steps of `batch_size` that `counts_units`."""
        later = copy.copy(self)
        later.order, later._current = order, None
        return later

    def with_shuffled_steps(self, seed: str) -> "WalkedSchedule":
        """Return the same steps in another order. Each stays in its stretch, and so with its shards and its shares."""
        later = copy.copy(self)
        later._step_seed, later._current = seed, None
        later._landmarks, later._stops = self._landmarks[:1], {}  # one from a state may lie in the middle of a stretch
        return later

    def landmark(self, step: int) -> Landmark:
        """Return the last landmark up to a step that holds whatever the shares are from that step on."""
        if step <= 0:
            return self._landmarks[0]
        start = self._start_of(step - 1)
        stop = self._stop_of(start)
        return stop if stop.step == step else start

    def learn_landmark(self, landmark: Landmark) -> None:
        """Take one from a saved state, so that the steps before it need no ordering."""
        place = bisect_left(self._landmarks, landmark)
        if self._landmarks[place : place + 1] != [landmark]:
            insort(self._landmarks, landmark)

    def learn_length(self, epochs: int, steps: int) -> None:
        self._epoch_starts[epochs] = steps

    def steps_before(self, epoch: int) -> int:
        if epoch not in self._epoch_starts:
            landmark = self._landmarks[bisect_left(self._landmarks, epoch, key=lambda known: known.cursor.epoch) - 1]
            while landmark.cursor.epoch < epoch:
                landmark = self._next_epoch(landmark) or self._stop_of(landmark)
            self._epoch_starts[epoch] = landmark.step
        return self._epoch_starts[epoch]

    def step(self, number: int) -> StepUnits:
        return self._stretch_with(number).step(number)

    def upcoming(self, step: int, last_step: int, count: int) -> NDArray[np.int32]:
        stretch = self._stretch_with(step)
        parts = [stretch.step(step).units]
        for number in range(step + 1, last_step + 1):
            if count <= 0:
                break
            while number >= stretch.stop.step:
                stretch = self._stretch_from(stretch.stop)
            parts.append(stretch.step(number).units)
            count -= len(parts[-1])
        return np.concatenate(parts)

    def _stretch_with(self, step: int) -> _Stretch:
        stretch = self._current
        if stretch is not None and stretch.start.step <= step < stretch.stop.step:
            return stretch
        start = self._start_of(step)
        stretch = self._current
        if stretch is None or stretch.start != start:
            stretch = self._current = self._stretch_from(start)
        return stretch

    def _start_of(self, step: int) -> Landmark:
        """Return the start of the stretch that has a step."""
        landmark = self._landmarks[bisect_right(self._landmarks, step, key=lambda known: known.step) - 1]
        while True:
            later = self._next_epoch(landmark)
            if later is None or later.step > step:
                later = self._stop_of(landmark)
            if later.step > step:
                return landmark
            landmark = later

    def _stop_of(self, start: Landmark) -> Landmark:
        if start not in self._stops:
            self._current = self._stretch_from(start)
        return self._stops[start]

    def _next_epoch(self, landmark: Landmark) -> Landmark | None:
        """Return the start of the next epoch, if counting tells it."""
        size = self._options.batch_size
        if size is None or not self.order.counts_units:
            return None
        end = self.order.at_end_of_epoch(landmark.cursor)
        steps, rest = divmod(sum(end.counts) - sum(landmark.cursor.counts), int(size))
        stop = landmark.step + steps + (rest > 0 and not self._options.drop_last)
        if stop == landmark.step or stop >= self.order.next_change(end):
            return None
        later = Landmark(stop, end._replace(epoch=end.epoch + 1), stop)
        self.learn_landmark(later)
        return later

    def _stretch_from(self, start: Landmark) -> _Stretch:
        steps_left = self.order.next_change(start.cursor) - start.step
        if steps_left == 0:
            stop = start._replace(cursor=self.order.in_next_phase(start.cursor))
            stretch = _Stretch(start, stop, np.empty(0, np.int32), [0], [0])
        else:
            stretch = self._cut_stretch(start, steps_left)
        self.learn_landmark(stretch.stop)
        self._stops[start] = stretch.stop
        if self._step_seed is None:
            return stretch
        places = shuffled(np.arange(len(stretch.cuts) - 1, dtype=np.int32), f"{self._step_seed}/{start.step}")
        return stretch._replace(places=places.tolist())

    def _cut_stretch(self, start: Landmark, most_steps: float) -> _Stretch:
        carried = np.array([start.cut_unit] if start.given else [], np.int32)
        wanted = self._stretch_units
        while True:
            units, ends_epoch = self.order.ahead(start.cursor, wanted)
            units = np.concatenate([carried, units])
            cuts, given, is_rest_full = self._cuts(units, start.given)
            if ends_epoch or len(cuts) > 1:
                break
            wanted *= 2
        if ends_epoch and len(units) and (is_rest_full or not self._options.drop_last):
            cuts, given = [*cuts, len(units)], [*given, 0]
        steps = int(min(len(cuts) - 1, most_steps))
        step, used, kept = start.step + steps, cuts[steps], given[steps]
        if steps == 0:  # what `drop_last` leaves out is a stretch of its own, as new shares would make a step of it
            if len(units) and step == start.epoch_step:
                raise _no_step(len(units), self._options)
            used, kept = len(units), 0
        cursor = self.order.after(start.cursor, units[len(carried) : used + (kept > 0)])
        if ends_epoch and used == len(units):
            stop = Landmark(step, cursor._replace(epoch=cursor.epoch + 1), step)
        else:
            stop = Landmark(step, cursor, start.epoch_step, int(units[used]) if kept else 0, kept)
        return _Stretch(start, stop, units, cuts[: steps + 1], given[: steps + 1])

    def _cuts(self, units: NDArray[np.int32], first_given: int) -> tuple[list[int], list[int], bool]:
        """Return the unit at which each step starts, its tokens that are used by then, and whether the last is full."""
        if self._unit_tokens is None:
            size = int(self._options.batch_size or 0)
            cuts = list(range(0, max(len(units), 1), size))
            return cuts, [0] * len(cuts), len(units) - cuts[-1] == size
        # tokens [3 6 2], 4 a step, with fill:  cuts [0 1 1 2], given [0 1 4 1]  ->  [3 1] [4] [3 1] [2]
        budget, fills = int(self._options.step_tokens or 0), self._options.fill
        totals = np.append(0, self._unit_tokens.take(units).cumsum(dtype=np.int64)).data
        # `limit` is the total at which the open step is full. No step is empty: a unit fits in one, or can be cut.
        cuts, given, total = [0], [first_given], totals[-1]
        limit, most = max(first_given - 1, 0) + budget, int(self._options.max_rollouts or len(units))
        while total > limit or len(units) > cuts[-1] + most:
            place = bisect_right(totals, limit, cuts[-1]) - 1
            used = limit - totals[place] if fills else 0
            if place >= cuts[-1] + most:
                place, used = cuts[-1] + most, 0
            cuts.append(place)
            given.append(used)
            limit = totals[place] + budget + (used and used - 1)
        return cuts, given, total == limit or len(units) - cuts[-1] == self._options.max_rollouts


def _no_step(units: int, options: PlanOptions) -> ConfigError:
    return ConfigError(
        f"drop_last=True leaves no step, as an epoch has only {units} {options.unit_name}s. "
        "Make the step smaller, or keep the short step."
    )
