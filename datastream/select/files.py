"""The datasets that a selection reads, and the compact one that it writes."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from numpy.typing import NDArray

from datastream.errors import ConfigError
from datastream.sample.channel import LOSS_WEIGHTS, merge_channels
from datastream.sample.chunk import Chunk
from datastream.sample.ids import ID_COLUMNS, Numbers
from datastream.sample.sample import Sample
from datastream.sample.samples import SameRows, SampleSequence, with_column
from datastream.sample.scopes import all_scopes, batches_apart
from datastream.sample.source_records import RecordRefs
from datastream.store.dataset import Dataset
from datastream.store.importing.importer import scaled_weights
from datastream.store.locate import folder_at
from datastream.store.mixture import Mixture, as_samples
from datastream.store.subset import Subset
from datastream.store.writer import write_dataset

Location = str | os.PathLike[str]

MAX_KEPT_SCOPES = 16


class JoinedInputs(Mixture):
    """Datasets end to end."""

    def __init__(self, data: Any, mixed_templates: bool = False) -> None:
        given = list(map(as_samples, as_list(data)))
        if any(part.weights is not None for part in given):
            raise ConfigError("a dataset cannot store a mixture's weights. Pass a list of its sources.")
        sources = [source for part in given for source in part.sources]
        if not any(sources):
            raise ConfigError("the input has no samples.")
        super().__init__(sources, mixed_templates=mixed_templates)

    def check_are_not(self, out: Location) -> None:
        stored = (dataset.location for dataset in self.datasets)
        if _resolved(folder_at(out).location) in map(_resolved, stored):
            raise ConfigError(f"{folder_at(out).location} is both an input and the output. Choose a new folder for it.")


def as_list(data: Any) -> list[Any]:
    """Return a list of datasets, which a list of `Sample` is not."""
    return list(data) if isinstance(data, list | tuple) and data and not isinstance(data[0], Sample) else [data]


def _resolved(location: str) -> str:
    return location.rstrip("/") if "://" in location else str(Path(location).resolve())


def columns_of(subset: Subset, *names: str) -> Iterator[pa.RecordBatch]:
    """Yield some record columns of each chunk, and copy no tokens."""
    for number in range(len(subset.chunk_starts) - 1):
        own, rows = subset.place(number)
        batch = subset.whole.chunk(own).batch.select(names)
        yield batch if len(rows) == len(batch) else batch.take(rows)


def write_compact(
    out: Location, subset: Subset, shard_bytes: int, compress: bool | None, factors: NDArray[np.float64] | None = None
) -> tuple[Dataset, int]:
    """Write samples as few, full shards. Return the dataset and the count of samples whose ids got a suffix.

    Each scope of ids takes files of its own. So scopes are merged, unless they share ids and are few enough to be kept.

    Args:
        factors: Multiplies each sample's loss weights.
    """
    samples = subset if factors is None else Reweighted(subset, factors)
    scopes = all_scopes(subset)
    meeting = 0 if scopes is None else _count_meeting(subset, scopes)
    if scopes is not None and meeting and len(np.unique(scopes)) <= MAX_KEPT_SCOPES:
        return write_dataset(out, samples, shard_bytes=shard_bytes, compress=compress), 0
    return write_dataset(
        out, _OneScope(samples, renames=meeting > 0), shard_bytes=shard_bytes, compress=compress
    ), meeting


def _count_meeting(subset: Subset, scopes: Numbers) -> int:
    """Count the samples that have an id which an earlier scope uses too."""
    meets = np.zeros(len(subset), bool)
    for name in ID_COLUMNS:
        ids = pa.chunked_array([batch[name].cast(pa.large_string()) for batch in columns_of(subset, name)])
        first = pc.index_in(ids, ids, skip_nulls=True).fill_null(-1).to_numpy()
        meets |= (first >= 0) & (scopes[first] != scopes)
    return int(meets.sum())


class _OneScope(SameRows):
    """What is written as a single scope. With `renames`, the ids that would meet there get a suffix."""

    def __init__(self, base: SampleSequence, renames: bool) -> None:
        super().__init__(base)
        self._renames = renames

    def chunk(self, number: int) -> Chunk:
        return self.base.chunk(number)

    def batches_by_scope(self) -> Iterable[Iterable[pa.RecordBatch]]:
        if self._renames:
            return [batches_apart(self.base, verify=True)]
        return [(self.base.verified_chunk(number).batch for number in range(len(self.chunk_starts) - 1))]


class Reweighted(SameRows):
    """Samples whose loss weights are multiplied by a factor each. Their records note it, for other tokenizers."""

    def __init__(self, base: Subset, factors: NDArray[np.float64]) -> None:
        super().__init__(base)
        self._numbers, self._factors = base.numbers, factors

    def chunk(self, number: int) -> Chunk:
        """Only ids are read this way."""
        return self.base.chunk(number)

    def verified_chunk(self, number: int) -> Chunk:
        chunk, first = self.base.verified_chunk(number), self.chunk_starts[number]
        factors = self._factors[first : first + len(chunk)]
        if (factors == 1).all():
            return chunk
        column = scaled_weights(chunk.columns.get(LOSS_WEIGHTS.name), factors, chunk.response_lengths)
        is_finite = np.isfinite(column.values)
        if not is_finite.all():
            row = column.offsets.searchsorted(is_finite.argmin(), "right") - 1
            raise ConfigError(
                f"weight is {factors[row]} for sample {self._numbers[first + row]}, which makes a loss weight too "
                "large for float32."
            )
        channels = merge_channels(self.channels, [LOSS_WEIGHTS])
        return Chunk(with_column(chunk.batch, channels, LOSS_WEIGHTS, column), channels)

    def record_refs(self, indices: Numbers) -> RecordRefs:
        refs = self.base.record_refs(indices)
        if not refs.has_details:
            return refs
        pairs = zip(refs.read(), self._factors[indices].tolist(), strict=True)
        return RecordRefs.holding([record and replace(record, weight=record.weight * by) for record, by in pairs])
