import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from datastream import AdapterRef, Channel, DataStream, Sample, Samples, open_dataset
from datastream.errors import ConfigError, QueueError, QueueTimeoutError, WireError
from tests.strategies import USER_CHANNELS, bits, random_samples
from tests.wire.helpers import group, numbers, step

OLD, NEW = (AdapterRef("math", slot=0, registration_id=registration) for registration in ("r-1", "r-2"))


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
def test_a_step_has_the_bits_that_were_put(serve, compression):
    client, samples = serve(), Samples(random_samples(0, 40), USER_CHANNELS)
    client.put(samples[:25], compression=compression)
    client.put(samples[25:], compression=compression)
    assert list(map(bits, step(client, 0, 40))) == list(map(bits, samples))


def test_a_step_over_grpcs_usual_4_mb_arrives_whole(serve):
    client, samples = serve(), [Sample(np.arange(n, n + 900_000), 5) for n in range(3)]
    client.put(samples)
    assert step(client, 0, 3) == samples


def test_steps_take_whole_groups_in_arrival_order_and_never_exceed_batch_size(serve):
    client = serve()
    interleaved = [sample for pair in zip(group(0, 3), group(1, 3), strict=True) for sample in pair]
    client.put(interleaved)
    client.put(group(2, 1) + group(3, 4))
    assert [step(client, i, 4) for i in range(3)] == [group(0, 3), group(1, 3) + group(2, 1), group(3, 4)]


def test_a_rollout_of_several_samples_counts_once(serve):
    client = serve()
    client.put([Sample([n // 3, n], 1, rollout_id=f"r{n // 3}") for n in range(9)])
    assert [sample.tokens[1] for sample in step(client, 0, 2)] == list(range(6))


def test_a_group_larger_than_a_step_is_named_and_kept(serve):
    client = serve()
    client.put(group(0, 4))
    with pytest.raises(ConfigError, match="batch_size is 3, but the next group has 4 rollouts"):
        step(client, 0, 3)
    assert step(client, 0, 4) == group(0, 4)


def test_puts_that_reuse_ids_stay_apart_in_a_step_and_in_the_dataset(serve, tmp_path):
    client = serve()
    for number, name in enumerate(["q", "q", "q#2", "q"]):
        client.put(group(number, group_id=name, rollout_id=name))
    samples = step(client, 0, 4)
    assert [sample.group_id for sample in samples[::2]] == ["q", "q#3", "q#2", "q#4"]
    client.flush()
    for data in (samples, tmp_path):
        for keep_groups in (False, True):
            stream = DataStream(data, batch_size=1, shuffle=False, keep_groups=keep_groups)
            assert [batch.indices.tolist() for batch in stream] == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_ranks_that_wait_at_once_get_the_same_step(serve):
    client = serve()
    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(step, pickle.loads(pickle.dumps(client)), 0, 6, timeout=60) for _ in range(4)]
        for number in range(5):
            client.put(group(number))
        assert [numbers(future.result()) for future in waiting] == [[0, 1, 2]] * 4
    assert client.counters()["waiting_rollouts"] == 4


def test_a_restart_keeps_steps_waiting_groups_keys_and_counters(serve):
    client = serve()
    for number in range(3):
        client.put(group(number), key=str(number))
    first, counters = step(client, 0, 4), client.counters()
    client = serve()
    client.put(group(0), key="0")
    assert client.counters() == counters
    assert (step(client, 0, 4), step(client, 1, 2)) == (first, group(2))


@pytest.mark.parametrize("other", [{"batch_size": 4}, {"policy_version": 4}])
def test_a_request_that_differs_from_the_first_is_refused(serve, other):
    client, first = serve(), {"batch_size": 2, "policy_version": 3}
    client.put(group(0) + group(1) + group(2))
    client.step(0, **first)
    with pytest.raises(QueueError, match="made with batch_size=2 and policy_version=3"):
        client.step(0, **first | other)


def test_a_key_is_stored_once_however_many_send_it(serve):
    client = serve()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: client.put(group(n % 3), key=str(n % 3)), range(24)))
    assert Counter(sample.group_id for sample in step(client, 0, 6)) == {"g0": 2, "g1": 2, "g2": 2}
    client.release(0)
    with pytest.raises(ConfigError, match="key '1' was already used for different samples"):
        client.put(group(9), key="1")
    assert client.counters()["received_samples"] == 6


def test_puts_without_a_key_are_all_stored_and_an_empty_one_stores_nothing(serve):
    client = serve()
    for samples in (group(0), [], group(0)):
        client.put(samples)
    assert (client.counters()["puts"], len(step(client, 0, 4))) == (2, 4)


def test_a_new_registration_is_a_new_queue_and_a_new_serving_version_is_not(serve):
    client, later = serve(), replace(NEW, slot=1, serving_version=2)
    client.put(group(0, adapter=OLD), key="k")
    client.put(group(0, adapter=NEW), key="k")
    client.put(group(1, adapter=later) + group(1, adapter=OLD) + group(1))
    assert step(client, 0, 4, adapter=later) == group(0, adapter=NEW) + group(1, adapter=later)
    assert step(client, 0, 4, adapter=OLD) == group(0, adapter=OLD) + group(1, adapter=OLD)
    with pytest.raises(QueueTimeoutError, match=r"adapter math has 0\. Rollouts that name no adapter are waiting"):
        step(client, 0, 2, adapter=AdapterRef("math"))
    assert step(client, 0, 2) == group(1)


def test_a_group_with_one_stale_token_is_dropped_whole_and_counted(serve):
    client = serve(max_staleness=2)
    mixed = [*group(0, 1, weight_versions=[10]), *group(0, 1, weight_versions=[7, 10])]
    client.put(mixed + group(1, weight_versions=[8]) + group(2, weight_versions=[9]) + group(3, weight_versions=[10]))
    assert numbers(step(client, 0, 6, policy_version=10)) == [1, 2, 3]
    client = serve(max_staleness=0)  # the record holds, whatever the bound is now
    assert numbers(step(client, 0, 6, policy_version=10)) == [1, 2, 3]
    assert {name: count for name, count in client.counters().items() if count} == {
        "puts": 1,
        "received_samples": 8,
        "steps": 1,
        "held_steps": 1,
        "stale_groups": 1,
        "stale_rollouts": 2,
        "stale_samples": 2,
        "served_groups": 3,
        "served_rollouts": 6,
        "served_samples": 6,
    }


def test_a_full_queue_holds_a_put_until_a_step_makes_room(serve):
    client = serve(max_waiting=4)
    client.put(group(0) + group(1), key="first")
    client.put(group(0) + group(1), key="first", timeout=0)  # a repeat needs no room
    client.put(group(5, adapter=NEW), timeout=0)  # nor does another tenant
    with pytest.raises(QueueTimeoutError, match="is full: 4 rollouts wait"):
        client.put(group(9), timeout=0.05)
    with pytest.raises(ConfigError, match="--max-waiting"):
        step(client, 0, 6)
    with ThreadPoolExecutor() as pool:
        pool.submit(client.put, group(2), timeout=60)
        assert [numbers(step(client, i, size, timeout=60)) for i, size in enumerate([2, 4])] == [[0], [1, 2]]


def test_a_queue_full_of_stale_groups_does_not_deadlock(serve):
    client = serve(max_waiting=2, max_staleness=0)
    client.put(group(0, weight_versions=[0]))
    with ThreadPoolExecutor() as pool:
        pool.submit(client.put, group(1, weight_versions=[1]), timeout=60)
        assert numbers(step(client, 0, 2, policy_version=1, timeout=60)) == [1]


def test_a_step_that_timed_out_took_nothing(serve):
    client = serve()
    client.put(group(0))
    with pytest.raises(TimeoutError, match="step 0 needs 4 rollouts, but the queue has 2"):
        step(client, 0, 4, timeout=0.05)
    assert step(client, 0, 2) == group(0)


@pytest.mark.parametrize("dataset", [True, False])
def test_releasing_frees_the_disk_and_leaves_the_dataset(serve, tmp_path, dataset):
    client = serve(dataset=dataset)
    for samples in (group(0), group(1) + group(2), group(3)):
        client.put(samples)
    for i in range(3):
        step(client, i, 2)
    with pytest.raises(QueueError, match="has not served it yet"):
        client.release(3)
    client.release(1)
    client.release(0)
    client = serve(dataset=dataset)
    with pytest.raises(QueueError, match="released up to step 1"):
        step(client, 0, 2)
    assert (step(client, 2, 2), step(client, 3, 2)) == (group(2), group(3))
    assert len(list(tmp_path.glob("queue/puts/*"))) == 2
    client.release(3)
    assert list(tmp_path.glob("queue/puts/*")) == []
    assert numbers(open_dataset(tmp_path)) == [0, 1, 2, 3] * dataset


def test_the_dataset_holds_everything_with_channels_that_came_later(serve, tmp_path, run):
    client, later = (
        serve(max_staleness=0),
        Samples((replace(s, weight_versions=[5]) for s in random_samples(1, 9)), USER_CHANNELS),
    )
    assert len(open_dataset(tmp_path)) == 0
    client.put(group(0, weight_versions=[0]))
    client.flush()
    client.put(later)
    assert step(client, 0, 9, policy_version=5) == later
    serve.stop()
    assert open_dataset(tmp_path) == [*group(0, weight_versions=[0]), *later]
    assert run("verify", tmp_path)[0] == 0


def test_a_bad_put_is_refused_whole_and_the_server_goes_on(serve, tmp_path):
    def scored(dtype):
        return Samples([Sample([1, 2], 1, channels={"score": [1]})], [Channel("score", dtype)])

    client = serve(max_put_bytes=100_000)
    client.put(scored("int8"))
    large = [Sample(np.zeros(50_000, int), 1)]
    for samples, compression, message in [
        (group(0) + large, None, r"has \d+ bytes, but the limit is 100000"),
        (group(0) + large, "zstd", r"unpacks to \d+ bytes"),
        (group(0, rollout_id="r") + group(1, rollout_id="r"), None, "Give each episode its own id"),
        (scored("float32"), None, "channel score is declared as"),
    ]:
        with pytest.raises(WireError, match=message):
            client.put(samples, key="k", compression=compression)
    client.put(group(2), key="k")
    assert step(client, 0, 3) == [*scored("int8"), *group(2)]
    assert len(list(tmp_path.glob("queue/puts/*"))) == 2


@pytest.mark.parametrize("length", [4, 300_000])
def test_a_step_has_no_column_for_a_channel_that_none_of_its_samples_sets(serve, length):
    client, tokens = serve(), [1] * length
    client.put(Samples([Sample(tokens, 1, advantages=[1.0]), Sample(tokens, 1)])[1:])
    step = client.step(0, batch_size=1, policy_version=0)
    assert "advantages" not in step.schema.names
    assert step[0] == Sample(tokens, 1)
