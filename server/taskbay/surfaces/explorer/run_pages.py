"""The list of runs, and one run's figures. They are those of `taskbay report`."""

from contextlib import nullcontext
from dataclasses import dataclass, field

from anyio import Lock, to_thread
from cachetools import LRUCache

from taskbay.bay import Bay
from taskbay.episodes.views import RunCard
from taskbay.model import NotFoundError, suggest
from taskbay.runs.reports.summary import Outcomes, Summary
from taskbay.surfaces.explorer.charts import Plot, plot
from taskbay.surfaces.explorer.pages import Address, Page

_RUNS = 25
_KEPT_REPORTS = 200
# What a page may read in passing: for the list, or for each update of a live run.
_QUICK_EPISODES = 10_000


@dataclass(frozen=True)
class Report:
    summary: Summary
    agent: str | None
    plot: Plot | None
    facets: list[str]
    """Those that tell the run's tasks apart."""
    splits: dict[str, list[tuple[str, Summary]]] = field(default_factory=dict)
    """For each facet that has been asked for, its values: those with the most tasks first."""


class RunPages:
    """Keeps the reports that it has made, each until its run changes, and the outcomes that it read last."""

    def __init__(self) -> None:
        self._reports: LRUCache[str, tuple[RunCard, Report]] = LRUCache(_KEPT_REPORTS)
        self._last_read: tuple[RunCard, Outcomes] | None = None
        self._long_read = Lock()

    async def listing(self, bay: Bay, here: Address) -> Page:
        cards = await bay.list_runs()
        rows, room = [], _QUICK_EPISODES
        for card in cards[here.offset : here.offset + _RUNS]:
            report = self._kept(card)
            if report is None and card.episodes <= room:
                report, room = await self._report(bay, card), room - card.episodes
            rows.append((card, report))
        return Page("runs", rows=rows, pager=here.pager(rows, len(cards), _RUNS))

    async def run(self, bay: Bay, here: Address) -> Page:
        name = here.required("name")
        cards = {card.name: card for card in await bay.list_runs()}
        if name not in cards:
            raise NotFoundError(f"no run {name!r}. {suggest(name, cards)}")
        card = cards[name]
        is_quick = card.episodes <= _QUICK_EPISODES
        # One long read at a time, so that a reload waits for the report that is being made.
        async with nullcontext() if is_quick else self._long_read:
            report = self._kept(card) or await self._report(bay, card)
            facet = (
                here.query["by"] if here.query.get("by") in report.facets else next(iter(report.facets), None)
            )
            if facet and facet not in report.splits:
                groups = await to_thread.run_sync((await self._outcomes(bay, card)).by_facet, facet)
                report.splits[facet] = sorted(groups.items(), key=lambda group: -group[1].tasks)
        latest = (await bay.list_episodes(run=name, limit=10)).episodes
        return Page("run", run=card, report=report, facet=facet, latest=latest, is_live=is_quick)

    def _kept(self, card: RunCard) -> Report | None:
        made_of, report = self._reports.get(card.name, (None, None))
        return report if made_of == card else None

    async def _report(self, bay: Bay, card: RunCard) -> Report:
        report = await to_thread.run_sync(_make_report, await self._outcomes(bay, card))
        self._reports[card.name] = card, report
        return report

    async def _outcomes(self, bay: Bay, card: RunCard) -> Outcomes:
        if not (self._last_read and self._last_read[0] == card):
            self._last_read = card, await to_thread.run_sync(Outcomes, await bay.run_results(card.name))
        return self._last_read[1]


def _make_report(outcomes: Outcomes) -> Report:
    by_end = sorted(outcomes.counted, key=lambda result: result.ended or 0)
    rewards = {result.episode: result.reward for result in by_end if result.reward is not None}
    return Report(
        summary=outcomes.summary(),
        agent=next((result.agent for result in by_end if result.agent), None),
        plot=plot(rewards) if rewards else None,
        facets=[name for name, values in outcomes.facets().items() if len(values) > 1],
    )
