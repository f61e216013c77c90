"""Eight simulated nodes, each with its own cache, read an epoch of chats from a real S3 server on loopback."""

import numpy as np

from datastream import DataStream, Parallel, open_dataset, write_dataset
from tools import s3_server
from tools.bench.gsm8k import MissingDataError
from tools.bench.workloads import WORKLOADS

NODES, STEP_TOKENS, SHARD_BYTES = 8, 1 << 20, 1 << 18


def read_epoch(url, cache, node, lanes):
    """Return the node's tokens in each full step, and the bytes of the shards that it has downloaded."""
    data = open_dataset(url, cache_dir=cache)
    options = {"step_tokens": STEP_TOKENS, "layout": "packed", "lanes": lanes, "parallel": Parallel(node, NODES)}
    tokens = [sum(batch.lengths) for batch in DataStream(data, **options)]
    return tokens[:-1], sum(entry.bytes for entry in data.manifest.shards if data.folder.cache.holds(entry))


def run(scratch, scale, rounds):
    if s3_server.PROGRAM is None:
        raise MissingDataError("SeaweedFS is not installed. Run `make tools`")
    server = s3_server.S3Server(scratch)
    server.start()
    try:
        source = WORKLOADS["chat"].scaled(scale / 5).generate(channels=())
        shards = write_dataset(server.url("chats"), source, shard_bytes=SHARD_BYTES).manifest.shards
        for lanes in (None, 8, 64):
            nodes = [read_epoch(server.url("chats"), scratch / f"{lanes}-{n}", n, lanes) for n in range(NODES)]
            tokens, downloads = map(np.array, zip(*nodes, strict=True))
            slowest = tokens.max(axis=0) / tokens.mean(axis=0)
            yield {
                "lanes": lanes or "none",
                "shards": len(shards),
                "downloaded, over the shards' size": f"{downloads.sum() / sum(entry.bytes for entry in shards):.2f}",
                "slowest rank over the mean, mean step": f"{slowest.mean():.3f}",
                "worst step": f"{slowest.max():.3f}",
            }
    finally:
        server.kill()
