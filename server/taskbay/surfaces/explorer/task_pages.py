"""The pages that find a task, and those that show one, a tab to a page."""

import random
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from starlette.responses import RedirectResponse, Response

from taskbay.bay import Bay
from taskbay.catalog.views import FacetCounts, Hits
from taskbay.episodes.listings import Listing
from taskbay.model import InputError, NotFoundError, TaskbayError
from taskbay.surfaces.explorer.charts import Cell, treemap
from taskbay.surfaces.explorer.pages import Address, Page, url

_PAGE_SIZE = 25
_FACET_VALUES = 60
_RECENT_EPISODES = 6
_EPISODES = 50
_STANDING = Listing(replaced=False, other_sources=False)


@dataclass(frozen=True)
class Search:
    words: str
    taskset: str | None
    filters: dict[str, list[str]]
    without: dict[str, list[str]]

    @classmethod
    def asked(cls, here: Address) -> "Search":
        words, taskset = here.query.get("q", "").strip(), here.query.get("taskset") or None
        return cls(words, taskset, here.prefixed("f."), here.prefixed("not."))

    @property
    def narrows(self) -> bool:
        return bool(self.words or self.filters or self.without)

    async def hits(self, bay: Bay, limit: int = 0, offset: int = 0, values: int = _FACET_VALUES) -> Hits:
        return await bay.search_tasks(
            self.words,
            self.taskset,
            self.filters,
            limit,
            str(offset),
            facet_values=values,
            without=self.without,
        )

    async def count(self, bay: Bay) -> int:
        return (await self.hits(bay, values=0)).total

    def address(self) -> str:
        filters = {f"f.{facet}": values for facet, values in self.filters.items()}
        without = {f"not.{facet}": values for facet, values in self.without.items()}
        return url("/tasks", taskset=self.taskset, q=self.words or None, **filters, **without)

    async def treemap(
        self, bay: Bay, facet: str, counts: Mapping[str, int], most: int, aspect: float
    ) -> list[tuple[Cell, str]]:
        """Each cell with its address. A task may have many values or none, so the rest are searched for."""
        shown = dict(Counter(counts).most_common(most))
        others = replace(self, without={**self.without, facet: [*self.without.get(facet, ()), *shown]})
        cells = []
        for cell in treemap(shown, await others.count(bay), aspect=aspect):
            search = (
                others if cell.value is None else replace(self, filters={**self.filters, facet: [cell.value]})
            )
            cells.append((cell, search.address()))
        return cells


async def tasksets(bay: Bay, here: Address) -> Page:
    views, tiles = (await bay.list_tasksets()).tasksets, []
    for view in views:
        facet, search = _main_facet(view.facets, view.count), Search("", view.name, {}, {})
        cells = await search.treemap(bay, facet, view.facets[facet], 11, 2.0) if facet else []
        tiles.append((view, facet, cells))
    recent = await bay.list_episodes(limit=_RECENT_EPISODES, listing=_STANDING)
    total = sum(view.count for view in views)
    return Page("tasksets", tiles=tiles, total=total, recent=recent, is_demo=bay.is_demo)


async def tasks(bay: Bay, here: Address) -> Page:
    search = Search.asked(here)
    hits = await search.hits(bay, _PAGE_SIZE, here.offset)
    facets = dict(hits.facets)
    for facet, chosen in search.filters.items():
        # A facet's values are alternatives, so its own filter must not hide the others.
        other_filters = {name: values for name, values in search.filters.items() if name != facet}
        counts = (await replace(search, filters=other_filters).hits(bay)).facets.get(facet, {})
        narrowed = hits.facets.get(facet, {})
        facets[facet] = counts | {value: narrowed.get(value, 0) for value in chosen if value not in counts}
    mappable = {
        facet: counts
        for facet, counts in hits.facets.items()
        if len(counts) > 1 and facet not in search.filters
    }
    mapped = here.query["by"] if here.query.get("by") in mappable else _main_facet(mappable, hits.total)
    totals = {}
    for name in bay.taskset_names:
        with suppress(InputError):  # It lacks a facet that is filtered by.
            totals[name] = await replace(search, taskset=name).count(bay)
    context = {
        "search": search,
        "hits": hits,
        "facets": facets,
        "mappable": mappable,
        "mapped": mapped,
        "cells": await search.treemap(bay, mapped, mappable[mapped], 28, 3.0) if mapped else [],
        "tasksets": {name: totals.get(name) for name in bay.taskset_names},
        "pager": here.pager(hits.tasks, hits.total, _PAGE_SIZE),
    }
    return Page("tasks", **context)


async def random_task(bay: Bay, here: Address) -> Response:
    """Through search, since `Bay.random_task` takes no words."""
    search = Search.asked(here)
    total = await search.count(bay)
    for card in (await search.hits(bay, 1, random.randrange(total or 1))).tasks:
        return RedirectResponse(url("/task", ref=card.ref), 303)
    raise NotFoundError("no task matches, so there is none to pick")


def _main_facet(facets: FacetCounts, total: int) -> str | None:
    """The first that most tasks have and that tells them apart. Adapters put their main one first."""
    return max(facets, key=lambda f: (len(facets[f]) > 1, 2 * sum(facets[f].values()) >= total), default=None)


async def overview(bay: Bay, here: Address) -> Page:
    ref = here.required("ref")
    return await tab(
        bay, here, "overview", grading=await bay.get_grading(ref), verdicts=await bay.task_verdicts(ref)
    )


async def task_episodes(bay: Bay, here: Address) -> Page:
    page = await bay.list_episodes(
        here.required("ref"), limit=_EPISODES, offset=here.offset, listing=_STANDING
    )
    pager = here.pager(page.episodes, page.total, _EPISODES)
    return await tab(bay, here, "episodes", episodes=page.episodes, pager=pager)


async def tab(bay: Bay, here: Address, template: str, **context: object) -> Page:
    task = await bay.get_task(here.required("ref"))
    try:
        table_count = (await bay.list_tables(task.ref, limit=0)).total
    except TaskbayError:  # The tab stays, and tells what is wrong with the database.
        table_count = None
    episode_count = (await bay.list_episodes(task.ref, limit=0, listing=_STANDING)).total
    context.update(task=task, table_count=table_count, episode_count=episode_count)
    return Page("task", content=template, taskset=task.ref.partition("/")[0], **context)
