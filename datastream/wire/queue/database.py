"""A queue's SQLite file: checked records in and out, and SQLite's errors as ours."""

import functools
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from datastream.errors import DatastreamError
from datastream.store.sqlite import storage_error
from datastream.wire.queue.files import damaged
from datastream.wire.queue.records import unsealed
from datastream.wire.queue.schema import QUEUE_STATE, SCHEMA

_Record = TypeVar("_Record", bound=msgspec.Struct)
_DECLARATIONS = "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL ORDER BY name"


@functools.cache
def _expected_declarations() -> list[Any]:
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.text_factory = bytes
        connection.executescript(SCHEMA)
        return connection.execute(_DECLARATIONS).fetchall()


class Database:
    """One thread uses it at a time. `mode` is SQLite's: "ro", "rw", or "rwc" to create the file."""

    def __init__(self, path: Path, mode: str) -> None:
        self.path = path
        try:
            self._connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode={mode}", uri=True, isolation_level=None, check_same_thread=False
            )
        except sqlite3.Error as error:
            raise self._explained(error) from error
        self._connection.text_factory = bytes
        try:
            self.execute("PRAGMA synchronous = FULL")
            self.execute("PRAGMA temp_store = MEMORY")
            if mode == "rwc":
                self._connection.executescript(f"BEGIN; {SCHEMA} PRAGMA user_version = {QUEUE_STATE.newest}; COMMIT;")
            version = self.value("PRAGMA user_version")
            if version == 0:
                raise damaged(path, "it is empty")
            QUEUE_STATE.check(version, str(path))
            if self.execute(_DECLARATIONS) != _expected_declarations():  # a view or a trigger could run for ever
                raise damaged(path, "its tables are not those of a queue")
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.Error):
                raise self._explained(error) from error
            raise

    def execute(self, sql: str, *parameters: object) -> list[Any]:
        """Run one statement, and return its rows."""
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._explained(error) from error

    def value(self, sql: str, *parameters: object) -> Any:
        """Return the first value of the first row, or None. Text comes as bytes."""
        rows = self.execute(sql, *parameters)
        return rows[0][0] if rows else None

    def records(self, kind: type[_Record], selection: str, *parameters: object) -> list[_Record]:
        """Return the records of the rows in `selection`, which is what follows FROM."""
        # As one value, because Python gives up the interpreter's lock for each row, and may wait long to get it back.
        lines = self.value(f"SELECT group_concat(record, char(10)) FROM (SELECT record FROM {selection})", *parameters)
        if lines is None:
            return []
        try:
            return msgspec.json.decode(unsealed(lines), type=list[kind])  # type: ignore[valid-type]
        except ValueError as error:
            raise damaged(self.path, str(error)) from None

    def record(self, kind: type[_Record], selection: str, *parameters: object) -> _Record | None:
        found = self.records(kind, selection, *parameters)
        return found[0] if found else None

    @property
    def in_transaction(self) -> bool:
        return self._connection.in_transaction

    @property
    def changes(self) -> int:
        """How many rows have been written through this connection."""
        return self._connection.total_changes

    def close(self) -> None:
        self._connection.close()

    def _explained(self, error: Exception) -> DatastreamError:
        return storage_error(self.path, error) or damaged(self.path, str(error))
