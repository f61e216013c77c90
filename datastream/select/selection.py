"""Applying the rules of a selection in turn, and writing what is left."""

import warnings
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, DatastreamWarning, check_count
from datastream.select.drawing import Amount, Draw
from datastream.select.duplicates import repeats
from datastream.select.files import Inputs, Location, as_list, write_compact
from datastream.store.subset import Subset
from datastream.store.writer import check_can_create


class Counts(msgspec.Struct):
    samples: int
    groups: int
    tokens: int


class Report(msgspec.Struct):
    """What a selection read, what each of its rules removed, in their order, and what it wrote."""

    read: Counts
    removed: dict[str, Counts]
    written: Counts
    undecided: int = 0
    """Samples for which `where` is NULL. As in SQL, they are removed."""
    short_prompts: int = 0
    """Test prompts with fewer than 13 words of their own, with which nothing can overlap."""
    renamed: int = 0
    """Samples with an id that got a suffix, because another of the many writes that were merged uses it too."""


def select_dataset(
    data: Any,
    out: Location,
    *,
    where: str | None = None,
    decontaminate: Any = None,
    dedup: bool = False,
    sample: Amount | None = None,
    weight: str | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    mixed_templates: bool = False,
    shard_bytes: int = 64 << 20,
) -> Report:
    """Join datasets, apply the rules in the order of these arguments, and write the rest as a new, compact dataset.

    A group is dropped if any of its samples is. The samples that are kept stay in their order.

    Args:
        data: A dataset or its path, a list of those, or anything else that `DataStream` takes.
        out: The new dataset's folder or URL.
        where: A SQL condition that a sample must meet, such as `"length < 2048 AND metadata.source = 'web'"`.
        decontaminate: A test set, or a list of them. Samples that share 13 words in a row with a prompt are dropped.
        dedup: Keeps only the first of equal groups.
        sample: Keeps a count of groups, such as 100, or a share, such as 0.1 or "10%".
        weight: A SQL expression by which each sample's loss weights are multiplied.
        seed: Decides `sample`, and SQL's `random()`.
        tokenizer: For `decontaminate`, where a dataset's own cannot be loaded: a transformers tokenizer or its name.
        shard_bytes: The size at which a new shard starts.
    """
    check_count("seed", seed, minimum=0)
    draw = None if sample is None else Draw("sample", sample, seed)
    inputs, tests = (
        Inputs(data, mixed_templates),
        [] if decontaminate is None else list(map(Inputs, as_list(decontaminate))),
    )
    if tokenizer is not None and not tests:
        raise ConfigError("a tokenizer is given, but only decontaminate uses one. Leave it out.")
    for read in (inputs, *tests):
        read.check_are_not(out)
    check_can_create(out)

    selection = _Selection(inputs)
    report = selection.report
    if where is not None:
        from datastream.select.expressions import evaluate  # DuckDB takes a while to import

        holds = evaluate("where", where, selection.kept, seed)
        report.undecided = holds.null_count
        selection.drop("where", ~np.asarray(holds.fill_null(False), bool))
    if tests:
        from datastream.select.contamination import overlapping

        overlaps, report.short_prompts = overlapping(selection.kept, inputs, tests, tokenizer)
        selection.drop("decontaminate", overlaps)
    if dedup:
        selection.drop("dedup", repeats(selection.kept))
    if draw:
        selection.drop("sample", ~draw.of(selection.index.group[selection.kept.numbers]))
    change = None if weight is None else _weighting(weight, selection.kept, seed)
    _, report.renamed = write_compact(out, selection.kept, shard_bytes, change)
    return report


class _Selection:
    def __init__(self, inputs: Inputs) -> None:
        self.index, self.kept = inputs.sample_index, Subset(inputs, np.arange(len(inputs)))
        self.report = Report(self._count(self.kept.numbers), {}, self._count(self.kept.numbers))

    def _count(self, numbers: NDArray[np.int64]) -> Counts:
        groups = int((self.index.group[numbers] == numbers).sum())
        return Counts(len(numbers), groups, int(self.index.length[numbers].sum()))

    def drop(self, rule: str, is_dropped: NDArray[np.bool_]) -> None:
        """Drop the groups of those of the samples that are left which `is_dropped` marks."""
        numbers, report = self.kept.numbers, self.report
        group, is_gone = self.index.group[numbers], np.zeros(len(self.index.group), bool)
        is_gone[group[is_dropped]] = True
        self.kept = Subset(self.kept.whole, numbers[~is_gone[group]])
        report.removed[rule], report.written = self._count(numbers[is_gone[group]]), self._count(self.kept.numbers)
        if not self.kept:
            removed = ", ".join(f"{name} removed {counts.samples:,}" for name, counts in report.removed.items())
            notes = f" The condition is NULL for {report.undecided:,} of them." if report.undecided else ""
            notes += " A group is dropped if any of its samples is." * (not is_dropped.all())
            raise ConfigError(f"none of the {report.read.samples:,} samples is left to write: {removed}.{notes}")


def _weighting(expression: str, samples: Subset, seed: int) -> NDArray[np.float64]:
    from datastream.select.expressions import evaluate

    values = evaluate("weight", expression, samples, seed, number=True)
    factors: NDArray[np.float64] = values.to_numpy(zero_copy_only=False)
    for place in np.flatnonzero(~np.isfinite(factors))[:1]:
        raise ConfigError(
            f"weight is {values[place].as_py() if values[place].is_valid else 'NULL'} for sample "
            f"{samples.numbers[place]}, but it must be a finite number. For a missing value, write coalesce(..., 1)."
        )

    if len(negative := np.flatnonzero(factors < 0)):
        warnings.warn(
            f"weight is negative for {len(negative):,} samples, such as sample {samples.numbers[negative[0]]}, so "
            "training makes their answers less likely. To stop at 0, write greatest(..., 0).",
            DatastreamWarning,
            stacklevel=3,
        )
    return factors
