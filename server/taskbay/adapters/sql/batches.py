"""Sends many callers' jobs to the workers together: a short query costs less than its own round trip."""

import asyncio
import math
from collections import deque

from taskbay.adapters.sql.pool import QUICK_LANE, Pool
from taskbay_tools.sql_worker import Job, Reply

_MAX_JOBS = 128
_MAX_BYTES = 2**20

_Waiting = tuple[Job, asyncio.Future[Reply]]


class Batches:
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
        count = min(_MAX_JOBS, math.ceil(len(self._waiting) / QUICK_LANE))
        batch: list[_Waiting] = []
        size = 0
        while len(batch) < count:
            size += job_bytes(self._waiting[0][0])
            if batch and size > _MAX_BYTES:
                break
            batch.append(self._waiting.popleft())
        return batch


def job_bytes(job: Job) -> int:
    return sum([len(part) for part in job if type(part) in (str, bytes)])
