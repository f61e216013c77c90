import random
import subprocess
import sys
from contextlib import contextmanager

import pytest
from pyarrow import flight

from datastream import Sample
from datastream.errors import FormatError
from datastream.wire.access import user_token
from tests.conftest import ROOT
from tools.fuzz.mutations import mutate_bytes


def group(number, size=2, **records):
    """Rollouts whose first tokens are the group's number and their own."""
    records = {"group_id": f"g{number}"} | records
    return [Sample([number, member, 7], 2, reward=float(member), **records) for member in range(size)]


def numbers(samples):
    """The groups that the samples belong to, in order."""
    return list(dict.fromkeys(int(sample.tokens[0]) for sample in samples))


def step(client, i, batch_size, policy_version=0, timeout=0, **options):
    return client.step(i, batch_size=batch_size, policy_version=policy_version, timeout=timeout, **options)


def open_step(client, i, batch_size, policy_version=0, timeout=0, **options):
    return client.open_step(i, batch_size=batch_size, policy_version=policy_version, timeout=timeout, **options)


def as_user():
    """The options with which a plain Flight client is let in by a default server."""
    return flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {user_token()}".encode())])


def assert_refused_untouched(serve, folder, message, **options):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}

    before = files()
    with pytest.raises(FormatError, match=message):
        serve(**options)
    assert files() == before


def mutations(data, count, seed):
    rng = random.Random(seed)
    return (mutate_bytes(data, rng) for _ in range(count))


@contextmanager
def python_process(*arguments):
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def server_process(folder, port=0, *options):
    with python_process("-m", "datastream", "serve", folder, "--port", port, *options) as process:
        yield process, process.stdout.readline().strip()
