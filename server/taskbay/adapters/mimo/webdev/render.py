"""From a site to a picture of its whole first page.

A page can flood whatever drives its browser with requests and messages, so that is a process of its own.
"""

import contextlib
import os
import shutil
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import anyio
from anyio.lowlevel import RunVar

from taskbay.adapters.mimo.options import MimoOptions
from taskbay.adapters.mimo.work import unpack_work
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.machine import run_in_time
from taskbay.model import Frozen, InfraError, JsonObject
from taskbay.sandboxes.base import Result, Sandbox
from taskbay.sandboxes.usage import CpuMeter
from taskbay_tools.child import command
from taskbay_tools.parent import AsyncChild, ChildError, ChildTimeoutError

from . import browser

PACE = 1.0
"""Multiplies every pause."""
ENTRY = "index.html"
STARTED = "started"

_START_SECONDS = 90
_CLOSE_SECONDS = 3
_turns = RunVar[anyio.Semaphore]("webdev_turns")


@dataclass(frozen=True)
class Job:
    site: Path
    options: MimoOptions
    launcher: Path
    confined: bool
    pace: float


class Rendering(Frozen):
    screenshot: bytes
    small_screenshot: bytes
    """For a judge that refuses the other, or a long page would be left without a score."""
    info: JsonObject


async def render(archive: bytes, options: MimoOptions) -> Rendering:
    """`archive` holds the contents of `dist/`. Raises `GradingError` if that gives no picture."""
    # Browsers that starved each other of the processor would run out of time.
    if not _turns.get(None):
        _turns.set(anyio.Semaphore(os.cpu_count() or 1))
    folder = Path(tempfile.mkdtemp(prefix="taskbay-web-"))
    site, launcher = folder / "dist", folder / "launch"
    try:
        await anyio.to_thread.run_sync(unpack_work, archive, site)
        if not os.path.isfile(site / ENTRY):
            raise GradingError("there is no dist/index.html", Fault.WRONG_ANSWER)
        async with _turns.get():
            confined = await anyio.to_thread.run_sync(browser.write_launcher, options, launcher)
            return await _render(Job(site, options, launcher, confined, PACE))
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(lambda: shutil.rmtree(folder, ignore_errors=True))


async def _render(job: Job) -> Rendering:
    program = command(str(Path(__file__).with_name("worker.py")))
    child = await AsyncChild.start(program, {**os.environ, "TMPDIR": str(job.launcher.parent)})
    try:
        worker = _Worker(child)
        child.send(job)
        await worker.run("", timeout=_START_SECONDS)
        if worker.reply != STARTED:
            raise InfraError(f"{browser.program(job.options)} did not start: {worker.reply}")
        seconds = job.options.render_timeout_seconds
        await run_in_time(cast(Sandbox, worker), "", timeout=seconds, what="the page")
        with anyio.move_on_after(_CLOSE_SECONDS):
            await child.process.wait()
    finally:
        # The browser ends when its pipe to this group closes.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.process.pid, signal.SIGKILL)
        with anyio.CancelScope(shield=True):
            await child.process.wait()
    if isinstance(worker.reply, str):
        raise GradingError(f"the page broke the browser: {worker.reply}")
    return Rendering.model_validate(worker.reply)


class _Worker:
    """The worker and its browser, with the two methods of a sandbox that `run_in_time` calls."""

    def __init__(self, child: AsyncChild) -> None:
        self._child = child
        self.reply: Any = None
        self.cpu_use = CpuMeter(lambda other: other.pid == child.process.pid).read

    async def run(self, _command: str, *, timeout: float) -> Result:
        """Waits for the next reply. In place of none, `reply` says why."""
        try:
            self.reply = await self._child.receive(timeout)
        except ChildTimeoutError:
            self.reply = "its driver hung"
            return Result(None, self.reply.encode(), timed_out=True)
        except ChildError:
            self.reply = "its driver ended"
        return Result(0, b"")
