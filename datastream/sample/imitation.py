"""Telling whether imitating every sample, as plain fine-tuning does, would also teach answers that are marked bad."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.sample.ids import Ids
from datastream.sample.records import UNTRAINED_STATUSES, decode_metadata
from datastream.sample.samples import SampleSequence
from datastream.sample.scopes import all_scopes, own_chunks


def imitation_problem(samples: SampleSequence) -> str | None:
    """Return a clause that names the rejected answers, or a group whose rewards differ. It reads no token."""
    ids, parts, rejected = Ids(), [np.empty(0)], 0
    for chunk in own_chunks(samples):
        is_trained = pc.invert(pc.is_in(chunk.batch["status"], pa.array(UNTRAINED_STATUSES)))
        ids.add(chunk.batch)
        parts.append(np.where(is_trained.to_numpy(zero_copy_only=False), comparable_rewards(chunk.batch), np.nan))
        rejected += _count_rejected(chunk.batch["metadata"].filter(is_trained))
    if rejected:
        return f"{rejected:,} of {len(samples):,} samples are rejected answers"
    rewards = np.concatenate(parts)
    if np.isnan(rewards).all():
        return None
    low, high = reward_ranges(ids.grouping(all_scopes(samples)).group, rewards)
    differing = np.flatnonzero((low < high) & ~are_equal_rewards(low, high))
    if len(differing) == 0:
        return None
    first = int(differing[0])
    return f"the rewards differ within the group {ids.column('group_id')[first].as_py()!r:.80} (sample {first})"


def _count_rejected(metadata: pa.StringArray) -> int:
    marked = pc.value_counts(metadata.filter(pc.match_substring(metadata, '"rejected"')))
    count = 0
    for text, repeats in zip(*(part.to_pylist() for part in marked.flatten()), strict=True):
        value = decode_metadata(text)
        if isinstance(value, dict) and value.get("rejected") is True:
            count += repeats
    return count


def comparable_rewards(batch: pa.RecordBatch) -> NDArray[np.float64]:
    """Return NaN for a missing reward. Named parts are mixed into one number, which is equal where they all are."""
    rewards = np.array(batch["reward"].to_numpy(zero_copy_only=False), np.float64)
    column = batch["reward_parts"]
    if column.null_count < len(batch):
        names, values = column.flatten().flatten()
        names = names.dictionary_encode()
        factors = np.array([1 + zlib.crc32(name.encode()) / 2**32 for name in names.dictionary.to_pylist()])
        counts = column.value_lengths().fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(batch)), counts)
        mixed = np.bincount(rows, values.to_numpy() * factors[names.indices.to_numpy()], len(batch))
        rewards = np.where(counts > 0, mixed, rewards)
    return rewards


def reward_ranges(
    group: NDArray[np.int64], rewards: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each group's lowest and highest reward, at the place of its first sample."""
    low, high = np.full(len(group), np.inf), np.full(len(group), -np.inf)
    np.fmin.at(low, group, rewards)
    np.fmax.at(high, group, rewards)
    return low, high


def are_equal_rewards(low: NDArray[np.float64], high: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Rewards such as 0.1 + 0.2 and 0.3 differ only by rounding."""
    return np.isclose(low, high, rtol=1e-9, atol=1e-12)
