import json
import pickle
import tempfile

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datastream import DatastreamError, Sample, Samples, open_dataset, write_dataset
from datastream.errors import FormatError
from datastream.store.folder import LocalFolder
from datastream.store.manifest import checksum
from tests.oracle import target_positions
from tests.strategies import USER_CHANNELS, any_sample, bits, random_samples, sample_lists

SAMPLES = random_samples(1, 40, rollouts=True)


@pytest.fixture
def path(tmp_path):
    write_dataset(tmp_path / "data", SAMPLES, channels=USER_CHANNELS, shard_bytes=3000)
    return tmp_path / "data"


def edit_manifest(path, edit):
    manifest = json.loads((path / "manifest.json").read_text())
    edit(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


@given(st.lists(any_sample(), max_size=4), st.lists(any_sample(), max_size=2), st.sampled_from([1, 500, 1 << 20]))
def test_samples_survive_writing_appending_and_reading_bit_for_bit(first, second, shard_bytes):
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(folder, iter(first), channels=USER_CHANNELS, shard_bytes=shard_bytes)
        write_dataset(folder, second, mode="append", shard_bytes=shard_bytes)
        dataset = open_dataset(folder)
        dataset.verify()
        assert list(map(bits, dataset)) == list(map(bits, first + second))
        assert [bits(dataset[i]) for i in range(len(dataset))] == list(map(bits, first + second))


@given(sample_lists, sample_lists)
def test_the_index_says_what_a_loop_over_the_samples_says(first, second):
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(folder, first, channels=USER_CHANNELS, shard_bytes=1500)
        index = write_dataset(folder, second, mode="append").sample_index
    expected = []
    for write in (first, second):
        rollouts, groups = {}, {}
        for number, sample in enumerate(write, len(expected)):
            targets = target_positions(sample)
            rollout = rollouts.setdefault(sample.rollout_id or number, number)
            group = groups.setdefault(sample.group_id or rollout, number)
            zero = sample.advantages is not None and not sample.advantages.any()
            length = len(sample.tokens)
            expected.append((length, len(targets), min(targets, default=length), zero, rollout, group))
    assert list(zip(*index, strict=True)) == expected


def test_take_reads_across_shards_in_the_order_asked(path):
    order = [39, 0, 17, 0, 22, 5]
    assert open_dataset(path).take(order) == [SAMPLES[i] for i in order]


def test_reading_maps_the_shards_and_copies_nothing(path):
    before = pa.total_allocated_bytes()
    chunks = list(open_dataset(path).chunks())
    assert len(chunks) > 3
    assert pa.total_allocated_bytes() == before


def test_plain_pyarrow_and_datasets_open_the_shards_even_if_a_channel_appears_late(tmp_path):
    samples = [Sample([1, 2, 3], 2)] * 5 + SAMPLES
    folder = tmp_path / "data"
    write_dataset(folder, samples[:5], shard_bytes=200)
    write_dataset(folder, samples[5:], channels=USER_CHANNELS, mode="append", shard_bytes=3000)
    expected = Samples(samples, USER_CHANNELS).table
    assert pa.concat_tables(pa.ipc.open_file(p).read_all() for p in sorted(folder.glob("*.arrow"))).equals(expected)
    loaded = datasets.load_dataset("arrow", data_files=f"{folder}/*.arrow", split="train", cache_dir=tmp_path / "cache")
    assert loaded.to_list() == expected.to_pylist()


def test_an_open_dataset_is_a_snapshot(path):
    dataset = open_dataset(path)
    write_dataset(path, SAMPLES[:3], mode="append")
    assert list(pickle.loads(pickle.dumps(dataset))) == SAMPLES
    write_dataset(path, [Sample([9], 0)], mode="overwrite")
    assert list(dataset) == SAMPLES
    assert list(open_dataset(path)) == [Sample([9], 0)]
    with pytest.raises(DatastreamError, match="was rewritten after it was opened"):
        pickle.loads(pickle.dumps(dataset))


def test_opening_during_an_overwrite_gives_the_new_dataset(path, monkeypatch):
    real_map = LocalFolder.map

    def overwrite_first(folder, entry):
        monkeypatch.undo()
        write_dataset(path, [Sample([9], 0)], mode="overwrite")
        return real_map(folder, entry)

    monkeypatch.setattr(LocalFolder, "map", overwrite_first)
    assert list(open_dataset(path)) == [Sample([9], 0)]


@pytest.mark.parametrize("pattern", ["shard-000002-*", "index-*"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_file_is_named(path, pattern, damage):
    (file,) = path.glob(pattern)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:-9] if damage == "cut" else content)
    if damage == "delete":
        file.unlink()
    with pytest.raises(FormatError, match=f"{file.name}.*Restore it"):
        open_dataset(path).verify()


def test_no_flipped_byte_of_a_shard_crashes_a_reader(tmp_path):
    write_dataset(tmp_path, SAMPLES[:3], channels=USER_CHANNELS)
    (file,) = tmp_path.glob("*.arrow")
    content, refused = file.read_bytes(), 0
    for place in range(0, len(content), 7):
        file.write_bytes(content[:place] + bytes([content[place] ^ 0x55]) + content[place + 1 :])
        try:
            list(open_dataset(tmp_path))
        except DatastreamError:
            refused += 1
    assert refused > 50


def test_verify_compares_the_index_with_the_shards(path, tmp_path):
    write_dataset(tmp_path / "other", SAMPLES[::-1], channels=USER_CHANNELS)
    (other,) = (tmp_path / "other").glob("index-*")
    next(path.glob("index-*")).write_bytes(other.read_bytes())
    edit_manifest(path, lambda manifest: manifest["index"][0].update(sha256=checksum(other.read_bytes()), blocks=""))
    with pytest.raises(FormatError, match="does not describe the shards"):
        open_dataset(path).verify()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format_version=4, shards="anything"), "format version 4.*Upgrade"),
        (lambda m: m.pop("shards"), "missing required field `shards`"),
        (lambda m: m["shards"][0].update(name="../" + m["shards"][0]["name"]), r"shards\[0\]\.name"),
        (lambda m: m["shards"][0].update(blocks="AAAAAAAAAAA="), "one checksum for each block"),
        (lambda m: m["shards"].pop(), "counts of samples disagree"),
        (lambda m: m["channels"][0].update(dtype="float32"), "channel loss_mask is declared as"),
        (lambda m: m.update(tokens=5), "counts of tokens and targets"),
    ],
)
def test_a_bad_manifest_is_refused(path, edit, message):
    edit_manifest(path, edit)
    with pytest.raises(FormatError, match=rf"manifest\.json.*{message}"):
        open_dataset(path).verify()


def test_a_missing_dataset_is_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no dataset at .*nowhere"):
        open_dataset(tmp_path / "nowhere")
