"""Makes room on the store's disk: by evicting images, or by waiting for those that are in use."""

import shutil
import time
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.base import Progress
from taskbay.sandboxes.images.cache import Cache

ResultT = TypeVar("ResultT")
MAX_SPARE_BYTES = 2 * 2**30
WAIT_SECONDS = 300
POLL_SECONDS = 0.25


class NoRoomError(InfraError):
    """Evicting and waiting did not help."""


async def with_room(
    cache: Cache,
    attempt: Callable[[int], Awaitable[ResultT]],
    *,
    needed: int = 0,
    own: Collection[Path] = (),
    progress: Progress | None = None,
) -> ResultT:
    """Calls `attempt` until it does not run out of disk. It is told how many bytes to leave for sandboxes.

    `needed` is the least that it will write, and `own` are the layers that the caller itself keeps in use.
    """
    spare = min(shutil.disk_usage(cache.create()).total // 10, MAX_SPARE_BYTES)
    deadline = time.monotonic() + WAIT_SECONDS
    await _free(cache, needed + spare)
    while True:
        free = _free_bytes(cache)
        try:
            return await attempt(spare)
        except (OSError, InfraError) as error:
            if isinstance(error, NoRoomError) or "no space left on device" not in str(error).lower():
                raise
            cause = error
        while True:
            others = await anyio.to_thread.run_sync(cache.layers_in_use) - set(own)
            await _free(cache, 2 * max(free, spare))
            if _free_bytes(cache) > free + spare // 10 + 2**16:
                break
            if spare and not others:  # No one is left to spare room for.
                spare = 0
                break
            if not others or time.monotonic() > deadline:
                raise NoRoomError(f"{cause} (no image in {cache.folder} can be evicted)") from cause
            if progress:
                progress("The disk is full: waiting for images that are in use")
                progress = None
            await anyio.sleep(POLL_SECONDS)


def _free_bytes(cache: Cache) -> int:
    return shutil.disk_usage(cache.folder).free


async def _free(cache: Cache, wanted: int) -> None:
    if (lacking := wanted - _free_bytes(cache)) > 0:
        await cache.evict(lambda stored: lacking)
