"""Opening and resuming a run of 100,000 episodes."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import anyio

from benchmarks import long_run, measure, sources
from benchmarks.client import environment, expect
from benchmarks.measure import Row
from taskbay.bay import Bay
from taskbay.runs.reports.summary import Outcomes

_LIMIT_MS, _LIMIT_MB = 1000, 200
# The command tells its own peak, as the kernel's account of a child starts from its parent's.
_MEASURED = """
import atexit, pathlib, runpy, sys
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text(), file=sys.stderr))
runpy.run_module("taskbay", run_name="__main__")
"""


def run(scratch: Path) -> Iterator[Row]:
    episodes = 1000 if measure.is_smoke else 100_000
    for samples in (1, 10):
        tasks, home = episodes // samples, scratch / f"home{samples}"
        source = make(home, tasks, samples)
        shape = f"a run of {tasks:,} tasks × {samples}"
        opened = anyio.run(_openings, home, source, episodes)
        yield Row(f"opening {shape}, CPU", opened, "the limit", [_LIMIT_MS], at_most=1)
        said, megabytes = taskbay(home, long_run.command(source, tasks, samples))
        expect(f"{episodes} are done already" in said and f"{episodes} scored" in said, said)
        yield Row(f"resuming {shape}, memory", [megabytes], "the limit", [_LIMIT_MB], "MB", at_most=1)


def make(home: Path, tasks: int, samples: int) -> Path:
    """Gives the run's source."""
    source = sources.questions(home / "questions", tasks)
    first, *others = (source / "dev_databases" / name / f"{name}.sqlite" for name in sources.DATABASES)
    for database in others:
        database.parent.mkdir()
        database.hardlink_to(first)
    taskbay(home, long_run.command(source, 1, 1))
    anyio.run(long_run.fill, home, source, samples)
    return source


def taskbay(home: Path, arguments: list[str]) -> tuple[str, float]:
    """What the command said on stderr, and the most memory that it held."""
    command = [sys.executable, "-c", _MEASURED, *arguments]
    done = subprocess.run(
        command, env=environment(home), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    return done.stderr, int(done.stderr.partition("VmHWM:")[2].split()[0]) / 1024


async def _openings(home: Path, source: Path, episodes: int) -> list[float]:
    """Reading a run and summing it up, as its page does, in milliseconds of CPU."""
    samples = []
    async with Bay.open(source, home=home) as bay:
        for _ in range(1 if measure.is_smoke else 5):
            started = time.process_time()
            (card,) = await bay.list_runs()
            outcomes = Outcomes(await bay.run_results(card.name))
            summary = outcomes.summary(every_k=True)
            samples.append((time.process_time() - started) * 1000)
            expect(summary.scored == card.episodes == episodes, summary)
            del outcomes
    return samples
