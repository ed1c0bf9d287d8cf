"""Plays one episode with one fault injected.

A step is the start of the adapter's `key`, `prepare`, `collect` or `grade`, or a sandbox operation within it.

A killed server is simulated in process, by going back to what the store had committed.
"""

import errno
import os
import sqlite3
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from taskbay.adapters.base import Adapter, Player, Session
from taskbay.bay import Bay
from taskbay.episodes.views import EpisodeView
from taskbay.model import InfraError, Key, NotFoundError, Task, TaskbayError
from taskbay.sandboxes.base import DiskSpace, Result, Sandbox, SandboxFileError, SandboxLostError

SANDBOX_FAULTS = ("lost sandbox", "time-out", "full disk")
FAULTS = (*SANDBOX_FAULTS, "killed server", "unreadable source")
Agent = Callable[[Adapter[Any], Task, Key, Player], Awaitable[str | None]]
"""Works on the task as `Adapter.solve` does, and gives its answer."""

_OPERATIONS = ("run", "read", "write", "upload", "download", "spawn", "kill_processes")
_NO_SPACE = os.strerror(errno.ENOSPC)
_unreadable: set[str] = set()


class Step(NamedTuple):
    phase: str
    number: int
    operation: str


class Injection(NamedTuple):
    fault: str
    step: Step
    for_good: bool
    """If so, it strikes this step and the later ones of its phase, in every retry and control run too."""


class _Killed(BaseException):
    """No handler of ordinary errors gets a say, as under SIGKILL."""


class FaultyServer:
    def __init__(self, adapter_type: type[Adapter[Any]], source: Path, settings: Mapping[str, Any]) -> None:
        """`settings` are for `Bay.open`, and name a `home`."""
        self.steps: list[Step] = []
        """Those that the last episode took, less its control runs'."""
        self.holds_sandbox = False
        self._source = source
        self._settings = {**settings, "format": self._watched(adapter_type), "recover": False}
        self._store = Path(settings["home"], "store.sqlite")
        self._injection: Injection | None = None
        self._phase: str | None = None
        self._number = 0
        self._is_control = False
        self._watches_collect = True
        self._opened: tuple[Adapter[Any], Task, Key, Session] | None = None

    async def play(self, task: str, agent: Agent, injection: Injection | None = None) -> EpisodeView | None:
        """How the episode ends. None if it could not start, or was lost before anything was stored."""
        self.steps, self._injection, self._opened, self._is_control = [], injection, None, False
        episode, self._watches_collect = "", True
        async with self._serving() as bay:
            try:
                episode = (await bay.start_episode(task, wait_seconds=0)).episode
            except (TaskbayError, OSError):
                return None
            view = await bay.view_episode(episode, None)
            if view.status == "running" and self._opened:
                adapter, opened_task, key, session = self._opened
                answer = await agent(adapter, opened_task, key, _Player(session, bay, episode))
                view = await _submit_all(bay, view, answer)
            return view
        for _ in range(2):  # A server that is killed for good is killed in its first restart too.
            async with self._serving() as bay:
                with suppress(NotFoundError):
                    return await bay.view_episode(episode, None)
                return None
            self._injection = None
        raise AssertionError("the server was killed with no fault injected")

    async def play_forks(self, task: str, agent: Agent) -> list[EpisodeView]:
        """With no fault: how a fork from before the work ends, one from after it, and their parent."""
        self._injection, self._opened = None, None
        self._watches_collect = False  # A copy of a watched session would collect its parent's work.
        async with self._serving() as bay:
            parent = await bay.start_episode(task)
            assert parent.status == "running" and self._opened, f"it did not start: {parent.reason}"
            adapter, opened_task, key, session = self._opened
            [before] = (await bay.fork_episode(parent.episode, 1)).episodes
            answer = await agent(adapter, opened_task, key, _Player(session, bay, parent.episode))
            [after] = (await bay.fork_episode(parent.episode, 1)).episodes
            ended = await _submit_all(bay, parent, answer)  # First, as its forks must outlive it.
            return [await _submit_all(bay, before, ""), await _submit_all(bay, after, answer), ended]
        raise AssertionError("the server was killed with no fault injected")

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[Bay]:
        """If the server is killed, the block ends quietly, and the store is as it was at that moment."""
        try:
            async with Bay.open(f"contract={self._source}", **self._settings) as bay:
                for name in ("start", "attach"):
                    setattr(bay.provider, name, self._starting(name, getattr(bay.provider, name)))
                yield bay
        except* _Killed:
            _copy_store(self._store.with_suffix(".killed"), self._store)

    def _watched(self, adapter_type: type[Adapter[Any]]) -> type[Adapter[Any]]:
        """A subclass that tells which phase is running."""

        def key(adapter: Adapter[Any], task: Task) -> Any:
            if self._phase:
                return adapter_type.key(adapter, task)
            with self._in_phase("key"):
                return adapter_type.key(adapter, task)

        async def prepare(adapter: Adapter[Any], task: Task, key: Key, lease: Any) -> Session:
            self._is_control = self._opened is not None
            with self._in_phase("prepare"):
                session = await adapter_type.prepare(adapter, task, key, lease)
            collect = session.collect

            async def watched_collect(answer: str | None) -> Any:
                with self._in_phase("collect"):
                    return await collect(answer)

            if self._watches_collect:
                session.collect = watched_collect  # type: ignore[method-assign]
            self._opened = self._opened or (adapter, task, key, session)
            return session

        async def grade(adapter: Adapter[Any], task: Task, key: Key, submission: Any, lease: Any) -> Any:
            self.holds_sandbox = bool(submission.held)
            with self._in_phase("grade"):
                return await adapter_type.grade(adapter, task, key, submission, lease)

        methods = {"key": key, "prepare": prepare, "grade": grade, "__module__": adapter_type.__module__}
        return type(adapter_type.__name__, (adapter_type,), methods)

    @contextmanager
    def _in_phase(self, phase: str) -> Iterator[None]:
        self._phase, self._number = phase, 0
        try:
            if self._take_step("begin") == "killed server":
                self._kill()
            yield
        finally:
            self._phase = None
            _unreadable.clear()

    def _take_step(self, operation: str) -> str | None:
        """Gives the fault that strikes it, if any."""
        if self._phase is None:
            return None
        step, injection = Step(self._phase, self._number, operation), self._injection
        self._number += 1
        if not self._is_control:
            self.steps.append(step)
        if injection is None or step.phase != injection.step.phase or step.number < injection.step.number:
            return None
        if not injection.for_good:
            self._injection = None
        if injection.fault == "unreadable source":
            _watch_reads()
            _unreadable.add(str(self._source))
        return injection.fault

    def _kill(self) -> None:
        _copy_store(self._store, self._store.with_suffix(".killed"))
        raise _Killed

    def _starting(self, name: str, start: Callable[..., Awaitable[Sandbox]]) -> Callable[..., Any]:
        async def faulty_start(*arguments: Any) -> Sandbox:
            fault = self._take_step(name)
            if fault in SANDBOX_FAULTS:
                raise InfraError(f"cannot {name} a sandbox: {fault}")
            sandbox = await start(*arguments)
            for operation in _OPERATIONS:
                setattr(sandbox, operation, self._operating(sandbox, operation))
            if fault == "killed server":
                self._kill()
            return sandbox

        return faulty_start

    def _operating(self, sandbox: Sandbox, operation: str) -> Callable[..., Any]:
        perform = getattr(sandbox, operation)

        async def faulty_operation(*arguments: Any, **options: Any) -> Any:
            fault = self._take_step(operation)
            if fault == "lost sandbox":
                await sandbox.close()
                raise SandboxLostError("the sandbox was lost")
            if fault == "time-out":
                if operation == "run":
                    return Result(None, b"", timed_out=True)
                raise InfraError("the engine did not answer in time")
            if fault == "full disk":
                sandbox.disk_space = _no_space  # type: ignore[method-assign]
                if operation == "run":
                    return Result(1, _NO_SPACE.encode())
                raise SandboxFileError(_NO_SPACE)
            result = await perform(*arguments, **options)
            if fault == "killed server":  # Afterwards, so that the next server finds what the step left.
                self._kill()
            return result

        return faulty_operation


class _Player:
    def __init__(self, session: Session, bay: Bay, episode: str) -> None:
        self.session = session
        self._bay = bay
        self._episode = episode

    async def call(self, tool: str, /, **arguments: Any) -> str:
        return await self._bay.call_tool(self._episode, tool, arguments)


async def _submit_all(bay: Bay, view: EpisodeView, answer: str | None) -> EpisodeView:
    while not view.is_over:
        view = await bay.submit(view.episode, answer)
    return view


def injections(steps: list[Step], fault: str) -> list[Injection]:
    """Once and for good, at each of `steps` that `fault` can strike."""
    if fault in SANDBOX_FAULTS:
        steps = [step for step in steps if step.operation != "begin"]
    elif fault == "unreadable source":  # It lasts to the end of the phase.
        steps = [step for step in steps if step.operation == "begin"]
    return [Injection(fault, step, for_good) for step in dict.fromkeys(steps) for for_good in (False, True)]


async def _no_space() -> DiskSpace:
    return DiskSpace(total=2**40, free=0)


def _copy_store(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


@cache
def _watch_reads() -> None:
    """An audit hook leaves the files as they are, and stops root too."""

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = _unreadable and event in ("open", "os.scandir", "os.listdir")
        if is_read and str(arguments[0]).startswith(tuple(_unreadable)):
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(arguments[0]))

    sys.addaudithook(refuse)
