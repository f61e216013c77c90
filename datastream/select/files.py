"""The datasets that a selection reads, and the compact one that it writes."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datastream.errors import ConfigError
from datastream.sample.chunk import Chunk
from datastream.sample.ids import ID_COLUMNS, Numbers
from datastream.sample.images.settings import common_settings
from datastream.sample.origin import common_origin
from datastream.sample.sample import Sample
from datastream.sample.samples import SampleBatches, SampleSequence
from datastream.sample.scopes import all_scopes, batches_apart
from datastream.store.dataset import Dataset
from datastream.store.locate import folder_at
from datastream.store.mixture import Mixture, as_samples
from datastream.store.subset import Subset
from datastream.store.writer import write_dataset

Location = str | os.PathLike[str]
Change = Callable[[Chunk, int], Chunk]
"""Takes a chunk and the number of its first sample."""

MAX_KEPT_SCOPES = 16


class Inputs(Mixture):
    """Datasets end to end. A shard is verified when it is first read, so that no damage is copied."""

    def __init__(self, data: Any) -> None:
        given = list(map(as_samples, as_list(data)))
        if any(part.weights is not None for part in given):
            raise ConfigError("a dataset cannot store a mixture's weights. Pass a list of its sources.")
        sources = [source for part in given for source in part.sources]
        if not any(sources):
            raise ConfigError("the input has no samples.")
        self.names = [source.location or f"input {number}" for number, source in enumerate(sources)]
        common_origin(zip(self.names, (source.origin for source in sources), strict=True))
        common_settings(zip(self.names, (source.image_processor for source in sources), strict=True))
        super().__init__(sources)
        self._verified: set[int] = set()

    def chunk(self, number: int) -> Chunk:
        chunk = super().chunk(number) if number in self._verified else super().verified_chunk(number)
        self._verified.add(number)
        return chunk

    def verified_chunk(self, number: int) -> Chunk:
        return self.chunk(number)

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


def write_compact(out: Location, subset: Subset, shard_bytes: int, change: Change | None = None) -> tuple[Dataset, int]:
    """Write samples as few, full shards. Return the dataset and the count of samples whose ids got a suffix.

    Each scope of ids takes two files. So scopes are merged, unless they share ids and are few enough to be kept.
    """
    scopes = all_scopes(subset)
    meeting = 0 if scopes is None else _count_meeting(subset, scopes)
    if scopes is not None and meeting and len(np.unique(scopes)) <= MAX_KEPT_SCOPES:
        return write_dataset(out, _Output(subset, change, scopes), shard_bytes=shard_bytes), 0
    output = _Output(subset, change, scopes if meeting else None)
    samples = SampleBatches(batches_apart(output)) if meeting else output
    dataset = write_dataset(out, samples, channels=output.channels, origin=output.origin, shard_bytes=shard_bytes)
    return dataset, meeting


def _count_meeting(subset: Subset, scopes: Numbers) -> int:
    """Count the samples that have an id which an earlier scope uses too."""
    meets = np.zeros(len(subset), bool)
    for name in ID_COLUMNS:
        ids = pa.chunked_array([batch[name].cast(pa.large_string()) for batch in columns_of(subset, name)])
        first = pc.index_in(ids, ids, skip_nulls=True).fill_null(-1).to_numpy()
        meets |= (first >= 0) & (scopes[first] != scopes)
    return int(meets.sum())


class _Output(SampleSequence):
    def __init__(self, subset: Subset, change: Change | None, scopes: Numbers | None) -> None:
        self._subset, self._change, self._scopes = subset, change, scopes
        self.channels, self.schema = subset.channels, subset.schema
        self.chunk_starts, self.origin = subset.chunk_starts, subset.origin

    def chunk(self, number: int) -> Chunk:
        chunk = self._subset.chunk(number)
        return self._change(chunk, int(self.chunk_starts[number])) if self._change else chunk

    def scopes(self, indices: Numbers) -> Numbers:
        return super().scopes(indices) if self._scopes is None else self._scopes.take(indices)
