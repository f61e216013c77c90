"""Losses of preferred and rejected answers, which are rollouts with the rewards 1 and 0.

Each gives a rollout's loss to its targets, scaled so that `batch.token_weights()` makes it the mean over the step's
pairs or rollouts. A rollout's loss weights scale its share of that mean.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from datastream.errors import ConfigError, SampleError
from datastream.losses.objective import built_in
from datastream.losses.tokens import REFERENCE, log_ratio, on_targets
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.sample.targets import sample_targets
from datastream.stream.batch import Batch
from datastream.stream.coupling import unit_facts
from datastream.stream.upload import upload

PAIR = "a pair is two answers with the same group_id and the rewards 1 and 0, each with at least one trained token"
REFERENCE_POINT = "kto.reference_point"
"""The key under which a batch has KTO's reference point, at every position."""


def _measures(margins: Tensor, batch: Batch) -> dict[str, Tensor]:
    return {"margin": _by_rollout(margins, batch), "accuracy": _by_rollout((margins > 0).to(margins), batch)}


def _dpo_measures(log_probs: Tensor, batch: Batch, beta: float) -> dict[str, Tensor]:
    return _measures(_dpo_margins(log_probs, batch, beta), batch)


def _simpo_measures(log_probs: Tensor, batch: Batch, beta: float, gamma: float) -> dict[str, Tensor]:
    return _measures(_simpo_margins(log_probs, batch, beta), batch)


def _kto_measures(log_probs: Tensor, batch: Batch, beta: float) -> dict[str, Tensor]:
    return _measures(_kto_margins(log_probs, batch, beta), batch) | {"kl": batch[REFERENCE_POINT]}


@built_in(kind="preference", unit="group", needs=((REFERENCE,),), measures=_dpo_measures)
def dpo(log_probs: Tensor, batch: Batch, beta: float = 0.1) -> Tensor:
    """-log sigmoid(beta x the lead of the preferred answer, in its summed log-probs over the reference's)."""
    return _by_rollout(-logsigmoid(_dpo_margins(log_probs, batch, beta)), batch)


@built_in(kind="preference", unit="group", measures=_simpo_measures)
def simpo(log_probs: Tensor, batch: Batch, beta: float = 2.0, gamma: float = 0.5) -> Tensor:
    """-log sigmoid(beta x the lead of the preferred answer, in its mean log-prob, less gamma), with no reference."""
    return _by_rollout(-logsigmoid(_simpo_margins(log_probs, batch, beta) - gamma), batch)


@built_in(kind="preference", unit="rollout", needs=((REFERENCE,),), needs_mismatched=True, measures=_kto_measures)
def kto(log_probs: Tensor, batch: Batch, beta: float = 0.1) -> Tensor:
    """1 - sigmoid(beta x how far an answer is on its own side of the reference point). Answers need no partner.

    An answer's place is its summed log-probs over the reference's. The reference point is the mean place of the step's
    `mismatched` answers, or 0 if that is negative, and has no gradient. It takes a pass of both models over those.
    """
    return _by_rollout(torch.sigmoid(-_kto_margins(log_probs, batch, beta)), batch)


def _dpo_margins(log_probs: Tensor, batch: Batch, beta: float) -> Tensor:
    return beta * _leads(log_ratio(log_probs, batch, (REFERENCE,)), batch)


def _simpo_margins(log_probs: Tensor, batch: Batch, beta: float) -> Tensor:
    return beta * _leads(on_targets(log_probs, batch) / batch.to_tokens(_targets(batch)).clamp(min=1), batch)


def _kto_margins(log_probs: Tensor, batch: Batch, beta: float) -> Tensor:
    if REFERENCE_POINT not in batch:
        raise ConfigError(
            "kto estimates its reference point from the whole step. "
            "Run it with step_backward(scorer, step, kto, reference=...), or with the Trainer."
        )
    places = batch.sample_sums(log_ratio(log_probs, batch, (REFERENCE,)), over="rollout")
    return beta * upload(_signs(batch), batch.device) * (places - batch[REFERENCE_POINT][0, 0])


def mismatched(samples: Samples, rollouts: NDArray[np.int64], context: int | None) -> Samples:
    """Return each rollout's prompt followed by the answer of the rollout before it, and none if there is only one.

    A prompt ends before the first target. An answer is cut at an image of its own, and at the model's context.
    """
    rows, spans = list(samples), samples.image_spans()
    first_targets, is_trained = samples.sample_index.first_target, samples.sample_index.targets > 0
    trained = [np.flatnonzero(is_trained & (rollouts == number)) for number in np.unique(rollouts[is_trained])]
    made = []
    for number, own in enumerate(trained if len(trained) > 1 else ()):
        asker, start = rows[own[0]], first_targets[own[0]]
        images = (asker.images or ())[: np.count_nonzero(spans.start[spans.sample == own[0]] < start)]
        for row in trained[number - 1]:
            other, first = rows[row], first_targets[row]
            stop = spans.start[(spans.sample == row) & (spans.start > first)].min(initial=len(other.tokens))
            size = stop - first if context is None else min(stop - first, context - start)
            mask = sample_targets(other)[first - len(other.tokens) :][:size]
            tokens = np.concatenate([asker.tokens[:start], other.tokens[first : first + size]])
            made.append(Sample(tokens, int(size), loss_mask=mask, images=images, rollout_id=str(number)))
    return Samples(made, image_processor=samples.image_processor)


def _by_rollout(per_sample: Tensor, batch: Batch) -> Tensor:
    """Spread each rollout's value over its targets, so that their mean in the step is the mean over its rollouts."""
    scale = batch.totals.targets / max(batch.totals.rollouts, 1) / _targets(batch).clamp(min=1).to(per_sample.dtype)
    return on_targets(batch.to_tokens(per_sample * scale), batch)


def _targets(batch: Batch) -> Tensor:
    """Return the count of targets in each sample's rollout."""
    return upload(batch.plan.counts.rollout_targets[batch.plan.rollouts], batch.device)


def _leads(values: Tensor, batch: Batch) -> Tensor:
    """Return, for each sample, the sum of its pair's preferred answer less that of the rejected one."""
    signs, plan = _signs(batch), batch.plan
    # Each sample has a share of its rollout, so a pair has the sums 0 and 2.
    shares = 1 / plan.counts.rollout_sizes[plan.rollouts]
    is_untrained = plan.counts.rollout_targets[plan.rollouts] == 0
    found = unit_facts(np.stack([signs * shares, shares, is_untrained * shares], 1), plan, "group", batch.device)
    is_wrong = (np.abs(found - [0, 2, 0]) > 1e-2).any(1)
    if is_wrong.any():
        raise SampleError(f"the group of sample {plan.indices[is_wrong.argmax()]} is not a preference pair: {PAIR}.")
    return batch.sample_sums(values * batch.to_tokens(upload(signs, batch.device)), over="group")


def _signs(batch: Batch) -> NDArray[np.float32]:
    """Return 1 for each sample of a preferred rollout, and -1 for one of a rejected rollout."""
    plan, rewards = batch.plan, batch.plan.rewards()
    if len(plan.counts.truncated):
        raise SampleError(
            f"max_length cuts sample {plan.counts.truncated[0]}, but a preference loss needs the whole answer. "
            "Use overlong='drop'."
        )
    kinds = np.stack([rewards == 1, rewards == 0, ~np.isnan(rewards)], 1)
    ones, zeros, given = unit_facts(kinds, plan, "rollout", batch.device).T
    is_wrong = ((given == 0) | (np.maximum(ones, zeros) != given)) & (plan.counts.rollout_targets[plan.rollouts] > 0)
    if is_wrong.any():
        sample = plan.indices[is_wrong.argmax()]
        raise SampleError(f"the rollout of sample {sample} needs one reward: 1 if it is preferred, and 0 if not.")
    signs: NDArray[np.float32] = np.sign(ones - zeros)
    return signs
