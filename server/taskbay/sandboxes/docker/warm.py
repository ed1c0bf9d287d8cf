"""Sandboxes that are started ahead of need."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any

from taskbay.model import TaskbayError
from taskbay.sandboxes.shell import ShellSandbox

log = logging.getLogger(__name__)

MAX_SPECS = 8


class WarmPool:
    """Keeps `size` started sandboxes for each recent spec. Each is handed out once, to one episode."""

    def __init__(self) -> None:
        self.size = 0
        self._starts: OrderedDict[str, list[asyncio.Task[ShellSandbox]]] = OrderedDict()
        self._removals: set[asyncio.Task[None]] = set()

    def holds(self, handle: str) -> bool:
        ready = (start for starts in self._starts.values() for start in starts if _succeeded(start))
        return any(start.result().handle == handle for start in ready)

    async def take(self, key: str, start: Callable[[], Coroutine[Any, Any, ShellSandbox]]) -> ShellSandbox:
        if not self.size:
            return await start()
        sandbox = await self._ready(key) or await start()
        starts = self._starts.setdefault(key, [])
        self._starts.move_to_end(key)
        starts.extend(asyncio.create_task(start()) for _ in range(self.size - len(starts)))
        while len(self._starts) > MAX_SPECS:
            self._discard(self._starts.popitem(last=False)[1])
        return sandbox

    def empty(self) -> None:
        while self._starts:
            self._discard(self._starts.popitem()[1])

    async def close(self) -> None:
        self.size = 0
        self.empty()
        if self._removals:
            await asyncio.wait(self._removals)

    async def _ready(self, key: str) -> ShellSandbox | None:
        starts = self._starts.get(key, [])
        while start := next((start for start in starts if start.done()), None):
            starts.remove(start)
            with ExitStack() as unless_taken:
                unless_taken.callback(self._discard, [start])
                # It may have been removed while it waited.
                with suppress(TaskbayError):
                    if await start.result().answers():
                        unless_taken.pop_all()
                        return start.result()
        return None

    def _discard(self, starts: list[asyncio.Task[ShellSandbox]]) -> None:
        for start in starts:
            removal = asyncio.create_task(_close(start))
            self._removals.add(removal)
            removal.add_done_callback(self._removals.discard)


def _succeeded(start: asyncio.Task[ShellSandbox]) -> bool:
    return start.done() and not start.cancelled() and start.exception() is None


async def _close(start: Awaitable[ShellSandbox]) -> None:
    try:
        await (await start).close()
    except TaskbayError as error:
        log.warning("a warm sandbox failed: %s", error)
