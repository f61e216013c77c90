"""Losses of preferred and rejected answers, which are rollouts with the rewards 1 and 0.

Each gives a rollout's loss to its targets, scaled so that `batch.token_weights()` makes it the mean over the step's
pairs or rollouts. A rollout's loss weights scale its share of that mean.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from datastream.errors import SampleError
from datastream.losses.declaration import Declaration
from datastream.losses.policy import log_ratio, on_targets
from datastream.stream.batch import Batch
from datastream.stream.coupling import unit_sums

DEFAULT_BETA, DEFAULT_GAMMA = 0.1, 0.5
PAIR = "a pair is two answers with the same group_id and the rewards 1 and 0, each with at least one trained token"
_REFERENCE = ("ref_log_probs",)


@Declaration("group", is_by_rollout=True).attach
def dpo(log_probs: Tensor, batch: Batch, beta: float = DEFAULT_BETA) -> Tensor:
    """-log sigmoid(beta x the lead of the preferred answer, in its summed log-probs over the reference's)."""
    return by_rollout(-logsigmoid(dpo_margins(log_probs, batch, beta)), batch)


@Declaration("group", is_by_rollout=True).attach
def simpo(log_probs: Tensor, batch: Batch, beta: float = DEFAULT_BETA, gamma: float = DEFAULT_GAMMA) -> Tensor:
    """-log sigmoid(beta x the lead of the preferred answer, in its mean log-prob, less gamma), with no reference."""
    return by_rollout(-logsigmoid(simpo_margins(log_probs, batch, beta) - gamma), batch)


@Declaration("step", is_by_rollout=True).attach
def kto(log_probs: Tensor, batch: Batch, beta: float = DEFAULT_BETA) -> Tensor:
    """1 - sigmoid(beta x how far an answer is on its own side of the reference point). Answers need no partner.

    An answer's place is its summed log-probs over the reference's. The reference point is the mean of those in the
    whole step, or 0 if that is negative, and has no gradient.
    """
    return by_rollout(torch.sigmoid(-kto_margins(log_probs, batch, beta)), batch)


def dpo_margins(log_probs: Tensor, batch: Batch, beta: float) -> Tensor:
    return beta * _leads(log_ratio(log_probs, batch, _REFERENCE), batch)


def simpo_margins(log_probs: Tensor, batch: Batch, beta: float) -> Tensor:
    return beta * _leads(on_targets(log_probs, batch) / batch.to_tokens(_targets(batch)).clamp(min=1), batch)


def kto_margins(log_probs: Tensor, batch: Batch, beta: float) -> Tensor:
    ratios = log_ratio(log_probs, batch, _REFERENCE)
    point = batch.sample_sums(ratios.detach(), over="step").clamp(min=0) / max(batch.totals.rollouts, 1)
    return beta * _signs(batch) * (batch.sample_sums(ratios, over="rollout") - point)


def by_rollout(per_sample: Tensor, batch: Batch) -> Tensor:
    """Spread each rollout's value over its targets, so that their mean in the step is the mean over its rollouts."""
    scale = batch.totals.targets / max(batch.totals.rollouts, 1) / _targets(batch).clamp(min=1).to(per_sample.dtype)
    return on_targets(batch.to_tokens(per_sample * scale), batch)


def _targets(batch: Batch) -> Tensor:
    """Return the count of targets in each sample's rollout."""
    return torch.from_numpy(batch.plan.step_counts.counts.rollout_targets[batch.plan.rollouts]).to(
        batch["loss_mask"].device
    )


def _leads(values: Tensor, batch: Batch) -> Tensor:
    """Return, for each sample, the sum of its pair's preferred answer less that of the rejected one."""
    signs, plan = _signs(batch), batch.plan
    counts = plan.step_counts.counts
    # Each sample has a share of its rollout, so a pair has the sums 0 and 2.
    shares = torch.from_numpy(1 / counts.rollout_sizes[plan.rollouts]).to(signs) * (plan.parallel.cp_rank == 0)
    found = unit_sums(torch.stack([signs * shares, shares, (_targets(batch) == 0) * shares], 1), plan, "group")
    is_wrong = ((found - found.new_tensor([0, 2, 0])).abs() > 1e-2).any(1).cpu().numpy()
    for sample in plan.indices[is_wrong][:1]:
        raise SampleError(f"the group of sample {sample} is not a preference pair: {PAIR}.")
    return batch.sample_sums(values * batch.to_tokens(signs), over="group")


def _signs(batch: Batch) -> Tensor:
    """Return 1 for each sample of a preferred rollout, and -1 for one of a rejected rollout."""
    plan, rewards = batch.plan, batch.plan.rewards()
    for sample in plan.step_counts.counts.truncated[:1]:
        raise SampleError(
            f"max_length cuts sample {sample}, but a preference loss needs the whole answer. Use overlong='drop'."
        )
    kinds = np.stack([rewards == 1, rewards == 0, ~np.isnan(rewards)], 1) * (plan.parallel.cp_rank == 0)
    parts = torch.from_numpy(kinds).to(batch["loss_mask"].device, torch.float32)
    ones, zeros, given = unit_sums(parts, plan, "rollout").unbind(1)
    is_wrong = ((given == 0) | (torch.maximum(ones, zeros) != given)) & (_targets(batch) > 0)
    for sample in plan.indices[is_wrong.cpu().numpy()][:1]:
        raise SampleError(f"the rollout of sample {sample} needs one reward: 1 if it is preferred, and 0 if not.")
    return (ones - zeros).sign()
