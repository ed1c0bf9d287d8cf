"""An episode's tool calls: counted, recorded, and stopped when its turn ends."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio

from taskbay.adapters.base import Session
from taskbay.episodes.grader import exits_as_errors
from taskbay.episodes.store import Store
from taskbay.episodes.tools import Workbench
from taskbay.episodes.values import excess
from taskbay.episodes.views import Step
from taskbay.grading.faults import Fault
from taskbay.grading.machine import disk_fault
from taskbay.grading.outcomes import error_files
from taskbay.model import ToolError, describe, sole_cause
from taskbay.sandboxes.allow_lists import Refusals
from taskbay.sandboxes.base import SandboxLostError
from taskbay_tools import tokens

MAX_CONCURRENT_CALLS = 64
# So that no agent can fill the store's disk. Later calls still work, but their texts are not kept.
MAX_RECORDED_BYTES = 256 * 2**20
_MAX_NAME_CHARACTERS = 256


@dataclass(frozen=True)
class Pause:
    """A gap between an episode's calls, in which it can be copied. Later calls wait until it is `over`."""

    work_count: int
    earlier_calls: list[anyio.Event]
    earlier_pause: "Pause | None"
    over: anyio.Event = field(default_factory=anyio.Event)

    async def begin(self, seconds: float) -> bool:
        """Waits for what came before it. False if a call is still running after `seconds`."""
        if self.earlier_pause:
            await self.earlier_pause.over.wait()
        with anyio.move_on_after(seconds):
            for done in self.earlier_calls:
                await done.wait()
            return True
        return False


class Calls:
    def __init__(self, episode: str, store: Store | None, refusals: Refusals) -> None:
        """With no `store`, nothing is recorded."""
        self.count = 0
        self.work_count = 0
        self.met_full_disk = False
        """Whether a call failed on a disk that something other than this episode had filled."""
        self._episode = episode
        self._store = store
        self._refusals = refusals
        self._running: dict[anyio.CancelScope, anyio.Event] = {}
        self._touched = 0.0
        self._recorded_bytes = 0
        self._last_pause: Pause | None = None

    def connect(self, session: Session, tools: Sequence[str]) -> None:
        self._sandboxes = [session.sandbox] if session.sandbox else []
        self._workbench = Workbench(session, tools)

    def pause(self) -> Pause:
        self._last_pause = Pause(self.work_count, list(self._running.values()), self._pending_pause)
        return self._last_pause

    def inherit(self, parent: "Calls", pause: Pause) -> None:
        """Takes on the steps that `parent` made before `pause`, which has begun and is not over."""
        self.count, self.work_count = parent.count, pause.work_count
        self.met_full_disk, self._recorded_bytes = parent.met_full_disk, parent._recorded_bytes
        if self._store:
            self._store.copy_steps(parent._episode, self._episode)

    @property
    def _pending_pause(self) -> Pause | None:
        return self._last_pause if self._last_pause and not self._last_pause.over.is_set() else None

    async def _wait_out_pause(self) -> None:
        if pause := self._pending_pause:
            await pause.over.wait()

    def touch(self) -> None:
        self._touched = anyio.current_time()

    def idle_since(self) -> float:
        return anyio.current_time() if self._running else self._touched

    async def make(self, tool: str, arguments: Mapping[str, Any], on_loss: Callable[[str], None]) -> str:
        if len(self._running) >= MAX_CONCURRENT_CALLS:
            raise ToolError(f"{MAX_CONCURRENT_CALLS} calls of this episode are running: wait for one to end")
        self.work_count += 1
        scope = anyio.CancelScope()
        self._running[scope] = anyio.Event()
        try:
            await self._wait_out_pause()
            with self.recording(tool, arguments) as step:
                with scope:
                    step.result = await self._perform(tool, arguments, on_loss)
                    return step.result
                raise ToolError("the episode ended while this call was running")
        finally:
            self._running.pop(scope).set()
            self.touch()

    @contextmanager
    def recording(self, tool: str, arguments: Mapping[str, Any]) -> Iterator[Step]:
        """The block sets the step's `result`."""
        self.count += 1
        step = Step.model_construct(
            number=self.count,
            tool=tool[:_MAX_NAME_CHARACTERS],
            arguments={} if excess(dict(arguments)) else dict(arguments),
            result="Error: the call was cut short",
            is_error=True,
            started=time.time(),
            seconds=0,
        )
        try:
            yield step
            step.is_error = False
        except ToolError as error:
            step.result = str(error)
            raise
        finally:
            step.seconds = time.time() - step.started
            if self._store:
                self._record(self._store, step)

    def reject(self, tool: str, arguments: Mapping[str, Any], message: str) -> None:
        """Records a call that was never made."""
        with suppress(ToolError), self.recording(tool, arguments):
            raise ToolError(message)

    def _record(self, store: Store, step: Step) -> None:
        why_not = None
        if self._recorded_bytes > MAX_RECORDED_BYTES:
            why_not = f"the episode's steps are over {MAX_RECORDED_BYTES:,} bytes"
        elif store.database.write_error and store.database.is_behind:
            why_not = "the store could not be written"
        if why_not:
            step = step.model_copy(update={"arguments": {}, "result": f"[not recorded: {why_not}]"})
        self._recorded_bytes += store.add_step(self._episode, step)

    async def stop(self, grace_seconds: float) -> None:
        """Lets running calls finish for a while, then cancels them. A fork under way is finished."""
        if grace_seconds:  # Calls that wait for a fork must not lose their grace to it.
            await self._wait_out_pause()
        if self._running:
            with anyio.move_on_after(grace_seconds):
                await self._drain()
            for scope in self._running:
                scope.cancel()
            await self._drain()
        await self._wait_out_pause()

    async def _drain(self) -> None:
        for done in list(self._running.values()):
            await done.wait()

    async def _perform(self, tool: str, arguments: Mapping[str, Any], on_loss: Callable[[str], None]) -> str:
        try:
            if self._store and self._store.database.is_behind:
                await self._store.database.flush()
            with exits_as_errors():
                result = await self._workbench.call(tool, arguments)
        except Exception as error:
            message = describe(error)
            if self._store and (files := error_files(error)):
                self._store.annotate(self._episode, {}, files)
            # Only this failure is beyond an agent's reach for sure, so no other may void its episode.
            if isinstance(sole_cause(error), SandboxLostError):
                on_loss(message)
                message += ". The episode is over."
            await self._notice_full_disk(message)
            # The extra room keeps whole an error that quotes a command's output.
            message = tokens.clip(message, "ask for less", tokens.MAX_TOKENS + 300)
            raise ToolError(self._with_refusals(message)) from None
        await self._notice_full_disk(result)
        return self._with_refusals(result)

    def _with_refusals(self, text: str) -> str:
        note = self._refusals.take_note()
        return "\n".join([text.removesuffix("\n"), note]) if note else text

    async def _notice_full_disk(self, output: str) -> None:
        """An agent can print these words, so they are only a reason to look."""
        if "No space left on device" in output and not self.met_full_disk:
            self.met_full_disk = await disk_fault(self._sandboxes) is Fault.MACHINERY
