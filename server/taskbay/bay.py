"""`Bay`: the one async API that every surface calls."""

import logging
import math
import secrets
import shutil
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Hashable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync
from cachetools import LRUCache

from taskbay import demo
from taskbay.adapters.base import (
    Adapter,
    Exports,
    GradesInBulk,
    GradesLogs,
    HasTables,
    NoSolutionError,
    Options,
)
from taskbay.adapters.export_hosts import allow_hosts
from taskbay.adapters.host_variables import host_variable_obstacle
from taskbay.adapters.secrets import HasSecrets, secrets_in
from taskbay.catalog import files, predictions, search, tables
from taskbay.catalog.config import CommonOptions, home_folder, load_config
from taskbay.catalog.digests import content_digests, key_digests
from taskbay.catalog.files import Workspaces
from taskbay.catalog.needs import Needs, needs_of
from taskbay.catalog.predictions import Answer, Grade
from taskbay.catalog.search import Filters, Search
from taskbay.catalog.tasksets import Catalog, Entry
from taskbay.catalog.views import Card, Files, Hits, Rows, Tables, Tasksets, TaskView
from taskbay.episodes import cleaning, servers, unconfirmed
from taskbay.episodes.arguments import validated
from taskbay.episodes.database import open_database
from taskbay.episodes.episode import Ending, Episode, not_running
from taskbay.episodes.grader import ServedTask, exits_as_errors
from taskbay.episodes.listings import Listing
from taskbay.episodes.manager import Capacity, Episodes, ForkCount, Labels
from taskbay.episodes.overviews import Alike, Overview
from taskbay.episodes.records import Records
from taskbay.episodes.store import Store
from taskbay.episodes.tools import Submit
from taskbay.episodes.values import checked_notes
from taskbay.episodes.verdicts import Verdict, Verdicts
from taskbay.episodes.views import (
    EpisodeDetail,
    EpisodePage,
    EpisodeSummary,
    EpisodeView,
    Forks,
    Load,
    Origin,
    Result,
    RunCard,
    Usage,
)
from taskbay.grading.faults import TABLE, Evidence, Fault
from taskbay.grading.outcomes import final_outcome, run_of_outcome
from taskbay.llm.recording import TRANSCRIPT, ModelCalls, read_calls
from taskbay.model import (
    BadRow,
    InfraError,
    InputError,
    JsonObject,
    Limits,
    NotFoundError,
    Opening,
    Outcome,
    Secrets,
    Task,
    TaskbayError,
    ToolError,
    describe,
    digest,
    printable,
    suggest,
)
from taskbay.sandboxes.base import Mount, Progress, Provider, Sandbox, SandboxSpec, Tenant
from taskbay.sandboxes.base import Result as CommandResult
from taskbay.sandboxes.egress.policy import grading_note, shown_setup
from taskbay.sandboxes.lease import Extras, Lease
from taskbay.sandboxes.providers import local_providers, make_provider

log = logging.getLogger(__name__)

_RECOVERY_PAUSE_SECONDS = 30
_CLOSING_SECONDS = 60
_COMMAND_SECONDS = 120
_POLL_SECONDS = 0.25
_OPEN_TABLES = 8
_CARDS_AT_ONCE = 5000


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


class Bay:
    """Lookup and episodes over some task sets. Make one with `Bay.open`.

    A verb's `wait_seconds` bounds how long it waits for a start or a grade; None waits until that is done.
    """

    def __init__(
        self, catalog: Catalog, provider: Provider, store: Store, group: TaskGroup, room: Capacity
    ) -> None:
        self.home = provider.tenant.home
        self.catalog = catalog
        self.provider = provider
        self._cleanup = servers.Cleanup(store, provider)
        self.episodes = Episodes(store, self._cleanup, self._find, group, room)
        self._verdicts = Verdicts(store.database)
        cache = self.home / "cache" / "workspaces"
        self._workspaces = Workspaces(cache, provider, group, self._cleanup.register)
        self._open_tables: LRUCache[Hashable, tables.OpenTable] = LRUCache(_OPEN_TABLES)

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        *sources: str | Path,
        sandbox: str | None = None,
        format: str | type[Adapter[Any]] | None = None,
        options: Mapping[str, Any] | None = None,
        images: Mapping[str, str] | None = None,
        config: str | Path | None = None,
        home: str | Path | None = None,
        warm: int = 0,
        recover: bool = True,
        **capacity: float,
    ) -> AsyncIterator[Self]:
        """Serves `sources` (each `[NAME=]PATH`), else those of the config file, else the demo tasks.

        `options` apply to every task set whose format knows them, and `capacity` takes the fields of
        `Capacity`. With `recover`, what dead servers left in `home` is graded or removed. Leaving the block
        ends running episodes and waits for grading; on an error, stored submissions wait for the next server.
        """
        room = validated(Capacity, capacity)
        settings = load_config(sources, config, format)
        tasksets = settings.tasksets or load_config(demo.SOURCES, config, None).tasksets
        images = {**settings.images, **(images or {})}
        settings = settings.model_copy(update={"tasksets": tasksets, "images": images})
        tenant = Tenant(home_folder(home), secrets.token_hex(6))
        provider = make_provider(sandbox or settings.sandbox, tenant, warm=warm)
        try:
            async with AsyncExitStack() as stack:
                # First in and last out: no other server acts for this one while it can still write.
                await stack.enter_async_context(servers.alive(tenant))
                database = await stack.enter_async_context(open_database(tenant.home / "store.sqlite"))
                catalog = await run_sync(
                    Catalog, settings, options or {}, tenant.home, abandon_on_cancel=True
                )
                group = anyio.create_task_group()
                bay = cls(catalog, provider, Store(database, tenant.server), group, room)
                stack.push_async_callback(bay._close)
                await stack.enter_async_context(group)
                if recover:
                    await bay.episodes.recover()
                    group.start_soon(bay._keep_recovering)
                yield bay
                await bay.episodes.drain()
                group.cancel_scope.cancel()
        except BaseExceptionGroup as errors:
            raise _unwrapped(errors) from None

    @staticmethod
    @asynccontextmanager
    async def open_records(home: str | Path | None = None) -> AsyncIterator[Records]:
        """The stored runs alone, for reports: no source is read, and no server starts."""
        async with open_database(home_folder(home) / "store.sqlite") as database:
            yield Records(Store(database, server=""))

    clean = staticmethod(cleaning.clean)

    @property
    def server_id(self) -> str:
        """Tells this server from the others that share its state folder."""
        return self.provider.tenant.server

    async def sandbox_obstacles(self) -> dict[str, str | None]:
        """Each provider on this machine, and the chosen one, with why it cannot be used."""
        obstacles: dict[str, str | None] = {}
        for provider in local_providers(self.provider.tenant, on_error=obstacles.__setitem__):
            obstacles[provider.name] = await provider.obstacle()
            await provider.close()
        if self.provider.is_remote:
            obstacles[self.provider.name] = await self.provider.obstacle()
        return obstacles

    def load(self) -> Load:
        """Its episodes by status, the sandboxes held and queued for, and the store's backlog."""
        return self.episodes.load()

    @property
    def isolates(self) -> bool:
        """Whether sandboxes keep an agent from this machine's files."""
        return self.provider.isolates

    async def has_image(self, image: str) -> bool:
        """Whether a start of it would need no download."""
        try:
            return await self.provider.has_image(image)
        except InfraError:
            return False

    async def image_id(self, image: str) -> str | None:
        """What the name stands for here and now, if that can be told."""
        try:
            return await self.provider.image_id(image)
        except InfraError:
            return None

    @property
    def is_demo(self) -> bool:
        """Whether it serves just the bundled tasks."""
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
        needs = await self.examine_task(ref)
        return needs.image, needs.obstacle

    async def task_specs(self, task: str) -> Sequence[SandboxSpec]:
        """Keep them private: a set-up script may name hidden files."""
        entry = await self.catalog.find(task)
        found = await entry.completed()
        if found.unrunnable:
            raise InfraError(found.unrunnable)
        return await run_sync(entry.adapter.sandbox_specs, found)

    async def prepare_task(self, task: str, progress: Progress | None = None) -> None:
        """Fetches, builds and sets up its images. Raises `InfraError`."""
        for spec in await self.task_specs(task):
            if obstacle := await self.provider.obstacle(spec):
                raise InfraError(obstacle)
            await self._cleanup.register()
            await self.provider.prepare(spec, progress)

    async def trim_images(self, max_bytes: int) -> None:
        """Evicts the least recently used of what taskbay fetched or built, but nothing in use, to fit."""
        await self.provider.trim_cache(max_bytes)

    def host_variable_obstacle(self, names: Collection[str]) -> str:
        """One message for all the tasks that lack any of these variables of the host's."""
        options = [source.options for source in self.sources.values()]
        allowed = {name for each in options for name in getattr(each, "allow_env", ())}
        return host_variable_obstacle(names, allowed)

    async def task_ref(self, task: str) -> str:
        """The full ref of the task that an id, alias or ref names."""
        return (await self.catalog.find(task)).task.ref

    async def list_tasksets(self, *, facet_values: int = search.FACET_VALUES) -> Tasksets:
        """Each with its facets, its reward design and the rows that failed to load."""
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
        without: Filters | None = None,
    ) -> Hits:
        """Tasks that have every word of `query` and, for each facet in `filters`, one of its values.

        They have none of the values in `without`. A query that is a task's ref finds that task.
        """
        await self.catalog.refresh()
        return await run_sync(
            lambda: Search(self.catalog, query, taskset, filters, without).hits(limit, cursor, facet_values)
        )

    async def all_tasks(
        self, query: str = "", taskset: str | None = None, filters: Filters | None = None
    ) -> list[Card]:
        """As `search_tasks`, with no paging."""
        await self.catalog.refresh()
        return await run_sync(lambda: Search(self.catalog, query, taskset, filters).cards())

    async def task_refs(self, query: str = "", filters: Filters | None = None) -> list[str]:
        """Those of `all_tasks`, in a tenth of the memory."""

        def find() -> list[str]:
            found, refs = Search(self.catalog, query, None, filters), list[str]()
            while cards := found.cards(len(refs), _CARDS_AT_ONCE):
                refs += [card.ref for card in cards]
            return refs

        await self.catalog.refresh()
        return await run_sync(find)

    async def random_task(
        self, taskset: str | None = None, filters: Filters | None = None, seed: int | None = None
    ) -> Card:
        """The same seed gives the same task."""
        await self.catalog.refresh()
        return await run_sync(lambda: Search(self.catalog, "", taskset, filters).pick(seed))

    async def get_task(self, task: str) -> TaskView:
        """Its brief, the agent's exact prompt, its set-up, and whether it can run here."""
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
        setup = {**found.setup, "image": found.image} if found.image else found.setup
        if found.needs_sandbox and (hosts := entry.taskset.common.allowed_hosts) is not None:
            setup = shown_setup(setup, hosts)
        return TaskView(
            **{name: getattr(found, name) for name in shown},
            ref=found.ref,
            format=entry.taskset.format,
            setup=setup,
            rollout_args={**entry.taskset.common.rollout, **found.rollout_args},
            files=top_files,
            prev=_neighbour(entry, -1),
            next=_neighbour(entry, +1),
            aliases=[*found.aliases, *self.catalog.twins(entry)],
            runnable=obstacle is None,
            why_not=obstacle,
        )

    async def whole_tasks(self, tasks: Sequence[str]) -> list[Task]:
        """With their prompts and all `rollout_args`, at little cost each. One that fails is `unrunnable`."""
        await self.catalog.refresh()
        return await run_sync(lambda: [_whole(self.catalog.resolve(task)) for task in tasks])

    async def get_grading(self, task: str) -> str:
        """How its reward is decided, in Markdown, with the answers withheld."""
        entry = await self.catalog.find(task)
        with exits_as_errors():
            found = await entry.completed()
            text = await run_sync(entry.adapter.grading, found)
        if found.needs_sandbox and (hosts := entry.taskset.common.allowed_hosts) is not None:
            return f"{text.rstrip()}\n\n{grading_note(hosts)}"
        return text

    async def list_task_files(self, task: str, path: str = "", offset: int = 0, limit: int = 200) -> Files:
        """Its workspace as the agent finds it. One that lives in an image is copied out once."""
        root = await self._workspaces.folder(await self.catalog.find(task))
        if root is None:
            return Files(files=[], total=0, next_offset=None)
        return await run_sync(files.list_files, root, path, offset, limit)

    async def read_task_file(
        self, task: str, path: str, offset: int = 0, limit: int | None = None, *, plain: bool = False
    ) -> str:
        """`offset` and `limit` count bytes. With `plain`, a document is not previewed."""
        return await run_sync(files.read_window, await self._workspace(task), path, offset, limit, plain)

    async def read_task_bytes(self, task: str, path: str) -> bytes:
        """A whole workspace file, of up to 32 MB."""
        return await run_sync(files.read_bytes, await self._workspace(task), path)

    async def locate_task_file(self, task: str, path: str) -> Path:
        """Where a workspace file is on this machine, to stream one that is too large to be read whole."""
        return await run_sync(files.locate, await self._workspace(task), path)

    async def read_task_csv(self, task: str, path: str, offset: int = 0, limit: int = 100) -> Rows:
        """`offset` and `limit` count the rows after the first, which names the columns."""
        return await run_sync(files.read_csv, await self._workspace(task), path, offset, limit)

    async def list_tables(
        self, task: str, system: str | None = None, limit: int = tables.DEFAULT_ROWS, offset: int = 0
    ) -> Tables:
        """Those of its untouched databases, with their columns and row counts."""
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
        """Up to 500 rows of an untouched table. Long cells are cut."""
        entry = await self.catalog.find(task)
        key = entry.snapshot.index, entry.position, system, table
        if key in self._open_tables and (rows := self._open_tables[key].glimpse(limit, offset)):
            return rows
        opened = await run_sync(lambda: tables.OpenTable(_databases(entry), table, system))
        self._open_tables[key] = opened
        return await run_sync(opened.read, limit, offset)

    async def examine_task(self, ref: str) -> Needs:
        """As `task_needs`, with its sandboxes and every image that they start from."""
        return await needs_of(self.catalog.resolve(ref), self.provider)

    async def free_sandbox_bytes(self, image: str) -> int | None:
        """On the disk that sandboxes write to, if that can be told. It starts one of `image` to ask."""
        with suppress(TaskbayError):
            async with Lease(self.provider, log.debug, self._cleanup.register) as lease:
                space = await (await lease.start(SandboxSpec(image=image))).disk_space()
                return space.free if space else None
        return None

    async def run_in_image(self, spec: SandboxSpec, command: str) -> CommandResult:
        """In a new sandbox that has the spec's image and platform, and nothing else of it."""
        async with Lease(self.provider, log.debug, self._cleanup.register) as lease:
            sandbox = await lease.start(SandboxSpec(image=spec.image, platform=spec.platform))
            return await sandbox.run(command, timeout=_COMMAND_SECONDS)

    async def faster_sandbox(self, specs: Sequence[SandboxSpec]) -> str | None:
        """A provider that could run all of `specs` here, and starts sooner than the one that `auto` takes."""
        try:
            chosen = await self.provider.resolve()
        except InfraError:
            return None
        if chosen is self.provider or chosen.is_fast:
            return None
        for provider in local_providers(self.provider.tenant, on_error=lambda name, error: None):
            if provider.is_fast and provider.isolates:
                obstacles = [await provider.obstacle(spec) for spec in (None, *specs)]
                await provider.close()
                if not any(obstacles):
                    return provider.name
        return None

    # Using a task's `Key` with no episode.

    async def key_digests(self, tasks: Iterable[str]) -> dict[str, str]:
        """Each changes with the gold, hidden tests or image name. Keep them private, as a `Key` is."""
        return await run_sync(key_digests, self.catalog, tasks, abandon_on_cancel=True)

    async def task_secrets(self, task: str) -> Secrets:
        """Its solution, hidden tests and gold, for `audit` to look for. They are a `Key`, for no surface."""
        entry = await self.catalog.find(task)
        with exits_as_errors():
            adapter, found = entry.adapter, await entry.completed()
            if found.unrunnable:
                raise InfraError(found.unrunnable)
            key = await run_sync(entry.adapter.key, found)
            if isinstance(adapter, HasSecrets):
                return await run_sync(adapter.secrets, found, key)
            return await run_sync(secrets_in, key)

    async def record_verdict(self, verdict: Verdict) -> None:
        """Keeps what `check` or `audit` said of a task, until its prompt, key or image name changes."""
        digests = await run_sync(content_digests, self.catalog, [verdict.task], abandon_on_cancel=True)
        if verdict.task in digests:
            await self._verdicts.record(verdict, digests[verdict.task])

    async def task_verdicts(self, task: str) -> list[Verdict]:
        """The latest of `check` and of `audit`, on the task as it is now. They quote nothing of its `Key`."""
        ref = await self.task_ref(task)
        if not (verdicts := await self._verdicts.of_task(ref)):
            return []
        digests = await run_sync(content_digests, self.catalog, [ref], abandon_on_cancel=True)
        return verdicts.get(digests.get(ref, ""), [])

    async def unsound_tasks(self) -> set[str]:
        """The refs whose latest check or latest audit failed, on the task as it is now."""
        await self.catalog.refresh()
        failures = await self._verdicts.failures()
        refs = {ref for ref, _ in failures if ref.partition("/")[0] in self.catalog.tasksets}
        digests = await run_sync(content_digests, self.catalog, refs, abandon_on_cancel=True)
        return {ref for ref, content in failures & digests.items()}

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
            if (hosts := entry.taskset.common.allowed_hosts) is not None:
                await run_sync(allow_hosts, folder, hosts)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def read_answers(self, path: Path) -> list[Answer | Grade]:
        """In file order. A row that cannot be graded is a `Grade` already, with no reward and its fault."""
        return predictions.read_answers(self.catalog, path)

    @property
    def bulk_tasksets(self) -> set[str]:
        """Those whose answers `grade_in_bulk` takes."""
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

    # Starting episodes.

    async def start_episode(
        self,
        task: str,
        max_steps: int | None = None,
        timeout_minutes: float | None = None,
        auto_submit: bool | None = None,
        *,
        wait_seconds: float | None = None,
        run: str | None = None,
        sample: int | None = None,
        notes: JsonObject | None = None,
        system_prompt: str | None = None,
        mounts: Sequence[Mount] = (),
        has_door: bool = False,
    ) -> EpisodeView:
        """A limit left at None is the task set's, and 0 is none. `run` and `sample` label it for reports.

        `system_prompt` takes the place of the task's own, and an empty one removes it.
        `mounts` are folders of ours for the agent's sandbox, and `has_door` says that its `listen` will be
        called. Forks keep both, and grading's own sandboxes get neither.
        """
        given = {"max_steps": max_steps, "timeout_minutes": timeout_minutes, "auto_submit": auto_submit}
        labels = vars(validated(Labels, {"run": run, "sample": sample}))
        notes = checked_notes(notes or {})
        if system_prompt is not None:
            labels["system_prompt"] = printable(system_prompt) or None
        extras = validated(Extras, {"mounts": mounts, "has_door": has_door})
        episode = await self.episodes.start(task, validated(Limits, given), extras, notes=notes, **labels)
        return await episode.watch(wait_seconds)

    async def grade(
        self,
        task: str,
        answer: str,
        *,
        wait_seconds: float | None = None,
        run: str | None = None,
        sample: int | None = None,
    ) -> EpisodeView:
        """Grades an answer with no work behind it: a query, a text or a patch."""
        if not isinstance(answer, str):
            raise InputError(f"answer must be text, not {type(answer).__name__}")
        answer = printable(answer)
        Submit.parse({"answer": answer})
        labels = validated(Labels, {"run": run, "sample": sample})
        episode = await self.episodes.grade(task, answer, **vars(labels))
        return await episode.watch(wait_seconds)

    async def solve(self, task: str) -> EpisodeView:
        """Plays the reference solution through the agent's tools. With none, raises `NoSolutionError`."""
        episode = await self.episodes.solve(task)
        try:
            view = await episode.wait(None, "starting")
        finally:
            episode.end(Ending("abandoned", "the check was stopped"))
        if episode.lacks_solution:
            raise NoSolutionError(view.reason)
        return view

    async def record_failed_start(self, task: str, reason: str, **labels: Any) -> EpisodeView:
        """An Unscored episode for a task that could not be started, so that its run counts it."""
        entry = self.catalog.resolve(task)
        return await self.episodes.refuse(ServedTask(entry.task, entry.adapter, False), reason, **labels)

    async def do_nothing(self, task: str) -> EpisodeView:
        """Submits the untouched task, as the counterpart of `solve`."""
        episode = await self.episodes.start(task, Limits(), reference=True)
        answer = None if episode.task.needs_sandbox else ""
        return await self._end(episode.id, Ending("submitted", answer), None)

    async def start_reference_episode(self, task: str) -> EpisodeView:
        """For looking into a task: it has no limits, is no attempt, and no surface shows its work."""
        limits = Limits(max_steps=0, timeout_minutes=0, auto_submit=False)
        episode = await self.episodes.start(task, limits, reference=True)
        return await episode.watch(None)

    async def apply_solution(self, episode: str) -> str | None:
        """Plays the reference solution in a reference episode, up to its submit. Gives the answer for it."""
        return await self._running(episode).apply_solution()

    async def apply_submission(self, episode: str, earlier: str) -> bool:
        """Puts the work that `earlier` handed in into a running episode. False if it was not kept whole."""
        store = self.episodes.store
        if not (await store.ownership(earlier)).submitted:
            return False
        return await self._running(episode).restore(await store.submission(earlier))

    # The verbs that take an episode's id. They work alike on live and on stored episodes.

    async def call(self, episode: str, tool: str, /, **arguments: Any) -> str:
        """Calls a work tool, or a system's tool under its own name. A failure raises `ToolError`."""
        return await self.call_tool(episode, tool, arguments)

    async def call_tool(
        self, episode: str, tool: str, arguments: Mapping[str, Any], *, wait_seconds: float | None = None
    ) -> str:
        """As `call`. This is the agent's side, so `submit` tells no outcome."""
        if tool == "submit":
            try:
                answer = Submit.parse_call(arguments).answer
            except ToolError as error:
                self.record_rejected_call(episode, tool, arguments, str(error))
                raise
            return receipt(await self.submit(episode, answer, wait_seconds=wait_seconds))
        if live := self.episodes.live.get(episode):
            return await live.call(tool, arguments, wait_seconds)
        raise not_running(await self.view_episode(episode))

    def record_rejected_call(
        self, episode: str, tool: str, arguments: Mapping[str, Any], message: str
    ) -> None:
        """Keeps, as a failed step, a call that was turned down before it was made. No limit counts it."""
        if live := self.episodes.live.get(episode):
            live.record_rejected_call(tool, arguments, message)

    async def submit(
        self, episode: str, answer: str | None = None, *, wait_seconds: float | None = None
    ) -> EpisodeView:
        """Hands the work in. A repeat changes nothing. A task of several steps gives its next prompt."""
        answer = Submit.parse({"answer": printable(answer) if isinstance(answer, str) else answer}).answer
        if live := self.episodes.live.get(episode):
            return await live.submit(answer, wait_seconds)
        return await self._stored_ending(episode, wait_seconds)

    async def fork_episode(
        self,
        episode: str,
        count: int = 1,
        *,
        wait_seconds: float | None = None,
        run: str | None = None,
        notes: JsonObject | None = None,
    ) -> Forks:
        """New episodes with a running one's files, steps and used limits, but not its processes.

        They are no independent attempts, so they belong to no run unless `run` names one.
        """
        count = validated(ForkCount, {"count": count}).count
        labels = {"run": validated(Labels, {"run": run}).run, "notes": checked_notes(notes or {})}
        forks = await self.episodes.fork(episode, count, wait_seconds, **labels)
        return Forks(episodes=[await self.get_episode(fork.id) for fork in forks])

    async def end_episode(self, episode: str, *, wait_seconds: float | None = None) -> EpisodeView:
        """Abandons the episode and frees its sandbox. Under `auto_submit` its work is graded instead."""
        return await self._end(episode, Ending("abandoned", "it was ended by the operator"), wait_seconds)

    async def expire_episode(self, episode: str, reason: str) -> EpisodeView:
        """Ends it as a step or time limit does: the agent gave up or ran out of something."""
        return await self._end(episode, Ending("limit", reason), None)

    async def fail_episode(self, episode: str, reason: str) -> EpisodeView:
        """Ends it Unscored, for a fault of the harness such as a model endpoint that is down."""
        return await self._end(episode, Ending("failed", reason), None)

    async def stop_episode(self, episode: str, fault: Fault, reason: str) -> EpisodeView:
        """Ends it for a harness that names what happened. The table of faults says whether a 0 may follow."""
        if TABLE[fault].zero_needs is Evidence.NEVER:
            return await self.fail_episode(episode, reason)
        return await self.expire_episode(episode, reason)

    async def confirm_time_limit(self, episode: str) -> EpisodeView:
        """Its harness lost no time to an outage, so the score that was held back for its word stands."""
        return await unconfirmed.confirm(self.episodes.store, episode)

    async def is_graded_in_place(self, episode: str) -> bool:
        """Whether its submission is the agent's own sandbox, which goes when the episode ends."""
        return bool((await self.episodes.store.ownership(episode)).held)

    async def regrade(self, episode: str, *, wait_seconds: float | None = None) -> EpisodeView:
        """Grades an Unscored episode's stored submission again. A score is final, and comes back as it is."""
        await self.episodes.regrade(episode)
        return await self.view_episode(episode, wait_seconds)

    async def view_episode(self, episode: str, wait_seconds: float | None = 0) -> EpisodeView:
        """As `get_episode`, without the steps and files."""
        deadline = anyio.current_time() + (math.inf if wait_seconds is None else wait_seconds)
        while not (live := self.episodes.live.get(episode)):
            view, is_orphan = await self.episodes.stored(episode)
            if is_orphan:
                reason = (
                    f"its server stopped. It waits for one that has {view.task} with the same source, "
                    "options and a working sandbox, or for regrade"
                )
                return view.model_copy(update={"reason": reason})
            if view.is_over or anyio.current_time() >= deadline:
                return view
            await anyio.sleep(_POLL_SECONDS)
        return live.view if wait_seconds == 0 else await live.watch(deadline - anyio.current_time())

    async def get_episode(
        self, episode: str, wait_seconds: float | None = 0, offset: int = 0, limit: int | None = None
    ) -> EpisodeDetail:
        """Waits for a start or a grade; for an episode known to be running, for its end. Steps are paged."""
        view = await self.view_episode(episode, wait_seconds)
        steps = await self.episodes.store.steps(episode, offset, limit)
        return EpisodeDetail(**dict(view), steps=steps, files=await self._public_files(view))

    async def read_episode_file(self, episode: str, name: str) -> bytes:
        """One of the `files` that `get_episode` names, such as the submitted patch."""
        names = await self._public_files(await self.view_episode(episode))
        if name not in names:
            raise NotFoundError(f"episode {episode} has no file {name!r}. {suggest(name, names)}")
        return await self.episodes.store.file(episode, name)

    async def all_episode_files(self, episode: str) -> dict[str, bytes]:
        """With the private ones, which may quote answers: for the user's own disk, and no surface."""
        return await Records(self.episodes.store).all_files(episode)

    async def model_calls(self, episode: str) -> ModelCalls:
        """The calls that its agent made of a model, if they were recorded."""
        if TRANSCRIPT not in await self._public_files(await self.view_episode(episode)):
            return ModelCalls([])
        return await run_sync(read_calls, await self.episodes.store.file(episode, TRANSCRIPT))

    async def episode_origin(self, episode: str) -> Origin:
        """Servers share a store, so its ref may name another source's task here, or none."""
        task, played, source = await self.episodes.store.origin(episode)
        try:
            entry = await self.catalog.find(task)
        except InputError:
            return Origin(source, False)
        if played == digest(entry.task.id, entry.task.brief):  # Completing a task may download it.
            return Origin(source, True)
        return Origin(source, played in await _question_digests(entry))

    async def annotate_episode(
        self, episode: str, notes: JsonObject, files: Mapping[str, bytes] | None = None
    ) -> None:
        """Merges a harness's own `notes` into the episode's, and keeps `files` with it."""
        notes = checked_notes(notes)
        if live := self.episodes.live.get(episode):
            live.annotate(notes)
        else:
            await self.view_episode(episode)
        self.episodes.store.annotate(episode, notes, files or {})

    def before_hand_in(self, episode: str, settle: Callable[[], Awaitable[object]]) -> None:
        """Has `settle` awaited whenever an open episode's turn ends, before its work is collected.

        It is a harness's last chance to annotate. A note `outage` then makes any reward under 1 null.
        Of several, the one that was given last comes first.
        """
        if live := self.episodes.live.get(episode):
            live.before_hand_in.insert(0, settle)

    def live_episode(self, episode: str) -> EpisodeView | None:
        """As `view_episode`, at once, if the episode is open on this server."""
        live = self.episodes.live.get(episode)
        return live.view if live else None

    def is_queued(self, episode: str) -> bool:
        """Whether it is waiting for one of `max_sandboxes`."""
        return episode in self.episodes.live and self.episodes.live[episode].is_queued

    def pause_clock(self, episode: str, seconds: float) -> None:
        """Stops an open episode's time limit and idle expiry for so long from now. 0 lets them go on."""
        if live := self.episodes.live.get(episode):
            live.pause_clock(seconds)

    def episode_sandbox(self, episode: str) -> Sandbox:
        """Where a running episode's agent works. What is done in it directly is recorded as no step."""
        if sandbox := self._running(episode).sandbox:
            return sandbox
        raise InputError(f"episode {episode} has no sandbox")

    async def list_episodes(
        self,
        task: str | None = None,
        status: str | None = None,
        run: str | None = None,
        limit: int | None = 50,
        offset: int = 0,
        listing: Listing | None = None,
    ) -> EpisodePage:
        """Newest first, from every server that shares this state folder. A task's twins count as it.

        `listing` has more filters, and other orders.
        """
        listing, listings = listing or Listing(), self.episodes.store.listings
        asked = {"status": status, "run": run}
        wanted = {column: [value] for column, value in asked.items() if value is not None}
        if task is not None:
            try:
                entry = await self.catalog.find(task)
                wanted["task"] = [entry.task.ref, *self.catalog.twins(entry)]
                if not listing.other_sources:
                    entries = map(self.catalog.resolve, wanted["task"])
                    wanted["digest"] = [own for each in entries for own in await _question_digests(each)]
            except NotFoundError:
                if not (await listings.page({"task": [task]}, 0, 0, Listing())).total:
                    raise
                wanted["task"] = [task]
        page = await listings.page(wanted, limit, offset, listing)
        for position, stored in enumerate(page.episodes):
            if live := self.live_episode(stored.episode):  # Its count is not stored until it ends.
                page.episodes[position] = stored.model_copy(update={"step_count": live.step_count})
        return page

    async def list_runs(self, name: str | None = None) -> list[RunCard]:
        """All, the latest worked on first, or the one of that `name`. `list_episodes` has their episodes."""
        return await self.episodes.store.listings.runs(name)

    async def run_results(self, run: str, tasks: Sequence[str] | None = None) -> list[Result]:
        """Every attempt of a run, or at its `tasks`, oldest first, as `Outcomes` takes them."""
        listings = self.episodes.store.listings
        return await (listings.results(run) if tasks is None else listings.task_results(run, tasks))

    async def run_overview(self, run: str) -> Overview:
        """A run as the store sums it up: `summary_of` its `totals` is the report's summary."""
        return await self.episodes.store.overviews.overview(run)

    async def run_facets(self, run: str) -> list[Alike]:
        """The attempts that stand, grouped by their facets."""
        return await self.episodes.store.overviews.by_facets(run)

    async def run_rewards(self, run: str) -> dict[str, list[float]]:
        """By task, the rewards that the report counts. They are read far sooner than `run_results`."""
        return await self.episodes.store.overviews.rewards(run)

    async def run_usage(self, run: str) -> tuple[Usage, Usage]:
        """The tokens and money of its agent's model and of its judge, over every attempt."""
        return await self.episodes.store.overviews.usage(run)

    def run_episodes(self, run: str) -> AsyncIterator[list[EpisodeSummary]]:
        """Every attempt of a run with its notes and info, oldest first, a batch at a time."""
        return self.episodes.store.listings.summaries(run)

    async def run_files(self, run: str, name: str, episodes: Sequence[str] | None = None) -> dict[str, bytes]:
        """By episode, a file that the run's harness has kept with each. It may be a private one."""
        return await self.episodes.store.listings.files(run, name, episodes)

    async def rename_run(self, old: str, new: str) -> None:
        await self.episodes.store.rename_run(old, new)

    async def recover(self) -> None:
        """Settles now the episodes that dead servers have left."""
        await self.episodes.recover()

    async def _find(self, ref: str) -> ServedTask:
        entry = await self.catalog.find(ref)
        with exits_as_errors():
            common = entry.taskset.common
            found = await entry.completed()
            return ServedTask(
                found, entry.adapter, common.controls, common.disk_mb, common.fields, common.allowed_hosts
            )

    def _running(self, episode: str) -> Episode:
        live = self.episodes.live.get(episode)
        if live is None or live.status != "running":
            raise InputError(f"episode {episode} is not running on this server")
        return live

    async def _public_files(self, view: EpisodeView) -> list[str]:
        return [] if view.reference else await self.episodes.store.public_file_names(view.episode)

    async def _end(self, episode: str, ending: Ending, wait_seconds: float | None) -> EpisodeView:
        if live := self.episodes.live.get(episode):
            live.end(ending)
            return await live.wait(wait_seconds, "starting", "grading")
        return await self._stored_ending(episode, wait_seconds)

    async def _stored_ending(self, episode: str, wait_seconds: float | None) -> EpisodeView:
        view = await self.view_episode(episode)
        if view.status in ("starting", "running"):
            raise ToolError("this episode belongs to another running server: call that one")
        return view if view.is_over else await self.view_episode(episode, wait_seconds)

    async def _keep_recovering(self) -> None:
        while True:
            try:
                await self.episodes.recover()
                await self._cleanup.reap_dead()
                await self.provider.retry_removals()
            except Exception as error:
                log.warning("cannot clean up after stopped servers: %s", describe(error))
            await anyio.sleep(_RECOVERY_PAUSE_SECONDS)

    async def _close(self) -> None:
        with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
            try:
                await self._cleanup.close()
            finally:
                await self.catalog.close()


def _unwrapped(error: BaseException) -> BaseException:
    """The caller's own exception, which our task groups have wrapped."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def receipt(view: EpisodeView) -> str:
    """What an agent is told of its submit."""
    if view.status == "running":
        return f"That step is handed in. The task goes on:\n\n{view.prompt}"
    if view.is_over:
        return "Submitted. The episode is over."
    return (
        "Submitted, and still being processed. If the task has more steps, submit again for the next prompt."
    )


def _whole(entry: Entry) -> Task:
    """It blocks."""
    try:
        with exits_as_errors():
            task = entry.adapter.complete(entry.task)
    except Exception as error:
        task = entry.task.model_copy(update={"unrunnable": describe(error)})
    return task.model_copy(update={"rollout_args": {**entry.taskset.common.rollout, **task.rollout_args}})


async def _question_digests(entry: Entry) -> list[str]:
    """As episodes store it. One that could not start may have that of the task as it is indexed."""
    tasks = [entry.task, await run_sync(_whole, entry)]
    return [digest(task.id, task.brief) for task in tasks]


def _databases(entry: Entry) -> Mapping[str, Path]:
    adapter = entry.adapter
    return adapter.databases(entry.adapter.complete(entry.task)) if isinstance(adapter, HasTables) else {}


def _neighbour(entry: Entry, step: int) -> str | None:
    index, position = entry.snapshot.index, entry.position + step
    return f"{entry.taskset.name}/{index.task(position).id}" if 0 <= position < index.count else None


def _grade(ref: str, outcome: Outcome) -> Grade:
    """With the `info` that an episode would have."""
    return Grade(ref, outcome.reward, outcome.reason, final_outcome(run_of_outcome(outcome)).info)
