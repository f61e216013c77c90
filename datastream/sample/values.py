"""The rules for a channel's values. The same code checks one sample's values and a whole column of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.channel import LOSS_MASK, SAMPLING_IDS, TOKENS, Channel, as_values
from datastream.sample.ragged import Ragged


@contextmanager
def naming_sample(number: int) -> Iterator[None]:
    """Put the sample's number in front of a `SampleError`."""
    try:
        yield
    except SampleError as error:
        raise SampleError(f"sample {number}: {error}") from None


def as_numbers(name: str, values: Any) -> NDArray[Any]:
    """Return a list, array or tensor as a new array, so that the caller may reuse its buffer."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
    try:
        array = np.array(values, order="C")
    except (ValueError, TypeError, RuntimeError) as error:
        raise SampleError(f"{name} is not an array of numbers with one shape for every token: {error}") from None
    if array.ndim == 0:
        raise SampleError(f"{name} is {values!r:.80}, but it must be a list with one value for each token.")
    if array.dtype.kind not in "biuf":
        odd = (value for value in np.array(values, object).flat if np.asarray(value).dtype.kind not in "biuf")
        raise SampleError(f"{name} holds {next(odd, array.dtype)!r:.80}, which is not a number of at most 64 bits.")
    return array


def as_channel_values(name: str, values: Any) -> NDArray[Any]:
    """Return what `as_numbers` does, or a new `Ragged` for lists of different lengths."""
    if isinstance(values, Ragged):
        return as_values(Ragged(values.offsets - values.offsets[0], as_numbers(name, values.flat)))
    if not _has_lists_of_different_lengths(values):
        return as_numbers(name, values)
    if all(isinstance(entry, list | tuple) for entry in values):
        flat = as_numbers(name, list(chain.from_iterable(values)))
    else:
        parts = [as_numbers(name, entry) for entry in values if len(entry)]
        flat = np.concatenate(parts) if all(part.ndim == 1 for part in parts) else np.empty((0, 0))
    if flat.ndim != 1:
        raise SampleError(f"{name} is not an array of numbers with one shape for every token, or one list for each.")
    return as_values(Ragged.from_lengths([len(entry) for entry in values], flat))


def _has_lists_of_different_lengths(values: Any) -> bool:
    if not isinstance(values, list | tuple) and getattr(values, "dtype", None) != object:  # noqa: E721
        return False
    try:
        return len(set(map(len, values))) > 1
    except TypeError:
        return False


def cast_values(channel: Channel, values: NDArray[Any], covered: int) -> NDArray[Any]:
    """Return one sample's values in the channel's dtype. Floats are rounded; nothing else may change."""
    if len(values) != covered:
        raise SampleError(wrong_length(channel, len(values), covered))
    if covered == 0:
        return channel.filled(0)
    if channel.is_ragged:
        return as_values(_cast_lists(channel, values))
    if isinstance(values, Ragged):
        raise SampleError(
            f"{channel.name} has lists of different lengths, but its shape is {channel.shape}. "
            "For a list of any length, declare it with shape=(None,)."
        )
    if values.shape[1:] != channel.shape:
        raise SampleError(f"{channel.name} has shape {values.shape}, but it must have {(covered, *channel.shape)}.")
    cast, bad = cast_and_find_bad(channel, values)
    if bad is not None:
        raise SampleError(bad_value(channel, bad, values[bad]))
    return cast


def _cast_lists(channel: Channel, values: NDArray[Any] | Ragged) -> Ragged:
    if not isinstance(values, Ragged) and values.ndim != 2:
        raise SampleError(f"{channel.name} has shape {values.shape}, but it must have a list for each token.")
    lists = Ragged.of(values)
    cast, bad = cast_and_find_bad(channel, lists.flat)
    if bad is not None:
        raise SampleError(bad_value(channel, lists.place_of(bad[0]), lists.flat[bad]))
    return Ragged(lists.offsets - lists.offsets[0], cast)


def cast_and_find_bad(channel: Channel, values: NDArray[Any]) -> tuple[NDArray[Any], tuple[int, ...] | None]:
    """Return the values in the channel's dtype, and the index of the first that the channel cannot hold."""
    cast = values
    if values.dtype != channel.dtype:
        with np.errstate(all="ignore"):
            cast = values.astype(channel.dtype)
    if channel.dtype.kind == "f":
        good = np.isfinite(cast)
    elif channel.name == LOSS_MASK.name:
        good = cast.view(np.uint32) <= 1
    elif channel.name == TOKENS.name or channel == SAMPLING_IDS:
        good = cast >= 0
    else:
        good = np.ones(cast.shape, bool)
    if cast is not values and channel.dtype.kind != "f":
        good &= cast == values
    if np.count_nonzero(good) == good.size:  # on one sample, several times faster than all()
        return cast, None
    return cast, tuple(map(int, np.unravel_index(good.argmin(), good.shape)))


def bad_value(channel: Channel, index: tuple[int, ...], value: Any) -> str:
    if channel.name == LOSS_MASK.name:
        rule = "a mask holds only 0 or 1. Put fractions in loss_weights."
    elif channel.name == TOKENS.name or channel == SAMPLING_IDS:
        rule = f"a token id is a whole number from 0 to {2**31 - 1}."
    elif channel.dtype.kind == "f":
        rule = f"it must be a finite {channel.dtype}."
    else:
        rule = f"{channel.dtype} cannot hold that. Declare the channel with a dtype that can."
    return f"{channel.name}{list(index)} is {value}, but {rule}"


def wrong_length(channel: Channel, length: int, covered: int) -> str:
    expected = f"response_length is {covered}" if channel.span == "response" else f"there are {covered} tokens"
    each = "response token, and none for the prompt" if channel.span == "response" else "token"
    return f"{channel.name} has {length} values, but {expected}. Give one value for each {each}."
