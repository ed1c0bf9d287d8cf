"""The episodes that this server has in hand."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from pydantic import Field

from taskbay.episodes import servers
from taskbay.episodes.episode import Ending, Episode, not_forkable
from taskbay.episodes.grader import ServedTask, exits_as_errors
from taskbay.episodes.store import Ownership, Store
from taskbay.episodes.views import OPEN_STATUSES, EpisodeView, Load
from taskbay.model import (
    BusyError,
    Frozen,
    InfraError,
    InputError,
    Limits,
    Opening,
    Outcome,
    describe,
    digest,
    printable,
)
from taskbay.sandboxes.lease import Extras

log = logging.getLogger(__name__)

Finder = Callable[[str], Awaitable[ServedTask]]


class Capacity(Frozen):
    max_sandboxes: int = Field(default=128, ge=1)
    """Episodes that may hold sandboxes at once."""
    max_queued: int = Field(default=4096, ge=0)
    max_episodes: int = Field(default=50_000, ge=1)
    """Open episodes of any kind."""
    idle_minutes: float = Field(default=120, ge=0, allow_inf_nan=False)
    """When an episode with no time limit and no calls expires. 0 is never."""


class Labels(Frozen):
    run: str | None = Field(default=None, max_length=256)
    sample: int | None = Field(default=None, ge=0, lt=2**63)


class ForkCount(Frozen):
    count: int = Field(ge=1, le=1024, strict=True)


class Episodes:
    def __init__(
        self, store: Store, cleanup: servers.Cleanup, find: Finder, group: TaskGroup, capacity: Capacity
    ) -> None:
        self.store = store
        self.live: dict[str, Episode] = {}
        self._slots = anyio.Semaphore(capacity.max_sandboxes, fast_acquire=True)
        self._with_sandbox: set[str] = set()
        """The live episodes that have a slot, or will ask for one."""
        self._ended: Counter[str] = Counter()
        self._cleanup = cleanup
        self._home = cleanup.provider.tenant.home
        self._find = find
        self._group = group
        self._capacity = capacity
        self._idle_seconds = capacity.idle_minutes * 60 or float("inf")
        self._taking_over = anyio.Lock()

    async def start(self, ref: str, limits: Limits, extras: Extras | None = None, **labels: Any) -> Episode:
        served = await self._find(ref)
        episode = self._create(served, status="starting", limits=limits.over(served.task.limits), **labels)
        return self._launch(episode, lambda: episode.play(self._idle_seconds, extras))

    async def fork(self, id: str, count: int, wait_seconds: float | None, **labels: Any) -> list[Episode]:
        """All of them start, or none."""
        if not (parent := self.live.get(id)):
            raise not_forkable((await self.stored(id))[0])
        if parent.task.needs_sandbox and parent.status == "running":
            provider = await self._cleanup.provider.resolve()
            if "forks" not in provider.features:
                raise InputError(f"episode {id} cannot be forked: the {provider.name} sandbox has no forks")
        with exits_as_errors():
            parent.require_forkable()
        self._require_room_for_forks(parent, count)
        fields = {name: getattr(parent.view, name) for name in Opening.model_fields} | labels
        forks = [self._create(parent.served, status="starting", parent=id, **fields) for _ in range(count)]
        pause, failures = parent.pause(), list[BaseException]()
        self._group.start_soon(parent.copy_into, forks, pause, failures)
        for fork in forks:
            fork.take_slot()
            self._launch(fork, partial(fork.play_fork, pause, failures, self._idle_seconds))
        with anyio.move_on_after(wait_seconds):
            for fork in forks:
                await fork.wait(None, "starting")
                await fork.watch(0)  # The caller learns of its start here.
        if failures:
            kind = BusyError if isinstance(failures[0], BusyError) else InfraError
            raise kind(f"episode {id} could not be forked: {describe(failures[0])}")
        return forks

    def _require_room_for_forks(self, parent: Episode, count: int) -> None:
        if len(self.live) + count > self._capacity.max_episodes:
            raise BusyError(f"{len(self.live)} episodes are open: end some with end_episode, then retry")
        most = self._capacity.max_sandboxes
        free = max(0, min(self._slots.value, most - len(self._with_sandbox)))
        if parent.task.needs_sandbox and count > free:
            raise BusyError(
                f"each fork needs a sandbox, and {free} of {most} are free. "
                "Ask for fewer, end some episodes, or raise --max-sandboxes."
            )

    async def grade(self, ref: str, answer: str, **labels: Any) -> Episode:
        served = await self._find(ref)
        with exits_as_errors():
            submission = served.adapter.submission(served.task, answer)
        episode = self._create(served, status="grading", **labels)
        return self._launch(episode, lambda: episode.grade_answer(submission))

    async def solve(self, ref: str) -> Episode:
        episode = self._create(await self._find(ref), status="starting", reference=True)
        return self._launch(episode, episode.play_reference)

    async def refuse(self, served: ServedTask, reason: str, **labels: Any) -> EpisodeView:
        ending = {"status": "unscored", "reason": printable(reason), "ended": time.time()}
        view = self._create(served, status="starting", **labels).view.model_copy(update=ending)
        await self.store.database.committed(self.store.end(view, {}))
        return view

    async def regrade(self, id: str) -> None:
        """Grades an Unscored episode again, or one that a dead server left ungraded, and no other."""
        async with self._taking_over:
            view, ownership = await self.store.view(id), await self.store.ownership(id)
            if view.status == "scored" or (view.status != "running" and id in self.live):
                return
            if view.status == "grading" and servers.is_alive(self._home, ownership.server):
                return
            if not ownership.submitted:
                remedy = "start a new episode" if view.is_over else "call submit"
                raise InputError(f"episode {id} is {view.status} with no stored submission: {remedy}")
            self.store.controls.forget_failures()
            await self._take_over(ownership, view.status, await self._find(ownership.task))

    async def recover(self) -> None:
        """Settles the episodes of dead servers: a stored submission is graded, and lost work is Unscored."""
        async with self._taking_over:
            others = await self.store.busy_servers()
            dead = {server for server in others if not servers.is_alive(self._home, server)}
            for server in dead:
                self.store.give_up(server)
            for ownership in await self.store.ungraded() if dead else []:
                if ownership.server in dead:
                    await self._adopt(ownership)

    async def stored(self, id: str) -> tuple[EpisodeView, bool]:
        """Its stored view, settled first if its server is dead, and whether it still waits for a server."""
        view = await self.store.view(id)
        if view.is_over or servers.is_alive(self._home, server := (await self.store.ownership(id)).server):
            return view, False
        await self.recover()
        view = await self.store.view(id)
        return view, not view.is_over and (await self.store.ownership(id)).server == server

    def load(self) -> Load:
        statuses = Counter(episode.status for episode in self.live.values())
        return Load(
            open={status: statuses[status] for status in OPEN_STATUSES},
            ended={status: self._ended[status] for status in ("scored", "unscored", "abandoned")},
            sandboxes=self._capacity.max_sandboxes - self._slots.value,
            max_sandboxes=self._capacity.max_sandboxes,
            queued=self._slots.statistics().tasks_waiting,
            pending_writes=len(self.store.database.pending),
            write_error=self.store.database.write_error,
        )

    async def drain(self) -> None:
        """Ends every running episode, and waits for what is being graded."""
        closed = Ending("abandoned", "the server was closed")
        while self.live:
            for episode in self.live.values():
                episode.end(closed)
            for episode in list(self.live.values()):
                await episode.wait(None, "starting", "grading")
            await anyio.lowlevel.checkpoint()

    def _create(self, served: ServedTask, **fields: Any) -> Episode:
        task = served.task
        if self.store.database.write_error:
            raise InfraError(f"no episode can start: {self.store.database.write_error_message}")
        if len(self.live) >= self._capacity.max_episodes:
            raise BusyError(f"{len(self.live)} episodes are open: end some with end_episode, then retry")
        most = self._capacity.max_sandboxes
        queued = len(self._with_sandbox) - most
        if task.needs_sandbox and queued >= self._capacity.max_queued:
            raise BusyError(
                f"all {most} sandboxes are in use and {queued} starts are queued. "
                "Retry in 30 seconds or when an episode has ended, or raise --max-sandboxes."
            )
        opening = {name: getattr(task, name) for name in Opening.model_fields}
        id = f"ep-{int(time.time()):x}{secrets.token_hex(5)}"
        fields = opening | fields
        view = EpisodeView(episode=id, task=task.ref, started=time.time(), facets=task.facets, **fields)
        self.store.add(view, digest(task.id, task.brief), str(served.adapter.source.path))
        return Episode(view, served, self.store, self._cleanup, self._slots)

    def _launch(self, episode: Episode, way: Callable[[], Awaitable[Outcome | None]]) -> Episode:
        async def run() -> None:
            try:
                await episode.run(way)
                self._ended[episode.status] += 1
            finally:
                del self.live[episode.id]
                self._with_sandbox.discard(episode.id)

        if episode.task.needs_sandbox:
            self._with_sandbox.add(episode.id)
        self.live[episode.id] = episode
        self._group.start_soon(run)
        return episode

    async def _adopt(self, ownership: Ownership) -> None:
        """Unasked, a server takes over only what it would grade just as the dead one would have."""
        provider = self._cleanup.provider
        try:
            served = await self._find(ownership.task)
            if await served.grader_digest(provider) != ownership.grader:
                return
            # A sandbox that is held for grading outlives an engine that is down.
            if not (served.task.uses_sandbox and await provider.obstacle()):
                await self._take_over(ownership, "grading", served)
        except Exception as error:
            log.debug("episode %s waits for another server: %s", ownership.episode, describe(error))

    async def _take_over(self, ownership: Ownership, status: str, served: ServedTask) -> None:
        id = ownership.episode
        if digest(served.task.id, served.task.brief) != ownership.digest:
            raise InputError(f"{ownership.task} is no longer the task that episode {id} worked on")
        if self.store.database.write_error:
            raise InfraError(self.store.database.write_error_message)
        submission = await self.store.submission(id)
        grader = await served.grader_digest(self._cleanup.provider)
        with anyio.CancelScope(shield=True):
            if await self.store.take_over(ownership, status, grader):
                episode = Episode(await self.store.view(id), served, self.store, self._cleanup, self._slots)
                self._launch(episode, lambda: episode.grade_stored(submission, ownership))
