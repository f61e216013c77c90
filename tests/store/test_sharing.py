"""Many datasets in one process, and one dataset in many threads and processes."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import fs

from datastream import Sample, open_dataset, write_dataset
from datastream.errors import StorageError
from datastream.sample import samples as samples_module
from datastream.store import dataset as dataset_module
from datastream.store import manifest as manifest_module
from datastream.stream.source import Source

SAMPLES = [Sample([n] * (2 + n % 5), 1, group_id=str(n % 3)) for n in range(120)]
MAP_LIMIT = Path("/proc/sys/vm/max_map_count")

OPEN_TOO_MANY = """
import sys
from datastream import open_dataset
from datastream.errors import StorageError
held = []
try:
    for _ in range(int(sys.argv[2])):
        held.append(open_dataset(sys.argv[1]))
except StorageError as error:
    del held[0]
    print(error, open_dataset(sys.argv[1])[7].tokens[0])
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("shared")
    write_dataset(path, SAMPLES[:60], shard_bytes=1)
    write_dataset(path, SAMPLES[60:], shard_bytes=1, mode="append")
    return path


def test_more_files_than_a_process_may_map_are_refused_with_the_limit(path):
    if not MAP_LIMIT.exists() or (limit := int(MAP_LIMIT.read_text())) > 300_000:
        pytest.skip("this system's limit is out of a test's reach")
    command = [sys.executable, "-c", OPEN_TOO_MANY, str(path), str(limit // len(SAMPLES) + 1)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "vm.max_map_count" in printed
    assert printed.endswith("a larger shard_bytes. 7\n")


def test_the_limit_is_also_named_for_a_shard_that_has_just_been_downloaded(path, tmp_path, monkeypatch):
    def full(path):
        raise OSError(f"Memory mapping file failed: {os.strerror(errno.ENOMEM)}")

    dataset = open_dataset(path, filesystem=fs.SubTreeFileSystem("/", fs.LocalFileSystem()), cache_dir=tmp_path)
    monkeypatch.setattr(pa, "memory_map", full)
    with pytest.raises(StorageError, match=r"vm\.max_map_count"):
        dataset[0]


def test_a_shard_that_cannot_be_opened_is_named(tmp_path):
    shard = tmp_path / write_dataset(tmp_path, SAMPLES).manifest.shards[0].name
    shard.unlink()
    shard.symlink_to(shard)
    with pytest.raises(StorageError, match=f"cannot read {shard}: .*symbolic links"):
        open_dataset(tmp_path)


def reads_right(source, seed):
    for indices in np.random.default_rng(seed).integers(len(SAMPLES), size=(25, 4)):
        rows = source.rows(indices)
        found = [
            rows.chunks[place].columns["tokens"].row(row).tolist()
            for place, row in zip(rows.places, rows.rows, strict=True)
        ]
        if found != [SAMPLES[n].tokens.tolist() for n in indices] or rows.prompts.tolist() != [
            len(f) - 1 for f in found
        ]:
            return False
    return True


@pytest.fixture(params=["local", "evicting cache"])
def source(request, path, tmp_path):
    filesystem = fs.SubTreeFileSystem("/", fs.LocalFileSystem())
    remote = {"filesystem": filesystem, "cache_dir": tmp_path, "cache_bytes": 100_000}
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield Source(open_dataset(path, **({} if request.param == "local" else remote)))
    sys.setswitchinterval(interval)


def test_threads_that_read_shards_for_the_first_time_get_the_right_rows(source):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(reads_right, [source] * 4, range(4)))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize(
    ("module", "inner", "use"),
    [
        (dataset_module, "deserialize", lambda data: data.sample_index.length.tolist()),
        (dataset_module, "deserialize", lambda data: data[3]),
        (samples_module, "own_chunks", lambda data: data[:4].fingerprint),
        (samples_module, "batches_apart", lambda data: data[58:62].table),
        (manifest_module, "sample_schema", lambda data: open_dataset(data.location).schema),
    ],
)
def test_a_fork_while_a_thread_fills_some_state_fills_it_again(path, monkeypatch, module, inner, use):
    expected, data = use(open_dataset(path)), open_dataset(path)
    working, parent, is_inside, may_go_on = getattr(module, inner), os.getpid(), Event(), Event()

    def waiting(*arguments):
        if os.getpid() == parent:
            is_inside.set()
            may_go_on.wait(30)
        return working(*arguments)

    monkeypatch.setattr(module, inner, waiting)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(use, data)
        assert is_inside.wait(30)
        if (child := os.fork()) == 0:
            is_right = False
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                is_right = use(data) == expected
            finally:
                os._exit(not is_right)
        may_go_on.set()
    assert (result.result(), os.waitpid(child, 0)[1]) == (expected, 0)
