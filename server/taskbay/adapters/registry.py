"""Finds the adapters, built in, installed or importable, and the one that a source needs."""

import inspect
import logging
import pkgutil
import shlex
import sys
from collections.abc import Collection, Sequence
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from taskbay.adapters.base import Adapter
from taskbay.adapters.fields import columns_of, guess_columns
from taskbay.adapters.rows import CSV_SUFFIXES, ROW_SUFFIXES, Row, peek_rows, read_rows, reading
from taskbay.model import BadRow, InputError, TaskbayError, suggest

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "taskbay.adapters"
AdapterType = type[Adapter[Any]]
_FILES_TRIED = 5


def _built_in() -> list[str]:
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg]


@cache
def adapter_types() -> dict[str, AdapterType]:
    found = {}
    for name in _built_in():
        if adapter := getattr(import_module(f"taskbay.adapters.{name}"), "ADAPTER", None):
            found[adapter.format] = adapter
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            adapter = entry.load()
            found.setdefault(adapter.format, adapter)
        except Exception as error:
            log.warning("the adapter %s cannot be loaded: %r", entry.value, error)
    return found


def adapter_type(format: str | AdapterType, folder: Path | None = None) -> AdapterType:
    """`format` is a name, `module:Class` or the class. The module may be here or in `folder` too."""
    if not isinstance(format, str):
        return _checked(format, repr(format))
    if ":" in format:
        return _checked(_imported(format, folder or Path.cwd()), format)
    if format in _built_in():  # Spares loading the others.
        return _checked(import_module(f"taskbay.adapters.{format}").ADAPTER, format)
    if format not in adapter_types():
        advice = f"{suggest(format, adapter_types())} An adapter that is not installed is module:Class."
        raise InputError(f"unknown format {format!r}. {advice}")
    return adapter_types()[format]


def _imported(format: str, folder: Path) -> object:
    module = format.partition(":")[0]
    if module.endswith(".py") or not all(word.isidentifier() for word in format.replace(":", ".").split(".")):
        raise InputError(f"format {format}: write module:Class, as in quiz:QuizAdapter for the file quiz.py")
    # Last, so that no file there takes the place of a library.
    sys.path += [place for place in (str(folder), str(Path.cwd())) if place not in sys.path]
    invalidate_caches()
    try:
        return pkgutil.resolve_name(format)
    except (Exception, SystemExit) as error:
        raise InputError(f"format {format} cannot be loaded: {type(error).__name__}: {error}") from error


def _checked(adapter: object, name: str) -> AdapterType:
    if not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise InputError(f"format {name} is not a subclass of taskbay.adapters.base.Adapter")
    if inspect.isabstract(adapter):
        raise InputError(f"format {name} lacks the methods {', '.join(sorted(adapter.__abstractmethods__))}")
    if not isinstance(getattr(adapter, "format", None), str):
        raise InputError(f'format {name} needs a name: give the class format = "NAME"')
    return adapter


def detect(path: Path, options: Collection[str] = ()) -> AdapterType:
    """Where the source tells nothing, one of the `options` may: it has the name of a format's field."""
    with reading(path):
        matches = [adapter for adapter in adapter_types().values() if claims(adapter, path)]
        matches = [adapter for adapter in matches if not adapter.is_fallback] or matches
        if len(matches) > 1:
            matches = [adapter for adapter in matches if not adapter.gives_way(path)] or matches
    if not matches:
        matches = [
            adapter
            for adapter in adapter_types().values()
            if adapter.options_type.model_fields.keys() & adapter.needed_fields & set(options)
        ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        formats = " or ".join(adapter.format for adapter in matches)
        raise InputError(f"{path} could be {formats}: choose with --format")
    raise InputError(
        f"{path} is in no known format: {_describe(path)}. {_nearest(path)}"
        f"Use --format ({', '.join(adapter_types())}) to see what that format misses."
    )


def claims(adapter: AdapterType, path: Path) -> bool:
    """A detector's own bug must not keep the other formats from their sources."""
    try:
        return adapter.detect(path)
    except (TaskbayError, OSError):
        raise
    except Exception as error:  # Its message may quote a row.
        log.warning("the format %s failed to look at %s: %s", adapter.format, path, type(error).__name__)
        return False


def some_of(names: Sequence[str]) -> str:
    return ", ".join([*names[:12], "..."] if len(names) > 12 else names)


def _describe(path: Path) -> str:
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir())
        if not names:
            return "it is empty"
        files = [name for name in names if name.lower().endswith(ROW_SUFFIXES + CSV_SUFFIXES)]
        fault = next(filter(None, (_first_fault(path / name) for name in files[:_FILES_TRIED])), None)
        return f"it holds {some_of(names)} ({fault})" if fault else f"it holds {some_of(names)}"
    first = next(read_rows(path), None)
    if isinstance(first, Row):
        return f"its first row has the fields {', '.join(columns_of(first.fields))}"
    if first is None:
        return "it has no rows"
    if path.name.lower().endswith(ROW_SUFFIXES + CSV_SUFFIXES):
        return first.cause
    return "it is not JSON, JSON Lines or parquet, and its name does not end in .csv or .tsv"


def _first_fault(file: Path) -> str | None:
    try:
        first = next(read_rows(file), None)
    except InputError as error:
        return str(error)
    return f"{file.name}: {first.cause}" if isinstance(first, BadRow) else None


def _nearest(path: Path) -> str:
    """A sentence on the format whose fields the columns come closest to. Of a folder, it reads one file."""
    if path.is_dir():
        files = (
            child for child in sorted(path.iterdir()) if child.name.endswith(ROW_SUFFIXES + CSV_SUFFIXES)
        )
        path = next(files, path)
    rows = peek_rows(path, 1)
    if not rows:
        return ""
    columns = columns_of(rows[0])

    def closeness(adapter: AdapterType) -> tuple[int, bool]:
        found = len(guess_columns(adapter.needed_fields, columns))
        return 3 * found - len(adapter.needed_fields), adapter.is_fallback

    nearest = max((adapter for adapter in adapter_types().values() if adapter.needed_fields), key=closeness)
    guessed = guess_columns(nearest.needed_fields, columns)
    words = ["--format", nearest.format]
    for field in nearest.needed_fields:
        option = field if field in nearest.options_type.model_fields else f"fields.{field}"
        if guessed.get(field) != field:
            words += ["-o", f"{option}={guessed.get(field, 'COLUMN')}"]
    needed = ", ".join(nearest.needed_fields)
    return f"The nearest is {nearest.format}, which needs {needed}: try `{shlex.join(words)}`. "
