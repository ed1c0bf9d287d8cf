"""One command from start to end, and the clearing up when it does not end by itself."""

import math
from contextlib import suppress

import anyio

from taskbay.model import TaskbayError
from taskbay.sandboxes.base import Result
from taskbay.sandboxes.channel import Channel, ChannelClosedError
from taskbay.sandboxes.frames import Capture
from taskbay.sandboxes.pool import ChannelPool, Checkout

STOP_SECONDS = 5
SWEEP_SECONDS = 20
# After a command's shell exits, a `tee` that it started may still be passing on its last lines.
LINGER_SECONDS = 0.1
# The shell may by now be waiting for a request instead, so any part of these is a harmless command.
LET_GO, STOP = b"\n", b"#\n"


class Job:
    def __init__(self, pool: ChannelPool, user: str | None, name: str) -> None:
        self._pool = pool
        self._user = user
        self._name = name

    async def run(self, command: str, context: list[str], timeout: float, max_output: int) -> Result:
        capture = Capture(max_output)
        async with self._pool.checkout(self._user) as checkout:
            await checkout.prepare()
            try:
                with anyio.move_on_after(timeout) as deadline, suppress(ChannelClosedError):
                    channel = await checkout.request("run", command, self._name, *context)
                    frame = await channel.frame(capture.add)
                    if frame.kind == "exit" and frame.detail.isdecimal():
                        deadline.deadline = math.inf
                        with anyio.CancelScope(shield=True):
                            await _linger(channel, capture)
                        return capture.result(int(frame.detail))
            except anyio.get_cancelled_exc_class():
                with anyio.CancelScope(shield=True), suppress(TaskbayError):
                    await self._stop(checkout, capture)
                raise
            with anyio.CancelScope(shield=True):
                if deadline.cancelled_caught:
                    await self._stop(checkout, capture)
                else:
                    await self._abandon(checkout)
        return capture.result(None, timed_out=deadline.cancelled_caught)

    async def _stop(self, checkout: Checkout, capture: Capture) -> None:
        channel = checkout.channel
        if channel and channel.begun and await _order(channel, STOP, capture):
            await _sweep(self._pool, checkout, self._name)
        else:
            await self._abandon(checkout)

    async def _abandon(self, checkout: Checkout) -> None:
        """What killed or froze this shell has likely done the same to the idle ones."""
        if checkout.channel:
            await checkout.channel.close()
        await self._pool.drop_idle()
        await _sweep(self._pool, checkout, self._name)


async def sweep(pool: ChannelPool, user: str | None, job: str) -> None:
    """Kills the processes of the jobs whose names start with `job`."""
    async with pool.checkout(user) as checkout:
        await _sweep(pool, checkout, job)


async def _sweep(pool: ChannelPool, checkout: Checkout, job: str) -> None:
    restarts = pool.restarts
    await checkout.prepare()
    with anyio.move_on_after(SWEEP_SECONDS), suppress(ChannelClosedError):
        if (await (await checkout.request("sweep", job)).reply()).ok:
            return
    await pool.restart(unless_since=restarts)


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
