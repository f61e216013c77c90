import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from datastream import AdapterRef, DataStream, Mixture, Sample, Samples, open_dataset, wire, write_dataset
from datastream.convert import convert_dataset, export_dataset
from datastream.errors import ConfigError
from datastream.losses import gae
from datastream.rollout import filter_zero_advantages, group_advantages
from datastream.rollout.groups import grouping_of
from datastream.sample.ids import keep_apart
from datastream.sample.origin import Origin
from datastream.store.mixture import as_samples

QWEN, LLAMA = Origin("qwen", "a" * 64), Origin("llama", "b" * 64)


def pair(*rewards):
    return [Sample([1, 2], 1, reward=r, group_id="q", rollout_id=f"q/{n}") for n, r in enumerate(rewards)]


@pytest.fixture
def two_writes(tmp_path):
    write_dataset(tmp_path / "two", pair(1, 0), origin=QWEN)
    return write_dataset(tmp_path / "two", pair(0, 1), mode="append")


def advantages(samples):
    return [sample.advantages.item() for sample in group_advantages(samples)]


def test_two_writes_that_use_the_same_ids_are_four_rollouts_in_two_groups(two_writes):
    assert len(DataStream(two_writes[:], batch_size=1)) == 4
    assert advantages(two_writes) == [1, -1, -1, 1]
    valued = gae(two_writes, [[0.0]] * 4)
    assert [sample.channels["returns"].item() for sample in valued] == [1, 0, 0, 1]
    assert grouping_of(valued).rollout.tolist() == [0, 1, 2, 3]


def test_rows_keep_their_ids_until_they_enter_something_without_scopes(two_writes, tmp_path):
    assert two_writes[:] == write_dataset(tmp_path / "copy", two_writes[:]) == [*pair(1, 0), *pair(0, 1)]
    sent = pa.ipc.open_stream(wire.encode(two_writes)).read_all()["group_id"].to_pylist()
    table = two_writes[:].table["group_id"].to_pylist()
    assert sent == table == list(two_writes.to_hf()["group_id"]) == ["q", "q", "q#2", "q#2"]


def test_a_plain_list_keeps_its_scopes(two_writes):
    assert grouping_of(list(two_writes)).rollout.tolist() == [0, 1, 2, 3]


def test_scopes_whose_ids_never_meet_are_stored_as_one(tmp_path):
    joined = Samples(Mixture([[Sample([1, 2], 1, group_id=name)] for name in "abc"]))
    assert len(write_dataset(tmp_path, joined).manifest.index) == 1


def test_a_suffix_never_meets_an_id_that_comes_later():
    batches = [Samples([Sample([1], 0, group_id=name)]).chunk(0).batch for name in ("q", "q", "q#2", "q")]
    apart = keep_apart(zip(batches, ["first", "second", "third", "second"], strict=True))
    assert [batch["group_id"][0].as_py() for batch in apart] == ["q", "q#2", "q#2#2", "q#2"]


def test_tenants_that_use_the_same_ids_are_other_rollouts_for_every_reader(tmp_path):
    rows = [replace(s, adapter=AdapterRef(name)) for name in ("math", "code") for s in pair(1, 0)]
    rows.append(replace(rows[0], adapter=AdapterRef("math", serving_version=2)))
    rows.append(replace(rows[0], adapter=None, group_id="another"))
    stored = write_dataset(tmp_path, rows)
    stored.verify()
    for found in (grouping_of(rows), grouping_of(stored), Samples(rows).sample_index, stored.sample_index):
        assert found.rollout.tolist() == [0, 1, 2, 3, 0, 5]
    assert grouping_of(stored).group.tolist() == Samples(rows).sample_index.group.tolist() == [0, 0, 2, 2, 0, 5]


def random_write(rng, first):
    """Return samples whose ids every write uses. A sample's last token tells it from all others."""
    ids = [
        (group, f"{group}/{rollout}", float(rng.integers(4)))
        for group in rng.choice(["q", "q#2", "p"], rng.integers(1, 4), replace=False).tolist()
        for rollout in range(rng.integers(2, 4))
        for _ in range(rng.integers(1, 3))
    ]
    rewards = {rollout: reward for _, rollout, reward in ids}
    return [
        Sample([1, first + n], 1, group_id=group, rollout_id=rollout, reward=rewards[rollout])
        for n, (group, rollout, _) in enumerate(ids)
    ]


def plain_advantages(write):
    for sample in write:
        rewards = list({s.rollout_id: s.reward for s in write if s.group_id == sample.group_id}.values())
        yield int(sample.tokens[-1]), (sample.reward - np.mean(rewards)) / (np.std(rewards) or 1)


def appended(path, parts):
    for part in parts:
        write_dataset(path, part, mode="append", shard_bytes=300)
    return open_dataset(path)


def converted(path, parts, rng):
    """Join datasets with `convert`, each as it is or through one kind of export."""
    inputs = []
    for number, part in enumerate(parts):
        inputs.append(path / str(number))
        dataset = write_dataset(inputs[-1], part, shard_bytes=500)
        if ending := rng.choice(["", ".jsonl", ".parquet", "-hub"]):
            inputs[-1] = path / f"{number}{ending}"
            export_dataset(dataset, inputs[-1], labels=bool(rng.integers(2)), may_lose=["rewards", "advantages"])
    convert_dataset(inputs, path / "out", workers=1)
    return open_dataset(path / "out")


MOVES = {
    "convert": lambda data, path, rng: converted(path, [data], rng),
    "slice": lambda data, path, rng: data[::-1],
    "take": lambda data, path, rng: data.take(rng.permutation(len(data))),
    "wrap": lambda data, path, rng: Samples(data),
    "copy": lambda data, path, rng: write_dataset(path, data, shard_bytes=500),
    "send": lambda data, path, rng: wire.decode(wire.encode(data)),
    "pickle": lambda data, path, rng: pickle.loads(pickle.dumps(data)),
    "batch": lambda data, path, rng: next(iter(DataStream(data, batch_size=len(data), drop_last=False))).samples,
    "to_hf": lambda data, path, rng: as_samples(write_dataset(path, data).to_hf()),
    "channel": lambda data, path, rng: Samples(data).with_channel("ref_log_probs", [[0]] * len(data)),
    "filter": lambda data, path, rng: filter_zero_advantages(data),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
def test_no_join_slice_copy_export_or_send_changes_the_advantages_of_ids_that_collide(tmp_path, seed):
    rng = np.random.default_rng(seed)
    writes = [random_write(rng, 100 * number) for number in range(6)]
    paths = (tmp_path / str(number) for number in range(100))
    data, expected = Samples(), {}
    for new in (writes[:2], writes[2:3], writes[3:]):
        parts = [*(data.sources if isinstance(data, Mixture) else [data]), appended(next(paths), new)]
        joins = (lambda _, parts: Mixture(parts), appended, lambda path, parts: converted(path, parts, rng))
        data = joins[rng.integers(3)](next(paths), list(filter(len, parts)))
        expected |= {token: value for write in new for token, value in plain_advantages(write)}
        for move in rng.choice(list(MOVES), 3):
            data = MOVES[move](data, next(paths), rng)
            found = {int(s.tokens[-1]): s.advantages.item() for s in group_advantages(data)}
            assert found == pytest.approx(expected), move
            assert np.array_equal(grouping_of(data), data.sample_index[-2:]), move


def test_the_origin_stays_with_the_rows(two_writes, tmp_path):
    rows = group_advantages(two_writes.take([3, 0, 1, 2]))[1:]
    assert write_dataset(tmp_path / "copy", pickle.loads(pickle.dumps(rows))).origin == QWEN
    assert Samples(Mixture([pair(1), rows])).origin == QWEN


def test_rows_of_two_tokenizers_are_never_joined(two_writes, tmp_path):
    other = write_dataset(tmp_path / "other", pair(1), origin=LLAMA)
    with pytest.raises(ConfigError, match="source 1 holds tokens of llama, but source 0 holds tokens of qwen"):
        Mixture([two_writes[:1], other[:]])
    with pytest.raises(ConfigError, match=r"holds tokens of qwen, but .* holds tokens of llama"):
        write_dataset(other.location, two_writes[:1], mode="append")
