"""Runs the benchmarks and prints a Markdown table. Exits 1 if a target is missed or cannot be tried."""

import argparse
import os
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from benchmarks import measure
from benchmarks.measure import Row

NAMES = (
    "bash",
    "edit",
    "queries",
    "clients",
    "grading",
    "trials",
    "throughput",
    "starts",
    "forks",
    "groups",
    "catalog",
    "memory",
    "runs",
    "images",
    "gateway",
)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; by default all")
    parser.add_argument("--smoke", action="store_true", help="one round each, to see that they run")
    arguments = parser.parse_args()
    names, measure.is_smoke = arguments.names or NAMES, arguments.smoke
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}: choose from {', '.join(NAMES)}")
    # Otherwise every server would compile its imports at each start.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    failed = False
    print(Row.HEADER)
    for name in names:
        with TemporaryDirectory(prefix="taskbay-benchmark-") as scratch:
            try:
                for row in import_module(f"benchmarks.cases.{name}").run(Path(scratch)):
                    print(row, flush=True)
                    failed |= row.is_missed and not arguments.smoke
            except pytest.skip.Exception as absent:
                print(f"{name} was not run: it {absent}", file=sys.stderr)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
