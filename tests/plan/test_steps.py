"""Which samples form a step, and on which rank."""

import hashlib
import json
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datastream import DataStream, Mixture, Parallel, Sample, Samples, write_dataset
from datastream.errors import ConfigError
from datastream.plan import schedule, shuffle
from datastream.plan.shuffle import shuffled
from tests.conftest import ROOT
from tests.strategies import USER_CHANNELS, sample_lists
from tests.stream.helpers import numbered, order


def of_lengths(lengths):
    return Samples([Sample([1] * length, 1) for length in lengths])


@given(st.lists(st.integers(0, 2**31 - 1), unique=True), st.text())
def test_a_shuffle_is_splitmix64_in_plain_integers(items, seed):
    def key(item):
        mixed = (
            item * 0x9E3779B97F4A7C15 + int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little")
        ) % 2**64
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        return (mixed ^ mixed >> 31) >> 31, item

    assert shuffled(np.array(items, np.int32), seed).tolist() == sorted(items, key=key)


@pytest.mark.parametrize(("count", "block", "first"), [(600_000, 1 << 18, 0), (70_001, 100, 2**31 - 70_001), (9, 8, 5)])
def test_shuffling_in_buckets_gives_the_order_of_one_plain_sort(monkeypatch, count, block, first):
    items, orders = np.arange(first, first + count).astype(np.int32), []
    for size in (count, block):
        monkeypatch.setattr(shuffle, "_BLOCK", size)
        orders.append(shuffled(items, "seed"))
    assert np.array_equal(*orders)


@pytest.mark.parametrize("run", [1, 100, 1000])
def test_a_bucket_is_sorted_however_many_keys_share_their_first_bits(run):
    rng = np.random.default_rng(0)
    keys = rng.integers(3000 // run, size=3000, dtype=np.uint64) << 40 | rng.integers(2**40, size=3000, dtype=np.uint64)
    assert shuffle._sorted_bucket(keys, equal_bits=8).tolist() == sorted(keys.tolist())


def golden_orders(folder):
    samples = [
        Sample([1] * (2 + i * 7 % 11), 1, rollout_id=f"r{i % 20}", group_id=f"g{i % 20 // 4}") for i in range(30)
    ]
    data = write_dataset(folder, samples, shard_bytes=500)
    streams = {
        "batch_size": DataStream(data, 6, epochs=2, seed=7),
        "shuffle_window": DataStream(data, 6, shuffle_window=2),
        "step_tokens": DataStream(data, step_tokens=50, epochs=2),
        "keep_groups": DataStream(data, 2, keep_groups=True),
        "mixture": DataStream(Mixture([data, numbered(4)], [2, 1]), 6, epochs=2),
        "mixture by tokens": DataStream(Mixture([data, numbered(9)], [5, 1], by="tokens"), 6),
        "rank 1 of 3": DataStream(data, 10, layout="packed", parallel=Parallel(1, 3)),
    }
    return {name: order(stream) for name, stream in streams.items()}


def test_the_order_is_the_golden_one_on_which_stored_states_rely(tmp_path):
    assert golden_orders(tmp_path) == json.loads((ROOT / "schemas/golden/v1/orders.json").read_bytes())


@given(sample_lists, st.integers(1, 5), st.booleans())
def test_a_step_has_batch_size_whole_rollouts_or_groups(samples, size, keep_groups):
    unit = [(s.group_id if keep_groups else s.rollout_id) or i for i, s in enumerate(samples)]
    steps = order(DataStream(Samples(samples, USER_CHANNELS), size, keep_groups=keep_groups))
    units = [{unit[index] for index in step} for step in steps]
    assert sorted(index for step in steps for index in step) == list(range(len(samples)))
    assert sum(map(len, units)) == len(set(unit))
    assert all(len(held) == size for held in units[:-1])


def test_a_rollout_stays_in_one_step_when_its_samples_lie_in_far_shards(tmp_path):
    samples = [Sample([1, 2], 1, rollout_id=f"r{i % 20}") for i in range(40)]
    dataset = write_dataset(tmp_path, samples, shard_bytes=300)
    steps = order(DataStream(dataset, batch_size=1, shuffle_window=1))
    assert sorted(steps) == [[i, i + 20] for i in range(20)]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30), st.integers(9, 30), st.integers(1, 40))
def test_step_tokens_takes_samples_for_as_long_as_they_fit(lengths, budget, block):
    expected = [[]]
    for (index,) in order(DataStream(of_lengths(lengths), batch_size=1)):
        if sum(lengths[i] for i in expected[-1]) + lengths[index] > budget:
            expected.append([])
        expected[-1].append(index)
    with mock.patch.multiple(schedule, _STRETCH_UNITS=block, _STRETCH_STEPS=1):
        assert order(DataStream(of_lengths(lengths), step_tokens=budget)) == expected
        if full := expected[:-1] if sum(lengths[i] for i in expected[-1]) < budget else expected:
            assert order(DataStream(of_lengths(lengths), step_tokens=budget, drop_last=True)) == full


def test_a_rollout_over_step_tokens_or_a_group_over_max_tokens_is_refused():
    with pytest.raises(ConfigError, match="rollout of sample 0 has 6 tokens"):
        DataStream([Sample([1, 2, 3], 1, rollout_id="r")] * 2, step_tokens=5)
    with pytest.raises(ConfigError, match="group of sample 0 takes 6 tokens"):
        DataStream([Sample([1, 2, 3], 1, group_id="g")] * 2, keep_groups=True).steps(5)


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_kept_group_shares_a_micro_batch(layout):
    samples = [Sample([1] * (2 + i % 5), 1, group_id=f"g{i % 12}") for i in range(24)]
    streams = [DataStream(samples, 12, keep_groups=True, layout=layout, parallel=Parallel(r, 3)) for r in range(3)]
    held = [batch.indices.tolist() for stream in streams for batch in stream.steps(max_tokens=16)[0]]
    assert len(held) > 3
    assert sorted(pair for indices in held for pair in zip(indices[::2], indices[1::2], strict=True)) == [
        (i, i + 12) for i in range(12)
    ]


@pytest.mark.parametrize("attention_cost", [0, 0.01])
def test_ranks_are_within_one_percent_of_the_mean_cost(attention_cost):
    lengths = np.random.default_rng(0).lognormal(5, 0.7, 256).clip(16, 600).astype(int).tolist()
    options = {"batch_size": 256, "layout": "packed", "attention_cost": attention_cost}
    shares = [DataStream(of_lengths(lengths), parallel=Parallel(rank, 8), **options)[0].lengths for rank in range(8)]
    costs = [sum(n + attention_cost * n * n for n in share) for share in shares]
    assert max(costs) <= 1.01 * np.mean(costs)


def test_a_file_that_is_sorted_by_source_is_mixed_within_each_step(tmp_path):
    dataset = write_dataset(tmp_path, numbered(640), shard_bytes=2000)
    assert len(dataset.manifest.shards) > 16
    assert all(len({index // 160 for index in step}) == 4 for step in order(DataStream(dataset, batch_size=64)))


def with_advantages(*advantages):
    return [Sample([1, 2, 3], 2, advantages=None if value is None else [value] * 2) for value in advantages]


@pytest.mark.parametrize(("count_filtered", "targets"), [(True, 8), (False, 4)])
def test_the_filter_keeps_supervised_samples_and_does_not_refill(count_filtered, targets):
    options = {"shuffle": False, "filter_zero_advantages": True, "count_filtered": count_filtered}
    stream = DataStream(with_advantages(0, 1, None, 0, 2), batch_size=4, **options)
    assert order(stream) == [[1, 2], [4]]
    assert stream[0].token_weights()[:, 1:].tolist() == [[1 / targets] * 2] * 2


def test_a_step_that_is_all_filtered_keeps_its_number_and_is_skipped_on_every_rank():
    options = {"batch_size": 2, "shuffle": False, "filter_zero_advantages": True}
    for rank in range(3):
        stream = DataStream(with_advantages(0, 0, 0, 1), parallel=Parallel(rank, 3), **options)
        assert [(batch.step, batch.skip) for batch in stream] == [(0, True), (1, False)]
        assert not stream[0].token_weights().any()
