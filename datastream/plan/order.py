"""The order of one source's units: an endless row of laps, each of which has every unit once."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.plan.shuffle import dealt_to_windows, shuffled_part, shuffled_ranges

# Of a window that is several times larger, so many units are found at first. A run then starts sooner.
_FIRST_PART = 1 << 18


class _Lap(NamedTuple):
    windows: list[list[range]]
    """The units of the shards that are shuffled together."""
    starts: list[int]
    found: dict[int, tuple[int, NDArray[np.int32]]]
    """For each window that was read: a place in it, and its units from there on."""


class SourceOrder:
    """Shuffles `window` shards at a time, when they are first read. It keeps two laps, at 4 bytes a unit each.

    Threads may repeat each other's work, but store only right values. So there is no lock for a fork to inherit.

    Args:
        shards: The units of each shard.
        seed: None leaves them in their order.
    """

    def __init__(self, shards: list[range], window: int, seed: str | None) -> None:
        self.shards, self._window, self._seed = shards, window, seed
        self.size = sum(map(len, shards))
        self._laps: dict[int, _Lap] = {}

    def take(self, first: int, count: int) -> NDArray[np.int32]:
        """Return the units from a place in the endless row."""
        parts = []
        while count > 0:
            lap, start = divmod(first, self.size)
            parts.append(self._run_of(lap, start, count))
            first, count = first + len(parts[-1]), count - len(parts[-1])
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int32), *parts])

    def _run_of(self, number: int, start: int, count: int) -> NDArray[np.int32]:
        """Return from 1 to `count` units of a lap."""
        lap = self._laps.get(number) or self._new_lap(number)
        window = bisect_right(lap.starts, start) - 1
        shards, start = lap.windows[window], start - lap.starts[window]
        if self._seed is None:
            run = shards[0][start : start + count]
            return np.arange(run.start, run.stop, dtype=np.int32)
        first, units = lap.found.get(window, (0, None))
        if units is None or not first <= start < first + len(units):
            seed, size = f"{self._seed}/{number}", lap.starts[window + 1] - lap.starts[window]
            if units is None and size > 4 * _FIRST_PART:
                first, units = start, shuffled_part(shards, seed, start, min(start + _FIRST_PART, size))
            else:
                first, units = 0, shuffled_ranges(shards, seed)
            lap.found[window] = first, units
        return units[start - first : start - first + count]

    def _new_lap(self, number: int) -> _Lap:
        if self._seed is None:
            windows = [[shard] for shard in self.shards]
        else:
            windows = dealt_to_windows(self.shards, self._window, f"{self._seed}/{number}")
        lap = _Lap(windows, list(accumulate((sum(map(len, shards)) for shards in windows), initial=0)), {})
        self._laps = dict([*list(self._laps.items())[-1:], (number, lap)])
        return lap
