"""Restarting the server and compacting the dataset changes nothing that a client can see."""

import random

from datastream import AdapterRef, Sample, Samples, open_dataset, wire, write_dataset
from datastream.errors import QueueError
from datastream.rollout.groups import grouping_of
from datastream.store.compaction import append_compacting
from datastream.wire.history import history_columns
from tests.strategies import USER_CHANNELS, bits, random_samples
from tests.wire.helpers import group, numbers, open_step, step


def random_life(folder, seed, restarts):
    """Return all that a client is told over some random calls."""
    rng, told, next_step = random.Random(seed), [], {}
    server = wire.Server(folder, max_staleness=2)
    for number in range(120):
        if restarts and number % 15 == 0:
            server.close()
            server = wire.Server(folder, max_staleness=2)
        adapter, kind = rng.choice([None, AdapterRef("math")]), rng.random()
        i, version = next_step.setdefault(adapter, 0), number // 10
        with wire.Client(server.url, run=f"run {number // 70}") as client:
            try:
                if kind < 0.5:
                    records = {"adapter": adapter, "weight_versions": [max(version - rng.randrange(4), 0)]}
                    client.put(group(number, rng.randint(1, 3), **records) + group(number + 1000, **records))
                elif kind < 0.8:
                    told.append(numbers(opened := open_step(client, i, 4, version, adapter=adapter)))
                    opened.set_aside([0], "bad") if kind < 0.58 else next_step.update({adapter: i + 1})
                elif kind < 0.9:
                    client.release(max(i - 2, 0), adapter=adapter)
                elif kind < 0.99:
                    client.claim(adapter=adapter, old_rollouts=rng.choice(["drop", "train"]))
                else:
                    client.remove(adapter)
            except QueueError as error:
                told.append(str(error))
            told.append([{k: v for k, v in queue.items() if "per_second" not in k} for queue in client.status()])
            for queue in told[-1]:
                del queue["sources"]
    server.close()
    return told, numbers(open_dataset(folder)), len(list(folder.glob("queue/puts/*")))


def test_a_queue_that_restarts_answers_as_one_that_does_not(tmp_path):
    plain = random_life(tmp_path / "plain", 0, restarts=False)
    assert random_life(tmp_path / "restarted", 0, restarts=True) == plain
    assert all(plain[0][-1][0][count] for count in ("stale_groups", "set_aside_groups", "steps"))


def test_a_dataset_that_takes_many_writes_keeps_each_puts_order_and_its_history(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("datastream.wire.queue.archive._WRITE_BYTES", 1)
    client, expected = serve(), []
    client.put(group(9)[:1], group_size=2)
    for number in range(0, 6, 2):
        interleaved = [sample for pair in zip(group(number), group(number + 1), strict=True) for sample in pair]
        client.put(interleaved)
        expected += interleaved
    client.put(group(9)[1:], group_size=2)
    step(client, 0, 2), step(client, 1, 4), client.flush()
    dataset = open_dataset(tmp_path)
    assert dataset == expected + group(9)
    assert history_columns(dataset)["step"].to_pylist() == [0, 1, 0, 1, 1, None, 1] + [None] * 7


def test_many_small_appends_leave_few_files_with_the_same_samples_and_groups(tmp_path, monkeypatch):
    monkeypatch.setattr("datastream.store.compaction._TINY_BYTES", 0)
    monkeypatch.setattr("datastream.store.compaction._LARGE_BYTES", 150_000)
    write_dataset(tmp_path, [])
    parts = [
        Samples([Sample([n] * 1000, 1, group_id="g", rollout_id=str(m // 2)) for m in range(3)]) for n in range(40)
    ]
    parts[25] = Samples(random_samples(0, 3), USER_CHANNELS)
    for number, part in enumerate(parts):
        append_compacting(tmp_path, part, shard_bytes=100_000)
        if number == 10:
            early = open_dataset(tmp_path)
    dataset = open_dataset(tmp_path)
    dataset.verify()
    assert len(dataset.manifest.index) <= 6
    assert {path.name for path in tmp_path.glob("*-*")} == {entry.name for entry in dataset.manifest.files}
    assert [s.tokens.tolist() for s in dataset] == [s.tokens.tolist() for part in parts for s in part]
    assert (list(map(bits, dataset[75:78])), numbers(early)) == (list(map(bits, parts[25])), list(range(11)))
    for found, expected in zip(grouping_of(dataset), zip(*map(grouping_of, parts), strict=True), strict=True):
        assert found.tolist() == [3 * n + first for n, firsts in enumerate(expected) for first in firsts]
