"""A queue's database together with its files, and the transactions in which both change."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import filelock

from datastream.errors import DatastreamError, QueueError, QueueTimeoutError, StorageError
from datastream.wire.queue.files import QUEUE_FOLDER
from datastream.wire.queue.opening import open_database
from datastream.wire.queue.put_files import PutFiles
from datastream.wire.queue.rates import Rates
from datastream.wire.queue.tables import QueueTables

Patience = Callable[[], float]
"""Returns for how many more seconds the caller will wait."""

_Result = TypeVar("_Result")
_CHECK_PATIENCE_EVERY = 0.2
_MOST_REQUESTS_A_COMMIT = 64


@dataclass(frozen=True)
class QueueLimits:
    """The options of a `Server` that its rules depend on."""

    max_staleness: int | None
    max_waiting: int
    max_put_bytes: int
    group_timeout: float | None = None
    mixed_templates: bool = False


class NotYetError(Exception):
    """A request has to wait. The message says what for."""


@dataclass
class _Commit:
    """Requests that are written to disk together."""

    requests: int = 0
    has_changes: bool = False
    new_files: list[str] = field(default_factory=list)
    unneeded_files: list[str] = field(default_factory=list)
    outcome: Future[None] = field(default_factory=Future)


class QueueState:
    """Holds a folder until `close`. Nothing that outlasts a restart is kept in memory."""

    def __init__(self, folder: Path, *, has_dataset: bool) -> None:
        self.folder, self.has_dataset, own = folder, has_dataset, folder / QUEUE_FOLDER
        self.files, self.rates = PutFiles(own), Rates()
        self.unusable: dict[str | None, dict[str, int]] = {}
        """For each tenant and source, the waiting rollouts that the next step is known to drop. They take no room."""
        self._turn, self._in_line = threading.Lock(), list[None]()
        self._commit = _Commit()
        self._changed = threading.Condition()
        self.changes = 0
        """Goes up with each commit that has changed anything."""
        self._is_closed = False
        with ExitStack() as stack:
            # The kernel releases this lock when its holder dies, so a killed server blocks nobody.
            try:
                stack.enter_context(filelock.FileLock(own / ".lock", blocking=False, thread_local=False))
            except filelock.Timeout:
                raise StorageError(f"another server is using {own}. Stop it, or use another folder.") from None
            self._database = open_database(folder, self.files)
            stack.callback(self._database.close)
            self._closing = stack.pop_all()
        self.path = self._database.path

    @contextmanager
    def transaction(self) -> Iterator[QueueTables]:
        """Read or change the state alone. An error undoes the block, and nothing leaves it before it is on disk.

        Requests that arrive during a commit take their turns after it, and the last of them commits for all.
        """
        commit = None
        self._in_line.append(None)
        try:
            with self._turn:
                self._in_line.pop()
                if self._is_closed:
                    raise QueueError("the server has stopped.")
                commit = self._commit
                commit.requests += 1
                try:
                    with self._savepoint() as tables:
                        yield tables
                finally:
                    is_due = not self._in_line or commit.requests >= _MOST_REQUESTS_A_COMMIT
                    if is_due or not self._database.in_transaction:
                        self._finish_commit()
        finally:
            if commit is not None:
                commit.outcome.result()

    @contextmanager
    def _savepoint(self) -> Iterator[QueueTables]:
        database, commit = self._database, self._commit
        if not database.in_transaction:
            database.execute("BEGIN")
        database.execute("SAVEPOINT request")
        tables = QueueTables(database)
        try:
            yield tables
            has_changes = tables.finish()
            for name in tables.unneeded_files:
                self.files.withdraw(name)
        except BaseException:
            if database.in_transaction:  # on a full disk, SQLite may have undone all
                self._undo_request()
            raise
        commit.has_changes |= has_changes
        commit.new_files += tables.new_files
        commit.unneeded_files += tables.unneeded_files

    def _undo_request(self) -> None:
        try:
            self._database.execute("ROLLBACK TO request")
        except DatastreamError:
            self._database.execute("ROLLBACK")

    def _finish_commit(self) -> None:
        commit, self._commit = self._commit, _Commit()
        try:
            if not self._database.in_transaction:
                if commit.requests > 1:
                    raise StorageError(f"cannot write to {self.path}. Check that its disk has room.")
            else:
                if commit.unneeded_files:
                    self.files.sync_names()
                self._database.execute("COMMIT")
        except Exception as error:  # new files stay until the next start, in case the commit did reach the disk
            with suppress(DatastreamError):
                self._database.execute("ROLLBACK")
            commit.outcome.set_exception(error)
            return
        for name in commit.new_files:
            if name not in commit.unneeded_files:
                self.files.confirm(name)
        for name in commit.unneeded_files:
            self.files.remove(name)
        if commit.has_changes:
            self.wake()
        commit.outcome.set_result(None)

    def when_possible(self, attempt: Callable[[QueueTables], _Result], patience: Patience) -> _Result:
        """Run `attempt` in a transaction, and again after each change for as long as it raises `NotYetError`."""
        while True:
            seen = self.changes
            try:
                with self.transaction() as tables:
                    return attempt(tables)
            except NotYetError as error:
                problem = str(error)
            while True:
                seconds = patience()
                if seconds <= 0:
                    raise QueueTimeoutError(problem)
                with self._changed:
                    if self.changes != seen or self._changed.wait(min(seconds, _CHECK_PATIENCE_EVERY)):
                        break

    def wake(self) -> None:
        """Let the requests that wait try again."""
        with self._changed:
            self.changes += 1
            self._changed.notify_all()

    def free_files(self, tables: QueueTables, first_group: int = 0) -> None:
        """Have the files that nothing needs, of the groups from `first_group` on, deleted with this transaction."""
        if not self.has_dataset and tables.unfinished_copy() is None:
            tables.counts.copied_groups = tables.counts.groups
        tables.forget_unneeded_files(first_group)

    def close(self) -> None:
        with self._turn:
            if not self._is_closed:
                self._is_closed = True
                self._finish_commit()
                with suppress(DatastreamError):  # one file again, which can also be read from a read-only copy
                    self._database.execute("PRAGMA journal_mode = DELETE")
                self._closing.close()


def queue_name(tenant: str | None) -> str:
    return "the queue" if tenant is None else f"the queue of adapter {tenant:.200}"
