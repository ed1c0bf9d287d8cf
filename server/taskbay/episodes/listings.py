"""Reading many stored episodes at once: lists, runs and a run's results."""

import gc
import json
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter
from typing import Any, Literal, get_args

from taskbay.episodes.attempts import Earlier, replaces
from taskbay.episodes.database import Database
from taskbay.episodes.views import LOST, OUT_OF_MONEY, EpisodePage, EpisodeSummary, Result, RunCard
from taskbay.model import InputError, printable, suggest

Order = Literal["started", "reward", "steps", "cost", "reason"]
STORED_STEPS = "(SELECT count(*) FROM steps WHERE steps.episode = episodes.episode)"
# The count is written when an episode ends.
_STEPS = f"iif(ended IS NULL, max(step_count, {STORED_STEPS}), step_count)"
SUMMARY = ", ".join(
    f"{_STEPS} AS {name}" if name == "step_count" else name for name in EpisodeSummary.model_fields
)
_RESULT = ", ".join(_STEPS if name == "steps" else name for name in Result._fields)
# Reading takes time for each column, and in most runs these all have their defaults.
_RARE = (
    "step",
    "parent",
    "flagged",
    "judge_prompt_tokens",
    "judge_completion_tokens",
    "judge_cached_tokens",
    "judge_cost",
)
_USUAL = [name for name in Result._fields if name not in _RARE]
_USUAL_RESULT = ", ".join(_STEPS if name == "steps" else name for name in _USUAL)
_HAS_RARE = " OR ".join(
    f"{name} IS NOT NULL" if Result._field_defaults[name] is None else name for name in _RARE
)
_ORDERS = {"started": "rowid", "reward": "reward", "steps": _STEPS, "cost": "cost", "reason": "reason"}
NO_VALUE = "(none)"
_ROWS_PER_READ = 1000
_BEFORE_ALL = float("-inf"), ""
ANY_OF = "IN (SELECT value FROM json_each(?))"
HAS_OUTCOME = (
    f"(status = 'scored' OR (status = 'unscored' AND ifnull(reason, '') NOT IN ('{LOST}', '{OUT_OF_MONEY}')))"
)


@dataclass(frozen=True)
class Listing:
    """Which episodes a list holds besides those of a task, status or run, and in what order."""

    replaced: bool = True
    """False leaves out attempts that another has replaced, so that the list agrees with the report."""
    other_sources: bool = True
    """False leaves out the episodes of another question that had the given task's ref."""
    min_reward: float | None = None
    max_reward: float | None = None
    """Neither lets an episode with no reward through."""
    min_steps: int | None = None
    max_steps: int | None = None
    min_cost: float | None = None
    max_cost: float | None = None
    reason: str | None = None
    """The empty one stands for none."""
    facet: tuple[str, str] | None = None
    """A name and a value, which is `NO_VALUE` for tasks that lack the facet."""
    has_outcome: bool | None = None
    exposed: bool | None = None
    unpriced: bool | None = None
    parent: str | None = None
    step: int | None = None
    flagged: bool | None = None
    order: Order = "started"
    descending: bool = True
    """Episodes with no reward, cost or reason come last either way."""


class Listings:
    def __init__(self, database: Database) -> None:
        self._read = database.read

    async def page(
        self, wanted: Mapping[str, Sequence[str]], limit: int | None, offset: int, listing: Listing
    ) -> EpisodePage:
        """`wanted` gives, for some columns, the values that they may have."""
        if listing.order not in _ORDERS:
            raise InputError(f"no order {listing.order!r}. {suggest(listing.order, get_args(Order))}")
        tests, values = _tests(wanted, listing)
        if not listing.replaced and (replaced := await self.replaced(wanted)):
            tests.append(f"rowid NOT {ANY_OF}")
            values.append(json.dumps(replaced))
        source = f"FROM episodes WHERE {' AND '.join(tests) or 1}"
        order = f"{_ORDERS[listing.order]} {'DESC' if listing.descending else 'ASC'}"
        if listing.order != "started":
            order += " NULLS LAST, rowid DESC"
        # Only row numbers are sorted, as whole rows are large.
        chosen = f"SELECT rowid {source} ORDER BY {order} LIMIT ? OFFSET ?"
        sql = f"SELECT {SUMMARY} FROM episodes WHERE rowid IN ({chosen}) ORDER BY {order}"
        rows = await self._read(sql, *values, *page_bounds(limit, offset))
        total = (await self._read(f"SELECT count(*) {source}", *values))[0][0]
        end = offset + len(rows)
        episodes = [EpisodeSummary(**summary_fields(row)) for row in rows]
        return EpisodePage(episodes=episodes, total=total, next_offset=end if end < total else None)

    async def runs(self, name: str | None = None) -> list[RunCard]:
        """All, or the one of that name. The one most recently worked on comes first."""
        test, values = ("run IS NOT NULL", []) if name is None else ("run = ?", [printable(name)])
        repeats = (
            "SELECT count(*) - 1 AS repeats FROM episodes WHERE run = runs.name AND sample IS NOT NULL "
            "GROUP BY task, sample HAVING repeats"
        )
        runs = (
            "SELECT run AS name, min(started) AS started, max(coalesce(ended, started)) AS updated, "
            f"count(*) AS episodes FROM episodes INDEXED BY run_progress WHERE {test} GROUP BY run"
        )
        flagged = (
            "SELECT count(*) FROM episodes INDEXED BY flagged_episodes WHERE flagged AND run = runs.name"
        )
        sql = (
            f"SELECT *, (SELECT ifnull(sum(repeats), 0) FROM ({repeats})) AS replaced, "
            f"({flagged}) AS flagged FROM ({runs}) AS runs ORDER BY updated DESC"
        )
        return [RunCard(**dict(row)) for row in await self._read(sql, *values)]

    async def results(self, run: str) -> list[Result]:
        """Oldest first."""
        results, as_results = list[Result](), _result_maker()
        with paused_collector():
            async for rows in self._batches(f"{_USUAL_RESULT}, {_HAS_RARE}", run):
                if any(map(itemgetter(-1), rows)):
                    break
                results += as_results(rows, _USUAL)
            after = (results[-1].started, results[-1].episode) if results else _BEFORE_ALL
            async for rows in self._batches(_RESULT, run, after):
                results += as_results(rows, Result._fields)
        return results

    async def task_results(self, run: str, tasks: Sequence[str]) -> list[Result]:
        """Oldest first."""
        sql = (
            f"SELECT {_RESULT} FROM episodes INDEXED BY episodes_by_task "
            f"WHERE task {ANY_OF} AND run = ? ORDER BY started, episode"
        )
        rows = await self._read(sql, json.dumps(list(tasks)), printable(run))
        return _result_maker()(rows, Result._fields) if rows else []

    async def summaries(self, run: str) -> AsyncIterator[list[EpisodeSummary]]:
        """Oldest first, a batch at a time, as a long run's do not fit in memory."""
        async for rows in self._batches(SUMMARY, run):
            yield [EpisodeSummary(**summary_fields(row)) for row in rows]

    async def files(self, run: str, name: str, episodes: Sequence[str] | None = None) -> dict[str, bytes]:
        """The file of that name, for each of the run's episodes, or of the given ones, that has one."""
        if episodes is None:
            test, value = "IN (SELECT episode FROM episodes WHERE run = ?)", printable(run)
        else:
            test, value = ANY_OF, json.dumps(episodes)
        sql = f"SELECT episode, data FROM files WHERE episode {test} AND name = ?"
        return {episode: bytes(data) for episode, data in await self._read(sql, value, name)}

    async def _batches(
        self, columns: str, run: str, last: tuple[float, str] = _BEFORE_ALL
    ) -> AsyncIterator[list[sqlite3.Row]]:
        """Agents are served in between."""
        sql = (
            f"SELECT {columns} FROM episodes INDEXED BY run_results "
            "WHERE run = ? AND (started, episode) > (?, ?) ORDER BY started, episode LIMIT ?"
        )
        while rows := await self._read(sql, printable(run), *last, _ROWS_PER_READ):
            yield rows
            last = rows[-1]["started"], rows[-1]["episode"]

    async def replaced(self, wanted: Mapping[str, Sequence[str]]) -> list[int]:
        """The row numbers of attempts that do not stand."""
        tests, values = _tests({name: wanted[name] for name in ("run", "task") if name in wanted}, Listing())
        where = " AND ".join(["run IS NOT NULL AND sample IS NOT NULL", *tests])
        repeated = (
            f"SELECT run, task, sample FROM episodes WHERE {where} GROUP BY 1, 2, 3 HAVING count(*) > 1"
        )
        sql = (
            f"SELECT run, task, sample, episodes.rowid, episode, status, reason FROM ({repeated}) "
            "CROSS JOIN episodes INDEXED BY run_samples USING (run, task, sample) "
            "WHERE episodes.run IS NOT NULL AND episodes.sample IS NOT NULL ORDER BY started, episode"
        )
        replaced, chosen = [], dict[tuple[str, str, int], tuple[int, Earlier]]()
        with paused_collector():
            for run, task, sample, number, episode, status, reason in await self._read(sql, *values):
                later = number, Earlier(episode, status, reason)
                held = chosen.setdefault((run, task, sample), later)
                if held is not later and replaces(later[1], held[1]):
                    chosen[run, task, sample] = later
                    replaced.append(held[0])
                elif held is not later:
                    replaced.append(number)
        return replaced


@contextmanager
def paused_collector() -> Iterator[None]:
    """Python's search for cycles would go over a long run's results again and again, and they have none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def summary_fields(row: sqlite3.Row) -> dict[str, Any]:
    return {**dict(row), **{name: json.loads(row[name]) for name in ("facets", "info", "notes")}}


def page_bounds(limit: int | None, offset: int) -> tuple[int, int]:
    if not (0 <= offset < 2**63 and 0 <= (limit or 0) < 2**63):
        raise InputError("limit and offset must not be negative, and must fit in 63 bits")
    return -1 if limit is None else limit, offset


def _tests(wanted: Mapping[str, Sequence[str]], listing: Listing) -> tuple[list[str], list[object]]:
    if any(abs(number or 0) >= 2**63 for number in (listing.step, listing.min_steps, listing.max_steps)):
        raise InputError("a step, or a number of steps, must fit in 63 bits")
    tests = [f"{column} IN ({', '.join('?' * len(values))})" for column, values in wanted.items()]
    values: list[object] = [printable(value) for allowed in wanted.values() for value in allowed]
    for test, value in {
        "reward >= ?": listing.min_reward,
        "reward <= ?": listing.max_reward,
        f"{_STEPS} >= ?": listing.min_steps,
        f"{_STEPS} <= ?": listing.max_steps,
        "cost >= ?": listing.min_cost,
        "cost <= ?": listing.max_cost,
        "ifnull(reason, '') = ?": listing.reason,
        "exposed = ?": listing.exposed,
        "unpriced = ?": listing.unpriced,
        "parent = ?": listing.parent,
        "step = ?": listing.step,
        "flagged = ?": listing.flagged,
    }.items():
        if value is not None:
            tests.append(test)
            values.append(printable(value) if isinstance(value, str) else value)
    if listing.has_outcome is not None:
        tests.append(f"{HAS_OUTCOME} = ?")
        values.append(listing.has_outcome)
    if listing.facet:
        name, value = map(printable, listing.facet)
        own = "SELECT 1 FROM json_each(facets) AS facet, json_each(facet.value) AS own WHERE facet.key = ?"
        tests.append(f"NOT EXISTS ({own})" if value == NO_VALUE else f"EXISTS ({own} AND own.value = ?)")
        values += [name] if value == NO_VALUE else [name, value]
    return tests, values


def _result_maker() -> Callable[[Sequence[sqlite3.Row], Sequence[str]], list[Result]]:
    """It works a column at a time, with no Python step for a row. Equal texts and facets are one object."""
    texts: dict[str, str] = {}
    read_facets = cache(facets_of)
    make = partial(tuple.__new__, Result)

    def as_results(rows: Sequence[sqlite3.Row], names: Sequence[str]) -> list[Result]:
        columns: dict[str, Any] = {
            name: [Result._field_defaults.get(name)] * len(rows) for name in Result._fields
        }
        columns.update(zip(names, zip(*rows, strict=True), strict=False))
        for name in ("status", "reason", "agent"):
            columns[name] = map(texts.setdefault, columns[name], columns[name])
        columns["facets"] = map(read_facets, columns["facets"])
        return list(map(make, zip(*columns.values(), strict=True)))

    return as_results


def facets_of(text: str) -> dict[str, tuple[str, ...]]:
    return {name: tuple(values) for name, values in json.loads(text).items()}
