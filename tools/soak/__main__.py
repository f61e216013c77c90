"""Stop jobs at random moments and check what is left: python -m tools.soak [SCENARIO...] [--scale X] [--seed N]."""

import argparse
import inspect
import math
import os
import secrets
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tools import s3_server
from tools.soak import commands, curation, jobs, queue, queue_actions, recorder, requests, storage, threads

# Each scenario's faults at scale 1.
PLAN = {
    storage.appends: {"kills": 50, "full disks": 10},
    storage.s3_appends: {"kills": 25},
    storage.downloads: {"kills": 50, "full disks": 10},
    queue.queue: {"kills": 50, "full disks": 10},
    queue_actions.queue_actions: {"kills": 300, "full disks": 30},
    recorder.recorder_to_queue: {"kills": 100},
    recorder.recorder_to_dataset: {"kills": 100, "full disks": 20},
    commands.conversion: {"kills": 75, "full disks": 10},
    commands.image_conversion: {"kills": 50, "full disks": 10},
    commands.checkpoints: {"kills": 75, "full disks": 10},
    curation.select: {"kills": 100, "full disks": 10},
    curation.split: {"kills": 150, "full disks": 10},
    curation.score: {"kills": 75, "full disks": 10},
    storage.two_writers: {"races": 40},
    storage.s3_two_writers: {"races": 10},
    storage.outages: {"outages": 3},
    requests.failed_requests: {"runs of failed requests": 100},
    threads.threads: {"forks": 80},
    threads.s3_threads: {"forks": 40},
}
WITH_S3 = [scenario for scenario in PLAN if "s3" in inspect.signature(scenario).parameters]
WITH_MODEL = (
    commands.conversion,
    commands.image_conversion,
    commands.checkpoints,
    curation.score,
    recorder.recorder_to_dataset,
)
WITH_STREAM = (threads.threads, threads.s3_threads)
IMPORTS = [
    "datastream.wire.server",
    "datastream.select.selection",
    "datastream.select.splitting",
    "pandas",
    "rich.progress",
    "typer._adapters",
]
SLOW_IMPORTS = [
    "datastream.train.run.loop",
    "datastream.train.scoring",
    "datastream.convert.job.conversion",
    "tools.tiny_model",
    "transformers.models.qwen2_vl.image_processing_pil_qwen2_vl",
    "transformers.models.qwen3_vl.processing_qwen3_vl",
    "transformers.models.llama.modeling_llama",
]


def main():
    names = {scenario.__name__: scenario for scenario in PLAN}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the counts of faults: 1 gives 1,200 kills")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in set(arguments.names) - names.keys():
        parser.error(f"there is no scenario {name}")
    scenarios = [names[name] for name in arguments.names or names]
    needs_s3 = any(scenario in WITH_S3 for scenario in scenarios)
    if needs_s3 and s3_server.PROGRAM is None:
        parser.error("SeaweedFS is not installed: run `make tools`")
    needs_model = any(scenario in WITH_MODEL for scenario in scenarios)
    streams = ["datastream.stream.stream"] * any(scenario in WITH_STREAM for scenario in scenarios)
    own = [scenario.__module__ for scenario in scenarios]
    jobs.CONTEXT.set_forkserver_preload([*own, *IMPORTS, *streams, *SLOW_IMPORTS * needs_model])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    totals = Counter()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        os.environ.update(DATASTREAM_CACHE_DIR=str(scratch / "cache"), HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
        os.environ["DATASTREAM_TOKEN"] = secrets.token_hex()
        if needs_s3:
            (scratch / "s3").mkdir()
            s3 = s3_server.S3Server(scratch / "s3")
            s3.start()
            stack.callback(s3.kill)
        for scenario in scenarios:
            for kind, count in PLAN[scenario].items():
                folder, start = scratch / f"{scenario.__name__}-{kind.replace(' ', '-')}", time.monotonic()
                folder.mkdir()
                count = math.ceil(count * arguments.scale)
                faults = jobs.Faults(folder, kind, count, arguments.seed)
                summary = scenario(faults, s3) if scenario in WITH_S3 else scenario(faults)
                print(f"{scenario.__name__}, {count} {kind}: {summary} ({time.monotonic() - start:.0f} s)", flush=True)
                totals[kind] += count
    print("Clean after", ", ".join(f"{count} {kind}" for kind, count in totals.items()))


if __name__ == "__main__":
    main()
