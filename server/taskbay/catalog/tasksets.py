"""All the task sets being served, and the refs that name their tasks."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
from cachetools import LRUCache

from taskbay.adapters.base import Adapter
from taskbay.catalog.config import Config
from taskbay.catalog.taskset import Snapshot, Taskset
from taskbay.model import InputError, NotFoundError, Task, printable, suggest

_RECENT_REFS = 128


@dataclass(frozen=True)
class Entry:
    """A task as indexed, with where it came from."""

    taskset: Taskset
    snapshot: Snapshot
    position: int
    task: Task

    @property
    def adapter(self) -> Adapter[Any]:
        return self.snapshot.adapter

    async def completed(self) -> Task:
        """The whole task. While it is held, as by an episode, its snapshot's adapter stays open."""
        task = await anyio.to_thread.run_sync(self.adapter.complete, self.task, abandon_on_cancel=True)
        held = task.model_copy()
        weakref.finalize(held, lambda snapshot: None, self.snapshot)
        return held


class Catalog:
    def __init__(self, config: Config, options: Mapping[str, Any], home: Path) -> None:
        """Blocks while it indexes."""
        self.tasksets = {taskset.name: Taskset(taskset, options, home) for taskset in config.tasksets}
        known = {name: None for taskset in self.tasksets.values() for name in taskset.option_names}
        for name in options.keys() - known.keys():
            raise InputError(f"unknown option {name!r}. {suggest(name, known)}")
        self._images: dict[str, str] = {}
        self._images = {self.resolve(ref).task.ref: image for ref, image in config.images.items()}
        self._recent: LRUCache[str, Entry] = LRUCache(_RECENT_REFS)
        self._recent_snapshots: list[Snapshot] = []

    async def refresh(self) -> None:
        for taskset in self.tasksets.values():
            await taskset.refresh()
        snapshots = [taskset.snapshot for taskset in self.tasksets.values()]
        if snapshots != self._recent_snapshots:
            self._recent.clear()
            self._recent_snapshots = snapshots

    async def close(self) -> None:
        for taskset in self.tasksets.values():
            await taskset.close()

    def select(self, name: str | None) -> list[Taskset]:
        """One task set, or all of them."""
        if name is None:
            return list(self.tasksets.values())
        if name not in self.tasksets:
            raise NotFoundError(f"no task set {name!r}. {suggest(name, self.tasksets)}")
        return [self.tasksets[name]]

    def entry(self, taskset: Taskset, position: int) -> Entry:
        snapshot = taskset.snapshot
        task = snapshot.index.task(position)
        update = {
            "taskset": taskset.name,
            "image": self._images.get(f"{taskset.name}/{task.id}", task.image),
            "limits": taskset.limits.over(task.limits),
        }
        return Entry(taskset, snapshot, position, task.model_copy(update=update))

    async def find(self, ref: str) -> Entry:
        await self.refresh()
        entry = self._recent[ref] = self._recent.get(ref) or self.resolve(ref)
        if error := entry.taskset.load_error:
            raise type(error)(str(error))
        return entry

    def resolve(self, ref: str) -> Entry:
        """As `find`, without looking for changes to the sources."""
        ref = printable(ref)
        prefix, _, rest = ref.partition("/")
        named = [t for t in self.tasksets.values() if prefix in (t.name, t.source.path.name)]
        found = self._called(rest, [t for t in named if t.name == prefix] or named)
        found = found or self._called(ref, self.select(None))
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(f"{ref!r} could be {', '.join(entry.task.ref for entry in found[:20])}: use one")
        raise NotFoundError(f"no task {ref!r}. {self._advice(rest if named else ref, named)}")

    def twins(self, entry: Entry) -> list[str]:
        """The refs of the same task in other formats."""
        return [
            self.entry(taskset, position).task.ref
            for taskset in self.tasksets.values()
            if entry.task.identity and taskset.format != entry.taskset.format
            for position in taskset.snapshot.index.named("identity", entry.task.identity)
        ]

    def _called(self, name: str, tasksets: list[Taskset]) -> list[Entry]:
        found = []
        for taskset in tasksets:
            index = taskset.snapshot.index
            position = index.position(name)
            positions = index.named("alias", name) if position is None else [position]
            found += [self.entry(taskset, position) for position in positions]
        return found

    def _advice(self, id: str, named: list[Taskset]) -> str:
        tasksets = named or self.select(None)
        for taskset in tasksets:
            if taskset.load_error:
                return str(taskset.load_error)
        failures = [failure for taskset in tasksets for failure in taskset.snapshot.index.failures]
        for failure in failures:
            if id in (str(failure.position), Path(failure.file).name, Path(failure.file).parent.name):
                return f"It may be the one that failed to load from {failure.file}: {failure.cause}"
        example = next((self.entry(t, 0).task.ref for t in tasksets if t.snapshot.index.count), "NAME/ID")
        unloaded = f" {len(failures)} rows failed to load: see list_tasksets." if failures else ""
        return f"Refs look like {example}; find one with search_tasks or `taskbay tasks`.{unloaded}"
