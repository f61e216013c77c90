"""A queue's server is stopped again and again under two ranks, and producers of groups and of single rollouts."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from datastream import Sample, open_dataset, wire
from datastream.errors import QueueError
from datastream.wire.queue import archive
from tools.command import command
from tools.ports import reserved_port
from tools.soak.jobs import NO_ROOM, Moment

GROUP, BATCH_SIZE = 2, 6
_PASSING = ("cannot reach", *NO_ROOM, "is full", "rollouts, but")


def group(number):
    return [
        Sample([number, member, *range(500)], 9, group_id=str(number), rollout_id=f"{number}/{member}", reward=member)
        for member in range(GROUP)
    ]


def send(client, number):
    """Put an even group whole, and an odd one as single rollouts that are scored later. It can be repeated."""
    if number % 2 == 0:
        client.put(group(number), key=str(number), timeout=0.5)
        return
    for sample in group(number):
        client.put(
            [replace(sample, status="pending", reward=None)], group_size=GROUP, key=sample.rollout_id, timeout=0.5
        )
    for sample in group(number):
        assert client.score(sample.rollout_id, sample.reward)


def archive_often():
    """Make this process add to its dataset ten times a second."""
    archive._LOOK_EVERY = archive._WRITE_EVERY = 0.1


def serve(*arguments):
    archive_often()
    return command("serve", *arguments)


class Traffic:
    """Clients that repeat each call until it is answered, and note what they were told."""

    def __init__(self, url):
        self.url, self.stop = url, threading.Event()
        self.acknowledged, self.steps = [], ([], [])

    def _answer(self, call, *arguments, **options):
        while not self.stop.is_set():
            try:
                return [call(*arguments, **options)]
            except QueueError as error:
                if not any(cause in str(error) for cause in _PASSING):
                    raise
                self.stop.wait(0.02)
        return []

    def produce(self, own):
        with wire.Client(self.url, reconnect=0) as client:
            for number in itertools.count(own, 2):
                if not self._answer(send, client, number):
                    return
                self.acknowledged.append(number)

    def consume(self, rank):
        """One rank asks for whole steps, and the other for their index and then their rows."""

        def read(i):
            return (client.step, client.open_step)[rank](i, batch_size=BATCH_SIZE, policy_version=0, timeout=0.5)[:]

        with wire.Client(self.url, reconnect=0) as client:
            for i in itertools.count():
                if not (answer := self._answer(read, i)):
                    return
                self.steps[rank].extend(answer)
                if rank == 0 and (behind := min(map(len, self.steps)) - 2) >= 0:
                    self._answer(client.release, behind)


def queue(faults):
    with reserved_port() as port:
        return _run(faults, port)


def _run(faults, port):
    path, traffic = faults.folder / "queue", Traffic(f"grpc://127.0.0.1:{port}")
    options = ("--port", port, "--max-waiting", 60)
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(role, own) for role in (traffic.produce, traffic.consume) for own in range(2)]
        try:
            while faults.left:
                faults.strike(Moment(1.5, 150), serve, path, *options, endless=True)
                if (path / "manifest.json").exists():
                    open_dataset(path).verify()
            # On a busy machine, each of a few servers may be stopped before it has answered anything.
            with wire.Server(path, port=port, max_waiting=60):
                deadline = time.monotonic() + 60
                while not traffic.acknowledged and time.monotonic() < deadline:
                    time.sleep(0.05)
                traffic.stop.set()
                wait(clients)
        finally:
            traffic.stop.set()
        for client in clients:
            client.result()
    return _check(path, traffic)


def _check(path, traffic):
    shorter, steps = sorted(traffic.steps, key=len)
    assert shorter == steps[: len(shorter)], "the ranks got different samples"
    with wire.Server(path) as server, wire.Client(server.url) as client:
        counters, received = client.counters(), [sample for step in steps for sample in step]
        for i in range(len(steps), counters["steps"]):  # made, but the answer was lost
            received += client.step(i, batch_size=BATCH_SIZE, policy_version=0, timeout=0)
        if waiting := counters["waiting_rollouts"]:
            received += client.step(counters["steps"], batch_size=waiting, policy_version=0, timeout=0)
    numbers = [int(sample.tokens[0]) for sample in received[::GROUP]]
    assert traffic.acknowledged, "no put got through"
    assert len(set(numbers)) == len(numbers), "a put is doubled"
    assert set(numbers) >= set(traffic.acknowledged), "an acknowledged put is lost"
    assert received == [sample for number in numbers for sample in group(number)], "a group is partial or changed"
    assert open_dataset(path) == received, "the dataset is not what the queue received"
    return f"{len(traffic.acknowledged)} groups and {len(steps)} steps, each once"
