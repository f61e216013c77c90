"""What every export starts from: samples with nothing left implicit, since no other system shares our defaults."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.interop.differences import LostSignal, lost_in
from datastream.rollout.groups import grouping_of
from datastream.sample.channel import ADVANTAGES, LOSS_MASK, LOSS_WEIGHTS, SAMPLING_IDS, Channel, merge_channels
from datastream.sample.records import UNTRAINED_STATUSES, reward_value
from datastream.sample.sample import Sample, covered_length, set_channels
from datastream.sample.samples import Samples, SampleSequence
from datastream.sample.targets import first_possible_target, sample_targets
from datastream.sample.values import naming_sample
from datastream.store.mixture import as_samples


class ExportRow(NamedTuple):
    """A sample whose channels have a value for each token, and whose mask is 1 exactly on its targets."""

    sample: Sample
    prompt_length: int
    """At least 1: nothing predicts the first token."""
    values: dict[str, NDArray[Any]]
    rollout: int
    """The number of its rollout's first sample."""
    group: int
    """The number of its group's first sample."""

    def covered(self, channel: Channel) -> NDArray[Any]:
        return self.values[channel.name][self.prompt_length if channel.span == "response" else 0 :]

    def on_targets(self, name: str) -> NDArray[Any]:
        return np.asarray(self.values[name][self.values[LOSS_MASK.name] == 1])

    @property
    def has_targets(self) -> bool:
        return bool(self.values[LOSS_MASK.name].any())

    @property
    def is_weighted(self) -> bool:
        return LOSS_WEIGHTS.name in self.values and bool((self.on_targets(LOSS_WEIGHTS.name) != 1).any())

    @property
    def is_rejected(self) -> bool:
        return isinstance(self.sample.metadata, dict) and self.sample.metadata.get("rejected") is True


def export_rows(data: Any) -> tuple[list[ExportRow], list[Channel]]:
    """Return the samples, and the channels that they all have now: the mask, and each that any of them sets."""
    samples = Samples(as_samples(data))
    with_images = samples.image_spans().sample
    if len(with_images):
        raise SampleError(f"sample {with_images[0]} has images, which would be lost. Use `datastream export --labels`.")
    channels = list(merge_channels([LOSS_MASK], (c for c in samples.channels if c.name in samples.schema.names)))
    rollouts, groups = (numbers.tolist() for numbers in grouping_of(samples))
    rows = []
    for number, sample in enumerate(samples):
        with naming_sample(number):
            prompt_length = int(first_possible_target(len(sample.tokens) - sample.response_length))
            rows.append(ExportRow(sample, prompt_length, _values(sample, channels), rollouts[number], groups[number]))
    return rows, channels


def _values(sample: Sample, channels: list[Channel]) -> dict[str, NDArray[Any]]:
    given, length = set_channels(sample), len(sample.tokens)
    values = {}
    for channel in channels:
        values[channel.name] = row = channel.filled(length)
        own = given.get(channel.name, channel.default)
        start = length - covered_length(channel, length, sample.response_length)
        if own is not None and channel.is_ragged:
            values[channel.name] = np.concatenate([row[:start], own])
        elif own is not None:
            row[start:] = own
    values[LOSS_MASK.name][length - sample.response_length :] = sample_targets(sample)
    for channel in channels:
        is_missing = channel.default is None and channel.name not in given and channel != SAMPLING_IDS
        if is_missing and values[LOSS_MASK.name].any():
            raise SampleError(f"{channel.name} is unset, but other samples set it. Set it, or export them separately.")
    return values


def rewards_of(rows: list[ExportRow], key: str | None) -> list[float] | None:
    """Return each sample's reward, or else its rollout's. The result is None if no sample has one."""
    last = {row.rollout: row.sample.reward for row in rows if row.sample.reward is not None}
    if not last:
        return None
    rewards = []
    for number, row in enumerate(rows):
        reward = last.get(row.rollout) if row.sample.reward is None else row.sample.reward
        is_unscored = reward is None and row.sample.status in UNTRAINED_STATUSES
        with naming_sample(number):
            rewards.append(0.0 if is_unscored else reward_value(reward, key))
    return rewards


def lost_shares(data: Any) -> Iterator[LostSignal]:
    if isinstance(data, SampleSequence) and data.weights is not None:
        yield LostSignal("shares", "an export has each sample of each of the mixture's sources once.")


def lost_channel(rows: list[ExportRow], name: str, system: str) -> Iterator[LostSignal]:
    """Yield the loss of a channel that `system` does not read, if some target has a value in it."""
    flags = (name in row.values and row.has_targets for row in rows)
    return lost_in(name, flags, f"have {name}, which {system} does not read.")


def lost_weights(rows: list[ExportRow], system: str) -> Iterator[LostSignal]:
    weighted = (row.is_weighted for row in rows)
    return lost_in(LOSS_WEIGHTS.name, weighted, f"have loss_weights, which {system}'s own losses do not read.")


def lost_by_imitation(rows: list[ExportRow], loss: str) -> Iterator[LostSignal]:
    """Yield what a loss that imitates every answer ignores: which answers are the bad ones."""
    yield from lost_channel(rows, ADVANTAGES.name, loss)
    scored = [row for row in rows if row.has_targets and row.sample.reward is not None]
    last = {row.rollout: row for row in scored}.values()
    any_reward = {row.group: row.sample.reward for row in last}
    ranked = {row.group for row in last if row.sample.reward != any_reward[row.group]}
    yield from lost_in(
        "rewards",
        (row.is_rejected or row.group in ranked for row in rows),
        f"are ranked answers, and {loss} imitates the worse as much as the better.",
    )
