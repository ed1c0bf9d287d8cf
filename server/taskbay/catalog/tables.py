"""A task's tables, read from its untouched databases."""

import math
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached
from pydantic import JsonValue
from pydantic_core import to_json

from taskbay.catalog.views import PAGE_TOKENS, Column, Rows, Table, Tables, first_fitting
from taskbay.model import InputError, NotFoundError, as_text, suggest
from taskbay_tools import tokens
from taskbay_tools.sql import connect, version

DEFAULT_ROWS = 100
MAX_ROWS = 500
_CELL_CHARACTERS = 2000
_SECONDS = 30
_GLIMPSE_SECONDS = 0.003
_TABLES = r"""SELECT name, type FROM sqlite_master
    WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\'"""
_Fit = Callable[[Iterable[Any], int], list[list[Any]]]


def list_tables(databases: Mapping[str, Path], system: str | None, limit: int, offset: int) -> Tables:
    _check_page(limit, offset)
    names = [(owner, name) for owner, path in _chosen(databases, system).items() for name in _tables(path)]
    wanted = names[offset : offset + limit]
    tables = first_fitting(_describe(owner, databases[owner], name) for owner, name in wanted)
    end = offset + len(tables)
    return Tables(tables=tables, total=len(names), next_offset=end if end < len(names) else None)


class OpenTable:
    """A table as it is now. It stays open, as opening it and crossing to a thread cost more than a page."""

    _db: sqlite3.Connection | None = None

    def __init__(self, databases: Mapping[str, Path], table: str, system: str | None) -> None:
        """Blocks."""
        self._path, self._name = _locate(_chosen(databases, system), table)
        self._stamp = _stamp(self._path)
        self._total = _count(self._path, self._name)
        if _tables(self._path).get(self._name) == "table":
            with suppress(sqlite3.Error):
                db = connect(self._path)
                db.execute(_TABLES).fetchall()  # Loads the schema, which the limit would refuse.
                db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _CELL_CHARACTERS)
                self._db = db

    def __del__(self) -> None:
        if self._db:
            self._db.close()

    def read(self, limit: int, offset: int) -> Rows:
        """Blocks."""
        with _reading(self._path) as db:
            return self._page(db, limit, offset, _fitting)

    def glimpse(self, limit: int, offset: int) -> Rows | None:
        """As `read`, for the event loop. None if that takes long, a cell is long or the file has changed."""
        deadline = time.monotonic() + _GLIMPSE_SECONDS
        with suppress(OSError, sqlite3.Error, UnicodeError):
            if self._db and version(self._path) == self._stamp:
                self._db.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
                return self._page(self._db, limit, offset, _fitting_short)
        return None

    def _page(self, db: sqlite3.Connection, limit: int, offset: int, fit: _Fit) -> Rows:
        _check_page(limit, offset)
        sql = f"SELECT * FROM {_quoted(self._name)} LIMIT ? OFFSET ?"
        with closing(db.execute(sql, (min(limit, MAX_ROWS), offset))) as cursor:
            columns = [column[0] for column in cursor.description]
            rows = fit(cursor, PAGE_TOKENS - tokens.estimate(to_json(columns)))
        notes = [f"A page has at most {MAX_ROWS} rows."] if limit > MAX_ROWS else []
        if len(rows) < min(limit, MAX_ROWS, self._total - offset):
            notes.append("The page was cut to fit the result size: go on from next_offset.")
        end = offset + len(rows)
        return Rows.model_construct(
            columns=columns,
            rows=rows,
            total=self._total,
            next_offset=end if end < self._total else None,
            note=" ".join(notes) or None,
        )


def _fitting_short(cursor: Iterable[Any], room: int) -> list[list[Any]]:
    """As `_fitting`, where no cell can be long, so that one look at the whole page mostly does."""
    rows = list(map(list, cursor))
    text = to_json(rows, bytes_mode="hex")
    is_plain = b"Infinity" not in text and bytes not in set(map(type, chain.from_iterable(rows)))
    return rows if is_plain and tokens.fits(text, room) else _fitting(rows, room)


def _fitting(cursor: Iterable[Any], room: int) -> list[list[Any]]:
    return first_fitting(([_cell(cell) for cell in row] for row in cursor), room)


def _cell(cell: float | str | bytes | None) -> JsonValue:
    """JSON has no bytes and no infinity."""
    if isinstance(cell, str) and len(cell) > _CELL_CHARACTERS:
        return f"{cell[:_CELL_CHARACTERS]}... [cut: {len(cell):,} characters; substr() in run_sql gets more]"
    if isinstance(cell, bytes):
        ellipsis = "..." if len(cell) > 32 else ""
        return f"<BLOB of {len(cell):,} bytes: {cell[:32].hex()}{ellipsis}>"
    if isinstance(cell, float) and math.isinf(cell):
        return "Infinity" if cell > 0 else "-Infinity"
    return cell


def _check_page(limit: int, offset: int) -> None:
    if limit < 0 or not 0 <= offset < 2**63:
        raise InputError("limit and offset must not be negative, and offset must fit in 63 bits")


def _chosen(databases: Mapping[str, Path], system: str | None) -> Mapping[str, Path]:
    if system is None:
        return databases
    if system not in databases:
        raise NotFoundError(f"no system {system!r}. {suggest(system, databases)}")
    return {system: databases[system]}


def _locate(databases: Mapping[str, Path], table: str) -> tuple[Path, str]:
    names = [(system, name) for system, path in databases.items() for name in _tables(path)]
    alike = [(system, name) for system, name in names if name.lower() == table.lower()]
    found = [(system, name) for system, name in alike if name == table] or alike
    if not found:
        raise NotFoundError(f"no table {table!r}. {suggest(table, [name for _, name in names])}")
    if len(found) > 1:
        raise InputError(f"{', '.join(system for system, _ in found)} each have {table!r}: give `system`")
    return databases[found[0][0]], found[0][1]


def _describe(system: str, path: Path, name: str) -> Table:
    try:
        with _reading(path) as db:
            fields = db.execute(f"PRAGMA table_xinfo({_quoted(name)})").fetchall()
        rows = _count(path, name) if _tables(path)[name] == "table" else None
    except InputError:  # A broken view or a missing extension must not hide the other tables.
        fields, rows = [], None
    return Table(system=system, name=name, columns=[Column(name=f[1], type=f[2]) for f in fields], rows=rows)


@cached(LRUCache(256), key=lambda path: (path, _stamp(path)), lock=Lock())
def _tables(path: Path) -> dict[str, str]:
    with _reading(path) as db:
        return dict(db.execute(_TABLES).fetchall())


@cached(LRUCache(4096), key=lambda path, table: (path, _stamp(path), table), lock=Lock())
def _count(path: Path, table: str) -> int:
    with _reading(path) as db:
        return int(db.execute(f"SELECT count(*) FROM {_quoted(table)}").fetchone()[0])


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        return version(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    deadline = time.monotonic() + _SECONDS
    try:
        with closing(connect(path)) as db:
            db.text_factory = as_text
            db.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
            yield db
    except (sqlite3.Error, UnicodeError) as error:
        raise InputError(f"cannot read {path.name}: {error}") from error


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
