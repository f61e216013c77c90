"""A model's scores of a batch's targets, and the arithmetic on them that several losses share."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from torch import Tensor

from datastream.errors import ConfigError, SampleError
from datastream.sample.channel import SAMPLING_IDS
from datastream.stream.batch import Batch

# A ratio stops growing at exp(20), or 5e8, as its gradient's square must still be a finite float32.
MAX_LOG_RATIO = 20.0
# The channels that a probability ratio is taken against. The first one that the data has is used.
SAMPLER = ("rollout_log_probs", "old_log_probs")
PROXIMAL = ("old_log_probs", "rollout_log_probs")
REFERENCE, TEACHER = "ref_log_probs", "teacher_log_probs"
WHOLE = "whole_log_probs"
TEACHER_IDS, TEACHER_LOG_PROBS = "teacher_top_ids", "teacher_top_log_probs"
FILTERED = (
    "the stream has dropped samples whose advantages are zero, but under this loss they still have a gradient. "
    "Leave filter_zero_advantages off in the stream."
)


class Scores(NamedTuple):
    """What a model says at each target. All are lined up with the labels, and are 0 off the targets."""

    log_probs: Tensor
    """`[n, T]`"""
    entropy: Tensor | None = None
    """`[n, T]`, of the distribution that predicts the target."""
    ids: Tensor | None = None
    """`[n, T, k]`: the ids that were asked for, or the k likeliest."""
    id_log_probs: Tensor | None = None
    """`[n, T, k]`, over the whole vocabulary."""
    whole_log_probs: Tensor | None = None
    """`[n, T]`, over the whole vocabulary, if `log_probs` and `entropy` are over each target's `sampling_ids`."""
    rerouted: Tensor | None = None
    """`[n, T]`, if `routed_experts` were replayed: the share of routers that would have chosen other experts."""


def on_targets(values: Tensor, batch: Batch) -> Tensor:
    """Zero the other positions. Whatever an observation holds there could overflow, and inf x 0 is NaN."""
    mask = batch["loss_mask"]
    if values.shape != mask.shape:
        raise ConfigError(
            f"log-probs have shape {list(values.shape)}, but the batch has {list(mask.shape)}. "
            "Pass LogProbModel(model)(batch), which is lined up with the batch."
        )
    return values.where(mask != 0, 0)


def first_present(names: Sequence[str], present: Container[str]) -> str:
    for name in names:
        if name in present:
            return name
    raise SampleError(f"the loss needs the channel {' or '.join(names)}, but no sample sets it.")


def over_whole_vocabulary(log_probs: Tensor, batch: Batch) -> Tensor:
    """Return the log-probs to compare with a reference's or a teacher's, which know of no `sampling_ids`."""
    if WHOLE in batch:
        return batch[WHOLE] if log_probs.requires_grad else batch[WHOLE].detach()
    if SAMPLING_IDS.name in batch:
        raise ConfigError(
            "the batch has sampling_ids, but a reference or a teacher is compared over the whole vocabulary. Use "
            f"step_backward, or give the loss batch.with_channels({WHOLE}=scores.{WHOLE})."
        )
    return log_probs


def log_ratio(log_probs: Tensor, batch: Batch, against: Sequence[str]) -> Tensor:
    if against[0] in (REFERENCE, TEACHER):
        log_probs = over_whole_vocabulary(log_probs, batch)
    return on_targets(log_probs, batch) - on_targets(batch.require(first_present(against, batch)), batch)


def capped_exp(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(max=MAX_LOG_RATIO).exp()


def kl_penalty(log_probs: Tensor, batch: Batch, ref_log_probs: Tensor | None = None) -> Tensor:
    """An estimate of KL(policy || reference) that is never negative: exp(d) - d - 1, where d = reference - policy."""
    if batch.kept_targets < batch.totals.targets:
        raise ConfigError(FILTERED)
    reference = batch.require(REFERENCE) if ref_log_probs is None else ref_log_probs
    log_probs = over_whole_vocabulary(log_probs, batch)
    gap = (on_targets(reference, batch) - on_targets(log_probs, batch)).clamp(max=MAX_LOG_RATIO)
    return gap.expm1() - gap
