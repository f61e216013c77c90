"""Per-token channels: their declaration, and the table of built-in ones that drives all code that moves them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, cast, get_args

import numpy as np
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.ragged import Ragged

Span = Literal["response", "tokens"]
Describes = Literal["target", "input"]
DTypeName = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float16", "float32", "float64"
]

# A channel becomes an Arrow column, a key of a batch and, through `**batch`, an argument of a loss.
_COLUMNS = "response_length reward reward_parts group_id rollout_id status weight_versions adapter metadata"
_BATCH_KEYS = "input_ids position_ids labels shift_labels example_weight attention_mask cu_seqlens cu_seqlens_padded"
_LOSS_ARGUMENTS = "logits num_items_in_batch ignore_index reduction"
RESERVED_NAMES = frozenset(f"{_COLUMNS} {_BATCH_KEYS} {_LOSS_ARGUMENTS}".split())
_MAX_DIMENSIONS = 8
_RAGGED, _USUAL_LIST = (None,), 8


@dataclass(frozen=True, init=False)
class Channel:
    """Declares a per-token signal. Its value at a position describes the token at that position.

    Args:
        name: Its key in `Sample.channels` and in a batch, and its Arrow column.
        dtype: A NumPy or torch dtype, or the name of one.
        shape: The shape of one token's value. `(None,)` makes it ragged: each token has a list of any length.
        fill: The value on prompts and padding: by default 0, or -1 for a ragged channel whose dtype has a sign.
        default: Stands in where a sample leaves the channel unset. Without one, `Batch.require` refuses that sample.
        span: Whether it covers the `"response"` or all `"tokens"`.
        describes: A `"target"` channel moves with the labels when they are shifted. An `"input"` channel stays.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[Any, ...]
    fill: float
    default: float | None
    span: Span
    describes: Describes

    def __init__(
        self,
        name: str,
        dtype: Any,
        shape: Iterable[int | None] = (),
        fill: float | None = None,
        default: float | None = None,
        span: Span = "response",
        describes: Describes = "target",
    ) -> None:
        if not isinstance(name, str) or not name.isidentifier() or name in RESERVED_NAMES:
            raise SampleError(
                f"a channel cannot be named {name!r}. "
                "Use a Python identifier that is not a built-in field or batch key."
            )
        for field, value, choices in (("span", span, Span), ("describes", describes, Describes)):
            if value not in get_args(choices):
                raise SampleError(f"channel {name}: {field} is {value!r}, but it must be one of {get_args(choices)}.")
        dtype, shape = _dtype(name, dtype), _shape(name, shape)
        if shape == _RAGGED and (default is not None or describes == "input"):
            raise SampleError(f"channel {name} is ragged, so it can have no default, and must describe the target.")
        if fill is None:
            fill = -1 if shape == _RAGGED and dtype.kind in "if" else 0
        vars(self).update(
            name=name,
            dtype=dtype,
            shape=shape,
            fill=_constant(name, "fill", fill, dtype),
            default=None if default is None else _constant(name, "default", default, dtype),
            span=span,
            describes=describes,
        )

    @property
    def is_ragged(self) -> bool:
        return self.shape == _RAGGED

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's value. For a ragged channel that is a guess."""
        return self.dtype.itemsize * (_USUAL_LIST if self.is_ragged else math.prod(self.shape))

    def filled(self, count: int) -> NDArray[Any]:
        """Return the values of tokens that have none of their own: the fill, or empty lists."""
        if self.is_ragged:
            return as_values(Ragged(np.zeros(count + 1, np.int64), np.empty(0, self.dtype)))
        return np.full((count, *self.shape), self.fill, self.dtype)


def as_values(lists: Ragged) -> NDArray[Any]:
    """Code that moves channels only measures, slices and joins their values, which a `Ragged` does as an array."""
    return cast(NDArray[Any], lists)


def _dtype(name: str, dtype: Any) -> np.dtype[Any]:
    spelled = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if spelled not in get_args(DTypeName):
        raise SampleError(f"channel {name}: dtype is {dtype!r}. Use one of {', '.join(get_args(DTypeName))}.")
    return np.dtype(spelled)


def _shape(name: str, shape: Iterable[Any]) -> tuple[Any, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (0,)
    if sizes == _RAGGED:
        return sizes
    if not all(isinstance(size, Integral) and 0 < int(size) < 2**31 for size in sizes):
        raise SampleError(f"channel {name}: shape is {shape!r}, but it must be a tuple of positive sizes, or (None,).")
    if len(sizes) > _MAX_DIMENSIONS:
        raise SampleError(f"channel {name}: shape has {len(sizes)} dimensions, but the limit is {_MAX_DIMENSIONS}.")
    return tuple(map(int, sizes))


def _constant(name: str, field: str, value: Any, dtype: np.dtype[Any]) -> float:
    if isinstance(value, Real | np.bool_) and np.asarray(value).dtype != object:
        with np.errstate(all="ignore"):
            held = np.asarray(value).astype(dtype)
        if np.isfinite(held) and (dtype.kind == "f" or held == np.asarray(value)):
            return float(value) if dtype.kind == "f" else int(held)
    raise SampleError(f"channel {name}: {field} is {value!r}, but it must be a finite number that {dtype} can hold.")


TOKENS = Channel("tokens", "int32", span="tokens", describes="input")
LOSS_MASK = Channel("loss_mask", "int32", default=1)
LOSS_WEIGHTS = Channel("loss_weights", "float32", default=1)
ADVANTAGES = Channel("advantages", "float32")
SAMPLING_IDS = Channel("sampling_ids", "int32", shape=(None,))
"""The ids that each token was drawn from. An empty list stands for the whole vocabulary."""
ROUTED_EXPERTS = "routed_experts"
"""The name of the channel with the experts that each token went to. Its shape depends on the model."""

BUILT_IN = {
    channel.name: channel
    for channel in (
        LOSS_MASK,
        LOSS_WEIGHTS,
        ADVANTAGES,
        Channel("rollout_log_probs", "float32"),
        Channel("old_log_probs", "float32"),
        Channel("ref_log_probs", "float32"),
        Channel("teacher_log_probs", "float32"),
    )
}


def merge_channels(*declarations: Iterable[Channel]) -> tuple[Channel, ...]:
    """Return each declared channel once: the built-in ones in table order, then the others by name."""
    merged: dict[str, Channel] = {}
    for channels in declarations:
        for channel in channels:
            if not isinstance(channel, Channel):
                raise SampleError(f"channels holds {channel!r}. Pass a list of Channel(name, dtype).")
            if channel.name == TOKENS.name:
                raise SampleError("a channel cannot be named 'tokens'. Give it another name.")
            earlier = merged.setdefault(channel.name, BUILT_IN.get(channel.name, channel))
            if earlier != channel:
                raise SampleError(f"channel {channel.name} is declared as {earlier} and as {channel}. Rename one.")
    return tuple(merged[name] for name in [*BUILT_IN, *sorted(merged.keys() - BUILT_IN)] if name in merged)
