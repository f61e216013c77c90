"""What a server makes of a disk that fails, and of the files that an earlier server left."""

import errno
import os
import resource
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from datastream import open_dataset
from datastream.errors import ConfigError, QueueError, StorageError
from datastream.wire.queue import archive
from datastream.wire.queue.database import Database
from datastream.wire.queue.state import QueueState
from tests.wire.helpers import assert_refused_untouched, group, numbers, step


@pytest.fixture
def database(serve, tmp_path):
    """Of a stopped server that holds group 0 in a step, and group 1."""
    serve().put(group(0) + group(1))
    step(serve(), 0, 2)
    serve.stop()
    return tmp_path / "queue" / "state.sqlite"


def newer(content):
    return content[:60] + (4).to_bytes(4, "big") + content[64:]


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("state.sqlite", lambda content: content.replace(b'"held_steps":1', b'"held_steps":2'), "match its checksum"),
        ("state.sqlite", lambda content: content[:5000], "is damaged"),
        ("state.sqlite", lambda _: b"", "it is empty"),
        ("state.sqlite", newer, "format version 4.*Upgrade"),
        ("puts/*", lambda content: content[:-1], "does not have the"),
        ("puts/*", lambda content: content.replace(b"g1", b"g2"), "checksum is not the one"),
    ],
)
def test_damage_is_named_and_nothing_is_changed(serve, tmp_path, database, pattern, change, message):
    (path,) = database.parent.glob(pattern)
    whole = path.read_bytes()
    path.write_bytes(change(whole))
    assert_refused_untouched(serve, tmp_path, f"{path.name} .*{message}")
    path.write_bytes(whole)
    assert numbers(step(serve(), 1, 2)) == [1]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("DELETE FROM groups WHERE fate = 'waiting'", "waiting groups are not those"),
        ("CREATE TRIGGER other AFTER INSERT ON keys BEGIN DELETE FROM keys; END", "tables are not those"),
    ],
)
def test_a_database_that_was_edited_is_refused(serve, tmp_path, database, sql, message):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(sql)
    assert_refused_untouched(serve, tmp_path, message)


@pytest.mark.parametrize("failing", [0, 1, "COMMIT"], ids=["the put's file", "its name", "the database"])
@pytest.mark.parametrize("own_thread_bytes", [1 << 30, 0], ids=["small", "large"])
def test_a_put_is_not_acknowledged_unless_all_of_it_is_synced(serve, monkeypatch, tmp_path, failing, own_thread_bytes):
    monkeypatch.setattr("datastream.wire.queue.put_files._OWN_THREAD_BYTES", own_thread_bytes)
    client, syncs, execute = serve(), iter(range(999)), Database.execute

    def fsync(_):
        if next(syncs) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    def commit(database, sql, *parameters):
        if sql == failing:
            raise StorageError("No space left on device")
        return execute(database, sql, *parameters)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync), patch.setattr(Database, "execute", commit)
        with pytest.raises(QueueError, match="No space left on device"):
            client.put(group(0), key="k")
    client.put(group(1))
    client.put(group(0), key="k")
    client = serve()
    assert numbers(step(client, 0, 4)) == numbers(open_dataset(tmp_path)) == [1, 0]
    assert (client.counters()["puts"], len(list(tmp_path.glob("queue/puts/*")))) == (2, 2)


def test_a_full_disk_refuses_a_step_and_the_server_goes_on(serve):
    client, limits = serve(), resource.getrlimit(resource.RLIMIT_FSIZE)
    client.put(group(0) + group(1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        with pytest.raises(QueueError, match="Check that its disk has room"):
            step(client, 0, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert numbers(step(client, 0, 4)) == [0, 1]


def test_requests_that_wait_are_committed_together_and_one_that_fails_undoes_only_itself(tmp_path, monkeypatch):
    commits, execute = [], Database.execute

    def add_key(state, number):
        with state.transaction() as tables:
            tables.add_keys({str(number): "stored"})
            if number == 3:
                raise ConfigError("refused")
        assert commits

    with closing(QueueState(tmp_path, has_dataset=False)) as state, ThreadPoolExecutor(8) as pool:
        monkeypatch.setattr(
            Database, "execute", lambda *call: (execute(*call), call[1] == "COMMIT" and commits.append(1))[0]
        )
        with state.transaction():
            results = [pool.submit(add_key, state, number) for number in range(8)]
            while len(state._in_line) < 8:
                threading.Event().wait(0.01)
        assert ([result.exception() is None for result in results], commits) == ([n != 3 for n in range(8)], [1])
        with state.transaction() as tables:
            assert [number for number in range(8) if not tables.contents_of_keys([str(number)])] == [3]


@pytest.mark.parametrize("is_written", [True, False])
def test_a_copy_to_the_dataset_that_was_cut_off_is_made_once(serve, tmp_path, monkeypatch, is_written):
    client, append = serve(), archive.append_compacting

    def cut_off(*arguments, **options):
        if is_written:
            append(*arguments, **options)
        raise StorageError("cut off")

    client.put(group(0))
    with monkeypatch.context() as patch, pytest.raises(StorageError):  # noqa: PT012
        patch.setattr(archive, "append_compacting", cut_off)
        serve.stop()
    serve().put(group(1))
    serve.stop()
    assert open_dataset(tmp_path) == group(0) + group(1)


@pytest.mark.parametrize("name", ["manifest.json", "queue/state.sqlite"])
@pytest.mark.parametrize("is_missing", [False, True], ids=["older", "missing"])
def test_a_folder_with_one_file_from_another_time_is_refused(serve, tmp_path, name, is_missing):
    copies = []
    for number in range(2):
        client = serve()
        client.put(group(number))
        step(client, number, 2), client.release(number)
        serve.stop()
        copies.append((tmp_path / name).read_bytes())
    (tmp_path / name).unlink() if is_missing else (tmp_path / name).write_bytes(copies[0])
    assert_refused_untouched(serve, tmp_path, f"{name} is damaged")
    (tmp_path / name).write_bytes(copies[1])
    assert (serve().counters()["puts"], numbers(open_dataset(tmp_path))) == (2, [0, 1])


def test_a_database_that_lacks_the_last_put_is_refused_also_without_a_dataset(serve, tmp_path, database):
    older = database.read_bytes()
    serve(dataset=False).put(group(2))
    serve.stop()
    database.write_bytes(older)
    assert_refused_untouched(serve, tmp_path, "lacks puts that the other files have", dataset=False)


def test_a_kill_on_either_side_of_a_puts_commit_leaves_it_whole_or_absent(serve, database):
    (path,) = database.parent.glob("puts/*")
    shutil.copy(path, path.with_name(f"{'0' * 32}.pending"))
    path.rename(path.with_suffix(".pending"))
    assert numbers(step(serve(), 1, 2)) == [1]
    assert list(database.parent.glob("puts/*")) == [path]
