"""Eight simulated nodes, each with its own cache, read an epoch of chats from a real S3 server on loopback."""

import time

import numpy as np

from datastream import DataStream, Parallel, open_dataset, write_dataset
from tools import s3_server
from tools.bench.gsm8k import MissingDataError
from tools.bench.processes import in_new_process, private_growth
from tools.bench.workloads import WORKLOADS

NODES, STEP_TOKENS, SHARD_BYTES = 8, 1 << 20, 1 << 18


def read_epoch(url, cache, node, lanes):
    """Return the node's tokens in each full step, the bytes of the shards that it downloads, its time and memory."""
    options = {"step_tokens": STEP_TOKENS, "layout": "packed", "lanes": lanes, "parallel": Parallel(node, NODES)}
    with private_growth() as growth:
        start = time.process_time()
        data = open_dataset(url, cache_dir=cache)
        tokens = [sum(batch.lengths) for batch in DataStream(data, **options)]
        seconds = time.process_time() - start
    downloaded = sum(entry.bytes for entry in data.manifest.shards if data.folder.cache.holds(entry))
    return tokens[:-1], downloaded, seconds, growth.bytes


def rows(url, scratch, scale, counts):
    source = WORKLOADS["chat"].scaled(scale / 5).generate(channels=())
    shards = write_dataset(url, source, shard_bytes=SHARD_BYTES).manifest.shards
    for lanes in counts:
        nodes = [in_new_process(read_epoch, url, scratch / f"{lanes}-{node}", node, lanes) for node in range(NODES)]
        tokens, downloads, seconds, memory = map(np.array, zip(*nodes, strict=True))
        slowest = tokens.max(axis=0) / tokens.mean(axis=0)
        yield {
            "lanes": lanes or "none",
            "shards": len(shards),
            "downloaded, over the shards' size": f"{downloads.sum() / sum(entry.bytes for entry in shards):.2f}",
            "slowest rank over the mean, mean step": f"{slowest.mean():.3f}",
            "worst step": f"{slowest.max():.3f}",
            "a node's CPU seconds": f"{np.median(seconds):.2f}",
            "its MB": f"{np.median(memory) / 1e6:.0f}",
        }


def run(scratch, scale, rounds):
    if s3_server.PROGRAM is None:
        raise MissingDataError("SeaweedFS is not installed. Run `make tools`")
    server = s3_server.S3Server(scratch)
    server.start()
    try:
        yield from rows(server.url("usual"), scratch / "usual", scale, (None, 8, 64))
        yield from rows(server.url("large"), scratch / "large", 10 * scale, (8,))
    finally:
        server.kill()
