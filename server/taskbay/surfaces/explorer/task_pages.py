"""The pages that find a task, and those that show one, a tab to a page."""

import random
import re

from starlette.responses import RedirectResponse, Response

from taskbay.bay import Bay
from taskbay.catalog.views import FacetCounts, Hits
from taskbay.model import InputError, NotFoundError, TaskbayError
from taskbay.surfaces.explorer.pages import Address, Page, download, url

_PAGE_SIZE = 25
_FACET_VALUES = 60
_RECENT_EPISODES = 6
_FILES = 100
_ROWS = 50
_EPISODES = 50
_WINDOW_FOOTER = re.compile(r"\n\[cut: bytes \d+ to \d+ of \d+; read on with offset=(\d+)\]\Z")


class Search:
    """The search that an address asks for."""

    def __init__(self, bay: Bay, here: Address) -> None:
        self._bay, query = bay, here.query
        self.words = query.get("q", "").strip()
        self.taskset = query.get("taskset") or None
        self.filters = {
            name.removeprefix("f."): query.getlist(name) for name in query if name.startswith("f.")
        }

    async def hits(self, limit: int = 0, offset: int = 0, *, ignoring: str | None = None) -> Hits:
        filters = {facet: values for facet, values in self.filters.items() if facet != ignoring}
        return await self._bay.search_tasks(
            self.words, self.taskset, filters, limit, str(offset), facet_values=_FACET_VALUES
        )


async def tasksets(bay: Bay, here: Address) -> Page:
    views = (await bay.list_tasksets()).tasksets
    tiles = [(view, _main_facet(view.facets, view.count)) for view in views]
    recent = await bay.list_episodes(limit=_RECENT_EPISODES)
    total = sum(view.count for view in views)
    return Page("tasksets", tiles=tiles, total=total, recent=recent, is_demo=bay.is_demo)


async def tasks(bay: Bay, here: Address) -> Page:
    search = Search(bay, here)
    hits = await search.hits(_PAGE_SIZE, here.offset)
    facets = dict(hits.facets)
    for facet, chosen in search.filters.items():
        # A facet's values are alternatives, so its own filter must not hide the others.
        counts = (await search.hits(ignoring=facet)).facets.get(facet, {})
        narrowed = hits.facets.get(facet, {})
        facets[facet] = counts | {value: narrowed.get(value, 0) for value in chosen if value not in counts}
    mappable = {
        facet: counts
        for facet, counts in hits.facets.items()
        if len(counts) > 1 and facet not in search.filters
    }
    totals = {}
    for name in bay.taskset_names:
        totals[name] = (await bay.search_tasks(search.words, name, limit=0, facet_values=0)).total
    context = {
        "search": search,
        "hits": hits,
        "facets": facets,
        "mappable": mappable,
        "mapped": here.query["by"] if here.query.get("by") in mappable else _main_facet(mappable, hits.total),
        "tasksets": totals,
        "pager": here.pager(hits.tasks, hits.total, _PAGE_SIZE),
    }
    return Page("tasks", **context)


async def random_task(bay: Bay, here: Address) -> Response:
    """Through search, since `Bay.random_task` takes no words."""
    search = Search(bay, here)
    total = (await search.hits()).total
    for card in (await search.hits(1, random.randrange(total or 1))).tasks:
        return RedirectResponse(url("/task", ref=card.ref), 303)
    raise NotFoundError("no task matches, so there is none to pick")


def _main_facet(facets: FacetCounts, total: int) -> str | None:
    """The first that most tasks have and that tells them apart. Adapters put their main one first."""
    return max(facets, key=lambda f: (len(facets[f]) > 1, 2 * sum(facets[f].values()) >= total), default=None)


async def overview(bay: Bay, here: Address) -> Page:
    return await tab(bay, here, "overview", grading=await bay.get_grading(here.required("ref")))


async def files(bay: Bay, here: Address) -> Page:
    ref, path = here.required("ref"), here.query.get("path", "")
    # Reading a workspace out of its image may pull gigabytes, so that waits to be asked for.
    if "copy" not in here.query and (await bay.get_task(ref)).files is None:
        return await tab(bay, here, "files", listing=None)
    listing = await bay.list_task_files(ref, path, here.offset, _FILES)
    pager = here.pager(listing.files, listing.total, _FILES)
    return await tab(bay, here, "files", listing=listing, path=path, pager=pager)


async def file(bay: Bay, here: Address) -> Page:
    ref, path = here.required("ref"), here.required("path")
    try:
        text, problem = await bay.read_task_file(ref, path, here.offset), None
    except InputError as error:
        await bay.read_task_bytes(ref, path)  # The page is still of use if the file can be downloaded.
        text, problem = "", str(error)
    next_offset = None
    if footer := _WINDOW_FOOTER.search(text):
        text, next_offset = text[: footer.start()], footer[1]
    return await tab(bay, here, "file", path=path, problem=problem, window=text, next_offset=next_offset)


async def task_file(bay: Bay, here: Address) -> Response:
    path = here.required("path")
    return download(path, await bay.read_task_bytes(here.required("ref"), path))


async def tables(bay: Bay, here: Address) -> Page:
    listing = await bay.list_tables(here.required("ref"), limit=_ROWS, offset=here.offset)
    pager = here.pager(listing.tables, listing.total, _ROWS)
    return await tab(bay, here, "tables", tables=listing.tables, pager=pager)


async def table(bay: Bay, here: Address) -> Page:
    name, system = here.required("table"), here.query.get("system")
    rows = await bay.read_table(here.required("ref"), name, system, _ROWS, here.offset)
    pager = here.pager(rows.rows, rows.total, _ROWS)
    return await tab(bay, here, "table", name=name, system=system, rows=rows, pager=pager)


async def task_episodes(bay: Bay, here: Address) -> Page:
    page = await bay.list_episodes(here.required("ref"), limit=_EPISODES, offset=here.offset)
    pager = here.pager(page.episodes, page.total, _EPISODES)
    return await tab(bay, here, "episodes", episodes=page.episodes, pager=pager)


async def tab(bay: Bay, here: Address, template: str, **context: object) -> Page:
    task = await bay.get_task(here.required("ref"))
    try:
        table_count = (await bay.list_tables(task.ref, limit=0)).total
    except TaskbayError:  # The tab stays, and tells what is wrong with the database.
        table_count = None
    episode_count = (await bay.list_episodes(task.ref, limit=0)).total
    context.update(task=task, table_count=table_count, episode_count=episode_count)
    return Page("task", content=template, taskset=task.ref.partition("/")[0], **context)
