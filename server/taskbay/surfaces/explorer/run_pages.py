"""The list of runs, and one run's figures. They are those of `taskbay report`."""

import math
from collections.abc import Iterable

from anyio import to_thread
from starlette.responses import RedirectResponse, Response

from taskbay.bay import Bay
from taskbay.episodes.attempts import standing
from taskbay.episodes.views import Result
from taskbay.runs.reports.summary import by_task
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

    async def run(self, bay: Bay, here: Address) -> Page | Response:
        if "by" in here.query:
            return RedirectResponse(here.but("/run/facets"), 303)
        figures = await self._runs.named(here.required("name"))
        latest = [await bay.view_episode(each) for each in reversed(figures.standing.episode[-_LATEST:])]
        played = next((view for view in latest if "settings" in view.notes), None)
        settings = episode_facts.settings(played, sample=0) if played else {}
        return Page("run", content="overview", figures=figures, latest=latest, settings=settings)

    async def facets(self, bay: Bay, here: Address) -> Page:
        figures = await self._runs.named(here.required("name"))
        facets = await self._runs.facets(figures)
        names = facets.names
        facet = here.query["by"] if here.query.get("by") in names else next(iter(names), None)
        groups, pager = here.page_of(
            await to_thread.run_sync(facets.split, facet) if facet else [], _FACET_VALUES
        )
        return Page(
            "run", content="facets", figures=figures, names=names, facet=facet, groups=groups, pager=pager
        )

    async def tasks(self, bay: Bay, here: Address) -> Page:
        figures = await self._runs.named(here.required("name"))
        show, order = here.choice("show", _GROUPS), here.choice("order", ("played", "worst", "best"))
        having = None
        if here.facet:
            having = await to_thread.run_sync((await self._runs.facets(figures)).tasks_with, *here.facet)
        least = here.number("min_scored", int)
        groups, tasks = await to_thread.run_sync(_table, figures, having, least, show, order)
        shown, pager = here.page_of(tasks, _TASKS)
        samples = by_task(standing(await bay.run_results(figures.card.name, shown)))
        context = {
            "groups": groups,
            "show": show,
            "order": order,
            "samples": samples,
            "titles": await titles(bay, (samples[task][-1] for task in shown if task in samples)),
            "pager": pager,
        }
        return Page("run", content="tasks", figures=figures, **context)


def _table(
    figures: Figures, having: set[str] | None, least_scored: int | None, show: str, order: str
) -> tuple[dict[str, int], list[str]]:
    """How many tasks each group has, and those of the group `show`."""
    groups = figures.groups
    if having is not None:
        groups = {group: tasks & having for group, tasks in groups.items()}
    if least_scored:
        sampled = {task for task, rewards in figures.totals.rewards.items() if len(rewards) >= least_scored}
        groups = {group: tasks & sampled for group, tasks in groups.items()}
    tasks = [task for task in dict.fromkeys(figures.standing.task) if task in groups[show]]
    if order != "played":
        sign = 1 if order == "worst" else -1
        tasks.sort(key=lambda task: math.inf if (mean := figures.mean_of(task)) is None else sign * mean)
    return {group: len(members) for group, members in groups.items()}, tasks


async def titles(bay: Bay, results: Iterable[Result]) -> dict[str, str | None]:
    """By task. None if its ref names another question here, or none."""
    return {result.task: await episode_facts.title(bay, result.episode, result.task) for result in results}
