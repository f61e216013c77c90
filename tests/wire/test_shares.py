"""Each rank fetches only its own samples of a step, and gets the batches that the whole step would give it."""

import pickle
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from datastream import DataStream, Parallel, Sample, Samples
from datastream.errors import QueueError, WireError
from datastream.wire.connection import Connection
from datastream.wire.step_index import decode_index, encode_index
from tests.strategies import USER_CHANNELS, bits, random_samples
from tests.wire.helpers import group, numbers, open_step, step


def put_related_groups(client):
    """Groups that share prompts and ids across puts, of which some have zero advantages and some user channels."""
    rng = np.random.default_rng(0)
    for number in range(6):
        prompt, level = [5, 6, 7, *rng.integers(3, size=number)], number % 3 == 0
        answers = [rng.integers(3, size=size).tolist() for size in rng.integers(1, 9, 4)]
        client.put(
            Sample(
                prompt + answer,
                len(answer),
                advantages=rng.normal(size=len(answer)) * (not level),
                group_id="g",
                rollout_id=str(member // 2),
            )
            for member, answer in enumerate(answers)
        )
    client.put(Samples(random_samples(0, 8), USER_CHANNELS))
    return client.counters()["waiting_rollouts"]


@pytest.mark.filterwarnings("ignore:max_length")
@pytest.mark.parametrize("layout", ["padded", "packed", "tree"])
@pytest.mark.parametrize(
    "options",
    [{}, {"filter_zero_advantages": True}, {"keep_groups": True}, {"max_length": 6, "overlong": "truncate"}],
    ids=str,
)
def test_a_share_is_what_the_rank_would_take_of_the_whole_step(serve, layout, options):
    client = serve()
    size = put_related_groups(client)
    whole = step(client, 0, size)
    for parallel in (
        Parallel(),
        Parallel(dp_rank=1, dp_size=3, cp_rank=1, cp_size=2),
        Parallel(dp_rank=39, dp_size=40),
    ):
        streams = (
            DataStream(data, size, layout=layout, parallel=parallel, shuffle=False, **options).steps(160)[0]
            for data in (open_step(client, 0, size), whole)
        )
        for share, expected in zip(*streams, strict=True):
            assert (share.keys(), share.totals) == (expected.keys(), expected.totals)
            assert all(share[key].equal(expected[key]) for key in expected)
            assert share.token_weights("rollout_mean").equal(expected.token_weights("rollout_mean"))
            assert list(map(bits, share.samples)) == list(map(bits, expected.samples))


def test_an_opened_step_is_a_sequence_of_the_steps_samples_also_after_pickling_and_a_restart(serve):
    client = serve()
    size = put_related_groups(client)
    whole, opened = step(client, 0, size), pickle.loads(pickle.dumps(open_step(client, 0, size)))
    serve(port=int(serve.server.url.rsplit(":", 1)[1]))
    assert opened.take([7, 2, 7]) == whole.take([7, 2, 7])
    assert (list(opened), opened[-1], opened.channels) == (list(whole), whole[-1], whole.channels)
    assert opened.schema.equals(whole.schema, check_metadata=True)


@pytest.mark.parametrize("layout", ["packed", "tree"])
def test_all_ranks_together_fetch_each_sample_once(serve, monkeypatch, layout):
    client, rng, received, call = serve(), np.random.default_rng(0), [], Connection.call
    samples = Samples(Sample(rng.integers(9, size=4000), 9) for _ in range(128))
    client.put(samples)

    def counting(*arguments):
        received.extend(map(len, reply := call(*arguments)))
        return reply

    monkeypatch.setattr(Connection, "call", counting)
    for rank in range(8):
        stream = DataStream(open_step(client, 0, 128), 128, layout=layout, parallel=Parallel(dp_rank=rank, dp_size=8))
        assert sum(len(batch.samples) for batch in stream.steps(20_000)[0]) == 16
    assert 1 < sum(received) / samples.table.nbytes < 1.05


def test_a_step_of_one_put_goes_out_as_it_is_stored_and_a_larger_one_in_pieces(serve, monkeypatch, tmp_path):
    client, large = serve(), [Sample(np.arange(n, n + 70_000), 5, group_id=str(n // 2)) for n in range(4)]
    for samples in (group(0, group_id="0"), large, group(1, group_id="0"), large, large):
        client.put(samples)
    replies, call = [], Connection.call
    monkeypatch.setattr(Connection, "call", lambda *arguments: replies.append(call(*arguments)) or replies[-1])
    for module in ("replies", "copying"):
        monkeypatch.setattr(f"datastream.wire.queue.{module}.BATCH_BYTES", 1 << 20)
    served = step(client, 0, 12)
    assert (step(client, 1, 4), len(replies[0])) == (large, 3)
    assert b"".join(replies[1]) in {path.read_bytes() for path in tmp_path.glob("queue/puts/*")}
    assert [sample.group_id for sample in served[::2]] == ["0", "0#2", "1", "0#3", "0#4", "1#2"]
    assert served == open_step(client, 0, 12)[:]
    assert len(replies[-1]) == 3


@pytest.mark.parametrize(
    ("column", "value"), [("length", 0), ("targets", 9), ("rollout", 5), ("group", -1), ("order", 7), ("common", 4)]
)
def test_an_index_that_no_step_could_have_is_refused(column, value):
    batch = pa.ipc.open_stream(encode_index(Samples(group(0)))).read_next_batch()
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(pa.RecordBatch.from_pydict(batch.to_pydict() | {column: [value] * 2}, batch.schema))
    with pytest.raises(WireError, match="the step's index is corrupt: its "):
        decode_index(sink.getvalue())


def test_mean_rewards_count_each_rollout_once_with_its_last_reward(serve):
    client = serve()
    rewards = [("a", 5), ("a", 1), ("a", None), ("b", 0), ("c", {"x": 2, "y": 4}), ("d", {"x": 1}), ("e", None)]
    client.put(Sample([1, 2], 1, rollout_id=name, reward=reward) for name, reward in rewards)
    assert open_step(client, 0, 5).reward_measures("x") == {
        "reward": 1,
        "reward/x": 1.5,
        "reward/y": 4,
        "truncated_fraction": 0,
        "failed_fraction": 0,
    }


def test_a_group_that_is_set_aside_is_named_counted_and_replaced_for_good(serve):
    client = serve()
    client.put(group(0) + group(1), key="first")
    client.put([replace(sample, group_id=None) for sample in group(2)] + group(3) + group(4), key="second")
    opened, other_rank = open_step(client, 0, 6), open_step(client, 0, 6)
    assert opened.describe([5, 2]) == ["sample 1 of put 1 (key 'second')", "group 'g1' of put 0 (key 'first')"]
    for _ in range(2):  # a repeat takes no other group
        opened.set_aside([3], "too rude")
        assert numbers(step(client, 0, 6)) == [0, 2, 3]
    with pytest.raises(QueueError, match="Open it again"):
        other_rank.take([0])
    client = serve()
    assert [numbers(step(client, i, size)) for i, size in enumerate([6, 2])] == [[0, 2, 3], [4]]
    (status,) = client.status()
    assert [status[name] for name in ("set_aside_groups", "set_aside_samples", "served_samples")] == [1, 2, 8]
    assert (status["steps"], status["last_set_aside"]) == (2, "too rude")
