"""Units: what is shuffled as one. That is a rollout, a kept group, or a piece of a document."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError

MAX_SAMPLES = 2**31 - 1


class Units:
    """Unit u holds the samples `members[starts[u] : starts[u + 1]]`. Units are in the order of their first samples.

    Args:
        kept: Which samples take part.
        leader: For each sample, the first sample of its unit.
        rollout: For each sample, the first sample of its rollout.
    """

    offsets: NDArray[np.int32] | None = None
    """If documents are split, each is a member once for each piece. This has the token at which each member starts."""

    def __init__(self, kept: NDArray[np.bool_], leader: NDArray[np.int64], rollout: NDArray[np.int64]) -> None:
        numbers = np.arange(len(kept) + 1, dtype=np.int32)
        self.members = numbers[:-1]
        self.are_single_samples = np.array_equal(leader, self.members)
        self._are_all_samples = self.are_single_samples and bool(kept.all())
        if not kept.all():
            self.members = self.members[kept]
        if self.are_single_samples:
            self.starts = numbers[: len(self.members) + 1]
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

    def split(self, lengths: NDArray[np.int32], limit: int) -> None:
        """Make a unit of each piece of the samples that are over a limit. Those must be alone in their units."""
        # 8 tokens, limit 4:  [0 1 2 3] [3 4 5 6] [6 7], so that each token but the first is predicted once
        pieces = np.maximum(-(-(self.of_members(lengths) - 1) // (limit - 1)), 1)
        ends = pieces.cumsum(dtype=np.int64)
        if ends[-1] > MAX_SAMPLES:
            raise ConfigError(f"max_length={limit} makes {ends[-1]} pieces, but a stream takes at most {MAX_SAMPLES}.")
        starts_a_unit = np.zeros(len(self.members), bool)
        starts_a_unit[self.starts[:-1]] = True
        self.members = self.members.repeat(pieces)
        self.offsets = ((np.arange(ends[-1]) - (ends - pieces).repeat(pieces)) * (limit - 1)).astype(np.int32)
        self.starts = np.append(np.flatnonzero(starts_a_unit.repeat(pieces)), ends[-1]).astype(np.int32)
        self.leaders = self.leaders.repeat(pieces[starts_a_unit])
        self._are_all_samples = False

    def of_members(self, per_sample: NDArray[Any]) -> NDArray[Any]:
        return per_sample if self._are_all_samples else per_sample[self.members]

    def totals(self, per_member: NDArray[Any]) -> NDArray[Any]:
        """Return the sum over each unit of a value that is given for every member."""
        if self.are_single_samples:
            return per_member
        return np.add.reduceat(per_member, self.starts[:-1], dtype=np.int64)

    def expand(self, units: NDArray[np.int32]) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Return the members of some units, as places in `members`, and for each the place of its unit in `units`."""
        places = np.arange(len(units))
        if self.are_single_samples:
            return units, places
        # starts [0 2 3 6], units [2 0]  ->  [3 4 5 0 1], places [0 0 0 1 1]
        sizes = self.starts[units + 1] - self.starts[units]
        places = np.repeat(places, sizes)
        within = np.arange(len(places)) - (np.cumsum(sizes) - sizes)[places]
        return self.starts[units][places] + within, places

    def samples(self, units: NDArray[np.int32]) -> NDArray[np.int64]:
        return self.members.take(self.expand(units)[0]).astype(np.int64)
