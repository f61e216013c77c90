import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

from datastream import AdapterRef, Channel, DataStream, Sample, Samples
from datastream.errors import SampleError
from datastream.rollout import RolloutBuilder, merge_turns
from tests.oracle import channel_values, target_positions
from tests.strategies import USER_CHANNELS, bits

FIRST = Sample([1, 2, 3, 4], 2)
SECOND = Sample([1, 2, 3, 4, 5, 6, 7], 1)


def test_an_observation_gets_zeros_and_unset_masks_and_weights_count_as_ones():
    first = replace(FIRST, loss_mask=[0, 1], advantages=[1, 2], rollout_log_probs=[-1, -2], weight_versions=[3])
    second = replace(SECOND, loss_weights=[0.1], advantages=[3], rollout_log_probs=[-3], weight_versions=[4])
    (merged,) = merge_turns([replace(first, reward=5), replace(second, reward=1, status="truncated")])
    assert bits(merged) == bits(
        Sample(
            SECOND.tokens,
            5,
            loss_mask=[0, 1, 0, 0, 1],
            loss_weights=[1, 1, 0, 0, 0.1],
            advantages=[1, 2, 0, 0, 3],
            rollout_log_probs=[-1, -2, 0, 0, -3],
            weight_versions=[3, 4],
            reward=1,
            status="truncated",
        )
    )


@pytest.mark.parametrize(
    "turns",
    [
        pytest.param([FIRST, Sample([1, 2, 3, 9, 5, 6], 1)], id="drift"),
        pytest.param([replace(FIRST, status="truncated"), SECOND], id="not completed"),
        pytest.param([FIRST, replace(SECOND, response_length=4)], id="a token in two responses"),
        pytest.param([replace(FIRST, rollout_log_probs=[-1, -2]), SECOND], id="a log-prob would be made up"),
    ],
)
def test_turns_that_cannot_join_stay_as_they_are_in_one_rollout(turns):
    samples = merge_turns(turns)
    assert samples[0].rollout_id is not None
    assert samples == [replace(turn, rollout_id=samples[0].rollout_id) for turn in turns]
    assert merge_turns(turns)[0].rollout_id != samples[0].rollout_id
    assert [s.rollout_id for s in merge_turns([turns[0], replace(turns[1], rollout_id="mine")])] == ["mine", "mine"]
    assert len(DataStream(samples, batch_size=1)) == 1


def test_no_turn_and_one_turn_are_left_alone():
    assert (merge_turns([]), merge_turns([FIRST])) == ([], [FIRST])


def random_episode(rng):
    turns, context = [], []
    for _ in range(rng.integers(1, 6)):
        if context and rng.random() < 0.25:
            context = context[: rng.integers(len(context))]
        response = int(rng.integers(0, 4))
        context = [*context, *rng.integers(0, 9, rng.integers(not context, 3) + response)]
        turns.append(
            Sample(
                context,
                response,
                loss_mask=rng.random(response) < 0.7 if rng.random() < 0.5 else None,
                loss_weights=rng.random(response) if rng.random() < 0.5 else None,
                advantages=rng.normal(size=response),
                channels={"entropy": rng.random(response) if rng.random() < 0.5 else None},
            )
        )
    return Samples(turns, USER_CHANNELS)


def trained_terms(samples):
    """Each target with its context and its signal: all that a loss can depend on."""
    channels = [Channel("loss_weights", "float32", default=1), Channel("advantages", "float32"), USER_CHANNELS[0]]
    return sorted(
        (sample.tokens[: t + 1].tolist(), *(channel_values(sample, channel)[t] for channel in channels))
        for sample in samples
        for t in target_positions(sample)
    )


def test_merging_never_changes_a_term_of_the_loss():
    episodes = [random_episode(np.random.default_rng(seed)) for seed in range(200)]
    merged = list(map(merge_turns, episodes))
    assert list(map(trained_terms, merged)) == list(map(trained_terms, episodes))
    assert len(episodes) < sum(map(len, merged)) < 0.6 * sum(map(len, episodes))


@pytest.mark.parametrize("declared", [True, False])
def test_a_user_channel_of_shape_2_by_4_is_merged_like_a_built_in_one(declared):
    channel = Channel("top", "int16", (2, 4), fill=-1 if declared else 0)
    values = np.arange(1, 25, dtype=np.int16).reshape(3, 2, 4)
    turns = [replace(FIRST, channels={"top": values[:2]}), replace(SECOND, channels={"top": values[2:]})]
    merged = Samples(merge_turns(turns, channels=[channel] * declared), [channel])
    expected = np.concatenate([values[:2], np.full((2, 2, 4), channel.fill), values[2:]])
    assert DataStream(merged)[0]["top"][0, 2:].equal(torch.tensor(expected, dtype=torch.int16))


def test_routing_comes_from_the_turn_in_which_a_token_was_first_an_input():
    channel = Channel("routed_experts", "int32", fill=-1, span="tokens", describes="input")
    first = replace(FIRST, channels={channel.name: [1, 1, 1, -1]})
    second = replace(SECOND, channels={channel.name: [2, 2, 2, 2, 2, 2, -1]})
    (merged,) = merge_turns([first, second], channels=[channel])
    assert merged.channels[channel.name].tolist() == [1, 1, 1, 2, 2, 2, -1]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("adapter", AdapterRef("a"), AdapterRef("b")),
        ("adapter", AdapterRef("a", registration_id="1"), AdapterRef("a", registration_id="2")),
        ("adapter", None, AdapterRef("a")),
        ("group_id", "a", "b"),
        ("rollout_id", "a", "b"),
    ],
)
def test_turns_of_different_episodes_are_refused(name, first, second):
    with pytest.raises(SampleError, match=f"one turn has the {name}"):
        merge_turns([replace(FIRST, **{name: first}), replace(SECOND, **{name: second})])


def test_a_new_serving_version_is_the_same_tenant_with_another_cache_key():
    old = AdapterRef("math", 0, "r-81", 3)
    new = replace(old, serving_version=4)
    assert (old.tenant, old.cache_key, new.cache_key) == (new.tenant, "math@r-81:3", "math@r-81:4")
    assert len({old.tenant, replace(old, registration_id="r-82").tenant, AdapterRef("math@r-81").tenant}) == 3
    assert [s.adapter for s in merge_turns([replace(FIRST, adapter=old), replace(SECOND, adapter=new)])] == [new]


def test_the_builder_keeps_sampled_tokens_through_observations_and_drift():
    rollout = RolloutBuilder(group_id="g", rollout_id="r")
    rollout.add_prompt([1, 2])
    rollout.add_response([3], [-1], weight_version=0)
    rollout.add_observation([4])
    assert rollout.tokens == [1, 2, 3, 4]
    rollout.add_response(torch.tensor([5]), torch.tensor([-2.0]), weight_version=1)
    rollout.add_prompt([1, 2, 9])
    rollout.add_response([6], [-3], weight_version=1)
    rollout.add_observation([7])
    shared = {"group_id": "g", "rollout_id": "r", "reward": 0.5}
    assert rollout.finish(0.5) == [
        Sample(
            [1, 2, 3, 4, 5], 3, loss_mask=[1, 0, 1], rollout_log_probs=[-1, 0, -2], weight_versions=[0, 1], **shared
        ),
        Sample([1, 2, 9, 6], 1, rollout_log_probs=[-3], weight_versions=[1], **shared),
    ]


def test_the_builder_refuses_a_misaligned_response_and_can_finish_without_one():
    rollout = RolloutBuilder()
    for too_early in (lambda: rollout.add_response([3]), rollout.finish):
        with pytest.raises(SampleError, match="Call add_prompt first"):
            too_early()
    rollout.add_prompt([1, 2])
    with pytest.raises(SampleError, match="rollout_log_probs has 1 values, but response_length is 2"):
        rollout.add_response([3, 4], [-1])
    assert rollout.finish(status="failed") == [Sample([1, 2], 0, status="failed")]


def calls_of_an_agent_and_its_helpers():
    """A main agent of 16 calls, which after each but the last lets a new sub-agent make 11 or 12."""
    rng, main, calls = np.random.default_rng(0), [0], []
    for number in range(16):
        for context, count in ((main, 1), ([number + 1], 0 if number == 15 else 11 + (number < 3))):
            for _ in range(count):
                context += rng.integers(100, size=5).tolist()
                calls.append(Sample(context, 3, advantages=rng.normal(size=3), reward=len(calls)))
    return calls


def test_a_turn_joins_whichever_earlier_one_it_continues_and_the_last_turn_ends_the_rollout():
    calls = calls_of_an_agent_and_its_helpers()
    merged = merge_turns(calls)
    assert (len(calls), len(merged)) == (184, 16)
    assert trained_terms(merged) == trained_terms(calls)
    assert [sample.reward for sample in merged] == sorted(sample.reward for sample in merged)
    rollout = RolloutBuilder(rollout_id="r")
    for call in calls:
        rollout.add_prompt(call.tokens[:-3])
        rollout.add_response(call.tokens[-3:])
    assert rollout.finish() == [replace(s, advantages=None, reward=None, rollout_id="r") for s in merged]


def test_of_two_turns_that_continue_the_same_one_only_the_first_joins_it():
    turns = [FIRST, SECOND, Sample([*FIRST.tokens, 9, 9], 1)]
    turns = [replace(turn, advantages=[n] * turn.response_length) for n, turn in enumerate(turns)]
    assert [sample.response_length for sample in merge_turns(turns)] == [5, 1]
    assert trained_terms(merge_turns(turns)) == trained_terms(turns)


@pytest.mark.parametrize("sets_each_prompt", [False, True])
def test_the_builders_memory_is_linear_in_the_episode(sets_each_prompt):
    rollout, tokens = RolloutBuilder(), np.arange(1 + 500 * 200)
    tracemalloc.start()
    rollout.add_prompt(tokens[:1])
    for start in range(1, len(tokens), 200):
        if sets_each_prompt:
            rollout.add_prompt(tokens[: start + 100])
        else:
            rollout.add_observation(tokens[start : start + 100])
        rollout.add_response(tokens[start + 100 : start + 200], np.zeros(100))
    (sample,) = rollout.finish()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sample.tokens.tolist(), sample.loss_mask.sum()) == (tokens.tolist(), 500 * 100)
    assert peak < 100 * len(tokens)  # a copy of the context for each turn would take 1,000 bytes a token


def test_the_builder_takes_user_channels_as_merge_turns_does():
    channels = [Channel("top", "int16", (2,), fill=-1), Channel("experts", "int8", span="tokens", describes="input")]
    values = [{"top": [[1, 2], [3, 4]], "experts": [1] * 4}, {"top": [[5, 6]], "experts": [2] * 7}]
    rollout = RolloutBuilder(channels=channels)
    rollout.add_prompt([1, 2])
    for bad, message in [({"other": [1, 1]}, "other is not declared"), ({"experts": [1, 1]}, "there are 4 tokens")]:
        with pytest.raises(SampleError, match=message):
            rollout.add_response([8, 9], channels=bad)
    rollout.add_response([3, 4], channels=values[0])
    rollout.add_observation([5, 6])
    rollout.add_response([7], channels=values[1])
    (sample,) = Samples(rollout.finish(), channels)
    assert sample.tokens.tolist() == SECOND.tokens.tolist()
    assert sample.channels["top"].tolist() == [[1, 2], [3, 4], [-1, -1], [-1, -1], [5, 6]]
    assert sample.channels["experts"].tolist() == [1, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("name", ["sampling_ids", "other"])
def test_a_ragged_channel_has_empty_lists_between_the_responses(name):
    channel, lists = Channel(name, "int32", (None,)), [[[4, 1], [5]], [[6, 2, 3]]]
    turns = [Sample([1, 4, 5], 2, channels={name: lists[0]}), Sample([1, 4, 5, 8, 8, 6], 1, channels={name: lists[1]})]
    rollout = RolloutBuilder(channels=[channel])
    for turn, own in zip(turns, lists, strict=True):
        rollout.add_prompt(turn.tokens[: -len(own)])
        rollout.add_response(turn.tokens[-len(own) :], channels={name: own})
    for merged in (merge_turns(turns), merge_turns(turns, channels=[channel]), rollout.finish()):
        assert Samples(merged, [channel])[0].channels[name].tolist() == [[4, 1], [5], [], [], [6, 2, 3]]


def test_pending_turns_merge_as_they_will_be_trained():
    first, second = Sample([1, 7, 4], 1, status="pending"), Sample([1, 7, 4, 8, 6], 1, status="pending")
    assert [sample.status for sample in merge_turns([first, second])] == ["pending"]
    assert len(merge_turns([replace(first, rollout_log_probs=[-1]), second])) == 2


@pytest.mark.parametrize(
    ("second", "sign"),
    [(Sample([3, 7, 5], 1, reward=0.0), "different rewards"), (Sample([1, 7, 5], 1), "same prompt twice")],
)
def test_the_calls_of_two_episodes_are_refused_unless_a_rollout_id_says_that_they_are_one(second, sign):
    with pytest.raises(SampleError, match=f"{sign}.*Merge each episode by itself"):
        merge_turns([Sample([1, 7, 4], 1, reward=1.0), second])
    assert len(merge_turns([Sample([1, 7, 4], 1, reward=1.0, rollout_id="one"), second])) == 2
