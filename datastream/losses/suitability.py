"""Whether data suits a loss. A step's guards and the checks of a whole dataset both ask here."""

from collections.abc import Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, SampleError
from datastream.losses.objective import Objective
from datastream.losses.preference import PAIR
from datastream.losses.tokens import REFERENCE, TEACHER, TEACHER_IDS
from datastream.sample.imitation import imitation_problem
from datastream.sample.samples import SampleSequence

_TO_IMITATE = "To imitate every answer all the same, name the loss: --loss cross_entropy."
# The channels that are there only to be trained on, and what reads each.
_READERS = {
    "advantages": "--loss ppo, gspo, cispo or importance_sampling",
    TEACHER: "--loss distillation, or --distill-coef with an RL loss",
    TEACHER_IDS: "--loss topk_distillation",
}


def check_signal_is_used(objective: Objective, present: Container[str]) -> None:
    """Refuse advantages or a teacher's scores that a built-in loss would pass over. Naming cross-entropy means it."""
    if objective.kind == "own" or objective.config.name == "cross_entropy":
        return
    has_teacher = objective.reads(TEACHER) or objective.reads(TEACHER_IDS)
    for channel, readers in _READERS.items():
        is_used = objective.reads(channel) if channel == "advantages" else has_teacher
        if channel not in present or is_used or channel in objective.config.ignore:
            continue
        if objective.name == "distillation":
            readers += " with --distill-coef, which trains on both"
        way_out = f"To leave it unused, pass --ignore-channel {channel}, which is ignore in a LossConfig."
        raise ConfigError(
            f"the data has the channel {channel}, which {objective.name} would ignore. Use {readers}. "
            + (_TO_IMITATE if objective.config.name is None else way_out)
        )


def check_temperatures(samples: SampleSequence, objective: Objective, temperature: float) -> None:
    """Refuse stored log-probs that the loss would set against the model's at another temperature."""
    for channel, scorers in samples.scorers.items():
        if not objective.reads(channel) or channel in objective.supplied:
            continue
        for scorer in scorers:
            if scorer.temperature != temperature:
                raise ConfigError(
                    f"the data's {channel} were computed at temperature {scorer.temperature:g}, but the model runs at "
                    f"{temperature:g}, so they would differ even for the same model. Train at that temperature, or "
                    f"score the data again with --temperature {temperature:g}."
                )


def check_imitation(samples: SampleSequence) -> None:
    """Refuse data in which some answers are known to be bad, for a run that names no loss."""
    problem = imitation_problem(samples)
    if problem:
        raise ConfigError(
            f"{problem}, and the default loss would teach the model to give the bad answers too. Use --loss dpo, simpo "
            f"or kto for preferences, or --loss ppo for rewards. {_TO_IMITATE}"
        )


def check_preferences(
    samples: SampleSequence,
    objective: Objective,
    numbers: NDArray[np.int64] | range,
    rollouts: NDArray[np.int64],
    groups: NDArray[np.int64],
    is_cut: NDArray[np.bool_],
) -> None:
    """Refuse the first group that a preference loss cannot take.

    Args:
        numbers: What to call each sample.
        rollouts: A number for each sample's rollout, as `groups` has one for its group.
    """
    rewards, has_reference = _rewards_and_references(samples)
    targets = samples.sample_index.targets

    def refuse(is_wrong: NDArray[np.bool_], problem: str) -> None:
        if not is_wrong.any():
            return
        place, count = int(is_wrong.argmax()), len(np.unique(groups[is_wrong]))
        name, sample = samples[place].group_id, f"sample {numbers[place]}"
        group = f"{sample}, which has no group_id," if name is None else f"the group {name!r} ({sample})"
        others = f" {count:,} groups have this problem." if count > 1 else ""
        raise SampleError(f"{group} {problem}.{others}")

    def sums(values: NDArray[Any], owners: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.asarray(np.bincount(owners, values)[owners])

    ones, zeros, given = (sums(kind, rollouts) for kind in (rewards == 1, rewards == 0, ~np.isnan(rewards)))
    is_labelled, is_trained = (given > 0) & (np.maximum(ones, zeros) == given), sums(targets, rollouts) > 0
    hint = "Convert the data with --preference both"
    if objective.unit == "group":
        is_first = np.zeros(len(samples), bool)
        is_first[np.unique(rollouts, return_index=True)[1]] = True
        is_answer = is_first & is_labelled & is_trained
        is_pair = (sums(is_answer & (ones > 0), groups) == 1) & (sums(is_answer & (zeros > 0), groups) == 1)
        refuse(~is_pair | (sums(is_first, groups) != 2), f"is not a preference pair: {PAIR}. {hint}")
    refuse(is_trained & ~is_labelled, f"needs one reward for each answer: 1 if it is preferred, and 0 if not. {hint}")
    refuse(is_cut, "has an answer that max_length cuts, but a preference loss needs all of it. Use overlong 'drop'")
    if objective.reads(REFERENCE) and REFERENCE not in objective.supplied:
        if objective.needs_mismatched:
            raise ConfigError(f"{objective.name} scores answers behind other prompts, so it needs a reference model.")
        problem = f"has no {REFERENCE}, and there is no reference model. Give one, or run `datastream score`"
        refuse(~has_reference & (targets > 0), problem)


def _rewards_and_references(samples: SampleSequence) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    rewards, has_reference = [], []
    for chunk in samples.chunks():
        rewards.append(chunk.batch["reward"].to_numpy(zero_copy_only=False))
        stored = chunk.columns.get(REFERENCE)
        has_reference.append(np.zeros(len(chunk), bool) if stored is None else stored.is_set)
    return np.concatenate(rewards), np.concatenate(has_reference)
