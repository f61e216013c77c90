"""Against a real S3 server on loopback."""

import uuid

import pytest
from pyarrow.fs import FileSelector
from torch.utils.data import DataLoader

from datastream import DataStream, DatastreamError, open_dataset, write_dataset
from datastream.errors import FormatError, NotFoundError, StorageError
from datastream.store.objects import remote
from tests.strategies import USER_CHANNELS, bits, random_samples
from tests.stream.helpers import assert_same, numbered
from tools.s3_server import BUCKET, SECRET

SAMPLES = random_samples(3, 40, rollouts=True)


@pytest.fixture
def name(s3):
    name = uuid.uuid4().hex
    write_dataset(s3.url(name), SAMPLES, channels=USER_CHANNELS, shard_bytes=3000)
    return name


def stored(s3, name):
    return {info.base_name for info in s3.filesystem().get_file_info(FileSelector(f"{BUCKET}/{name}"))}


def test_create_append_and_overwrite_give_the_files_of_a_local_write(s3, name, tmp_path):
    write_dataset(tmp_path, SAMPLES, channels=USER_CHANNELS, shard_bytes=3000)
    for mode, samples in (("append", numbered(5)), ("overwrite", SAMPLES[:9]), ("overwrite", SAMPLES[:9])):
        local = write_dataset(tmp_path, samples, channels=USER_CHANNELS, mode=mode, shard_bytes=3000)
        write_dataset(s3.url(name), samples, channels=USER_CHANNELS, mode=mode, shard_bytes=3000)
        dataset = open_dataset(f"s3://{BUCKET}/{name}", filesystem=s3.filesystem())
        dataset.verify()
        assert [e.content_sha256 for e in dataset.manifest.files] == [e.sha256 for e in local.manifest.files]
        assert list(map(bits, dataset)) == list(map(bits, local))
        assert stored(s3, name) == {"manifest.json", *(entry.name for entry in dataset.manifest.files)}


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_stream_what_a_local_copy_gives(s3, name, tmp_path, context):
    local = write_dataset(tmp_path, SAMPLES, channels=USER_CHANNELS, shard_bytes=3000)
    options = {"batch_size": 3, "shuffle_window": 2, "epochs": 2}
    stream = DataStream(s3.url(name), **options)
    stream[0]  # so that the workers start while this process has connections and downloads
    loader = DataLoader(stream, batch_size=None, num_workers=2, multiprocessing_context=context)
    assert_same(loader, DataStream(local, **options))


def test_a_corrupt_or_vanished_shard_is_named(s3, name):
    dataset = open_dataset(s3.url(name))
    corrupt, vanished = dataset.manifest.shards[:2]
    with s3.filesystem().open_output_stream(f"{BUCKET}/{name}/{corrupt.name}") as file:
        file.write(bytes(corrupt.bytes))
    s3.filesystem().delete_file(f"{BUCKET}/{name}/{vanished.name}")
    with pytest.raises(FormatError, match=f"{corrupt.name} is damaged: its SHA-256"):
        dataset[0]
    with pytest.raises(FormatError, match=f"{vanished.name} is gone"):
        dataset[corrupt.samples]
    with pytest.raises(FormatError, match=f"{vanished.name} is missing"):
        open_dataset(s3.url(name))


def test_a_writer_that_stalls_just_before_its_commit_cannot_replace_a_later_write(s3, name, monkeypatch):
    move = remote.RemoteFolder._move

    def stalled(*arguments):
        monkeypatch.setattr(remote.RemoteFolder, "_move", move)
        write_dataset(s3.url(name), numbered(1, first=7), mode="append")
        move(*arguments)

    monkeypatch.setattr(remote.RemoteFolder, "_move", stalled)
    monkeypatch.setattr(remote, "_COPY_SECONDS", 0)
    with pytest.raises(StorageError, match=r"another process wrote .* safe to try again"):
        write_dataset(s3.url(name), numbered(1, first=5), mode="append")
    dataset = open_dataset(s3.url(name))
    assert dataset == SAMPLES + numbered(1, first=7)
    assert stored(s3, name) == {"manifest.json", *(entry.name for entry in dataset.manifest.files)}


def test_messages_leave_out_the_secret(s3, name, monkeypatch):
    monkeypatch.setattr(remote, "BRIEF", ())
    for url, kind in ((s3.url("nothing"), NotFoundError), (s3.url(name, SECRET + "-wrong"), StorageError)):
        with pytest.raises(DatastreamError, match=f"s3://{BUCKET}/") as caught:
            open_dataset(url)
        assert isinstance(caught.value, kind)
        assert SECRET not in str(caught.value)


def test_the_verify_command_takes_a_url(s3, name, run):
    status, output, errors = run("verify", s3.url(name))
    assert status == 0
    assert "40 samples" in output
    assert SECRET not in output + errors
