"""Splitting data into a train and a test set, by its content."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datastream.errors import ConfigError, StorageError
from datastream.sample.ids import Numbers
from datastream.sample.samples import SampleSequence
from datastream.select.files import JoinedInputs, Location, write_compact
from datastream.select.groups import Amount, GroupDraw, lowest_connected
from datastream.store.dataset import Dataset
from datastream.store.folder import LocalFolder
from datastream.store.locate import folder_at
from datastream.store.manifest import MANIFEST
from datastream.store.subset import Subset
from datastream.store.writer import check_can_create


def split_dataset(
    data: Any, out: Location, *, test: Amount, seed: int = 0, shard_bytes: int = 64 << 20, compress: bool | None = None
) -> tuple[Dataset, Dataset]:
    """Write `out/train` and `out/test`, and return them. Groups that share a record are on one side, and in order.

    Args:
        data: A dataset or its path, or anything else that `select_dataset` takes.
        out: The folder or URL in which the two datasets are made.
        test: The size of the test set in distinct groups: a count such as 100, or a share such as 0.1 or "10%".
        seed: Decides which groups those are.
        shard_bytes: The size at which a new shard starts.
        compress: Whether the shards are compressed. By default they are on object storage.
    """
    inputs = JoinedInputs(data)
    paths = [_inside(os.fspath(out), name) for name in ("train", "test")]
    for path in (out, *paths):
        inputs.check_are_not(path)
    train_part, test_part = split(inputs, test, seed)
    check_can_create(paths[0])
    held_out = _if_written(paths[1], test_part, shard_bytes)
    if held_out:  # by a split that was killed before its second write
        return write_compact(paths[0], train_part, shard_bytes, compress)[0], held_out
    check_can_create(paths[1])
    held_out, _ = write_compact(paths[1], test_part, shard_bytes, compress)
    try:
        return write_compact(paths[0], train_part, shard_bytes, compress)[0], held_out
    except BaseException:
        with suppress(StorageError):
            _take_back(held_out)
        raise


def _inside(location: str, name: str) -> str:
    if "://" not in location:
        return str(Path(location, name))
    root, mark, query = location.partition("?")
    return f"{root.rstrip('/')}/{name}{mark}{query}"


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
    """Return the dataset at `path`, if it has just what writing the samples would give."""
    manifest = folder_at(path).manifest()
    if manifest is None:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        wanted = write_compact(scratch, samples, shard_bytes, False)[0].manifest
    is_same = [entry.content_sha256 for entry in wanted.files] == [entry.content_sha256 for entry in manifest.files]
    return Dataset(folder_at(path), manifest) if is_same else None


def split(
    samples: SampleSequence, test: Amount, seed: int, name: str = "test", released: bool = False
) -> tuple[Subset, Subset]:
    """Return the train and the test set as views. `name` is the option that gave `test`."""
    (parts,) = split_each({name: samples}, test, seed, released)
    return parts


def split_each(
    datasets: Mapping[str, SampleSequence], test: Amount, seed: int, released: bool = False
) -> list[tuple[Subset, Subset]]:
    """Split each dataset, and hold a record out of all of them if one does. No shard of version 3 is read.

    Args:
        datasets: By the name that an error gives to `test`.
        released: Draws by place, as runs did before splits went by content, so that those can resume.
    """
    draw, parts = GroupDraw("test", test, seed), list(datasets.values())
    if released:
        held_out = [draw.by_place(part.sample_index.group) for part in parts]
    else:
        held_out = _held_out_by_content(parts, draw)
    for name, is_test in zip(datasets, held_out, strict=True):
        if is_test.all():
            groups = len(np.unique(datasets[name].sample_index.group))
            raise ConfigError(
                f"{name} is {test}, which takes all {groups:,} groups and leaves none to train on. Lower it."
            )
    return [
        (Subset(part, np.flatnonzero(~is_test)), Subset(part, np.flatnonzero(is_test)))
        for part, is_test in zip(parts, held_out, strict=True)
    ]


def _held_out_by_content(parts: list[SampleSequence], draw: GroupDraw) -> list[NDArray[np.bool_]]:
    """Groups that share a record count as one, which goes by the lowest of its record ids."""
    starts = np.cumsum([0, *map(len, parts)])
    groups = np.concatenate([_groups_with_documents(part) + first for part, first in zip(parts, starts, strict=False)])
    ids = np.concatenate([part.record_ids(np.arange(len(part))) for part in parts])
    distinct, labels = np.unique(ids, return_inverse=True)
    lowest = np.split(lowest_connected(labels, groups), starts[1:-1])
    is_test = np.zeros(len(distinct), bool)
    for own in lowest:
        candidates = np.flatnonzero(np.bincount(own))
        is_test[candidates[draw.by_hash(distinct[candidates])]] = True
    return [is_test[own] for own in lowest]


def _groups_with_documents(samples: SampleSequence) -> Numbers:
    """Return each sample's group. Where pieces are not recorded, as in version 1 and 2, those that look like one join.

    A document that `convert` cut is a run of samples of the greatest length, all trained, and then a shorter one.
    """
    index, numbers = samples.sample_index, np.arange(len(samples))
    is_full = (index.length == index.length.max(initial=0)) & (index.targets == index.length - 1)
    if samples.origin is None or is_full[:-1].all():  # blocks of one size are not from documents that were cut
        return index.group
    is_unrecorded = samples.record_refs(numbers).keys()["record_id"] == 0
    continues = np.append(False, (is_full & is_unrecorded)[:-1])
    return lowest_connected(index.group, np.maximum.accumulate(np.where(continues, 0, numbers)))
