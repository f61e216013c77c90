"""Group-relative advantages, and the filter for samples whose advantages are all zero."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.rollout.checks import NO_GROUP, check_not_scattered
from datastream.rollout.groups import EndedRollout, Rollout, find_groups, grouping_of
from datastream.sample.channel import ADVANTAGES, LOSS_MASK, merge_channels
from datastream.sample.chunk import Chunk, Column
from datastream.sample.records import UNTRAINED_STATUSES, reward_value
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples, with_column, with_records
from datastream.sample.scopes import own_chunks
from datastream.sample.values import naming_sample

_FLOAT64_ROUNDING = 1e-12
_FLOAT32_ROUNDING = 2.0**-22


def group_advantages(
    samples: Iterable[Sample], *, normalize: bool = True, reward_key: str | None = None, overwrite: bool = False
) -> Samples:
    """Return the samples with GRPO's `advantages`. A target gets its rollout's reward less its group's mean.

    A rollout counts once, with the status of its last sample and the last reward that it has. An aborted, failed or
    pending one stays out of the baseline, and its advantages are zero. A sample with neither a group nor a reward is
    supervised data, and is left as it is.

    Args:
        samples: Whole groups. Pass `Samples` if they have user channels.
        normalize: Divides by the group's standard deviation: the root of the mean squared difference from the mean.
        reward_key: The part to use of a reward that is a dictionary.
        overwrite: Also replaces the advantages that a sample already has.
    """
    samples = Samples(samples)
    wanted = [True] * len(samples) if overwrite else _lacks_advantages(samples)
    values: list[float | None] = [None] * len(samples)
    statuses = [status for chunk in own_chunks(samples) for status in chunk.batch["status"].to_pylist()]
    groups = find_groups(samples)
    compared = [one.rows[0] for one, *others in groups if not others and one.reward is not None and wanted[one.rows[0]]]
    if len(compared) > 1:
        check_not_scattered(samples, grouping_of(samples), np.array(compared))
    for group in groups:
        if any(wanted[row] for rollout in group for row in rollout.rows):
            for row, value in _advantage_by_row(group, wanted, normalize, reward_key).items():
                values[row] = value
        for rollout in group:
            if rollout.status in UNTRAINED_STATUSES:
                for row in rollout.rows:
                    statuses[row] = rollout.status
    return with_advantages(with_records(samples, status=statuses), values, overwrite=overwrite)


def rollout_advantages(group: Sequence[EndedRollout], normalize: bool, reward_key: str | None) -> list[float]:
    """Return the advantage of each rollout of one group, or raise a `SampleError` if one lacks its reward."""
    scored = [place for place, rollout in enumerate(group) if rollout.status not in UNTRAINED_STATUSES]
    values = np.zeros(len(group))
    if scored:
        values[scored] = _centred(
            np.array([reward_value(group[place].reward, reward_key) for place in scored]), normalize
        )
    return list(values.tolist())


def with_advantages(samples: Samples, values: Sequence[float | None], *, overwrite: bool = False) -> Samples:
    """Return the samples with one value each as their advantages, wherever the mask is 1. None changes nothing."""
    channels, batches = merge_channels(samples.channels, [ADVANTAGES]), []
    for chunk, start in zip(own_chunks(samples), samples.chunk_starts.tolist(), strict=False):
        own = np.array(values[start : start + len(chunk)], np.float64)  # None becomes NaN
        too_large = np.abs(own) > np.finfo(np.float32).max
        if too_large.any():
            raise SampleError(
                f"sample {start + too_large.argmax()}: its advantage is too large for float32. Scale the rewards down."
            )
        batches.append(with_column(chunk.batch, channels, ADVANTAGES, _advantage_column(chunk, own, overwrite)))
    indices = np.arange(len(samples))
    scopes, records = samples.scopes(indices), samples.record_refs(indices)
    return Samples.from_checked(batches, channels, scopes, samples.facts, samples.scope_names, records)


def _advantage_column(chunk: Chunk, values: NDArray[np.float64], overwrite: bool) -> Column:
    given, mask = chunk.columns.get(ADVANTAGES.name), chunk.columns.get(LOSS_MASK.name)
    lengths, is_set = chunk.response_lengths, ~np.isnan(values)
    tokens = np.repeat(values.astype(np.float32), lengths)
    if mask is not None:
        is_masked = np.zeros(len(tokens), bool)
        is_masked[np.repeat(mask.is_set, lengths)] = mask.values[mask.offsets[0] : mask.offsets[-1]] == 0
        tokens[is_masked] = 0
    if given is not None:
        is_kept = given.is_set & ~is_set if overwrite else given.is_set
        old = given.values[given.offsets[0] : given.offsets[-1]]
        tokens[np.repeat(is_kept, lengths)] = old[np.repeat(is_kept, np.diff(given.offsets))]
        is_set |= is_kept
    if not is_set.all():
        tokens = tokens[np.repeat(is_set, lengths)]
    return Column(np.append(0, np.cumsum(lengths * is_set)).astype(np.int32), tokens, is_set)


def filter_zero_advantages(samples: Iterable[Sample]) -> Samples:
    """Return the samples that have an advantage other than zero, or no advantages at all.

    A stream over the result counts only these in its denominators. To save the same compute and leave the gradient
    as it is, use `DataStream(filter_zero_advantages=True)` instead.
    """
    samples = Samples(samples)
    return samples.take(np.flatnonzero(samples.sample_index.zero_advantages == 0))


def _lacks_advantages(samples: Samples) -> list[bool]:
    if ADVANTAGES.name not in samples.schema.names:
        return [True] * len(samples)
    return [not is_set for chunk in own_chunks(samples) for is_set in chunk.columns[ADVANTAGES.name].is_set.tolist()]


def _advantage_by_row(group: list[Rollout], wanted: list[bool], normalize: bool, key: str | None) -> dict[int, float]:
    compared = []
    for rollout in group:
        with naming_sample(rollout.rows[-1]):
            if rollout.status in UNTRAINED_STATUSES:
                compared.append(rollout)
            elif rollout.group_id is None:
                if rollout.reward is not None:
                    raise SampleError(NO_GROUP)
            elif rollout.reward is not None or any(wanted[row] for row in rollout.rows):
                reward_value(rollout.reward, key)  # refuses it here, where the sample is named
                compared.append(rollout)
    values = rollout_advantages(compared, normalize, key)
    return {row: value for rollout, value in zip(compared, values, strict=True) for row in rollout.rows}


def _centred(rewards: NDArray[np.float64], normalize: bool) -> NDArray[np.float64]:
    # The floor of 1 covers sums that cancel, such as 0.1 + 0.2 - 0.3 beside 0.
    size = np.abs(rewards).max()
    noise = _FLOAT64_ROUNDING * max(size, 1)
    # Rewards that were summed in float32 carry its rounding. Whole numbers are exact in any type.
    fractions = rewards[rewards % 1 != 0]
    from_float32 = (fractions.astype(np.float32) == fractions).any()
    if np.ptp(rewards) <= max(noise, _FLOAT32_ROUNDING * size * from_float32):
        return np.zeros(len(rewards))
    centred: NDArray[np.float64] = rewards - rewards.mean()
    deviation = (centred / size).std() * size  # scaled, so that no square overflows
    centred[np.abs(centred) <= noise / 2] = 0
    return centred / deviation if normalize else centred
