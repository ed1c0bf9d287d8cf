"""Tells what a submission did from what a busy machine did to it: processor time and disk space."""

import random
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import anyio

from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.model import TaskbayError, sole_cause
from taskbay.sandboxes.base import CpuUse, Result, Sandbox, SandboxBrokenError, SandboxFileError
from taskbay.sandboxes.disk_limits import OwnDiskSpace

T = TypeVar("T")
_SAMPLES = 20
_SHORTEST_PAUSE_SECONDS = 0.5
# A sandbox that takes longer than this to answer is frozen, or its machine is.
_ANSWER_SECONDS = 1
_TOLERATED_LOSS = 0.15
_FULL_BELOW_BYTES = 2**20
# A sandbox has filled the disk if it wrote a tenth of it, or this much.
_HOARD_BYTES = 10 * 2**30


async def try_twice(chore: Callable[[], Awaitable[T]]) -> T:
    """For what is safe to repeat. A failure that passes must not be taken for the agent's doing."""
    try:
        return await chore()
    except (GradingError, SandboxBrokenError, SandboxFileError):
        return await chore()
    except TaskbayError:  # The machine's, which may be why the second try fails in another way.
        with suppress(TaskbayError, GradingError):
            return await chore()
        raise


async def run_in_time(sandbox: Sandbox, command: str, *, timeout: float, what: str, **options: Any) -> Result:
    """As `sandbox.run`, but a time-out raises a `GradingError` that says whether `what` was starved."""
    watch = CpuWatch(sandbox.cpu_use, timeout)
    result = await watch.during(sandbox.run(command, timeout=timeout, **options))
    if result.timed_out:
        raise watch.timeout_error(what, result.text)
    return result


class CpuWatch:
    """Compares how long a sandbox wanted a processor with how long it had one.

    Samples are spread over the time limit, so a command that ends well within it costs none.
    """

    def __init__(self, cpu_use: Callable[[], Awaitable[CpuUse | None]], timeout: float) -> None:
        self._cpu_use = cpu_use
        self._timeout = timeout
        self._pause = max(timeout / _SAMPLES, min(_SHORTEST_PAUSE_SECONDS, timeout / 5))
        self._sampled = anyio.current_time()
        self._deadline = self._sampled + timeout
        self._cpu_seconds: list[float] = []
        self._wanted_seconds = 0.0

    async def during(self, work: Awaitable[T]) -> T:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._keep_sampling)
                result = await work
                group.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise sole_cause(errors) from None
        return result

    def timeout_error(self, what: str, output: str) -> GradingError:
        lost = self._lost_share()
        fault = Fault.STARVED if lost > _TOLERATED_LOSS else Fault.TIMED_OUT
        reason = f"{what} did not finish in {self._timeout:g} s"
        return GradingError(reason, fault, output=output, usable_seconds=self._timeout * (1 - lost))

    async def _keep_sampling(self) -> None:
        while True:
            # At random, so that no program can be busy just while it is being watched.
            await anyio.sleep(random.uniform(self._pause / 2, self._pause))
            with suppress(TaskbayError):
                use = await self._cpu_use()
                if use is None or (now := anyio.current_time()) > self._deadline:
                    return
                is_counted = use.is_runnable and bool(self._cpu_seconds)
                self._wanted_seconds += now - self._sampled if is_counted else self._silence(now)
                self._cpu_seconds.append(use.seconds)
                self._sampled = now

    def _lost_share(self) -> float:
        """Of the time limit. What could not be watched counts as lost."""
        if len(self._cpu_seconds) < 2:
            return 1
        wanted = self._wanted_seconds + self._silence(self._deadline)
        had = max(self._cpu_seconds) - self._cpu_seconds[0]
        return min(1, max(0, wanted - had) / (self._timeout - self._pause))

    def _silence(self, until: float) -> float:
        return max(0, until - self._sampled - self._pause - _ANSWER_SECONDS)


async def disk_fault(sandboxes: Iterable[Sandbox]) -> Fault | None:
    """If their disk is full, whose doing that is."""
    fault = None
    for sandbox in sandboxes:
        with suppress(TaskbayError, OSError):  # It may have been closed, or be past answering.
            space = await sandbox.disk_space()
            if space and space.free < _FULL_BELOW_BYTES:
                if isinstance(space, OwnDiskSpace):
                    return Fault.FILLED_DISK
                fault = Fault.MACHINERY
                if (await sandbox.written_bytes() or 0) >= min(space.total / 10, _HOARD_BYTES):
                    return Fault.FILLED_DISK
    return fault


def explained_by_disk(run: Run, fault: Fault | None) -> Run:
    """A full disk explains any failure or 0. It explains a partial reward only if another has filled it."""
    is_cut_short = run.reward < 1 and fault is Fault.MACHINERY
    if fault is None or not (run.fault or is_cut_short):
        return run
    reason = run.reason or f"the grader gave {run.reward:g}"
    cause = "the submission filled the disk" if fault is Fault.FILLED_DISK else "the disk was full"
    info = {"raw_reward": run.reward, **run.info} if run.has_verdict else run.info
    if cause not in reason:  # A step of the task may have said so already.
        reason += f" ({cause})"
    return replace(run, failure=fault, reason=reason, info=info)


def explained_by_outage(run: Run, outage: str) -> Run:
    """An agent whose model was down keeps a full reward. Anything less says nothing about it."""
    if run.fault is None and run.reward >= 1:
        return run
    info = {"raw_reward": run.reward, **run.info} if run.has_verdict else run.info
    return replace(run, failure=Fault.UNGRADABLE, reason=outage, info=info)


def explained_by_overrun(run: Run, overrun: str) -> Run:
    """Going over the disk limit earns nothing, whatever the grader had said by then."""
    info = {"raw_reward": run.reward, **run.info} if run.has_verdict else {}
    return Run(0, overrun, Fault.FILLED_DISK, info, run.files)
