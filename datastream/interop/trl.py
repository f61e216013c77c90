"""To and from the tokenized `datasets` rows that TRL's trainers take."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import SampleError, check_choice
from datastream.interop.differences import LostSignal, about_samples, lost_in, refuse_losses, warn
from datastream.interop.outgoing import (
    ExportRow,
    export_rows,
    lost_by_imitation,
    lost_channel,
    lost_shares,
    lost_weights,
    rewards_of,
)
from datastream.sample.channel import ADVANTAGES, LOSS_MASK, TOKENS, Channel
from datastream.sample.chunk import Column
from datastream.sample.records import UNTRAINED_STATUSES
from datastream.sample.samples import Samples
from datastream.sample.values import naming_sample
from datastream.store.importing.hf import IGNORE_INDEX, hf_samples, is_hf_dataset

if TYPE_CHECKING:
    import datasets

__all__ = ["from_trl", "to_trl"]

Trainer = Literal["sft", "reward", "dpo"]

_ROWS_AT_ONCE = 1024
_DEFAULT_MAX_LENGTH = 1024  # of each of these trainers
_FIX = "`datastream convert --preference both` makes pairs."


def to_trl(
    samples: Any, *, trainer: Trainer = "sft", reward_key: str | None = None, may_lose: Iterable[str] = ()
) -> "datasets.Dataset":
    """Return tokenized rows for one of TRL's trainers.

    Args:
        trainer: For `"sft"`, a row is a sample: `input_ids`, unshifted `labels`, and each other channel lined up with
            them. For `"reward"` and `"dpo"`, a row is a group of two samples: `chosen_ids` and `rejected_ids`.
        reward_key: The part of a dictionary reward that ranks a pair.
        may_lose: Names the signal that the trainer may ignore, which is otherwise an error.
    """
    import datasets

    check_choice("trainer", trainer, get_args(Trainer))
    rows, channels = export_rows(samples)
    losses = [*lost_shares(samples), *lost_weights(rows, "TRL"), *lost_channel(rows, "teacher_log_probs", "TRL")]
    if trainer == "sft":
        columns = _sample_columns(rows, channels)
        losses += lost_by_imitation(rows, "TRL's SFTTrainer")
    else:
        pairs = _pairs(rows, reward_key)
        columns = _pair_columns(pairs, trainer)
        losses += _lost_by_ranking(rows, pairs)
    refuse_losses(losses, may_lose)
    too_long = (len(row.sample.tokens) > _DEFAULT_MAX_LENGTH for row in rows)
    fate = "drops their pairs" if trainer == "reward" else "cuts them there"
    advice = "Give its config max_length=None."
    warn(about_samples(too_long, f"have over {_DEFAULT_MAX_LENGTH:,} tokens, and by default TRL {fate}. {advice}"))
    return datasets.Dataset(pa.table(columns))


def _sample_columns(rows: list[ExportRow], channels: list[Channel]) -> dict[str, Any]:
    labels = [np.where(row.values[LOSS_MASK.name], row.sample.tokens, IGNORE_INDEX) for row in rows]
    columns = {"input_ids": _lists([row.sample.tokens for row in rows], TOKENS), "labels": _lists(labels, TOKENS)}
    columns |= {c.name: _lists([row.values[c.name] for row in rows], c) for c in channels if c != LOSS_MASK}
    return columns


def _pairs(rows: list[ExportRow], reward_key: str | None) -> list[list[ExportRow]]:
    """Return the two samples of each group, with the better one first."""
    rewards = rewards_of(rows, reward_key) or [0.0] * len(rows)
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        groups[row.group].append(number)
    pairs = []
    for first, numbers in groups.items():
        pairs.append([rows[number] for number in sorted(numbers, key=rewards.__getitem__, reverse=True)])
        with naming_sample(first):
            _check_pair(pairs[-1], {rewards[number] for number in numbers})
    return pairs


def _pair_columns(pairs: list[list[ExportRow]], trainer: Trainer) -> dict[str, Any]:
    parts = []
    for pair in pairs:
        with naming_sample(pair[0].group):
            parts.append(_answers_and_prompt(*pair) if trainer == "dpo" else [row.sample.tokens for row in pair])
    names = ["chosen_ids", "rejected_ids", "prompt_ids"] if trainer == "dpo" else ["chosen_ids", "rejected_ids"]
    return {name: _lists([own[place] for own in parts], TOKENS) for place, name in enumerate(names)}


def _lost_by_ranking(rows: list[ExportRow], pairs: list[list[ExportRow]]) -> Iterator[LostSignal]:
    """Advantages lose nothing in a pair if all they say is that the chosen answer is the better one."""
    telling = set()
    for chosen, rejected in pairs:
        if ADVANTAGES.name in chosen.values:
            better, worse = (np.unique(row.on_targets(ADVANTAGES.name)) for row in (chosen, rejected))
            if len(better) != 1 or len(worse) != 1 or better[0] <= worse[0]:
                telling.add(chosen.group)
    statement = "have advantages that say more than their rewards, which alone rank a pair."
    return lost_in(ADVANTAGES.name, (row.group in telling for row in rows), statement)


def _check_pair(group: list[ExportRow], rewards: set[float]) -> None:
    rollouts = len({row.rollout for row in group})
    if (len(group), rollouts) != (2, 2):
        raise SampleError(
            f"its group has {len(group)} samples in {rollouts} rollouts, but a pair is two rollouts of one sample "
            f"each. {_FIX}"
        )
    if len(rewards) == 1:
        raise SampleError(f"neither sample of its group has a higher reward than the other. {_FIX}")
    if any(row.sample.status in UNTRAINED_STATUSES for row in group):
        raise SampleError("its group has an aborted or failed sample, which TRL would train on. Leave the pair out.")


def _answers_and_prompt(chosen: ExportRow, rejected: ExportRow) -> list[NDArray[Any]]:
    """An answer is the last run of targets. Earlier ones must be in both samples, where they cancel in DPO."""
    answers, prompts = [], []
    for row in (chosen, rejected):
        if not row.has_targets:
            raise SampleError("its group has a sample with no trained token for DPO to compare. Leave the pair out.")
        mask = row.values[LOSS_MASK.name]
        stop = np.flatnonzero(mask)[-1] + 1
        start = np.flatnonzero(mask[:stop] == 0)[-1] + 1
        answers.append(row.sample.tokens[start:stop])
        prompts.append([row.sample.tokens[:start], mask[:start]])
    if not np.array_equal(prompts[0], prompts[1]):
        raise SampleError(
            "the two samples of its group differ before their last answer. TRL's DPO takes one prompt and "
            "trains every token after it, so it cannot mask a tool's output or a user's turn there."
        )
    return [*answers, prompts[0][0]]


def _lists(rows: list[Any], channel: Channel) -> pa.ChunkedArray:
    starts = range(0, max(len(rows), 1), _ROWS_AT_ONCE)
    return pa.chunked_array([Column.from_rows(rows[n : n + _ROWS_AT_ONCE], channel).to_arrow(channel) for n in starts])


def from_trl(rows: Any, *, channels: Iterable[Channel] = ()) -> Samples:
    """Return the samples in a tokenized `datasets.Dataset`, or in a list of its rows.

    A token is trained if each of `labels`, `completion_mask` and `assistant_masks` that is there says so.
    """
    import datasets

    channels = list(channels)
    if not is_hf_dataset(rows):
        rows = list(rows)
        if not rows:
            return Samples((), channels)
        try:
            # As one struct, since `Dataset.from_list` would keep only the keys of the first row.
            rows = datasets.Dataset(pa.Table.from_struct_array(pa.array(rows)))
        except (pa.ArrowException, TypeError) as error:
            raise SampleError(f"the rows are not dictionaries of lists of numbers: {error}.") from None
    return Samples(hf_samples(rows, channels), channels)
