import datasets
import numpy as np
import pytest
import torch
from transformers import DataCollatorForSeq2Seq

from datastream import Sample, open_dataset, write_dataset
from datastream.convert import convert_dataset, export_dataset
from datastream.errors import ConfigError, DatastreamWarning, StorageError
from datastream.sample.origin import Origin
from tests.convert.helpers import IGNORE_COUNTS, byte_tokenizer
from tests.oracle import plain_loss, target_positions
from tests.strategies import USER_CHANNELS, random_samples
from tests.train.plain import fresh

pytestmark = IGNORE_COUNTS

ORIGIN = Origin("org/tokenizer\n# <b>", "a" * 64, "b" * 64)


def load(path, cache):
    if path.is_dir():
        return datasets.load_dataset(str(path), split="train", cache_dir=cache)
    return datasets.load_dataset(path.suffix.strip(".l"), data_files=str(path), split="train", cache_dir=cache)


@pytest.mark.parametrize("name", ["folder", "file.parquet", "file.jsonl"])
def test_rows_have_labels_and_channels_that_line_up_and_convert_reads_them_back(tmp_path, name):
    samples = random_samples(0, 40, rollouts=True)
    dataset = write_dataset(tmp_path / "data", samples, channels=USER_CHANNELS, origin=ORIGIN, shard_bytes=4000)
    export_dataset(dataset, tmp_path / name, labels=True, may_lose=["loss_weights", "advantages", "rewards"])
    for sample, row in zip(samples, load(tmp_path / name, tmp_path / "cache"), strict=True):
        targets, prompt = target_positions(sample), len(sample.tokens) - sample.response_length
        assert (row["input_ids"], row["group_id"]) == (sample.tokens.tolist(), sample.group_id)
        assert row["labels"] == [token if n in targets else -100 for n, token in enumerate(row["input_ids"])]
        entropy = sample.channels.get("entropy")
        assert row["entropy"] == (None if entropy is None else [-1] * prompt + entropy.tolist())
    convert_dataset(tmp_path / name, tmp_path / "back", workers=1)
    back = open_dataset(tmp_path / "back")
    assert back.origin == ORIGIN
    assert np.array_equal(back.sample_index.group, dataset.sample_index.group)
    for name in ("metadata", "reward", "adapter", "weight_versions"):
        assert [getattr(sample, name) for sample in back] == [getattr(sample, name) for sample in samples]
    assert [sample.channels.keys() for sample in back] == [sample.channels.keys() for sample in samples]
    assert list(map(target_positions, back)) == list(map(target_positions, samples))


def test_transformers_own_loss_on_the_export_is_that_of_a_plain_loop(tmp_path, run):
    samples = [Sample([1, 2, 3, 4], 3, loss_mask=[1, 0, 1]), Sample([5, 6], 2), Sample([7, 8, 9], 1)]
    write_dataset(tmp_path / "data", samples, origin=ORIGIN)
    assert run("export", tmp_path / "data", tmp_path / "out", "--labels")[0] == 0
    tokenizer = byte_tokenizer()
    tokenizer.pad_token_id = 0
    rows = load(tmp_path / "out", tmp_path / "cache").remove_columns(["provenance", "record_id"])
    with torch.no_grad():
        loss = fresh()(**DataCollatorForSeq2Seq(tokenizer)(list(rows))).loss
    assert loss.item() == pytest.approx(plain_loss(fresh(), samples, range(3)).item(), rel=1e-6)
    assert "\n    tokenizer: org/tokenizer\\n# <b>\n" in (tmp_path / "out" / "README.md").read_text()


def test_only_a_card_from_an_export_is_replaced(tmp_path):
    dataset, card = write_dataset(tmp_path / "data", [Sample([1, 2], 1)]), tmp_path / "out" / "README.md"
    export_dataset(dataset, card.parent, labels=True)
    assert "was not recorded" in card.read_text()
    export_dataset(dataset, card.parent, overwrite=True)
    assert not card.exists()
    card.write_text("mine")
    with pytest.warns(DatastreamWarning, match="kept as it is"):
        export_dataset(dataset, card.parent, labels=True, overwrite=True)
    assert card.read_text() == "mine"


@pytest.mark.parametrize(
    ("fields", "lost"),
    [
        ([{"loss_weights": [1, 0.5]}], "loss_weights"),
        ([{"advantages": [2, 2]}], "advantages"),
        ([{"reward": 0, "metadata": {"rejected": True}}], "rewards"),
        ([{"reward": reward, "group_id": "q"} for reward in (0, 1)], "rewards"),
        ([{"loss_weights": [1, 1]}, {"loss_weights": [0, 1], "loss_mask": [0, 1]}, {"reward": 0.5}], None),
    ],
)
def test_labels_are_refused_where_a_trainer_would_learn_something_else(tmp_path, run, fields, lost):
    dataset, out = write_dataset(tmp_path / "data", [Sample([1, 2, 3], 2, **own) for own in fields]), tmp_path / "out"
    if lost:
        with pytest.raises(ConfigError, match=f"would ignore the {lost}.*--may-lose {lost}"):
            export_dataset(dataset, out, labels=True)
        assert not out.exists()
    assert run("export", dataset.location, out, "--labels", *(["--may-lose", lost] if lost else []))[0] == 0


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "folder"])
def test_a_second_export_to_one_place_is_refused_and_the_first_stays_whole(tmp_path, monkeypatch, name):
    first, second = (write_dataset(tmp_path / str(n), [Sample([n, 2], 1)] * 3) for n in range(2))
    read = first.verified_chunk

    def meanwhile(number):
        with pytest.raises(StorageError, match="another process is exporting"):
            export_dataset(second, tmp_path / name, overwrite=True)
        return read(number)

    monkeypatch.setattr(first, "verified_chunk", meanwhile)
    export_dataset(first, tmp_path / name)
    convert_dataset(tmp_path / name, tmp_path / "back")
    assert open_dataset(tmp_path / "back") == first
    assert list(tmp_path.rglob(".*.lock")) == []
