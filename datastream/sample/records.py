"""The fields that describe a sample as a whole: reward, ids, status, versions, adapter and metadata."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, get_args
from urllib.parse import quote

import msgspec
import numpy as np

from datastream.errors import SampleError

Status = Literal["completed", "pending", "truncated", "aborted", "failed"]
STATUSES: tuple[str, ...] = get_args(Status)
UNTRAINED_STATUSES = ("aborted", "failed", "pending")
MAX_METADATA_DEPTH = 100


@dataclass(frozen=True)
class AdapterRef:
    """The LoRA adapter that produced a sample, and the registration and version under which it was served."""

    name: str
    slot: int | None = None
    registration_id: str | None = None
    serving_version: int | None = None

    def __post_init__(self) -> None:
        checked_text("adapter.name", self.name)
        for field, check in (
            ("slot", checked_int),
            ("registration_id", checked_text),
            ("serving_version", checked_int),
        ):
            value = getattr(self, field)
            if value is not None:
                object.__setattr__(self, field, check(f"adapter.{field}", value))

    @property
    def tenant(self) -> str:
        """Names one registration, as in `math@r-81`. Samples of different tenants never share a baseline or a step."""
        # Escaped, so that no name can pass for another name and registration.
        return "@".join(quote(part, safe="") for part in (self.name, self.registration_id) if part is not None)

    @property
    def cache_key(self) -> str:
        """Names the weights that are served, as in `math@r-81:3`. Use it to key an engine's prefix cache."""
        return self.tenant if self.serving_version is None else f"{self.tenant}:{self.serving_version}"


def _unwrapped(value: Any) -> Any:
    """Turn a NumPy or torch scalar into the Python one of equal value."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def checked_int(name: str, value: Any) -> int:
    number = _unwrapped(value)
    if isinstance(number, bool) or not isinstance(number, Integral) or not 0 <= int(number) < 2**63:
        raise SampleError(f"{name} is {value!r:.80}, but it must be a whole number from 0 to 2**63 - 1.")
    return int(number)


def checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SampleError(f"{name} is {value!r:.80}, but it must be a string. Wrap it in str().")
    try:
        return value.encode().decode()
    except UnicodeEncodeError:
        raise SampleError(f"{name} is {value!r:.80}, which holds half of a surrogate pair. Remove it.") from None


def _checked_float(name: str, value: Any) -> float:
    number = _unwrapped(value)
    if not isinstance(number, Real) or not abs(float(number)) < math.inf:
        raise SampleError(f"{name} is {value!r:.80}, but it must be a finite number.")
    return float(number)


def checked_reward(name: str, reward: Any) -> float | dict[str, float]:
    if isinstance(reward, Mapping):
        return {checked_text(f"a key of {name}", k): _checked_float(f"{name}[{k!r}]", v) for k, v in reward.items()}
    return _checked_float(name, reward)


def reward_value(reward: float | dict[str, float] | None, key: str | None) -> float:
    """Return a reward that is one number, or the part of a dictionary that `key` names."""
    if reward is None:
        raise SampleError("reward is unset. Score the rollout, or give it the status aborted or failed.")
    if not isinstance(reward, dict):
        return reward
    if key in reward:
        return reward[key]
    if not key and len(reward) == 1:
        return next(iter(reward.values()))
    raise SampleError(f"reward has the parts {list(reward)!r:.200}, but reward_key is {key!r}. Name one of them.")


def checked_status(name: str, status: Any) -> str:
    if status not in STATUSES:
        raise SampleError(f"{name} is {status!r:.80}, but it must be one of {', '.join(STATUSES)}.")
    return STATUSES[STATUSES.index(status)]


def checked_versions(name: str, versions: Any) -> list[int]:
    if not isinstance(versions, Iterable):
        raise SampleError(f"{name} is {versions!r:.80}, but it must be a list of whole numbers.")
    return [checked_int(f"{name}[{place}]", version) for place, version in enumerate(versions)]


def checked_adapter(name: str, adapter: Any) -> AdapterRef:
    if not isinstance(adapter, AdapterRef):
        raise SampleError(f"{name} is {adapter!r:.80}, but it must be an AdapterRef.")
    return adapter


def checked_json(name: str, value: Any, depth: int = 0) -> Any:
    """Return a copy made of JSON's own types. Encoders would turn NaN into null and the key 1 into "1"."""
    if depth > MAX_METADATA_DEPTH:
        raise SampleError(f"metadata is nested more than {MAX_METADATA_DEPTH} levels deep. Flatten it.")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return _checked_float(name, value)
    if isinstance(value, str):
        return checked_text(name, value)
    if isinstance(value, list | tuple):
        return [checked_json(f"{name}[{place}]", item, depth + 1) for place, item in enumerate(value)]
    if isinstance(value, Mapping):
        return {
            checked_text(f"a key of {name}", key): checked_json(f"{name}[{key!r}]", item, depth + 1)
            for key, item in value.items()
        }
    raise SampleError(f"{name} is {value!r:.80}, which is not JSON. Use dicts, lists, strings and numbers.")


def decode_metadata(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise SampleError(f"metadata is not JSON: {error}.") from None
