"""Makes room on the store's disk: by evicting images, or by waiting for those that are in use."""

import errno
import os
import shutil
import time
from collections.abc import Awaitable, Callable, Collection
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.base import Progress
from taskbay.sandboxes.files import tells_of_full_disk
from taskbay.sandboxes.images.cache import Cache

ResultT = TypeVar("ResultT")
MAX_SPARE_BYTES = 2 * 2**30
WAIT_SECONDS = 300
POLL_SECONDS = 0.25
_caller_waits = ContextVar("caller_waits", default=False)


class NoRoomError(InfraError):
    def __init__(self, message: str, in_use: set[Path]) -> None:
        super().__init__(message)
        self.in_use = in_use
        """Layers that others keep from eviction."""


async def with_evictions(
    cache: Cache, attempt: Callable[[int], Awaitable[ResultT]], *, needed: int = 0, own: Collection[Path] = ()
) -> ResultT:
    """Calls `attempt` until it does not run out of disk. It is told how many bytes to leave for sandboxes.

    `needed` is the least that it will write, and `own` are the layers that the caller itself keeps in use.
    """
    spare = min(shutil.disk_usage(cache.create()).total // 10, MAX_SPARE_BYTES)
    await _free(cache, needed + spare)
    while True:
        free = shutil.disk_usage(cache.folder).free
        try:
            if needed and spare and free < needed + spare:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return await attempt(spare)
        except (OSError, InfraError) as error:
            if not tells_of_full_disk(error):
                raise
            in_use = await anyio.to_thread.run_sync(cache.layers_in_use)
            others = set(filter(cache.is_ours, in_use)) - set(own)
            if await _free(cache, 2 * max(free, spare) + needed):
                continue
            if others or not spare:
                raise NoRoomError(f"{error} (no image in {cache.folder} can be evicted)", others) from error
            spare = 0  # There is no sandbox to leave room for.


async def with_waits(
    cache: Cache, attempt: Callable[[], Awaitable[ResultT]], progress: Progress | None = None
) -> ResultT:
    """After a `NoRoomError`, tries again whenever another image has gone out of use.

    Two that wait could block each other. So they go one at a time, and of nested calls only the
    outermost waits, when whatever `attempt` held has been let go.
    """
    if _caller_waits.get():
        return await attempt()
    token = _caller_waits.set(True)
    try:
        return await _wait_for_room(cache, attempt, progress)
    finally:
        _caller_waits.reset(token)


async def _wait_for_room(
    cache: Cache, attempt: Callable[[], Awaitable[ResultT]], progress: Progress | None
) -> ResultT:
    try:
        return await attempt()
    except NoRoomError as error:
        failure = error
    deadline = time.monotonic() + WAIT_SECONDS
    if failure.in_use:
        if progress:
            progress("The disk is full: waiting for images that are in use")
        async with cache.turn("room"):
            while failure.in_use and time.monotonic() < deadline:
                if failure.in_use <= await anyio.to_thread.run_sync(cache.layers_in_use):
                    await anyio.sleep(POLL_SECONDS)
                    continue
                try:
                    return await attempt()
                except NoRoomError as error:
                    failure = error
    raise failure


async def _free(cache: Cache, wanted: int) -> bool:
    """Whether anything was evicted."""
    lacking = wanted - shutil.disk_usage(cache.folder).free
    return lacking > 0 and await cache.evict(lambda stored: lacking) > 0
