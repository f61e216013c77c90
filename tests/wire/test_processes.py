"""Real producers, a real server and real ranks."""

import json
import random
import signal
import time
from collections import Counter, defaultdict
from contextlib import ExitStack

import numpy as np
import pytest

from datastream import DataStream, Parallel, Sample, open_dataset, wire
from datastream.errors import QueueTimeoutError
from tests.ranks import run_on_ranks
from tests.wire.helpers import group, numbers, python_process, server_process, step
from tests.wire.producers import MODELS, numbered_put

STEPS, BATCH_SIZE = 10, 200


def weights_on_this_rank(url):
    """Return, without and with the filter, the token weights of each rollout that this rank trains."""
    found = {False: {}, True: {}}
    with wire.Client(url) as client:
        for i in range(STEPS):
            samples = client.step(i, batch_size=BATCH_SIZE, policy_version=0, timeout=120)
            names = samples.table["rollout_id"].to_pylist()
            for filtered, rollouts in found.items():
                options = {"layout": "packed", "filter_zero_advantages": filtered, "parallel": Parallel.from_world()}
                (batch,) = DataStream(samples, BATCH_SIZE, **options)
                weights, targets, owners = batch.token_weights(), batch["labels"] != -100, batch.sample_index
                for index in batch.indices.tolist():
                    own = targets & (owners == index)
                    rollouts[names[index]] = i, bytes(batch["labels"][own].tolist()), weights[own].tolist()
    return found


def test_gsm8k_goes_from_two_producers_to_two_ranks_and_loses_only_its_constant_groups(corpus, tmp_path):
    path = corpus / "gsm8k" / "solutions.jsonl"
    with ExitStack() as stack:
        _, url = stack.enter_context(server_process(tmp_path))
        for half in range(2):
            stack.enter_context(python_process("-m", "tests.wire.producers", "gsm8k", url, path, half))
        ranks = run_on_ranks(weights_on_this_rank, 2, url)
    everything, kept = ({**ranks[0][filtered], **ranks[1][filtered]} for filtered in (False, True))
    assert [len(ranks[0][filtered]) + len(ranks[1][filtered]) for filtered in (False, True)] == [2000, 267 * 4]
    assert min(len(rank[True]) for rank in ranks) > 400

    records = [json.loads(line) for line in path.read_text().splitlines()]
    constant = {n for n, record in enumerate(records) if len({record[model]["is_correct"] for model in MODELS}) == 1}
    assert (len(records), len(constant)) == (500, 233)
    assert everything.keys() - kept.keys() == {f"{n}/{model}" for n in constant for model in MODELS}
    assert kept == {name: everything[name] for name in kept}

    texts = {f"{n}/{model}": record[model]["solution"].encode() for n, record in enumerate(records) for model in MODELS}
    targets = Counter()
    for name, text in texts.items():
        targets[everything[name][0]] += len(text)
    for name, (i, labels, weights) in everything.items():
        assert (labels, len(set(weights)), weights[0]) == (texts[name], 1, pytest.approx(1 / targets[i]))


@pytest.mark.parametrize("victim", ["server", "producer"])
@pytest.mark.slow
def test_kill_9_during_puts_loses_and_doubles_nothing(tmp_path, victim):
    rng, acknowledged, served = random.Random(0), defaultdict(int), []
    with ExitStack() as stack:

        def start_producer(own):
            """Like a worker that kept poor notes, it sends again some puts that were acknowledged."""
            first = max(acknowledged[own] - 2, 0)
            return stack.enter_context(python_process("-m", "tests.wire.producers", "numbered", url, own, first))

        def await_puts(own):
            goal = acknowledged[own] + 3
            while acknowledged[own] < goal:
                acknowledged[own] = max(acknowledged[own], int(producers[own].stdout.readline()) + 1)

        def kill_producer(own):
            producers[own].kill()
            acknowledged[own] = max([acknowledged[own], *(int(line) + 1 for line in producers[own].stdout)])

        server, url = stack.enter_context(server_process(tmp_path))
        client = stack.enter_context(wire.Client(url))
        producers = [start_producer(own) for own in range(2)]
        for i in range(3):
            await_puts(0), await_puts(1)
            served.append(step(client, i, 4, timeout=60))
            time.sleep(rng.uniform(0, 0.05))
            if victim == "server":
                server.kill(), server.wait()
                server, _ = stack.enter_context(server_process(tmp_path, url.rsplit(":", 1)[1]))
            else:
                kill_producer(i % 2)
                producers[i % 2] = start_producer(i % 2)
        for own in range(2):
            await_puts(own), kill_producer(own)
        server.kill(), server.wait()

    with wire.Server(tmp_path) as server, wire.Client(server.url) as client:
        assert [step(client, i, 4) for i in range(3)] == served
        received = [s for part in (*served, step(client, 3, client.counters()["waiting_rollouts"])) for s in part]
    assert received == [sample for number in numbers(received) for sample in numbered_put(number)]
    assert open_dataset(tmp_path) == received
    for own in range(2):
        stored = [number // 2 for number in numbers(received) if number % 2 == own]
        assert stored in (list(range(acknowledged[own])), list(range(acknowledged[own] + 1)))


def test_a_put_to_a_stopped_server_has_an_unknown_outcome_and_a_key_to_retry_with(tmp_path, monkeypatch):
    monkeypatch.setattr("datastream.wire.connection.TIME_TO_ANSWER", 0.2)
    with server_process(tmp_path) as (server, url), wire.Client(url) as client:
        client.counters()
        server.send_signal(signal.SIGSTOP)
        with pytest.raises(QueueTimeoutError, match="may or may not be stored") as failure:
            client.put(group(0), timeout=0.1)
        assert repr(failure.value.key) in str(failure.value)
        server.send_signal(signal.SIGCONT)
        client.put(group(0), key=failure.value.key)
        client.put(group(1))
        assert (numbers(step(client, 0, 4, timeout=60)), client.counters()["puts"]) == ([0, 1], 2)


def test_a_worker_forked_after_a_call_fails_at_once_and_one_forked_before_works(serve):
    client = serve()
    with python_process("-m", "tests.wire.producers", "forking", serve.server.url) as process:
        before, after = process.communicate(timeout=120)[0].splitlines()
    assert (before, process.returncode, client.counters()["puts"]) == ("stored", 0, 2)
    assert 'get_context("spawn")' in after


def test_sigterm_does_not_wait_for_a_reader_that_has_stopped(tmp_path):
    with server_process(tmp_path) as (server, url), wire.Client(url) as client:
        client.put([Sample(np.zeros(1 << 23, np.int32), 1)])
        with python_process("-m", "tests.wire.producers", "stopping", url) as reader:
            assert reader.stdout.readline() == "reading\n"
            server.terminate()
            assert server.wait(15) == 0
    assert len(open_dataset(tmp_path)) == 1
