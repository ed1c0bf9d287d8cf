"""Two runs compared, as by `taskbay report`. Only their rewards are read whole, for speed."""

from collections.abc import Mapping
from typing import NamedTuple

from anyio import to_thread

from taskbay.bay import Bay
from taskbay.episodes.attempts import standing
from taskbay.episodes.views import Result
from taskbay.model import NotFoundError, suggest
from taskbay.runs.reports.summary import Comparison, by_task, compared, gains, telling_episodes
from taskbay.surfaces.explorer.pages import Address, Page
from taskbay.surfaces.explorer.run_pages import titles

_TASKS = 50


class Pair(NamedTuple):
    task: str
    gain: float
    samples: tuple[list[Result], list[Result]]
    episodes: tuple[str, str]


async def page(bay: Bay, here: Address) -> Page:
    names = [card.name for card in await bay.list_runs()]
    runs = here.query.get("first", ""), here.query.get("second", "")
    if not all(runs):
        return Page("compare", names=names, comparison=None)
    for name in runs:
        if name not in names:
            raise NotFoundError(f"no run {name!r}. {suggest(name, names)}")
    show = here.choice("show", ("flipped", "worse", "better", "all"))
    before, after = [await bay.run_rewards(name) for name in runs]
    gain = await to_thread.run_sync(gains, before, after)
    comparison, tasks = await to_thread.run_sync(_compared, gain, show)
    shown, pager = here.page_of(tasks, _TASKS)
    # With no row to show, one task still tells where the runs' tasks came from.
    read = shown or list(gain)[:1]
    old, new = [by_task(standing(await bay.run_results(name, read))) for name in runs]
    pairs = [
        Pair(task, gain[task], (old[task], new[task]), telling_episodes(old[task], new[task], gain[task]))
        for task in shown
    ]
    origins = [await bay.episode_origin(run[task][-1].episode) for task in read[:1] for run in (old, new)]
    sources = [origin.source for origin in origins if origin.source]
    context = {
        "runs": runs,
        "show": show,
        "pairs": pairs,
        "titles": await titles(bay, (pair.samples[1][-1] for pair in pairs)),
        "sources": sources if len(set(sources)) > 1 else None,
    }
    return Page("compare", names=names, comparison=comparison, pager=pager, **context)


def _compared(gain: Mapping[str, float], show: str) -> tuple[Comparison, list[str]]:
    """With the tasks to `show`, the greatest loss first. The better ones have the greatest gain first."""
    if show == "better":
        tasks = [task for task in gain if gain[task] > 0]
    elif show == "worse":
        tasks = [task for task in gain if gain[task] < 0]
    else:
        tasks = [task for task in gain if gain[task] or show == "all"]
    tasks.sort(key=gain.__getitem__, reverse=show == "better")
    return compared(gain), tasks
