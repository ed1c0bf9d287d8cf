"""The channels of one sandbox, and each call's use of one.

There is usually one, and more for other users and for concurrent calls.
"""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import ByteStream

from taskbay.model import TaskbayError
from taskbay.sandboxes.base import Result, SandboxBrokenError, SandboxLostError
from taskbay.sandboxes.channel import Capture, Channel, ChannelClosedError, ProgramStream, answer_within

MAX_IDLE_CHANNELS = 4
MAX_CONCURRENT_CALLS = 32
ANSWER_SECONDS = 60
STOP_SECONDS = 5
SWEEP_SECONDS = 20
# After a command's shell exits, a `tee` that it started may still be passing on its last lines.
LINGER_SECONDS = 0.1
# The shell may by now be waiting for a request instead, so any part of these is a harmless command.
LET_GO, STOP = b"\n", b"#\n"


class ChannelPool:
    def __init__(
        self,
        open_shell: Callable[[str | None], Awaitable[ByteStream]],
        restart: Callable[[], Awaitable[None]],
    ) -> None:
        self._open_shell = open_shell
        self._restart = restart
        self._idle: defaultdict[str | None, list[Channel]] = defaultdict(list)
        self._all: set[Channel] = set()
        self._calls = anyio.Semaphore(MAX_CONCURRENT_CALLS, fast_acquire=True)
        self._restarting = anyio.Lock()
        self.restarts = 0
        self._closed = False

    @asynccontextmanager
    async def checkout(self, user: str | None) -> AsyncIterator["Checkout"]:
        async with self._calls:
            checkout = Checkout(self, user)
            try:
                yield checkout
            finally:
                channel = checkout.channel
                if channel and channel.idle and len(self._idle[user]) < MAX_IDLE_CHANNELS:
                    self._idle[user].append(channel)
                elif channel:
                    await self.drop(channel)

    def take_idle(self, user: str | None) -> Channel | None:
        return self._idle[user].pop() if self._idle[user] else None

    async def open(self, user: str | None) -> Channel:
        """A new channel. A sandbox that cannot give one is restarted, which keeps its files."""
        restarts = self.restarts
        try:
            return await self._greeted(user)
        except ChannelClosedError:
            await self.restart(unless_since=restarts)
        try:
            return await self._greeted(user)
        except ChannelClosedError as error:
            raise SandboxBrokenError(f"the sandbox can no longer run commands: {error}") from error

    async def hand_over(self, user: str | None, job: str, verb: str, *arguments: str | int) -> ByteStream:
        """A new channel, once the request's program has taken it over. Closing it kills the job."""
        channel = await self.open(user)

        async def end() -> None:
            # The sweep goes first: the end of stdin may set off an exec, during which it cannot see the job.
            with suppress(TaskbayError):
                async with self.checkout(user) as checkout:
                    await checkout.sweep(job)
            await self.drop(channel)

        try:
            with answer_within(ANSWER_SECONDS):
                await channel.request(verb, *arguments)
                await channel.frame()
            return ProgramStream(channel.stream, channel.unread(), end)
        except BaseException:
            await self.drop(channel)
            raise

    async def restart(self, unless_since: int) -> None:
        async with self._restarting:
            if self.restarts == unless_since and not self._closed:
                await self.drop_idle()
                with anyio.CancelScope(shield=True):
                    await self._restart()
                    self.restarts += 1

    async def drop(self, channel: Channel) -> None:
        self._all.discard(channel)
        await channel.close()

    async def drop_idle(self, but: Collection[str | None] = ()) -> None:
        """Drops the idle channels of all users `but` those given."""
        for user in self._idle.keys() - but:
            while channel := self.take_idle(user):
                await self.drop(channel)

    async def close(self) -> None:
        self._closed = True
        self._idle.clear()
        while self._all:
            await self._all.pop().close()

    async def _greeted(self, user: str | None) -> Channel:
        if self._closed:
            raise SandboxLostError("the sandbox has been closed")
        channel = Channel(await self._open_shell(user))
        self._all.add(channel)
        try:
            with answer_within(ANSWER_SECONDS):
                await channel.greet()
            return channel
        except BaseException:
            await self.drop(channel)
            raise


class Checkout:
    """One call's use of a channel."""

    def __init__(self, pool: ChannelPool, user: str | None) -> None:
        self._pool = pool
        self._user = user
        self.channel: Channel | None = None

    async def prepare(self) -> Channel:
        """An idle channel, opened if need be."""
        if self.channel and not self.channel.idle:
            await self._pool.drop(self.channel)
            self.channel = None
        self.channel = self.channel or self._pool.take_idle(self._user) or await self._pool.open(self._user)
        return self.channel

    async def request(self, verb: str, *arguments: str | int) -> Channel:
        """A channel that has begun the request. Idle ones may have died, so it passes over those."""
        for _ in range(MAX_IDLE_CHANNELS + 1):
            channel = await self.prepare()
            with suppress(ChannelClosedError):
                await channel.request(verb, *arguments)
                return channel
        raise ChannelClosedError("its shells keep being killed")

    async def run(
        self, command: str, job: str, context: list[str], timeout: float, capture: Capture
    ) -> Result:
        """Runs a command, and clears up after one that does not end by itself."""
        await self.prepare()
        try:
            with anyio.move_on_after(timeout) as deadline, suppress(ChannelClosedError):
                channel = await self.request("run", command, job, *context)
                frame = await channel.frame(capture.add)
                if frame.kind == "exit" and frame.detail.isdecimal():
                    deadline.deadline = math.inf
                    with anyio.CancelScope(shield=True):
                        await _linger(channel, capture)
                    return capture.result(int(frame.detail))
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(TaskbayError):
                await self._stop(job, capture, may_answer=True)
            raise
        with anyio.CancelScope(shield=True):
            await self._stop(job, capture, may_answer=deadline.cancelled_caught)
        return capture.result(None, timed_out=deadline.cancelled_caught)

    async def sweep(self, job: str) -> None:
        """Kills the processes of the jobs whose names start with `job`."""
        restarts = self._pool.restarts
        await self.prepare()
        with anyio.move_on_after(SWEEP_SECONDS), suppress(ChannelClosedError):
            if (await (await self.request("sweep", job)).reply()).ok:
                return
        await self._pool.restart(unless_since=restarts)

    async def _stop(self, job: str, capture: Capture, *, may_answer: bool) -> None:
        channel = self.channel
        if not (may_answer and channel and channel.begun and await _order(channel, STOP, capture)):
            if channel:
                await channel.close()
            # What killed or froze this shell has likely done the same to the idle ones.
            await self._pool.drop_idle()
        await self.sweep(job)


async def _linger(channel: Channel, capture: Capture) -> None:
    with anyio.move_on_after(LINGER_SECONDS), suppress(ChannelClosedError):
        await channel.frame(capture.add)
    if not channel.idle:
        await _order(channel, LET_GO, capture)


async def _order(channel: Channel, order: bytes, capture: Capture) -> bool:
    with anyio.move_on_after(STOP_SECONDS), suppress(ChannelClosedError):
        await channel.send(order)
        while not channel.idle:
            await channel.frame(capture.add)
    return channel.idle
