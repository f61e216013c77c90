"""In a new process: open the data, load a state from the middle of the third epoch, and make the first batch."""

import statistics
import time
import tracemalloc

from datastream import DataStream, Mixture, open_dataset, write_dataset
from tools.bench.processes import in_new_process
from tools.bench.workloads import Workload

SCHEDULE = {0: [9, 1], 500: [1, 1], 5000: [1, 3]}
CASES = {
    "batch_size": ({"batch_size": 256}, None),
    "step_tokens": ({"step_tokens": 8192}, None),
    "batch_size, two sources on a schedule": ({"batch_size": 256}, "samples"),
    "step_tokens, two sources on a schedule": ({"step_tokens": 8192}, "tokens"),
}


def data_at(folder, by):
    if by is None:
        return open_dataset(folder / "whole")
    return Mixture([open_dataset(folder / "half") for _ in range(2)], SCHEDULE, by=by)


def resume(folder, by, options, state):
    """Return the seconds until the data is open, and until the first batch is there."""
    start = time.perf_counter()
    data = data_at(folder, by)
    opened = time.perf_counter()
    loader = DataStream(data, epochs=3, layout="packed", **options).loader()
    loader.load_state_dict(state)
    assert next(iter(loader)).step == state["step"]
    return opened - start, time.perf_counter() - start


def peak_bytes(*arguments):
    tracemalloc.start()
    resume(*arguments)
    return tracemalloc.get_traced_memory()[1]


def run(scratch, scale, rounds):
    samples = int(1e7 * scale)
    for name, count in (("whole", samples), ("half", samples // 2)):
        write_dataset(scratch / name, Workload("tiny", count, 16, 64, 256).generate(channels=()))
    for name, (options, by) in CASES.items():
        stream = DataStream(data_at(scratch, by), epochs=3, **options)
        arguments = scratch, by, options, stream[len(stream) * 5 // 6 :].loader().state_dict()
        opened, first = zip(*(in_new_process(resume, *arguments) for _ in range(rounds)), strict=True)
        yield {
            "samples": f"{samples:,}",
            "step": name,
            "ms to open": f"{statistics.median(opened) * 1000:.1f}",
            "s to the first batch": f"{statistics.median(first):.2f}",
            "peak bytes a sample": f"{in_new_process(peak_bytes, *arguments) / samples:.0f}",
        }
