"""The cost of a put and of a restart, as one folder takes more and more small puts that are trained and released."""

import statistics
import time
from contextlib import closing
from pathlib import Path

import msgspec

from datastream import Sample, wire, write_dataset
from datastream.wire.actions import Actions
from datastream.wire.queue.state import QueueLimits, QueueState

MARKS = (1_000, 10_000, 100_000)
STEP, TIMED = 100, 500
_GROUP = [Sample(range(100), 60, group_id="g", reward=reward) for reward in (0, 1)]


def feed(folder, puts, together):
    """Call the server's actions with no network between, and return the CPU time and the wall time of a put."""
    content = wire.encode(_GROUP * together)
    with closing(QueueState(folder, has_dataset=True)) as state:
        actions = Actions(state, QueueLimits(None, 2**40, 1 << 30))

        def ask(action, **fields):
            return list(actions.answer(action, msgspec.json.encode({"format_version": 1} | fields), content, lambda: 0))

        cpu, wall = time.process_time(), time.perf_counter()
        for first in puts[::together]:
            ask("put_many", puts=[{"key": str(first + n), "samples": len(_GROUP)} for n in range(together)])
            if (first + together) % STEP == 0:
                ask("step", step=first // STEP, batch_size=2 * STEP, policy_version=0)
                ask("release", step=first // STEP)
                if together == 1 or first % (50 * STEP) == 0:
                    actions.archive.flush()
        actions.archive.flush()
        return (time.process_time() - cpu) / len(puts), (time.perf_counter() - wall) / len(puts)


def restart_seconds(folder):
    start = time.process_time()
    with wire.Server(folder):
        return time.process_time() - start


def run(scratch, scale, rounds):
    write_dataset(scratch := scratch / "folder", [])
    done = 0
    for mark in sorted({max(round(mark * scale / STEP) * STEP, 2 * TIMED) for mark in MARKS}):
        timed = max(mark - TIMED, done)
        if timed > done:
            feed(scratch, range(done, timed), together=STEP)  # which ages the folder sooner
        cpu, wall = feed(scratch, range(timed, done := mark), together=1)
        yield {
            "puts": mark,
            "CPU ms a put, with its share of steps and the dataset": f"{cpu * 1000:.2f}",
            "wall ms": f"{wall * 1000:.2f}",
            "restart, CPU ms": f"{statistics.median(restart_seconds(scratch) for _ in range(rounds)) * 1000:.0f}",
            "database kB": (scratch / "queue" / "state.sqlite").stat().st_size // 1000,
            "files": sum(path.is_file() for path in scratch.rglob("*")),
            "private MB": int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) // 1024,
        }
