"""One task, a tab to a page."""

import re

from starlette.datastructures import QueryParams
from starlette.responses import Response

from taskbay.bay import Bay
from taskbay.model import InputError, TaskbayError
from taskbay.surfaces.explorer.addresses import Pager, number, required
from taskbay.surfaces.explorer.downloads import download, is_image
from taskbay.surfaces.explorer.rendering import Page

_FILES = 100
_ROWS = 50
_EPISODES = 50
_WINDOW_FOOTER = re.compile(r"\n\[cut: bytes \d+ to \d+ of \d+; read on with offset=(\d+)\]\Z")


async def overview(bay: Bay, query: QueryParams) -> Page:
    return await _tab(bay, query, "overview", grading=await bay.get_grading(required(query, "ref")))


async def prompt(bay: Bay, query: QueryParams) -> Page:
    return await _tab(bay, query, "prompt")


async def systems(bay: Bay, query: QueryParams) -> Page:
    return await _tab(bay, query, "systems")


async def files(bay: Bay, query: QueryParams) -> Page:
    ref, path, offset = required(query, "ref"), query.get("path", ""), number(query)
    # Reading a workspace out of its image may pull gigabytes, so that waits to be asked for.
    if "copy" not in query and (await bay.get_task(ref)).files is None:
        return await _tab(bay, query, "files", listing=None)
    listing = await bay.list_task_files(ref, path, offset, _FILES)
    pager = Pager(offset, len(listing.files), listing.total, _FILES)
    return await _tab(bay, query, "files", listing=listing, path=path, pager=pager)


async def file(bay: Bay, query: QueryParams) -> Page:
    ref, path, offset = required(query, "ref"), required(query, "path"), number(query)
    try:
        text, problem = await bay.read_task_file(ref, path, offset), None
    except InputError as error:
        await bay.read_task_bytes(ref, path)  # The page is still of use if the file can be downloaded.
        text, problem = "", str(error)
    next_offset = None
    if footer := _WINDOW_FOOTER.search(text):
        text, next_offset = text[: footer.start()], footer[1]
    window = {"text": text, "offset": offset, "next_offset": next_offset}
    return await _tab(bay, query, "file", path=path, problem=problem, is_image=is_image(path), **window)


async def raw_file(bay: Bay, query: QueryParams) -> Response:
    path = required(query, "path")
    return download(path, await bay.read_task_bytes(required(query, "ref"), path))


async def tables(bay: Bay, query: QueryParams) -> Page:
    offset = number(query)
    listing = await bay.list_tables(required(query, "ref"), limit=_ROWS, offset=offset)
    pager = Pager(offset, len(listing.tables), listing.total, _ROWS)
    return await _tab(bay, query, "tables", tables=listing.tables, pager=pager)


async def table(bay: Bay, query: QueryParams) -> Page:
    name, system, offset = required(query, "table"), query.get("system"), number(query)
    rows = await bay.read_table(required(query, "ref"), name, system, _ROWS, offset)
    pager = Pager(offset, len(rows.rows), rows.total, _ROWS)
    return await _tab(bay, query, "table", name=name, system=system, rows=rows, pager=pager)


async def episodes(bay: Bay, query: QueryParams) -> Page:
    offset = number(query)
    page = await bay.list_episodes(required(query, "ref"), limit=_EPISODES, offset=offset)
    pager = Pager(offset, len(page.episodes), page.total, _EPISODES)
    return await _tab(bay, query, "episodes", episodes=page.episodes, pager=pager)


async def _tab(bay: Bay, query: QueryParams, template: str, **context: object) -> Page:
    task = await bay.get_task(required(query, "ref"))
    try:
        table_count = (await bay.list_tables(task.ref, limit=0)).total
    except TaskbayError:  # The tab stays, and tells what is wrong with the database.
        table_count = None
    shared = {
        "task": task,
        "taskset": task.ref.partition("/")[0],
        "table_count": table_count,
        "episode_count": (await bay.list_episodes(task.ref, limit=0)).total,
    }
    return Page(f"task/{template}", shared | context)
