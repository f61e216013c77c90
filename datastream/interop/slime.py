"""To and from slime, whose data has the form of miles's."""

from collections.abc import Iterable
from typing import Any

from datastream.interop.miles import export
from datastream.interop.miles import from_miles as from_slime

__all__ = ["from_slime", "to_slime"]


def to_slime(samples: Any, *, reward_key: str | None = None, may_lose: Iterable[str] = ()) -> dict[str, list[Any]]:
    """Return the samples as slime's train data. That is lists with one entry for each sample.

    Signal that its own losses would ignore is an error, unless `may_lose` names it.
    """
    return export(samples, "slime", reward_key, may_lose)
