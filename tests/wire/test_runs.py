"""Which run a queue serves, how a run goes on, and what it can see."""

import json

import pytest

from datastream import AdapterRef, open_dataset, wire
from datastream.errors import ConfigError, QueueError, QueueTimeoutError
from tests.wire.helpers import group, numbers, open_step, step

MATH = AdapterRef("math")


def client_of(serve, run):
    return wire.Client(serve.server.url, run=run)


@pytest.mark.parametrize(("first", "name"), [("a", "the run a"), (None, "an earlier run")])
def test_a_queue_refuses_every_run_but_its_own_also_after_a_restart(serve, first, name):
    serve().put(group(0) + group(1) + group(2, adapter=MATH))
    step(client_of(serve, first), 0, 2)
    serve()
    other = client_of(serve, "b")
    for call in (other.claim, lambda: step(other, 0, 2), lambda: other.release(0), lambda: other.remove(None)):
        with pytest.raises(QueueError, match=f"the queue serves {name}.*--old-rollouts"):
            call()
    assert numbers(step(other, 0, 2, adapter=MATH)) == [2]
    assert numbers(step(client_of(serve, first), 0, 2)) == [0]


@pytest.mark.parametrize(("old_rollouts", "expected"), [("drop", [3]), ("train", [1, 2, 3])])
def test_a_run_that_takes_a_queue_over_starts_at_step_0_and_shuts_the_old_one_out(serve, old_rollouts, expected):
    client = serve()
    client.put(group(0) + group(1) + group(2))
    old, new = client_of(serve, "a"), client_of(serve, "b")
    step(old, 0, 2), step(old, 1, 2), old.release(0)
    new.claim(old_rollouts=old_rollouts)
    client.put(group(3))
    with pytest.raises(QueueError, match="serves the run b"):
        step(old, 1, 2)
    for version in range(2):  # a resumed run claims again, with newer weights, and gets its own steps
        serve()
        (new := client_of(serve, "b")).claim(old_rollouts=old_rollouts)
        assert numbers(step(new, 0, 2 * len(expected), policy_version=version)) == expected


@pytest.mark.parametrize("run", ["a", None])
def test_a_run_that_resumes_on_a_new_queue_can_release_steps_that_it_never_served(serve, run):
    serve().put(group(0) + group(1))
    client = client_of(serve, run)
    client.release(6)
    assert numbers(step(client, 7, 2)) == [0]
    client.release(6)
    client.release(7)
    assert (numbers(step(client, 8, 2)), client.counters()["held_steps"]) == ([1], 1)


def test_a_group_larger_than_a_step_is_named_or_set_aside(serve):
    client = serve()
    client.put(group(0, 1) + group(1, 4) + group(2, 1) + group(3, 4) + group(4), key="k")
    assert numbers(step(client, 0, 2, skip_oversized=True)) == [0, 2]
    with pytest.raises(ConfigError, match=r"has 4 rollouts: group 'g3' of put 0 \(key 'k'\).*--bad-rollouts skip"):
        step(client, 1, 2)
    assert numbers(open_step(client, 1, 2, skip_oversized=True)) == [4]
    assert client.counters()["set_aside_groups"] == 2


def test_a_removed_adapter_frees_the_disk_and_can_come_back(serve, tmp_path):
    client = serve()
    client.put(group(0, adapter=MATH) + group(1, adapter=MATH))
    client.put(group(2))
    step(client_of(serve, "a"), 0, 2, adapter=MATH)
    client.remove(MATH), client.remove(MATH)
    client = serve()
    assert [queue["adapter"] for queue in client.status()] == [None]
    assert (len(list(tmp_path.glob("queue/puts/*"))), numbers(open_dataset(tmp_path))) == (1, [0, 1, 2])
    with pytest.raises(QueueTimeoutError):
        step(client_of(serve, "b"), 0, 2, adapter=MATH)


def test_the_command_shows_depth_rates_staleness_and_dropped_groups(serve, run):
    client = serve(max_staleness=3)
    assert "no rollout and no trainer yet" in run("queue", serve.server.url)[1]
    for number, version in enumerate([1, 2, 5, 4, 5]):
        client.put(group(number, weight_versions=[version]))
    client.put(group(9, adapter=AdapterRef("\x1b[2J{0}\n"), weight_versions=[0]))
    trainer = client_of(serve, "mine")
    open_step(trainer, 0, 4, policy_version=5).set_aside([2], "it is\x07 {bad}")
    assert open_step(trainer, 0, 4, policy_version=5).status["mean_staleness"] == 2
    plain, adapter = json.loads(run("queue", serve.server.url, "--json")[1])
    expected = {"run": "mine", "waiting_rollouts": 2, "stale_groups": 1, "set_aside_groups": 1, "max_staleness": 3}
    assert {name: plain[name] for name in expected} == expected
    assert plain["served_per_second"] / plain["received_per_second"] == pytest.approx(0.4, abs=0.05)
    assert (adapter["served_per_second"], adapter["step"]) == (0, None)
    text = run("queue", serve.server.url)[1]
    for part in ("2 rollouts", "2.0 versions on average, 3 at most", r"it is\x07 {bad}", "Adapter %1B%5B2J%7B0%7D%0A"):
        assert part in text
