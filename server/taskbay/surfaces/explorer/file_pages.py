"""A task's workspace files and its tables."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from starlette.responses import Response

from taskbay.bay import Bay
from taskbay.catalog import previews
from taskbay.catalog.views import FileEntry, Table
from taskbay.model import InputError
from taskbay.surfaces.explorer.pages import Address, Page, download
from taskbay.surfaces.explorer.task_pages import tab

_FILES = 100
_ROWS = 50
_WINDOW_FOOTER = re.compile(
    r"\n\[(?:cut: bytes \d+ to \d+ of \d+; read on with offset=(\d+)|bytes \d+ to \d+ of \d+: the end)\]\Z"
)
_PREVIEWED_ROW = re.compile(r"(\d+): (.*)")


async def files(bay: Bay, here: Address) -> Page:
    ref, path = here.required("ref"), here.query.get("path", "")
    # Reading a workspace out of its image may pull gigabytes, so that waits to be asked for.
    if "copy" not in here.query and (await bay.get_task(ref)).files is None:
        return await tab(bay, here, "files", files=None)

    async def read(offset: int, limit: int) -> tuple[Sequence[FileEntry], int]:
        listing = await bay.list_task_files(ref, path, offset, limit)
        return listing.files, listing.total

    shown, pager = await here.filled_page(read, _FILES)
    return await tab(bay, here, "files", files=shown, path=path, pager=pager)


async def file(bay: Bay, here: Address) -> Page:
    ref, path = here.required("ref"), here.required("path")
    location = await bay.locate_task_file(ref, path)
    if previews.file_image_type(location):
        shown: dict[str, object] = {"kind": "image"}
    else:
        shown = await _csv(bay, here, ref, path) or await _window(bay, here, ref, path)
    size = location.stat().st_size
    return await tab(bay, here, "file", path=path, size=size, is_csv=previews.is_csv(path), **shown)


async def _csv(bay: Bay, here: Address, ref: str, path: str) -> dict[str, object] | None:
    if previews.is_csv(path) and "text" not in here.query:
        with suppress(InputError):  # Then its text is shown.
            page = await bay.read_task_csv(ref, path, here.offset, _ROWS)
            pager = here.pager(page.rows, page.total, _ROWS)
            return {"kind": "csv", "columns": page.columns, "rows": page.rows, "pager": pager}
    return None


async def _window(bay: Bay, here: Address, ref: str, path: str) -> dict[str, object]:
    try:
        text = await bay.read_task_file(ref, path, here.offset, plain=previews.is_csv(path))
    except InputError as error:  # The page is still of use, since the file can be downloaded.
        return {"kind": "problem", "problem": str(error)}
    next_offset = None
    if footer := _WINDOW_FOOTER.search(text):
        text, next_offset = text[: footer.start()], int(footer[1]) if footer[1] else None
    if previews.is_csv(path) or not previews.is_document(path):
        return {"kind": "text", "window": text, "next_offset": next_offset}
    whole_lines, _, cut_line = text.rpartition("\n")
    if next_offset and whole_lines:  # A row that the window has cut goes to the next one.
        text, next_offset = whole_lines, next_offset - len(cut_line.encode())
    return {"kind": "document", "blocks": _blocks(text), "next_offset": next_offset}


def _blocks(preview: str) -> list[str | list[list[str]]]:
    """A document's text, with its tables as rows of cells, each row's number first."""
    blocks: list[str | list[list[str]]] = []
    for is_table, group in groupby(preview.splitlines(), lambda line: bool(_PREVIEWED_ROW.match(line))):
        lines = list(group)
        if is_table and any(" | " in line for line in lines):
            rows = [line.replace(": ", " | ", 1).split(" | ") for line in lines]
            blocks.append([[cell.replace(r"\|", "|") for cell in row] for row in rows])
        else:
            blocks.append("\n".join(lines))
    return blocks


async def raw_file(bay: Bay, here: Address) -> Response:
    path = here.required("path")
    return download(path, await bay.locate_task_file(here.required("ref"), path))


async def tables(bay: Bay, here: Address) -> Page:
    async def read(offset: int, limit: int) -> tuple[Sequence[Table], int]:
        listing = await bay.list_tables(here.required("ref"), limit=limit, offset=offset)
        return listing.tables, listing.total

    shown, pager = await here.filled_page(read, _ROWS)
    return await tab(bay, here, "tables", tables=shown, pager=pager)


async def table(bay: Bay, here: Address) -> Page:
    name, system = here.required("table"), here.query.get("system")
    columns: list[str] = []

    async def read(offset: int, limit: int) -> tuple[Sequence[list[Any]], int]:
        page = await bay.read_table(here.required("ref"), name, system, limit, offset)
        columns[:] = page.columns
        return page.rows, page.total

    rows, pager = await here.filled_page(read, _ROWS)
    return await tab(bay, here, "table", name=name, system=system, columns=columns, rows=rows, pager=pager)
