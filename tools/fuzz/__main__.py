"""Feed each parser mutated input: python -m tools.fuzz [TARGET...] [--scale X] [--seed N] [--case N].

A case passes if it works or raises a `DatastreamError`, within the caps. The seed and its number decide its input.
"""

import argparse
import math
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tools.fuzz.runner import CONTEXT, outcomes

# Each target's module, and its cases at scale 1.
TARGETS = {
    "wire_bytes": ("sent", 20_000),
    "queue_journal": ("sent", 3_000),
    "queue_database": ("sent", 3_000),
    "queue_requests": ("sent", 2_000),
    "step_index": ("sent", 3_000),
    "recorder_requests": ("recorder", 4_000),
    "recorder_state": ("recorder", 3_000),
    "manifest": ("stored", 5_000),
    "index": ("stored", 3_000),
    "shards": ("stored", 6_000),
    "states": ("stored", 3_000),
    "records": ("records", 1_000),
    "shapes": ("records", 30_000),
    "image_files": ("images", 2_000),
    "image_records": ("images", 4_000),
    "image_column": ("images", 2_000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the counts of cases")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only this case, and keep its files")
    arguments = parser.parse_args()
    for name in set(arguments.names) - TARGETS.keys():
        parser.error(f"there is no target {name}")
    # Arrow's own allocator reserves a gigabyte at once, which the cap would count.
    os.environ.update(ARROW_DEFAULT_MEMORY_POOL="system", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    modules, failures = {name: f"tools.fuzz.{TARGETS[name][0]}" for name in arguments.names or TARGETS}, 0
    CONTEXT.set_forkserver_preload([*modules.values(), "pandas"])
    for name, module in modules.items():
        counts, start = Counter(), time.monotonic()
        with tempfile.TemporaryDirectory(prefix="fuzz-", dir="/dev/shm") as scratch:  # where syncing is free
            numbers = range(math.ceil(TARGETS[name][1] * arguments.scale))
            if arguments.case is not None:
                numbers, scratch = [arguments.case], tempfile.mkdtemp(prefix="fuzz-")
                print(f"The files are in {scratch}")
            for number, outcome, details in outcomes(f"{module}:{name}", Path(scratch), arguments.seed, numbers):
                if details and outcome not in counts:
                    print(f"{name} --seed {arguments.seed} --case {number}: {details}", file=sys.stderr)
                counts[outcome] += 1
                failures += details is not None
        summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        print(f"{name}: {summary} ({time.monotonic() - start:.0f} s)", flush=True)
    sys.exit(f"{failures} cases failed" if failures else 0)


if __name__ == "__main__":
    main()
