"""Two runs compared, as by `taskbay report`. Only their rewards are read whole, for speed."""

from collections.abc import Mapping
from math import fsum
from typing import NamedTuple

from anyio import to_thread

from taskbay.bay import Bay
from taskbay.episodes.attempts import standing
from taskbay.episodes.views import Result
from taskbay.model import NotFoundError, suggest
from taskbay.runs.reports.summary import Comparison, compared
from taskbay.surfaces.explorer.figures import by_task
from taskbay.surfaces.explorer.pages import Address, Page
from taskbay.surfaces.explorer.run_pages import titles

_TASKS = 50
_Rewards = Mapping[str, list[float]]


class Pair(NamedTuple):
    task: str
    gain: float
    samples: tuple[list[Result], list[Result]]

    @property
    def episodes(self) -> tuple[str, str]:
        """Those that show it best: the worse run's lowest, and the better run's highest."""
        old, new = ({r.episode: r.reward for r in run if r.reward is not None} for run in self.samples)
        pick_old, pick_new = (min, max) if self.gain > 0 else (max, min) if self.gain else (max, max)
        return pick_old(old, key=old.__getitem__), pick_new(new, key=new.__getitem__)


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
    gains = await to_thread.run_sync(_gains, before, after)
    comparison, tasks = await to_thread.run_sync(_compared, gains, show)
    shown, pager = here.page_of(tasks, _TASKS)
    # With no row to show, one task still tells where the runs' tasks came from.
    read = shown or list(gains)[:1]
    old, new = [by_task(standing(await bay.run_results(name, read))) for name in runs]
    pairs = [Pair(task, gains[task], (old[task], new[task])) for task in shown]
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


def _gains(before: _Rewards, after: _Rewards) -> dict[str, float]:
    """As `Outcomes.gains`."""
    return {
        task: 0 if old == new else round(fsum(new) / len(new) - fsum(old) / len(old), 12)
        for task, old in before.items()
        if (new := after.get(task))
    }


def _compared(gains: Mapping[str, float], show: str) -> tuple[Comparison, list[str]]:
    """With the tasks to `show`, the greatest loss first. The better ones have the greatest gain first."""
    if show == "better":
        tasks = [task for task, gain in gains.items() if gain > 0]
    elif show == "worse":
        tasks = [task for task, gain in gains.items() if gain < 0]
    else:
        tasks = [task for task, gain in gains.items() if gain or show == "all"]
    tasks.sort(key=gains.__getitem__, reverse=show == "better")
    return compared(gains), tasks
