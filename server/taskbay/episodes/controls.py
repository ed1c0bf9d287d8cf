"""The control runs that the store remembers."""

import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal
from weakref import WeakValueDictionary

import anyio

from taskbay.adapters.base import NoSolutionError
from taskbay.episodes.database import Database
from taskbay.grading.faults import Fault, Run

Kind = Literal["reference", "untouched"]
Play = Callable[[Kind], Awaitable[Run]]
# A reference that fails spares the rest of its group a run each, but the cause may pass.
_FAILURE_SECONDS = 600
# These say nothing about the task.
_PASSING_FAULTS = (Fault.STARVED, Fault.FILLED_DISK, Fault.MACHINERY, Fault.UNGRADABLE)


class _Latest:
    """Lives while episodes wait for a control run, so that they share one."""

    def __init__(self) -> None:
        self.lock = anyio.Lock()
        self.count = 0
        self.run: Run | None = None


class ControlRuns:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._latest: WeakValueDictionary[tuple[str, Kind], _Latest] = WeakValueDictionary()

    async def get(self, digest: str, kind: Kind, play: Play, *, fresh: bool) -> Run | None:
        """The remembered run, or else what `play` gives. A `fresh` one ends after this call began."""
        latest = self._latest.setdefault((digest, kind), _Latest())
        count = latest.count
        sql = "SELECT run FROM controls WHERE digest = ? AND kind = ? AND (expires IS NULL OR expires > ?)"
        for (text,) in await self._database.read(sql, digest, kind, time.time()):
            if (fields := json.loads(text)) is None:
                return None
            if not fresh:
                reward, failure, test_seconds = fields
                return Run(reward, failure=failure and Fault[failure], info={"test_seconds": test_seconds})
        async with latest.lock:
            if latest.count == count:
                with suppress(NoSolutionError):
                    latest.run = await play(kind)
                latest.count += 1
                self.remember(digest, kind, latest.run)
            return latest.run

    def remember(self, digest: str, kind: Kind, run: Run | None) -> None:
        if run and run.failure in _PASSING_FAULTS:
            return
        has_worked = run is None or (run.has_passed if kind == "reference" else run.has_verdict)
        fields = run and [run.reward, run.failure and run.failure.name, run.info.get("test_seconds")]
        now = time.time()
        row = (digest, kind, json.dumps(fields), None if has_worked else now + _FAILURE_SECONDS, now)
        self._database.write_soon(("INSERT OR REPLACE INTO controls VALUES (?, ?, ?, ?, ?)", row))

    def forget_failures(self) -> None:
        self._database.write_soon(("DELETE FROM controls WHERE expires IS NOT NULL", ()))
