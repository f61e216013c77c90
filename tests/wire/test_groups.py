"""Rollouts that come one at a time, and rewards that come later."""

import time
from dataclasses import replace

import pytest

from datastream import AdapterRef, Sample, open_dataset, wire
from datastream.errors import ConfigError, QueueTimeoutError, SampleError
from datastream.rollout import group_advantages
from tests.wire.helpers import group, numbers, open_step, server_process, step

MATH = AdapterRef("math")


def pending(number, size=2, **records):
    return [
        replace(sample, status="pending", reward=99.0, rollout_id=f"{number}/{member}")
        for member, sample in enumerate(group(number, size, **records))
    ]


def state_of(client, folder):
    queues = [{name: value for name, value in queue.items() if isinstance(value, int)} for queue in client.status()]
    return queues, sorted(folder.glob("queue/puts/*"))


def test_groups_are_served_as_they_become_complete_and_an_id_can_be_used_again(serve, tmp_path):
    client, slow, fast, again = serve(), group(0, 3, group_id="q"), group(1), group(2, 3, group_id="q")
    for sample in (slow[0], fast[0], slow[1], fast[1], slow[2], *again):
        client.put([sample], group_size=3 if sample.group_id == "q" else 2)
    expected = fast + slow + [replace(sample, group_id="q#2") for sample in again]
    assert step(client, 0, 8) == list(open_step(client, 0, 8)) == expected
    client.release(0), client.flush()
    assert (open_dataset(tmp_path), list(tmp_path.glob("queue/puts/*"))) == (expected, [])


def test_equal_ids_of_another_source_adapter_or_evaluation_are_another_group(serve):
    client = serve()
    for options in ({}, {"source": "code"}, {"evaluation": True}):
        client.put(group(0)[:1], group_size=2, **options)
    client.put(group(0, adapter=MATH)[:1], group_size=2)
    assert [(queue["assembling_groups"], queue["waiting_groups"]) for queue in client.status()] == [(3, 0), (1, 0)]


def test_a_group_waits_for_its_scores_and_is_trained_and_stored_with_them(serve, tmp_path):
    client, samples = serve(), pending(0, 3)
    client.put(samples)
    assert client.score("0/0", {"right": 1, "short": 0.5})
    assert client.score("0/1", 0, status="truncated")
    with pytest.raises(QueueTimeoutError, match="1 groups wait for rollouts or scores"):
        step(client, 0, 3)
    client.score("0/2", None, status="failed")
    endings = [({"right": 1, "short": 0.5}, "completed"), (0, "truncated"), (None, "failed")]
    expected = [replace(s, reward=reward, status=status) for s, (reward, status) in zip(samples, endings, strict=True)]
    assert step(client, 0, 3) == expected
    assert step(client, 0, 3, advantages=True, reward_key="right") == group_advantages(expected, reward_key="right")
    client.flush()
    assert open_dataset(tmp_path) == expected


def test_a_score_leaves_a_call_that_was_aborted_on_the_way_untrained(serve):
    client, (first, other) = serve(), pending(0)
    client.put([replace(first, status="aborted"), first, replace(other, status="completed"), other])
    client.score("0/0", 1), client.score("0/1", None, status="failed")
    assert [sample.status for sample in step(client, 0, 2)] == ["aborted", "completed", "failed", "failed"]


def test_bad_input_changes_nothing(serve, tmp_path):
    client = serve()
    client.put(pending(0)[:1], group_size=3)
    client.put(pending(1)[:1], group_size=2)
    client.score("1/0", 1)
    before, good = state_of(client, tmp_path), group(5)[:1]
    for message, call in {
        "no pending rollout with the id 'nobody'": lambda: client.score("nobody", 1),
        "adapter math has had no pending rollout": lambda: client.score("0/0", 1, adapter=MATH),
        "already has the reward 1.0": lambda: client.score("1/0", 2),
        "already has the reward 1.0 and the status": lambda: client.score("1/0", 1, status="failed"),
        "reward is None": lambda: client.score("0/0", None),
        "finite number": lambda: client.score("0/0", float("nan")),
        "was started with 3": lambda: client.put(good + group(0)[:1], group_size=2),
        "already has the rollout_id '0/0'": lambda: client.put(group(0, 1, rollout_id="0/0"), group_size=3),
        "already had a pending rollout": lambda: client.put(pending(1, group_id="other")),
        "needs a rollout_id": lambda: client.put(group(2, status="pending")),
        "pending but has advantages": lambda: client.put(group_advantages(pending(2))),
        "needs a group_id": lambda: client.put([Sample([1, 2], 1)], group_size=2),
        "group_size is 0": lambda: client.put(good, group_size=0),
        "a source is named": lambda: client.put(good, source="a=b"),
    }.items():
        with pytest.raises((ConfigError, SampleError), match=message):
            call()
        assert state_of(client, tmp_path) == before


def test_a_key_knows_its_samples_however_they_are_sent(serve):
    client = serve()
    client.put(group(0), key="k", compression="zstd")
    client.put(group(0), key="k")
    changes = [{"tokens": [0, 0, 8]}, {"reward": 5}, {"response_length": 1}, {"loss_mask": [1, 1]}, {"metadata": 1}]
    for samples, options in [
        *(([replace(group(0)[0], **change), group(0)[1]], {}) for change in changes),
        *((group(0), options) for options in ({"source": "code"}, {"evaluation": True}, {"group_size": 2})),
    ]:
        with pytest.raises(ConfigError, match="key 'k' was already used"):
            client.put(samples, key="k", **options)
    assert client.counters()["puts"] == 1


def test_a_group_that_times_out_goes_on_with_two_finished_rollouts_and_is_dropped_with_one(serve):
    client = serve(group_timeout=0.3)
    started = time.monotonic()
    client.put(group(0, 1) + pending(0, 1) + group(1, 2) + pending(1, 1), group_size=4)
    assert step(client, 0, 2, timeout=30) == group(1)
    assert time.monotonic() - started >= 0.3
    assert not client.score("1/0", 1)
    counters = client.counters()
    assert [counters[name] for name in ("timed_out_groups", "timed_out_rollouts", "assembling_rollouts")] == [1, 3, 0]


def test_a_full_queue_takes_the_rest_of_a_group_that_it_has_started(serve):
    client = serve(max_waiting=2)
    client.put(group(0)[:1], group_size=2)
    client.put(group(1))
    with pytest.raises(QueueTimeoutError, match="is full"):
        client.put(group(2)[:1], group_size=2, timeout=0)
    client.put(group(0)[1:], group_size=2, timeout=0)
    assert [numbers(step(client, i, 2)) for i in range(2)] == [[1], [0]]


def test_a_half_built_group_and_its_scores_survive_a_kill(tmp_path):
    first, second, third = pending(0, 3)
    with server_process(tmp_path) as (server, url), wire.Client(url) as client:
        client.put([first], group_size=3), client.put([second], group_size=3, key="k")
        client.score("0/0", 1)
        server.kill(), server.wait()
    with wire.Server(tmp_path) as server, wire.Client(server.url) as client:
        client.put([second], group_size=3, key="k"), client.put([third], group_size=3)
        for member in range(3):
            client.score(f"0/{member}", member + 1)
        assert [sample.reward for sample in step(client, 0, 3)] == [1, 2, 3]


def test_a_run_that_drops_old_rollouts_drops_half_built_groups_too(serve):
    client = serve()
    wire.Client(serve.server.url, run="old").claim()
    client.put(pending(0, 1), group_size=2)
    wire.Client(serve.server.url, run="new").claim(old_rollouts="drop")
    assert not client.score("0/0", 1)
    for sample in group(1, group_id="g0"):
        client.put([sample], group_size=2)
    assert (numbers(step(client, 0, 2)), client.counters()["set_aside_rollouts"]) == ([1], 1)
