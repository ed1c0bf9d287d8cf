"""One source, with the adapter and the index that fit it as it is now."""

import json
import logging
import os
import re
import sqlite3
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import anyio
from pydantic import BaseModel, ValidationError

from taskbay.adapters import registry
from taskbay.adapters.base import Adapter, Source
from taskbay.adapters.fields import FieldMap
from taskbay.adapters.hub import HubCopy, open_hub
from taskbay.adapters.rows import read_text, reading
from taskbay.catalog.config import CommonOptions, TasksetConfig
from taskbay.catalog.index import LAYOUT_VERSION, Index, build_index
from taskbay.model import (
    BadRow,
    InfraError,
    InputError,
    Limits,
    Task,
    TaskbayError,
    describe,
    digest,
    explain,
    suggest,
)

log = logging.getLogger(__name__)

OptionsT = TypeVar("OptionsT", bound=BaseModel)
# Looking for changes may take up to a twentieth of the time, however many files a source has.
_CHECK_PAUSE_FACTOR = 20
_INLINE_CHECK_SECONDS = 0.001
_MAX_CODE_FILES = 2000


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A source at one moment. An episode keeps its snapshot, so its task and its key stay a pair."""

    adapter: Adapter[Any]
    index: Index
    fingerprint: str


class Taskset:
    def __init__(self, config: TasksetConfig, shared_options: Mapping[str, Any], home: Path) -> None:
        """Blocks while it indexes. `shared_options` apply as far as this format knows them."""
        self.name = config.name
        self.load_error: InputError | InfraError | None = None
        """Why the source, which has changed, cannot be indexed again."""
        self._config, self._shared_options, self._cache = config, shared_options, home / "cache"
        self._path, self._hub = _locate(config, {**config.options, **shared_options}, home)
        self._snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()
        self._unused_adapters: deque[Adapter[Any]] = deque()
        self._rebuilding = anyio.Lock()
        self._check_seconds = self._checked_at = 0.0
        if config.format:
            self._open(registry.adapter_type(config.format, config.folder))
            return
        # Detection imports every adapter, so its last result holds for as long as the index fits the source.
        fields = _parse_options(CommonOptions, config, shared_options).fields
        detected = self._cache / "formats" / digest(self._path, *sorted(fields.items()))
        with suppress(OSError, ValueError, sqlite3.Error, TaskbayError):
            self._open(registry.adapter_type(detected.read_text()), may_index=False)
            return
        self._open(self._detect(FieldMap(fields, self._path)))
        with suppress(OSError):
            detected.parent.mkdir(exist_ok=True)
            detected.write_text(self.format)

    async def refresh(self) -> None:
        """Indexes the source again if it has changed. A failure sets `load_error`, and stops no other set."""
        await self._close_unused_adapters()
        if time.monotonic() - self._checked_at < self._check_seconds * _CHECK_PAUSE_FACTOR:
            return
        if self._check_seconds < _INLINE_CHECK_SECONDS and not self._has_changed():
            return
        async with self._rebuilding:
            await anyio.to_thread.run_sync(self._follow_change)

    async def close(self) -> None:
        await self._close_unused_adapters()
        for snapshot in list(self._snapshots):
            await snapshot.adapter.close()
            snapshot.index.close()

    async def _close_unused_adapters(self) -> None:
        while self._unused_adapters:
            try:
                with anyio.CancelScope(shield=True):
                    await self._unused_adapters.popleft().close()
            except Exception as error:
                log.warning("an outdated adapter of %s cannot be closed: %s", self.name, describe(error))

    def _detect(self, field_map: FieldMap) -> registry.AdapterType:
        field_map.refuse_leaks(())
        try:
            with field_map.in_force():
                return registry.detect(self._path, [*self._config.options, *self._shared_options])
        except InputError:
            field_map.require_columns()  # A misspelt column is the likelier cause.
            raise

    def _open(self, adapter_type: registry.AdapterType, *, may_index: bool = True) -> None:
        self._type = adapter_type
        self.format = adapter_type.format
        self.source = Source(self.name, self._path, self._cache / self.format, self._hub)
        self.option_names = [*CommonOptions.model_fields, *adapter_type.options_type.model_fields]
        for name in self._config.options.keys() - self.option_names:
            raise InputError(f"{self.name}: unknown option {name!r}. {suggest(name, self.option_names)}")
        self.common = _parse_options(CommonOptions, self._config, self._shared_options)
        self.limits = Limits(**self.common.model_dump(include=set(Limits.model_fields)))
        self._options = _parse_options(adapter_type.options_type, self._config, self._shared_options)
        self.snapshot = self._load(may_index)

    def _has_changed(self) -> bool:
        started = time.thread_time()
        try:
            if self.load_error or self._fingerprint(self.snapshot.adapter) != self.snapshot.fingerprint:
                return True
        except TaskbayError:
            return True
        self._check_seconds, self._checked_at = time.thread_time() - started, time.monotonic()
        return False

    def _follow_change(self) -> None:
        if not self._has_changed():
            return
        self._checked_at, started = 0.0, time.thread_time()
        try:
            self.snapshot, self.load_error = self._load(may_index=True), None
        except (InputError, InfraError) as error:
            message = f"{self.name} has changed and cannot be loaded: {error}"
            if message != str(self.load_error):
                log.warning("%s", message)
            self.load_error = InputError(message) if isinstance(error, InputError) else InfraError(message)
            self._check_seconds, self._checked_at = time.thread_time() - started, time.monotonic()

    def _fingerprint(self, adapter: Adapter[Any]) -> str:
        listing = [self.common.only] if self.common.only else []
        with reading(self._path):
            return _file_version([*adapter.watched(), *listing])

    def _load(self, may_index: bool) -> Snapshot:
        field_map = FieldMap(self.common.fields, self._path)
        field_map.refuse_leaks(self._type.secret_fields)
        with field_map.in_force():
            adapter = self._type(self.source, self._options)
        field_map.attach(adapter)
        try:
            fingerprint = self._fingerprint(adapter)
            snapshot = Snapshot(adapter, self._index(adapter, field_map, fingerprint, may_index), fingerprint)
        except Exception:
            self._unused_adapters.append(adapter)
            raise
        self._snapshots.add(snapshot)
        weakref.finalize(snapshot, self._unused_adapters.append, adapter)
        return snapshot

    def _index(self, adapter: Adapter[Any], field_map: FieldMap, fingerprint: str, may_index: bool) -> Index:
        columns = sorted(field_map.columns.items())
        settings = digest(self.name, self._path, self._type, self._options, self.common.only, *columns)
        version = digest(LAYOUT_VERSION, fingerprint, _code_version(self._type))
        path = self._cache / "index" / f"{settings}-{version}.sqlite"
        try:
            return Index(path)
        except sqlite3.Error:
            if not may_index:
                raise
        log.info("indexing %s", self._path)
        try:
            build_index(path, field_map.checked(self._scan(adapter)), str(self._path))
            for outdated in set(path.parent.glob(f"{settings}-*.sqlite")) - {path}:
                outdated.unlink(missing_ok=True)
            return Index(path)
        except (OSError, sqlite3.Error) as error:
            raise InfraError(f"cannot index {self._path} into {path.parent}: {error}") from error

    def _scan(self, adapter: Adapter[Any]) -> Iterator[Task | BadRow]:
        if self.common.only is None:
            yield from adapter.scan()
            return
        file, listed, found = str(self.common.only), _listed_tasks(self.common.only), set[str]()
        for entry in adapter.scan():
            if isinstance(entry, BadRow):
                yield entry
                continue
            names = (entry.id, *entry.aliases)
            if wanted := listed.intersection([*names, *(f"{self.name}/{name}" for name in names)]):
                found |= wanted
                yield entry
        if not found:
            yield BadRow(file=file, cause=f"it lists no task of {self.name}, as {self.name}/ID or ID")
        # A bare id may be another task set's.
        for ref in sorted(ref for ref in listed - found if ref.startswith(f"{self.name}/")):
            yield BadRow(file=file, cause=f"it lists {ref!r}, but there is no such task")


def _locate(config: TasksetConfig, options: Mapping[str, Any], home: Path) -> tuple[Path, HubCopy | None]:
    if not config.location.startswith("hf://"):
        path = Path(os.path.abspath(config.folder / os.path.expanduser(config.location)))
        if not path.exists():
            raise InputError(f"{config.location}: no such file or folder")
        return path, None
    hub = open_hub(config.location, home / "cache" / "hub")
    if config.format:
        types = [registry.adapter_type(config.format, config.folder)]
    else:
        types = list(registry.adapter_types().values())
    needed = {name for adapter in types for name in adapter.hub_files(hub.files, options)}
    if not needed:
        shown = registry.some_of(hub.files)
        raise InputError(f"{config.location} has no task file for this format and split: it holds {shown}")
    hub.fetch(sorted(needed))
    return hub.root, hub


def _parse_options(model: type[OptionsT], config: TasksetConfig, shared: Mapping[str, Any]) -> OptionsT:
    given = {name: value for name, value in config.options.items() if name in model.model_fields}
    for name in shared.keys() & model.model_fields.keys():
        both_tables = isinstance(given.get(name), dict) and isinstance(shared[name], dict)
        given[name] = {**given[name], **shared[name]} if both_tables else shared[name]
    try:
        options = model.model_validate(given)
    except ValidationError as error:
        raise InputError(f"{config.name}: bad option {explain(error)}") from error
    anchored = {
        name: (Path.cwd() if name in shared else config.folder) / value.expanduser()
        for name, value in options
        if isinstance(value, Path) and name in given
    }
    return options.model_copy(update=anchored)


def _listed_tasks(path: Path) -> set[str]:
    """One ref or id a line, or the lines that `taskbay check --json` prints, of which sound ones count."""
    listed = set()
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if not line.startswith("{"):
            listed.add(line)
            continue
        try:
            checked = json.loads(line)
            if checked["ok"] is True:
                listed.add(str(checked["task"]))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}: expected a ref, or JSON with `task` and `ok`"
            ) from error
    return listed


def _file_version(paths: Iterable[Path]) -> str:
    """A digest that changes when the files do."""
    stamps = []
    for path in sorted(map(str, paths)):
        try:
            stat = os.stat(path)
            stamps.append(f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
        except OSError:
            stamps.append(path)
    return digest(*stamps)


def _code_version(adapter: type) -> str:
    """Changes with the class and its bases: their packages, with sub-packages and data files."""
    files: set[Path] = set()
    for base in adapter.__mro__:
        if base.__module__ in sys.stdlib_module_names:
            continue
        module = sys.modules.get(base.__module__)
        file = Path(getattr(module, "__file__", None) or "")
        if "<locals>" in base.__qualname__ or not file.is_file():
            return uuid4().hex  # No file tells what a class from a function or a notebook does.
        files.update(_files_under([file.parent] if getattr(module, "__package__", "") else _named_in(file)))
    return _file_version(files)


def _named_in(module: Path) -> list[Path]:
    """A module with no package, and what it names of all that lies beside it."""
    words = {module.stem, *map(os.fsdecode, re.findall(rb"[\w-]+", module.read_bytes()))}
    return sorted(path for path in module.parent.iterdir() if path.name.partition(".")[0] in words)


def _files_under(roots: list[Path]) -> list[Path]:
    """The nearest first, up to a bound: a package may hold a whole data set."""
    paths, files = list(roots), []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif len(paths) < _MAX_CODE_FILES and path.name != "__pycache__":
            paths += sorted(path.glob("[!.]*"))[:_MAX_CODE_FILES]
    return files
