"""Downloads, the cache and remote writes, on a file system that can be made to fail."""

import multiprocessing
import os
import signal
import threading
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem

from datastream import DataStream, Mixture, Sample, open_dataset, write_dataset
from datastream.errors import ConfigError, StorageError
from datastream.store.objects import remote
from tests.stream.helpers import assert_same, numbered, order

SHARDS = 20


class Watched(LocalFileSystem):
    """Logs each read of a shard in a file, which every process can see, and then calls `on_read`."""

    cachable = False
    on_read = staticmethod(lambda: None)

    def _open(self, path, mode="rb", **options):
        if mode == "rb" and path.endswith(".arrow"):
            with (Path(path).parent.parent / "reads").open("a") as log:
                print(Path(path).name, file=log)
            self.on_read()
        return super()._open(path, mode, **options)


@pytest.fixture
def local(tmp_path):
    (tmp_path / "reads").touch()
    dataset = write_dataset(tmp_path / "data", numbered(SHARDS * 10, length=100), shard_bytes=4640)
    assert len(dataset.manifest.shards) == SHARDS
    return dataset


def far(local, **options):
    return open_dataset(local.location, filesystem=Watched(), **options)


def reads(local):
    for thread in threading.enumerate():
        if thread.name == "datastream-prefetch":
            thread.join()
    return (local.folder.path.parent / "reads").read_text().split()


def room_for(local, shards):
    return shards * local.manifest.shards[0].bytes + local.manifest.index[0].bytes


def size_of(cache):
    return sum(file.stat().st_size for file in cache.iterdir())


def test_the_first_step_downloads_only_one_window_ahead(local):
    stream = DataStream(far(local), batch_size=4, shuffle_window=2)
    assert reads(local) == []
    stream[0]
    # One window of 2 shards has 20 samples, which is 5 steps.
    soon = [index for step in order(DataStream(local, 4, shuffle_window=2)[:6]) for index in step]
    assert set(reads(local)) == {local.manifest.shards[index // 10].name for index in soon}
    assert 2 < len(reads(local)) <= 4


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("shards", [4, 5, 9])
def test_an_epoch_stays_under_the_cap_and_downloads_each_shard_about_once(local, cache, shards, backwards):
    options, steps = {"batch_size": 5, "shuffle_window": 4}, slice(None, None, -1 if backwards else 1)
    stream = DataStream(far(local, cache_bytes=room_for(local, shards)), **options)
    for batch, expected in zip(stream[steps], DataStream(local, **options)[steps], strict=True):
        assert_same([batch], [expected])
        reads(local)
        assert size_of(cache) <= room_for(local, shards)
    assert len(reads(local)) == SHARDS


def test_a_cache_smaller_than_the_window_is_refused_before_any_download(local):
    with pytest.raises(ConfigError, match=r"shuffle_window shards .* lower shuffle_window"):
        DataStream(far(local, cache_bytes=room_for(local, 4) - 1), shuffle_window=4)
    assert reads(local) == []


def test_processes_that_share_a_cache_download_each_shard_once(local):
    assert_same(DataStream(far(local), batch_size=8).loader(num_workers=2), DataStream(local, batch_size=8))
    assert_same(DataStream(far(local), batch_size=8), DataStream(local, batch_size=8))
    assert sorted(reads(local)) == [entry.name for entry in local.manifest.shards]


def test_two_jobs_that_evict_each_others_shards_both_get_their_own_data(local):
    dataset = far(local, cache_bytes=room_for(local, 2))
    jobs = [DataStream(dataset, 8, seed=seed, shuffle_window=2).loader(num_workers=1) for seed in (0, 1)]
    for seed, batches in enumerate(zip(*zip(*jobs, strict=True), strict=True)):
        assert_same(batches, DataStream(local, 8, seed=seed, shuffle_window=2))


def read_until_killed(local):
    Watched.on_read = staticmethod(lambda: os.kill(os.getpid(), signal.SIGKILL))
    far(local)[0]


def test_a_killed_download_leaves_nothing_in_the_way(local, cache):
    process = multiprocessing.get_context("fork").Process(target=read_until_killed, args=(local,))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert len(list(cache.glob("*.partial"))) == 1
    dataset = far(local, cache_bytes=room_for(local, 1))
    assert [dataset[index].tokens[0] for index in (10, 0)] == [10, 0]
    assert not list(cache.glob("*.partial"))


def test_a_failed_read_is_retried_with_growing_delays_and_then_reported(local, monkeypatch):
    delays, failures = [], iter([True] * 3 + [False] + [True] * 99)

    def fail():
        if next(failures):
            raise ConnectionResetError("the peer hung up")

    monkeypatch.setattr(Watched, "on_read", staticmethod(fail))
    monkeypatch.setattr(remote.time, "sleep", delays.append)
    dataset = far(local)
    assert dataset[0].tokens[0] == 0
    assert delays[0] < delays[1] < delays[2]
    with pytest.raises(StorageError, match=r"shard-000001.* after 6 attempts: .*the peer hung up"):
        dataset[10]


def test_a_cache_that_cannot_be_written_is_named(local, tmp_path):
    with pytest.raises(StorageError, match=r"cannot write to the cache .* Set cache_dir"):
        far(local, cache_dir=tmp_path / "reads" / "cache")[0]


def test_remote_and_local_sources_mix(local):
    others = numbered(30, first=1000)
    streams = [DataStream(Mixture([others, data], [1, 2]), 6, shuffle_window=3) for data in (far(local), local)]
    assert_same(*streams)


def test_an_fsspec_url_works_and_a_state_moves_between_it_and_a_local_copy(local, tmp_path):
    url = f"memory://{tmp_path.name}"
    write_dataset(url, local, shard_bytes=4640)
    loader = DataStream(local, batch_size=8).loader()
    next(iter(loader))
    resumed = DataStream(url, batch_size=8).loader()
    resumed.load_state_dict(loader.state_dict())
    assert_same(resumed, DataStream(local, batch_size=8)[1:])


def test_a_copy_keeps_apart_the_equal_ids_of_two_writes(tmp_path):
    rollout = [Sample([1, 2], 1, rollout_id="r")] * 2
    write_dataset(tmp_path / "first", rollout)
    copy = write_dataset(f"memory://{tmp_path.name}", write_dataset(tmp_path / "first", rollout, mode="append"))
    assert order(DataStream(copy, batch_size=1, shuffle=False)) == [[0, 1], [2, 3]]


def test_an_unknown_scheme_or_file_system_is_refused():
    with pytest.raises(ConfigError, match="cannot reach nonsense://place"):
        open_dataset("nonsense://place")
    with pytest.raises(ConfigError, match="not a pyarrow or fsspec file system"):
        open_dataset("place", filesystem="s3")
