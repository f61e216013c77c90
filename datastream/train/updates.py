"""From a step to its updates: advantages, old log-probs, and passes over mini-batches."""

import statistics
from typing import Any

import numpy as np

from datastream.errors import ConfigError
from datastream.losses.objective import Objective
from datastream.losses.value import gae
from datastream.rollout.advantages import group_advantages
from datastream.rollout.checks import check_rewards
from datastream.sample.samples import SampleSequence
from datastream.sample.values import naming_sample
from datastream.stream.step import Step
from datastream.train.config import TrainConfig
from datastream.train.trainer import Role, Trainer

_COUNTS = ("targets", "rollouts", "samples", "tokens", "tokens_computed")


class Updates:
    """What a run does with each step."""

    def __init__(self, config: TrainConfig, objective: Objective) -> None:
        if config.critic and not objective.reads("advantages"):
            raise ConfigError(f"a critic gives advantages, which the loss {objective.name} does not read. Try ppo.")
        if config.old_log_probs and not objective.reads("old_log_probs"):
            raise ConfigError(f"old_log_probs is set, but the loss {objective.name} does not read them. Try ppo.")
        self._config, self._objective = config, objective
        self.most = config.passes * config.mini_batches
        """The most optimizer steps that the actor takes for a step."""
        self.filters = objective.filters and not config.critic
        """Whether samples with zero advantages are left out. A critic learns from those too."""
        self.is_under_way = False
        """Whether a step has changed a model, and has not ended."""

    def makes_advantages(self, samples: SampleSequence) -> bool:
        """Tell whether they come from the rewards of each group."""
        needs = self._objective.reads("advantages") and not self._config.critic
        return needs and "advantages" not in samples.schema.names

    def remakes_steps(self, samples: SampleSequence) -> bool:
        """Tell whether a step gets more channels or is split, for which each rank reads all of its samples."""
        config = self._config
        return bool(config.critic) or self.makes_advantages(samples) or config.old_log_probs or self.most > 1

    def objective_for(self, samples: SampleSequence) -> Objective:
        """Return the objective, told of the channels that the samples are given."""
        objective = self._objective
        if self._config.critic or self.makes_advantages(samples):
            objective = objective.supplying("advantages")
        return objective.supplying("old_log_probs") if self._config.old_log_probs else objective

    def check_rewards(self, samples: SampleSequence) -> None:
        """Refuse samples whose advantages could not be computed. Remote ones are not fetched for it."""
        if samples.is_remote:
            return
        if self.makes_advantages(samples):
            check_rewards(samples, self._config.reward_key)
        if self._config.critic:
            index = samples.sample_index
            last_rows = np.zeros(len(samples), np.int64)
            np.maximum.at(last_rows, index.rollout, np.arange(len(samples)))
            ends = last_rows[np.unique(index.rollout[index.targets > 0])]
            is_unscored = np.concatenate([chunk.batch["reward"].is_null() for chunk in samples.chunks()])
            for row in ends[is_unscored[ends]].tolist():
                with naming_sample(row):
                    samples[row].get_reward_value({"reward_key": self._config.reward_key})

    def apply(self, trainer: Trainer, step: Step) -> tuple[Step, dict[str, Any]]:
        """Take a step's updates. Return it as it was trained, and their mean measures with the whole step's counts."""
        config, updates = self._config, []
        step = self._with_channels(trainer, step)
        shuffler = np.random.default_rng([config.seed, step.number])
        for _ in range(config.passes):
            by_group = self._objective.couples == "group"
            for part in step.split(config.mini_batches, shuffler, by="group" if by_group else "rollout"):
                metrics = {}
                if config.critic:
                    of_critic = trainer.update(Role.CRITIC, part)
                    metrics = {"value_loss": of_critic["loss"], "value_grad_norm": of_critic["grad_norm"]}
                    self.is_under_way = True
                updates.append(trainer.update(Role.ACTOR, part) | metrics)
                self.is_under_way = True
        self.is_under_way = False
        return step, _merged(updates, config.passes)

    def _with_channels(self, trainer: Trainer, step: Step) -> Step:
        config, critic = self._config, self._config.critic
        assert step.builder is not None
        data = step.builder.source.samples
        if not (critic or config.old_log_probs or self.makes_advantages(data)):
            return step
        samples = step.samples
        if critic is not None:
            values = trainer.per_token_values(samples)
            samples = gae(samples, values, gamma=critic.gamma, lam=critic.lam, reward_key=config.reward_key)
        elif self.makes_advantages(data):
            check_rewards(samples, config.reward_key)
            samples = group_advantages(samples, normalize=config.normalize_advantages, reward_key=config.reward_key)
        if config.old_log_probs:
            samples = samples.with_channel("old_log_probs", trainer.per_token_logps(Role.ACTOR, samples))
        return step.with_samples(samples)


def _merged(updates: list[dict[str, Any]], passes: int) -> dict[str, Any]:
    if len(updates) == 1:
        return updates[0]
    taken = [update for update in updates if not update["skipped"]]
    means = {name: statistics.fmean(update[name] for update in taken) for name in (taken[0] if taken else ())}
    counts = {name: sum(update[name] for update in updates) // passes for name in _COUNTS}
    return updates[0] | means | counts | {"skipped": not taken}
