import itertools
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.fs
import pytest

from datastream import Channel, DatastreamError, Sample, Samples, open_dataset, write_dataset
from datastream.sample.origin import Origin
from datastream.store.folder import LocalFolder
from tests.strategies import USER_CHANNELS, random_samples

OLD = [Sample([1, 2, i], 2) for i in range(6)]
NEW = [Sample([7, i], 1, advantages=[i]) for i in range(4)]


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if file.name != ".lock"}


def test_create_refuses_a_dataset_and_every_mode_refuses_other_peoples_files(tmp_path):
    write_dataset(tmp_path / "data", OLD)
    with pytest.raises(FileExistsError, match=r"already holds a dataset.*overwrite"):
        write_dataset(tmp_path / "data", NEW)
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "notes.txt").write_text("mine")
    for mode in ("create", "append", "overwrite"):
        with pytest.raises(FileExistsError, match=r"it holds notes\.txt"):
            write_dataset(tmp_path / "home", NEW, mode=mode)
    assert [file.name for file in (tmp_path / "home").iterdir()] == ["notes.txt"]
    with pytest.raises(FileExistsError, match="is a file"):
        write_dataset(tmp_path / "home" / "notes.txt", NEW, mode="overwrite")


def test_overwrite_leaves_another_programs_manifest_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(DatastreamError, match="datastream did not write it"):
        write_dataset(tmp_path, NEW, mode="overwrite")
    assert contents(tmp_path) == {"manifest.json": b'{"name": "a web app"}'}


def test_shards_that_lost_their_manifest_are_only_replaced_on_request(tmp_path):
    write_dataset(tmp_path, OLD)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(FileExistsError, match="holds shards but no manifest"):
        write_dataset(tmp_path, NEW, mode="append")
    assert list(write_dataset(tmp_path, NEW, mode="overwrite")) == NEW


def test_overwrite_removes_old_shards_keeps_other_files_and_can_read_what_it_replaces(tmp_path):
    dataset = write_dataset(tmp_path, OLD, shard_bytes=1)
    (tmp_path / "README.md").write_text("a card")
    assert list(write_dataset(tmp_path, (s for s in dataset if s.tokens[2] % 2), mode="overwrite")) == OLD[1::2]
    assert len(list(tmp_path.glob("*.arrow"))) == 1
    assert (tmp_path / "README.md").read_text() == "a card"


@pytest.mark.parametrize("mode", ["append", "overwrite"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_changes_no_file(tmp_path, monkeypatch, mode, failure):
    def failing():
        yield from NEW
        assert list(tmp_path.glob("shard-*.pending"))
        raise failure

    monkeypatch.setattr("datastream.store.writer._ENCODE_BYTES", 1)
    write_dataset(tmp_path, OLD)
    before = contents(tmp_path)
    with pytest.raises(failure):
        write_dataset(tmp_path, failing(), mode=mode, shard_bytes=1)
    assert contents(tmp_path) == before


def test_a_failed_create_leaves_no_folder(tmp_path):
    with pytest.raises(DatastreamError, match="sample 6: it is a dict"):
        write_dataset(tmp_path / "data", [*OLD, {"tokens": [1]}])
    assert not (tmp_path / "data").exists()


KILLED_WRITE = """
import os, signal, sys
from datastream import Sample, write_dataset
path, mode, countdown = sys.argv[1], sys.argv[2], int(sys.argv[3])

def kill_at_a_change_to_the_folder(event, arguments):
    global countdown
    if event in ("open", "os.rename", "os.remove") and str(arguments[0]).startswith(path + "/"):
        countdown -= 1
        if countdown == 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_a_change_to_the_folder)
write_dataset(path, [Sample([7, i], 1, advantages=[i]) for i in range(4)], mode=mode)
"""


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
@pytest.mark.slow
def test_a_write_killed_at_any_point_leaves_the_old_or_the_new_dataset_and_blocks_nobody(tmp_path, mode):
    old = None if mode == "create" else OLD
    new = OLD + NEW if mode == "append" else NEW
    seen = []
    for countdown in itertools.count(1):
        path = tmp_path / str(countdown)
        if old:
            write_dataset(path, old)
        status = subprocess.run([sys.executable, "-c", KILLED_WRITE, path, mode, str(countdown)]).returncode
        assert status in (0, -signal.SIGKILL)
        found = None
        if (path / "manifest.json").exists():
            open_dataset(path).verify()
            found = list(open_dataset(path))
        assert found in (old, new)
        seen.append(found == new)
        final = write_dataset(path, OLD, mode="overwrite" if found else "create")
        assert set(contents(path)) == {"manifest.json", *(entry.name for entry in final.manifest.files)}
        if status == 0:
            break
    assert seen == sorted(seen)
    assert seen.count(False) > 5
    assert seen[-1]


def test_a_second_writer_is_refused_while_the_first_is_at_work(tmp_path):
    def samples():
        with pytest.raises(OSError, match="another process is writing"):
            write_dataset(tmp_path, NEW, mode="overwrite")
        yield from OLD

    assert list(write_dataset(tmp_path, samples())) == OLD


def test_writing_holds_a_bounded_part_of_the_samples(tmp_path, monkeypatch):
    monkeypatch.setattr("datastream.store.writer._ENCODE_BYTES", 20_000)
    lag = []

    def samples():
        for number in range(300):
            staged = sum(pa.ipc.open_file(file).read_all().num_rows for file in tmp_path.glob("shard-*"))
            lag.append(number - staged)
            yield Sample(range(1000), 1)

    dataset = write_dataset(tmp_path, samples(), shard_bytes=100_000)
    assert len(dataset) == 300
    assert max(lag) < 35
    assert all(90_000 < shard.bytes < 105_000 for shard in dataset.manifest.shards[:-1])


def test_the_files_do_not_depend_on_how_the_samples_arrive(tmp_path, monkeypatch):
    samples = random_samples(2, 60, rollouts=True)
    write_dataset(tmp_path / "columnar", Samples(samples, USER_CHANNELS), shard_bytes=4000)
    monkeypatch.setattr("datastream.store.writer._ENCODE_BYTES", 1)
    write_dataset(tmp_path / "single", samples, channels=USER_CHANNELS, shard_bytes=4000)
    assert contents(tmp_path / "columnar") == contents(tmp_path / "single")


def test_append_refuses_another_tokenizer_or_another_declaration(tmp_path):
    write_dataset(tmp_path, OLD, channels=[Channel("entropy", "float32")], origin=Origin("first", "a" * 64))
    with pytest.raises(DatastreamError, match=r"tokens of second.*tokens of first"):
        write_dataset(tmp_path, NEW, mode="append", origin=Origin("second", "b" * 64))
    with pytest.raises(DatastreamError, match="channel entropy is declared as"):
        write_dataset(tmp_path, NEW, mode="append", channels=[Channel("entropy", "float16")])
    assert list(open_dataset(tmp_path)) == OLD


def test_a_copy_keeps_the_origin_and_does_not_launder_damage(tmp_path):
    origin = Origin("first", "a" * 64)
    assert write_dataset(tmp_path / "copy", write_dataset(tmp_path / "data", OLD, origin=origin)).origin == origin
    (shard,) = (tmp_path / "data").glob("*.arrow")
    shard.write_bytes(shard.read_bytes().replace(bytes([2, 0, 0, 0, 5, 0, 0, 0]), bytes([2, 0, 0, 0, 6, 0, 0, 0])))
    with pytest.raises(DatastreamError, match="checksum"):
        write_dataset(tmp_path / "bad", open_dataset(tmp_path / "data"))
    with pytest.raises(DatastreamError, match="checksum"):
        write_dataset(tmp_path / "data", NEW, mode="append")


def test_a_rollout_id_that_is_reused_in_another_group_is_refused(tmp_path):
    samples = [Sample([1, 2], 1, group_id=group, rollout_id="0") for group in ("q1", "q2")]
    with pytest.raises(DatastreamError, match="sample 1: rollout_id '0' is in group 'q2' here, but in group 'q1'"):
        write_dataset(tmp_path, samples)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("pattern", ["shard-*", "index-*", "keys-*"])
def test_an_append_to_a_dataset_that_lacks_a_file_changes_nothing_and_can_be_repeated(tmp_path, pattern, remote):
    path, options = (
        tmp_path / "data",
        {"filesystem": pa.fs.SubTreeFileSystem("/", pa.fs.LocalFileSystem())} if remote else {},
    )
    write_dataset(path, OLD)
    (lost,) = path.glob(pattern)
    aside = lost.rename(tmp_path / "aside")
    before, new = contents(path), iter(OLD[:1])
    with pytest.raises(DatastreamError, match=f"{lost.name} is missing"):
        write_dataset(path, new, mode="append", **options)
    assert contents(path) == before
    aside.rename(lost)
    assert write_dataset(path, new, mode="append", **options).is_remote == remote
    assert open_dataset(path) == [*OLD, OLD[0]]


@pytest.mark.parametrize("method", ["manifest_bytes", "names", "map", "stage", "remove"])
def test_a_write_that_raises_has_not_committed_and_one_that_returns_has(tmp_path, monkeypatch, method):
    working = getattr(LocalFolder, method)
    for first_failure in itertools.count():
        path, calls = tmp_path / str(first_failure), itertools.count()
        write_dataset(path, OLD)

        def failing(*arguments, calls=calls, first_failure=first_failure):
            if next(calls) >= first_failure:
                raise OSError("the disk is gone")
            return working(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(LocalFolder, method, failing)
            try:
                result = list(write_dataset(path, NEW, mode="append"))
            except OSError:
                result = OLD
        assert open_dataset(path) == result
        if next(calls) <= first_failure:
            break
    assert first_failure > 0
    assert result == OLD + NEW
