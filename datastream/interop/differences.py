"""Telling the user where two systems differ: what an export will be taken for, and what an import left behind."""

import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from datastream.errors import DatastreamWarning


def warn(messages: Iterable[str], depth: int = 1) -> None:
    """Warn at the user's own line, which is `depth` calls above the caller's."""
    for message in messages:
        warnings.warn(message, DatastreamWarning, stacklevel=depth + 2)


def about_samples(flags: Iterable[object], statement: str) -> Iterator[str]:
    """If any flag is set, yield the statement after words such as "3 of 8 samples (the first is sample 2)"."""
    found = [bool(flag) for flag in flags]
    if any(found):
        yield f"{sum(found):,} of {len(found):,} samples (the first is sample {found.index(True)}) {statement}"


def holds_something(value: Any) -> bool:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        return any(map(holds_something, value))
    if hasattr(value, "shape"):
        return 0 not in value.shape
    return len(value) > 0 if isinstance(value, Sized) else value is not None and value is not False


def unread(keys: Iterable[object], advice: str) -> Iterator[str]:
    names = sorted(set(map(str, keys)))
    if names:
        yield f"the samples are made without {', '.join(f'{name!r:.80}' for name in names)}. {advice}"
