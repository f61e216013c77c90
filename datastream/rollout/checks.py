"""Whether advantages can be computed from some rewards. It makes no Python object for a sample."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.errors import SampleError
from datastream.sample.ids import Grouping, Ids, Numbers
from datastream.sample.records import UNTRAINED_STATUSES, reward_value
from datastream.sample.samples import SampleSequence
from datastream.sample.values import naming_sample

NO_GROUP = "it has a reward but no group_id. Give the answers to one prompt the same id."


def check_rewards(samples: SampleSequence, reward_key: str | None) -> None:
    """Refuse samples that have no advantages, unless `group_advantages` can give every one of them its own."""
    if not samples:
        return
    index = samples.sample_index
    parts = [_row_facts(batch, reward_key) for batch in _record_batches(samples)]
    is_finished, has_group, has_reward, is_usable = map(np.concatenate, zip(*parts, strict=True))
    firsts = np.flatnonzero(index.rollout == np.arange(len(samples)))
    ends = _last_rows(index.rollout, np.ones(len(samples), bool))[firsts]
    rewarded = _last_rows(index.rollout, has_reward)[firsts]
    is_bad = is_finished[ends] & ~(has_group[firsts] & (rewarded >= 0) & is_usable[rewarded])
    if is_bad.any():
        place = int(is_bad.argmax())
        reward = samples[rewarded[place]].reward if rewarded[place] >= 0 else None
        with naming_sample(int(ends[place])):
            _refuse(bool(has_group[firsts[place]]), reward, reward_key)
    check_not_scattered(samples, Grouping(index.rollout, index.group), firsts[(rewarded >= 0) & has_group[firsts]])


def _refuse(has_group: bool, reward: float | dict[str, float] | None, reward_key: str | None) -> None:
    if has_group:
        reward_value(reward, reward_key)
    elif reward is not None:
        raise SampleError(NO_GROUP)
    else:
        raise SampleError(
            "the loss needs the channel advantages, but no sample sets it, and this one has no reward and group_id "
            "to compute them from."
        )


def check_not_scattered(samples: SampleSequence, grouping: Grouping, firsts: Numbers) -> None:
    """Refuse rollouts that look like one group which was written or sent a rollout at a time.

    Args:
        firsts: The first sample of each rollout that is to be compared with others, in order.
    """
    sizes = np.bincount(grouping.group[grouping.rollout == np.arange(len(samples))], minlength=len(samples))
    alone = firsts[sizes[grouping.group[firsts]] == 1]
    if len(alone) < 2:
        return
    own_rows = np.split(samples.locate(alone)[1], alone.searchsorted(samples.chunk_starts[1:-1]))
    names = ["rollout_id", "group_id", "adapter"]
    ids = Ids(batch.select(names).take(rows) for batch, rows in zip(_record_batches(samples), own_rows, strict=True))
    earliest = ids.grouping_within(np.arange(len(alone)), ids.spaces(None)).group
    is_repeat = earliest != np.arange(len(alone))
    if is_repeat.any():
        place = int(is_repeat.argmax())
        raise SampleError(
            f"samples {alone[earliest[place]]} and {alone[place]} both have the group_id "
            f"{ids.column('group_id')[place].as_py()!r:.80}, but come from different writes, puts or Samples. So each "
            "is a group of one rollout, whose advantage is zero. If equal ids are meant to be one group, use "
            "Samples(samples).regroup()."
        )


def _record_batches(samples: SampleSequence) -> Iterator[pa.RecordBatch]:
    """Yield the chunks without reading a channel, not even to check it."""
    for number in range(len(samples.chunk_starts) - 1):
        yield samples.chunk_with(number, np.empty(0, np.int64)).batch


def _row_facts(batch: pa.RecordBatch, reward_key: str | None) -> list[NDArray[Any]]:
    """Tell for each row whether it has finished, has a group, has a reward, and has one that `reward_value` takes."""
    parts, has_number = batch["reward_parts"], batch["reward"].is_valid()
    is_usable = np.array(has_number)
    if parts.null_count < len(parts):
        owners = pc.list_parent_indices(parts).to_numpy()
        is_named = pc.equal(parts.flatten().field("name"), pa.scalar(reward_key, pa.string())).fill_null(False)
        is_usable[owners[np.array(is_named)]] = True
        if not reward_key:
            is_usable |= np.bincount(owners, minlength=len(batch)) == 1
    is_finished = pc.invert(pc.is_in(batch["status"], pa.array(UNTRAINED_STATUSES)))
    return [
        *map(np.array, (is_finished, batch["group_id"].is_valid(), pc.or_(has_number, parts.is_valid()))),
        is_usable,
    ]


def _last_rows(rollouts: Numbers, among: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Return, at each rollout's first row, the last of its rows among some, or -1."""
    last, rows = np.full(len(rollouts), -1, np.int32), np.flatnonzero(among).astype(np.int32)
    np.maximum.at(last, rollouts[rows], rows)
    return last
