"""The worker processes that run untrusted SQL, shared by all task sets.

A job starts in the quick lane, which is as wide as the machine. If its worker finds it slow, it moves to the
slow lane or, if that is full, is stopped and queued there. So endless queries hold up only other slow ones.
This is plain asyncio, because every turn of the event loop shows in a round trip of 0.2 ms.
Exported tasks carry a copy, so it imports nothing of the server's.
"""

import asyncio
import math
import os
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

from taskbay_tools import sql_worker
from taskbay_tools.parent import AsyncChild, ChildError, ChildKilledError, ChildTimeoutError
from taskbay_tools.sql_worker import BROKEN, EXHAUSTED, KILLED, LAST_WORDS, SLOW, Job, Reply

QUICK_LANE = min(max(os.cpu_count() or 2, 2), 16)
SLOW_LANE = max(QUICK_LANE, 8)
_MAX_IDLE = QUICK_LANE + 2
_ATTEMPTS = 3
_MAX_BATCH_JOBS = 128
_MAX_BATCH_BYTES = 2**20

_Waiting = tuple[Job, asyncio.Future[Reply]]


class Pool:
    def __init__(self, memory_mb: int) -> None:
        self._command = sql_worker.command(memory_mb)
        self._quick = asyncio.Semaphore(QUICK_LANE)
        self._slow = asyncio.Semaphore(SLOW_LANE)
        self._idle: list[AsyncChild] = []
        self._dying: set[asyncio.Task[int]] = set()

    async def run(self, job: Job) -> Reply:
        """The worker's reply. Jobs only read, so one whose worker dies is simply run again."""
        for _ in range(_ATTEMPTS):
            try:
                return (await self._attempt([job]))[0]
            except ChildKilledError:
                reply = KILLED, "its worker is killed again and again"
            except ChildError:
                reply = EXHAUSTED, "out of memory, or a crash: the query's process keeps dying"
            self._retire_idle()  # Whatever stopped it may have stopped them too.
        return reply

    async def run_some(self, jobs: list[Job]) -> list[Reply]:
        """The replies to one or more of the first jobs. If the worker dies, each job is run alone."""
        try:
            return await self._attempt(jobs)
        except ChildError:
            return [await self.run(job) for job in jobs]

    async def trim(self) -> None:
        """Stops the workers that have no job. The pool stays usable."""
        self._retire_idle()
        if self._dying:
            await asyncio.wait(self._dying)

    async def _attempt(self, jobs: list[Job]) -> list[Reply]:
        """Raises `ChildError` if the worker dies."""
        seconds = _frozen_after(jobs[0][3])
        worker = None
        replies: Any = SLOW
        try:
            async with self._quick:
                worker = await self._assign(jobs)
                replies = await worker.receive(seconds)
            if replies == SLOW:
                if self._slow.locked():
                    self._retire(worker)
                    worker = None
                async with self._slow:
                    worker = worker or await self._assign(jobs)
                    while replies == SLOW:
                        replies = await worker.receive(seconds)
            if replies[-1][0] not in LAST_WORDS and len(self._idle) < _MAX_IDLE:
                self._idle.append(worker)
                worker = None
            return list(replies)
        except ChildTimeoutError:
            self._retire_idle()
            return [(BROKEN, f"a SQL worker is frozen: it gave no reply in {seconds:g} s")]
        except OSError as error:
            return [(BROKEN, f"cannot start a SQL worker: {error}")]
        finally:
            if worker:
                self._retire(worker)

    async def _assign(self, jobs: list[Job]) -> AsyncChild:
        while self._idle and self._idle[-1].process.returncode is not None:
            self._idle.pop()
        worker = self._idle.pop() if self._idle else await AsyncChild.start(self._command)
        worker.send(jobs)
        return worker

    def _retire_idle(self) -> None:
        while self._idle:
            self._retire(self._idle.pop())

    def _retire(self, worker: AsyncChild) -> None:
        worker.kill()
        death = asyncio.create_task(worker.process.wait())
        self._dying.add(death)
        death.add_done_callback(self._dying.discard)


def _frozen_after(seconds: float) -> float:
    """How long by the clock to wait for a job of so many seconds: long enough for a very busy machine."""
    return 30 + 20 * seconds


_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, Pool]] = WeakKeyDictionary()


def shared_pool(memory_mb: int) -> Pool:
    pools = _pools.setdefault(asyncio.get_running_loop(), {})
    if memory_mb not in pools:
        pools[memory_mb] = Pool(memory_mb)
    return pools[memory_mb]


class Batches:
    """Sends many callers' jobs to a worker together: a short query costs less than its own round trip."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._waiting: deque[_Waiting] = deque()
        self._senders: set[asyncio.Task[None]] = set()

    async def run(self, job: Job) -> Reply:
        """As `Pool.run`."""
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, reply))
        if len(self._senders) < QUICK_LANE:
            self._senders.add(asyncio.create_task(self._send()))
        return await reply

    def cancel(self) -> None:
        for sender in self._senders:
            sender.cancel()

    async def _send(self) -> None:
        while batch := self._next_batch():
            try:
                replies = await self._pool.run_some([job for job, _ in batch])
            except Exception as error:
                self._waiting.extendleft(reversed(batch[1:]))
                if not batch[0][1].done():
                    batch[0][1].set_exception(error)
                continue
            self._waiting.extendleft(reversed(batch[len(replies) :]))
            for (_, future), reply in zip(batch, replies, strict=False):
                if not future.done():
                    future.set_result(reply)
        self._senders -= {asyncio.current_task()}

    def _next_batch(self) -> list[_Waiting]:
        """No more than this sender's share, so that a few long jobs still run side by side."""
        count = min(_MAX_BATCH_JOBS, math.ceil(len(self._waiting) / QUICK_LANE))
        batch: list[_Waiting] = []
        size = 0
        while len(batch) < count:
            size += job_bytes(self._waiting[0][0])
            if batch and size > _MAX_BATCH_BYTES:
                break
            batch.append(self._waiting.popleft())
        return batch


def job_bytes(job: Job) -> int:
    return sum([len(part) for part in job if type(part) in (str, bytes)])
