"""To and from Tinker's `Datum`, which is already shifted: N tokens give N - 1 inputs and N - 1 targets."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, SampleError, check_choice
from datastream.interop.differences import LostSignal, lost_in, refuse_losses
from datastream.interop.incoming import collect, field, required, sample_of
from datastream.interop.outgoing import ExportRow, export_rows, lost_by_imitation, lost_channel, lost_shares
from datastream.sample.channel import ADVANTAGES, LOSS_MASK, LOSS_WEIGHTS, ROUTED_EXPERTS, SAMPLING_IDS
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.sample.values import as_numbers, naming_sample

__all__ = ["from_tinker", "to_tinker"]

_LOSSES = ("cross_entropy", "importance_sampling", "ppo", "cispo", "dro")
_CHANNELS = {
    "mask": LOSS_MASK.name,
    "weights": LOSS_WEIGHTS.name,
    "advantages": ADVANTAGES.name,
    "logprobs": "rollout_log_probs",
}
_FIX = "Pass a list of Datum."


def to_tinker(samples: Any, loss_fn: str | None = None, *, may_lose: Iterable[str] = ()) -> list[Any]:
    """Return a `tinker.Datum` for each sample.

    It has the inputs of one of Tinker's losses, which all sum over tokens.

    Args:
        loss_fn: By default `"importance_sampling"` if the samples have advantages, and otherwise `"cross_entropy"`.
        may_lose: Names the signal that this loss may ignore, which is otherwise an error.
    """
    try:
        tinker = import_module("tinker")
    except ImportError:
        raise ConfigError("to_tinker makes objects of the package tinker. Run `pip install tinker`.") from None
    rows, channels = export_rows(samples)
    if loss_fn is None:
        loss_fn = "importance_sampling" if ADVANTAGES in channels else "cross_entropy"
    check_choice("loss_fn", loss_fn, _LOSSES)
    supervised = loss_fn == "cross_entropy"
    data = []
    for number, row in enumerate(rows):
        with naming_sample(number):
            inputs = {key: tinker.TensorData.from_numpy(v[1:]) for key, v in _loss_inputs(row, supervised).items()}
        model_input = tinker.ModelInput.from_ints(row.sample.tokens[:-1].tolist())
        data.append(tinker.Datum(model_input=model_input, loss_fn_inputs=inputs))
    refuse_losses([*lost_shares(samples), *_losses(rows, loss_fn)], may_lose)
    return data


def _losses(rows: list[ExportRow], loss_fn: str) -> Iterator[LostSignal]:
    yield from lost_channel(rows, "teacher_log_probs", "Tinker")
    if loss_fn == "cross_entropy":
        yield from lost_by_imitation(rows, "Tinker's cross_entropy")
    else:
        yield from lost_channel(rows, SAMPLING_IDS.name, "Tinker")
        yield from lost_channel(rows, ROUTED_EXPERTS, "Tinker")
    if loss_fn == "dro":
        pulls = "but the penalty of Tinker's dro pulls every token at full weight towards its value in logprobs."
        masked = (not row.values[LOSS_MASK.name][1:].all() for row in rows)
        yield from lost_in(LOSS_MASK.name, masked, f"have a prompt or masked tokens, {pulls}")
        yield from lost_in(LOSS_WEIGHTS.name, (row.is_weighted for row in rows), f"have loss_weights, {pulls}")
    if loss_fn == "ppo":
        statement = "have negative loss_weights, which make Tinker's ppo clip the other side."
        yield from lost_in(LOSS_WEIGHTS.name, map(_has_negative_weight, rows), statement)
        statement = "have old_log_probs, but Tinker's ppo takes its ratio against their rollout_log_probs."
        yield from lost_in("old_log_probs", map(_has_other_old_log_probs, rows), statement)


def _has_negative_weight(row: ExportRow) -> bool:
    return row.is_weighted and bool((row.on_targets(LOSS_WEIGHTS.name) < 0).any())


def _has_other_old_log_probs(row: ExportRow) -> bool:
    old = "old_log_probs"
    return old in row.values and not np.array_equal(row.on_targets(old), row.on_targets("rollout_log_probs"))


def _loss_inputs(row: ExportRow, supervised: bool) -> dict[str, NDArray[Any]]:
    if len(row.sample.tokens) < 2:
        raise SampleError("it has only one token, so a Datum would have no input. Leave it out.")
    targets = {"target_tokens": row.sample.tokens.astype(np.int64)}
    mask = row.values[LOSS_MASK.name].astype(np.float32)
    weights = mask * row.values.get(LOSS_WEIGHTS.name, 1)
    if supervised:
        return targets | {"weights": weights}
    for name in (ADVANTAGES.name, "rollout_log_probs"):
        if name not in row.values:
            raise SampleError(f"{name} is unset, but Tinker's policy losses need it.")
    # Those losses take no mask and no weights, but scale with the advantage.
    advantages = weights * row.values[ADVANTAGES.name]
    return targets | {"logprobs": row.values["rollout_log_probs"], "advantages": advantages}


def from_tinker(data: Iterable[Any]) -> Samples:
    """Return the samples in a list of `Datum`, or of their JSON. A response starts at its first token with signal."""
    return collect(_sample, data)


def _sample(datum: Any) -> Sample:
    chunks = required(required(datum, "model_input", fix=_FIX), "chunks", fix=_FIX)
    inputs = [token for chunk in chunks for token in required(chunk, "tokens", fix="A sample holds only text.")]
    given = required(datum, "loss_fn_inputs", fix=_FIX)
    required(given, "target_tokens", fix="Without them the last token is unknown.")
    arrays = {key: _vector(key, tensor, len(inputs)) for key, tensor in given.items()}
    targets = arrays.pop("target_tokens")
    differs = targets[:-1] != inputs[1:]
    if differs.any():
        place = differs.argmax()
        raise SampleError(
            f"target_tokens[{place}] is {targets[place]}, but the next input is {inputs[place + 1]}. "
            "A sample can only train on its own tokens."
        )
    signal = np.any([array != 0 for array in arrays.values()], axis=0) if arrays else np.ones(len(inputs), bool)
    arrays.setdefault("mask", arrays["weights"] != 0 if "weights" in arrays else signal)
    factors = arrays.get("weights", arrays.get("advantages"))
    if factors is not None:  # Tinker's losses read no mask, so they train every token that has a factor
        arrays["mask"] = np.where(factors != 0, 1, arrays["mask"])
    start = int(np.append(signal, True).argmax())
    values = {_CHANNELS[key]: array[start:] for key, array in arrays.items()}
    return sample_of(np.append(inputs, targets[-1:]), len(inputs) - start, values)


def _vector(key: str, tensor: Any, length: int) -> NDArray[Any]:
    if key != "target_tokens" and key not in _CHANNELS:
        raise SampleError(f"loss_fn_inputs has {key!r:.80}, for which a sample has no channel. Remove it.")
    array = as_numbers(key, required(tensor, "data", fix="Give each input as a TensorData."))
    shape = tuple(field(tensor, "shape") or array.shape)
    if shape != (length,) or array.shape != shape:
        raise SampleError(f"{key} has the shape {shape}, but it must have one value for each of {length} inputs.")
    return array
