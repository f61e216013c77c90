"""A run's held-out sets."""

from collections.abc import Mapping

from datastream.losses.objective import Objective
from datastream.sample.samples import SampleSequence
from datastream.stream.sequence import Steps
from datastream.train import validate
from datastream.train.config import TrainConfig
from datastream.train.steps import CROSS_ENTROPY, run_stream, steps_of
from datastream.train.trainer import Trainer


class Evaluation:
    """Measures cross-entropy on each set. A preference loss measures itself, on each set that has rewards."""

    def __init__(self, sets: Mapping[str, SampleSequence], config: TrainConfig, objective: Objective) -> None:
        self._sets, self._config = sets, config
        self._objectives = dict.fromkeys(sets, CROSS_ENTROPY)
        for name, samples in sets.items():
            if objective.kind == "preference" and (samples.is_remote or _has_rewards(samples)):
                validate.refuse_problems(samples, objective, None, config)
                self._objectives[name] = objective
        self._steps: dict[str, Steps] = {}

    def plan(self, trainer: Trainer) -> None:
        once = {"num_steps": None, "epochs": 1, "parallel": trainer.parallel}
        for name, objective in self._objectives.items():
            shuffles = objective.needs_mismatched  # neighbours in a file often answer the same prompt
            described = f"evaluation data {name}"
            stream = run_stream(self._sets[name], self._config, objective, described, shuffle=shuffles, **once)
            self._steps[name] = steps_of(stream, trainer.config, objective, trainer.can_share)

    def measure(self, trainer: Trainer, prefix: str = "") -> dict[str, float]:
        found: dict[str, float] = {}
        for name, steps in self._steps.items():
            is_plain = self._objectives[name] is CROSS_ENTROPY
            measures = {"loss": trainer.evaluate(steps)} if is_plain else trainer.measure(steps)
            suffix = f"/{name}" if len(self._steps) > 1 else ""
            found |= {f"{prefix}eval_{key}{suffix}": value for key, value in measures.items()}
        return found


def _has_rewards(samples: SampleSequence) -> bool:
    return any(chunk.batch["reward"].null_count < len(chunk) for chunk in samples.chunks())
