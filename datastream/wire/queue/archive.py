"""Copying each complete group into an ordinary dataset, exactly once, behind the backs of the queue's clients."""

import threading
import time

from datastream.errors import DatastreamError
from datastream.store.compaction import append_compacting
from datastream.wire.queue.files import LOG
from datastream.wire.queue.opening import dataset_size
from datastream.wire.queue.reading import GroupRows, read_samples, stored_rows
from datastream.wire.queue.records import DatasetCopy, PutFile
from datastream.wire.queue.state import QueueState
from datastream.wire.queue.tables import QueueTables

_WRITE_BYTES = 64 << 20
# Seconds.
_LOOK_EVERY = 0.5
_WRITE_EVERY = 10
_RETRY_AFTER = 30


class Archive:
    """For a queue without a dataset it copies nothing, and only lets the queue forget its files."""

    def __init__(self, state: QueueState) -> None:
        self._state = state
        self._one_writer = threading.Lock()

    def run(self, stop: threading.Event) -> None:
        due = time.monotonic() + _WRITE_EVERY
        while not stop.wait(_LOOK_EVERY):
            try:
                if time.monotonic() >= due:
                    self.flush()
                    due = time.monotonic() + _WRITE_EVERY
                elif self._state.has_dataset:
                    self._copy_full_writes(stop)
            except (DatastreamError, OSError) as error:
                LOG.warning("the dataset lags behind the queue, which keeps every put meanwhile: %s", error)
                stop.wait(_RETRY_AFTER)

    def flush(self) -> None:
        """Return once the dataset holds every group that was complete before the call."""
        with self._state.transaction() as tables:
            goal = tables.counts.groups
        self._copy_up_to(goal)

    def _copy_full_writes(self, stop: threading.Event) -> None:
        while not stop.is_set():
            with self._state.transaction() as tables:
                goal = _end_of_next_write(tables)
                if goal == tables.counts.groups:
                    return
            self._copy_up_to(goal)

    def _copy_up_to(self, goal: int) -> None:
        state = self._state
        with self._one_writer:
            while True:
                with state.transaction() as tables:
                    self._settle(tables)
                    first = tables.counts.copied_groups
                    if first >= goal:
                        return
                    groups = tables.groups_between(first, _end_of_next_write(tables))
                    files, rows = tables.files_of(groups), GroupRows(groups)
                    tables.save_copy(DatasetCopy(first, first + len(groups), tables.counts.dataset_samples, len(rows)))
                self._write(rows, files)

    def _write(self, rows: GroupRows, files: dict[int, PutFile]) -> None:
        samples = read_samples(rows, lambda number: stored_rows(self._state.files, files[number]))
        append_compacting(self._state.folder, samples, shard_bytes=2 * _WRITE_BYTES)

    def _settle(self, tables: QueueTables) -> None:
        """Find out whether the last write reached the dataset. It may have failed, or been killed at any point."""
        first_group = tables.counts.copied_groups
        stored, copy = dataset_size(self._state.folder, tables, self._state.path), tables.unfinished_copy()
        if copy is not None and stored > copy.place:
            tables.counts.copied_groups, tables.counts.dataset_samples = copy.stop_group, stored
        elif copy is not None:
            tables.remove_copy(copy)
        self._state.free_files(tables, first_group)


def _end_of_next_write(tables: QueueTables) -> int:
    """Return the first group after about `_WRITE_BYTES`. A put is never cut, so that its samples keep their order."""
    size = 0
    for first_group, file_bytes in tables.uncopied_files():
        if size >= _WRITE_BYTES and first_group > tables.counts.copied_groups:
            return first_group
        size += file_bytes
    return tables.counts.groups
