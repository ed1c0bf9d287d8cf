"""One episode, from its start to its outcome.

    starting -> running -> grading -> scored, unscored or abandoned
                   ^----------' (a task of several steps)

The first half of the class is that way, which runs in the server's own task group and so outlives any
request. The second half is what callers do meanwhile: they work, end the agent's turn, and wait.
"""

import json
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import anyio

from taskbay.adapters.base import NextStep, NoSolutionError, Session
from taskbay.episodes import unconfirmed
from taskbay.episodes.calls import Calls, Pause
from taskbay.episodes.database import Write
from taskbay.episodes.grader import Grader, ServedTask, exits_as_errors
from taskbay.episodes.servers import Cleanup
from taskbay.episodes.store import Ownership, Store
from taskbay.episodes.values import strict_json
from taskbay.episodes.views import TIME_LIMIT, EpisodeView
from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.grading.judge import JudgeUsage
from taskbay.grading.machine import explained_by_disk, explained_by_outage
from taskbay.grading.outcomes import final_outcome, run_of_error, unscored
from taskbay.model import (
    BusyError,
    InfraError,
    InputError,
    JsonObject,
    Outcome,
    Submission,
    ToolError,
    Unscored,
    printable,
    sole_cause,
)
from taskbay.sandboxes.allow_lists import Refusals
from taskbay.sandboxes.base import Sandbox
from taskbay.sandboxes.lease import Extras, LimitedLease

log = logging.getLogger(__name__)
progress_log = logging.getLogger("taskbay.progress")

# A client may send an edit together with a submit, or with one call too many.
_GRACE_SECONDS = 10
# How long a server that is being stopped goes on collecting work that was handed in.
_STOPPING_SECONDS = 10
# How long even a caller that asked not to wait is held until its submission is stored.
_STORING_SECONDS = 30
# Removing a sandbox that has filled the disk lets the store write again, and takes a moment.
_STORE_RECOVERY_SECONDS = 4
# How long a fork waits for the calls that are running. It is longer than a command's default time.
_FORK_WAIT_SECONDS = 60
_NOT_STORED = "the work is still being collected, and is lost if the server stops now"
_TESTED = "its tests were interrupted, and cannot be run again over what they left"


@dataclass(frozen=True)
class Ending:
    """Why the agent's turn is over. `text` is the answer if it was `submitted`, else the reason."""

    kind: Literal["submitted", "limit", "abandoned", "failed"]
    text: str | None
    grace_seconds: float = 0
    """How long the calls that are running may go on."""


class Episode:
    def __init__(
        self, view: EpisodeView, served: ServedTask, store: Store, cleanup: Cleanup, slots: anyio.Semaphore
    ) -> None:
        self.id = view.episode
        self.task = served.task
        self.lacks_solution = False
        self.is_queued = False
        self.before_hand_in: list[Callable[[], Awaitable[object]]] = []
        self._view = view
        self.served = served
        self._provider = cleanup.provider
        self._store = store
        self._slots = slots
        self._has_slot = False
        self._lease = LimitedLease(
            cleanup.provider,
            served.disk_mb,
            progress=self._note_progress,
            before_start=cleanup.register,
            before_attach=self._mark_tested,
            allowed_hosts=served.allowed_hosts,
        )
        self._refusals = self._lease.refusals
        self._judge_usage = JudgeUsage(view.info.get("judge_usage"))
        self._grader = Grader(served, cleanup.provider, self._lease, store.controls, self._judge_usage)
        self._calls = Calls(self.id, None if view.reference else store, self._refusals)
        self._session: Session | None = None
        self._starting = anyio.CancelScope()
        self._progress: str | None = None
        self._deadline: float | None = None
        self._clock_paused_until = -math.inf
        """The deadline has been put off by all of a pause at its start, so nothing need happen at its end."""
        self._changed = anyio.Event()
        self._ending: Ending | None = None
        self._final_ending: Ending | None = None
        self._submission: Submission | None = None
        self._storing: Write | None = None
        self._is_collecting = view.status == "grading"
        self._is_tested = False
        self._prompt_is_new = False
        self._start_is_news = False

    async def run(self, way: Callable[[], Awaitable[Outcome | None]]) -> None:
        """Takes one of the ways below, and ends the episode with what that gives. None abandons it."""
        try:
            async with anyio.create_task_group() as group:
                if self.task.needs_sandbox:
                    group.start_soon(self._lease.watch_disks, self._update)
                with exits_as_errors():
                    outcome = await way()
                group.cancel_scope.cancel()
        except Exception as error:
            overrun = self._lease.overrun  # Here, only the task's own set-up can have caused one.
            await self._finish(Unscored(reason=overrun) if overrun else unscored(error))
        except BaseException:
            await self._interrupt()
            raise
        else:
            await self._finish(outcome)
        finally:
            if self._has_slot:
                self._slots.release()

    async def grade_answer(self, submission: Submission) -> Outcome:
        """The way of an answer that was made elsewhere."""
        await self._save(self._grader.checked("submission", submission, Submission))
        return await self._grade(submission)

    async def grade_stored(self, submission: Submission, ownership: Ownership) -> Outcome:
        """The way of a regrade, and of a submission that a stopped server left."""
        self._submission, self._is_collecting = submission, False
        self._calls.met_full_disk = ownership.met_full_disk
        self._refusals.take_over(self._view.notes)
        self._update()
        for handle in submission.held:  # So that they go with the episode, however it ends.
            await self._lease.adopt(handle)
        return Unscored(reason=_TESTED) if ownership.tested else await self._grade(submission)

    async def play_reference(self) -> Outcome | None:
        """The way of `check`. An episode whose task has no reference solution is abandoned."""
        with self._starting:
            await self._wait_for_slot()
            try:
                return await self._grader.check_reference()
            except NoSolutionError as error:
                self.lacks_solution = True
                self._ending = Ending("abandoned", str(error))
        return None

    async def play(self, idle_seconds: float, extras: Extras | None = None) -> Outcome | None:
        """The whole way, for an agent that works on the task."""
        session = await self._start(extras)
        if session is None:
            return await self._unsubmitted()
        minutes = self._view.limits.timeout_minutes
        self._deadline = anyio.current_time() + self._pause_left + 60 * minutes if minutes else None
        session.put_off_deadline(self._pause_left)
        return await self._work(session, idle_seconds)

    async def play_fork(
        self, pause: Pause, failures: list[BaseException], idle_seconds: float
    ) -> Outcome | None:
        """The way of a fork, which its parent sets up during `pause`. Any of `failures` is all forks' end."""
        with anyio.CancelScope(shield=True):  # Until then, its lease may yet be given sandboxes.
            await pause.over.wait()
        await anyio.lowlevel.checkpoint()
        if failures:
            return unscored(failures[0])
        if self._session is None or self._starting.cancel_called:
            return None
        self._begin(self._session, self._view.prompt)
        return await self._work(self._session, idle_seconds)

    async def _work(self, session: Session, idle_seconds: float) -> Outcome | None:
        while True:
            ending = await self._wait_for_ending(idle_seconds)
            try:
                collected = await self._hand_in(session, ending)
            except Exception as error:
                return await self._decide(await self._grader.explained(run_of_error(error)))
            if not isinstance(collected, NextStep):
                break
            self._ending, self._prompt_is_new = self._final_ending, True
            session.put_off_deadline(self._pause_left)
            self._open_turn(collected.prompt)
        if collected is None:
            return await self._unsubmitted()
        outcome = await self._grade(collected)
        if ending.kind == "submitted" or isinstance(outcome, Unscored):
            return outcome
        return outcome.model_copy(update={"reason": "; ".join(filter(None, [ending.text, outcome.reason]))})

    async def _start(self, extras: Extras | None) -> Session | None:
        """None if the episode was given up before it was ready."""
        with self._starting:
            if self.task.needs_sandbox:  # An answer in text needs none until it is graded.
                await self._wait_for_slot()
            self._session = await self._grader.prepare(extras)
        if self._session is None or self._starting.cancel_called:
            return None
        self._begin(self._session, self.task.prompt)
        return self._session

    def _begin(self, session: Session, prompt: str) -> None:
        self._calls.connect(session, self.task.tools)
        self._open_turn(prompt, systems=session.systems or self.task.systems)
        self._store.mark_running(self.view)

    async def copy_into(
        self, forks: Sequence["Episode"], pause: Pause, failures: list[BaseException]
    ) -> None:
        """Gives `forks` this episode's state as it is at `pause`, and ends that."""

        async def set_up(fork: Episode, session: Session) -> None:
            with exits_as_errors():
                fork._session = await fork._grader.fork(self._grader, session)
            fork._calls.inherit(self._calls, pause)
            fork._deadline, fork._clock_paused_until = self._deadline, self._clock_paused_until

        try:
            if not await pause.begin(_FORK_WAIT_SECONDS):
                raise BusyError(
                    f"a call is still running after {_FORK_WAIT_SECONDS} s: fork when it has ended"
                )
            await self._grader.require_room()
            assert self._session
            await self._lease.fork_into([fork._lease for fork in forks])
            async with anyio.create_task_group() as group:
                for fork in forks:
                    group.start_soon(set_up, fork, self._session)
        except GradingError as error:
            failures.append(InfraError(str(error)))
        except Exception as error:
            failures.append(sole_cause(error))
        finally:
            self._calls.touch()
            pause.over.set()
            self._update()  # It may have turned out to be over its disk limit.

    async def _wait_for_slot(self) -> None:
        """It is kept until the outcome, so that grading never waits behind starts."""
        if self.task.uses_sandbox and not self._has_slot:
            self._progress = "queued until a sandbox is free (see --max-sandboxes)"
            self.is_queued = True
            await self._slots.acquire()
            self._has_slot, self.is_queued, self._progress = True, False, None

    def _open_turn(self, prompt: str, **changes: object) -> None:
        self._start_is_news, self._progress = True, None
        self._is_collecting = self._ending is not None
        self._update(status="grading" if self._ending else "running", prompt=prompt, **changes)

    async def _wait_for_ending(self, idle_seconds: float) -> Ending:
        """Waits until something ends the turn, which its time limit or idleness do at the latest."""
        self._calls.touch()
        while self._ending is None:
            # With a time limit, a silent agent earns its 0 there rather than a null here.
            until = self._deadline or max(self._calls.idle_since(), self._clock_paused_until) + idle_seconds
            if self._lease.overrun:
                self.end(Ending("limit", self._lease.overrun))
            elif until > anyio.current_time():
                with anyio.CancelScope(deadline=until):
                    await self._changed.wait()
            elif self._deadline:
                minutes = self._view.limits.timeout_minutes
                self._end_turn(Ending("limit", f"{TIME_LIMIT} {minutes:g} minutes was reached"))
            else:
                self._end_turn(Ending("abandoned", f"it expired after {idle_seconds / 60:g} idle minutes"))
        return self._ending

    async def _hand_in(self, session: Session, ending: Ending) -> Submission | NextStep | None:
        """A server that is being stopped cancels this only after `_STOPPING_SECONDS`."""
        shield, collected = anyio.CancelScope(shield=True), None

        async def watch_for_a_stop() -> None:
            try:
                await anyio.sleep_forever()
            finally:
                shield.deadline = anyio.current_time() + _STOPPING_SECONDS

        async with anyio.create_task_group() as group:
            group.start_soon(watch_for_a_stop)
            with shield, exits_as_errors():
                await self._calls.stop(ending.grace_seconds)
                for settle in self.before_hand_in:
                    await settle()
                collected = await self._collect(session, ending)
                if isinstance(collected, Submission):
                    await self._save(collected)
            group.cancel_scope.cancel()
        await anyio.lowlevel.checkpoint_if_cancelled()
        return collected

    async def _collect(self, session: Session, ending: Ending) -> Submission | NextStep | None:
        checked = self._grader.checked
        await self._grader.require_room()
        if ending.kind == "submitted":
            arguments = {} if ending.text is None else {"answer": ending.text}
            with self._calls.recording("submit", arguments) as step:
                collected = checked("collect", await session.collect(ending.text), Submission, NextStep)
                step.result = collected.prompt if isinstance(collected, NextStep) else "Submitted."
            return collected
        if ending.kind != "failed" and self._view.limits.auto_submit:
            return checked("collect", await session.collect_unfinished(), Submission)
        if ending.kind == "limit":
            return checked("forfeit", await session.forfeit(), Submission, type(None))
        return None

    async def _save(self, submission: Submission) -> None:
        if not self._view.reference:
            grader = await self.served.grader_digest(self._provider)
            if hosts := self._refusals.info:  # For whichever server grades it.
                self._store.annotate(self.id, {**hosts}, {})
            self._storing = self._store.add_submission(self.id, submission, grader, self._calls.met_full_disk)
            self._submission = submission
            # What fills the disk may be this episode's own sandbox, which goes only if the episode goes on.
            await self._store.database.committed(self._storing, unless_failing=True)
            self._update(answer=submission.answer and printable(submission.answer))
        self._is_collecting = False

    async def _unsubmitted(self) -> Outcome | None:
        match self._ending:
            case Ending("limit", reason):
                return await self._decide(Run(0, f"{reason} with nothing submitted"))
            case Ending("failed", reason):
                return await self._decide(Run(reason=reason, failure=Fault.UNGRADABLE))
        return None

    async def _grade(self, submission: Submission) -> Outcome:
        await self._close_session()
        await self._wait_for_slot()
        self._is_tested = False  # What an adapter attached before it collected does not count.
        return await self._decide(await self._grader.run(submission, lambda: not self._is_tested))

    async def _mark_tested(self) -> None:
        """A grader is about to get the agent's own sandbox. From now on, no other may have it."""
        if self._submission and self._submission.held and not self._is_tested:
            await self._store.database.committed(self._store.mark_tested(self.id), unless_failing=True)
        self._is_tested = True

    async def _decide(self, run: Run) -> Outcome:
        self._is_collecting = False
        self._update()
        await self._close_session()
        if self._calls.met_full_disk and not self._lease.overrun:
            run = explained_by_disk(run, Fault.MACHINERY)
        if outage := self._view.notes.get("outage"):
            run = explained_by_outage(run, str(outage))
        if self._view.reference and run.has_verdict:  # A check reports what the grader said.
            return final_outcome(run)
        self._lease.refusals = Refusals()  # Those of a control run are not this episode's.
        return await self._grader.decide(run)

    async def _finish(self, outcome: Outcome | None) -> None:
        """The outcome is told only once it is committed."""
        database = self._store.database
        outcome = outcome and unconfirmed.withheld(self._with_own_facts(outcome), self._view)
        result = {**_result(outcome, self._ending), "ended": time.time()}
        ended = self.view.model_copy(update=result)
        write = self._store.end(ended, outcome.files if outcome else {})
        try:
            try:
                await database.committed(write, unless_failing=True)
            finally:
                await self._close_session()
                await self._lease.release()
            await database.committed(write)
        except InfraError as error:
            result |= _result(self._with_own_facts(Unscored(reason=str(error))), None)
            self._store.end(ended.model_copy(update=result), {})
        self._update(**result)
        facts = {"episode": self.id, "task": ended.task, "status": self.status, "reward": result["reward"]}
        log.info("an episode ended", extra={"facts": facts})

    def _with_own_facts(self, outcome: Outcome) -> Outcome:
        """What no adapter reports: the judge's usage, and what happened at the network's door."""
        changes: dict[str, object] = {}
        if facts := {**self._judge_usage.info(), **self._refusals.info}:
            changes["info"] = outcome.info | facts
        if isinstance(outcome, Unscored) and (failure := self._lease.proxy_failure):
            changes["reason"] = f"{outcome.reason} ({failure})"
        return outcome.model_copy(update=changes) if changes else outcome

    async def _interrupt(self) -> None:
        """The server is stopping. A stored submission is left, with its sandboxes, for the next one."""
        if self._submission is None:
            self._update(status="abandoned", reason="the server was stopped", ended=time.time())
            self._store.end(self.view, {})
        await self._close_session()
        await self._lease.leave(self._submission.held if self._submission else ())

    async def _close_session(self) -> None:
        session, self._session = self._session, None
        with anyio.CancelScope(shield=True):
            await self._calls.stop(0)
        if session:
            await self._grader.close(session)

    def _note_progress(self, progress: str) -> None:
        """A provider may call this from a thread, so it wakes no one."""
        if self.status in ("starting", "grading"):
            self._progress = progress
            progress_log.info("%s: %s", self.task.ref, progress)

    def _update(self, **changes: object) -> None:
        self._view = self._view.model_copy(update=changes)
        self._changed.set()
        self._changed = anyio.Event()

    # What callers do.

    @property
    def status(self) -> str:
        return self._view.status

    @property
    def view(self) -> EpisodeView:
        reason = self._view.reason
        if self.status == "starting":
            reason = self._progress
        elif self._is_unstored:
            reason = _NOT_STORED
        step_count = max(self._calls.count, self._view.step_count)
        return self._view.model_copy(update={"step_count": step_count, "reason": reason})

    @property
    def sandbox(self) -> Sandbox | None:
        return self._session.sandbox if self._session and self.status == "running" else None

    @property
    def _is_unstored(self) -> bool:
        is_being_written = self._storing is not None and not self._storing.is_settled
        return self.status == "grading" and (self._is_collecting or is_being_written)

    def annotate(self, notes: JsonObject) -> None:
        self._view = self._view.model_copy(update={"notes": {**self._view.notes, **notes}})

    async def call(self, tool: str, arguments: Mapping[str, Any], wait_seconds: float | None) -> str:
        if self.status == "starting":
            await self.wait(wait_seconds, "starting")
        if self.status != "running":
            raise not_running(self._view)
        self._prompt_is_new = False
        max_steps = self._view.limits.max_steps
        if max_steps and self._calls.work_count >= max_steps:
            reason = f"the limit of {max_steps} steps was reached"
            self._end_turn(Ending("limit", reason, _GRACE_SECONDS))
            await self.wait(wait_seconds, "grading")
            raise ToolError(f"{reason}, so the episode is over")
        return await self._calls.make(tool, arguments, lambda why: self._end_turn(Ending("failed", why)))

    async def apply_solution(self) -> str | None:
        assert self._session
        if not self._view.reference:
            raise InputError("only a reference episode, whose work is withheld, can be given the solution")
        with _told_plainly():
            return await self._grader.apply_solution(self._session)

    async def restore(self, submission: Submission) -> bool:
        assert self._session
        with _told_plainly():
            return await self._session.restore(submission)

    def record_rejected_call(self, tool: str, arguments: Mapping[str, Any], message: str) -> None:
        if self.status == "running":
            self._calls.reject(tool, arguments, message)

    def pause_clock(self, seconds: float) -> None:
        """It takes the place of what is left of an earlier pause."""
        if not (delay := seconds - self._pause_left):
            return
        self._clock_paused_until = anyio.current_time() + seconds
        if self._deadline:
            self._deadline += delay
        if self._session:
            self._session.put_off_deadline(delay)
        self._update()

    @property
    def _pause_left(self) -> float:
        return max(0, self._clock_paused_until - anyio.current_time())

    def require_forkable(self) -> None:
        if self.status != "running" or self._session is None:
            raise not_forkable(self._view)
        if obstacle := self._session.fork_obstacle():
            raise InputError(f"episode {self.id} cannot be forked: {obstacle}")

    def pause(self) -> Pause:
        """From now on, its calls and its ending wait for `copy_into`."""
        return self._calls.pause()

    def take_slot(self) -> None:
        """For a fork, which never queues: its parent may hold what it would wait for. One must be free."""
        if self.task.needs_sandbox:
            self._slots.acquire_nowait()
            self._has_slot = True
            self._progress = "its parent is being copied"

    async def submit(self, answer: str | None, wait_seconds: float | None) -> EpisodeView:
        # A repeated submit must not hand in a step whose prompt the caller has yet to see.
        if not self._prompt_is_new and self._ending is None and self.status in ("starting", "running"):
            if answer is None and not self.task.needs_sandbox:
                error = ToolError("this task is graded on its answer: call submit with `answer`")
                self.record_rejected_call("submit", {}, str(error))
                raise error
            self._end_turn(Ending("submitted", answer, _GRACE_SECONDS))
        view = await self.wait(wait_seconds, "starting", "grading")
        if view.status == "running":
            self._prompt_is_new = False
        return view

    def end(self, ending: Ending) -> None:
        """Ends the turn, and every step that the task has left."""
        self._final_ending = self._final_ending or ending
        self._end_turn(ending)

    def _end_turn(self, ending: Ending) -> None:
        """A turn's first ending counts, and later ones change nothing."""
        if self._ending is not None or self.status not in ("starting", "running"):
            return
        self._ending = ending
        if self.status == "running":
            self._is_collecting = True
            self._update(status="grading")
        elif ending.kind in ("abandoned", "failed"):
            self._starting.cancel()

    async def watch(self, seconds: float | None) -> EpisodeView:
        """Waits until the episode is ready for work or, if its watcher knows that already, over."""
        statuses = ["starting", "grading"]
        if self.status == "running" and not self._start_is_news:
            statuses.append("running")
        view = await self.wait(seconds, *statuses)
        if view.status == "running":
            self._start_is_news = False
        return view

    async def wait(self, seconds: float | None, *statuses: str) -> EpisodeView:
        """Waits while the status is one of `statuses`. None is no limit."""
        database, began = self._store.database, anyio.current_time()
        patience = math.inf if seconds is None else seconds
        while self.status in statuses:
            now = anyio.current_time()
            deadline = began + (max(patience, _STORING_SECONDS) if self._is_unstored else patience)
            if now >= deadline:
                break
            was_failing = self.status == "grading" and database.write_error
            with anyio.CancelScope(deadline=min(deadline, now + _STORE_RECOVERY_SECONDS)) as pause:
                await self._changed.wait()
            if was_failing and database.write_error and pause.cancelled_caught and pause.deadline < deadline:
                raise InfraError(
                    f"{database.write_error_message}. Episode {self.id} is kept in memory and goes on "
                    "once the store can be written: call get_episode then."
                )
        return self.view


@contextmanager
def _told_plainly() -> Iterator[None]:
    """For an adapter's work that leads to no outcome, so that no one's fault has to be found."""
    try:
        with exits_as_errors():
            yield
    except GradingError as error:
        raise InfraError(str(error)) from error


def not_running(view: EpisodeView) -> ToolError:
    """Why an episode takes no work. Agents read this, so it tells nothing of the outcome."""
    if view.status == "starting":
        return ToolError("the episode is still starting: try again")
    if view.status == "running":
        return ToolError("this episode belongs to another running server: call that one")
    return ToolError("the episode is over, or its work has been submitted: no more tools can be used")


def not_forkable(view: EpisodeView) -> InputError:
    """For an episode that is not running in this server."""
    if view.status == "running":
        return InputError(f"episode {view.episode} belongs to another running server: call that one")
    return InputError(f"episode {view.episode} is {view.status}, and only a running one can be forked")


def _result(outcome: Outcome | None, ending: Ending | None) -> dict[str, object]:
    """The fields that an outcome sets. They may quote an agent, and so hold what JSON cannot carry."""
    fields: dict[str, object] = {"status": "abandoned", "reward": None, "reason": ending and ending.text}
    if outcome:
        status = "unscored" if isinstance(outcome, Unscored) else "scored"
        info = {"raw_reward": None, **outcome.info}
        fields = {"status": status, "reward": outcome.reward, "reason": outcome.reason, "info": info}
    return dict(json.loads(strict_json(fields)))
