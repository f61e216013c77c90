"""The options that decide which samples form a step. None of them concerns ranks, workers or layout."""

from dataclasses import dataclass
from typing import Literal, get_args

from datastream.errors import ConfigError, check_choice, check_count

Overlong = Literal["error", "truncate", "drop", "split"]
KeepGroups = bool | Literal["step"]


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    batch_size: int | None = None
    step_tokens: int | None = None
    max_rollouts: int | None = None
    max_length: int | None = None
    overlong: Overlong = "error"
    fill: bool = False
    lanes: int | None = None
    shuffle: bool = True
    seed: int = 0
    shuffle_window: int = 64
    drop_last: bool = False
    keep_groups: KeepGroups = False
    filter_zero_advantages: bool = False

    def __post_init__(self) -> None:
        if (self.batch_size is None) == (self.step_tokens is None):
            raise ConfigError("batch_size and step_tokens each set the size of a step. Give one of them.")
        for name in ("batch_size", "step_tokens", "max_rollouts", "max_length", "lanes"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_count("shuffle_window", self.shuffle_window)
        check_count("seed", self.seed, minimum=0)
        check_choice("overlong", self.overlong, get_args(Overlong))
        if self.max_rollouts and not self.step_tokens:
            raise ConfigError("max_rollouts limits a step of step_tokens. Give that, or batch_size alone.")
        if self.fill and (self.step_tokens or 0) < 2:
            raise ConfigError("fill cuts documents so that each step has step_tokens. Give step_tokens, of 2 or more.")
        if self.overlong == "split" and (self.max_length or 0) < 2:
            raise ConfigError(
                "overlong='split' cuts documents into pieces of max_length. Give max_length, of 2 or more."
            )
        if isinstance(self.keep_groups, str) and self.keep_groups != "step":
            raise ConfigError(f"keep_groups is {self.keep_groups!r}, but it must be False, True or 'step'.")

    @property
    def unit_name(self) -> str:
        return "group" if self.keep_groups else "rollout"
