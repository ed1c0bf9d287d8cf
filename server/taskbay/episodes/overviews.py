"""A run summed up by the store, which is several times faster than reading its results."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from taskbay.episodes.database import Database
from taskbay.episodes.listings import ANY_OF, HAS_OUTCOME, Listings, facets_of, paused_collector
from taskbay.episodes.views import Usage
from taskbay.llm.recording import TOKEN_COUNTS
from taskbay.model import printable

_ATTEMPTS = "FROM episodes INDEXED BY run_results WHERE run = ?"
_STANDING = f"{_ATTEMPTS} AND rowid NOT {ANY_OF}"
_JUDGED = "(judge_prompt_tokens OR judge_cost IS NOT NULL)"
_UNUSED = Usage(prompt_tokens=0, completion_tokens=0, cached_tokens=0, cost=None, unpriced=0)


class Totals(NamedTuple):
    """All that a summary is worked out from."""

    rewards: Mapping[str, Sequence[float]]
    """By task, of those that have any."""
    unscored: Sequence[tuple[str, str | None]]
    """The task and the reason of each."""
    unfinished: int = 0
    exposed: int = 0
    flagged: int = 0
    usage: Usage = _UNUSED
    judge: Usage = _UNUSED


class Columns(NamedTuple):
    """Of the attempts that stand, oldest first."""

    episode: Sequence[str] = ()
    task: Sequence[str] = ()
    reward: Sequence[float | None] = ()
    ended: Sequence[float | None] = ()
    step: Sequence[int | None] = ()


class Overview(NamedTuple):
    totals: Totals
    standing: Columns
    zero_reasons: list[tuple[str, int]]
    """Why episodes scored 0, and how many: the commonest first."""
    agent: str | None


class Alike(NamedTuple):
    """The attempts that stand and have the same facets."""

    facets: Mapping[str, tuple[str, ...]]
    outcomes: list[tuple[str, float | None]]
    """The task and the reward of each."""
    unfinished: list[str]
    """Their tasks."""


class Overviews:
    def __init__(self, database: Database, listings: Listings) -> None:
        self._read = database.read
        self._listings = listings

    async def overview(self, run: str) -> Overview:
        values = await self._values(run)
        with paused_collector():
            sql = f"SELECT {', '.join(Columns._fields)} {_STANDING} ORDER BY started, episode"
            standing = Columns(*zip(*await self._read(sql, *values), strict=True))
            rewards = rewards_by_task(zip(standing.task, standing.reward, strict=True))
            sql = f"SELECT task, reason, {HAS_OUTCOME} {_STANDING} AND reward IS NULL"
            rows = await self._read(sql, *values)
            unscored = [(task, reason) for task, reason, has_outcome in rows if has_outcome]
        sql = (
            f"SELECT ifnull(sum(exposed), 0), ifnull(sum(flagged), 0) {_STANDING} "
            f"AND (exposed OR flagged) AND {HAS_OUTCOME}"
        )
        ((exposed, flagged),) = await self._read(sql, *values)
        totals = Totals(
            rewards, unscored, len(rows) - len(unscored), exposed, flagged, *await self.usage(run)
        )
        sql = f"SELECT ifnull(reason, ''), count(*) {_STANDING} AND reward = 0 GROUP BY 1 ORDER BY 2 DESC, 1"
        zero_reasons = [(reason, count) for reason, count in await self._read(sql, *values)]
        sql = f"SELECT agent {_ATTEMPTS} AND agent != '' ORDER BY started LIMIT 1"
        agents = await self._read(sql, printable(run))
        return Overview(totals, standing, zero_reasons, agents[0][0] if agents else None)

    async def by_facets(self, run: str) -> list[Alike]:
        sql, values = f"SELECT facets, task, reward, {HAS_OUTCOME} {_STANDING}", await self._values(run)
        groups: dict[str, Alike] = {}
        with paused_collector():
            for facets, task, reward, has_outcome in await self._read(sql, *values):
                if facets not in groups:
                    groups[facets] = Alike(facets_of(facets), [], [])
                if has_outcome:
                    groups[facets].outcomes.append((task, reward))
                else:
                    groups[facets].unfinished.append(task)
        return list(groups.values())

    async def rewards(self, run: str) -> dict[str, list[float]]:
        """By task, of the attempts that stand."""
        values = await self._values(run)
        with paused_collector():
            return rewards_by_task(await self._read(f"SELECT task, reward {_STANDING}", *values))

    async def usage(self, run: str) -> tuple[Usage, Usage]:
        """Of its agent's model and of its judge, over every attempt."""
        usages = []
        for prefix, unpriced, test in [("", "unpriced", "1"), ("judge_", "judge_cost IS NULL", _JUDGED)]:
            tokens = ", ".join(f"total({prefix}{name}) AS {name}" for name in TOKEN_COUNTS)
            sql = f"SELECT {tokens}, sum({prefix}cost) AS cost, total({unpriced}) AS unpriced {_ATTEMPTS}"
            usages.append(Usage(**(await self._read(f"{sql} AND {test}", printable(run)))[0]))
        return usages[0], usages[1]

    async def _values(self, run: str) -> tuple[str, str]:
        """For `_STANDING`."""
        return printable(run), json.dumps(await self._listings.replaced({"run": [run]}))


def rewards_by_task(outcomes: Iterable[Iterable[Any]]) -> dict[str, list[float]]:
    """From pairs of a task and a reward or None."""
    rewards = defaultdict(list)
    for task, reward in outcomes:
        if reward is not None:
            rewards[task].append(reward)
    rewards.default_factory = None
    return rewards
