"""Noticing that the inference engine's log-probs are not the trainer's, on rollouts of the very same weights."""

import numpy as np

from datastream.errors import TrainingError
from datastream.sample.targets import sample_targets
from datastream.train.config import TrainConfig
from datastream.train.ranks import Ranks
from datastream.train.trainer import Role, Trainer
from datastream.wire import QueueStep

# The measurement takes a forward pass of its own, so it stops at any of these.
_MOST_SAMPLES, _MOST_TARGETS, _MOST_TOKENS = 64, 2048, 16_384
_STEPS_IN_A_ROW = 3


class SamplerGapWatch:
    def __init__(self, config: TrainConfig, trainer: Trainer, ranks: Ranks) -> None:
        self._config, self._trainer, self._ranks = config, trainer, ranks
        self._recent: dict[int, float] = {}
        """The gaps of the last steps that had one. A step that comes again counts once."""

    def measure(self, number: int, step: QueueStep, rows: list[int]) -> dict[str, float]:
        """Return the metric for some rows that the trainer's present weights have sampled, or stop the run."""
        gap = self._gap(step, rows)
        if gap is None:
            return {}
        self._recent = dict(list((self._recent | {number: gap}).items())[-_STEPS_IN_A_ROW:])
        limit = self._config.max_sampler_gap
        is_decisive = len(self._recent) in (1, _STEPS_IN_A_ROW)
        if is_decisive and min(self._recent.values()) > limit and self._config.loss.correction == "none":
            raise TrainingError(
                f"at step {number}, the rollouts' log-probs differ from the trainer's by {gap:.2f} on average, though "
                "both should come from the same weights. Check that the inference engine has loaded them, runs at "
                f"temperature {self._config.temperature:g}, and returns log-probs from after the temperature. vLLM "
                "does that with --logprobs-mode processed_logprobs. If such a gap is expected, raise "
                f"--max-sampler-gap from {limit:g}."
            )
        return {"sampler_gap": gap}

    def _gap(self, step: QueueStep, rows: list[int]) -> float | None:
        index = step.sample_index
        chosen = np.array([row for row in rows if index.targets[row]][:_MOST_SAMPLES], np.int64)
        targets, lengths = index.targets[chosen], index.length[chosen]
        chosen = chosen[(targets.cumsum() - targets < _MOST_TARGETS) & (lengths.cumsum() - lengths < _MOST_TOKENS)]
        if not len(chosen) or "rollout_log_probs" not in step.schema.names:
            return None
        with self._ranks.together():
            samples = step.take(chosen) if self._ranks.is_first else None
        samples = self._ranks.broadcast(samples)
        assert samples is not None
        gaps = [
            np.abs(own.numpy() - sample.rollout_log_probs)[sample_targets(sample)]
            for sample, own in zip(samples, self._trainer.per_token_logps(Role.ACTOR, samples), strict=True)
            if sample.rollout_log_probs is not None
        ]
        gap = float(np.concatenate(gaps).mean(dtype=np.float64)) if gaps else np.nan
        return gap if np.isfinite(gap) else None  # a model that has diverged is for the update to report
