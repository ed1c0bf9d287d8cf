"""Tells what a submission did from what a busy machine did to it: processor time and disk space."""

import random
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import anyio

from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.model import TaskbayError, sole_cause
from taskbay.sandboxes.base import CpuUse, Result, Sandbox

_SAMPLES = 20
_SHORTEST_PAUSE_SECONDS = 0.5
# A sandbox that takes longer than this to answer is frozen, or its machine is.
_ANSWER_SECONDS = 1
_TOLERATED_LOSS = 0.15
_FULL_BELOW_BYTES = 2**20
# A sandbox has filled the disk if it wrote a tenth of it, or this much.
_HOARD_BYTES = 10 * 2**30


class Runner(Protocol):
    """The part of a `Sandbox` that `run_in_time` needs."""

    async def run(self, command: str, *, timeout: float) -> Result: ...

    async def cpu_use(self) -> CpuUse | None: ...


async def run_in_time(sandbox: Runner, command: str, *, timeout: float, what: str, **options: Any) -> Result:
    """As `sandbox.run`, but a time-out raises a `GradingError` that says whether `what` was starved."""
    watch = _CpuWatch(sandbox, timeout)
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(watch.keep_sampling)
            result = await sandbox.run(command, timeout=timeout, **options)
            group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise sole_cause(errors) from None
    if not result.timed_out:
        return result
    lost = watch.lost_share()
    fault = Fault.STARVED if lost > _TOLERATED_LOSS else Fault.TIMED_OUT
    reason = f"{what} did not finish in {timeout:g} s"
    raise GradingError(reason, fault, output=result.text, usable_seconds=timeout * (1 - lost))


class _CpuWatch:
    """Compares how long a sandbox wanted a processor with how long it had one.

    Samples are spread over the time limit, so a command that ends well within it costs none.
    """

    def __init__(self, sandbox: Runner, timeout: float) -> None:
        self._sandbox = sandbox
        self._pause = max(timeout / _SAMPLES, min(_SHORTEST_PAUSE_SECONDS, timeout / 5))
        self._started = self._sampled = anyio.current_time()
        self._deadline = self._started + timeout
        self._cpu_seconds: list[float] = []
        self._wanted_seconds = 0.0

    async def keep_sampling(self) -> None:
        while True:
            # At random, so that no program can be busy just while it is being watched.
            await anyio.sleep(random.uniform(self._pause / 2, self._pause))
            with suppress(TaskbayError):
                use = await self._sandbox.cpu_use()
                if use is None or (now := anyio.current_time()) > self._deadline:
                    return
                is_counted = use.is_runnable and bool(self._cpu_seconds)
                self._wanted_seconds += now - self._sampled if is_counted else self._silence(now)
                self._cpu_seconds.append(use.seconds)
                self._sampled = now

    def lost_share(self) -> float:
        """Of the time limit. What could not be watched counts as lost."""
        if len(self._cpu_seconds) < 2:
            return 1
        wanted = self._wanted_seconds + self._silence(self._deadline)
        had = max(self._cpu_seconds) - self._cpu_seconds[0]
        watched = self._deadline - self._started - self._pause
        return min(1, max(0, wanted - had) / watched)

    def _silence(self, until: float) -> float:
        return max(0, until - self._sampled - self._pause - _ANSWER_SECONDS)


async def disk_fault(sandboxes: Iterable[Sandbox]) -> Fault | None:
    """If their disk is full, whose doing that is."""
    fault = None
    for sandbox in sandboxes:
        with suppress(TaskbayError, OSError):  # It may have been closed, or be past answering.
            space = await sandbox.disk_space()
            if space and space.free < _FULL_BELOW_BYTES:
                fault = Fault.MACHINERY
                if (await sandbox.written_bytes() or 0) >= min(space.total / 10, _HOARD_BYTES):
                    return Fault.FILLED_DISK
    return fault


def on_full_disk(run: Run, fault: Fault) -> Run:
    """`run`, explained by what `disk_fault` found."""
    cause = "the submission filled the disk" if fault is Fault.FILLED_DISK else "the disk was full"
    info = {"raw_reward": run.reward, **run.info} if run.has_verdict else run.info
    return replace(run, failure=fault, info=info, reason=f"{run.reason or 'the grader gave 0'} ({cause})")
