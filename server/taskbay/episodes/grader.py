"""Runs one task's adapter for the procedure in `grading/`: on a submission, or as a control."""

import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio

from taskbay.adapters.base import Adapter, NextStep, NoSolutionError, Session
from taskbay.episodes.controls import ControlRuns, Kind
from taskbay.episodes.tools import Workbench
from taskbay.grading.faults import Run
from taskbay.grading.machine import disk_fault, on_full_disk
from taskbay.grading.outcomes import run_of_error, run_of_outcome
from taskbay.grading.procedure import run_with_retries, why_unscored
from taskbay.model import (
    InfraError,
    Key,
    Scored,
    Submission,
    Task,
    ToolError,
    UngradableError,
    Unscored,
    digest,
)
from taskbay.sandboxes.base import Provider, SandboxBrokenError, SandboxFileError
from taskbay.sandboxes.lease import Lease

T = TypeVar("T")
# A plug-in that calls `sys.exit` must not take the server with it.
ADAPTER_ERRORS = (Exception, SystemExit)


@dataclass(frozen=True)
class ServedTask:
    task: Task
    adapter: Adapter[Any]
    uses_controls: bool


class Grader:
    """It is the procedure's `Controls` too."""

    def __init__(self, served: ServedTask, provider: Provider, lease: Lease, controls: ControlRuns) -> None:
        self._task = served.task
        self._adapter = served.adapter
        self._uses_controls = served.uses_controls and not served.adapter.grades_against_reference
        self._provider = provider
        self._lease = lease
        self._controls = controls
        self._key: Key | None = None
        self.control_files: dict[str, bytes] = {}
        """The logs of the control runs that were played for this episode."""

    async def prepare(self) -> Session:
        session = await self._adapter.prepare(self._task, await self._load_key(), self._lease)
        return self.checked("prepare", session, Session)

    async def run(self, submission: Submission, can_repeat: Callable[[], bool]) -> Run:
        async def run_once() -> Run:
            await self._lease.release(keep=submission.held)
            return await self.observed(lambda: self._grade(submission))

        return await run_with_retries(run_once, can_repeat)

    async def observed(self, step: Callable[[], Awaitable[Run]]) -> Run:
        """What `step` gives or raises. A full disk explains whatever falls short of a reward."""
        try:
            run = await step()
        except NoSolutionError:
            raise
        except ADAPTER_ERRORS as error:
            run = run_of_error(error)
        return await self.explained(run)

    async def explained(self, run: Run) -> Run:
        if run.fault and (fault := await disk_fault(self._lease.sandboxes)):
            return on_full_disk(run, fault)
        return run

    async def why_unscored(self, run: Run) -> str | None:
        if run.fault:
            await self._lease.release()  # What the agent left there must not spoil a control run.
        return await why_unscored(run, self if self._uses_controls else None)

    async def reference(self, *, fresh: bool) -> Run | None:
        if type(self._adapter).solve is Adapter.solve:
            return None
        return await self._control("reference", self._play_reference, fresh)

    async def untouched(self, *, fresh: bool) -> Run:
        run = await self._control("untouched", lambda: self._play("untouched"), fresh)
        assert run is not None
        return run

    async def check_reference(self) -> Run:
        """Plays it now, and remembers it as the task's control. Raises `NoSolutionError`."""
        run = await self._play("reference")
        if self._uses_controls and self._key is not None:
            self._controls.remember(await self._digest(), "reference", run)
        return run

    def checked(self, verb: str, value: T, *types: type) -> T:
        """Plug-ins are not type-checked."""
        if isinstance(value, types):
            return value
        adapter = f"{self._adapter.format} adapter ({type(self._adapter).__name__})"
        wanted = " or ".join(kind.__name__ for kind in types)
        raise UngradableError(f"the {adapter} gave {type(value).__name__} from `{verb}`, not {wanted}")

    async def _load_key(self) -> Key:
        if self._key is None:
            task = self._task
            if obstacle := task.unrunnable or await self._adapter.obstacle(task, self._provider):
                raise InfraError(obstacle)
            self._key = await anyio.to_thread.run_sync(self._adapter.key, task, abandon_on_cancel=True)
        return self._key

    async def _grade(self, submission: Submission) -> Run:
        outcome = await self._adapter.grade(self._task, await self._load_key(), submission, self._lease)
        return run_of_outcome(self.checked("grade", outcome, Scored, Unscored))

    async def _control(
        self, kind: Kind, play: Callable[[], Awaitable[Run | None]], fresh: bool
    ) -> Run | None:
        return await self._controls.get(await self._digest(), kind, play, fresh=fresh)

    async def _play_reference(self) -> Run | None:
        try:
            return await self._play("reference")
        except NoSolutionError:
            return None

    async def _play(self, kind: Kind) -> Run:
        async def play_once() -> Run:
            try:
                return await self.observed(lambda: self._play_once(kind))
            finally:
                await self._lease.release()

        run = await run_with_retries(play_once)
        files = {**run.files, "outcome.txt": f"{run.reward:g} {run.reason or ''}".encode(errors="replace")}
        for name, data in files.items():
            self.control_files[f"private/{kind}/{name.removeprefix('private/')}"] = data
        return run

    async def _play_once(self, kind: Kind) -> Run:
        """A whole episode, with the reference solution or nothing in the agent's place."""
        try:
            session = await self.prepare()
        except (SandboxBrokenError, SandboxFileError) as error:
            raise InfraError(f"the task's sandbox cannot be set up: {error}") from error
        try:
            if kind == "reference":
                submission = await self._solve(session)
            else:
                submission = await session.collect_untouched()
        finally:
            with anyio.CancelScope(shield=True):
                await session.close()
        await self._lease.release(keep=self.checked("collect", submission, Submission).held)
        return await self._grade(submission)

    async def _solve(self, session: Session) -> Submission:
        player = _Player(session, Workbench(session, self._task.tools))
        try:
            answer = await self._adapter.solve(self._task, await self._load_key(), player)
        except ToolError as error:  # It may quote the solution.
            raise UngradableError("the reference solution failed: one of its tool calls failed") from error
        await player.call("submit", answer=answer)
        return player.submission or await session.collect_unfinished()

    async def _digest(self) -> str:
        """Stands for all that decides whether a control run works."""
        task, adapter = self._task, self._adapter
        key = await anyio.to_thread.run_sync(adapter.key_digest, task, await self._load_key())
        parts: list[object] = [adapter.format, adapter.source.path, adapter.options, task.id, key]
        if task.needs_sandbox:
            provider = await self._provider.resolve()
            parts += [provider.name, task.image, task.image and await provider.image_id(task.image)]
        return digest(socket.gethostname(), *parts)


@dataclass
class _Player:
    """The agent's tools, with no limits and no record."""

    session: Session
    workbench: Workbench
    submission: Submission | None = None

    async def call(self, tool: str, /, **arguments: Any) -> str:
        if self.submission is not None:  # A step has ended the task early.
            return ""
        if tool != "submit":
            return await self.workbench.call(tool, arguments)
        collected = await self.session.collect(arguments.get("answer"))
        if isinstance(collected, NextStep):
            return collected.prompt
        self.submission = collected
        return ""
