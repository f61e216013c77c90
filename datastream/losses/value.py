"""What a critic needs: advantages from its values, and its loss. A token's value is that of the state before it."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from datastream.errors import ConfigError
from datastream.losses.objective import Objective
from datastream.rollout.groups import grouping_of
from datastream.sample.channel import Channel
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.sample.targets import sample_targets
from datastream.sample.values import naming_sample
from datastream.settings import LossConfig, Reduction
from datastream.stream.batch import Batch

RETURNS = Channel("returns", "float32")
OLD_VALUES = Channel("old_values", "float32")


def value_loss(values: Tensor, batch: Batch, clip: float = 0.2) -> Tensor:
    """Half the squared error to `returns`, or that of the value clipped to `old_values` +- `clip` if it is larger."""
    returns, old = batch.require(RETURNS.name), batch.require(OLD_VALUES.name)
    clipped = values.clamp(old - clip, old + clip)
    errors = torch.maximum((values - returns).square(), (clipped - returns).square())
    return errors.where(batch["loss_mask"] != 0, 0) / 2


def critic_objective(clip: float, reduction: Reduction) -> Objective:
    needs, config = ((RETURNS.name,), (OLD_VALUES.name,)), LossConfig(name="value_loss", reduction=reduction)
    return Objective(function=value_loss, needs=needs, settings={"clip": clip}, config=config)


def gae(
    samples: Iterable[Sample],
    values: Iterable[ArrayLike],
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
    reward_key: str | None = None,
) -> Samples:
    """Return the samples with `advantages`, `returns` and `old_values`, by generalised advantage estimation.

    Only targets are steps in time: an observation is passed over, and is not discounted. The samples of one rollout
    are one episode, in their order. The reward of the last of them comes after the episode's last target.

    Args:
        values: For each sample, the critic's value at each response token.
        reward_key: The part to use of a reward that is a dictionary.
    """
    if not (0 <= gamma <= 1 and 0 <= lam <= 1):
        raise ConfigError(f"gamma is {gamma} and lam is {lam}, but each must be from 0 to 1.")
    valued = Samples(samples).with_channel(OLD_VALUES, values)
    rows = list(valued)
    episodes = defaultdict(list)
    for number, rollout in enumerate(grouping_of(valued).rollout.tolist()):
        episodes[rollout].append(number)
    advantages, returns = ([np.zeros(sample.response_length) for sample in rows] for _ in range(2))
    for numbers in episodes.values():
        steps = [(number, place) for number in numbers for place in np.flatnonzero(sample_targets(rows[number]))]
        if not steps:
            continue
        with naming_sample(numbers[-1]):
            reward = rows[numbers[-1]].get_reward_value({"reward_key": reward_key})
        next_value = advantage = 0.0
        for number, place in reversed(steps):
            value = float(rows[number].channels[OLD_VALUES.name][place])
            advantage = reward + gamma * next_value - value + gamma * lam * advantage
            advantages[number][place], returns[number][place] = advantage, advantage + value
            reward, next_value = 0.0, value
    return valued.with_channel("advantages", advantages).with_channel(RETURNS, returns)
