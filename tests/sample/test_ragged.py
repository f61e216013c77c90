"""Ragged channels are stored, moved and batched as a loop over lists would."""

import dataclasses
import pickle
import re

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch

from datastream import Channel, DataStream, Mixture, Parallel, Sample, Samples, open_dataset, wire, write_dataset
from datastream.errors import ConfigError, FormatError, SampleError
from datastream.sample.channel import SAMPLING_IDS
from datastream.sample.ragged import Ragged
from datastream.sample.validate import checked_chunk
from datastream.select import select_dataset
from datastream.stream.building import collate
from tests.store.test_damage import damage

NOTES = Channel("notes", "float16", shape=(None,), fill=0.5, span="tokens")
CHANNELS = [NOTES, SAMPLING_IDS]


def random_lists(seed, count=14):
    """Return each sample's tokens, response length and lists."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        tokens = rng.integers(0, 50, rng.integers(2, 12)).tolist()
        response, lists = int(rng.integers(0, len(tokens) + 1)), {}
        if rng.random() < 0.8:
            drawn = [[token, *range(50, 50 + rng.integers(5))] for token in tokens[len(tokens) - response :]]
            lists["sampling_ids"] = [ids[::-1] if rng.random() < 0.8 else [] for ids in drawn]
        if rng.random() < 0.5:
            lists["notes"] = [rng.integers(-4, 4, rng.integers(3)).tolist() for _ in tokens]
        rows.append((tokens, response, lists))
    return rows


def samples_of(rows):
    return Samples([Sample(tokens, response, channels=lists) for tokens, response, lists in rows], CHANNELS)


def selected(samples, path):
    select_dataset(samples, path, where="true", weight="1")
    return open_dataset(path)


MOVES = {
    "stored": lambda samples, path: write_dataset(path, samples, shard_bytes=700),
    "listed": lambda samples, path: write_dataset(path, list(samples), channels=CHANNELS),
    "taken": lambda samples, path: samples[::-1][::-1],
    "pickled": lambda samples, path: pickle.loads(pickle.dumps(samples)),
    "pickled one by one": lambda samples, path: pickle.loads(pickle.dumps(list(samples))),
    "replaced": lambda samples, path: [dataclasses.replace(sample) for sample in samples],
    "sent": lambda samples, path: wire.decode(wire.encode(samples, compression="zstd")),
    "mixed": lambda samples, path: Mixture([samples[:3], samples[3:]])[:],
    "selected": selected,
    "to_hf": lambda samples, path: write_dataset(
        path / "b", write_dataset(path / "a", samples).to_hf(), channels=CHANNELS
    ),
}


@pytest.mark.parametrize("move", MOVES)
def test_the_lists_survive_a_move(tmp_path, move):
    rows = random_lists(0)
    moved = MOVES[move](samples_of(rows), tmp_path / "out")
    assert [{name: lists.tolist() for name, lists in sample.channels.items()} for sample in moved] == [
        r[2] for r in rows
    ]
    assert list(moved) == [Sample(tokens, response, channels=lists) for tokens, response, lists in rows]


@pytest.mark.filterwarnings("ignore:max_length=5 cuts")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shift": True},
        {"layout": "packed", "shift": True},
        {"layout": "tree", "shift": True},
        {"layout": "packed", "max_length": 5, "overlong": "truncate"},
    ],
)
def test_a_batch_has_each_tokens_list_where_its_label_is(tmp_path, seed, options):
    rows = random_lists(seed)
    data = write_dataset(tmp_path, samples_of(rows), shard_bytes=900)
    for batch in DataStream(data, 4, drop_last=False, **options):
        for channel in CHANNELS:
            expected = [[] for _ in range(batch["input_ids"].numel())]
            for number, start in zip(batch.indices.tolist(), batch.plan.placement.bounds.tolist(), strict=False):
                tokens, _, lists = rows[number]
                own = lists.get(channel.name, [])
                for position, entry in enumerate(own, len(tokens) - len(own)):
                    if options.get("shift", 0) <= position < options.get("max_length", 99):
                        expected[start + position - options.get("shift", 0)] = entry
            width = max(1, *map(len, expected))
            padded = [entry + [channel.fill] * (width - len(entry)) for entry in expected]
            assert batch[channel.name].flatten(0, 1).tolist() == padded


def test_context_ranks_hold_the_lists_of_their_own_labels():
    samples = samples_of(random_lists(1))
    found = 0
    for rank in range(2):
        for batch in DataStream(samples, 7, layout="packed", parallel=Parallel(cp_rank=rank, cp_size=2)):
            labels, ids = batch["shift_labels"], batch["sampling_ids"]
            is_limited = (labels >= 0) & (ids[..., 0] >= 0)
            assert (ids == labels[..., None]).any(-1)[is_limited].all()
            found += int(is_limited.sum())
    lists = (s.channels.get("sampling_ids", [])[int(s.response_length == len(s.tokens)) :] for s in samples)
    assert found == sum(len(entry) > 0 for own in lists for entry in own)


def test_a_ragged_channel_costs_what_its_values_take(tmp_path):
    lists = [[0, *range(1, size)] for size in [2, 14] * 5000]
    sample = Sample(np.zeros(10_000, int), 10_000, channels={"sampling_ids": lists})
    with_lists = write_dataset(tmp_path / "a", [sample], channels=[SAMPLING_IDS])
    without = write_dataset(tmp_path / "b", [Sample(sample.tokens, 10_000)])
    assert (with_lists.manifest.shards[0].bytes - without.manifest.shards[0].bytes) / 10_000 < 36.1


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([[7], [1, 2]], "sample 1: sampling_ids[1] is [1, 2], which lacks the token that was sampled there, 8"),
        ([[], [8, 3, 3]], "sample 1: sampling_ids[1] has the id 3 twice"),
        ([[7, -1], [8, 3]], "sample 1: sampling_ids[0, 1] is -1, but a token id"),
        ([[7], [8, 0.5]], "sample 1: sampling_ids[1, 1] is 0.5"),
        ([[7], [8], []], "sample 1: sampling_ids has 3 values, but response_length is 2"),
        ([7, 8], "sample 1: sampling_ids has shape (2,), but it must have a list for each token"),
    ],
)
def test_bad_sampling_ids_name_their_sample(lists, message):
    plain = [Sample([1, 2], 1), Sample([6, 7, 8], 2)]
    with pytest.raises(SampleError, match=re.escape(message)):
        Samples([plain[0], dataclasses.replace(plain[1], channels={"sampling_ids": lists})], [SAMPLING_IDS])
    with pytest.raises(SampleError, match=re.escape(message)):
        Samples(plain).with_channel(SAMPLING_IDS, [None, lists])


@pytest.mark.parametrize("lists", [[None, [8]], [[7], [8, None]], [[7], [8, -2]]])
def test_bad_lists_in_arrow_name_their_sample(lists):
    (batch,) = Samples([Sample([6, 7, 8], 2, channels={"sampling_ids": [[7], []]})], [SAMPLING_IDS]).table.to_batches()
    field = batch.schema.field("sampling_ids")
    bad = batch.set_column(batch.schema.get_field_index(field.name), field, pa.array([lists], field.type))
    with pytest.raises(SampleError, match=r"sample 4: sampling_ids\[.*\] is (null|-2)"):
        checked_chunk(bad, [SAMPLING_IDS], 4)


def test_what_cannot_be_ragged_is_refused(monkeypatch):
    for options in ({"default": 0}, {"describes": "input"}, {"shape": (None, 2)}):
        with pytest.raises(SampleError, match=r"ragged|\(None,\)"):
            Channel("lists", "int32", **{"shape": (None,)} | options)
    with pytest.raises(SampleError, match=r"declare it with shape=\(None,\)"):
        Samples([Sample([1, 2], 2, channels={"pairs": [[1, 2], [3]]})], [Channel("pairs", "int8", shape=(2,))])
    stream = DataStream(Samples([Sample([1, 2], 1, channels={"sampling_ids": [range(99)]})], [SAMPLING_IDS]), 1)
    monkeypatch.setattr(collate, "_MAX_ROW_BYTES", 500)
    with pytest.raises(ConfigError, match="sampling_ids has a list of 99 values"):
        stream[0]


def test_lists_come_from_tensors_and_from_tokenized_rows(tmp_path):
    expected = Sample([6, 7], 2, loss_mask=[1, 1], channels={"sampling_ids": [[6], [7, 1]]})
    assert dataclasses.replace(expected, channels={"sampling_ids": [torch.tensor([6]), np.array([7, 1])]}) == expected
    rows = {"input_ids": [[0, 6, 7]], "attention_mask": [[0, 1, 1]], "sampling_ids": [[[-1], [6], [7, 1]]]}
    assert write_dataset(tmp_path, datasets.Dataset.from_dict(rows), channels=[SAMPLING_IDS]) == [expected]


def test_a_ragged_is_read_as_a_list_of_arrays_is():
    lists = [[1, 2], [], [3], [4, 5, 6]]
    ragged = Ragged.of(lists)
    for index in (slice(1, None), slice(3, 1), slice(None, None, -2), slice(-2, 9)):
        assert ragged[index].tolist() == lists[index]
    assert (ragged[-1].tolist(), ragged[np.array([3, 0])].tolist()) == (lists[-1], [lists[3], lists[0]])
    assert np.concatenate([SAMPLING_IDS.filled(1), ragged[2:], np.array([[7]])]).tolist() == [[], *lists[2:], [7]]
    assert ragged[1:].padded(-1).tolist() == [[-1] * 3, [3, -1, -1], [4, 5, 6]]


def test_a_changed_byte_of_a_list_is_refused(tmp_path):
    samples = [Sample([1, n], 1, channels={"notes": [[], [n] * 90_000]}) for n in range(1, 4)]
    write_dataset(tmp_path, samples, channels=[NOTES])
    damage(tmp_path, np.full(8, 2, np.float16).tobytes())
    assert open_dataset(tmp_path)[0] == samples[0]
    with pytest.raises(FormatError, match="is damaged"):
        open_dataset(tmp_path)[1]
