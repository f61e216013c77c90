"""A recorder's episodes on disk, in one SQLite database. Requests that wait together share one commit."""

import asyncio
import sqlite3
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
import xxhash

from datastream.engine.protocol import Opening, Outcome, Summary
from datastream.engine.transcript import RecordedCall
from datastream.errors import ConfigError, FormatError, StorageError
from datastream.store.sqlite import storage_error

_VERSION = 1
_TABLES = f"""
    BEGIN;
    CREATE TABLE notes (name TEXT PRIMARY KEY, value);
    CREATE TABLE open (id TEXT PRIMARY KEY, secret TEXT, opening BLOB, engine TEXT);
    CREATE TABLE calls (episode TEXT, number INTEGER, call BLOB, answer BLOB, PRIMARY KEY (episode, number));
    CREATE TABLE images (episode TEXT, key TEXT, content BLOB, PRIMARY KEY (episode, key));
    CREATE TABLE ended (id TEXT PRIMARY KEY, time REAL, ending BLOB);
    CREATE INDEX ended_by_time ON ended (time);
    CREATE TABLE undelivered (id TEXT PRIMARY KEY, samples BLOB);
    PRAGMA user_version = {_VERSION};
    COMMIT;
"""
# SQLite keeps such an index up to date, and its integrity check compares it with each row.
_CHECKSUMS = """
    CREATE INDEX IF NOT EXISTS notes_checksum ON notes (checksum(name, value));
    CREATE INDEX IF NOT EXISTS open_checksum ON open (checksum(id, secret, opening, engine));
    CREATE INDEX IF NOT EXISTS calls_checksum ON calls (checksum(episode, number, call, answer));
    CREATE INDEX IF NOT EXISTS images_checksum ON images (checksum(episode, key, content));
    CREATE INDEX IF NOT EXISTS ended_checksum ON ended (checksum(id, ending));
    CREATE INDEX IF NOT EXISTS undelivered_checksum ON undelivered (checksum(id, samples));
"""
_REMEMBER_ENDED = 24 * 3600  # seconds, for a client that sends its `finish` again

_Statement = tuple[str, Sequence[Any]]


class Ending(msgspec.Struct):
    """All that is kept of an episode once it has ended."""

    id: str
    opening: Opening
    outcome: Outcome
    summary: Summary
    is_after_run: bool = False


class SavedEpisode(NamedTuple):
    id: str
    secret: str
    opening: Opening
    engine: str | None
    calls: list[RecordedCall]
    images: set[int]


class RecorderState:
    """Each method returns once its change is on disk. Changes are made in the order in which they are asked for."""

    def __init__(self, folder: Path, destination: str) -> None:
        self._path = folder / "episodes.sqlite"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = filelock.FileLock(folder / ".lock", timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise StorageError(
                f"another recorder keeps its episodes in {folder}. Give this one its own --state."
            ) from None
        self._path.touch(mode=0o600)  # it has the episodes' secrets
        self._database = sqlite3.connect(self._path, check_same_thread=False)
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[tuple[Sequence[_Statement], asyncio.Future[list[Any]]]] = []
        self._committing: asyncio.Task[None] | None = None
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Gets the error of a write that failed. Memory is then ahead of the disk, so the recorder has to stop."""
        try:
            self._prepare(destination)
        except BaseException as error:
            self._database.close()
            self._lock.release()
            if isinstance(error, sqlite3.Error | UnicodeDecodeError):
                raise storage_error(self._path, error) or self._damaged(str(error)) from None
            raise

    def _prepare(self, destination: str) -> None:
        database = self._database
        database.create_function("checksum", -1, _checksum, deterministic=True)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > _VERSION:
            raise FormatError(f"{self._path} was written by a newer release. Upgrade datastream.")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = FULL")
        if version == 0:
            database.executescript(_TABLES)
        (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
        if verdict != "ok":
            raise self._damaged(verdict)
        database.executescript(_CHECKSUMS)
        earlier = database.execute("SELECT value FROM notes WHERE name = 'destination'").fetchone()
        has_episodes = database.execute("SELECT id FROM open UNION ALL SELECT id FROM undelivered").fetchone()
        if has_episodes and earlier != (destination,):
            raise ConfigError(
                f"{self._path.parent} has episodes for {earlier[0]}, and not for {destination}. "
                "Give this recorder its own --state."
            )
        with database:
            database.execute("REPLACE INTO notes VALUES ('destination', ?)", [destination])

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(
            f"{self._path} is damaged: {cause}. Give the recorder a new --state, which loses only the episodes that "
            "were open or not yet delivered."
        )

    async def saved_episodes(self) -> list[SavedEpisode]:
        """Return the open episodes."""
        rows = await self._run(("SELECT * FROM open", []))
        saved = {
            name: SavedEpisode(name, secret, msgspec.json.decode(opening, type=Opening), engine, [], set())
            for name, secret, opening, engine in rows
        }
        for name, call in await self._run(("SELECT episode, call FROM calls ORDER BY episode, number", [])):
            saved[name].calls.append(msgspec.msgpack.decode(call, type=RecordedCall))
        for name, key in await self._run(("SELECT episode, key FROM images", [])):
            saved[name].images.add(int(key))
        return list(saved.values())

    async def open_groups(self) -> set[str | None]:
        rows = await self._run(("SELECT opening FROM open", []))
        return {msgspec.json.decode(opening, type=Opening).group_id for (opening,) in rows}

    async def open(self, episode: str, secret: str, opening: Opening) -> None:
        values = [episode, secret, msgspec.json.encode(opening)]
        await self._run(("INSERT OR IGNORE INTO open VALUES (?, ?, ?, NULL)", values))

    async def add_call(
        self, episode: str, engine: str, calls: dict[int, RecordedCall], answer: bytes, images: dict[int, bytes]
    ) -> None:
        """Store the last of some numbered calls with its answer and its new images, and the others as they now are."""
        *changed, (number, call) = calls.items()
        await self._run(
            ("INSERT INTO calls VALUES (?, ?, ?, ?)", [episode, number, msgspec.msgpack.encode(call), answer]),
            ("UPDATE open SET engine = ? WHERE id = ? AND engine IS NOT ?", [engine, episode, engine]),
            *(_changed_call(episode, *pair) for pair in changed),
            *(("REPLACE INTO images VALUES (?, ?, ?)", [episode, str(key), images[key]]) for key in images),
        )

    async def answer_again(self, episode: str, number: int, call: RecordedCall) -> bytes:
        """Store a call as it now is, and return its answer."""
        query = "SELECT answer FROM calls WHERE episode = ? AND number = ?"
        rows = await self._run(_changed_call(episode, number, call), (query, [episode, number]))
        return bytes(rows[0][0])

    async def images(self, episode: str) -> dict[int, bytes]:
        rows = await self._run(("SELECT key, content FROM images WHERE episode = ?", [episode]))
        return {int(key): content for key, content in rows}

    async def end(self, ending: Ending, samples: memoryview) -> None:
        """Replace an episode's calls with its samples, which are kept until they are delivered."""
        await self._run(
            (
                "DELETE FROM ended WHERE time < ? AND id NOT IN (SELECT id FROM undelivered)",
                [time.time() - _REMEMBER_ENDED],
            ),
            ("REPLACE INTO ended VALUES (?, ?, ?)", [ending.id, time.time(), msgspec.json.encode(ending)]),
            ("REPLACE INTO undelivered VALUES (?, ?)", [ending.id, samples]),
            ("DELETE FROM open WHERE id = ?", [ending.id]),
            ("DELETE FROM calls WHERE episode = ?", [ending.id]),
            ("DELETE FROM images WHERE episode = ?", [ending.id]),
        )

    async def ending(self, episode: str) -> Ending | None:
        rows = await self._run(("SELECT ending FROM ended WHERE id = ?", [episode]))
        return msgspec.json.decode(rows[0][0], type=Ending) if rows else None

    async def undelivered(self) -> list[Ending]:
        rows = await self._run(("SELECT ending FROM ended JOIN undelivered USING (id) ORDER BY time", []))
        return [msgspec.json.decode(ending, type=Ending) for (ending,) in rows]

    async def samples(self, episode: str) -> bytes:
        return bytes((await self._run(("SELECT samples FROM undelivered WHERE id = ?", [episode])))[0][0])

    async def mark_delivered(self, episodes: Sequence[str]) -> None:
        await self._run(*(("DELETE FROM undelivered WHERE id = ?", [episode]) for episode in episodes))

    async def note(self, name: str) -> Any:
        rows = await self._run(("SELECT value FROM notes WHERE name = ?", [name]))
        return rows[0][0] if rows else None

    async def set_note(self, name: str, value: int) -> None:
        await self._run(("REPLACE INTO notes VALUES (?, ?)", [name, value]))

    async def close(self) -> None:
        """Raises the error of a write that has failed."""
        if self._committing is not None:
            await self._committing
        self._thread.shutdown()
        self._database.close()
        self._lock.release()
        if self.failure.done():
            self.failure.result()

    def fail(self, message: str) -> None:
        if not self.failure.done():
            self.failure.set_exception(StorageError(message))

    async def _run(self, *statements: _Statement) -> list[Any]:
        """Run statements as a whole or not at all, and return their rows."""
        done: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self._waiting.append((statements, done))
        if self._committing is None:
            self._committing = asyncio.create_task(self._commit_waiting())
        return await done

    async def _commit_waiting(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            if not self.failure.done():
                try:
                    work = [statements for statements, _ in batch]
                    results = await asyncio.get_running_loop().run_in_executor(self._thread, self._commit, work)
                except Exception as error:
                    self.fail(str(storage_error(self._path, error) or f"cannot write {self._path}: {error}."))
            for place, (_, done) in enumerate(batch):
                if done.cancelled():
                    continue
                if self.failure.done():
                    done.set_exception(StorageError(str(self.failure.exception())))
                else:
                    done.set_result(results[place])
        self._committing = None

    def _commit(self, work: list[Sequence[_Statement]]) -> list[list[Any]]:
        with self._database:
            return [[row for statement in one for row in self._database.execute(*statement)] for one in work]


def _checksum(*values: object) -> bytes:
    return xxhash.xxh3_64_digest(msgspec.msgpack.encode(values))


def _changed_call(episode: str, number: int, call: RecordedCall) -> _Statement:
    return "UPDATE calls SET call = ? WHERE episode = ? AND number = ?", [msgspec.msgpack.encode(call), episode, number]
