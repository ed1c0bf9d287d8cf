"""Indexing, starting and searching, with 100,000 tasks.

They are made-up SQL tasks, whose words have Zipf's frequencies. A start includes `initialize` and
`tools/list`, and a search counts all facets. Indexing includes fixed costs, such as detecting the format,
which lower its ratio.
"""

import random
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks import sources
from benchmarks.client import EMPTY_SERVER, StdioClient, expect, serve
from benchmarks.measure import Row, interleave, p95, peak_megabytes, timed

FEW, MANY = 10_000, 100_000


class _Start:
    """From a server's launch to its first tool's reply. It keeps the memory that each took."""

    def __init__(self, launch: Callable[[], StdioClient], tool: str, **arguments: str) -> None:
        self._launch, self._tool, self._arguments = launch, tool, arguments
        self.megabytes: list[float] = []

    def __call__(self) -> float:
        started = time.perf_counter()
        with self._launch() as client:
            client.text(self._tool, **self._arguments)
            milliseconds = (time.perf_counter() - started) * 1000
            self.megabytes.append(peak_megabytes(client.pid))
        return milliseconds


def run(scratch: Path) -> Iterator[Row]:
    sets = {count: sources.questions(scratch / str(count), count) for count in (FEW, MANY)}
    query = sources.words(random.Random(0), 1)

    def first_search(count: int, home: Callable[[], Path]) -> _Start:
        return _Start(lambda: serve(home(), sets[count]), "search_tasks", query=query)

    def new_home() -> Path:
        shutil.rmtree(scratch / "new", ignore_errors=True)
        return scratch / "new"

    indexed, empty = (
        first_search(MANY, lambda: scratch),
        _Start(lambda: StdioClient(*EMPTY_SERVER), "nothing"),
    )
    ours, theirs = interleave(indexed, empty, rounds=20)
    work = f"start to first `search_tasks`, {MANY:,} tasks indexed"
    yield Row(work, ours, "an empty SDK server", theirs, at_most=1.3)
    yield Row("its memory", indexed.megabytes[1:], "an empty SDK server", empty.megabytes, "MB", at_most=2)
    yield _search(scratch, sets[MANY])
    many, few = first_search(MANY, new_home), first_search(FEW, new_home)
    # Indexing is what a first start takes beyond a later one.
    longer, shorter = (
        [(sample - median(ours)) / 1000 for sample in samples]
        for samples in interleave(many, few, rounds=3, warm_up=0)
    )
    yield Row(f"indexing {MANY:,} tasks", longer, f"{FEW:,} tasks", shorter, "s", at_most=MANY / FEW)
    yield Row("its memory", many.megabytes, f"{FEW:,} tasks", few.megabytes, "MB", at_most=MANY / FEW)


def _search(home: Path, source: Path) -> Row:
    """Up to two words, drawn as the tasks' own are, so that some are in most tasks. Always a filter."""
    chance, totals = random.Random(1), []
    with serve(home, source) as client, StdioClient(*EMPTY_SERVER) as empty:

        def search() -> float:
            facet, values = chance.choice(
                [("database", sources.DATABASES), ("difficulty", sources.DIFFICULTIES)]
            )
            query, filters = sources.words(chance, chance.randrange(3)), {facet: chance.choice(values)}
            return timed(
                lambda: totals.append(client.fields("search_tasks", query=query, filters=filters)["total"])
            )()

        ours, theirs = interleave(
            search, timed(lambda: empty.text("nothing")), rounds=40, burst=15, warm_up=5
        )
    expect(max(totals) > MANY / 4, totals)
    return Row("`search_tasks` with facets, by p95", ours, "a no-op tool", theirs, at_most=15, statistic=p95)
