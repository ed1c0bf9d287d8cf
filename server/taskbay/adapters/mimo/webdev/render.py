"""From a site to a picture of its whole first page.

A page can flood whatever drives its browser with requests and messages, so that is a process of its own.
"""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import anyio
from anyio.abc import Process
from anyio.lowlevel import RunVar
from anyio.streams.buffered import BufferedByteReceiveStream
from pydantic import ConfigDict

from taskbay.adapters.mimo.options import MimoOptions
from taskbay.adapters.mimo.work import unpack_work
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.machine import run_in_time
from taskbay.model import Frozen, InfraError, JsonObject
from taskbay.sandboxes.base import Result, Sandbox
from taskbay.sandboxes.usage import CpuMeter

from . import browser

PACE = 1.0
"""Multiplies every pause."""
ENTRY = "index.html"
STARTED = b"started"

_START_SECONDS = 90
_CLOSE_SECONDS = 3
_MAX_REPORT_BYTES = 2**27
_turns = RunVar[anyio.Semaphore]("webdev_turns")


@dataclass(frozen=True)
class Job:
    site: Path
    options: MimoOptions
    launcher: Path
    confined: bool
    pace: float


class Rendering(Frozen):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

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
    process = await anyio.open_process(
        [sys.executable, "-P", "-m", f"{__package__}.worker"],
        stderr=subprocess.DEVNULL,
        env={**os.environ, "TMPDIR": str(job.launcher.parent)},
        start_new_session=True,
    )
    try:
        worker = _Worker(process)
        started = await worker.run(pickle.dumps(job), timeout=_START_SECONDS)
        if started.head != STARTED:
            raise InfraError(f"{browser.program(job.options)} did not start: {started.text}")
        seconds = job.options.render_timeout_seconds
        result = await run_in_time(cast(Sandbox, worker), "", timeout=seconds, what="the page")
        with anyio.move_on_after(_CLOSE_SECONDS):
            await process.wait()
    finally:
        # The browser ends when its pipe to this group closes.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with anyio.CancelScope(shield=True):
            await process.aclose()
    if not result.head.startswith(b"{"):
        raise GradingError(f"the page broke the browser: {result.text}")
    return Rendering.model_validate_json(result.head)


class _Worker:
    """The worker and its browser, with the two methods of a sandbox that `run_in_time` calls."""

    def __init__(self, process: Process) -> None:
        assert process.stdin and process.stdout
        self._stdin = process.stdin
        self._lines = BufferedByteReceiveStream(process.stdout)
        self.cpu_use = CpuMeter(lambda other: other.pid == process.pid).read

    async def run(self, message: Any, *, timeout: float) -> Result:
        """Sends `message`, if any, and waits for the next line."""
        try:
            with anyio.fail_after(timeout):
                if message:
                    await self._stdin.send(message)
                return Result(0, await self._lines.receive_until(b"\n", _MAX_REPORT_BYTES))
        except TimeoutError:
            return Result(None, b"its driver hung", timed_out=True)
        except (anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError):
            return Result(None, b"its driver ended")
