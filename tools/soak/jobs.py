"""Running a function in a process of its own, with a kill or a full disk at a chosen moment."""

import itertools
import math
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from datastream import DatastreamError

# Jobs are forked from one clean process that has made the slow imports, so that faults land in the work itself.
CONTEXT = multiprocessing.get_context("forkserver")
LONGEST_JOB = 180
NO_ROOM = ("File too large", "Check that its disk has room")
_FILE_EVENTS = {"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate"}


class Moment(NamedTuple):
    """Seconds, or operations on files, after a job's start. Operations hit the short gaps within a commit."""

    seconds: float = LONGEST_JOB
    operations: float = math.inf


class Outcome(NamedTuple):
    status: int
    output: str
    seconds: float
    operations: int


def run_job(folder, function, *arguments, moment=None, room=None):
    """Kill the job at `moment`. With `room`, files stop growing at that operation instead, after so many bytes."""
    moment, (reader, writer), operations = moment or Moment(), CONTEXT.Pipe(False), CONTEXT.RawValue("q")
    settings = (writer, str(folder), moment.operations, room, operations)
    process = CONTEXT.Process(target=_job, args=(function, arguments, *settings))
    process.start()
    writer.close()
    with reader, open(reader.fileno(), errors="replace", closefd=False) as pipe:
        assert pipe.readline() == "started\n"
        start, timer = time.monotonic(), threading.Timer(moment.seconds, _kill, [process.pid])
        timer.start()
        output = pipe.read()
    timer.cancel()
    process.join()
    outcome = Outcome(process.exitcode, output, time.monotonic() - start, operations.value)
    assert outcome.seconds < LONGEST_JOB, f"the job hung:\n{output}"
    assert "Traceback" not in output, f"the job gave no clear error:\n{output}"
    return outcome


def _kill(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _job(function, arguments, pipe, folder, fatal_operation, room, operations):
    os.setpgrp()  # in a session of its own, Linux would schedule it without regard to `nice`
    signal.alarm(2 * LONGEST_JOB)  # in case the driver is gone
    for descriptor in (1, 2):
        os.dup2(pipe.fileno(), descriptor)
    sys.stdout = os.fdopen(1, "w")  # the old object may remember that it was a file, and try to seek
    counter = itertools.count(1)

    def on_event(event, details):
        if event in _FILE_EVENTS and str(details[0]).startswith(folder):
            operations.value = number = next(counter)
            if number == fatal_operation and room is None:
                _kill(os.getpgrp())
            elif number == fatal_operation:
                # As on a full disk, the kernel stores the part of a write that fits and refuses the rest.
                size = Path(details[0]).stat().st_size if Path(details[0]).is_file() else 0
                resource.setrlimit(resource.RLIMIT_FSIZE, (size + room,) * 2)

    acknowledge("started")
    sys.addaudithook(on_event)
    try:
        sys.exit(function(*arguments))
    except DatastreamError as error:
        sys.exit(f"error: {error}")


def acknowledge(what):
    os.write(1, f"{what}\n".encode())


class Faults:
    """Deals a count of faults of one kind, "kills" or "full disks", to the jobs of one scenario."""

    def __init__(self, folder, kind, count, seed):
        self.folder, self.rng, self.left = folder, random.Random(f"{seed}/{folder.name}"), count
        self._fills_disk, self._tries, self._reach = kind == "full disks", 30 * count, 1.0

    def spare(self, function, *arguments):
        """Run a job to its end."""
        outcome = run_job(self.folder, function, *arguments)
        assert outcome.status == 0, f"a job failed without a fault:\n{outcome.output}"
        return outcome

    def strike(self, usual, function, *arguments, endless=False):
        """Run a job with a fault somewhere within the `usual` seconds or operations. It counts if it stops the job."""
        self._tries -= 1
        assert self._tries >= 0, "the jobs keep ending before their faults"
        room = self.rng.choice([0, 50, 3000]) if self._fills_disk else None
        if usual.operations and (self._fills_disk or self.rng.random() < 0.5):
            moment = Moment(2 * usual.seconds if endless else LONGEST_JOB, self.rng.randint(1, usual.operations))
        else:
            moment = Moment(self.rng.uniform(0, self._reach * usual.seconds))
        outcome = run_job(self.folder, function, *arguments, moment=moment, room=room)
        is_reported = self._fills_disk and any(cause in outcome.output for cause in NO_ROOM)
        assert outcome.status == 0 or is_reported or outcome.status == -signal.SIGKILL, outcome.output
        if moment.operations == math.inf:  # a job's usual time changes with the machine's load
            self._reach *= 0.7 if outcome.status == 0 else 1 if endless else 1.1
        self.left -= is_reported if self._fills_disk else outcome.status != 0
        return outcome
