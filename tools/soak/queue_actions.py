"""A queue is stopped amid all kinds of request. It must answer as an unbroken one does."""

import json
import logging
import math
import random
import shutil
from types import SimpleNamespace
from unittest import mock

from datastream import AdapterRef, Sample, Samples, open_dataset, wire
from datastream.wire.history import history_columns
from datastream.wire.queue import intake
from tests.images import SETTINGS, about, drawn
from tools.soak.jobs import acknowledge
from tools.soak.queue import archive_often

ADAPTERS, BATCH_SIZE, BAD = (None, AdapterRef("math")), 4, 0


def script(seed):
    """Return calls that all succeed, each with its adapter, its run and a number."""
    rng, calls, puts, runs, steps = random.Random(seed), [], 0, [0, 0], [0, 0]
    for extra in rng.sample(["release", "release", "put", "drop", "train", "remove"], 6):
        lane = rng.randrange(2)
        calls += [(name, lane, runs[lane], puts) for name in ("single", "put", "evaluate", "score", "time_out")]
        calls += [("step", lane, runs[lane], steps[lane]), ("finish", lane, runs[lane], 0)]
        runs[lane] += extra in ("drop", "train")
        calls += [(extra, lane, runs[lane], puts if extra == "put" else steps[lane]), ("flush", lane, 0, 0)]
        puts, steps[lane] = puts + 1, steps[lane] + 1 if extra in ("release", "put") else 0
    return calls


def groups(number, adapter):
    """Groups that are stale, bad, too large and without signal, and two good ones, of which one has an image."""

    def group(name, size=2, token=1, version=5, spread=1):
        records = {"group_id": name, "adapter": adapter, "weight_versions": [version]}
        return [
            Sample([token, 10 + number, 10 + member], 2, reward=spread * member, **records) for member in range(size)
        ]

    records = {"group_id": "seen", "adapter": adapter, "weight_versions": [5]}
    seen = [about(drawn(number), answer=[10 + number, n], reward=n, **records) for n in range(2)]
    samples = group("stale", version=0) + group("bad", token=BAD) + group("large", 5) + group("flat", spread=0)
    samples += group("good") + seen
    return Samples(samples, image_processor=SETTINGS)


def single(number, member, adapter):
    records = {"group_id": str(number), "rollout_id": f"{number}/{member}", "weight_versions": [5]}
    return [Sample([2, 10 + number, 10 + member], 2, status="pending", adapter=adapter, **records)]


def call(client, name, adapter, number):
    match name:
        case "single":
            for member in range(3):
                client.put(single(number, member, adapter), group_size=3, source="late", key=f"{number}/{member}")
        case "score":  # every other group is left to time out, with two scores or with one
            return [client.score(f"{number}/{n}", n, adapter=adapter) for n in range((3, 2, 3, 1)[number % 4])]
        case "time_out":
            with mock.patch.object(intake, "time", SimpleNamespace(time=lambda: math.inf)):
                client.flush()
        case "evaluate":
            client.put(groups(number, adapter)[:2], evaluation=True, key=f"evaluation {number}")
        case "finish":
            client.finish(adapter=adapter)
        case "put":
            client.put(groups(number, adapter), key=str(number))
        case "step":
            options = {"batch_size": BATCH_SIZE, "policy_version": 5, "adapter": adapter, "skip_oversized": True}
            options |= {"refill": True, "advantages": True}
            while True:
                step = client.open_step(number, timeout=0, **options)
                tokens = [sample.tokens.tolist() for sample in step.take(range(len(step)))]
                if not (bad := [row for row, own in enumerate(tokens) if own[0] == BAD]):
                    return tokens, step.reward_measures()
                step.set_aside(bad, "it is bad")
        case "release":
            client.release(number, adapter=adapter)
        case "drop" | "train":
            client.claim(adapter=adapter, old_rollouts=name)
        case "remove":
            client.remove(adapter)
        case "flush":
            client.flush()
    return None


def play(path, calls):
    """Acknowledge each call with its answer and with the state of every queue."""
    archive_often()
    logging.disable()
    with wire.Server(path, max_staleness=1, group_timeout=3600) as server:
        for name, lane, run, number in calls:
            with wire.Client(server.url, run=f"run-{run}", reconnect=0) as client:
                answer = call(client, name, ADAPTERS[lane], number)
                state = list(map(_without_rates, client.status()))
            acknowledge("answer " + json.dumps([answer, state]))


def _without_rates(counts):
    kept = {name: value for name, value in counts.items() if "per_second" not in name}
    return {name: _without_rates(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _answers(outcome):
    return [line for line in outcome.output.splitlines() if line.startswith("answer ")]


def _left_in(path):
    """Ids get their suffixes by when the dataset was merged, so groups are compared by their first rows."""
    dataset = open_dataset(path)
    dataset.verify()
    samples = [(sample.tokens.tolist(), sample.images, sample.adapter, sample.reward) for sample in dataset]
    samples.append({name: column.to_pylist() for name, column in history_columns(dataset).items()})
    return samples, dataset.sample_index.group.tolist(), sorted(f.read_bytes() for f in path.glob("queue/puts/*"))


def queue_actions(faults):
    path, finished = faults.folder / "queue", 0
    while faults.left:
        calls, done = script(faults.rng.random()), 0
        usual = faults.spare(play, path, calls)
        expected, left = _answers(usual), _left_in(path)
        assert len(expected) == len(calls)
        shutil.rmtree(path)
        # A fault comes within the next few calls, so that one queue meets many.
        brief = usual._replace(seconds=usual.seconds / 4, operations=usual.operations // 6)
        while done < len(calls):
            job = (play, path, calls[done:])  # the call that was cut off is made again, as a client does
            answers = _answers(faults.strike(brief, *job) if faults.left else faults.spare(*job))
            for answer in answers:
                assert answer == expected[done], f"after {calls[done]}: {answer}\nbut unbroken: {expected[done]}"
                done += 1
        faults.spare(play, path, [])
        assert _left_in(path) == left, "the dataset or the files of the puts are not those of an unbroken queue"
        shutil.rmtree(path)
        finished += 1
    return f"{finished} queues with the answers and the dataset of an unbroken one"
