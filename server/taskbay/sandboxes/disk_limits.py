"""`disk_mb`: which limit a sandbox gets, and how to tell cheaply that it is over it."""

import copy
import math
from contextlib import suppress
from typing import Self

import anyio

from taskbay.model import TaskbayError
from taskbay.sandboxes.base import DiskSpace, Sandbox, SandboxSpec

DEFAULT_DISK_MB = 20 * 1024
# The fastest writer that is reckoned with: a sandbox with much room left is looked at less often.
_BYTES_PER_SECOND = 2 * 2**30
SHORTEST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 10
_ANSWER_SECONDS = 120


class OwnDiskSpace(DiskSpace):
    """What `Sandbox.disk_space` gives under a hard quota, which no neighbour can use up."""


def limited(spec: SandboxSpec, disk_mb: int | None) -> SandboxSpec:
    """`disk_mb` wins over the spec's own limit, and that over the default. 0 is no limit."""
    limit = spec.disk_mb if disk_mb is None else disk_mb
    if limit is None:
        limit = DEFAULT_DISK_MB
    services = tuple(side.model_copy(update={"spec": limited(side.spec, limit)}) for side in spec.services)
    return spec.model_copy(update={"disk_mb": limit or None, "services": services})


class DiskMeter:
    """Measuring a sandbox's files is slow, and reading its disk's free space is quick.

    So the files are measured only once the free space has moved by as much as the sandbox had left.
    """

    def __init__(self, sandbox: Sandbox, disk_mb: int) -> None:
        self.sandbox = sandbox
        self.disk_mb = disk_mb
        self.due = anyio.current_time() + SHORTEST_PAUSE_SECONDS
        """When it is next worth a look."""
        self._written = 0
        self._free: int | None = None
        self._moved = 0.0
        """How far the free space has moved since `_written` was measured."""
        self._rest = 0.0
        self._turn = anyio.Lock(fast_acquire=True)

    async def start(self) -> None:
        with suppress(TaskbayError, OSError):
            space = await self.sandbox.disk_space()
            self._free = space.free if space else None

    def for_fork(self, fork: Sandbox) -> Self:
        meter = copy.copy(self)
        meter.sandbox, meter._turn = fork, anyio.Lock(fast_acquire=True)
        return meter

    async def is_over(self) -> bool:
        limit = self.disk_mb * 2**20
        async with self._turn:
            rest = 0.0
            # The sandbox may have been closed, or be past answering.
            with suppress(TaskbayError, OSError), anyio.move_on_after(_ANSWER_SECONDS):
                await self._read_free_space()
                if self._written + self._moved > limit:
                    rest = await self._measure()
            pause = max(rest, (limit - self._written - self._moved) / _BYTES_PER_SECOND)
            self.due = anyio.current_time() + min(max(pause, SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        return self._written > limit

    async def _read_free_space(self) -> None:
        space = await self.sandbox.disk_space()
        before, self._free = self._free, space.free if space else None
        if before is None or self._free is None:
            self._moved = math.inf
        else:  # A rise counts too, as what a neighbour freed may hide what this sandbox wrote.
            self._moved += abs(self._free - before)

    async def _measure(self) -> float:
        """Gives how long to rest, which grows while it is only the neighbours that write."""
        written = await self.sandbox.written_bytes() or 0
        is_idle = written <= self._written
        self._rest = min(2 * self._rest + SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS) if is_idle else 0
        self._written, self._moved = written, 0
        return self._rest
