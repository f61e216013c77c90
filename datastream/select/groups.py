"""Which samples stay together, and drawing a seeded count or share of them."""

import math
import re
from fractions import Fraction
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, check_count
from datastream.plan.shuffle import shuffled
from datastream.sample.ids import Numbers
from datastream.sample.samples import SampleSequence

Amount = int | float | str
"""A count such as 100, or a share such as 0.1 or "10%"."""

_COUNT = re.compile(r"[1-9][0-9]{0,17}|[1-9][0-9]{0,2}([,_][0-9]{3}){1,5}")
_SHARE = re.compile(r"((?:[0-9]{1,3}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE]-[0-9]{1,2})?) ?(%?)")


def whole_groups(samples: SampleSequence) -> Numbers:
    """Return the first sample of each sample's group. The pieces of one record are a group too."""
    numbers, group = np.arange(len(samples)), samples.sample_index.group
    keys = samples.record_refs(numbers).keys()
    record_id, piece = keys["record_id"], keys["piece"]
    continues = np.append(False, (record_id[1:] == record_id[:-1]) & (piece[1:] > piece[:-1]))
    if not continues.any():
        return group
    return lowest_connected(group, np.maximum.accumulate(np.where(continues, 0, numbers)))


def lowest_connected(labels: Numbers, links: Numbers) -> Numbers:
    """Return for each sample the lowest label that it reaches through samples with an equal label or an equal link."""
    # labels [0 1 1 3 4], links [0 0 2 2 4]  ->  [0 0 0 0 4]
    root = np.arange(labels.max() + 1)
    while True:
        own, lowest = root[labels], np.full(links.max() + 1, len(root))
        np.minimum.at(lowest, links, own)
        if np.array_equal(lowest[links], own):
            return own
        np.minimum.at(root, own, lowest[links])
        while not np.array_equal(root[root], root):
            root = root[root]


class GroupDraw:
    """Draws `amount` groups. `name` is the option that asks for them."""

    def __init__(self, name: str, amount: Amount, seed: int) -> None:
        check_count("seed", seed, minimum=0)
        self._name, self._amount, self._seed = name, _parsed(name, amount), int(seed)

    def count_among(self, groups: int) -> int:
        """A share is rounded up."""
        count = self._amount if isinstance(self._amount, int) else math.ceil(self._amount * groups)
        if count > groups:
            raise ConfigError(f"{self._name} asks for {count:,} groups, but there are only {groups:,}.")
        return count

    def by_place(self, group: Numbers) -> NDArray[np.bool_]:
        """Tell for each sample, given by its group, whether it is drawn. That depends on the order of the groups."""
        groups = np.flatnonzero(np.bincount(group)).astype(np.int32)
        is_drawn = np.zeros(group.max(initial=0) + 1, bool)
        # Salted by the name, or a test set would always be part of a sample with the same seed.
        is_drawn[shuffled(groups, f"{self._name}/{self._seed}")[: self.count_among(len(groups))]] = True
        return is_drawn[group]

    def by_hash(self, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        """Return the places of the distinct hashes that are lowest once they are mixed with the seed."""
        salt = mixed(np.array([self._seed % 2**64], np.uint64) + np.uint64(1))
        return np.argsort(mixed(hashes ^ salt))[: self.count_among(len(hashes))]


def mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return a hash of each value, with no two alike. It is the last step of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _parsed(name: str, amount: Amount) -> int | Fraction:
    # Through its text, so that 0.07 of 100 is 7, and not the 7.000000000000001 that rounds up to 8.
    text = str(amount).strip() if isinstance(amount, str | Real) else ""
    if _COUNT.fullmatch(text):
        return int(re.sub("[,_]", "", text))
    number = _SHARE.fullmatch(text)
    if number:
        share = Fraction(number[1]) / (100 if number[2] else 1)
        if 0 < share <= 1:
            return share
    raise ConfigError(
        f"{name} is {amount!r:.80}, but it must be a count of groups such as 100, or a share such as 0.1 or 10%."
    )
