"""What became of each sample in a queue's dataset. It reads the queue's folder, whether or not a server is running."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from datastream.errors import ConfigError, FormatError, OutOfRangeError, check_count
from datastream.sample.channel import ADVANTAGES
from datastream.sample.ids import Numbers
from datastream.sample.samples import Samples, SampleSequence
from datastream.sample.scopes import own_chunks
from datastream.store.dataset import Dataset
from datastream.store.folder import LocalFolder
from datastream.wire.queue.database import Database
from datastream.wire.queue.files import QUEUE_FOLDER
from datastream.wire.queue.reading import GroupRows, as_trained
from datastream.wire.queue.records import DatasetCopy, FormedStep
from datastream.wire.queue.schema import DATABASE
from datastream.wire.queue.tables import QueueTables
from datastream.wire.recorded_advantages import decode_advantages

_SHOWN_AS = {"held": "trained", "unknown": None}


def history_columns(dataset: Dataset) -> dict[str, pa.Array] | None:
    """Return `step`, `fate` and `source` for each sample, or None if the dataset is not a queue's. No token is read.

    Only a sample that was trained has a step. All three are null for one that a journal had already forgotten.
    """
    if _database_of(dataset) is None:
        return None
    facts = np.full((len(dataset), 3), None, object)
    with _reading(dataset) as tables:
        for copy in _copies_in(tables, dataset):
            rows = _rows_of(tables, copy)
            fates = tables.fates(copy.first_group, copy.stop_group)
            own = [
                (step, _SHOWN_AS.get(fate, fate), group.source)
                for group, (fate, step) in zip(rows.groups, fates, strict=True)
            ]
            facts[copy.place : copy.place + copy.samples] = np.array(own, object)[rows.group]
    kinds = {"step": pa.int64(), "fate": pa.string(), "source": pa.string()}
    return {name: pa.array(column, kind) for (name, kind), column in zip(kinds.items(), facts.T, strict=True)}


def check_has_no_evaluation(samples: SampleSequence) -> None:
    """Refuse to train on rollouts that were put only for evaluation, in a queue's folder or in any view of one."""
    locations = [dataset.location for dataset in samples.datasets if _has_evaluation(dataset)]
    if locations and _is_evaluation(samples).any():
        raise ConfigError(
            f"{locations[0]} is a queue's folder with evaluation rollouts, which must not be trained. Copy the "
            """others with `datastream select --where "sample.fate IS DISTINCT FROM 'evaluation'"`."""
        )


def _has_evaluation(dataset: Dataset) -> bool:
    if _database_of(dataset) is None:
        return False
    with _reading(dataset) as tables:
        return tables.has_evaluation_groups()


def _is_evaluation(samples: SampleSequence) -> NDArray[np.bool_]:
    if samples.whole is not samples:
        return _is_evaluation(samples.whole).take(samples.numbers_in_whole(np.arange(len(samples))))
    if samples.sources[0] is not samples:
        return np.concatenate([_is_evaluation(source) for source in samples.sources])
    columns = history_columns(samples) if isinstance(samples, Dataset) else None
    if columns is None:
        return np.zeros(len(samples), bool)
    return np.array([fate == "evaluation" for fate in columns["fate"].to_pylist()], bool)


def trained_step(dataset: Dataset, step: int) -> tuple[Numbers, Samples]:
    """Return the numbers of the samples that a step trained, and those samples with the advantages that it gave them.

    If the folder has several adapters, they are those of each one's step. If a queue was taken over, they are those
    of the latest run that reached the step.
    """
    check_count("step", step, 0)
    if _database_of(dataset) is None:
        raise ConfigError(f"{dataset.location} has no steps. Only the folder of a queue records them.")
    with _reading(dataset) as tables:
        steps = tables.steps_numbered(step)
        if not steps:
            raise OutOfRangeError(f"the queue in {dataset.location} has no record of a step {step}.")
        parts = [_trained(tables, dataset, formed) for formed in steps]
    batches = [chunk.batch for _, samples in parts for chunk in own_chunks(samples)]
    channels = [channel for _, samples in parts for channel in samples.channels]
    places = np.concatenate([places for places, _ in parts])
    return places, Samples.from_checked(batches, channels, dataset.scopes(places), dataset.facts, dataset.scope_names)


def _trained(tables: QueueTables, dataset: Dataset, step: FormedStep) -> tuple[Numbers, Samples]:
    rows = GroupRows(tables.groups(step.groups))
    known: dict[tuple[int, int], int] = {}
    for copy in _copies_in(tables, dataset):
        if copy.first_group <= step.groups[-1] and copy.stop_group > step.groups[0]:
            stored = _rows_of(tables, copy)
            known |= dict(zip(_addresses(stored), range(copy.place, copy.place + copy.samples), strict=True))
    places = np.array([known.get(address, -1) for address in _addresses(rows)], np.int64)
    if (places < 0).any():
        raise OutOfRangeError(
            f"{dataset.location} does not have all samples of step {step.staleness.step}. A server adds them within "
            "ten seconds, unless it has --no-dataset."
        )
    samples, recorded = as_trained(dataset.take(places), rows, step), tables.advantages_of(step)
    if recorded is not None:
        samples = samples.with_channel(ADVANTAGES, decode_advantages(recorded))
    return places, samples


def _rows_of(tables: QueueTables, copy: DatasetCopy) -> GroupRows:
    rows = GroupRows(tables.groups_between(copy.first_group, copy.stop_group))
    if len(rows) != copy.samples:
        raise FormatError("the queue's database is damaged: its groups are not the samples that it has copied.")
    return rows


def _addresses(rows: GroupRows) -> Iterator[tuple[int, int]]:
    return zip(rows.file.tolist(), rows.row.tolist(), strict=True)


def _copies_in(tables: QueueTables, dataset: Dataset) -> list[DatasetCopy]:
    """The server may have added to the folder since the dataset was opened."""
    return [copy for copy in tables.copies() if copy.place + copy.samples <= len(dataset)]


def _database_of(dataset: Dataset) -> Path | None:
    if not isinstance(dataset.folder, LocalFolder):
        return None
    path = dataset.folder.path / QUEUE_FOLDER / DATABASE
    return path if path.exists() else None


@contextmanager
def _reading(dataset: Dataset) -> Iterator[QueueTables]:
    path = _database_of(dataset)
    assert path is not None
    with closing(Database(path, "ro")) as database:
        database.execute("BEGIN")
        yield QueueTables(database)
