"""Losses of a policy. Each maps `[n, T]` log-probs, lined up with a batch's labels, to a loss for each token.

A step's loss is `(loss(log_probs, batch) * batch.token_weights()).sum()`, summed over its micro-batches and ranks.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from datastream.errors import ConfigError, check_choice
from datastream.losses.objective import ADVANTAGES, built_in
from datastream.losses.tokens import (
    PROXIMAL,
    SAMPLER,
    TEACHER,
    TEACHER_IDS,
    TEACHER_LOG_PROBS,
    Scores,
    capped_exp,
    log_ratio,
    on_targets,
    over_whole_vocabulary,
)
from datastream.stream.batch import Batch

Clip = tuple[float, float]
LoopWeights = Literal["uniform", "progressive"] | Sequence[float]
_SMALLEST_REST = 1e-6  # float32 cannot tell a smaller probability from rounding


def _ratio(log_probs: Tensor, batch: Batch, against: Sequence[str]) -> Tensor:
    """Return each target's probability under the policy over that under an earlier policy, and 1 elsewhere."""
    return capped_exp(log_ratio(log_probs, batch, against))


def _rollout_ratio(log_probs: Tensor, batch: Batch) -> Tensor:
    gaps = log_ratio(log_probs, batch, PROXIMAL)
    sums, targets = batch.sample_sums(torch.stack([gaps, batch["loss_mask"].to(gaps)], -1), over="rollout").unbind(-1)
    return batch.to_tokens(capped_exp(sums / targets.clamp(min=1)))


def _clipped(ratios: Tensor, batch: Batch, clip: Clip) -> Tensor:
    advantages = on_targets(batch.require("advantages"), batch)
    return -torch.minimum(ratios * advantages, ratios.clamp(*clip) * advantages)


def _clip_fraction(ratios: Tensor, batch: Batch, clip: Clip) -> dict[str, Tensor]:
    """Mark where `_clipped` takes the clipped term, which has no gradient."""
    advantages = batch["advantages"]
    return {"clip_fraction": ((ratios > clip[1]) & (advantages > 0)) | ((ratios < clip[0]) & (advantages < 0))}


def _ppo_measures(log_probs: Tensor, batch: Batch, clip: Clip) -> dict[str, Tensor]:
    return _clip_fraction(_ratio(log_probs, batch, PROXIMAL), batch, clip)


def _gspo_measures(log_probs: Tensor, batch: Batch, clip: Clip) -> dict[str, Tensor]:
    return _clip_fraction(_rollout_ratio(log_probs, batch), batch, clip)


def _cispo_measures(log_probs: Tensor, batch: Batch, clip: Clip) -> dict[str, Tensor]:
    ratios = _ratio(log_probs, batch, SAMPLER)
    return {"clip_fraction": (ratios != ratios.clamp(*clip)) & (batch["advantages"] != 0)}


@built_in(kind="supervised")
def cross_entropy(log_probs: Tensor, batch: Batch) -> Tensor:
    """Imitate the targets."""
    return -on_targets(log_probs, batch)


@built_in(kind="policy", needs=(ADVANTAGES, SAMPLER))
def importance_sampling(log_probs: Tensor, batch: Batch) -> Tensor:
    """The policy gradient, corrected for a sampler that is not the policy: -ratio x advantage."""
    return -_ratio(log_probs, batch, SAMPLER) * on_targets(batch.require("advantages"), batch)


@built_in(kind="policy", needs=(ADVANTAGES, PROXIMAL), measures=_ppo_measures)
def ppo(log_probs: Tensor, batch: Batch, clip: Clip = (0.8, 1.2)) -> Tensor:
    """The policy gradient, with none for a token whose ratio has left `clip` in the direction of its advantage."""
    return _clipped(_ratio(log_probs, batch, PROXIMAL), batch, clip)


@built_in(kind="policy", needs=(ADVANTAGES, SAMPLER), measures=_cispo_measures)
def cispo(log_probs: Tensor, batch: Batch, clip: Clip = (0.8, 1.2)) -> Tensor:
    """The policy gradient with the clipped ratio as a constant weight, so that every token keeps a gradient."""
    weights = _ratio(log_probs.detach(), batch, SAMPLER).clamp(*clip)
    return -weights * batch.require("advantages") * on_targets(log_probs, batch)


@built_in(
    kind="policy",
    unit="rollout",
    needs=(ADVANTAGES, PROXIMAL),
    measures=_gspo_measures,
    default_reduction="rollout_mean",
)
def gspo(log_probs: Tensor, batch: Batch, clip: Clip = (0.9997, 1.0004)) -> Tensor:
    """`ppo`, in which all tokens of a rollout have one ratio: exp of the mean of their log-ratios."""
    return _clipped(_rollout_ratio(log_probs, batch), batch, clip)


@built_in(kind="policy", needs=(ADVANTAGES,), per_loop=True)
def rltt(loop_log_probs: Tensor, batch: Batch, loop_weights: LoopWeights = "uniform") -> Tensor:
    """Map `[loops, n, T]` log-probs to -advantage x the sum over the loops k of weight(k) x log p(k)."""
    mask = batch["loss_mask"]
    if loop_log_probs.shape[1:] != mask.shape:
        raise ConfigError(
            f"log-probs have shape {list(loop_log_probs.shape)}, but rltt needs {['loops', *mask.shape]}."
        )
    weights = resolve_loop_weights(loop_weights, len(loop_log_probs))
    weighted = sum(weight * log_probs for weight, log_probs in zip(weights, loop_log_probs, strict=True))
    return -batch.require("advantages") * on_targets(torch.as_tensor(weighted), batch)


def resolve_loop_weights(weights: LoopWeights, loops: int) -> list[float]:
    """Uniform and progressive weights add up to 1, and a progressive one goes with k. Given ones stay as they are."""
    if isinstance(weights, str):
        check_choice("loop_weights", weights, ("uniform", "progressive"))
        shares = range(1, loops + 1) if weights == "progressive" else [1] * loops
        return [share / sum(shares) for share in shares]
    if len(weights) != loops:
        raise ConfigError(
            f"loop_weights has {len(weights)} values, but the model has {loops} loops. Give one for each."
        )
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise ConfigError(f"loop_weights is {list(weights)}, but they must be finite, not negative, and not all 0.")
    return list(weights)


@built_in(kind="policy", needs=((TEACHER,),))
def distillation(log_probs: Tensor, batch: Batch) -> Tensor:
    """KL(policy || teacher) on the policy's own samples: each token's advantage is teacher - policy."""
    log_probs = on_targets(over_whole_vocabulary(log_probs, batch), batch)
    gap = log_probs.detach() - on_targets(batch.require(TEACHER), batch)
    # The factor is 1, so the loss reads as the KL, and its gradient is that of log_probs.
    return gap * (log_probs - log_probs.detach()).exp()


@built_in(kind="supervised", needs=((TEACHER_IDS,), (TEACHER_LOG_PROBS,)), ids=TEACHER_IDS)
def topk_distillation(scores: Scores, batch: Batch) -> Tensor:
    """KL(teacher || policy) over k + 1 outcomes: each of the teacher's k likeliest tokens, and any other token."""
    assert scores.id_log_probs is not None
    teacher = _with_rest(batch.require(TEACHER_LOG_PROBS).to(scores.id_log_probs.dtype))
    return on_targets((teacher.exp() * (teacher - _with_rest(scores.id_log_probs))).sum(-1), batch)


def _with_rest(log_probs: Tensor) -> Tensor:
    rest = (-log_probs.logsumexp(-1, keepdim=True).expm1()).clamp(min=_SMALLEST_REST).log()
    return torch.cat([log_probs, rest], -1)
