"""Merging the turns of one episode, so that the tokens which they share are computed once."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from datastream.errors import SampleError
from datastream.rollout.episode import TurnJoiner
from datastream.sample.channel import BUILT_IN, SAMPLING_IDS, Channel, merge_channels
from datastream.sample.ragged import Ragged
from datastream.sample.sample import Sample
from datastream.sample.samples import SampleSequence
from datastream.sample.values import naming_sample


def merge_turns(turns: Iterable[Sample], *, channels: Iterable[Channel] = ()) -> list[Sample]:
    """Return the turns of one episode as few samples as possible, with the same targets in the same contexts.

    A turn joins an earlier one that completed and lies wholly in its prompt, also if other calls came between them.
    Otherwise it starts a new sample of the same rollout. A sample's status, reward and adapter are those of its last
    turn, and the samples are in the order of their last turns. Turns without a `rollout_id` are refused if they look
    like several episodes.

    Args:
        turns: One sample for each call of the model, in order. Its tokens are that call's prompt and response,
            and its images are all of those in them.
        channels: Declares user channels, unless `turns` is a `Samples`. One that is not declared has the fill 0.
    """
    declared = merge_channels(BUILT_IN.values(), channels, turns.channels if isinstance(turns, SampleSequence) else ())
    turns = list(turns)
    for number, turn in enumerate(turns):
        if not isinstance(turn, Sample):
            raise SampleError(f"turn {number} is a {type(turn).__name__}, not a Sample.")
    _only("adapter", [turn.adapter.tenant if turn.adapter else None for turn in turns])
    ids: dict[str, Any] = {
        name: _only(name, [getattr(turn, name) for turn in turns if getattr(turn, name) is not None])
        for name in ("group_id", "rollout_id")
    }
    episode = TurnJoiner([*declared, *_undeclared_channels(turns, declared)])
    for number, turn in enumerate(turns):
        with naming_sample(number):
            episode.add(turn.tokens, turn, turn.images)
    # The turns may have come from several scopes, but the samples are one rollout.
    samples = episode.samples(**ids, lineage=turns[0].lineage if turns else None)
    if ids["rollout_id"] is None:
        _check_is_one_episode(turns, samples)
    return samples


def _check_is_one_episode(turns: list[Sample], samples: list[Sample]) -> None:
    """As one rollout, two episodes would share a reward, and their group would have nothing to compare."""
    rewards = _distinct_rewards(samples)
    prompts = {
        (sample.tokens[: len(sample.tokens) - sample.response_length].tobytes(), *sample.images) for sample in samples
    }
    if 1 < len(rewards) == len(_distinct_rewards(turns)):  # or else each call has a reward of its own
        sign = "end with different rewards"
    elif len(prompts) < len(samples) and (rewards or samples[0].group_id is not None):
        sign = "answer the same prompt twice"
    else:
        return
    raise SampleError(
        f"the turns {sign}, so they look like those of several episodes. Merge each episode by itself. If they are "
        "one, give its turns a rollout_id."
    )


def _distinct_rewards(samples: list[Sample]) -> set[str]:
    return {repr(sample.reward) for sample in samples if sample.reward is not None}


def _only(name: str, values: Sequence[str | None]) -> str | None:
    distinct = list(dict.fromkeys(values))
    if len(distinct) > 1:
        raise SampleError(
            f"one turn has the {name} {distinct[0]!r} and another has {distinct[1]!r}. Merge each episode by itself."
        )
    return distinct[0] if distinct else None


def _undeclared_channels(turns: list[Sample], declared: Iterable[Channel]) -> Iterable[Channel]:
    for name in sorted({name for turn in turns for name in turn.channels} - {channel.name for channel in declared}):
        given = [(turn.channels[name], turn) for turn in turns if name in turn.channels]
        if name == SAMPLING_IDS.name:
            yield SAMPLING_IDS
            continue
        dtype = np.result_type(*{values.dtype for values, _ in given})
        is_ragged = any(isinstance(values, Ragged) for values, _ in given)
        shape = (None,) if is_ragged else max((values for values, _ in given), key=len).shape[1:]
        covers_response = all(len(values) == turn.response_length for values, turn in given)
        yield Channel(name, dtype, shape, span="response" if covers_response else "tokens")
