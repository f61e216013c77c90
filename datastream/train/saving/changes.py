"""Telling whether a run goes on as it was saved. Every setting counts, unless it is listed here."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from datastream.errors import ConfigError, DatastreamWarning

_RATE = ("lr", "schedule", "warmup_steps", "warmup_ratio", "decay_steps", "decay_ratio", "min_lr")
HARMLESS = frozenset(
    {
        # The rate and the length of the run.
        *(f"optimizer.{key}" for key in _RATE),
        *(f"critic.optimizer.{key}" for key in _RATE),
        *("steps", "epochs"),
        # How a step is computed, which changes its result only by rounding.
        *("precision", "activation_checkpointing", "backend", "layout", "strategy", "cp", "max_tokens", "device"),
        *("default_max_tokens", "compile", "fixed_shape", "num_workers", "loss.filter_zero_advantages"),
        # Where things are. Their content is compared: a model's by its fingerprint, and the data's by the stream.
        *("model", "reference", "critic.model", "lora.start_from", "data", "out"),
        # The shares of the steps to come. The stream compares those of the steps that were taken.
        *("mix", "mix_by", "mixed_templates"),
        # What a run measures and writes, and what it does when something goes wrong.
        *("eval_data", "eval_every", "eval_on_start", "tensorboard", "wandb"),
        *("save_every", "publish_every", "keep", "save_dtype"),
        *("queue_timeout", "tls_root", "bad_rollouts", "old_rollouts", "max_sampler_gap"),
    }
)
_SAME_MEANING = (("loss.name", None, "cross_entropy"), ("loss.name", "cross_entropy", None))
SWITCH = "pass --allow-changes (allow_changes=True in Python)"


def as_json(value: Any) -> Any:
    """Return settings as they are after a trip through a JSON file."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str, order="deterministic"))


def differences(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Return a phrase for each setting that counts and has changed. One that only one release knows is passed over."""
    found = []
    for key, value in now.items():
        name = f"{prefix}{key}"
        if name in HARMLESS or key not in before:
            continue
        if isinstance(before[key], dict) and isinstance(value, dict):
            found += differences(before[key], value, f"{name}.")
        elif before[key] != value and (name, before[key], value) not in _SAME_MEANING:
            found.append(f"{name} was {before[key]!r:.80} and is now {value!r:.80}")
    return found


def check_unchanged(where: object, changes: Sequence[str], allow_changes: bool) -> None:
    """Refuse to go on from what is saved at `where` if there are changes. If they are allowed, list them."""
    if not changes:
        return
    message = f"this run differs from the one that saved {where}: {'; '.join(dict.fromkeys(changes))}."
    if not allow_changes:
        raise ConfigError(f"{message} Undo that, or {SWITCH}.")
    warnings.warn(message, DatastreamWarning, stacklevel=2)
