"""Run benchmarks: python -m tools.bench [NAME...] [--scale X] [--rounds N]."""

import argparse
import importlib
import tempfile
from pathlib import Path

from tools.bench.gsm8k import MissingDataError

NAMES = (
    "loading workers wire queue queue_ranks queue_singles queue_life recorder conversion selection curation checking "
    "records images balance lanes resume memory startup training footprint launches "
    "sharing preferences adapters attribution looped"
)


def print_table(rows):
    for number, row in enumerate(rows):
        if number == 0:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {NAMES}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the count of samples")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each contender; the median is shown")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(NAMES.split()):
        parser.error(f"there is no benchmark {name}")
    for name in arguments.names or NAMES.split():
        benchmark = importlib.import_module(f"tools.bench.{name}")
        print(f"\n{name}: {benchmark.__doc__}\n")
        with tempfile.TemporaryDirectory() as scratch:
            try:
                print_table(benchmark.run(Path(scratch), arguments.scale, arguments.rounds))
            except MissingDataError as error:
                print(f"Not run: {error}.")


if __name__ == "__main__":
    main()
