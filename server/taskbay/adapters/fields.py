"""The option `fields`: which of the user's columns holds which of a format's fields.

Adapters know nothing of it. While one of their methods runs, `rows.py` renames what it reads from the source.
"""

import inspect
import json
import re
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from contextvars import ContextVar
from difflib import get_close_matches
from itertools import permutations
from pathlib import Path
from typing import Any, TypeVar

from taskbay.adapters.csv_rows import column_name
from taskbay.model import InputError

T = TypeVar("T")
_ABSENT = object()
_MAX_COLUMNS_SHOWN = 40
# Words that people use for one another in a column's name.
_SYNONYMS = (
    {"question", "problem", "statement", "prompt", "instruction", "input", "issue", "text", "q"},
    {"answer", "solution", "gold", "reference", "target", "label", "output", "truth", "expected", "a"},
    {"sql", "query", "gold"},
    {"db", "database", "schema"},
    {"repo", "repository", "project"},
    {"commit", "sha"},
    {"patch", "diff"},
)

_current: ContextVar["FieldMap | None"] = ContextVar("fields", default=None)


class FieldMap:
    """Moves columns to fields. A column that is used is gone from the row, so a secret has no second name."""

    def __init__(self, columns: Mapping[str, str], source: Path) -> None:
        """`columns` is by field. Each is a name, or a dotted path into nested values."""
        self.columns = columns
        self._source = source
        self._found: set[str] = set()
        self._first_columns: list[str] | None = None

    def refuse_leaks(self, secret_fields: Collection[str]) -> None:
        """Raises `InputError` if a secret would also, or instead, be shown."""
        paths = {field: column_name(column).lower() for field, column in self.columns.items()}
        for one, other in permutations(paths, 2):
            if f"{paths[one]}.".startswith(f"{paths[other]}."):
                raise InputError(
                    f"{one} and {other} are both read from the column {self.columns[other]!r}, "
                    "which could show a secret: give each a column of its own"
                )
        main_secret = next(iter(secret_fields), None)
        if main_secret in paths:
            return
        secrets, mapped = {secret.lower() for secret in secret_fields}, {field.lower() for field in paths}
        for field, path in paths.items():
            if field.lower() not in secrets and not (secrets - mapped).isdisjoint(path.split(".")):
                raise InputError(
                    f"the column {self.columns[field]!r} has the name of a secret, and as {field} it may be "
                    f"shown. If that is meant, also name the column of {main_secret}"
                )

    def apply(self, row: dict[str, Any]) -> dict[str, Any]:
        if not self.columns:
            return row
        self._first_columns = self._first_columns or columns_of(row)
        used, moved = set(self.columns), {}
        for field, column in self.columns.items():
            name, value = _find(row, column)
            used.add(name)
            if value is not _ABSENT:
                moved[field] = value
                self._found.add(field)
        return {name: value for name, value in row.items() if name not in used} | moved

    def require_columns(self) -> None:
        """After a scan. Raises `InputError` for a column that none of its rows had."""
        for field, column in self.columns.items():
            if self._first_columns and field not in self._found:
                found = ", ".join(self._first_columns)
                raise InputError(f"{self._source} has no column {column!r} for {field}. It has: {found}")

    def checked(self, scan: Iterator[T]) -> Iterator[T]:
        yield from scan
        self.require_columns()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def attach(self, adapter: object) -> None:
        """Puts it in force during each public method, and so in the threads and tasks that those start."""
        if not self.columns:
            return
        for name, _ in inspect.getmembers(type(adapter), inspect.isfunction):
            if not name.startswith("_"):
                setattr(adapter, name, self._around(getattr(adapter, name)))

    def covers(self, file: Path) -> bool:
        return file.is_relative_to(self._source)

    def _around(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            with self.in_force():
                result = method(*arguments, **named)
            if inspect.iscoroutine(result):
                return self._awaited(result)
            if inspect.isasyncgen(result):
                return self._async_items(result)
            return self._items(result) if isinstance(result, Iterator) else result

        return call

    async def _awaited(self, coroutine: Any) -> Any:
        with self.in_force():
            return await coroutine

    def _items(self, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self.in_force():
                item = next(items, _ABSENT)
            if item is _ABSENT:
                return
            yield item

    async def _async_items(self, items: Any) -> AsyncIterator[Any]:
        async with aclosing(items):
            while (item := await self._awaited(anext(items, _ABSENT))) is not _ABSENT:
                yield item


def field_map_for(file: Path) -> FieldMap:
    """The one in force, if `file` is of its source. Otherwise one that changes nothing."""
    current = _current.get()
    return current if current and current.covers(file) else FieldMap({}, file)


def columns_of(row: Mapping[str, Any]) -> list[str]:
    """With those of nested objects, one level down, as dotted paths."""
    names = []
    for name, value in row.items():
        is_record = isinstance(value, dict) and value and all(str(key).isidentifier() for key in value)
        names += [f"{name}.{inner}" for inner in value] if is_record else [name]
    return names[:_MAX_COLUMNS_SHOWN]


def guess_columns(fields: Sequence[str], columns: Sequence[str]) -> dict[str, str]:
    """The likeliest column for each field that has a likely one, by their names. It is only ever advice."""
    pairs = [(field, column) for field in fields for column in columns if _likeness(field, column)]
    guessed: dict[str, str] = {}
    for field, column in sorted(pairs, key=lambda pair: _likeness(*pair), reverse=True):
        if field not in guessed and column not in guessed.values():
            guessed[field] = column
    return guessed


def _likeness(field: str, column: str) -> int:
    if field.lower() == column.lower():
        return 4
    if get_close_matches(field.lower(), [column.lower()], cutoff=0.8):
        return 3
    ours, theirs = _words(field), _words(column)
    if "id" in theirs and "id" not in ours:
        return 0
    if (ours & theirs) - {"id"}:
        return 2
    return int(any(ours & group and theirs & group for group in _SYNONYMS))


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}


def _find(row: Mapping[str, Any], column: str) -> tuple[str, Any]:
    """The row's own column that `column` lies in, and the value. A name may itself have dots."""
    for name in (column, column_name(column)):
        if name in row:
            return name, row[name]
    first, *steps = column.split(".")
    name = first if first in row else column_name(first)
    value = row.get(name, _ABSENT)
    for step in steps:
        value = _inside(value, step)
    return name, value


def _inside(value: Any, step: str) -> Any:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if isinstance(value, str):  # A table's cell holds nested values as JSON.
            value = json.loads(value)
        return value[int(step)] if isinstance(value, list) else value[step]
    return _ABSENT
