"""The settings of training. Each class is a table of the TOML file, and docs/training.md lists each key."""

import math
from typing import Literal

import msgspec

from datastream.errors import ConfigError, check_temperature
from datastream.settings import BackendName, Settings
from datastream.settings import LossConfig as LossConfig
from datastream.train.modules.selector import ApplyTo, check_selector

DEFAULT_MAX_TOKENS = 2048
_DEFAULT_BATCH_SIZE = 8
_DEFAULT_DECAY_RATIO = 0.1


class OptimizerConfig(Settings, frozen=True, kw_only=True):
    """AdamW or plain SGD, with its warm-up, schedule and clipping. A `max_grad_norm` of 0 turns clipping off."""

    name: Literal["adamw", "sgd"] = "adamw"
    lr: float = 2e-5
    schedule: Literal["auto", "cosine", "linear", "constant", "wsd"] = "auto"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    warmup_ratio: float = 0.0
    decay_steps: int = 0
    """With "wsd", the rate stays at `lr` until it falls linearly in these last steps, by default a tenth of all."""
    decay_ratio: float = 0.0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        self.check(may_be_zero="warmup_steps decay_steps", fractions="warmup_ratio decay_ratio")
        self.check(numbers="lr min_lr weight_decay max_grad_norm eps")
        if self.decay_steps and self.decay_ratio:
            raise ConfigError("decay_steps and decay_ratio each set the length of the decay. Give one of them.")
        if (self.decay_steps or self.decay_ratio) and self.schedule != "wsd":
            raise ConfigError("decay_steps and decay_ratio apply only to the schedule 'wsd'. Set it, or make them 0.")
        if self.min_lr > self.lr:
            raise ConfigError(f"min_lr is {self.min_lr}, but the rate falls to it from lr, which is only {self.lr}.")
        if self.min_lr and self.schedule == "constant":
            raise ConfigError("the constant schedule never falls to min_lr. Choose another, or make min_lr 0.")
        if self.warmup_steps and self.warmup_ratio:
            raise ConfigError("warmup_steps and warmup_ratio each set the length of the warm-up. Give one of them.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ConfigError(f"betas is {list(self.betas)}, but each must be at least 0 and below 1.")

    def lr_at(self, step: int, steps: int | None) -> float:
        """Return the learning rate of a step, counted from 0. It is never 0, which would waste that step's samples."""
        schedule = ("cosine" if steps or self.min_lr else "constant") if self.schedule == "auto" else self.schedule
        if schedule != "constant" and step >= (steps or 0):
            raise ConfigError(
                f"the {schedule} schedule has no rate for step {step}, as steps is {steps}. "
                "Set steps to the length of the run, or schedule to 'constant'."
            )
        if self.warmup_ratio and not steps:
            raise ConfigError("warmup_ratio is a share of the run, whose length is unknown. Set steps.")
        warmup = self.warmup_steps or _share_of(steps or 0, self.warmup_ratio)
        if step < warmup:
            return self.lr * (step + 1) / (warmup + 1)
        if schedule == "constant" or steps is None:
            return self.lr
        decay = steps - warmup
        if schedule == "wsd":
            decay = min(self.decay_steps or _share_of(steps, self.decay_ratio or _DEFAULT_DECAY_RATIO), decay)
        progress = max(step - (steps - decay), 0) / decay
        left = (1 + math.cos(math.pi * progress)) / 2 if schedule == "cosine" else 1 - progress
        return self.min_lr + (self.lr - self.min_lr) * left


def _share_of(steps: int, ratio: float) -> int:
    return math.ceil(round(ratio * steps, 6))


class LoraConfig(Settings, frozen=True, kw_only=True):
    """A LoRA adapter on the linear layers named in `modules`, by default all, of the layers in `apply_to`."""

    name: str | None = None
    registration_id: str | None = None
    rank: int = 16
    alpha: float = 32.0
    dropout: float = 0.0
    modules: tuple[str, ...] = ()
    apply_to: ApplyTo = "all"
    experts: bool = False
    tokens: tuple[int | str, ...] = ()
    start_from: str | None = None

    def __post_init__(self) -> None:
        self.check(counts="rank", numbers="alpha", fractions="dropout")
        check_selector(self.apply_to)
        if self.experts and self.dropout:
            raise ConfigError("peft has no dropout for an adapter on experts. Set lora.dropout to 0.")


class PrecisionConfig(Settings, frozen=True, kw_only=True):
    """What computes in bfloat16: the whole model with `autocast`, or the MLPs and experts of the layers `apply_to`."""

    autocast: bool | None = None
    """By default it is on where the GPU has bfloat16."""
    apply_to: ApplyTo = ()
    cast_weights: bool | None = None

    def __post_init__(self) -> None:
        check_selector(self.apply_to)


class CheckpointingConfig(Settings, frozen=True, kw_only=True):
    """The layers whose activations are computed again in the backward pass, instead of kept."""

    apply_to: ApplyTo = ()

    def __post_init__(self) -> None:
        check_selector(self.apply_to)


class CriticConfig(Settings, frozen=True, kw_only=True):
    """A value model. It has the actor's optimizer settings, and starts from the actor's model, unless given its own."""

    model: str | None = None
    optimizer: OptimizerConfig | None = None
    clip: float = 0.2
    gamma: float = 1.0
    lam: float = 0.95

    def __post_init__(self) -> None:
        self.check(numbers="clip", fractions="gamma lam")


class TrainConfig(Settings, frozen=True, kw_only=True):
    """All settings of a run. `Trainer` reads the first group, and `datastream train` the second too."""

    loss: LossConfig = msgspec.field(default_factory=LossConfig)
    optimizer: OptimizerConfig = msgspec.field(default_factory=OptimizerConfig)
    precision: PrecisionConfig = msgspec.field(default_factory=PrecisionConfig)
    activation_checkpointing: CheckpointingConfig = msgspec.field(default_factory=CheckpointingConfig)
    lora: LoraConfig | None = None
    critic: CriticConfig | None = None
    backend: BackendName = "auto"
    layout: Literal["auto", "packed", "tree"] = "auto"
    strategy: Literal["ddp", "fsdp"] = "ddp"
    cp: int = 1
    max_tokens: int | None = None
    default_max_tokens: int | None = None
    """Without `max_tokens`, the size of a micro-batch unless a sample is longer. A `Trainer` fits it to its GPU."""
    fixed_shape: bool = False
    temperature: float = 1.0
    dropout: bool | None = None
    steps: int | None = None
    seed: int = 0
    device: str | None = None
    save_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    freeze_vision: bool = False
    compile: bool = False

    data: str | tuple[str, ...] = ()
    mix: tuple[float, ...] | dict[str, float | tuple[float, ...]] | None = None
    """One share for each dataset; such shares from certain steps on; or a share for each source of a queue."""
    mix_by: Literal["samples", "tokens"] = "samples"
    mixed_templates: bool = False
    model: str | None = None
    reference: str | None = None
    out: str | None = None
    epochs: int | None = None
    batch_size: int = _DEFAULT_BATCH_SIZE
    step_tokens: int | None = None
    fill: bool = False
    lanes: int | None = None
    keep_groups: bool = False
    normalize_advantages: bool = True
    old_log_probs: bool = False
    passes: int = 1
    mini_batches: int = 1
    max_length: int | None = None
    overlong: Literal["error", "truncate", "drop", "split"] = "error"
    num_workers: int = 0
    reward_key: str | None = None
    refill: bool = False
    share_routing: bool = False
    max_sampler_gap: float = 0.08
    queue_timeout: float = 600.0
    bad_rollouts: Literal["error", "skip"] = "error"
    old_rollouts: Literal["error", "drop", "train"] = "error"
    tls_root: str | None = None
    eval_data: str | tuple[str, ...] | None = None
    eval_share: float | None = None
    eval_every: int | None = None
    eval_on_start: bool = False
    save_every: int | None = None
    publish_every: int | None = None
    keep: int = 2
    tensorboard: bool = False
    wandb: str | None = None

    def __post_init__(self) -> None:
        counts = "cp max_tokens steps epochs batch_size max_length eval_every save_every publish_every keep"
        counts += " passes mini_batches default_max_tokens step_tokens lanes"
        self.check(counts=counts, may_be_zero="seed num_workers", numbers="queue_timeout max_sampler_gap")
        check_temperature(self.temperature)
        if self.steps and self.epochs:
            raise ConfigError("steps and epochs each set the length of the run. Give one of them.")
        if self.step_tokens and self.batch_size != _DEFAULT_BATCH_SIZE:
            raise ConfigError("batch_size and step_tokens each set the size of a step. Give one of them.")
        if self.fixed_shape and self.layout == "tree":
            raise ConfigError("fixed_shape pads packed rows, but a tree's shape depends on what it shares. Choose one.")
        if self.eval_share is not None and not 0 < self.eval_share < 1:
            raise ConfigError(f"eval_share is {self.eval_share}, but it must be between 0 and 1, such as 0.05.")
        for key in ("eval_every", "eval_on_start"):
            if getattr(self, key) and not (self.eval_data or self.eval_share):
                raise ConfigError(f"{key} is set, but there is nothing to evaluate on. Set eval_data or eval_share.")

    @property
    def dataset_shares(self) -> tuple[float, ...] | dict[int, tuple[float, ...]] | None:
        """Return `mix` for a run on datasets, and refuse the settings that only a queue can follow."""
        if self.refill or self.share_routing:
            raise ConfigError("refill and share_routing apply only to a queue. Leave them out.")
        if not isinstance(self.mix, dict):
            return self.mix
        schedule = {}
        for step, shares in self.mix.items():
            if not str(step).isdecimal() or not isinstance(shares, tuple | list):
                raise ConfigError(
                    "a mix of names applies only to a queue. Give one number for each dataset, in order, "
                    "or such numbers from certain steps on, as in --mix 0=9,1 --mix 500=1,1."
                )
            if int(step) in schedule:
                raise ConfigError(f"mix has step {int(step)} twice. Give it once.")
            schedule[int(step)] = tuple(shares)
        return schedule

    @property
    def queue_shares(self) -> dict[str, float] | None:
        """Return `mix` for a run on a queue, and refuse the settings that only datasets can follow."""
        if self.step_tokens or self.fill or self.lanes or self.overlong == "split":
            raise ConfigError("step_tokens, fill, lanes and splitting apply only to datasets. Leave them out.")
        named = self.mix if isinstance(self.mix, dict) else {}
        shares = {name: share for name, share in named.items() if not isinstance(share, tuple | list)}
        if len(shares) < len(self.mix or ()) or self.mix_by != "samples":
            raise ConfigError(
                "a queue's mix names its sources and counts rollouts, as in --mix code=0.3 --mix math=0.7."
            )
        return None if self.mix is None else shares

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.data,) if isinstance(self.data, str) else tuple(self.data)

    @property
    def eval_sources(self) -> tuple[str, ...]:
        return (self.eval_data,) if isinstance(self.eval_data, str) else tuple(self.eval_data or ())

    def micro_batch_tokens(self, longest: int) -> int:
        """Return `max_tokens`, or a default that has room for the longest sample and its padding."""
        return self.max_tokens or max(self.default_max_tokens or DEFAULT_MAX_TOKENS, longest + 2)
