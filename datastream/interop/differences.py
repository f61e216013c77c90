"""Where two systems differ: a refusal if training signal would be lost, and otherwise a warning."""

import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

from datastream.errors import DatastreamWarning
from datastream.sample.may_lose import check_may_lose


class LostSignal(NamedTuple):
    name: str
    """What `may_lose` calls it."""
    reason: str


def refuse_losses(losses: Iterable[LostSignal], may_lose: Iterable[str]) -> None:
    losses = list(losses)
    reasons = " ".join(loss.reason for loss in losses)
    check_may_lose(f"{reasons} That would lose", dict.fromkeys(loss.name for loss in losses), may_lose)


def lost_in(name: str, flags: Iterable[object], statement: str) -> Iterator[LostSignal]:
    """Yield the loss of `name` if any sample's flag is set."""
    for reason in about_samples(flags, statement):
        yield LostSignal(name, reason)


def about_samples(flags: Iterable[object], statement: str) -> Iterator[str]:
    """If any flag is set, yield the statement after words such as "3 of 8 samples (the first is sample 2)"."""
    found = [bool(flag) for flag in flags]
    if any(found):
        yield f"{sum(found):,} of {len(found):,} samples (the first is sample {found.index(True)}) {statement}"


def warn(messages: Iterable[str]) -> None:
    """Warn at the user's own line, which called the caller."""
    for message in messages:
        warnings.warn(message, DatastreamWarning, stacklevel=3)


def holds_something(value: Any) -> bool:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        return any(map(holds_something, value))
    if hasattr(value, "shape"):
        return 0 not in value.shape
    return len(value) > 0 if isinstance(value, Sized) else value is not None and value is not False


def unread(keys: Iterable[object], advice: str = "Remove the keys that you do not need.") -> Iterator[str]:
    names = sorted(set(map(str, keys)))
    if names:
        yield f"the samples are made without {', '.join(f'{name!r:.80}' for name in names)}. {advice}"


def undeclared(keys: Iterable[str]) -> Iterator[LostSignal]:
    """Yield the loss of each of these keys, which have a value for each token."""
    for key in sorted(set(keys)):
        yield LostSignal(key, f"{key!r:.80} has a value for each token, but channels= does not declare it.")
