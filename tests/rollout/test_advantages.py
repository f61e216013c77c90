import random
import statistics
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from datastream import AdapterRef, DataStream, Parallel, Sample, Samples
from datastream.errors import SampleError
from datastream.rollout import filter_zero_advantages, group_advantages
from datastream.rollout.checks import check_rewards
from datastream.rollout.groups import Outcomes
from tests.strategies import USER_CHANNELS, bits, random_samples


def scored(*rewards, group_id="g", **records):
    return [Sample([1, 2, 3], 2, reward=reward, group_id=group_id, **records) for reward in rewards]


def firsts(samples):
    return [None if sample.advantages is None else float(sample.advantages[0]) for sample in samples]


@pytest.mark.parametrize("normalize", [True, False])
def test_advantages_are_those_of_a_plain_loop_over_rollouts(normalize):
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=(6, 5)).tolist()
    places = [(g, r) for g in range(6) for r in range(5) for _ in range(rng.integers(1, 4))]
    rng.shuffle(places)
    samples = [
        Sample([1, 2, 3, 4], 3, loss_mask=[1, 0, 1], reward=rewards[g][r], group_id=f"{g}", rollout_id=f"{g}/{r}")
        for g, r in places
    ]
    for (g, r), sample in zip(places, group_advantages(samples, normalize=normalize), strict=True):
        value = (rewards[g][r] - statistics.mean(rewards[g])) / (statistics.pstdev(rewards[g]) if normalize else 1)
        assert sample.advantages.tolist() == pytest.approx([value, 0, value], rel=1e-6)


def test_a_rollout_takes_the_last_reward_that_it_has():
    samples = scored(None, 7.0, 3.0, None, rollout_id="r") + scored(1.0)
    assert firsts(group_advantages(samples, normalize=False)) == [1, 1, 1, 1, -1]


@pytest.mark.parametrize(
    "rewards",
    [
        (0.1 + 0.2, 0.3),
        (0.1, 0.1, 0.1),
        (0.1 + 0.2 - 0.3, 0),
        (1e9 * (0.1 + 0.2), 1e9 * 0.3),
        (np.float32(0.1) + np.float32(0.6), np.float32(0.7), 0.7),
        (5.0,),
    ],
)
@pytest.mark.parametrize("normalize", [True, False])
def test_a_group_that_is_constant_up_to_rounding_gets_exact_zeros(rewards, normalize):
    samples = group_advantages(scored(*rewards), normalize=normalize)
    assert firsts(samples) == [0] * len(rewards)
    assert len(filter_zero_advantages(samples)) == 0


@pytest.mark.parametrize("rewards", [(0, 1e-9), (1, 1 + 1e-9), (1e9, 1e9 + 1), (-1e300, 1e300)])
def test_a_small_or_huge_real_difference_is_kept(rewards):
    assert firsts(group_advantages(scored(*rewards))) == pytest.approx([-1, 1], rel=1e-6)


@pytest.mark.parametrize("status", ["aborted", "failed"])
def test_an_aborted_or_failed_rollout_is_out_of_the_baseline_and_none_of_it_is_trained(status):
    broken = scored(9.0, rollout_id="r") + scored(None, rollout_id="r", status=status)
    samples = group_advantages(scored(0.0) + scored(2.0, status="truncated") + broken, normalize=False)
    assert firsts(samples) == [-1, 1, 0, 0]
    assert DataStream(samples, shuffle=False)[0].token_weights("sum").sum() == 4


def test_supplied_advantages_are_kept_unless_overwritten():
    samples = scored(0.0, advantages=[5, 6]) + scored(2.0) + scored(None, group_id="h", advantages=[7, 7])
    assert firsts(group_advantages(samples)) == [5, 1, 7]
    assert firsts(group_advantages(samples[:2], overwrite=True)) == [-1, 1]


def test_tenants_never_share_a_baseline():
    old, new = (AdapterRef("math", registration_id=registration) for registration in "12")
    samples = scored(0.0, 2.0, adapter=old) + scored(10.0, adapter=new) + scored(14.0, adapter=replace(new, slot=1))
    assert firsts(group_advantages(samples, normalize=False)) == [-1, 1, -2, 2]


def test_everything_but_advantages_is_carried_and_supervised_samples_get_none():
    plain = [replace(s, advantages=None) for s in random_samples(0, 20) if s.status == "completed"]
    assert list(map(bits, group_advantages(Samples(plain, USER_CHANNELS)))) == list(map(bits, plain))
    assert len(group_advantages([])) == len(filter_zero_advantages([])) == 0


def test_a_dictionary_reward_needs_its_key():
    samples = scored({"a": 0, "b": 4}, {"a": 2, "b": 0})
    assert [firsts(group_advantages(samples, normalize=False, reward_key=key)) for key in "ab"] == [[-1, 1], [2, -2]]
    assert [samples[0].get_reward_value(args) for args in (Namespace(reward_key="b"), {"reward_key": "a"})] == [4, 0]
    for args in (None, Namespace(), Namespace(reward_key=None), Namespace(reward_key="a")):
        assert scored(3.0)[0].get_reward_value(args) == scored({"a": 3.0})[0].get_reward_value(args) == 3


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (scored(1.0, None), "sample 1: reward is unset"),
        (scored({"a": 0, "b": 1}), r"sample 0: reward has the parts \['a', 'b'\], but reward_key is None"),
        (scored(1.0, 2.0, group_id=None), "sample 0: it has a reward but no group_id"),
        (scored(1.0, rollout_id="r") + scored(1.0, rollout_id="r", group_id="h"), "Give each episode its own id"),
    ],
)
def test_what_has_no_baseline_is_refused(samples, message):
    with pytest.raises(SampleError, match=message):
        group_advantages(samples)


MIXED = [
    Sample([1, 2, 3], 2, advantages=[0, -0.0]),
    Sample([1, 2, 3], 2, advantages=[0, 1e-30]),
    Sample([1, 2, 3, 4, 5], 4),
    Sample([1, 2, 3], 2, advantages=[0, 0]),
]


def test_the_filter_keeps_any_advantage_and_samples_that_have_none():
    assert filter_zero_advantages(MIXED) == MIXED[1:3]


@pytest.mark.parametrize(("count_filtered", "targets"), [(True, 10), (False, 6)])
def test_the_streams_filter_keeps_the_denominator_unless_told_otherwise(count_filtered, targets):
    (batch,) = DataStream(MIXED, filter_zero_advantages=True, count_filtered=count_filtered)
    weights = batch.token_weights()
    assert sorted(batch.indices.tolist()) == [1, 2]
    assert weights[weights != 0].tolist() == pytest.approx([1 / targets] * 6)


def test_a_step_that_the_filter_empties_is_skipped_on_every_rank_and_not_refilled():
    samples = group_advantages(scored(0.1 + 0.2, 0.3) + scored(0, 1, group_id="h"))
    for rank in range(3):
        stream = DataStream(
            samples, 2, shuffle=False, filter_zero_advantages=True, parallel=Parallel(dp_rank=rank, dp_size=3)
        )
        assert [(batch.step, batch.skip) for batch in stream] == [(0, True), (1, False)]
        assert not stream[0].token_weights().any()


@pytest.mark.parametrize("key", [None, "a"])
def test_the_quick_check_refuses_exactly_what_would_be_left_without_advantages(key):
    rng, verdicts = random.Random(0), set()
    for _ in range(150):
        rewards = [1, 2, 3, {"a": 1}, {"a": 1, "b": 2}, {"b": 2}, None]
        group_id = rng.choice(["q"] * 5 + [None])
        samples = Samples(
            Sample(
                [1, 2], 1, group_id=group_id, rollout_id=rng.choice("xyz"), reward=rng.choice(rewards), status=status
            )
            for status in rng.choices(["completed", "completed", "failed"], k=3)
        )
        try:
            is_fine = all(sample.advantages is not None for sample in group_advantages(samples, reward_key=key))
        except SampleError:
            is_fine = False
        with nullcontext() if is_fine else pytest.raises(SampleError):
            check_rewards(samples, key)
        verdicts.add(is_fine)
    assert verdicts == {True, False}


def test_a_pending_rollouts_placeholder_reward_is_neither_trained_nor_logged():
    endings = [(1, "completed"), (0, "truncated"), (50, "pending"), (70, "failed")]
    samples = group_advantages(Sample([1, 2], 1, group_id="q", reward=r, status=status) for r, status in endings)
    assert [sample.advantages[0] for sample in samples] == [1, -1, 0, 0]
    assert Outcomes.of(samples).measures() == {"reward": 0.5, "truncated_fraction": 0.25, "failed_fraction": 0.5}
