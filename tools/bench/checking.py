"""What checking shards for damage costs: packed epochs from a local disk with a warm page cache, at their best."""

import time
from unittest import mock

from datastream import DataStream, write_dataset
from datastream.store.checksums import CheckedFiles
from tools.bench.workloads import WORKLOADS


def seconds(path, workload):
    """Return the time to the first batch, and those of the first and the second epoch."""
    start = time.perf_counter()
    stream = DataStream(path, batch_size=workload.batch_size, layout="packed")
    batches = iter(stream)
    next(batches)
    first_batch = time.perf_counter()
    for _ in batches:
        pass
    first_epoch = time.perf_counter()
    for _ in stream:
        pass
    return first_batch - start, first_epoch - start, time.perf_counter() - first_epoch


def trusting(files, entry, content, wanted=True):
    files.is_checked(entry)[:] = True


def run(scratch, scale, rounds):
    for workload in (workload.scaled(scale) for workload in WORKLOADS.values()):
        dataset = write_dataset(scratch / "data", workload.generate(), mode="overwrite")
        checked, unchecked = [], []
        for _ in range(rounds):
            checked.append(seconds(scratch / "data", workload))
            with mock.patch.object(CheckedFiles, "check", trusting):
                unchecked.append(seconds(scratch / "data", workload))
        ours, base = (list(map(min, zip(*own, strict=True))) for own in (checked, unchecked))
        yield {
            "workload": workload.name,
            "GB": f"{sum(entry.bytes for entry in dataset.manifest.shards) / 1e9:.2f}",
            "s to the first batch": f"{ours[0]:.2f}",
            "share of the first epoch": f"{1 - base[1] / ours[1]:.0%}",
            "second epoch over unchecked": f"{ours[2] / base[2]:.2f}",
        }
