"""Applying the rules of a selection in turn, and writing what is left."""

import warnings
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import ConfigError, DatastreamWarning, check_count
from datastream.sample.ids import Numbers
from datastream.select.contamination import open_test_set, overlapping
from datastream.select.duplicates import repeats
from datastream.select.files import JoinedInputs, Location, as_list, write_compact
from datastream.select.groups import Amount, GroupDraw, whole_groups
from datastream.select.near_duplicates import checked_similarity, near_repeats
from datastream.store.subset import Subset
from datastream.store.writer import check_can_create


class DataSize(msgspec.Struct):
    samples: int
    groups: int
    tokens: int


class SelectionReport(msgspec.Struct):
    """What a selection read, what each of its rules removed, in their order, and what it wrote."""

    read: DataSize
    removed: dict[str, DataSize]
    written: DataSize
    undecided: int = 0
    """Samples for which `where` is NULL. As in SQL, they are removed."""
    short_prompts: int = 0
    """Test prompts that have no word of their own, so that nothing can overlap with them."""
    renamed: int = 0
    """Samples with an id that got a suffix, because another of the many writes that were merged uses it too."""


def select_dataset(
    data: Any,
    out: Location,
    *,
    where: str | None = None,
    decontaminate: Any = None,
    dedup: bool = False,
    near_dedup: float | bool = False,
    sample: Amount | None = None,
    weight: str | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    mixed_templates: bool = False,
    shard_bytes: int = 64 << 20,
    compress: bool | None = None,
) -> SelectionReport:
    """Join datasets, apply the rules in the order of these arguments, and write the rest as a new, compact dataset.

    A group is dropped if any of its samples is. The samples that are kept stay in their order.

    Args:
        data: A dataset or its path, a list of those, or anything else that `DataStream` takes.
        out: The new dataset's folder or URL.
        where: A SQL condition that a sample must meet, such as `"length < 2048 AND metadata.source = 'web'"`.
        decontaminate: A test set or a raw file of prompts, or a list of them. Drops the samples that share 13 words
            in a row with a prompt, or have all of a shorter one.
        dedup: Keeps only the first of equal groups.
        near_dedup: Drops groups whose text has at least this similarity to an earlier one's. `True` stands for 0.8.
        sample: Keeps a count of groups, such as 100, or a share, such as 0.1 or "10%".
        weight: A SQL expression by which each sample's loss weights are multiplied.
        seed: Decides `sample`, and SQL's `random()`.
        tokenizer: For `decontaminate`, where a dataset has no records and its own tokenizer cannot be loaded.
        mixed_templates: Allows inputs that were converted with different chat templates.
        shard_bytes: The size at which a new shard starts.
        compress: Whether the shards are compressed. By default they are on object storage.
    """
    check_count("seed", seed, minimum=0)
    draw = None if sample is None else GroupDraw("sample", sample, seed)
    similarity = None if near_dedup is False or near_dedup is None else checked_similarity(near_dedup)
    inputs = JoinedInputs(data, mixed_templates)
    tests = [] if decontaminate is None else [open_test_set(given, out) for given in as_list(decontaminate)]
    if tokenizer is not None and not tests:
        raise ConfigError("a tokenizer is given, but only decontaminate uses one. Leave it out.")
    inputs.check_are_not(out)
    check_can_create(out)

    selection = _Selection(inputs)
    report = selection.report
    if where is not None:
        holds = selection.evaluate("where", where, seed)
        report.undecided = holds.null_count
        selection.drop("where", ~np.asarray(holds.fill_null(False), bool))
    if tests:
        overlaps, report.short_prompts = overlapping(selection.kept, selection.group, inputs.names[0], tests, tokenizer)
        selection.drop("decontaminate", overlaps)
    if dedup:
        selection.drop("dedup", repeats(selection.kept, selection.group))
    if similarity:
        selection.drop("near-dedup", near_repeats(selection.kept, selection.group, similarity))
    if draw:
        selection.drop("sample", ~draw.by_place(selection.group))
    factors = None if weight is None else _factors(selection.evaluate("weight", weight, seed), selection.kept)
    _, report.renamed = write_compact(out, selection.kept, shard_bytes, compress, factors)
    return report


class _Selection:
    """The samples that are left, and the report of what has gone."""

    def __init__(self, inputs: JoinedInputs) -> None:
        self._lengths, self._group = inputs.sample_index.length, whole_groups(inputs)
        self.kept = Subset(inputs, np.arange(len(inputs)))
        self.report = SelectionReport(self._size(self.kept.numbers), {}, self._size(self.kept.numbers))

    @property
    def group(self) -> Numbers:
        """For each sample that is left, the place among them of its group's first."""
        return self.kept.numbers.searchsorted(self._group[self.kept.numbers])

    def _size(self, numbers: Numbers) -> DataSize:
        groups = int((self._group[numbers] == numbers).sum())
        return DataSize(len(numbers), groups, int(self._lengths[numbers].sum()))

    def evaluate(self, option: Literal["where", "weight"], expression: str, seed: int) -> pa.Array:
        from datastream.select.expressions import evaluate  # DuckDB takes a while to import

        return evaluate(option, expression, self.kept, self._group[self.kept.numbers], seed, number=option == "weight")

    def drop(self, rule: str, is_dropped: NDArray[np.bool_]) -> None:
        """Drop the groups of those of the samples that are left which `is_dropped` marks."""
        numbers, report = self.kept.numbers, self.report
        group, is_gone = self._group[numbers], np.zeros(len(self._group), bool)
        is_gone[group[is_dropped]] = True
        self.kept = Subset(self.kept.whole, numbers[~is_gone[group]])
        report.removed[rule], report.written = self._size(numbers[is_gone[group]]), self._size(self.kept.numbers)
        if self.kept:
            return
        removed = ", ".join(f"{name} removed {size.samples:,}" for name, size in report.removed.items())
        message = f"none of the {report.read.samples:,} samples is left to write: {removed}."
        if report.undecided:
            message += f" The condition is NULL for {report.undecided:,} of them."
        if not is_dropped.all():
            message += " A group is dropped if any of its samples is."
        raise ConfigError(message)


def _factors(values: pa.Array, samples: Subset) -> NDArray[np.float64]:
    factors: NDArray[np.float64] = values.to_numpy(zero_copy_only=False)
    if not np.isfinite(factors).all():
        place = int(np.isfinite(factors).argmin())
        value = values[place].as_py() if values[place].is_valid else "NULL"
        raise ConfigError(
            f"weight is {value} for {_named(samples, place)}, but it must be a finite number. "
            "For a missing value, write coalesce(..., 1)."
        )
    negative = np.flatnonzero(factors < 0)
    if len(negative):
        warnings.warn(
            f"weight is negative for {len(negative):,} samples, such as {_named(samples, negative[0])}, so "
            "training makes their answers less likely. To stop at 0, write greatest(..., 0).",
            DatastreamWarning,
            stacklevel=3,
        )
    return factors


def _named(samples: Subset, place: int) -> str:
    name, source = f"sample {samples.numbers[place]}", samples.place_of(place)
    return f"{name} ({source})" if source else name
