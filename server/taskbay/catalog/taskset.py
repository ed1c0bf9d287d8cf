"""One source, with the adapter and the index that fit it as it is now."""

import json
import logging
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
from pydantic import BaseModel, ValidationError

from taskbay.adapters import registry
from taskbay.adapters.base import Adapter, Source
from taskbay.adapters.hub import HubCopy, open_hub
from taskbay.adapters.rows import read_text
from taskbay.catalog.config import CommonOptions, TasksetConfig
from taskbay.catalog.index import LAYOUT_VERSION, Index, build_index
from taskbay.catalog.versions import code_version, file_version
from taskbay.model import BadRow, InfraError, InputError, Limits, Task, TaskbayError, digest, explain, suggest

log = logging.getLogger(__name__)

OptionsT = TypeVar("OptionsT", bound=BaseModel)
# Looking for changes may take up to a twentieth of the time, however many files a source has.
_CHECK_PAUSE_FACTOR = 20
_INLINE_CHECK_SECONDS = 0.001


@dataclass(frozen=True)
class Edition:
    """A source at one moment. An episode keeps its edition, so its task and its key stay a pair."""

    adapter: Adapter[Any]
    index: Index
    fingerprint: str


class Taskset:
    def __init__(self, config: TasksetConfig, shared_options: Mapping[str, Any], home: Path) -> None:
        """Blocks while it indexes. `shared_options` apply as far as this format knows them."""
        self.name = config.name
        self.fault: str | None = None
        """Why the source, which has changed, cannot be indexed again."""
        self._home = home
        path, hub = _locate(config, {**config.options, **shared_options}, home)
        self._editions: list[Edition] = []
        self._rebuilding = anyio.Lock()
        self._check_seconds = self._checked_at = 0.0
        adopt = partial(self._adopt, path, hub, config, shared_options)
        # Detection imports every adapter. Its last verdict holds for as long as the index fits the source.
        verdict = home / "cache" / "formats" / digest(path)
        if not config.format:
            with suppress(OSError, ValueError, sqlite3.Error, TaskbayError):
                adopt(registry.adapter_type(verdict.read_text()))
                self.edition = self._load(may_index=False)
                return
        adopt(registry.adapter_type(config.format, config.folder) if config.format else registry.detect(path))
        self.edition = self._load()
        if not config.format:
            with suppress(OSError):
                verdict.parent.mkdir(exist_ok=True)
                verdict.write_text(self.format)

    def _adopt(
        self,
        path: Path,
        hub: HubCopy | None,
        config: TasksetConfig,
        shared_options: Mapping[str, Any],
        adapter_type: registry.AdapterType,
    ) -> None:
        self._type = adapter_type
        self.format = self._type.format
        self.source = Source(self.name, path, self._home / "cache" / self.format, hub)
        self.option_names = [*CommonOptions.model_fields, *self._type.options_type.model_fields]
        for name in config.options.keys() - self.option_names:
            raise InputError(f"{self.name}: unknown option {name!r}. {suggest(name, self.option_names)}")
        self.common = _parse_options(CommonOptions, config, shared_options)
        self.limits = Limits(**self.common.model_dump(include=set(Limits.model_fields)))
        self._options = _parse_options(self._type.options_type, config, shared_options)

    async def refresh(self) -> None:
        """Indexes the source again if it has changed. A failure sets `fault`, and stops no other task set."""
        if time.monotonic() - self._checked_at < self._check_seconds * _CHECK_PAUSE_FACTOR:
            return
        if self._check_seconds < _INLINE_CHECK_SECONDS and not self._has_changed():
            return
        async with self._rebuilding:
            await anyio.to_thread.run_sync(self._follow_change)

    async def close(self) -> None:
        for edition in self._editions:
            await edition.adapter.close()
            edition.index.close()

    def _has_changed(self) -> bool:
        started = time.thread_time()
        try:
            if self.fault or self._fingerprint(self.edition.adapter) != self.edition.fingerprint:
                return True
        except InputError:
            return True
        self._check_seconds, self._checked_at = time.thread_time() - started, time.monotonic()
        return False

    def _follow_change(self) -> None:
        if not self._has_changed():
            return
        self._checked_at, started = 0.0, time.thread_time()
        try:
            self.edition, self.fault = self._load(), None
        except (InputError, InfraError) as error:
            fault = f"{self.name} has changed and cannot be loaded: {error}"
            if fault != self.fault:
                log.warning("%s", fault)
            self.fault = fault
            self._check_seconds, self._checked_at = time.thread_time() - started, time.monotonic()

    def _fingerprint(self, adapter: Adapter[Any]) -> str:
        try:
            return file_version([*adapter.watched(), *filter(None, [self.common.only])])
        except OSError as error:
            raise InputError(f"cannot read {self.source.path}: {error.strerror}") from error

    def _load(self, *, may_index: bool = True) -> Edition:
        adapter = self._type(self.source, self._options)
        fingerprint = self._fingerprint(adapter)
        settings = digest(self.name, self.source.path, self._type, self._options, self.common.only)
        version = digest(LAYOUT_VERSION, fingerprint, code_version(self._type))
        path = self._home / "cache" / "index" / f"{settings}-{version}.sqlite"
        try:
            index = Index(path)
        except sqlite3.Error:
            if not may_index:
                raise
            log.info("indexing %s", self.source.path)
            try:
                build_index(path, self._scan(adapter), str(self.source.path))
            except (OSError, sqlite3.Error) as error:
                raise InfraError(f"cannot index {self.source.path} into {path.parent}: {error}") from error
            index = Index(path)
            for outdated in set(path.parent.glob(f"{settings}-*.sqlite")) - {path}:
                outdated.unlink(missing_ok=True)
        self._editions.append(Edition(adapter, index, fingerprint))
        return self._editions[-1]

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
    types = (
        [registry.adapter_type(config.format, config.folder)]
        if config.format
        else registry.adapter_types().values()
    )
    needed = {name for adapter in types for name in adapter.hub_files(hub.files, options)}
    if not needed:
        shown = ", ".join(hub.files[:12]) + ", ..." * (len(hub.files) > 12)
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
            verdict = json.loads(line)
            if verdict["ok"] is True:
                listed.add(str(verdict["task"]))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}: expected a ref, or JSON with `task` and `ok`"
            ) from error
    return listed
