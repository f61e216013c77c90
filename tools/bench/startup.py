"""The time of a new Python process, beside one that imports pyarrow."""

import compileall
import statistics
import subprocess
import sys
import time

import datastream

COMMANDS = {
    "import pyarrow": ["-c", "import pyarrow"],
    "import datastream": ["-c", "import datastream"],
    "from datastream.wire import Client": ["-c", "from datastream.wire import Client"],
    "datastream --help": ["-m", "datastream", "--help"],
}


def seconds_to_run(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def run(scratch, scale, rounds):
    compileall.compile_dir(datastream.__path__[0], quiet=1)  # as pip has done for pyarrow
    times = zip(*([*map(seconds_to_run, COMMANDS.values())] for _ in range(3 * rounds)), strict=True)
    medians = dict(zip(COMMANDS, map(statistics.median, times), strict=True))
    for name, seconds in medians.items():
        yield {
            "command": f"`{name}`",
            "ms": f"{seconds * 1000:.0f}",
            "ratio": f"{seconds / medians['import pyarrow']:.2f}",
        }
