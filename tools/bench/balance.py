"""The slowest rank's cost over the mean, and one rank's time to plan and split a packed step. Ranks are simulated."""

import statistics
import time
from dataclasses import replace

import numpy as np

from datastream.plan.balance import balance
from datastream.plan.geometry import Geometry
from datastream.plan.options import PlanOptions
from datastream.plan.planner import Planner, Sources
from datastream.plan.split import Splitter
from datastream.sample.index import SampleIndex
from tools.bench.workloads import WORKLOADS

ATTENTION_COST = 1 / (6 * 4096)
CASES = [("chat", 8, 256), ("rollout", 8, 128), ("chat", 1024, 32_768), ("rollout", 1024, 16_384)]


def plan(workload, batch_size):
    lengths, numbers = workload.lengths(), np.arange(workload.samples)
    index = SampleIndex(lengths, lengths - 1, np.ones_like(lengths), np.zeros(len(lengths), np.uint8), numbers, numbers)
    return Planner(index, Sources([np.array([0, len(lengths)])]), PlanOptions(batch_size=batch_size))


def slowest_over_mean(costs, owners):
    loads = np.bincount(owners, costs)
    return loads.max() / loads.mean()


def run(scratch, scale, rounds):
    for name, ranks, batch_size in CASES:
        steps = max(int(scale * (200 if ranks < 100 else 20)), 1)
        planner = plan(replace(WORKLOADS[name], samples=steps * batch_size), batch_size)
        for attention_cost in (0, ATTENTION_COST):
            splitter = Splitter(
                geometry=Geometry(layout="packed"),
                dp_size=ranks,
                attention_cost=attention_cost,
                keep_groups=False,
                max_tokens=max(8192, planner.max_length),
            )
            ours, strided, seconds = [], [], []
            for number in range(steps):
                start = time.perf_counter()
                splitter.split(step := planner.step(number), dp_rank=0)
                seconds.append(time.perf_counter() - start)
                costs = splitter.costs(step.lengths)
                ours.append(slowest_over_mean(costs, balance(costs, ranks)))
                strided.append(slowest_over_mean(costs, np.arange(batch_size) % ranks))
            yield {
                "workload": name,
                "ranks": ranks,
                "samples a step": batch_size,
                "cost": "with attention" if attention_cost else "tokens",
                "mean step": f"{statistics.mean(ours):.4f}",
                "worst step": f"{max(ours):.4f}",
                "strided, mean step": f"{statistics.mean(strided):.2f}",
                "ms to plan": f"{statistics.median(seconds) * 1000:.1f}",
            }
