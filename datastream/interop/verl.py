"""To and from verl's batches, in which prompts are padded on the left and responses on the right."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, SampleError, check_count
from datastream.interop.differences import LostSignal, holds_something, lost_in, refuse_losses, undeclared, unread, warn
from datastream.interop.incoming import (
    as_id,
    collect,
    field,
    required,
    sample_of,
    status_of,
    with_routing,
)
from datastream.interop.outgoing import ExportRow, export_rows, lost_channel, lost_shares, lost_weights, rewards_of
from datastream.rollout.advantages import group_advantages
from datastream.sample.channel import ADVANTAGES, LOSS_MASK, ROUTED_EXPERTS, Channel
from datastream.sample.records import UNTRAINED_STATUSES
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.sample.values import as_numbers

__all__ = ["from_verl", "to_verl"]

_KEYS = {LOSS_MASK.name: "response_mask", "ref_log_probs": "ref_log_prob"}
_TEACHER = "teacher_log_probs"
_ALWAYS_READ = {"input_ids", "attention_mask", "responses", "uid", "rollout_id", "multi_modal_inputs"}
_FINISH_REASONS = ("finish_reason", "stop_reason")
_REPEATED = {"prompts", "position_ids"}
_REWARDS = ("token_level_scores", "rm_scores", "token_level_rewards")
_EPSILON = 1e-6  # what verl adds to a standard deviation
_FIX = "Pass a DataProto, or a dictionary, with input_ids, attention_mask and responses."


def to_verl(
    samples: Any,
    *,
    pad_token_id: int = 0,
    prompt_length: int | None = None,
    response_length: int | None = None,
    reward_key: str | None = None,
    may_lose: Iterable[str] = (),
) -> dict[str, Any]:
    """Return tensors and arrays for `DataProto.from_single_dict`. Each length is by default that of the longest.

    Signal that verl's trainer would ignore or replace is an error, unless `may_lose` names it.
    """
    import torch

    check_count("pad_token_id", pad_token_id, 0)
    rows, channels = export_rows(samples)
    prompts = np.array([row.prompt_length for row in rows], int)
    responses = np.array([len(row.sample.tokens) for row in rows], int) - prompts
    left, right = _width("prompt", prompts, prompt_length), _width("response", responses, response_length)
    columns = np.arange(left + right) - left
    real = (columns >= -prompts[:, None]) & (columns < responses[:, None])

    def padded(values: list[NDArray[Any]], fill: float, dtype: Any, shape: tuple[int, ...] = ()) -> NDArray[Any]:
        array = np.full((*real.shape, *shape), fill, dtype)
        array[real] = np.concatenate([np.empty((0, *shape), dtype), *values])
        return array

    ids = padded([row.sample.tokens for row in rows], pad_token_id, np.int64)
    arrays = {"input_ids": ids, "prompts": ids[:, :left], "responses": ids[:, left:]}
    arrays |= {"attention_mask": real.astype(np.int64), "position_ids": (real.cumsum(1) - 1).clip(0)}
    for c in (channel for channel in channels if not channel.is_ragged):
        dtype = np.int64 if c == LOSS_MASK else c.dtype
        array = padded([row.values[c.name] for row in rows], c.fill, dtype, c.shape)
        arrays[_KEYS.get(c.name, c.name)] = array[:, left:] if c.span == "response" else array
        if c.name == _TEACHER:  # verl's lie one place earlier: at the token that predicts them
            arrays["teacher_logprobs"] = np.roll(array, -1, axis=1)[..., None]
            arrays["teacher_ids"] = np.roll(ids, -1, axis=1)[..., None]
    rewards = rewards_of(rows, reward_key)
    if rewards is not None:
        arrays["rm_scores"] = arrays["token_level_scores"] = scores = np.zeros((len(rows), right), np.float32)
        scores[np.arange(len(rows)), (responses - 1).clip(0)] = rewards
    groups = _uids(rows)
    rollouts = _distinct_names([(row.sample.rollout_id, row.rollout) for row in rows])
    losses = [*lost_shares(samples), *lost_weights(rows, "verl"), *_lost_advantages(rows, groups, rewards)]
    for channel in channels:
        if channel.is_ragged:
            losses += lost_channel(rows, channel.name, "verl")
    refuse_losses(losses, may_lose)
    records = {"uid": np.array(groups, object), "rollout_id": np.array(rollouts, object)}
    return {key: torch.tensor(array) for key, array in arrays.items()} | records


def _width(part: str, lengths: NDArray[Any], given: int | None) -> int:
    longest = int(lengths.max(initial=1))
    if given is not None:
        check_count(f"{part}_length", given)
        if given < longest:
            raise ConfigError(f"{part}_length is {given}, but sample {lengths.argmax()} needs {longest}.")
    return given or longest


def _uids(rows: list[ExportRow]) -> list[str | None]:
    """Name each sample's group. An aborted or failed sample gets one of its own, which keeps it out of the baseline."""
    named = []
    for number, row in enumerate(rows):
        sample = row.sample
        if sample.status in UNTRAINED_STATUSES:
            name, owner = f"{sample.status}-{number}", ("sample", number)
        else:
            name = f"ungrouped-{row.rollout}" if sample.group_id is None else sample.group_id
            owner = ("group", row.group)
        named.append((f"{sample.adapter.tenant}/{name}" if sample.adapter else name, owner))
    return _distinct_names(named)


def _lost_advantages(
    rows: list[ExportRow], uids: list[str | None], rewards: list[float] | None
) -> Iterator[LostSignal]:
    """Say which samples verl's GRPO will give other advantages than they have, or than `group_advantages` gives."""
    if rows and ADVANTAGES.name in rows[0].values:
        wanted = [row.on_targets(ADVANTAGES.name) for row in rows]
    elif rewards is not None:
        wanted = _centred_by_rollout(rows, rewards)
    else:
        return
    scores, groups = np.array(rewards or [0.0] * len(rows)), defaultdict(list)
    for number, uid in enumerate(uids):
        groups[uid].append(number)
    differs = np.zeros(len(rows), bool)
    for members in groups.values():
        ours = np.concatenate([wanted[n] for n in members])
        theirs = (np.repeat(form, [len(wanted[n]) for n in members]) for form in _grpo(scores[members]))
        differs[members] = not any(np.allclose(ours, form, rtol=1e-4, atol=1e-6) for form in theirs)
    if differs.any():
        yield from lost_in(
            ADVANTAGES.name,
            differs,
            "are in groups to which verl's trainer will give other advantages. It computes them from the "
            f"scores, and {_cause(rows, groups[uids[differs.argmax()]])}. Only a batch that goes straight to its "
            "actor's update keeps the advantages that it has.",
        )


def _grpo(scores: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    """Return verl's advantages, at each scale that it or `group_advantages` can be set to give them."""
    if len(scores) == 1:
        return [scores]
    centred = scores - scores.mean()
    return [centred / scale for scale in (1, scores.std(ddof=1) + _EPSILON, scores.std() or 1)]


def _centred_by_rollout(rows: list[ExportRow], rewards: list[float]) -> list[NDArray[Any]]:
    stand_ins = (
        Sample([0, 0], 1, reward=reward, group_id=str(row.group), rollout_id=str(row.rollout), status=row.sample.status)
        for row, reward in zip(rows, rewards, strict=True)
    )
    centred = group_advantages(stand_ins, normalize=False)
    # Without a group there is no baseline to keep.
    return [
        np.full(int(row.has_targets), reward if row.sample.group_id is None else stand_in.advantages)
        for row, reward, stand_in in zip(rows, rewards, centred, strict=True)
    ]


def _cause(rows: list[ExportRow], members: list[int]) -> str:
    if len({rows[n].rollout for n in members}) < len(members):
        return "its GRPO counts a rollout in the baseline once for each of its samples"
    if len(members) == 1:
        return "its GRPO gives a sample that is alone in its group its whole reward"
    return "overwrites the advantages that the batch has"


def _distinct_names(pairs: Sequence[tuple[str | None, object]]) -> list[str | None]:
    """Return the name in each pair of a name and its owner, with a suffix if an earlier owner has taken it."""
    owners: dict[str, object] = {}
    names: dict[tuple[str | None, object], str] = {}
    for number, (given, owner) in enumerate(pairs):
        if given is not None and (given, owner) not in names:
            name = given
            while owners.setdefault(name, owner) != owner:
                name = f"{name}#{number}"
            names[given, owner] = name
    return [names.get(pair) for pair in pairs]


def from_verl(data: Any, *, channels: Iterable[Channel] = (), may_lose: Iterable[str] = ()) -> Samples:
    """Return the samples in a `DataProto`, or in a dictionary of its fields.

    A key with a value for each token is an error, unless it is built in, in `channels`, or named in `may_lose`.
    """
    if not isinstance(data, Mapping):
        data = {**required(data, "batch", fix=_FIX), **(field(data, "non_tensor_batch") or {})}
    if any(data.get("multi_modal_inputs", ())):
        raise SampleError("the batch has images or other inputs that are not tokens. Use Sample(images=...) for those.")
    ids, attention, responses = (_padded(data, key) for key in ("input_ids", "attention_mask", "responses"))
    left = ids.shape[-1] - responses.shape[-1]
    if ids.ndim != 2 or attention.shape != ids.shape or not np.array_equal(ids[:, left:], responses):
        raise SampleError("input_ids must be [n, prompt + response], end with responses, and match attention_mask.")
    real = attention != 0
    channels = with_routing(channels, data.get(ROUTED_EXPERTS, ()))
    read, used = {}, {*_ALWAYS_READ, *_FINISH_REASONS, *_REPEATED}
    for channel in channels:
        key = _KEYS.get(channel.name, channel.name)
        if key in data:
            kept = real[:, left:] if channel.span == "response" else real
            read[channel.name] = _padded(data, key, (*kept.shape, *channel.shape)), kept
            used.add(key)
    teacher = _teacher_log_probs(data, ids, real, left)
    if teacher is not None:
        own, kept = read.setdefault(_TEACHER, (teacher, real[:, left:]))
        if np.array_equal(own[kept], teacher[kept]):
            used |= {"teacher_logprobs", "teacher_ids"}
    scores = {key: _padded(data, key, responses.shape) for key in _REWARDS if key in data}
    first = next(iter(scores.values()), None)
    used |= {key for key, array in scores.items() if first is not None and np.array_equal(array, first)}
    rewards = None if first is None else first.sum(1)
    records = {name: data[key] for name, key in (("group_id", "uid"), ("rollout_id", "rollout_id")) if key in data}
    reasons = field(data, *_FINISH_REASONS)

    def sample(row: int) -> Sample:
        return sample_of(
            ids[row, real[row]],
            real[row, left:].sum(),
            {name: array[row, kept[row]] for name, (array, kept) in read.items()},
            status="completed" if reasons is None else status_of(reasons[row]),
            reward=None if rewards is None else rewards[row],
            **{name: as_id(column[row]) for name, column in records.items()},
        )

    samples = collect(sample, range(len(ids)), channels)
    unused = {key: value for key, value in data.items() if key not in used and holds_something(value)}
    shapes = (ids.shape, responses.shape)
    per_token = {key for key, value in unused.items() if getattr(value, "shape", ())[:2] in shapes}
    losses = list(undeclared(per_token))
    if first is not None:
        several = np.count_nonzero(first, axis=1) > 1
        losses += lost_in("rewards", several, "have scores on several tokens, but a sample has only their sum.")
    refuse_losses(losses, may_lose)
    warn(unread(unused.keys() - per_token))
    return samples


def _teacher_log_probs(data: Mapping[str, Any], ids: NDArray[Any], real: NDArray[Any], left: int) -> Any:
    """Return the teacher's log-prob of each response token, or None if the batch has its top tokens' instead."""
    if "teacher_logprobs" not in data or _padded(data, "teacher_logprobs").shape[2:] not in ((), (1,)):
        return None

    def at_their_tokens(key: str) -> NDArray[Any]:
        array = _padded(data, key, (*ids.shape, *_padded(data, key).shape[2:3])).reshape(ids.shape)
        moved = np.zeros_like(array)
        moved[real] = np.roll(array[real], 1)
        return moved[:, left:]

    responses = np.where(real, ids, 0)[:, left:]
    if "teacher_ids" in data and not np.array_equal(at_their_tokens("teacher_ids"), responses):
        return None
    return at_their_tokens("teacher_logprobs")


def _padded(data: Mapping[str, Any], key: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
    values = required(data, key, fix=_FIX)
    if getattr(values, "is_nested", False):
        raise SampleError(f"{key} is a nested tensor. Pass the batch before verl removes its padding.")
    array = as_numbers(key, values)
    if shape is not None and array.shape != shape:
        raise SampleError(f"{key} has the shape {array.shape}, but it must have {shape}.")
    return array
