"""To and from miles, whose per-token lists cover the response, as ours do."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from datastream.errors import SampleError, check_count
from datastream.interop.differences import about_samples, holds_something, unread, warn
from datastream.interop.incoming import (
    DECLARE_OR_REMOVE,
    ROUTED_EXPERTS,
    as_id,
    collect,
    field,
    required,
    sample_of,
    version_numbers,
    with_routing,
)
from datastream.interop.outgoing import ExportRow, export_rows, rewards_of, unread_weights
from datastream.sample.channel import ADVANTAGES, LOSS_MASK, Channel
from datastream.sample.records import AdapterRef
from datastream.sample.sample import Sample
from datastream.sample.samples import Samples
from datastream.sample.values import as_numbers

__all__ = ["from_miles", "to_miles"]

_ROUTES = "rollout_routed_experts"
_IMAGES = "multimodal_train_inputs"
_KEYS = {LOSS_MASK.name: "loss_masks", "old_log_probs": "log_probs", ROUTED_EXPERTS: _ROUTES}
# Beside the channels: what is read, what repeats something that is read, and the rollout engine's statistics.
_COLUMNS = "tokens response_lengths raw_reward rewards truncated rollout_ids sample_indices weight_versions metadata"
_REPEATED = "total_lengths rollout_mask_sums prompt"
_FIELDS = """tokens response_length reward group_index rollout_id index status weight_versions adapter metadata
    remove_sample prompt response session_id spec_info prefix_cache_info non_generation_time"""
_FIX = "Pass the dictionary of train data, or a list of the framework's samples."


def to_miles(samples: Any, *, reward_key: str | None = None) -> dict[str, list[Any]]:
    """Return the train data that miles makes from its own samples: lists with one entry for each sample."""
    rows, channels = export_rows(samples)
    data = train_data(rows, channels, reward_key)
    warn(differences(rows, data, "miles"))
    return data


def differences(rows: list[ExportRow], data: dict[str, list[Any]], system: str) -> Iterator[str]:
    """Say where training on `data` will not be what the samples ask for."""
    yield from unread_weights(rows, system)
    if ADVANTAGES.name in data:
        yield from about_samples(
            (one_advantage(row) is None for row in rows),
            f"have advantages that differ by token. {system}'s policy loss computes its own from "
            "rewards, which is 0 for them, so its GRPO learns nothing there. Use a loss that reads advantages.",
        )
    elif any(reward and row.has_targets for row, reward in zip(rows, data["rewards"], strict=True)):
        yield (
            f"the samples have rewards but no advantages. {system}'s GRPO will use each reward as an advantage, with "
            "no baseline. Call group_advantages first, unless its estimator is ppo or reinforce_plus_plus."
        )


def train_data(rows: list[ExportRow], channels: list[Channel], reward_key: str | None) -> dict[str, list[Any]]:
    rollouts = [row.rollout for row in rows]
    raw = rewards_of(rows, reward_key) or [0.0] * len(rows)
    targets = np.bincount(np.array(rollouts, int), [row.values[LOSS_MASK.name].sum() for row in rows])
    data: dict[str, list[Any]] = {
        "tokens": [row.sample.tokens for row in rows],
        "response_lengths": [len(row.sample.tokens) - row.prompt_length for row in rows],
        "raw_reward": raw,
        # GRPO there uses this number, as it stands, as the advantage of every token.
        "rewards": [one_advantage(row) or 0.0 for row in rows] if ADVANTAGES in channels else list(raw),
        "truncated": [int(row.sample.status == "truncated") for row in rows],
        "sample_indices": list(range(len(rows))),
        "rollout_ids": rollouts,
        "rollout_mask_sums": [int(targets[rollout]) for rollout in rollouts],
    }
    for channel in channels:
        stop = -1 if channel.name == ROUTED_EXPERTS else None  # the last token is never routed
        data[_KEYS.get(channel.name, channel.name)] = [row.covered(channel)[:stop] for row in rows]
    if any(row.sample.weight_versions for row in rows):
        data["weight_versions"] = [list(map(str, row.sample.weight_versions)) for row in rows]
    if any(row.sample.adapter for row in rows):
        data["adapter_slots"] = [row.sample.adapter and row.sample.adapter.slot for row in rows]
        if None in data["adapter_slots"]:
            number = data["adapter_slots"].index(None)
            raise SampleError(f"sample {number}: it has no adapter slot, which all need if one has an adapter.")
    return data


def one_advantage(row: ExportRow) -> float | None:
    """Return the advantage that all of a sample's targets share, or None if they differ."""
    distinct = np.unique(row.on_targets(ADVANTAGES.name))
    return None if len(distinct) > 1 else float(distinct.sum())


def from_miles(data: Any, *, group_size: int | None = None, channels: Iterable[Channel] = ()) -> Samples:
    """Return the samples in train data, or in a list of miles samples, which may be nested by group.

    Args:
        group_size: Rollouts for each prompt. Train data does not say which form a group, except by their order.
        channels: Declares the user channels to read.
    """
    if isinstance(data, Mapping):
        channels = with_routing(channels, () if data.get(_ROUTES) is None else data[_ROUTES])
        read = {*_COLUMNS.split(), *_channel_keys(channels)}
        items = _rows({key: data[key] for key in read if data.get(key) is not None}, group_size)
        left = [key for key in data.keys() - read - set(_REPEATED.split()) if holds_something(data[key])]
    else:
        if group_size is not None:
            warn(["group_size is not used: the framework's own samples say their group, in group_index."])
        items = list(_flattened(data))
        channels = with_routing(channels, (field(item, _ROUTES) for item in items))
        read = {*_FIELDS.split(), *_channel_keys(channels)}
        fields = (item if isinstance(item, Mapping) else getattr(item, "__dict__", {}) for item in items)
        left = [key for own in fields for key in own.keys() - read if holds_something(own[key])]
    samples = collect(lambda item: _sample(item, channels), items, channels)
    warn(unread(left, DECLARE_OR_REMOVE))
    if isinstance(data, Mapping) and ADVANTAGES.name not in data and any(map(_has_two_rewards, items)):
        warn(unread(["rewards"], "Their reward is raw_reward. Call group_advantages to subtract the baseline again."))
    return samples


def _channel_keys(channels: Iterable[Channel]) -> set[str]:
    return {_IMAGES, *(key for c in channels for key in (c.name, _KEYS.get(c.name, c.name)))}


def _has_two_rewards(row: dict[str, Any]) -> bool:
    return bool(row.get("rewards", row["reward"]) != row["reward"])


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
    if group_size is not None and len(rollouts) % group_size:
        raise SampleError(f"the data has {len(rollouts)} rollouts, which do not form groups of {group_size}.")
    return rows


def _sample(item: Any, channels: Iterable[Channel]) -> Sample:
    if field(item, _IMAGES):
        raise SampleError("it has images or other inputs that are not tokens. Use Sample(images=...) for those.")
    length = required(item, "response_length", fix=_FIX)
    values = {c.name: field(item, c.name, _KEYS.get(c.name, c.name)) for c in channels}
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
        weight_versions=version_numbers(field(item, "weight_versions")),
        adapter=adapter and AdapterRef(**{name: field(adapter, name) for name in AdapterRef.__annotations__}),
        metadata=field(item, "metadata") or None,
    )
