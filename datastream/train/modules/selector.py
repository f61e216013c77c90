"""`apply_to`, which chooses layers for bfloat16, LoRA and activation checkpointing."""

import re
from fractions import Fraction

from datastream.errors import ConfigError

ApplyTo = str | tuple[int, ...]


def check_selector(apply_to: object) -> None:
    if isinstance(apply_to, str):
        share = re.fullmatch(r"([0-9]{1,3}(\.[0-9]{1,9})?)%", apply_to)
        if apply_to == "all" or (share and Fraction(share[1]) <= 100):
            return
    elif isinstance(apply_to, list | tuple) and all(type(index) is int and index >= 0 for index in apply_to):
        return
    raise ConfigError(
        f'apply_to is {apply_to!r}, but it must be "all", a share of layers from "0%" to "100%", or a list of layer '
        "indices from 0."
    )


def select_layers(apply_to: ApplyTo, count: int) -> list[int]:
    """Return the chosen indices among `count` layers. A share is rounded down: "85%" of 48 is 0 to 39."""
    check_selector(apply_to)
    if apply_to == "all":
        return list(range(count))
    if isinstance(apply_to, str):
        percent = Fraction(apply_to.removesuffix("%"))
        return list(range(count * percent // 100))
    if apply_to and max(apply_to) >= count:
        raise ConfigError(f"apply_to has the layer {max(apply_to)}, but the model's layers are 0 to {count - 1}.")
    return sorted(set(apply_to))
