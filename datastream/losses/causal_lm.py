"""Cross-entropy for causal language models. A weight at a position scales the loss of predicting that token."""

import functools
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, get_args

import torch
from torch import Tensor
from torch.nn import functional

from datastream.errors import ConfigError, check_choice

LabelReduction = Literal["mean", "sum", "sum_of_means"]
_SLICED = "sum_of_means needs whole samples, but context parallelism splits them. Use batch.token_weights()."
_Arguments = ParamSpec("_Arguments")


def per_token_ce(
    logits: Tensor,
    labels: Tensor | None = None,
    *,
    shift_labels: Tensor | None = None,
    ignore_index: int = -100,
    **unused: Any,
) -> Tensor:
    """Return the `[B, T]` loss of each label, in at least float32, lined up with it. It is 0 where there is no target.

    Called as `per_token_ce(logits, **batch)`, it lines up with the batch's channels and `token_weights()`.
    """
    predicted = _predicted_labels(logits, labels, shift_labels, ignore_index)
    scores = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    losses = functional.cross_entropy(scores, predicted.flatten(), ignore_index=ignore_index, reduction="none")
    losses = losses.view_as(predicted)
    # The last position predicts nothing, so rolling brings its 0 to the first, which nothing predicts.
    return losses if shift_labels is not None else losses.roll(1, dims=1)


def _predicted_labels(logits: Tensor, labels: Tensor | None, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    """Return what each position's logits predict. Labels are shifted, not logits, whose copy would be large."""
    given = labels if shift_labels is None else shift_labels
    if given is None:
        raise ConfigError("the loss needs labels or shift_labels.")
    if logits.ndim != 3 or logits.shape[:2] != given.shape:
        raise ConfigError(
            f"logits have shape {list(logits.shape)} and labels {list(given.shape)}, "
            "but they must be [B, T, vocabulary] and [B, T]."
        )
    given = given.to(logits.device, torch.int64)
    return given if shift_labels is not None else functional.pad(given[:, 1:], (0, 1), value=ignore_index)


def _as_loss_function(loss: Callable[_Arguments, Tensor]) -> Callable[_Arguments, Tensor]:
    """Let GPT-2, Gemma and other transformers models pass the size of their vocabulary as the third argument."""

    @functools.wraps(loss)
    def call(*arguments: Any, **keywords: Any) -> Tensor:
        if len(arguments) == 3 and isinstance(arguments[2], int):
            arguments = arguments[:2]
        return loss(*arguments, **keywords)

    return call


@_as_loss_function
def weighted_causal_lm_ce(
    logits: Tensor,
    labels: Tensor | None = None,
    example_weight: Tensor | None = None,
    *,
    loss_weights: Tensor | None = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    step_targets: Tensor | None = None,
    ignore_index: int = -100,
    reduction: LabelReduction = "mean",
    **unused: Any,
) -> Tensor:
    """Return the weighted cross-entropy of one batch. With no target it is a zero that is attached to the graph.

    Called with `**batch`, it gives the batch's term of its step's loss, so those of the micro-batches add up to it.

    Args:
        logits: `[B, T, vocabulary]`.
        labels: `[B, T]`, unshifted, as transformers takes them.
        example_weight: `[B]`, or `[B, T]` and lined up with the labels.
        loss_weights: The same shapes. The two are multiplied.
        shift_labels: What the logits at each position predict. If given, nothing is shifted and `labels` is unused.
        num_items_in_batch: The denominator of `"mean"`.
        step_targets: The same, where that is not given. Without either, it is the count of targets in `labels`.
        reduction: `"mean"` divides by the count of targets, whatever their weights. `"sum_of_means"` divides each
            sample's sum by its own count. `"sum"` divides by nothing.
        unused: The rest of a batch. Only `"sum_of_means"` looks in it, for the boundaries of packed samples.
    """
    check_choice("reduction", reduction, get_args(LabelReduction))
    losses = per_token_ce(logits, labels, shift_labels=shift_labels, ignore_index=ignore_index)
    for name, weights in (("example_weight", example_weight), ("loss_weights", loss_weights)):
        if weights is not None:
            losses = losses * _per_token(name, weights, losses)
    if reduction == "sum":
        return losses.sum()
    is_target = _predicted_labels(logits, labels, shift_labels, ignore_index) != ignore_index
    if reduction == "mean":
        count = next(each for each in (num_items_in_batch, step_targets, is_target.sum()) if each is not None)
        return losses.sum() / torch.as_tensor(count, device=losses.device).clamp(min=1)
    is_target = is_target if shift_labels is not None else is_target.roll(1, dims=1)
    bounds = next((unused[key] for key in ("cu_seqlens_padded", "cu_seq_lens_q") if key in unused), None)
    if bounds is None and isinstance(unused.get("use_cache"), Tensor):  # padded rows have it only when sliced
        raise ConfigError(_SLICED)
    return (losses / _targets_in_own_sample(is_target, bounds).clamp(min=1)).sum()


def _per_token(name: str, weights: Tensor, losses: Tensor) -> Tensor:
    if weights.shape not in (losses.shape, losses.shape[:1]):
        raise ConfigError(
            f"{name} has shape {list(weights.shape)}, but it must have {list(losses.shape[:1])} or "
            f"{list(losses.shape)}. Line weights up with the labels, and do not shift them."
        )
    return (weights if weights.ndim == 2 else weights[:, None]).to(losses.device)


def _targets_in_own_sample(is_target: Tensor, bounds: Tensor | None) -> Tensor:
    if bounds is None:
        return is_target.sum(dim=1, keepdim=True)
    bounds = bounds.to(is_target.device, torch.int64)
    if bounds[-1] != is_target.numel():
        raise ConfigError(_SLICED)
    counts = functional.pad(is_target.flatten().cumsum(0), (1, 0))[bounds].diff()
    return counts.repeat_interleave(bounds.diff()).view_as(is_target)
