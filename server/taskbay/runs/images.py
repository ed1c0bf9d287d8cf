"""Images for many tasks: all of them before a run, or the next few while the current ones play."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from taskbay.bay import Bay
from taskbay.model import InfraError, describe
from taskbay.runs.batches import map_in_order
from taskbay.sandboxes.base import Build, SandboxSpec
from taskbay.sandboxes.files import tells_of_full_disk

MAX_TASKS_AHEAD = 8
MAX_FETCHES_AHEAD = 2
TRIM_SECONDS = 30
log = logging.getLogger(__name__)
progress_log = logging.getLogger("taskbay.progress")


@dataclass(frozen=True)
class Pulled:
    image: str
    """Its name, or the path of its Dockerfile."""
    ok: bool
    reason: str | None


async def pull_images(
    bay: Bay,
    refs: Sequence[str],
    concurrency: int,
    emit: Callable[[Pulled], None],
    max_bytes: int | None = None,
) -> None:
    """Emits each image once, when every task that has it has been set up."""
    images: dict[str, dict[str, str | Build]] = {}
    for ref in refs:
        try:
            images[ref] = {_label(image): image for image in _images(await bay.task_specs(ref))}
        except Exception:  # Preparing it will say why.
            task = bay.indexed_task(ref)
            images[ref] = {task.image or ref: task.image or ref} if task.uses_sandbox else {}
    tasks_left = Counter(label for own in images.values() for label in own)
    reasons: dict[str, str] = {}

    async def pull(ref: str) -> str:
        try:
            await bay.prepare_task(ref, progress_log.info)
        except Exception as error:
            absent = [label for label, image in images[ref].items() if not await _is_present(bay, image)]
            for label in absent or images[ref]:
                reasons.setdefault(label, f"{ref}: {describe(error)}")
        return ref

    def finish(ref: str) -> None:
        for label in images[ref]:
            tasks_left[label] -= 1
            if not tasks_left[label]:
                emit(Pulled(label, label not in reasons, reasons.get(label)))

    await map_in_order(pull, [ref for ref in images if images[ref]], concurrency, finish)
    if max_bytes is not None:
        await trim(bay, max_bytes)
    names = {image for own in images.values() for image in own.values() if isinstance(image, str)}
    if gone := [name for name in names - set(reasons) if not await _is_present(bay, name)]:
        log.warning("%d of the images were evicted for lack of room: a run fetches them again", len(gone))


class Prefetcher:
    """Wraps the play of each task, in the order of `refs`. It hides no failure: the play meets that again."""

    def __init__(
        self, bay: Bay, refs: Sequence[str], ahead: int, max_bytes: int | None, group: TaskGroup
    ) -> None:
        self._bay = bay
        self._refs = [ref for ref in dict.fromkeys(refs) if bay.indexed_task(ref).uses_sandbox]
        self._positions = {ref: position for position, ref in enumerate(self._refs)}
        self._ahead = ahead
        self._max_bytes = max_bytes
        self._group = group
        self._turns = anyio.Semaphore(MAX_FETCHES_AHEAD)
        self._trimming = anyio.Lock()
        self._next = 0
        """The position of the first task that is neither playing nor being fetched."""
        self._begun: set[str] = set()
        self._prepared: set[str] = set()
        self._playing = 0
        self._play_ended = anyio.Event()

    @asynccontextmanager
    async def playing(self, ref: str) -> AsyncIterator[None]:
        if ref not in self._positions:
            yield
            return
        self._begun.add(ref)
        await self._make_ready(ref)
        end = self._positions[ref] + 1 + self._ahead
        for later in self._refs[self._next : end]:
            self._group.start_soon(self._fetch_ahead, later)
        self._next = max(self._next, end)
        self._playing += 1
        try:
            yield
        finally:
            self._playing -= 1
            self._play_ended.set()
            self._play_ended = anyio.Event()
        if self._max_bytes is not None and not self._trimming.statistics().tasks_waiting:
            async with self._trimming:
                await trim(self._bay, self._max_bytes)

    async def _fetch_ahead(self, ref: str) -> None:
        async with self._turns:
            if self._ahead and ref not in self._begun:
                with suppress(Exception):
                    await self._prepare(ref)

    async def _make_ready(self, ref: str) -> None:
        """On a full disk it evicts, and waits for other tasks to be done with their images."""
        is_last_try = False
        while True:
            try:
                return await self._prepare(ref)
            except Exception as error:
                if is_last_try or not tells_of_full_disk(error):
                    return None
            self._ahead = 0
            is_last_try = not self._playing
            if self._playing:
                await self._play_ended.wait()
            await trim(self._bay, 0)

    async def _prepare(self, ref: str) -> None:
        """Only if there is something to fetch or build, as preparing may cost a sandbox."""
        missing = []
        for image in _images(await self._bay.task_specs(ref)):
            if isinstance(image, Build):
                if repr(image) not in self._prepared:
                    missing.append(repr(image))
            elif not await self._bay.has_image(image):
                missing.append(image)
        if self._prepared.intersection(missing):
            self._ahead = 0  # What was fetched has been evicted, so there is no room to fetch ahead.
        if missing:
            await self._bay.prepare_task(ref, progress_log.info)
            self._prepared.update(missing)


@asynccontextmanager
async def prefetching(
    bay: Bay, refs: Sequence[str], concurrency: int, max_bytes: int | None = None
) -> AsyncIterator[Prefetcher]:
    """With `max_bytes`, the cache is trimmed to that after each task."""
    async with anyio.create_task_group() as group:
        yield Prefetcher(bay, refs, min(concurrency, MAX_TASKS_AHEAD), max_bytes, group)
        group.cancel_scope.cancel()


@asynccontextmanager
async def trimming(bay: Bay, max_bytes: int | None) -> AsyncIterator[None]:
    """Trims the cache now and then, for a command that does not know which tasks are to come."""
    if max_bytes is None:
        yield
        return

    async def keep_trimming() -> None:
        while True:
            await anyio.sleep(TRIM_SECONDS)
            await trim(bay, max_bytes)

    async with anyio.create_task_group() as group:
        group.start_soon(keep_trimming)
        yield
        group.cancel_scope.cancel()


async def trim(bay: Bay, max_bytes: int) -> None:
    """A failure is no reason to stop the tasks."""
    try:
        await bay.trim_images(max_bytes)
    except (InfraError, OSError) as error:
        log.info("the image cache was not trimmed: %s", error)


def _images(specs: Sequence[SandboxSpec]) -> Iterator[str | Build]:
    for spec in specs:
        yield spec.image
        yield from (service.spec.image for service in spec.services)


def _label(image: str | Build) -> str:
    return image if isinstance(image, str) else str(image.context / image.dockerfile)


async def _is_present(bay: Bay, image: str | Build) -> bool:
    return isinstance(image, str) and await bay.has_image(image)
