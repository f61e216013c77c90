import re

import datasets
import pyarrow.parquet as pq
import pytest

from datastream import Channel, DatastreamError, Sample, write_dataset
from datastream.convert import export_dataset
from datastream.sample.origin import Origin
from tests.oracle import target_positions
from tests.recorded import chat, recorded
from tests.strategies import USER_CHANNELS, random_samples

IDS = [[5, 6, 7, 8], [9, 10]]


@pytest.mark.parametrize(
    ("columns", "targets"),
    [
        ({}, [[1, 2, 3], [1]]),
        ({"labels": [[-100, -100, 7, 8], [9, -100]]}, [[2, 3], []]),
        ({"completion_mask": [[0, 0, 1, 1], [0, 1]]}, [[2, 3], [1]]),
        ({"assistant_masks": [[False, True, False, True], [False, True]]}, [[1, 3], [1]]),
        ({"completion_mask": [[0, 0, 1, 1], [0, 1]], "assistant_masks": [[0, 1, 0, 1], [0, 1]]}, [[3], [1]]),
    ],
)
def test_a_tokenized_dataset_trains_what_its_columns_say(tmp_path, columns, targets):
    dataset = write_dataset(tmp_path, datasets.Dataset.from_dict({"input_ids": IDS, **columns}))
    assert [sample.tokens.tolist() for sample in dataset] == IDS
    assert [target_positions(sample) for sample in dataset] == targets


def test_padding_is_removed_by_the_attention_mask_and_other_channels_follow(tmp_path):
    rows = {
        "input_ids": [[2, 2, 5, 2], [7, 2, 2, 2]],
        "attention_mask": [[0, 0, 1, 1], [1, 1, 0, 0]],
        "loss_weights": [[9, 9, 0.5, 2], [1, 3, 9, 9]],
        "experts": [[[t, t] for t in range(4)]] * 2,
    }
    reordered = datasets.Dataset.from_dict(rows).select([1, 0]).with_format("torch")
    assert list(write_dataset(tmp_path, reordered, channels=[Channel("experts", "int8", shape=(2,))])) == [
        Sample([7, 2], 2, loss_mask=[1, 1], loss_weights=[1, 3], channels={"experts": [[0, 0], [1, 1]]}),
        Sample([5, 2], 2, loss_mask=[1, 1], loss_weights=[0.5, 2], channels={"experts": [[2, 2], [3, 3]]}),
    ]


def test_to_hf_goes_out_and_comes_back(tmp_path):
    samples = random_samples(3, 20, rollouts=True)
    out = write_dataset(tmp_path / "a", samples, channels=USER_CHANNELS, shard_bytes=2000).to_hf()
    assert out[7]["tokens"] == samples[7].tokens.tolist()
    kept = out.filter(lambda row: row["response_length"] > 2)
    assert list(write_dataset(tmp_path / "b", kept, channels=USER_CHANNELS)) == [
        s for s in samples if s.response_length > 2
    ]
    with pytest.raises(DatastreamError, match="the column entropy is not a field of a sample"):
        write_dataset(tmp_path / "c", out)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a", "b"]}, "no input_ids"),
        (
            {"input_ids": IDS, "labels": [[5, 6, 7, 8], [10, -100]]},
            "sample 1: labels[0] is 10, but the token there is 9",
        ),
        ({"input_ids": IDS, "labels": [0, 1]}, "the column labels has type int64"),
        ({"input_ids": IDS, "completion_mask": [[1] * 4, [1]]}, "sample 1: completion_mask has 1 values"),
        ({"input_ids": IDS, "completion_mask": [[1] * 4, None]}, "sample 1: completion_mask is null"),
        ({"input_ids": IDS, "assistant_masks": [[1] * 4, [1, 2]]}, "sample 1: assistant_masks[1] is 2"),
        ({"input_ids": [[1], [-4]]}, "sample 1: input_ids[0] is -4"),
        ({"input_ids": [[1], []]}, "sample 1: tokens is empty"),
        (
            {"input_ids": IDS, "seq_lengths": [[2, 2], [3]]},
            "sample 1: seq_lengths is [3], but it must hold lengths that add up to 2",
        ),
        ({"input_ids": IDS, "position_ids": [[0, 1, 5, 6], [0, 1]]}, "sample 0: position_ids[2] is 5 after 1"),
        (
            {"input_ids": IDS, "position_ids": [[0, 1, 0, 1], [0, 1]], "seq_lengths": [[3, 1], [2]]},
            "sample 0: position_ids and seq_lengths disagree",
        ),
        ({"input_ids": IDS, "attention_mask": [[1] * 4, [0, 0]]}, "sample 1: tokens is empty"),
        ({"input_ids": IDS, "attention_mask": [[1] * 4, [1, -1]]}, "sample 1: attention_mask[1] is -1"),
        ({"input_ids": IDS, "weight": [1, -2]}, "sample 1: weight is -2, but it must be at least 0"),
        ({"input_ids": IDS, "weight": [1, 1e300]}, "sample 1: loss_weights[0] is inf"),
        ({"input_ids": IDS, "reward": ["1", "high"]}, "sample 1: reward is 'high'"),
        ({"input_ids": IDS, "group_id": [1.5, 2]}, "sample 0: group_id is 1.5, but it must be a string"),
        ({"input_ids": IDS, "label": [[-100, -100, 7, 8], [9, 10]]}, "the column label may say what to train"),
        ({"input_ids": IDS, "label": [True, False]}, "the column label may say what to train"),
        ({"input_ids": IDS, "token_weights": [[0.5] * 4, [2, 2]]}, "the column token_weights may say what to train"),
        ({"tokens": IDS, "response_length": [1, 1], "score": [1, 2]}, "the column score is not a field"),
    ],
)
def test_a_bad_tokenized_dataset_is_refused(tmp_path, columns, message):
    with pytest.raises(DatastreamError, match=re.escape(message)):
        write_dataset(tmp_path, datasets.Dataset.from_dict(columns))


def test_concatenated_datasets_keep_their_groups_apart(tmp_path):
    pair = [Sample([1, n], 1, group_id="q") for n in range(2)]
    parts = [write_dataset(tmp_path / name, pair).to_hf() for name in "ab"]
    mixed = datasets.concatenate_datasets(parts).select([0, 2, 1, 3])
    assert write_dataset(tmp_path / "out", mixed).sample_index.group.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("labels", [False, True])
def test_an_export_that_datasets_has_loaded_keeps_its_facts_and_record_ids(tmp_path, labels):
    data = recorded(tmp_path / "data", [chat("One?"), chat("Two?")], origin=Origin("one", "a" * 64))
    export_dataset(data, tmp_path / "export.parquet", labels=labels)
    loaded = datasets.Dataset(pq.read_table(tmp_path / "export.parquet").replace_schema_metadata())
    back = write_dataset(tmp_path / "back", loaded)
    assert [(s.origin, s.record_id) for s in back] == [(s.origin, s.record_id) for s in data]


def test_a_dictionary_of_splits_is_refused_with_the_fix(tmp_path):
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"input_ids": IDS}))
    with pytest.raises(DatastreamError, match=re.escape("data['train']")):
        write_dataset(tmp_path, splits)
