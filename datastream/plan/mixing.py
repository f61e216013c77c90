"""Interleaving sources by their shares, which may change at given steps."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.plan.order import SourceOrder

# A source with a small share is read this far ahead, so that it does not end each look ahead early.
_SPARE_UNITS = 16


class Cursor(NamedTuple):
    """A place in the mixed order. A phase is a time in which the shares stay the same."""

    epoch: int
    phase: int
    phase_epoch: int
    """The epoch in which the phase began."""
    used: int
    """The cost that this epoch had by then."""
    origins: tuple[int, ...]
    """The cost that each source had given by then."""
    costs: tuple[int, ...]
    """The cost that each has given by now."""
    counts: tuple[int, ...]
    """The count of units that each has given by now."""


class _Phase(NamedTuple):
    shares: list[Fraction]
    """Fractions, so that rounding neither loses nor repeats a unit at the end of an epoch."""
    epoch_cost: int


class MixedOrder:
    """Sources interleaved so that each keeps its share of the cost over any stretch, to within one of its units.

    An epoch costs as much as all sources that have had a share so far. Each source runs through its own laps at its own
    pace, and so repeats no unit until it has used them all.

    Args:
        weights: Those of the first phase. By default, the sources' costs.
        changes: The weights of each later phase, by its first step.
        costs: That of each unit, or None if each costs 1.
    """

    def __init__(
        self,
        sources: Sequence[SourceOrder],
        weights: Sequence[float] | None,
        changes: Mapping[int, Sequence[float]],
        costs: NDArray[Any] | None,
    ) -> None:
        self._sources, self._costs = sources, costs
        self._stops = np.cumsum([source.size for source in sources])
        self.totals = [source.size for source in sources]
        if costs is not None:
            self.totals = [int(part.sum(dtype=np.int64)) for part in np.split(costs, self._stops[:-1])]
        self._change_steps = list(changes)
        self._phases, started = [], set()
        for given in (weights or self.totals, *changes.values()):
            started |= {number for number, weight in enumerate(given) if weight}
            whole = sum(map(Fraction, given)) or Fraction(1)
            self._phases.append(_Phase([Fraction(w) / whole for w in given], sum(self.totals[n] for n in started)))

    @property
    def counts_units(self) -> bool:
        return self._costs is None

    @property
    def start(self) -> Cursor:
        nothing = (0,) * len(self._sources)
        return Cursor(0, 0, 0, 0, nothing, nothing, nothing)

    def next_change(self, cursor: Cursor) -> float:
        """Return the step at which the next phase begins."""
        return self._change_steps[cursor.phase] if cursor.phase < len(self._change_steps) else math.inf

    def _bounds(self, cursor: Cursor, epoch: int) -> list[int]:
        """Return each source's cost at the start of an epoch, which has the units that end after it."""
        shares, epoch_cost = self._phases[cursor.phase]
        done = max((epoch - cursor.phase_epoch) * epoch_cost - cursor.used, 0)
        return [origin + int(share * done) for origin, share in zip(cursor.origins, shares, strict=True)]

    def ahead(self, cursor: Cursor, count: int) -> tuple[NDArray[np.int32], bool]:
        """Return about `count` units from a cursor on, and whether the epoch ends with them."""
        shares, epoch_cost = self._phases[cursor.phase]
        lows, highs = self._bounds(cursor, cursor.epoch), self._bounds(cursor, cursor.epoch + 1)
        paces = {n: share * self._sources[n].size / self.totals[n] for n, share in enumerate(shares) if share}
        units, times, horizon = [np.empty(0, np.int32)], [np.empty(0)], math.inf
        for number, pace in paces.items():
            source, given = self._sources[number], cursor.counts[number]
            most = highs[number] if self._costs is None else -(-highs[number] // self.totals[number]) * source.size
            wanted = int(count * pace / sum(paces.values())) + _SPARE_UNITS
            own = source.take(given, min(wanted, most - given))
            costs = np.ones(len(own), np.int8) if self._costs is None else self._costs.take(own)
            ends = costs.cumsum(dtype=np.int64) + (cursor.costs[number] - lows[number])
            taken = ends.searchsorted(highs[number] - lows[number], "right")
            units.append(own[:taken])
            times.append((ends[:taken] - costs[:taken] / 2) / float(shares[number] * epoch_cost))
            if taken == wanted:  # it may have more, which would come after this time
                horizon = min(horizon, times[-1][-1])
        all_times = np.concatenate(times)
        order = np.argsort(all_times, kind="stable")[: np.count_nonzero(all_times < horizon)]
        return np.concatenate(units).take(order), horizon == math.inf

    def after(self, cursor: Cursor, units: NDArray[np.int32]) -> Cursor:
        """Return the cursor behind the first units of `ahead`."""
        owners, sources = self._stops.searchsorted(units, "right"), len(self._sources)
        counts = np.bincount(owners, minlength=sources)
        costs = counts if self._costs is None else np.bincount(owners, self._costs.take(units), sources).astype(int)
        return cursor._replace(
            costs=tuple((costs + cursor.costs).tolist()), counts=tuple((counts + cursor.counts).tolist())
        )

    def at_end_of_epoch(self, cursor: Cursor) -> Cursor:
        """Return the cursor behind an epoch's last unit, without ordering it. Only if it `counts_units`."""
        highs = tuple(self._bounds(cursor, cursor.epoch + 1))
        return cursor._replace(costs=highs, counts=highs)

    def in_next_phase(self, cursor: Cursor) -> Cursor:
        """Return the same place under the next shares. Its epoch goes on."""
        used = sum(cursor.costs) - sum(self._bounds(cursor, cursor.epoch))
        if cursor.epoch == cursor.phase_epoch:
            used += cursor.used
        return cursor._replace(
            phase=cursor.phase + 1, phase_epoch=cursor.epoch, used=max(used, 0), origins=cursor.costs
        )
