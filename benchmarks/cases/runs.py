"""Opening and resuming a run of 100,000 episodes."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import anyio
import httpx2
import psutil

from benchmarks import long_run, measure, sources
from benchmarks.client import TASKBAY, environment, expect, listening
from benchmarks.measure import Row

_LIMIT_MS, _LIMIT_MB = 1000, 200
_PAGES = {
    "the overview": f"/run?name={long_run.NAME}",
    "the tasks": f"/run/tasks?name={long_run.NAME}&order=worst",
    "the facets": f"/run/facets?name={long_run.NAME}",
    "a comparison": f"/compare?first={long_run.NAME}&second={long_run.NAME}&show=all",
}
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
        for page, milliseconds in _openings(home, source, episodes):
            yield Row(f"opening {page} of {shape}, CPU", [milliseconds], "the limit", [_LIMIT_MS], at_most=1)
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


def _openings(home: Path, source: Path, episodes: int) -> list[tuple[str, float]]:
    """What a new server spends on each page, asked for once and in this order, in milliseconds of CPU."""
    others, spent = set(psutil.Process().children()), []
    with listening(home, TASKBAY, "serve", source, "--http=0", "--json") as ready:
        (server,) = set(psutil.Process().children()) - others
        base, headers = ready["url"].removesuffix("/mcp"), {"Authorization": f"Bearer {ready['token']}"}
        with httpx2.Client(base_url=base, headers=headers, timeout=600, trust_env=False) as client:
            client.get("/tasks").raise_for_status()  # It waits for the tasks to load.
            for page, address in _PAGES.items():
                before = sum(server.cpu_times()[:2])
                html = client.get(address).raise_for_status().text
                spent.append((page, (sum(server.cpu_times()[:2]) - before) * 1000))
                expect(f"{episodes:,}" in html or "Paired difference" in html, html)
    return spent
