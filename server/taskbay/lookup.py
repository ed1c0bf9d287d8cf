"""The verbs of `Bay` that need no episode: looking tasks up, and using their keys."""

import shutil
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import NamedTuple

from anyio.to_thread import run_sync
from cachetools import LRUCache

from taskbay import demo
from taskbay.adapters.base import Exports, GradesInBulk, GradesLogs, HasTables, Options
from taskbay.catalog import files, predictions, search, tables
from taskbay.catalog.config import CommonOptions
from taskbay.catalog.files import Workspaces
from taskbay.catalog.predictions import Answer, Grade
from taskbay.catalog.search import Filters, Search
from taskbay.catalog.tasksets import Catalog, Entry
from taskbay.catalog.views import Card, Files, Hits, Rows, Tables, Tasksets, TaskView
from taskbay.episodes.grader import exits_as_errors
from taskbay.grading.outcomes import final_outcome, run_of_outcome
from taskbay.model import BadRow, InputError, NotFoundError, Opening, Outcome, Task, describe, digest
from taskbay.sandboxes.base import Provider

_OPEN_TABLES = 8


class SourceView(NamedTuple):
    """None of it is a secret."""

    path: Path
    format: str
    task_count: int
    failures: Sequence[BadRow]
    """Every row that could not be loaded."""
    common: CommonOptions
    options: Options
    """The format's own."""


class Lookup:
    def __init__(self, catalog: Catalog, provider: Provider, workspaces: Workspaces) -> None:
        self.catalog = catalog
        self.provider = provider
        self._workspaces = workspaces
        self._open_tables: LRUCache[Hashable, tables.OpenTable] = LRUCache(_OPEN_TABLES)

    @property
    def is_demo(self) -> bool:
        return self.catalog.tasksets.keys() == demo.FOLDERS.keys()

    @property
    def taskset_names(self) -> list[str]:
        return list(self.catalog.tasksets)

    @property
    def sources(self) -> dict[str, SourceView]:
        """By task set."""
        views = {}
        for name, taskset in self.catalog.tasksets.items():
            index, options = taskset.snapshot.index, taskset.snapshot.adapter.options
            views[name] = SourceView(
                taskset.source.path, taskset.format, index.count, index.failures, taskset.common, options
            )
        return views

    def source_files(self) -> list[Path]:
        """The files and folders that tasks and their answers are read from."""
        paths = []
        for taskset in self.catalog.select(None):
            paths += [taskset.source.path, *taskset.snapshot.adapter.watched()]
        return paths

    # Looking tasks up. None of these loads a `Key`.

    def indexed_task(self, task: str) -> Task:
        """At once: it may lack its prompt, and the sources are not checked for changes."""
        return self.catalog.resolve(task).task

    async def task_needs(self, ref: str) -> tuple[str | None, str | None]:
        """Its image, and why it cannot run here."""
        entry = self.catalog.resolve(ref)
        if entry.task.unrunnable:
            return entry.task.image, entry.task.unrunnable
        try:
            task = await entry.completed()
            return task.image, task.unrunnable or await entry.adapter.obstacle(task, self.provider)
        except Exception as error:
            return entry.task.image, describe(error)

    async def task_ref(self, task: str) -> str:
        """The full ref of the task that an id, alias or ref names."""
        return (await self.catalog.find(task)).task.ref

    async def list_tasksets(self, *, facet_values: int = search.FACET_VALUES) -> Tasksets:
        await self.catalog.refresh()
        return await run_sync(search.describe_tasksets, self.catalog, facet_values)

    async def search_tasks(
        self,
        query: str = "",
        taskset: str | None = None,
        filters: Filters | None = None,
        limit: int = 20,
        cursor: str | None = None,
        *,
        facet_values: int = search.FACET_VALUES,
    ) -> Hits:
        """Tasks that have every word of `query` and, for each facet in `filters`, one of its values."""
        await self.catalog.refresh()
        return await run_sync(
            lambda: Search(self.catalog, query, taskset, filters).hits(limit, cursor, facet_values)
        )

    async def all_tasks(
        self, query: str = "", taskset: str | None = None, filters: Filters | None = None
    ) -> list[Card]:
        """As `search_tasks`, with no paging."""
        await self.catalog.refresh()
        return await run_sync(lambda: Search(self.catalog, query, taskset, filters).cards())

    async def random_task(
        self, taskset: str | None = None, filters: Filters | None = None, seed: int | None = None
    ) -> Card:
        await self.catalog.refresh()
        return await run_sync(lambda: Search(self.catalog, "", taskset, filters).pick(seed))

    async def get_task(self, task: str) -> TaskView:
        entry = await self.catalog.find(task)
        with exits_as_errors():
            found = await entry.completed()
            obstacle = found.unrunnable or await entry.adapter.obstacle(found, self.provider)
        place = await self._workspaces.locate(entry, found)
        shown = {"title", "facets", "brief", "withheld", "warnings", *Opening.model_fields}
        top_files: list[str] | None = None  # While the workspace is still in an image.
        if isinstance(place, Path):
            top_files = files.top_level(place)
        elif not place:
            top_files = []
        return TaskView(
            **{name: getattr(found, name) for name in shown},
            ref=found.ref,
            format=entry.taskset.format,
            setup={**found.setup, "image": found.image} if found.image else found.setup,
            rollout_args={**entry.taskset.common.rollout, **found.rollout_args},
            files=top_files,
            prev=_neighbour(entry, -1),
            next=_neighbour(entry, +1),
            aliases=[*found.aliases, *self.catalog.twins(entry)],
            runnable=obstacle is None,
            why_not=obstacle,
        )

    async def get_grading(self, task: str) -> str:
        entry = await self.catalog.find(task)
        with exits_as_errors():
            return await run_sync(entry.adapter.grading, await entry.completed())

    async def list_task_files(self, task: str, path: str = "", offset: int = 0, limit: int = 200) -> Files:
        root = await self._workspaces.folder(await self.catalog.find(task))
        if root is None:
            return Files(files=[], total=0, next_offset=None)
        return await run_sync(files.list_files, root, path, offset, limit)

    async def read_task_file(self, task: str, path: str, offset: int = 0, limit: int | None = None) -> str:
        """`offset` and `limit` count bytes."""
        return await run_sync(files.read_window, await self._workspace(task), path, offset, limit)

    async def read_task_bytes(self, task: str, path: str) -> bytes:
        return await run_sync(files.read_bytes, await self._workspace(task), path)

    async def list_tables(
        self, task: str, system: str | None = None, limit: int = tables.DEFAULT_ROWS, offset: int = 0
    ) -> Tables:
        entry = await self.catalog.find(task)
        return await run_sync(lambda: tables.list_tables(_databases(entry), system, limit, offset))

    async def read_table(
        self,
        task: str,
        table: str,
        system: str | None = None,
        limit: int = tables.DEFAULT_ROWS,
        offset: int = 0,
    ) -> Rows:
        entry = await self.catalog.find(task)
        key = entry.snapshot.index, entry.position, system, table
        if key in self._open_tables and (rows := self._open_tables[key].glimpse(limit, offset)):
            return rows
        opened = await run_sync(lambda: tables.OpenTable(_databases(entry), table, system))
        self._open_tables[key] = opened
        return await run_sync(opened.read, limit, offset)

    # Using a task's `Key` with no episode.

    async def key_digests(self, tasks: Iterable[str]) -> dict[str, str]:
        """Each changes with the gold, hidden tests or image name. Keep them private, as a `Key` is."""
        return await run_sync(_key_digests, self.catalog, tasks, abandon_on_cancel=True)

    async def export_task(self, ref: str, folder: Path) -> None:
        """Writes it in Harbor's layout, answers included, as the new `folder`. A failure leaves none."""
        entry = self.catalog.resolve(ref)
        adapter = entry.adapter
        if not isinstance(adapter, Exports):
            raise InputError(f"{entry.taskset.format} tasks cannot be exported")
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"cannot create {folder}: {error.strerror}") from error
        try:
            task = await entry.completed()
            await run_sync(lambda: adapter.export(task, entry.adapter.key(task), folder))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def read_answers(self, path: Path) -> list[Answer | Grade]:
        """In file order. A row that cannot be graded is a `Grade` already, with no reward and its fault."""
        return predictions.read_answers(self.catalog, path)

    @property
    def bulk_tasksets(self) -> set[str]:
        tasksets = self.catalog.select(None)
        return {taskset.name for taskset in tasksets if isinstance(taskset.snapshot.adapter, GradesInBulk)}

    async def grade_in_bulk(self, answers: Sequence[Answer], emit: Callable[[Grade], None]) -> None:
        """Emits grades in order, and stores nothing. The answers are all for one of `bulk_tasksets`."""
        adapter = self.catalog.tasksets[answers[0].task.taskset].snapshot.adapter
        assert isinstance(adapter, GradesInBulk)
        refs = (answer.task.ref for answer in answers)
        pairs = [(answer.task, answer.text) for answer in answers]
        async with aclosing(adapter.grade_all(pairs)) as outcomes:
            async for outcome in outcomes:
                emit(_grade(next(refs), outcome))

    async def grade_log(self, ref: str, log: Path) -> Grade:
        """Scores a saved test log, and runs nothing."""
        try:
            entry = self.catalog.resolve(ref)
            ref, adapter, task = entry.task.ref, entry.adapter, await entry.completed()
            if not isinstance(adapter, GradesLogs):
                raise InputError(f"{entry.taskset.format} tasks are not graded from logs")
            key = await run_sync(entry.adapter.key, task)
            return _grade(ref, await run_sync(adapter.grade_log, task, key, log))
        except Exception as error:
            return Grade(ref, None, f"{log}: {describe(error)}")

    async def _workspace(self, task: str) -> Path:
        entry = await self.catalog.find(task)
        if root := await self._workspaces.folder(entry):
            return root
        raise NotFoundError(f"{entry.task.ref} has no workspace files")


def _databases(entry: Entry) -> Mapping[str, Path]:
    adapter = entry.adapter
    return adapter.databases(entry.adapter.complete(entry.task)) if isinstance(adapter, HasTables) else {}


def _neighbour(entry: Entry, step: int) -> str | None:
    index, position = entry.snapshot.index, entry.position + step
    return f"{entry.taskset.name}/{index.task(position).id}" if 0 <= position < index.count else None


def _key_digests(catalog: Catalog, refs: Iterable[str]) -> dict[str, str]:
    """It blocks. It leaves out tasks that cannot be loaded, and task sets whose digests do not repeat."""
    digests, repeats = {}, dict[str, bool]()
    for ref in refs:
        with suppress(Exception):
            entry = catalog.resolve(ref)
            adapter, task = entry.adapter, entry.adapter.complete(entry.task)
            key = adapter.key(task)
            key_digest = adapter.key_digest(task, key)
            if task.taskset not in repeats:  # A key may hold an object that is known only by its address.
                repeats[task.taskset] = key_digest == adapter.key_digest(task, adapter.key(task))
            if repeats[task.taskset]:
                digests[ref] = digest(key_digest, task.image)
    return digests


def _grade(ref: str, outcome: Outcome) -> Grade:
    """With the `info` that an episode would have."""
    return Grade(ref, outcome.reward, outcome.reason, final_outcome(run_of_outcome(outcome)).info)
