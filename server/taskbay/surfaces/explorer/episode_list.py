"""The list of episodes, with its filters and orders."""

import math
from dataclasses import replace
from typing import get_args

from taskbay.bay import Bay
from taskbay.episodes.listings import Listing, Order
from taskbay.episodes.views import Status
from taskbay.runs.batches import FULL_REWARD
from taskbay.surfaces.explorer.figures import QUICK_EPISODES
from taskbay.surfaces.explorer.pages import Address, Page

_EPISODES = 50
# The least and the most reward of each.
_SCORES = {
    "scored": (-math.inf, math.inf),
    "passed": (FULL_REWARD, math.inf),
    "partial": (math.nextafter(0, 1), math.nextafter(FULL_REWARD, 0)),
    "zero": (0, 0),
}
_OUTCOMES = ("all", *_SCORES, "unscored", "finished", "unfinished")
_FLAGS = ("flagged", "exposed", "unpriced")


async def listing(bay: Bay, here: Address) -> Page:
    task, run = here.query.get("task") or None, here.query.get("run") or None
    status = here.choice("status", ("", *get_args(Status))) or None
    outcome, wanted = here.choice("outcome", _OUTCOMES), _asked(here)
    if outcome in _SCORES:
        least, most = _SCORES[outcome]
        least = least if wanted.min_reward is None else max(least, wanted.min_reward)
        most = most if wanted.max_reward is None else min(most, wanted.max_reward)
        wanted = replace(wanted, min_reward=least, max_reward=most)
    elif outcome == "unscored":
        wanted, status = replace(wanted, has_outcome=True), "unscored"
    elif outcome != "all":
        wanted = replace(wanted, has_outcome=outcome == "finished")
    page = await bay.list_episodes(task, status, run, _EPISODES, here.offset, wanted)
    context = {
        "episodes": page.episodes,
        "chosen": outcome,
        "outcomes": _OUTCOMES,
        "statuses": get_args(Status),
        "orders": get_args(Order),
        "listing": wanted,
        "is_live": not here.offset and (page.total <= QUICK_EPISODES or not run),
        "pager": here.pager(page.episodes, page.total, _EPISODES),
    }
    return Page("episodes", **context)


def _asked(here: Address) -> Listing:
    flagged, exposed, unpriced = (True if here.query.get(name) else None for name in _FLAGS)
    return Listing(
        replaced=bool(here.query.get("replaced")),
        other_sources=bool(here.query.get("run") or here.query.get("other_sources")),
        min_reward=here.number("min_reward", float),
        max_reward=here.number("max_reward", float),
        min_steps=here.number("min_steps", int),
        max_steps=here.number("max_steps", int),
        min_cost=here.number("min_cost", float),
        max_cost=here.number("max_cost", float),
        step=here.number("step", int),
        reason=here.query.get("reason"),
        parent=here.query.get("parent") or None,
        facet=here.facet,
        flagged=flagged,
        exposed=exposed,
        unpriced=unpriced,
        order=here.choice("order", get_args(Order)),
        descending=not here.query.get("ascending"),
    )
