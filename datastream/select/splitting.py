"""Splitting data into a train and a test set."""

import os
import tempfile
from contextlib import suppress
from typing import Any

import numpy as np

from datastream.errors import ConfigError, StorageError
from datastream.sample.samples import SampleSequence
from datastream.select.drawing import Amount, Draw
from datastream.select.files import Inputs, Location, write_compact
from datastream.store.dataset import Dataset
from datastream.store.folder import LocalFolder
from datastream.store.locate import folder_at
from datastream.store.manifest import MANIFEST
from datastream.store.subset import Subset
from datastream.store.writer import check_can_create


def split_dataset(
    data: Any, out: Location, *, test: Amount, seed: int = 0, shard_bytes: int = 64 << 20
) -> tuple[Dataset, Dataset]:
    """Write `out/train` and `out/test`, and return them. Each group goes to one of them, whole and in its order.

    Args:
        data: A dataset or its path, or anything else that `select_dataset` takes.
        out: The folder or URL in which the two datasets are made.
        test: The size of the test set in groups: a count such as 100, or a share such as 0.1 or "10%".
        seed: Decides which groups those are.
        shard_bytes: The size at which a new shard starts.
    """
    inputs = Inputs(data)
    root, mark, query = os.fspath(out).partition("?") if "://" in os.fspath(out) else (os.fspath(out), "", "")
    paths = [f"{root.rstrip('/')}/{name}{mark}{query}" if root else name for name in ("train", "test")]
    for path in (out, *paths):
        inputs.check_are_not(path)
    train_part, test_part = split(inputs, test, seed)
    check_can_create(paths[0])
    if held_out := _if_written(paths[1], test_part, shard_bytes):  # by a split that was killed before its second write
        return write_compact(paths[0], train_part, shard_bytes)[0], held_out
    check_can_create(paths[1])
    held_out, _ = write_compact(paths[1], test_part, shard_bytes)
    try:
        return write_compact(paths[0], train_part, shard_bytes)[0], held_out
    except BaseException:
        with suppress(StorageError):
            _take_back(held_out)
        raise


def _take_back(dataset: Dataset) -> None:
    """Delete a dataset that was just written, so that the split can be tried with other options.

    Only a lock makes that safe, so a remote one stays.
    """
    folder = dataset.folder
    if isinstance(folder, LocalFolder):
        with folder.writing():
            if folder.manifest() == dataset.manifest:
                folder.remove([MANIFEST, *(entry.name for entry in dataset.manifest.files)])


def _if_written(path: str, samples: Subset, shard_bytes: int) -> Dataset | None:
    """Return the dataset at `path`, if it has the very bytes that writing the samples would give."""
    if (manifest := folder_at(path).manifest()) is None:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        wanted = write_compact(scratch, samples, shard_bytes)[0].manifest
    is_same = [entry.sha256 for entry in wanted.files] == [entry.sha256 for entry in manifest.files]
    return Dataset(folder_at(path), manifest) if is_same else None


def split(samples: SampleSequence, test: Amount, seed: int, name: str = "test") -> tuple[Subset, Subset]:
    """Return the train and the test set as views, from the index alone. `name` is the option that gave `test`."""
    is_test = Draw("test", test, seed).of(group := samples.sample_index.group)
    if is_test.all():
        raise ConfigError(
            f"{name} is {test}, which takes all {len(np.unique(group)):,} groups and leaves none to train on. Lower it."
        )
    return Subset(samples, np.flatnonzero(~is_test)), Subset(samples, np.flatnonzero(is_test))
