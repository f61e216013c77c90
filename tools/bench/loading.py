"""Million tokens a second in a second shuffled epoch: local disk, warm cache, one process. The first also opens."""

import shutil
import statistics
import time

from datastream import DataStream, write_dataset
from tools.bench.peers import PEERS
from tools.bench.workloads import CHANNELS, WORKLOADS

KEYS = ("input_ids", "labels", "position_ids", *CHANNELS)


def ours(path, workload, layout):
    """Yield one epoch after another, each in its own order."""
    loader = DataStream(path, batch_size=workload.batch_size, layout=layout).loader()
    while True:
        yield ({key: batch[key] for key in KEYS} for batch in loader)


def seconds_to_drain(make_batches, *arguments):
    start = time.perf_counter()
    for _ in make_batches(*arguments):
        pass
    return time.perf_counter() - start


def two_epochs(epochs):
    return [seconds_to_drain(next, epochs) for _ in range(2)]


def ratio_text(own_times, other_times):
    ratios = [other / own for own, other in zip(own_times, other_times, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def over_the_fastest(times):
    return ratio_text(times["datastream"], min((times[name] for name in PEERS), key=statistics.median))


def run(scratch, scale, rounds):
    for workload in (workload.scaled(scale) for workload in WORKLOADS.values()):
        folder = scratch / workload.name
        dataset = write_dataset(folder / "ours", workload.generate())
        peers = {name: peer(folder / name, dataset) for name, peer in PEERS.items()}
        steps = [batch.indices.tolist() for batch in DataStream(dataset, batch_size=workload.batch_size)]
        for layout in ("packed", "padded"):
            for peer in peers.values():
                theirs = peer.batches(steps[:50], peer.reader(layout))
                for other, mine in zip(theirs, next(ours(dataset, workload, layout)), strict=False):
                    assert all(mine[key].dtype == other[key].dtype and mine[key].equal(other[key]) for key in KEYS)
            times = {name: [] for name in ("datastream", *peers)}
            for _ in range(rounds):
                times["datastream"].append(two_epochs(ours(folder / "ours", workload, layout)))
                for name, peer in peers.items():
                    times[name].append(two_epochs(peer.epochs(steps, layout)))
            first, second = ({name: [pair[n] for pair in own] for name, own in times.items()} for n in range(2))
            speeds = {name: dataset.manifest.tokens / 1e6 / statistics.median(own) for name, own in second.items()}
            yield {
                "workload": workload.name,
                "layout": layout,
                **{name: f"{speed:.1f}" for name, speed in speeds.items()},
                "over the fastest peer": over_the_fastest(second),
                "in the first epoch": over_the_fastest(first),
            }
        shutil.rmtree(folder)
