"""No route hands out a changed byte."""

import multiprocessing
import pickle
import shutil

import numpy as np
import pytest

from datastream import DataStream, Mixture, Sample, Samples, open_dataset, wire, write_dataset
from datastream.convert import convert_dataset, export_dataset
from datastream.errors import FormatError
from datastream.select import select_dataset, split_dataset
from datastream.select.splitting import split
from datastream.store import checksums
from tests.store.test_images import SETTINGS, about
from tests.store.test_remote import far
from tools.export_schemas import FOLDER

LENGTH, BAD = 10_000, 13
SAMPLES = [Sample(np.full(LENGTH, 1000 + n), LENGTH, advantages=np.full(LENGTH, n + 0.5), reward=n) for n in range(24)]


def flip(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


def damage(path, value):
    """Change the middle one of the bytes that hold a value."""
    (file,) = path.glob("shard-*")
    content = file.read_bytes()
    flip(file, (content.index(value) + content.rindex(value)) // 2)


@pytest.fixture
def damaged(tmp_path):
    write_dataset(tmp_path / "data", SAMPLES)
    damage(tmp_path / "data", np.int32(1000 + BAD).tobytes())
    return open_dataset(tmp_path / "data")


ROUTES = {
    "index": lambda data, out: data[BAD],
    "slice": lambda data, out: data[BAD : BAD + 1],
    "iterate": lambda data, out: list(data),
    "Samples": lambda data, out: Samples(data),
    "regroup": lambda data, out: data.regroup(),
    "to_hf": lambda data, out: data.to_hf(),
    "pickled": lambda data, out: pickle.loads(pickle.dumps(data))[BAD],
    "wire": lambda data, out: wire.encode(data),
    "stream": lambda data, out: list(DataStream(data, 2)),
    "tree": lambda data, out: list(DataStream(data, 2, layout="tree")),
    "mixture": lambda data, out: list(DataStream(Mixture([SAMPLES[:1], data]), 2)),
    "held out": lambda data, out: [list(DataStream(part, 1)) for part in split(data, 0.5, 0)],
    "copy": lambda data, out: write_dataset(out, data),
    "copy of a slice": lambda data, out: write_dataset(out, data[:]),
    "append a channel": lambda data, out: write_dataset(data.location, [Sample([1], 1, loss_mask=[1])], mode="append"),
    "select": lambda data, out: select_dataset(data, out, where="reward > 9"),
    "split": lambda data, out: split_dataset(data, out, test=2),
    "export": lambda data, out: export_dataset(data, out.with_suffix(".parquet")),
    "convert": lambda data, out: convert_dataset(data.location, out, workers=1),
    "verify": lambda data, out: data.verify(),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_changed_token_is_refused_on_every_route(damaged, tmp_path, route):
    for _ in range(2):
        with pytest.raises((FormatError, ValueError), match=r"shard-000000.* is damaged"):
            ROUTES[route](damaged, tmp_path / "out")


def test_a_first_read_checks_only_the_blocks_that_it_needs(damaged):
    assert damaged[0] == SAMPLES[0]
    assert DataStream(damaged, 2, shuffle=False)[1].samples == SAMPLES[2:4]


def test_whichever_byte_changes_each_sample_is_right_or_refused(tmp_path):
    write_dataset(tmp_path, SAMPLES[:8])
    (file,) = tmp_path.glob("shard-*")
    size = file.stat().st_size
    for place in [*range(0, size, 32_771), *range(65_535, size, 65_536), *range(size - 1500, size, 97)]:
        flip(file, place)
        refused = 0
        for number in range(8):
            try:
                assert open_dataset(tmp_path)[number] == SAMPLES[number]
            except FormatError:
                refused += 1
        assert refused, place
        flip(file, place)


def test_a_changed_byte_of_an_image_is_refused_for_the_samples_that_have_it(tmp_path):
    rng, header = np.random.default_rng(0), (FOLDER / "golden" / "v2" / "one.png").read_bytes()
    images = [header + rng.bytes(300_000) for _ in range(3)]
    write_dataset(tmp_path, [about(image) for image in images], image_processor=SETTINGS)
    damage(tmp_path, images[1][150_000:150_020])
    assert [open_dataset(tmp_path)[number].images for number in (0, 2)] == [images[:1], images[2:]]
    with pytest.raises(FormatError, match="is damaged"):
        open_dataset(tmp_path)[1]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_older_shard_is_checked_whole_at_its_first_use(tmp_path, version):
    path = shutil.copytree(FOLDER / "golden" / version / "dataset", tmp_path / "data")
    file = min(path.glob("shard-*"))
    flip(file, file.read_bytes().index(open_dataset(path)[0].tokens.tobytes()))
    for use in (lambda data: data[0], lambda data: data[:], lambda data: list(data.chunks())):
        with pytest.raises(FormatError, match="SHA-256"):
            use(open_dataset(path))


def test_a_damaged_copy_in_the_cache_is_refused_and_then_downloaded_again(tmp_path, cache):
    (tmp_path / "reads").touch()
    local = write_dataset(tmp_path / "data", SAMPLES)
    assert far(local)[BAD] == SAMPLES[BAD]
    (copy,) = cache.glob("*.cached")
    flip(copy, copy.read_bytes().index(SAMPLES[BAD].tokens.tobytes()))
    dataset = far(local)
    with pytest.raises(FormatError, match="has been deleted, so try again"):
        dataset[BAD]
    assert dataset[BAD] == SAMPLES[BAD]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_what_a_forked_worker_has_checked_is_not_checked_again(tmp_path, monkeypatch):
    write_dataset(tmp_path, SAMPLES)
    stream = DataStream(tmp_path, 2)
    worker = multiprocessing.get_context("fork").Process(target=list, args=(stream,))
    worker.start()
    worker.join()
    monkeypatch.setattr(checksums, "block_checksum", None)
    assert len(list(stream)) == 12
