"""What a dataset holds, and what in it would spoil a run."""

import hashlib
from collections import Counter
from typing import Any

import msgspec
import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from datastream.sample.channel import LOSS_WEIGHTS, TOKENS
from datastream.sample.chunk import Chunk
from datastream.sample.imitation import are_equal_rewards, comparable_rewards, reward_ranges
from datastream.sample.prefixes import common_prefixes
from datastream.sample.targets import chunk_targets
from datastream.store.dataset import Dataset

_EXAMPLES = 5
_BINS = 12
_PROBLEMS = {
    "no_target": "samples have no trained token",
    "no_end_of_turn": "samples do not end their trained text with an end-of-turn token, so they do not teach the model "
    "to stop",
    "truncated": "samples are truncated",
    "duplicates": "samples repeat the tokens and the mask of an earlier one",
    "constant_reward": "groups have the same reward for every answer, so their advantages are zero",
}
UNITS_IN_A_STEP = 8
_STEPS = 32


class HistogramBin(msgspec.Struct):
    """The count of values from `low` to `high`."""

    low: float
    high: float
    count: int


class DatasetProblem(msgspec.Struct):
    kind: str
    count: int
    message: str
    examples: list[int]


class DatasetStats(msgspec.Struct):
    samples: int
    rollouts: int
    groups: int
    tokens: int
    targets: int
    trained_share: float
    channels: list[str]
    length: dict[str, int]
    length_histogram: list[HistogramBin]
    weight_histogram: list[HistogramBin]
    """Of the targets' loss weights."""
    warnings: list[DatasetProblem]
    sharing: dict[str, float]
    """Tokens for each one that a tree computes, in steps of 8 `"rollouts"`, and of 8 whole `"groups"`."""
    images: int
    """An image counts once for each place that it has in a sample."""
    distinct_images: int
    samples_with_images: int
    image_tokens: int


def dataset_stats(dataset: Dataset, tokenizer: Any = None) -> DatasetStats:
    """Return what `datastream stats` prints.

    It reads the dataset once. Without its transformers tokenizer, end-of-turn tokens are not checked.
    """
    index, manifest = dataset.sample_index, dataset.manifest
    numbers, has_target = np.arange(len(dataset)), index.targets > 0
    weights: Counter[float] = Counter()
    images, spans = set[bytes](), dataset.image_spans()
    facts = [_read(chunk, weights, images) for chunk in dataset.chunks()]
    digests, last_target, is_truncated, rewards = (
        (np.concatenate(parts) for parts in zip(*facts, strict=True)) if facts else [np.empty(0, bool)] * 4
    )
    # Equal answers within a group are no mistake: the policy sampled them.
    _, firsts, kinds = np.unique(digests, return_index=True, return_inverse=True)
    repeats = index.group != index.group[firsts[kinds]]
    found = {"no_target": ~has_target, "truncated": is_truncated, "duplicates": repeats}
    if tokenizer is not None:
        # Plain text, which has no prompt, is cut anywhere.
        found["no_end_of_turn"] = has_target & (index.first_target > 1) & ~_ends_turn(last_target, tokenizer)
    found["constant_reward"] = _constant_groups(index.group, index.rollout, rewards)
    names = ("min", "median", "p90", "p99", "max")
    lengths = np.percentile(index.length, [0, 50, 90, 99, 100], method="inverted_cdf") if facts else np.zeros(5)
    powers = np.bincount(np.log2(index.length).astype(int))
    return DatasetStats(
        samples=len(dataset),
        rollouts=int((index.rollout == numbers).sum()),
        groups=int((index.group == numbers).sum()),
        tokens=manifest.tokens,
        targets=manifest.targets,
        trained_share=manifest.targets / max(manifest.tokens, 1),
        channels=manifest.stored_channels,
        length=dict(zip(names, map(int, lengths), strict=True)),
        length_histogram=[
            HistogramBin(2**n, 2 ** (n + 1) - 1, int(c)) for n, c in enumerate(powers) if powers[: n + 1].any()
        ],
        weight_histogram=_weight_bins(weights),
        warnings=[
            DatasetProblem(kind, len(rows), message, rows[:_EXAMPLES].tolist())
            for kind, message in _PROBLEMS.items()
            if len(rows := np.flatnonzero(found.get(kind, False)))
        ],
        sharing={"rollouts": sharing_gain(dataset, index.rollout), "groups": sharing_gain(dataset, index.group)},
        images=len(spans.sample),
        distinct_images=len(images),
        samples_with_images=len(np.unique(spans.sample)),
        image_tokens=int((spans.stop - spans.start).sum()),
    )


def _read(chunk: Chunk, weights: Counter[float], images: set[bytes]) -> tuple[NDArray[Any], ...]:
    """Collect weights and images' hashes, and return each sample's hash, last target, truncation and reward."""
    digests, last_targets = np.zeros(len(chunk), np.uint64), np.zeros(len(chunk), np.int32)
    targets, stored = (
        np.split(chunk_targets(chunk), chunk.response_lengths.cumsum()),
        chunk.columns.get(LOSS_WEIGHTS.name),
    )
    trained_weights = [np.empty(0, np.float32)]
    offsets, all_tokens, _ = chunk.columns[TOKENS.name]
    for row, response in enumerate(chunk.response_lengths.tolist()):
        tokens = all_tokens[offsets[row] : offsets[row + 1]]
        places = targets[row].nonzero()[0] + (len(tokens) - response)
        own = [image.digest for image in chunk.images.row(row)] if chunk.images else []
        images.update(own)
        digest = hashlib.blake2b(b"".join([tokens.tobytes(), places.tobytes(), *own]), digest_size=8).digest()
        digests[row], last_targets[row] = int.from_bytes(digest), tokens[places[-1] if len(places) else 0]
        if stored and (values := stored.row(row)) is not None:
            trained_weights.append(values[places - (len(tokens) - response)])
        elif len(places):
            weights[1.0] += len(places)
    # Rounding to three digits bounds the count of distinct values.
    mantissas, exponents = np.frexp(np.concatenate(trained_weights))
    values, counts = np.unique(np.ldexp(np.round(mantissas * 4096) / 4096, exponents), return_counts=True)
    for value, count in zip(values.tolist(), counts.tolist(), strict=True):
        weights[float(f"{value:.3g}")] += count
    is_truncated = pc.equal(chunk.batch["status"], "truncated").to_numpy(zero_copy_only=False)
    return digests, last_targets, is_truncated, comparable_rewards(chunk.batch)


def _weight_bins(weights: Counter[float]) -> list[HistogramBin]:
    if len(weights) <= _BINS:
        return [HistogramBin(value, value, count) for value, count in sorted(weights.items())]
    counts, edges = np.histogram(list(weights), _BINS, weights=list(weights.values()))
    return [HistogramBin(float(edges[n]), float(edges[n + 1]), int(count)) for n, count in enumerate(counts)]


def _ends_turn(tokens: NDArray[np.int32], tokenizer: Any) -> NDArray[np.bool_]:
    return np.isin(tokens, [*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids])


def _constant_groups(group: NDArray[np.int64], rollout: NDArray[np.int64], rewards: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the first sample of each group in which several rollouts have rewards, all equal but for rounding."""
    rows = np.flatnonzero(~np.isnan(rewards))
    rollouts = np.bincount(group[np.unique(rollout[rows])], minlength=len(group))
    return (rollouts > 1) & are_equal_rewards(*reward_ranges(group, rewards))


def sharing_gain(dataset: Dataset, leaders: NDArray[np.int64]) -> float:
    """Return the tokens over the distinct ones, in random steps. `leaders` names each sample's group or rollout."""
    units = np.flatnonzero(leaders == np.arange(len(leaders)))
    drawn = np.random.default_rng(0).choice(units, min(len(units), _STEPS * UNITS_IN_A_STEP), replace=False)
    members, tokens, shared = np.flatnonzero(np.isin(leaders, drawn)), 0, 0
    for first in range(0, len(drawn), UNITS_IN_A_STEP):
        samples = members[np.isin(leaders[members], drawn[first : first + UNITS_IN_A_STEP])]
        numbers, rows = dataset.locate(samples)
        lengths = dataset.sample_index.length[samples].tolist()
        each = zip(map(dataset.chunk, numbers.tolist()), rows.tolist(), strict=True)
        tokens += sum(lengths)
        shared += int(common_prefixes(each, lengths, dataset.channels)[1].sum())
    return tokens / (tokens - shared) if tokens else 1.0
