"""Compressed shards are read as plain ones are."""

import json

import datasets
import pyarrow as pa
import pytest

from datastream import DataStream, Sample, open_dataset, write_dataset
from datastream.errors import FormatError
from datastream.store import folder as folder_module
from tests.store.test_damage import flip
from tests.store.test_images import SETTINGS, A, B, about
from tests.strategies import USER_CHANNELS, bits, random_samples
from tests.stream.helpers import assert_same, numbered

SAMPLES = random_samples(5, 40, rollouts=True)


@pytest.fixture
def packed(tmp_path):
    write_dataset(tmp_path / "packed", SAMPLES, channels=USER_CHANNELS, shard_bytes=4000, compress=True)
    return tmp_path / "packed"


def test_it_has_the_samples_the_batches_and_the_loader_state_of_a_plain_dataset(packed, tmp_path):
    plain = write_dataset(tmp_path / "plain", SAMPLES, channels=USER_CHANNELS, shard_bytes=4000)
    dataset = open_dataset(packed)
    dataset.verify()
    assert list(map(bits, dataset)) == list(map(bits, plain))
    assert_same(DataStream(packed, 3).loader(num_workers=1), DataStream(plain, 3))
    assert dataset.fingerprint == plain.fingerprint


def test_other_readers_open_the_shards(packed, tmp_path):
    expected = open_dataset(packed)[:].table
    assert pa.concat_tables(pa.ipc.open_file(p).read_all() for p in sorted(packed.glob("*.arrow"))).equals(expected)
    loaded = datasets.load_dataset("arrow", data_files=f"{packed}/*.arrow", split="train", cache_dir=tmp_path / "hub")
    assert loaded.to_list() == expected.to_pylist()


def test_it_is_the_default_on_object_storage_and_an_append_keeps_the_choice(tmp_path):
    def sizes(path, **options):
        write_dataset(path, numbered(50, length=500), **options)
        dataset = write_dataset(path, [Sample([1] * 9000, 1, advantages=[1])], mode="append")
        assert open_dataset(path)[:50] == numbered(50, length=500)
        return [entry.bytes < 20_000 for entry in dataset.manifest.shards]

    assert sizes(f"memory://{tmp_path.name}/a") == sizes(tmp_path / "a", compress=True) == [True, True]
    assert sizes(f"memory://{tmp_path.name}/b", compress=False) == sizes(tmp_path / "b") == [False, False]


def test_a_shard_is_unpacked_once_and_then_mapped(packed, monkeypatch):
    list(open_dataset(packed))
    monkeypatch.setattr(folder_module, "write_unpacked", None)
    before = pa.total_allocated_bytes()
    chunks = list(open_dataset(packed).chunks())
    assert len(chunks) > 2
    assert pa.total_allocated_bytes() == before


def test_a_small_cache_stays_under_its_limit(packed, cache):
    room = max(entry.cached_bytes for entry in open_dataset(packed).manifest.shards)
    assert open_dataset(packed, cache_bytes=room) == SAMPLES
    assert sum(file.stat().st_size for file in cache.iterdir()) <= room


def test_images_are_compressed_too(tmp_path):
    samples = [about(A), about(), about(B, A)]
    write_dataset(tmp_path, samples, image_processor=SETTINGS, compress=True)
    assert open_dataset(tmp_path) == samples


def test_damage_is_refused_in_the_shard_and_repaired_in_the_cache(packed, cache):
    shard = min(packed.glob("shard-*"))
    flip(shard, shard.stat().st_size // 2)
    with pytest.raises(FormatError, match=f"{shard.name} is damaged"):
        open_dataset(packed)[0]
    flip(shard, shard.stat().st_size // 2)
    assert open_dataset(packed)[0] == SAMPLES[0]
    (copy,) = cache.glob("*.cached")
    for place in (0, 9, copy.read_bytes().index(SAMPLES[0].tokens.tobytes())):
        flip(copy, place)
        assert open_dataset(packed)[0] == SAMPLES[0]
    flip(shard, 100)
    with pytest.raises(FormatError, match=f"{shard.name} is damaged"):
        open_dataset(packed).verify()


def test_a_shard_that_claims_more_than_its_manifest_is_refused_before_it_is_unpacked(tmp_path):
    write_dataset(tmp_path, [Sample([0] * 100_000, 1)], compress=True)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["shards"][0]["unpacked"]["bytes"] = 1000
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(FormatError, match="unpacks to more bytes than the manifest says"):
        open_dataset(tmp_path)[0]


def test_the_commands_take_the_flag(packed, tmp_path, run):
    assert run("select", packed, "--out", tmp_path / "a", "--compress")[0] == 0
    assert run("split", packed, "--out", tmp_path / "b", "--test", 2, "--compress")[0] == 0
    assert all(open_dataset(tmp_path / name).manifest.shards[0].unpacked for name in ("a", "b/train", "b/test"))
