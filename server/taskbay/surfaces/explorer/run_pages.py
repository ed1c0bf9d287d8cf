"""The list of runs, and one run's figures. They are those of `taskbay report`."""

import math
from collections import Counter
from collections.abc import Iterable

from anyio import to_thread

from taskbay.bay import Bay
from taskbay.episodes.listings import NO_VALUE
from taskbay.episodes.views import Result
from taskbay.surfaces.explorer import episode_facts
from taskbay.surfaces.explorer.figures import QUICK_EPISODES, Figures, Runs
from taskbay.surfaces.explorer.pages import Address, Page

_RUNS = 25
_TASKS = 50
_FACET_VALUES = 50
_LATEST = 8
_GROUPS = ("finished", "always", "sometimes", "never", "unscored", "unfinished")


class RunPages:
    def __init__(self, bay: Bay) -> None:
        self._runs = Runs(bay)

    async def listing(self, bay: Bay, here: Address) -> Page:
        cards = await bay.list_runs()
        shown, pager = here.page_of(cards, _RUNS)
        rows, room = [], QUICK_EPISODES
        for card in shown:
            size = 0 if self._runs.is_at_hand(card) else card.episodes
            headline = None
            if size <= room:
                headline, room = await self._runs.headline(card), room - size
            rows.append((card, headline))
        return Page("runs", rows=rows, pager=pager, names=[card.name for card in cards])

    async def run(self, bay: Bay, here: Address) -> Page:
        figures = await self._asked(bay, here)
        standing = sorted(figures.outcomes.standing[-_LATEST:], key=lambda result: -result.started)
        latest = [await bay.view_episode(result.episode) for result in standing]
        played = next((view for view in latest if "settings" in view.notes), None)
        settings = episode_facts.settings(played, sample=0) if played else {}
        return Page("run", content="overview", figures=figures, latest=latest, settings=settings)

    async def facets(self, bay: Bay, here: Address) -> Page:
        figures = await self._asked(bay, here)
        names = await to_thread.run_sync(lambda: figures.facets)
        facet = here.query["by"] if here.query.get("by") in names else next(iter(names), None)
        groups, pager = here.page_of(
            await to_thread.run_sync(figures.split, facet) if facet else [], _FACET_VALUES
        )
        return Page("run", content="facets", figures=figures, facet=facet, groups=groups, pager=pager)

    async def tasks(self, bay: Bay, here: Address) -> Page:
        figures = await self._asked(bay, here)
        show, order = here.choice("show", _GROUPS), here.choice("order", ("played", "worst", "best"))
        groups, tasks = await to_thread.run_sync(_table, figures, here, show, order)
        shown, pager = here.page_of(tasks, _TASKS)
        named = await titles(bay, (figures.samples[task][-1] for task in shown))
        context = {"groups": groups, "show": show, "order": order, "titles": named, "pager": pager}
        return Page("run", content="tasks", figures=figures, **context)

    async def _asked(self, bay: Bay, here: Address) -> Figures:
        return await self._runs.named(here.required("name"), await bay.list_runs())


def _table(figures: Figures, here: Address, show: str, order: str) -> tuple[dict[str, int], list[str]]:
    """How many tasks each group has, and those of the group `show`."""
    groups = figures.groups
    if here.facet:
        name, value = here.facet
        having = {r.task for r in figures.outcomes.standing if value in (r.facets.get(name) or [NO_VALUE])}
        groups = {group: tasks & having for group, tasks in groups.items()}
    if least := here.number("min_scored", int):
        counts = Counter(result.task for result in figures.scored)
        having = {task for task, count in counts.items() if count >= least}
        groups = {group: tasks & having for group, tasks in groups.items()}
    tasks = [task for task in figures.samples if task in groups[show]]
    if order != "played":
        sign = 1 if order == "worst" else -1
        tasks.sort(key=lambda task: math.inf if (mean := figures.mean_of(task)) is None else sign * mean)
    return {group: len(members) for group, members in groups.items()}, tasks


async def titles(bay: Bay, results: Iterable[Result]) -> dict[str, str | None]:
    """By task. None if its ref names another question here, or none."""
    return {result.task: await episode_facts.title(bay, result.episode, result.task) for result in results}
