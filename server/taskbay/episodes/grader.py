"""Runs one task's adapter for the procedure in `grading/`: on a submission, or as a control."""

import asyncio
import logging
import math
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import anyio

from taskbay.adapters.base import Adapter, NextStep, NoSolutionError, Session
from taskbay.episodes.controls import ControlRuns, Kind
from taskbay.episodes.tools import Workbench
from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.grading.judge import JudgeUsage
from taskbay.grading.machine import disk_fault, explained_by_disk, explained_by_overrun
from taskbay.grading.outcomes import final_outcome, run_of_error, run_of_outcome
from taskbay.grading.procedure import run_with_retries, why_unscored
from taskbay.model import (
    InfraError,
    Key,
    Outcome,
    Scored,
    Submission,
    Task,
    ToolError,
    UngradableError,
    Unscored,
    digest,
    printable,
)
from taskbay.sandboxes.base import Provider, SandboxBrokenError, SandboxFileError
from taskbay.sandboxes.lease import Extras, LimitedLease

log = logging.getLogger(__name__)

T = TypeVar("T")
# A reference solution has this on top of the task's time limit. Every 0 of its task waits for it.
_SOLVING_SECONDS = 3600


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """An adapter that calls `sys.exit`, or awaits a cancelled future, must not take the server with it."""
    try:
        yield
    except (SystemExit, asyncio.CancelledError, BaseExceptionGroup) as error:
        task = asyncio.current_task()
        is_cancelled = (task and task.cancelling()) or anyio.current_effective_deadline() == -math.inf
        is_other_group = isinstance(error, BaseExceptionGroup) and not error.subgroup(SystemExit)
        if is_cancelled or is_other_group:
            raise
        raise RuntimeError("the adapter exited").with_traceback(error.__traceback__) from error


@dataclass(frozen=True)
class ServedTask:
    task: Task
    adapter: Adapter[Any]
    uses_controls: bool
    disk_mb: int | None = None
    """The task set's option, as are the next two."""
    fields: Mapping[str, str] = field(default_factory=dict)
    allowed_hosts: tuple[str, ...] | None = None

    async def grader_digest(self, provider: Provider) -> str:
        """Stands for all that decides a reward besides the submission."""
        task, adapter, sandbox = self.task, self.adapter, None
        if task.uses_sandbox:
            with suppress(InfraError):
                provider = await provider.resolve()
            sandbox = provider.name
        parts: list[object] = [adapter.format, adapter.source.path, adapter.options, task.image, sandbox]
        if not self.uses_controls:
            parts.append("no controls")
        if self.disk_mb is not None:
            parts.append(f"{self.disk_mb} MB")
        if self.allowed_hosts is not None:
            parts.append(self.allowed_hosts)
        return digest(*parts, *sorted(self.fields.items()))


class Grader:
    """It is the procedure's `Controls` too."""

    def __init__(
        self,
        served: ServedTask,
        provider: Provider,
        lease: LimitedLease,
        controls: ControlRuns,
        judge_usage: JudgeUsage,
    ) -> None:
        self._task = served.task
        self._adapter = served.adapter
        self._uses_controls = served.uses_controls and not served.adapter.grades_against_reference
        self._disk_mb = served.disk_mb
        self._allowed_hosts = served.allowed_hosts
        self._provider = provider
        self._lease = lease
        self._controls = controls
        self._key: Key | None = None
        self._control_files: dict[str, bytes] = {}
        self._judge_usage = judge_usage

    async def prepare(self, extras: Extras | None = None) -> Session:
        with self._lease.starting_for_agent(extras or Extras()):
            session = await self._adapter.prepare(self._task, await self._load_key(), self._lease)
        return self.checked("prepare", session, Session)

    async def fork(self, parent: "Grader", session: Session) -> Session:
        """In place of `prepare`. The lease has the copies of the parent's sandboxes."""
        self._key = parent._key
        return self.checked("fork", await session.fork(self._lease), Session)

    async def require_room(self) -> None:
        """Work that is over its disk limit is not collected. `explained` says whose fault that is."""
        await self._lease.check_disks()
        if self._lease.overrun:
            raise GradingError(self._lease.overrun, Fault.FILLED_DISK)

    async def close(self, session: Session) -> None:
        try:
            with anyio.CancelScope(shield=True), exits_as_errors():
                await session.close()
        except Exception as error:
            log.warning("a session of %s did not close: %s", self._task.ref, type(error).__name__)

    async def run(self, submission: Submission, can_repeat: Callable[[], bool]) -> Run:
        return await run_with_retries(lambda: self._observed(self._grade(submission)), can_repeat)

    async def explained(self, run: Run) -> Run:
        """A disk limit holds for any run. A full disk matters only to one that falls short."""
        await self._lease.check_disks()
        if self._lease.overrun:
            return explained_by_overrun(run, self._lease.overrun)
        if run.fault is None and run.reward >= 1:
            return run
        return explained_by_disk(run, await disk_fault(self._lease.sandboxes))

    async def decide(self, run: Run) -> Outcome:
        """It has the logs of the control runs that were played for it."""
        if run.fault:
            await self._lease.release()  # What the agent left there must not spoil a control run.
        try:
            with exits_as_errors():
                why = await why_unscored(run, self if self._uses_controls else None)
        except Exception as error:
            failure = run_of_error(error)
            why = f"{run.reason or 'the grader gave 0'}, but no control run can be made: {failure.reason}"
            self._control_files |= failure.files
        return final_outcome(replace(run, files=run.files | self._control_files), why)

    async def reference(self, *, fresh: bool) -> Run | None:
        if type(self._adapter).solve is Adapter.solve:
            return None
        return await self._controls.get(await self._digest(), "reference", self._play, fresh=fresh)

    async def untouched(self, *, fresh: bool) -> Run:
        run = await self._controls.get(await self._digest(), "untouched", self._play, fresh=fresh)
        assert run is not None
        return run

    async def check_reference(self) -> Outcome:
        """Plays it now, and remembers it as the task's control. Raises `NoSolutionError`."""
        run = await self._play("reference")
        if self._uses_controls and self._key is not None:
            self._controls.remember(await self._digest(), "reference", run)
        if run.failure and not run.has_verdict:  # By this, a check tells a broken task from a broken machine.
            return final_outcome(replace(run, info={**run.info, "fault": run.failure.name}), run.reason)
        return final_outcome(run)

    async def apply_solution(self, session: Session) -> str | None:
        """Stops before the last submit, and gives the answer for it."""
        player = _Player(session, Workbench(session, self._task.tools), self.require_room)
        answer = await self._play_solution(player)
        if player.submission:
            raise InfraError("the reference solution ended the task before its last step")
        return answer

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

    async def _observed(self, step: Awaitable[Run]) -> Run:
        """What `step` gives or raises."""
        try:
            with exits_as_errors():
                run = await step
        except NoSolutionError:
            raise
        except Exception as error:
            run = run_of_error(error)
        return await self.explained(run)

    async def _grade(self, submission: Submission) -> Run:
        await self._lease.release(keep=submission.held)
        with self._judge_usage.counting():
            outcome = await self._adapter.grade(self._task, await self._load_key(), submission, self._lease)
        return run_of_outcome(self.checked("grade", outcome, Scored, Unscored))

    async def _play(self, kind: Kind) -> Run:
        run = await run_with_retries(lambda: self._observed(self._play_once(kind)))
        files = {**run.files, "outcome.txt": printable(f"{run.reward:g} {run.reason or ''}").encode()}
        for name, data in files.items():
            self._control_files[f"private/{kind}/{name.removeprefix('private/')}"] = data
        return run

    async def _play_once(self, kind: Kind) -> Run:
        """A whole episode, with the reference solution or nothing in the agent's place."""
        await self._lease.release()
        self._lease.overrun = None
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
            await self.close(session)
        return await self._grade(self.checked("collect", submission, Submission))

    async def _solve(self, session: Session) -> Submission:
        player = _Player(session, Workbench(session, self._task.tools), self.require_room)
        await player.call("submit", answer=await self._play_solution(player))
        return player.submission or await session.collect_unfinished()

    async def _play_solution(self, player: "_Player") -> str | None:
        seconds = _SOLVING_SECONDS + 60 * (self._task.limits.timeout_minutes or 0)
        try:
            with anyio.move_on_after(seconds) as limit:
                answer = await self._adapter.solve(self._task, await self._load_key(), player)
        except ToolError as error:  # It may quote the solution.
            reason = "the reference solution failed: one of its tool calls failed"
            raise GradingError(reason, Fault.UNGRADABLE, output=str(error)) from error
        if limit.cancelled_caught:
            raise GradingError(f"the reference solution did not finish in {seconds:g} s", Fault.TIMED_OUT)
        return answer

    async def _digest(self) -> str:
        """Stands for all that decides whether a control run works."""
        task, adapter = self._task, self._adapter
        key = await anyio.to_thread.run_sync(adapter.key_digest, task, await self._load_key())
        parts: list[object] = [type(adapter), adapter.source.path, adapter.options, task.id, task.setup, key]
        if task.uses_sandbox:
            provider = await self._provider.resolve()
            parts += [provider.name, task.image, task.image and await provider.image_id(task.image)]
            if self._disk_mb is not None:
                parts.append(self._disk_mb)
            if self._allowed_hosts is not None:
                parts.append(self._allowed_hosts)
        return digest(socket.gethostname(), *parts)


@dataclass
class _Player:
    """The agent's tools, with no limits and no record."""

    session: Session
    workbench: Workbench
    require_room: Callable[[], Awaitable[None]]
    submission: Submission | None = None

    async def call(self, tool: str, /, **arguments: Any) -> str:
        if self.submission is not None:  # A step has ended the task early.
            return ""
        if tool != "submit":
            return await self.workbench.call(tool, arguments)
        await self.require_room()
        collected = await self.session.collect(arguments.get("answer"))
        if isinstance(collected, NextStep):
            return collected.prompt
        self.submission = collected
        return ""
