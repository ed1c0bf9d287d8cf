"""The worker processes that run untrusted SQL, shared by all task sets.

A job starts in the quick lane, which is as wide as the machine. If its worker finds it slow, it moves to the
slow lane or, if that is full, is stopped and queued there. So endless queries hold up only other slow ones.
This is plain asyncio, because every turn of the event loop shows in a round trip of 0.2 ms.
"""

import asyncio
import marshal
import os
import signal
import subprocess
from contextlib import suppress
from typing import cast
from weakref import WeakKeyDictionary

from taskbay.model import InfraError
from taskbay_tools import sql_worker
from taskbay_tools.sql_worker import HEADER, LAST_WORDS, SLOW, Job, Reply

QUICK_LANE = min(max(os.cpu_count() or 2, 2), 16)
SLOW_LANE = max(QUICK_LANE, 8)
_MAX_IDLE = QUICK_LANE + 2
_ATTEMPTS = 3


class _Worker(asyncio.SubprocessProtocol):
    transport: asyncio.SubprocessTransport

    def __init__(self) -> None:
        self.gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.replies: list[Reply] | None = None
        self._is_slow = False
        self._received = bytearray()
        self._waiter: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        self._received += cast(bytes, data)
        if self._received.startswith(SLOW):
            del self._received[: len(SLOW)]
            self._is_slow = True
            self._wake()
        size = len(self._received) - HEADER.size
        if size > 0 and size == HEADER.unpack_from(self._received)[0]:
            self.replies = marshal.loads(self._received[HEADER.size :])
            self._received.clear()
            self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport.close()
        self.gone.set_result(None)
        self._wake()

    def send(self, job: bytes) -> None:
        self._is_slow = False
        cast(asyncio.WriteTransport, self.transport.get_pipe_transport(0)).write(job)

    async def finishes(self, *, quickly: bool = False) -> bool:
        """Waits until it has replied or died. With `quickly`, False as soon as its job proves slow."""
        while self.replies is None and not self.gone.done():
            if quickly and self._is_slow:
                return False
            self._waiter = self.gone.get_loop().create_future()
            await self._waiter
        return True

    def kill(self) -> None:
        # Not `transport.kill()`, which may reap the process behind the event loop's back.
        if self.transport.get_returncode() is None:
            with suppress(OSError):
                os.kill(self.transport.get_pid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Pool:
    def __init__(self, memory_mb: int) -> None:
        self._command = sql_worker.command(memory_mb)
        self._quick = asyncio.Semaphore(QUICK_LANE)
        self._slow = asyncio.Semaphore(SLOW_LANE)
        self._idle: list[_Worker] = []
        self._dying: set[asyncio.Future[None]] = set()

    async def run(self, job: Job) -> Reply:
        """The worker's reply. Jobs only read, so one whose worker dies is simply run again."""
        request = sql_worker.frame([job])
        for _ in range(_ATTEMPTS):
            replies, returncode = await self._attempt(request)
            if replies:
                return replies[0]
            self._retire_idle()  # Whatever stopped it may have stopped them too.
        return sql_worker.reply_of_dead(returncode)

    async def run_some(self, jobs: list[Job]) -> list[Reply]:
        """The replies to one or more of the first jobs. If the worker dies, each job is run alone."""
        replies, _ = await self._attempt(sql_worker.frame(jobs))
        return replies or [await self.run(job) for job in jobs]

    async def trim(self) -> None:
        """Stops the workers that have no job. The pool stays usable."""
        self._retire_idle()
        if self._dying:
            await asyncio.wait(self._dying)

    async def _attempt(self, request: bytes) -> tuple[list[Reply] | None, int]:
        """The replies or, if the worker dies, its exit status."""
        await self._quick.acquire()
        lane: asyncio.Semaphore | None = self._quick
        worker = None
        try:
            worker = await self._assign(request)
            if not await worker.finishes(quickly=True):
                if self._slow.locked():
                    self._retire(worker)
                    worker = None
                self._quick.release()
                lane = None
                await self._slow.acquire()
                lane = self._slow
                worker = worker or await self._assign(request)
                await worker.finishes()
            return worker.replies, worker.transport.get_returncode() or 0
        finally:
            if worker:
                self._take_back(worker)
            if lane:
                lane.release()

    async def _assign(self, request: bytes) -> _Worker:
        while self._idle and self._idle[-1].gone.done():
            self._idle.pop()
        worker = self._idle.pop() if self._idle else await self._start()
        worker.send(request)
        return worker

    async def _start(self) -> _Worker:
        try:
            # In a session of its own, Ctrl-C does not reach it before the server has decided what to do.
            _, worker = await asyncio.get_running_loop().subprocess_exec(
                _Worker, *self._command, stderr=subprocess.DEVNULL, start_new_session=True
            )
        except OSError as error:
            raise InfraError(f"cannot start a SQL worker: {error}") from error
        return worker

    def _take_back(self, worker: _Worker) -> None:
        if worker.replies and worker.replies[-1][0] not in LAST_WORDS and len(self._idle) < _MAX_IDLE:
            worker.replies = None
            self._idle.append(worker)
        else:
            self._retire(worker)

    def _retire_idle(self) -> None:
        while self._idle:
            self._retire(self._idle.pop())

    def _retire(self, worker: _Worker) -> None:
        worker.kill()
        self._dying.add(worker.gone)
        worker.gone.add_done_callback(self._dying.discard)


_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, Pool]] = WeakKeyDictionary()


def shared_pool(memory_mb: int) -> Pool:
    pools = _pools.setdefault(asyncio.get_running_loop(), {})
    if memory_mb not in pools:
        pools[memory_mb] = Pool(memory_mb)
    return pools[memory_mb]
