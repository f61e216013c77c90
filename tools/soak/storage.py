"""Appends and downloads that are stopped, rival writers, and a storage server that goes away."""

import hashlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from datastream import Channel, Sample, open_dataset, write_dataset
from datastream.errors import StorageError
from datastream.store.compression import unpacked_content
from datastream.store.locate import folder_at
from tools.soak.jobs import acknowledge

BATCH, TOKENS = 6, 4000
SHARD_BYTES = 2 * 4 * TOKENS + 1000


def batch(number):
    """Samples that say which they are. Now and then a new channel makes an append rewrite all earlier shards."""
    channels = {f"from_{number}": [1]} if number in (5, 20) else None
    return [Sample(np.arange(TOKENS) * n + number, 1, channels=channels) for n in range(BATCH)]


def append(place, numbers):
    for number in numbers:
        channels = [Channel(name, "int8") for name in batch(number)[0].channels]
        write_dataset(place, batch(number), channels=channels, mode="append", shard_bytes=SHARD_BYTES)
        acknowledge(number)


def stored_batches(place, **options):
    """Return the numbers of a dataset's batches, after checking every byte of them."""
    dataset = open_dataset(place, **options)
    dataset.verify()
    samples = list(dataset)
    numbers = [int(sample.tokens[0]) for sample in samples[::BATCH]]
    assert samples == [sample for number in numbers for sample in batch(number)], "a batch is partial or changed"
    return numbers


def check_tidy(place):
    names = {"manifest.json", *(entry.name for entry in open_dataset(place).manifest.files)}
    assert folder_at(place).names() == names, "files of a stopped write are left"


@contextmanager
def meanwhile(check):
    """Repeat a check, as another user of the same files, for as long as the block runs."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.1):
            check()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        repeating.result()


def _stopped_appends(faults, place):
    usual, count = faults.spare(append, place, range(3)), 3
    while faults.left:
        outcome = faults.strike(usual, append, place, range(count, count + 3))
        acknowledged = count + sum(map(str.isdecimal, outcome.output.splitlines()))
        numbers = stored_batches(place)
        count = len(numbers)
        assert numbers == list(range(count)), f"batches are doubled or out of order: {numbers}"
        assert count in (acknowledged, acknowledged + 1), f"{acknowledged} were acknowledged, but {count} are stored"
    faults.spare(append, place, [count])
    check_tidy(place)
    return f"{count + 1} appends, each stored once"


def appends(faults):
    place = faults.folder / "data"
    write_dataset(place, [])
    with meanwhile(lambda: stored_batches(place)):
        return _stopped_appends(faults, place)


def s3_appends(faults, s3):
    return _stopped_appends(faults, s3.url(faults.folder.name))


def read_all(url, count, cache):
    assert stored_batches(url, **cache) == list(range(count))


def downloads(faults, s3):
    """The cache holds half of the dataset, so files are evicted too."""
    url, path, capacity = s3.url(faults.folder.name), faults.folder / "cache", 4 * BATCH * 2 * TOKENS
    faults.spare(append, url, range(4))
    job = (read_all, url, 4, {"cache_dir": path, "cache_bytes": capacity})
    usual = faults.spare(*job)
    while faults.left:
        with meanwhile(lambda: read_all(*job[1:])):
            faults.strike(usual, *job)
        for file in path.glob("*.cached"):
            content = file.read_bytes()
            is_as_stored = hashlib.sha256(content).hexdigest() == file.stem
            assert is_as_stored or unpacked_content(pa.py_buffer(content), check=True), f"{file.name} is partial"
        assert sum(file.stat().st_size for file in path.iterdir()) <= capacity, "the cache is over its limit"
    faults.spare(*job)
    assert not list(path.glob("*.partial")), "partial downloads are left"
    return "every read whole, and the cache under its limit"


def append_until_stored(place, numbers):
    for number in numbers:
        while True:
            start = time.monotonic()
            try:
                append(place, [number])
                break
            except StorageError:
                acknowledge("refused")
                time.sleep(random.uniform(0, 2 * (time.monotonic() - start) + 0.1))


def _race(faults, place):
    count = 2 * faults.left
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(faults.spare, append_until_stored, place, range(own, count, 2)) for own in range(2)]
        refusals = sum(job.result().output.count("refused") for job in jobs)
    assert sorted(stored_batches(place)) == list(range(count)), "an append is lost or doubled"
    faults.spare(append, place, [count])
    check_tidy(place)
    return f"{count} appends, each stored once, after {refusals} refusals"


def two_writers(faults):
    return _race(faults, faults.folder / "data")


def s3_two_writers(faults, s3):
    return _race(faults, s3.url(faults.folder.name))


def outages(faults, s3):
    """A reader and a writer that are under way when the server is killed both finish once it is back."""
    url, count = s3.url(faults.folder.name), 2
    faults.spare(append, url, range(count))
    for outage in range(faults.left):
        dataset, gone = open_dataset(url, cache_dir=faults.folder / f"cache-{outage}"), threading.Event()
        half_written = threading.Event()

        def interrupted(samples, half_written=half_written, gone=gone):
            yield from samples[:3]
            half_written.set()
            gone.wait()
            yield from samples[3:]

        with ThreadPoolExecutor(2) as pool:
            writing = pool.submit(write_dataset, url, interrupted(batch(100 + count)), mode="append")
            assert half_written.wait(60)
            s3.kill()
            gone.set()
            reading = pool.submit(list, dataset)
            time.sleep(faults.rng.uniform(0.5, 2))
            assert not any(job.done() for job in (reading, writing)), "a job gave up at once"
            s3.start()
            assert reading.result() == list(writing.result())[:-BATCH], "the reader got other samples"
        count += 1
        assert stored_batches(url) == [0, 1, *range(102, 100 + count)], "an append is lost or doubled"
    return "a reader and a writer finished after each"
