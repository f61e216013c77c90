"""To and from miles, whose per-token lists cover the response, as ours do."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from datastream.errors import SampleError, check_count
from datastream.interop.differences import LostSignal, holds_something, lost_in, refuse_losses, undeclared, unread, warn
from datastream.interop.incoming import (
    as_id,
    collect,
    field,
    required,
    sample_of,
    version_numbers,
    with_routing,
)
from datastream.interop.outgoing import ExportRow, export_rows, lost_shares, lost_weights, rewards_of
from datastream.sample.channel import ADVANTAGES, LOSS_MASK, ROUTED_EXPERTS, SAMPLING_IDS, Channel, merge_channels
from datastream.sample.ragged import Ragged
from datastream.sample.records import AdapterRef
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.sample.values import as_numbers

__all__ = ["from_miles", "to_miles"]

_ROUTES = "rollout_routed_experts"
_IMAGES = "multimodal_train_inputs"
_KEYS = {LOSS_MASK.name: "loss_masks", "old_log_probs": "log_probs", ROUTED_EXPERTS: _ROUTES}
# Each keeps the ids that tokens were drawn from end to end, with the offsets of each token's.
_MASK_KEYS = {
    "miles": ("rollout_sampling_mask_ids", "rollout_sampling_mask_offsets"),
    "slime": ("rollout_top_p_token_ids", "rollout_top_p_token_offsets"),
}
# Beside the channels: what is read, what repeats something that is read, and the rollout engine's statistics.
_COLUMNS = "tokens response_lengths raw_reward rewards truncated rollout_ids sample_indices weight_versions metadata"
_REPEATED = "total_lengths rollout_mask_sums prompt"
_FIELDS = """tokens response_length reward group_index rollout_id index status weight_versions adapter metadata
    remove_sample prompt response session_id spec_info prefix_cache_info non_generation_time"""
_FIX = "Pass the dictionary of train data, or a list of the framework's samples."


def to_miles(samples: Any, *, reward_key: str | None = None, may_lose: Iterable[str] = ()) -> dict[str, list[Any]]:
    """Return the samples as miles's train data. That is lists with one entry for each sample.

    Signal that its own losses would ignore is an error, unless `may_lose` names it.
    """
    return export(samples, "miles", reward_key, may_lose)


def export(samples: Any, system: str, reward_key: str | None, may_lose: Iterable[str]) -> dict[str, list[Any]]:
    rows, channels = export_rows(samples)
    data = _train_data(rows, [channel for channel in channels if channel != SAMPLING_IDS], reward_key)
    losses = [*lost_shares(samples), *lost_weights(rows, system)]
    if SAMPLING_IDS in channels:
        masks = list(map(_masks, rows))
        is_open = [not own.lengths.all() for own in masks]
        statement = f"have a token that was drawn from the whole vocabulary, but {system} takes masks for all or none."
        losses += lost_in(SAMPLING_IDS.name, is_open, statement)
        if not any(is_open):
            ids, offsets = _MASK_KEYS[system]
            data |= {ids: [own.flat for own in masks], offsets: [own.offsets for own in masks]}
    if ADVANTAGES in channels:
        flags = [_one_advantage(row) is None for row in rows]
        statement = f"have advantages that differ by token, but {system}'s GRPO takes one for a sample, here 0."
    else:
        flags = [bool(reward) and row.has_targets for row, reward in zip(rows, data["rewards"], strict=True)]
        statement = (
            f"have rewards but no advantages, so {system}'s GRPO would use each reward with no baseline. "
            "Call group_advantages first, unless its estimator is ppo or reinforce_plus_plus."
        )
    refuse_losses([*losses, *lost_in(ADVANTAGES.name, flags, statement)], may_lose)
    return data


def _masks(row: ExportRow) -> Ragged:
    """Return the response's masks. A token that is not trained gets itself alone, as none may be empty."""
    tokens, is_trained = row.sample.tokens[row.prompt_length :].tolist(), row.covered(LOSS_MASK)
    masks = zip(Ragged.of(row.covered(SAMPLING_IDS)).tolist(), tokens, is_trained, strict=True)
    return Ragged.of([mask if trained else [token] for mask, token, trained in masks]).astype(np.int32)


def _train_data(rows: list[ExportRow], channels: list[Channel], reward_key: str | None) -> dict[str, list[Any]]:
    rollouts = [row.rollout for row in rows]
    raw = rewards_of(rows, reward_key) or [0.0] * len(rows)
    targets = np.bincount(np.array(rollouts, int), [row.values[LOSS_MASK.name].sum() for row in rows])
    data: dict[str, list[Any]] = {
        "tokens": [row.sample.tokens for row in rows],
        "response_lengths": [len(row.sample.tokens) - row.prompt_length for row in rows],
        "raw_reward": raw,
        # GRPO there uses this number, as it stands, as the advantage of every token.
        "rewards": [_one_advantage(row) or 0.0 for row in rows] if ADVANTAGES in channels else list(raw),
        "truncated": [int(row.sample.status == "truncated") for row in rows],
        "sample_indices": list(range(len(rows))),
        "rollout_ids": rollouts,
        "rollout_mask_sums": [int(targets[rollout]) for rollout in rollouts],
    }
    for channel in channels:
        data[_KEYS.get(channel.name, channel.name)] = [row.covered(channel) for row in rows]
    if _ROUTES in data:  # the last token is never routed
        data[_ROUTES] = [routes[:-1].astype(np.int32) for routes in data[_ROUTES]]
    if any(row.sample.weight_versions for row in rows):
        data["weight_versions"] = [list(map(str, row.sample.weight_versions)) for row in rows]
    if any(row.sample.adapter for row in rows):
        data["adapter_slots"] = [row.sample.adapter and row.sample.adapter.slot for row in rows]
        if None in data["adapter_slots"]:
            number = data["adapter_slots"].index(None)
            raise SampleError(f"sample {number}: it has no adapter slot, which all need if one has an adapter.")
    return data


def _one_advantage(row: ExportRow) -> float | None:
    """Return the advantage that all of a sample's targets share, or None if they differ."""
    distinct = np.unique(row.on_targets(ADVANTAGES.name))
    return None if len(distinct) > 1 else float(distinct.sum())


def from_miles(
    data: Any, *, group_size: int | None = None, channels: Iterable[Channel] = (), may_lose: Iterable[str] = ()
) -> Samples:
    """Return the samples in train data, or in a list of the framework's samples. That may be nested by group.

    Args:
        group_size: Rollouts for each prompt. Train data does not say which form a group, except by their order.
        channels: Declares the user channels to read.
        may_lose: Names the keys with training signal that may be left out.
    """
    if isinstance(data, Mapping):
        channels = with_routing(channels, () if data.get(_ROUTES) is None else data[_ROUTES])
        read = {*_COLUMNS.split(), *_channel_keys(channels)}
        items = _rows({key: data[key] for key in read if data.get(key) is not None}, group_size)
        left = {key: data[key] for key in data.keys() - read - set(_REPEATED.split())}
    else:
        if group_size is not None:
            warn(["group_size is not used: the framework's own samples say their group, in group_index."])
        items = list(_flattened(data))
        channels = with_routing(channels, (field(item, _ROUTES) for item in items))
        read = {*_FIELDS.split(), *_channel_keys(channels)}
        fields = (item if isinstance(item, Mapping) else getattr(item, "__dict__", {}) for item in items)
        keys = {key for own in fields for key in own} - read
        left = {key: [field(item, key) for item in items] for key in keys}
    if any(_masks_of(item) is not None for item in items):
        channels = merge_channels(channels, [SAMPLING_IDS])
    samples = collect(lambda item: _sample(item, channels), items, channels)
    left = {key: column for key, column in left.items() if holds_something(column)}
    per_token = {key for key, column in left.items() if _is_per_token(column, samples)}
    losses = list(undeclared(per_token))
    if left.pop("adapter_slots", None) is not None:
        losses.append(LostSignal("adapter_slots", "A slot does not name its adapter. Pass the framework's samples."))
    refuse_losses(losses, may_lose)
    warn(unread(left.keys() - per_token))
    return samples


def _is_per_token(column: Any, samples: Samples) -> bool:
    if not isinstance(column, Iterable):
        return False
    return any(
        (isinstance(values, list) or getattr(values, "ndim", 0))
        and len(values) in (sample.response_length, len(sample.tokens))
        for values, sample in zip(column, samples, strict=False)
    )


def _channel_keys(channels: Iterable[Channel]) -> set[str]:
    masks = ["rollout_sampling_mask", *_MASK_KEYS["miles"], *_MASK_KEYS["slime"]]
    return {_IMAGES, *masks, *(key for c in channels for key in (c.name, _KEYS.get(c.name, c.name)))}


def _flattened(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from _flattened(item) if isinstance(item, list | tuple) else [item]


def _rows(data: Mapping[str, Any], group_size: int | None) -> list[dict[str, Any]]:
    """Turn train data into dictionaries with the fields of a miles sample."""
    count = len(required(data, "tokens", fix=_FIX))
    for key, column in sorted(data.items()):
        if len(column) != count:
            raise SampleError(
                f"{key} has {len(column)} entries for {count} samples. Convert the data before it is split over ranks."
            )
    rows = [{key: column[n] for key, column in data.items()} for n in range(count)]
    if group_size is not None:
        check_count("group_size", group_size)
    rollouts: dict[str | None, int] = {}
    for number, row in enumerate(rows):
        row["rollout_id"] = field(row, "rollout_ids", "sample_indices")
        rollout = rollouts.setdefault(as_id(row["rollout_id"]) or f"#{number}", len(rollouts))
        row["group_index"] = None if group_size is None else rollout // group_size
        row["response_length"], row["reward"] = row.get("response_lengths"), field(row, "raw_reward", "rewards")
        row["status"] = "truncated" if row.get("truncated") else "completed"
    if ADVANTAGES.name not in data and any(row.get("rewards", row["reward"]) != row["reward"] for row in rows):
        for row in rows:  # their GRPO gives this number to every token
            row[ADVANTAGES.name] = [float(row["rewards"])] * int(required(row, "response_length", fix=_FIX))
    if group_size is not None and len(rollouts) % group_size:
        raise SampleError(f"the data has {len(rollouts)} rollouts, which do not form groups of {group_size}.")
    return rows


def _masks_of(item: Any) -> Ragged | None:
    held = field(item, "rollout_sampling_mask")
    forms = [(field(item, ids), field(item, offsets)) for ids, offsets in _MASK_KEYS.values()]
    for ids, offsets in [*forms, (field(held, "ids"), field(held, "offsets"))]:
        if ids is not None and offsets is not None:
            ids, offsets = as_numbers("the masks' ids", ids), as_numbers("the masks' offsets", offsets)
            if offsets[:1].tolist() != [0] or offsets[-1] != len(ids) or (np.diff(offsets) < 0).any():
                raise SampleError("the offsets of a sampling mask must rise from 0 to the count of its ids.")
            return Ragged(offsets.astype(np.int64), ids)
    if held is not None:
        raise SampleError("rollout_sampling_mask has no ids and offsets. Pass the framework's train data instead.")
    return None


def _version_labels(item: Any) -> Iterator[Any]:
    """Each call to the engine has one label or, in a recent miles, spans of tokens with a label each."""
    calls = field(item, "weight_versions")
    for call in () if calls is None else calls:
        spans = field(call, "spans")
        yield from _flattened([call if spans is None else spans])


def _sample(item: Any, channels: Iterable[Channel]) -> Sample:
    if field(item, _IMAGES):
        raise SampleError("it has images or other inputs that are not tokens. Use Sample(images=...) for those.")
    length = required(item, "response_length", fix=_FIX)
    values = {c.name: field(item, c.name, _KEYS.get(c.name, c.name)) for c in channels}
    masks = _masks_of(item)
    if masks is not None:
        values[SAMPLING_IDS.name] = masks
    if values.get(ROUTED_EXPERTS) is not None:
        routes = as_numbers(_ROUTES, values[ROUTED_EXPERTS])
        fill = next(channel.fill for channel in channels if channel.name == ROUTED_EXPERTS)
        values[ROUTED_EXPERTS] = np.concatenate([routes, np.full((1, *routes.shape[1:]), fill)])
    if field(item, "remove_sample"):
        values[LOSS_MASK.name] = np.zeros(length, np.int32)
    status, adapter = field(item, "status") or "completed", field(item, "adapter")
    return sample_of(
        required(item, "tokens", fix=_FIX),
        length,
        values,
        reward=field(item, "reward"),
        group_id=as_id(field(item, "group_index")),
        rollout_id=as_id(field(item, "rollout_id", "index")),
        status=getattr(status, "value", status),
        weight_versions=version_numbers(_version_labels(item)),
        adapter=adapter and AdapterRef(**{name: field(adapter, name) for name in AdapterRef.__annotations__}),
        metadata=field(item, "metadata") or None,
    )
