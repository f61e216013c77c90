"""Single chat rollouts with `group_size`, from 256 tasks of one AsyncClient to a server process on loopback."""

import asyncio
import statistics
import time
from dataclasses import replace

import numpy as np

from datastream import Sample, wire
from tools.bench.queue import server_process
from tools.bench.queue_ranks import cpu_seconds
from tools.bench.workloads import WORKLOADS

TASKS, GROUP, ROLLOUTS = 256, 8, 30_720
SPREAD = 2048
"""A group's rollouts end at random among this many others, so they seldom share a request."""


def rollouts(count, status):
    rng = np.random.default_rng(0)
    order = np.argsort(np.arange(count) + rng.uniform(0, SPREAD, count))
    for number, length in zip(
        order.tolist(), replace(WORKLOADS["chat"], samples=count).lengths().tolist(), strict=True
    ):
        response = length * 6 // 10
        records = {"group_id": str(number // GROUP), "rollout_id": str(number), "weight_versions": [0]}
        log_probs = -rng.random(response, np.float32)
        yield Sample(
            rng.integers(50_000, size=length),
            response,
            rollout_log_probs=log_probs,
            reward=number % 2,
            status=status,
            **records,
        )


async def put_all(url, samples):
    """Each task waits until its rollout is on disk before it puts the next."""

    async def task(own):
        for sample in own:
            await queue.put([sample], group_size=GROUP)
            if sample.status == "pending":
                await queue.score(sample.rollout_id, sample.reward)

    async with wire.AsyncClient(url) as queue:
        await queue.put([Sample([1, 2], 1)], evaluation=True)  # connects
        start = time.perf_counter()
        await asyncio.gather(*(task(samples[first::TASKS]) for first in range(TASKS)))
        seconds = time.perf_counter() - start
        assert (await queue.counters())["waiting_groups"] == len(samples) // GROUP
    return seconds


def run(scratch, scale, rounds):
    count = max(int(ROLLOUTS * scale) // TASKS, 1) * TASKS
    for name, status in (("with the put", "completed"), ("scored later", "pending")):
        samples, measured = list(rollouts(count, status)), []
        for number in range(rounds):
            figures = {}
            with server_process("datastream", scratch / f"{status}-{number}", figures) as url:
                server, client = cpu_seconds(figures["pid"]), time.process_time()
                seconds = asyncio.run(put_all(url, samples))
                measured.append((seconds, cpu_seconds(figures["pid"]) - server, time.process_time() - client))
        seconds, server, client = map(statistics.median, zip(*measured, strict=True))
        yield {
            "reward": name,
            "rollouts": count,
            "a second": f"{count / seconds:.0f}",
            "server's CPU µs for each": f"{server / count * 1e6:.0f}",
            "client's": f"{client / count * 1e6:.0f}",
        }
