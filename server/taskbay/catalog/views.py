"""What lookups return."""

from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic_core import to_json

from taskbay.model import BadRow, Frozen, JsonObject, Opening
from taskbay_tools import tokens

ItemT = TypeVar("ItemT")
FacetCounts = dict[str, dict[str, int]]
# The rest of a result is for a page's totals and note.
PAGE_TOKENS = tokens.MAX_TOKENS - 200


def first_fitting(items: Iterable[ItemT], room: int = PAGE_TOKENS) -> list[ItemT]:
    """The first items that fit `room` tokens, and at least one, so that paging always gets on."""
    page: list[ItemT] = []
    for item in items:
        room -= tokens.estimate(to_json(item)) + 2  # Its comma, and what rounding took.
        if room < 0 and page:
            break
        page.append(item)
    return page


class TasksetView(Frozen):
    name: str
    format: str
    count: int
    facets: FacetCounts
    reward_design: str
    failed_count: int
    failed: list[BadRow]


class Tasksets(Frozen):
    tasksets: list[TasksetView]
    note: str | None = None


class Card(Frozen):
    ref: str
    title: str
    facets: dict[str, tuple[str, ...]]


class Hits(Frozen):
    tasks: list[Card]
    total: int
    facets: FacetCounts
    next_cursor: str | None
    note: str | None = None


class FileEntry(Frozen):
    path: str
    size: int


class Files(Frozen):
    files: list[FileEntry]
    total: int
    next_offset: int | None


class TaskView(Opening, Card):
    format: str
    brief: str
    setup: JsonObject
    rollout_args: JsonObject
    files: list[str] | None
    """The top of the workspace. None while it is still in an image."""
    prev: str | None
    next: str | None
    aliases: list[str]
    withheld: tuple[str, ...]
    runnable: bool
    why_not: str | None
    warnings: tuple[str, ...]


class Column(Frozen):
    name: str
    type: str


class Table(Frozen):
    system: str
    name: str
    columns: list[Column]
    rows: int | None
    """None for a view, or a table that cannot be read."""


class Tables(Frozen):
    tables: list[Table]
    total: int
    next_offset: int | None


class Rows(Frozen):
    columns: list[str]
    rows: list[list[Any]]
    """Text, numbers and nulls. A narrower type would have each cell checked again on its way out."""
    total: int
    next_offset: int | None
    note: str | None = None
