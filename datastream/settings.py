"""The base of every table of settings, and the table of the loss. It needs no torch, so a typo is refused at once."""

import math
from typing import Literal, get_args, get_origin

import msgspec

from datastream.errors import ConfigError, check_choice, check_count

BackendName = Literal["auto", "serial", "sdpa-reference", "varlen"]
Reduction = Literal["token_mean", "rollout_mean", "sum"]
Correction = Literal["none", "token_truncate", "token_mask", "rollout_truncate", "rollout_mask"]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def check(self, counts: str = "", may_be_zero: str = "", numbers: str = "", fractions: str = "") -> None:
        """Check what msgspec leaves unchecked when a table is made in Python, and the ranges of the named fields."""
        for field in msgspec.structs.fields(self):
            name, value = field.name, getattr(self, field.name)
            if get_origin(field.type) is Literal:
                check_choice(name, value, get_args(field.type))
            elif value is None:
                continue
            elif name in counts.split():
                check_count(name, value)
            elif name in may_be_zero.split():
                check_count(name, value, minimum=0)
            elif name in numbers.split() and not 0 <= value < math.inf:
                raise ConfigError(f"{name} is {value}, but it must be a finite number of at least 0.")
            elif name in fractions.split() and not 0 <= value <= 1:
                raise ConfigError(f"{name} is {value}, but it must be from 0 to 1.")


class LossConfig(Settings, frozen=True, kw_only=True):
    """A loss and what is added to it. A setting that is None takes the loss's own default.

    `name` is a built-in loss, or "module:function" for your own, which reads `channels`. Without a name it is
    cross-entropy, on data that has no signal for another loss.
    """

    name: str | None = None
    clip: tuple[float, float] | None = None
    kl_coef: float = 0.0
    reduction: Reduction | None = None
    filter_zero_advantages: bool = True
    channels: tuple[str, ...] = ()
    loop_weights: Literal["uniform", "progressive"] | tuple[float, ...] = "uniform"
    beta: float | None = None
    gamma: float = 0.5
    entropy_coef: float = 0.0
    correction: Correction = "none"
    correction_bounds: tuple[float, float] = (0.0, 2.0)
    distill_coef: float = 0.0
    ignore: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.check(numbers="kl_coef beta gamma entropy_coef distill_coef")
        if self.reduction is not None:
            check_choice("reduction", self.reduction, get_args(Reduction))
        if self.beta == 0:
            raise ConfigError("beta is 0, at which a preference loss has no gradient. Try 0.1.")
        if self.clip is not None and not 0 <= self.clip[0] <= 1 <= self.clip[1]:
            raise ConfigError(f"clip is {list(self.clip)}, but it must be bounds on a ratio, such as [0.8, 1.2].")
        low, high = self.correction_bounds
        if not 0 <= low <= 1 <= high:
            raise ConfigError(f"the correction's bounds are {[low, high]}, but 1 must lie between them, as in [0, 2].")
