"""Which groups a step takes, and what it reports of them."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from datastream import AdapterRef, Sample, open_dataset, wire, write_dataset
from datastream.errors import ConfigError, OutOfRangeError, QueueTimeoutError, SampleError, WireError
from datastream.rollout import group_advantages
from datastream.wire.history import history_columns, trained_step
from tests.strategies import bits
from tests.wire.helpers import group, numbers, open_step, step


def rewarded(number, *rewards, **records):
    samples = group(number, len(rewards), **records)
    return [replace(sample, reward=reward) for sample, reward in zip(samples, rewards, strict=True)]


@pytest.mark.parametrize("prepare", [list, group_advantages], ids=["rewards", "advantages"])
def test_refill_passes_over_groups_without_signal_and_still_logs_their_rewards(serve, prepare):
    client = serve()
    one_left = rewarded(3, 1) + rewarded(3, 0, status="failed")
    for samples in (rewarded(0, 1, 1), rewarded(1, 0, 1), rewarded(2, 0.1 + 0.2, 0.3), one_left, group(4), group(5)):
        client.put(prepare(samples))
    opened = open_step(client, 0, 4, refill=True)
    expected = {"reward": 5.6 / 9, "passed_over_fraction": 0.6, "failed_fraction": 0.1, "truncated_fraction": 0}
    assert (numbers(opened), opened.reward_measures()) == ([1, 4], pytest.approx(expected))
    opened.set_aside([0], "bad")
    again = open_step(serve(), 0, 4, refill=True)
    assert (numbers(again), again.reward_measures()) == ([4, 5], pytest.approx(expected))


def test_refill_goes_by_the_reward_key(serve):
    client = serve()
    client.put(rewarded(0, {"a": 1, "b": 0}, {"a": 1, "b": 1}) + rewarded(1, {"a": 0, "b": 0}, {"a": 1, "b": 0}))
    assert numbers(step(client, 0, 2, refill=True, reward_key="a")) == [1]


def test_a_request_that_times_out_drops_nothing_and_its_groups_block_no_put(serve):
    client = serve(max_staleness=0, max_waiting=4)
    client.put(group(0, weight_versions=[0]) + rewarded(1, 1, 1, weight_versions=[1]))
    before = client.counters()
    with pytest.raises(
        QueueTimeoutError, match=r"1 more groups are too stale\. 1 more groups have only advantages of zero"
    ):
        step(client, 0, 2, policy_version=1, refill=True)
    assert client.counters() == before
    client.put(group(2, weight_versions=[1]), timeout=0)
    assert numbers(step(client, 0, 2)) == [0]


def test_a_rollout_of_unknown_staleness_is_refused(serve):
    serve().put(group(0))
    client = serve(max_staleness=1)
    with pytest.raises(ConfigError, match="sample 0 has no weight_versions"):
        client.put(group(1))
    client.put(group(2, weight_versions=[1, 500]))
    client.put(group(3, 1, weight_versions=[1]) + group(3, 1, status="failed"))
    with pytest.raises(ConfigError, match="without weight_versions: group 'g0'"):
        step(client, 0, 2, policy_version=1)
    assert numbers(step(client, 0, 2, policy_version=1, skip_oversized=True)) == [3]
    assert "at weight version 1, but the next group has version 500" in client.status()[0]["last_set_aside"]


@pytest.mark.parametrize("prepare", [list, group_advantages], ids=["rewards", "advantages"])
@pytest.mark.parametrize("option", ["advantages", "refill"])
def test_a_group_of_one_that_needs_a_baseline_is_named_or_set_aside(serve, prepare, option):
    client = serve()
    for sample in group(0):
        client.put(prepare([sample]))
    client.put([Sample([1, 2], 1, reward=1, advantages=[0.5], group_id="own"), *group(2)])
    with pytest.raises(ConfigError, match=r"has one rollout.*group 'g0' of put 0.*group_size"):
        step(client, 0, 3, **{option: True})
    assert numbers(step(client, 0, 3, skip_oversized=True, **{option: True})) == [1, 2]


@pytest.mark.parametrize("normalize", [True, False])
def test_the_servers_advantages_are_those_of_group_advantages(serve, normalize):
    rng, client, samples = np.random.default_rng(0), serve(), []
    for number in range(24):
        for status in ("completed", rng.choice(["completed", "truncated", "aborted"]))[: rng.integers(1, 3)]:
            signal = {"loss_mask": rng.integers(2, size=3) if rng.random() < 0.5 else None, "reward": rng.normal()}
            signal["advantages"] = rng.normal(size=3) if rng.random() < 0.2 else None
            ids = {"group_id": str(number // 4), "rollout_id": str(number)}
            samples.append(Sample([number, 1, 2, 3], 3, status=status, **signal, **ids))
    client.put(samples)
    served = open_step(client, 0, 24, advantages=True, normalize=normalize)
    assert list(map(bits, served)) == list(map(bits, group_advantages(samples, normalize=normalize)))


def test_a_mix_holds_the_shares_however_fast_a_source_is_and_makes_up_for_whole_groups(serve):
    client, mix = serve(), {"code": 0.3, "math": 0.7}
    client.put([sample for number in range(40) for sample in group(number)], source="code")
    with pytest.raises(QueueTimeoutError, match="needs more of the source math"):
        step(client, 0, 8, mix=mix)
    client.put([sample for number in range(100, 140) for sample in group(number)], source="math")
    taken = Counter()
    for i in range(10):
        client = serve() if i == 5 else client
        opened = open_step(client, i, 8, mix=mix)
        code = sum(number < 100 for number in numbers(opened))
        taken.update(code=2 * code)
        assert (len(opened), opened.reward_measures()["source/code/share"]) == (8, code / 4)
        assert abs(taken["code"] - 0.3 * 8 * (i + 1)) <= 1
    sources = client.status()[0]["sources"]
    assert [sources[name]["waiting_rollouts"] for name in mix] == [80 - 24, 80 - 56]


def test_a_source_that_the_mix_does_not_name_is_an_error_and_a_share_of_0_leaves_it(serve):
    client = serve()
    client.put(group(0)), client.put(group(1), source="code")
    with pytest.raises(ConfigError, match="--mix default=0"):
        step(client, 0, 2, mix={"code": 1})
    for mix in ({"code": -1}, {"code": 0}, {"code": float("nan")}, ["code"]):
        with pytest.raises(ConfigError, match="mix"):
            step(client, 0, 2, mix=mix)
    assert numbers(step(client, 0, 2, mix={"code": 1, "default": 0})) == [1]


def test_a_full_source_does_not_block_another(serve, run):
    client = serve(max_waiting=4)
    client.put(group(0) + group(1), source="fast")
    with pytest.raises(QueueTimeoutError, match="4 rollouts of the source fast wait"):
        client.put(group(2), source="fast", timeout=0)
    client.put(rewarded(3, 4, 6), source="slow", timeout=0)
    assert "slow: 2 rollouts waiting" in run("queue", serve.server.url)[1]
    measures = open_step(client, 0, 4, mix={"fast": 1, "slow": 1}).reward_measures()
    assert [measures[name] for name in ("reward", "source/fast/reward", "source/slow/reward")] == [2.75, 0.5, 5]


def test_evaluation_rollouts_take_no_place_and_are_reported_once_by_weight_version(serve):
    client = serve(max_waiting=2, max_staleness=0)
    client.put(group(0, weight_versions=[5]) + group(1, weight_versions=[5]))
    client.put(rewarded(7, 1, 0, 0, 0, weight_versions=[2]), evaluation=True, timeout=0)
    client.put(rewarded(8, 1, 1, weight_versions=[4]), evaluation=True, source="test")
    client.put(rewarded(9, 3), evaluation=True)
    first = open_step(client, 0, 2, policy_version=5)
    expected = {"eval/reward": 1, "eval/weight_version": 4, "eval/rollouts": 2, "eval/source/test/reward": 1}
    expected |= {"eval/version/2/reward": 0.25, "eval/version/unknown/reward": 3, "reward": 0.5}
    assert (numbers(first), {name: first.reward_measures()[name] for name in expected}) == ([0], expected)
    client = serve()
    assert open_step(client, 0, 2, policy_version=5).reward_measures() == first.reward_measures()
    assert not [name for name in open_step(client, 1, 2).reward_measures() if name.startswith("eval")]


def test_workers_hear_that_the_run_has_ended_and_new_ones_can_put_for_a_resumed_run(serve):
    worker, trainer = serve(max_waiting=4), wire.Client(serve.server.url, run="run")
    worker.put(group(0), key="k"), worker.put(group(1), source="full"), worker.put(group(2), source="full")
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(wire.Client(serve.server.url).put, group(3), source="full", timeout=60)
        trainer.finish()
        with pytest.raises(wire.RunEndedError):
            blocked.result()
    with pytest.raises(wire.RunEndedError, match="not stored"):
        worker.put(group(4))
    worker.put(group(0), key="k")
    with wire.Client(serve.server.url) as early:
        early.put(group(5)), early.put(group(6), source="other")
    assert worker.status()[0]["ended"]
    trainer.claim()
    worker.put(group(7), source="other")
    assert numbers(step(trainer, 0, 4)) + numbers(step(trainer, 1, 4)) + numbers(step(trainer, 2, 4)) == [
        0,
        1,
        2,
        5,
        6,
        7,
    ]


def test_the_dataset_tells_what_each_step_trained_on_and_with_which_advantages(serve, tmp_path):
    client, math = serve(), AdapterRef("math")
    client.put(rewarded(0, 1, 1) + rewarded(1, 0, 4), source="code")
    client.put(group(2) + group(3) + group(4, adapter=math))
    first = step(client, 0, 2, refill=True, advantages=True, normalize=False)
    with pytest.raises(OutOfRangeError, match="within ten seconds"):
        trained_step(open_dataset(tmp_path), 0)
    second = open_step(client, 1, 2)
    with_critic = second[:].with_channel("advantages", [[0.5, 0.25], [-1, 2]])
    with pytest.raises(SampleError, match="not the samples of the step"):
        second.record_advantages(with_critic[:1])
    second.record_advantages(with_critic)
    client.release(0), client.flush()
    for _ in ("while it serves", "after it has stopped"):
        dataset = open_dataset(tmp_path)
        assert {name: column.to_pylist()[::2] for name, column in history_columns(dataset).items()} == {
            "step": [None, 0, 1, None, None],
            "fate": ["passed_over", "trained", "trained", "waiting", "waiting"],
            "source": ["code", "code", "default", "default", "default"],
        }
        (places, samples), (_, later) = (trained_step(dataset, i) for i in range(2))
        assert (places.tolist(), samples, later) == ([2, 3], first, with_critic)
        assert samples[1].advantages.tolist() == [2, 2]
        serve.stop()
    with pytest.raises(OutOfRangeError, match="no record of a step 2"):
        trained_step(dataset, 2)


def arrow_stream(*batches, name="advantages"):
    sink, schema = pa.BufferOutputStream(), pa.schema([(name, pa.list_(pa.float32()))])
    with pa.ipc.new_stream(sink, schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        for rows in batches:
            writer.write_batch(pa.record_batch([rows], schema))
    return sink.getvalue().to_pybytes()


def test_advantages_that_do_not_fit_the_step_are_refused_and_the_recorded_ones_stay(serve, tmp_path):
    serve().put(group(0))
    opened, good = open_step(serve(), 0, 2), arrow_stream([[1, 2]], [None])
    client = serve(max_put_bytes=10_000)  # it has yet to read the step

    def record(content):
        client._connection.call("advantages", opened._rows, None, content)

    record(good)
    for content, message in [
        (b"", "not a whole Arrow IPC stream"),
        (b"some other bytes", "corrupt"),
        (good[:-9], "not a whole Arrow IPC stream"),
        (arrow_stream([[1, 2], [3, 4]], name="returns"), "must be one column, advantages"),
        (arrow_stream(), "for 0 samples, but the step has 2"),
        (arrow_stream([[1, 2]] * 3), "for 3 samples, but the step has 2"),
        (arrow_stream([[1, 2]], [[3]]), "sample 1: advantages has 1 values, but response_length is 2"),
        (arrow_stream([None, [3, np.inf]]), r"sample 1: advantages\[1\] is inf"),
        (arrow_stream([[None, 2], [3, 4]]), r"sample 0: advantages\[0\] is null"),
        (arrow_stream([[0] * 10_000, None]), "over the limit of 10000 bytes"),
    ]:
        with pytest.raises(WireError, match=f"the advantages were not recorded: .*{message}"):
            record(content)
    serve.stop()
    assert trained_step(open_dataset(tmp_path), 0)[1].table["advantages"].to_pylist() == [[1, 2], None]


def test_a_dataset_that_is_no_queues_has_no_history(tmp_path):
    dataset = write_dataset(tmp_path, group(0))
    assert history_columns(dataset) is None
    with pytest.raises(ConfigError, match="has no steps"):
        trained_step(dataset, 0)
