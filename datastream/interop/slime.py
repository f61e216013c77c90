"""To and from slime. Its data has the form of miles's, but its losses read less of it."""

from typing import Any

from datastream.errors import SampleError
from datastream.interop.differences import warn
from datastream.interop.miles import differences, one_advantage, train_data
from datastream.interop.miles import from_miles as from_slime
from datastream.interop.outgoing import export_rows
from datastream.sample.channel import ADVANTAGES

__all__ = ["from_slime", "to_slime"]


def to_slime(samples: Any, *, reward_key: str | None = None) -> dict[str, list[Any]]:
    """Return the train data that slime makes from its own samples: lists with one entry for each sample."""
    rows, channels = export_rows(samples)
    for number, row in enumerate(rows if ADVANTAGES in channels else ()):
        if one_advantage(row) is None:
            raise SampleError(f"sample {number}: its advantages differ by token, but slime takes one for a sample.")
    data = train_data(rows, channels, reward_key)
    warn(differences(rows, data, "slime"))
    return data
