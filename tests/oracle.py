"""The plain loops that everything else is compared with. They use no code of datastream beyond `Sample`."""

from collections import Counter

import numpy as np
import torch


def target_positions(sample, max_length=None):
    if sample.status in ("aborted", "failed", "pending"):
        return []
    prompt = len(sample.tokens) - sample.response_length
    positions = range(max(prompt, 1), len(sample.tokens[:max_length]))
    return [t for t in positions if sample.loss_mask is None or sample.loss_mask[t - prompt] == 1]


def channel_values(sample, channel):
    """The channel's value at each position of the sample."""
    values = sample.channels.get(channel.name, getattr(sample, channel.name, None))
    covered = len(sample.tokens) if channel.span == "tokens" else sample.response_length
    if values is None:
        values = np.full((covered, *channel.shape), channel.fill if channel.default is None else channel.default)
    prompt = np.full((len(sample.tokens) - covered, *channel.shape), channel.fill)
    return np.concatenate([prompt, values]).astype(channel.dtype)


def token_weights(samples, indices, reduction, weights=None, max_length=None):
    """The weight of each target of a step, as {(sample, position): weight}."""
    targets = {i: target_positions(samples[i], max_length) for i in indices}
    in_rollout = Counter(samples[i].rollout_id or i for i in indices for _ in targets[i])
    result = {}
    for i in indices:
        sample = samples[i]
        denominator = {
            "token_mean": in_rollout.total(),
            "rollout_mean": in_rollout[sample.rollout_id or i] * len(in_rollout),
            "sum": 1,
        }[reduction]
        for t in targets[i]:
            stored = 1.0 if sample.loss_weights is None else float(sample.loss_weights[t - len(sample.tokens)])
            example = 1.0 if weights is None else weights[i] if weights.ndim == 1 else weights[i, t]
            result[i, t] = stored * example / denominator
    return result


def plain_loss(model, samples, indices, reduction="token_mean", weights=None, max_length=None):
    """A step's loss from one forward pass for each sample, with no padding and no mask."""
    log_probs = {
        i: model(torch.tensor(samples[i].tokens[None, :max_length]).long()).logits[0].log_softmax(-1) for i in indices
    }
    loss = sum(values.sum() for values in log_probs.values()) * 0
    for (i, t), weight in token_weights(samples, indices, reduction, weights, max_length).items():
        loss = loss - weight * log_probs[i][t - 1, samples[i].tokens[t]]
    return loss


def gradient(loss, parameters):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(parameters), materialize_grads=True)])


def assert_close(actual, expected, tolerance=1e-5):
    """Relative error in the Euclidean norm. An expected zero must be an exact zero."""
    assert (actual - expected).norm() <= tolerance * expected.norm(), f"{actual} is not {expected}"
