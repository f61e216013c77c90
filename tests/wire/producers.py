"""Rollout workers, each run as a process: python -m tests.wire.producers NAME URL ARGUMENT..."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from pyarrow import flight

from datastream import Sample, wire
from datastream.errors import QueueError
from datastream.rollout import group_advantages
from tests.wire.helpers import as_user

MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def gsm8k(client, path, half):
    """Put every other question's four solutions, with bytes as tokens."""
    records = list(enumerate(map(json.loads, Path(path).read_text().splitlines())))[int(half) :: 2]
    for start in range(0, len(records), 7):
        samples = [_solution(n, record, model) for n, record in records[start : start + 7] for model in MODELS]
        client.put(group_advantages(samples))


def _solution(number, record, model):
    response = record[model]["solution"].encode()
    tokens, reward = list(record["question"].encode() + response), float(record[model]["is_correct"])
    return Sample(tokens, len(response), reward=reward, group_id=str(number), rollout_id=f"{number}/{model}")


def numbered_put(number):
    return [Sample([number, member, *range(2000)], 9, group_id=str(number)) for member in range(2)]


def numbered(client, own, first):
    """Put the even or the odd groups, and print the count of each once it is acknowledged."""
    for count in range(int(first), 5000):
        client.put(numbered_put(2 * count + int(own)), key=f"{own}/{count}")
        sys.stdout.write(f"{count}\n")
        sys.stdout.flush()


def forking(client):
    """Fork a worker before this process's first call, and one after it."""

    def work():
        try:
            with client:
                client.put(numbered_put(0))
            print("stored")
        except QueueError as error:
            print(error)

    for then in (lambda: client.put(numbered_put(1)), client.counters):
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        then()


def stopping(_):
    """Ask for a step, and freeze in the middle of the reply."""
    request = b'{"format_version": 1, "step": 0, "batch_size": 1, "policy_version": 0}'
    reply = flight.connect(sys.argv[2]).do_action(("step", request), as_user())
    next(reply)
    print("reading", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)


if __name__ == "__main__":
    name, url, *arguments = sys.argv[1:]
    {"gsm8k": gsm8k, "numbered": numbered, "forking": forking, "stopping": stopping}[name](wire.Client(url), *arguments)
