"""To and from Tinker's `Datum`, which is already shifted: N tokens give N - 1 inputs and N - 1 targets."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, SampleError, check_choice
from datastream.interop.differences import about_samples, warn
from datastream.interop.incoming import collect, field, required, sample_of
from datastream.interop.outgoing import ExportRow, export_rows
from datastream.sample.channel import ADVANTAGES, LOSS_MASK, LOSS_WEIGHTS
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


def to_tinker(samples: Any, loss_fn: str | None = None) -> list[Any]:
    """Return a `tinker.Datum` for each sample, with the inputs of one of Tinker's losses, which all sum over tokens.

    Args:
        loss_fn: By default `"importance_sampling"` if the samples have advantages, and otherwise `"cross_entropy"`.
    """
    try:
        tinker = import_module("tinker")
    except ImportError:
        raise ConfigError("to_tinker makes objects of the package tinker. Run `pip install tinker`.") from None
    rows, channels = export_rows(samples)
    if loss_fn is not None:
        check_choice("loss_fn", loss_fn, _LOSSES)
    supervised = ADVANTAGES not in channels if loss_fn is None else loss_fn == "cross_entropy"
    data = []
    for number, row in enumerate(rows):
        with naming_sample(number):
            inputs = {key: tinker.TensorData.from_numpy(v[1:]) for key, v in _loss_inputs(row, supervised).items()}
        model_input = tinker.ModelInput.from_ints(row.sample.tokens[:-1].tolist())
        data.append(tinker.Datum(model_input=model_input, loss_fn_inputs=inputs))
    warn(_differences(rows, "cross_entropy" if supervised else loss_fn))
    return data


def _differences(rows: list[ExportRow], loss_fn: str | None) -> Iterator[str]:
    if loss_fn == "cross_entropy":
        rejected = (row.is_rejected for row in rows)
        yield from about_samples(rejected, "are rejected answers, which Tinker's cross_entropy teaches the model.")
    if loss_fn == "dro":
        yield from about_samples(
            map(_is_masked_or_weighted, rows),
            "have prompt tokens, masked tokens or loss_weights. Tinker's dro takes no mask, so its penalty "
            "pulls every token at full weight towards its value in logprobs, which is 0 on a prompt.",
        )
    if loss_fn == "ppo":
        negative, other = map(_has_negative_weight, rows), map(_has_other_old_log_probs, rows)
        yield from about_samples(negative, "have negative loss_weights, which make Tinker's ppo clip the other side.")
        yield from about_samples(other, "have old_log_probs, but Tinker's ppo compares with their rollout_log_probs.")


def _is_masked_or_weighted(row: ExportRow) -> bool:
    return row.is_weighted or not row.values[LOSS_MASK.name][1:].all()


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
    samples = collect(_sample, data)
    statement = "have weights or advantages where mask is 0. Tinker trains those tokens, and datastream does not."
    warn(about_samples(map(_has_masked_signal, samples), statement))
    return samples


def _has_masked_signal(sample: Sample) -> bool:
    signal = sample.advantages if sample.loss_weights is None else sample.loss_weights
    return signal is not None and bool(signal[sample.loss_mask == 0].any())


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
