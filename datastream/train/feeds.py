"""Where a run's steps come from: the protocol of every feed, and the feed of a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from datastream.errors import ConfigError, TrainingError
from datastream.losses.objective import Objective
from datastream.rollout.groups import Outcomes
from datastream.sample.samples import SampleSequence
from datastream.stream.step import Step
from datastream.train.config import TrainConfig
from datastream.train.ranks import Ranks
from datastream.train.steps import run_stream, steps_of
from datastream.train.trainer import Role, Trainer
from datastream.train.updates import Updates


class Feed(ABC):
    """Yields a run's steps, each with facts for its line of metrics. Every rank makes the same calls, in this order."""

    is_online = False
    """Whether workers wait for each version of the weights, and have their own tokenizer."""
    versions_in_use = 0
    """How many of the newest published versions a worker may still read."""

    @abstractmethod
    def seek(self, position: dict[str, Any]) -> None:
        """Go on from what `position` has returned, or refuse it."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the count of steps in the whole run."""

    @abstractmethod
    def prepare(self, trainer: Trainer, models: Mapping[Role, Any], tokenizer: Any) -> None:
        """Learn of the models. Nothing outside the process may change yet."""

    @abstractmethod
    def describe(self) -> Iterator[str]:
        """Yield what it has decided, a line for each thing."""

    def start(self, check_stop: Callable[[], None]) -> None:  # noqa: B027
        """The run has passed its checks. A feed that waits calls `check_stop` now and then, which raises to stop it."""

    @abstractmethod
    def __iter__(self) -> Iterator[tuple[Step, dict[str, Any]]]: ...

    def trained(self, step: Step) -> None:  # noqa: B027
        """Learn of the last step as it was trained, with the channels that the run has added."""

    def take_back(self, error: TrainingError) -> bool:
        """Tell whether the last step, which has failed and changed nothing, comes again without its cause."""
        return False

    @abstractmethod
    def position(self) -> dict[str, Any]:
        """Return the place after the last step, as JSON."""

    def release(self, steps: int) -> None:  # noqa: B027
        """Forget the first `steps` steps, which no resumed run will ask for. Only the first rank calls it."""

    def finish(self) -> None:  # noqa: B027
        """The run has taken its last step."""


class DatasetFeed(Feed):
    def __init__(
        self, data: SampleSequence, config: TrainConfig, objective: Objective, updates: Updates, ranks: Ranks
    ) -> None:
        self._config, self._objective, self._ranks = config, objective, ranks
        self._makes_advantages = updates.makes_advantages(data)
        self._remakes_steps = updates.remakes_steps(data)
        cuts_samples = config.overlong in ("truncate", "split") or config.fill
        if self._remakes_steps and (len(data.sources) > 1 or cuts_samples):
            work = "a critic" if config.critic else "computing advantages or old_log_probs, or reusing a step,"
            raise ConfigError(
                f"{work} needs whole episodes of one dataset. "
                "Join your datasets with `datastream select`, and do not truncate, split or fill."
            )
        self._stream = run_stream(
            data,
            config,
            objective,
            parallel=ranks.parallel,
            filter_zero_advantages=updates.filters,
            keep_groups=(config.keep_groups or self._makes_advantages) and "step",
        )
        self._plan(can_share=True)

    def _plan(self, *, can_share: bool) -> None:
        self._can_share = can_share
        self._steps = steps_of(self._stream, self._config, self._objective, can_share, on_use=self._remakes_steps)
        self._loader = self._steps.loader(self._config.num_workers)

    def seek(self, position: dict[str, Any]) -> None:
        if "queue_step" in position:
            raise ConfigError("the checkpoint is of a run on a queue, but the data is now a dataset.")
        # The trainer filters only where that leaves the gradient as it is, so a run may go on with or without.
        filters = self._steps.planner.options.filter_zero_advantages
        self._loader.load_state_dict(position | {"filter_zero_advantages": filters})

    def __len__(self) -> int:
        return len(self._loader)

    def prepare(self, trainer: Trainer, models: Mapping[Role, Any], tokenizer: Any) -> None:
        if not trainer.can_share or trainer.config.default_max_tokens:
            position = self.position()
            self._config = msgspec.structs.replace(self._config, default_max_tokens=trainer.config.default_max_tokens)
            self._plan(can_share=trainer.can_share)
            self.seek(position)

    def describe(self) -> Iterator[str]:
        why = "the model cannot share prefixes under this backend"
        if self._config.fixed_shape:
            why = "every micro-batch has the same shape"
        elif self._can_share:
            why = f"the first steps have {self._steps.sharing_gain():.2f} times as many tokens packed as in a tree"
        yield f"layout: {self._steps.layout} ({why})"
        tokens = self._config.step_tokens
        size = f"up to {tokens:,} tokens in whole" if tokens else self._config.batch_size
        if self._makes_advantages:
            yield f"a step: {size} groups, whose advantages are computed from their rewards"
        elif self._steps.planner.options.keep_groups:
            yield f"a step: {size} groups"
        for step in self._steps.planner.sources.changes:
            if step >= len(self):
                yield f"the mix of step {step:,} is not reached, as the run has {len(self):,} steps"

    def __iter__(self) -> Iterator[tuple[Step, dict[str, Any]]]:
        logs_rewards = self._ranks.is_first and (self._remakes_steps or self._objective.kind in ("policy", "own"))
        for step in self._loader:
            rewards = Outcomes.of(step.samples).measures(self._config.reward_key) if logs_rewards else {}
            yield step, {"epoch": step.epoch} | rewards

    def position(self) -> dict[str, Any]:
        return self._loader.state_dict()
