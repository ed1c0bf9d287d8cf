"""The one procedure that decides between 0 and null, by the table in `faults.py`.

First `run_with_retries`, then `why_unscored`.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from taskbay.grading.faults import TABLE, Evidence, Fault, Run


class Controls(Protocol):
    """Runs of the same grader with nothing of the agent's. Unless `fresh`, an earlier run will do."""

    async def reference(self, *, fresh: bool) -> Run | None:
        """On the reference solution. None if the task has none."""

    async def untouched(self, *, fresh: bool) -> Run:
        """On the task as the agent found it."""


@dataclass(frozen=True)
class UntouchedOnly:
    """Controls with no reference solution. `play` grades something that holds nothing of the agent's."""

    play: Callable[[], Awaitable[Run]]

    async def reference(self, *, fresh: bool) -> None:
        return None

    async def untouched(self, *, fresh: bool) -> Run:
        return await self.play()


async def run_with_retries(
    run_once: Callable[[], Awaitable[Run]], can_repeat: Callable[[], bool] = lambda: True
) -> Run:
    """The run that counts. `can_repeat` says whether a further one would start from the same state."""
    seen: Counter[Fault] = Counter()
    while True:
        run = await run_once()
        if run.fault is None:
            return run
        seen[run.fault] += 1
        if seen[run.fault] > TABLE[run.fault].retries or not can_repeat():
            return run


async def why_unscored(run: Run, controls: Controls | None) -> str | None:
    """Why the reward of `run` cannot stand, or None if it does. With no `controls`, they count as passed."""
    if run.fault is None:
        return None
    needed = TABLE[run.fault].zero_needs
    reason = run.reason or "the grader gave 0"
    if needed is Evidence.NEVER:
        return reason
    if controls is None:
        return None
    missing = await _missing_evidence(needed, run, controls)
    return missing and f"{reason}, but {missing}"


async def _missing_evidence(needed: Evidence, run: Run, controls: Controls) -> str | None:
    fresh = needed is Evidence.FRESH_CONTROL
    reference = await controls.reference(fresh=fresh)
    if reference and not reference.has_passed:
        return "the reference solution does not pass here either: `taskbay check` shows why"
    if needed is Evidence.REFERENCE_FITS:
        seconds = reference.info.get("test_seconds") if reference else None
        if seconds is None or 2 * seconds > run.usable_seconds:
            return "the machine was too busy to tell whether right work would have been in time"
    if reference or needed is Evidence.REFERENCE:
        return None
    untouched = await controls.untouched(fresh=fresh)
    return None if untouched.has_verdict else "the untouched task gets no verdict either"
