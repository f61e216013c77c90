"""Every operation on object storage, with each of its requests failing in turn."""

import copy
import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from pyarrow import fs

from datastream import Channel, DataStream, Sample, open_dataset, write_dataset
from datastream.errors import AlreadyExistsError, DatastreamError, StorageError
from datastream.store.manifest import Manifest, checksum
from datastream.store.objects import remote
from tests.faults.stores import FlatAzure, Renaming, Store
from tests.stream.helpers import numbered

PATH, SAFE, UNKNOWN = "bucket/data", "it is safe to try again", "may or may not have been committed"
OLD, MARK = numbered(5), Channel("mark", "int8")
WRITES = {
    "create": (None, "create", OLD),
    "append": (OLD, "append", numbered(1, first=5)),
    "append a channel": (OLD, "append", [Sample([5, 5], 1, channels={"mark": [1]})]),
    "overwrite": (OLD, "overwrite", OLD[:4]),  # its first shard has the content of an old one
}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=lambda seconds: None))


def write(filesystem, samples, mode="create", path=PATH):
    return write_dataset(path, samples, channels=[MARK], mode=mode, shard_bytes=230, filesystem=filesystem)


def files_of(samples):
    store = Store()
    if samples is not None:
        assert len(write(store, samples).manifest.shards) == 2
    return store.files


def dataset_in(files):
    """Return the content of the files that the manifest names, after checking them by hand."""
    if (text := files.get(f"{PATH}/manifest.json")) is None:
        return []
    named = {f"{PATH}/{entry.name}": entry.sha256 for entry in Manifest.decode(text, PATH).files}
    assert {name: checksum(files[name]) for name in named} == named
    return [files[name] for name in named]


def is_tidy(files):
    return len(files) == 1 + len(dataset_in(files))


def outages(requests, lengths=(1, 2, 3, 999)):
    return [range(first, first + length) for first in range(1, requests + 1) for length in lengths]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refused", "unanswered", "denied"])
@pytest.mark.parametrize(("name", "kind"), [*((name, Store) for name in WRITES), ("overwrite", Renaming)])
def test_a_write_is_stored_once_or_its_error_tells_what_to_do(name, kind, fault):
    old, mode, samples = WRITES[name]
    start = files_of(old)
    healthy = kind(start)
    write(healthy, samples, mode)
    before, after, outcomes = dataset_in(start), dataset_in(healthy.files), set()
    written = list(open_dataset(PATH, filesystem=Store(healthy.files)))
    assert written == (old if mode == "append" else []) + samples
    for failing in outages(healthy.requests):
        store, message = kind(start, failing, fault), None
        try:
            write(store, samples, mode)
        except DatastreamError as error:
            message = str(error)
        stored = dataset_in(store.files)
        if message is None:
            assert stored == after, failing
        elif UNKNOWN in message:
            assert stored in (before, after), failing
            assert f"has {len(written)} samples" in message
        else:
            assert stored == before, failing
            assert SAFE in message or fault == "denied", failing
        if fault != "denied":
            assert message is None or len(failing) > 2, failing
            assert UNKNOWN not in (message or "") or len(failing) > 3, failing
        if stored == before:
            write(again := kind(store.files), samples, mode)
            assert dataset_in(again.files) == after, failing
            assert is_tidy(again.files), failing
        outcomes.add(message and UNKNOWN in message)
    assert outcomes == {None, False, True}


@pytest.mark.parametrize("fault", ["refused", "denied"])
def test_create_never_replaces_a_dataset_that_it_failed_to_see(fault):
    before = files_of(OLD)
    for failing in outages(8, range(1, 8)):
        store = Store(before, failing, fault)
        with pytest.raises((AlreadyExistsError, StorageError)):
            write(store, numbered(1, first=9))
        assert dataset_in(store.files) == dataset_in(before)


READS = {
    "open": (len, 5),
    "read": (list, OLD),
    "reopen in a worker": (lambda dataset: list(copy.copy(dataset)), OLD),
    "to_hf": (lambda dataset: dataset.to_hf()["tokens"][:], [sample.tokens.tolist() for sample in OLD]),
    "copy": (lambda dataset: list(write(Store(), dataset)), OLD),
    "verify": (lambda dataset: dataset.verify(), None),
    "stream": (lambda dataset: DataStream(dataset, 5, shuffle=False)[0]["input_ids"][:, 0].tolist(), [0, 1, 2, 3, 4]),
}


@pytest.mark.parametrize("name", READS)
def test_a_failed_read_is_never_taken_for_a_missing_or_damaged_file(name, tmp_path):
    (read, expected), files, caches = READS[name], files_of(OLD), (tmp_path / str(n) for n in itertools.count())
    healthy = Store(files)
    read(open_dataset(PATH, filesystem=healthy, cache_dir=next(caches)))
    for failing in outages(healthy.requests):
        store = Store(files, failing)
        try:
            result = read(open_dataset(PATH, filesystem=store, cache_dir=next(caches)))
        except StorageError as error:
            result = "the peer hung up" in str(error) and len(failing) > 2 and expected
        assert result == expected, failing
        assert store.files == files


def test_a_transfer_that_ends_early_is_repeated():
    class Cutting(Store):
        def _open(self, path, mode="rb", **_):
            file = super()._open(path, mode)
            if self.requests % 3:
                file.read = lambda size, read=file.read: read(min(size, 10)) if file.tell() == 0 else b""
            return file

    assert list(open_dataset(PATH, filesystem=Cutting(files_of(OLD)))) == OLD


@pytest.mark.parametrize("wrap", [lambda plain: plain, lambda plain: fs.SubTreeFileSystem("bucket", plain)])
def test_an_fsspec_file_system_that_the_user_wrapped_for_pyarrow_is_as_safe(wrap):
    for failing in outages(10, [2]):
        filesystem = wrap(fs.PyFileSystem(fs.FSSpecHandler(Store(files_of(OLD), failing))))
        path = "data" if isinstance(filesystem, fs.SubTreeFileSystem) else PATH
        assert list(write(filesystem, numbered(1, first=5), "append", path)) == numbered(6)


@pytest.mark.parametrize("name", WRITES)
def test_a_store_that_cannot_move_files_commits_and_a_reader_never_sees_half_a_write(name):
    class Watched(Store):
        def request(self, *arguments):
            seen.append(dataset_in(self.files))
            return super().request(*arguments)

    (old, mode, samples), seen = WRITES[name], []
    before = files_of(old)
    write(expected := Renaming(before), samples, mode)
    write(fs.PyFileSystem(FlatAzure(store := Watched(before))), samples, mode)
    assert is_tidy(store.files)
    assert [files for files, _ in itertools.groupby(seen)] == [dataset_in(before), dataset_in(expected.files)]


@pytest.mark.parametrize("took_effect", [False, True])
def test_a_rival_that_writes_while_a_commit_waits_to_be_repeated_is_not_overwritten(monkeypatch, took_effect):
    class Stalling(Store):
        def cp_file(self, *paths):
            if took_effect:
                super().cp_file(*paths)
            raise ConnectionResetError

    def rival(seconds):
        monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=lambda seconds: None))
        other = Store()
        other.files = store.files
        write(other, numbered(1, first=7), "append")

    store = Stalling(files_of(OLD))
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=rival))
    with nullcontext() if took_effect else pytest.raises(StorageError, match=f"another process wrote .* {SAFE}"):
        write(store, numbered(1, first=5), "append")
    assert list(open_dataset(PATH, filesystem=Store(store.files))) == numbered(5 + took_effect) + numbered(1, first=7)
