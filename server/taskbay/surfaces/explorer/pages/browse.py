"""Finding a task: the task sets, search with facets, and a random pick."""

import random
from dataclasses import dataclass

from starlette.datastructures import QueryParams
from starlette.responses import RedirectResponse, Response

from taskbay.bay import Bay
from taskbay.catalog.views import FacetCounts, Hits
from taskbay.model import NotFoundError
from taskbay.surfaces.explorer.addresses import Pager, number, url
from taskbay.surfaces.explorer.rendering import Page

_PAGE_SIZE = 25
_FACET_VALUES = 60
_RECENT_EPISODES = 6


@dataclass(frozen=True)
class Search:
    words: str
    taskset: str | None
    filters: dict[str, list[str]]

    @classmethod
    def read(cls, query: QueryParams) -> "Search":
        filters = {name.removeprefix("f."): query.getlist(name) for name in query if name.startswith("f.")}
        return cls(query.get("q", "").strip(), query.get("taskset") or None, filters)

    async def hits(self, bay: Bay, limit: int = 0, offset: int = 0, *, ignoring: str | None = None) -> Hits:
        filters = {facet: values for facet, values in self.filters.items() if facet != ignoring}
        return await bay.search_tasks(
            self.words, self.taskset, filters, limit, str(offset), facet_values=_FACET_VALUES
        )


async def tasksets(bay: Bay, query: QueryParams) -> Page:
    views = (await bay.list_tasksets()).tasksets
    tiles = [(view, _main_facet(view.facets, view.count)) for view in views]
    recent = await bay.list_episodes(limit=_RECENT_EPISODES)
    total = sum(view.count for view in views)
    return Page("tasksets", {"tiles": tiles, "total": total, "recent": recent, "is_demo": bay.is_demo})


async def tasks(bay: Bay, query: QueryParams) -> Page:
    search, offset = Search.read(query), number(query)
    hits = await search.hits(bay, _PAGE_SIZE, offset)
    facets = dict(hits.facets)
    for facet, chosen in search.filters.items():
        # A facet's values are alternatives, so its own filter must not hide the others.
        counts = (await search.hits(bay, ignoring=facet)).facets.get(facet, {})
        narrowed = hits.facets.get(facet, {})
        facets[facet] = counts | {value: narrowed.get(value, 0) for value in chosen if value not in counts}
    mappable = {
        facet: counts
        for facet, counts in hits.facets.items()
        if len(counts) > 1 and facet not in search.filters
    }
    context = {
        "search": search,
        "hits": hits,
        "facets": facets,
        "mappable": mappable,
        "mapped": query["by"] if query.get("by") in mappable else _main_facet(mappable, hits.total),
        "tasksets": await _taskset_counts(bay, search.words),
        "pager": Pager(offset, len(hits.tasks), hits.total, _PAGE_SIZE),
    }
    return Page("tasks", context)


async def random_task(bay: Bay, query: QueryParams) -> Response:
    """Through search, since `Bay.random_task` takes no words."""
    search = Search.read(query)
    total = (await search.hits(bay)).total
    for card in (await search.hits(bay, 1, random.randrange(total or 1))).tasks:
        return RedirectResponse(url("/task", ref=card.ref), 303)
    raise NotFoundError("no task matches, so there is none to pick")


async def _taskset_counts(bay: Bay, words: str) -> dict[str, int]:
    return {
        name: (await bay.search_tasks(words, name, limit=0, facet_values=0)).total
        for name in bay.taskset_names
    }


def _main_facet(facets: FacetCounts, total: int) -> str | None:
    """The first that most tasks have and that tells them apart. Adapters put their main one first."""
    return max(facets, key=lambda f: (len(facets[f]) > 1, 2 * sum(facets[f].values()) >= total), default=None)
