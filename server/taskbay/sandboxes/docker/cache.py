"""The images that taskbay itself has put into an engine, and their eviction.

Builds and set-ups carry our label. A pulled image cannot, so each has a note in the state folder.
A note's time is its image's last use.

The engine does not record that the user later pulled the same image, so only a tag of their own keeps it. A
build of theirs that ran during one of ours may lose its cached steps.
"""

import asyncio
import math
import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import Progress
from taskbay.sandboxes.docker.engine import Engine, EngineRefusedError, disk_usage
from taskbay.sandboxes.files import digest

if TYPE_CHECKING:
    from docker import APIClient

HOME_LABEL = "taskbay.home"
BUILDS, SNAPSHOTS, DOORS = "taskbay-build", "taskbay-setup", "taskbay-door"
# A tenth of the disk is left for sandboxes to write to, but no more than this.
MAX_SPARE_BYTES = 2 * 2**30
FULL_BYTES, WATCH_SECONDS = 256 * 2**20, 0.05
WAIT_SECONDS, POLL_SECONDS = 300, 1
_FULL_DISK = re.compile("no space left on device|don't have enough free space", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    name: str
    id: str
    last_use: float


class Cache:
    def __init__(self, engine: Engine, home: str) -> None:
        self.on_full_disk: Callable[[], object] = lambda: None
        self._engine = engine
        self._home = home
        self._pins: Counter[str] = Counter()
        self._layers: dict[str, dict[str, int]] = {}
        self._evicting = anyio.Lock()

    @contextmanager
    def pin(self, name: str) -> Iterator[None]:
        """Keeps an image that is about to be used. Once a container has it, the engine knows."""
        self._pins[name] += 1
        try:
            yield
        finally:
            self._pins -= Counter([name])

    async def touch(self, name: str) -> None:
        note = await self._folder("images") / digest(name)
        with suppress(OSError):
            note.touch()
            os.utime(note, (time.time(), time.time()))  # The file system's own clock ticks too slowly.

    async def image_ids(self) -> set[str]:
        return set(await self._engine.call(lambda api: api.images(quiet=True)))

    async def note_pull(self, name: str, image_id: str, ids_before: set[str]) -> None:
        """An image that the user had under another name stays theirs."""
        if image_id in ids_before and all(entry.id != image_id for entry in await self._entries()):
            return
        note = await self._folder("images") / digest(name)
        with suppress(OSError):
            note.write_text(f"{name} {image_id}")

    async def note_build(self, since: float) -> None:
        """BuildKit keeps a second hold on a build's layers, which can be told to be ours only by its time."""
        note = await self._folder("builds") / f"{since}-{await self._engine.clock()}"
        with suppress(OSError):
            note.touch()

    async def trim(self, max_bytes: int) -> None:
        entries = await self._entries()
        others = await self.image_ids() - {entry.id for entry in entries}
        layers = {entry: await self._layers_of(entry.id) for entry in entries}

        def size(shared: set[str]) -> int:
            distinct = {layer: size for each in layers.values() for layer, size in each.items()}
            return sum(size for layer, size in distinct.items() if layer not in shared)

        if size(set()) <= max_bytes:
            return
        # What the user's images hold too would stay anyway.
        shared = {layer for image_id in others for layer in await self._layers_of(image_id)}
        while size(shared) > max_bytes and (evicted := await self._evict_one()):
            layers = {entry: each for entry, each in layers.items() if entry.name != evicted.name}

    async def with_room(self, attempt: Callable[[], Awaitable[None]], progress: Progress | None) -> None:
        """Repeats `attempt` while it fails for want of disk and there is something to evict."""
        count = 1
        while True:
            # A build's step need not say why it failed, and its files are gone by the time we hear of it.
            filled = asyncio.create_task(self._await_full_disk())
            try:
                await attempt()
                break
            except InfraError as error:
                if not (is_full_disk(error) or filled.done()) or not await self._make_room(count, progress):
                    raise
                count *= 2
            finally:
                filled.cancel()
        while await self._has_less_than(MAX_SPARE_BYTES) and await self._evict_one():
            pass

    async def clean(self, dry_run: bool) -> int:
        """Removes builds and set-ups. Pulled images stay."""
        tags = [tag for tag, _ in await self._made()]
        count = 0
        for tag in sorted(tags, key=lambda tag: tag.startswith(BUILDS)):
            if dry_run or await self._remove(tag):
                count += 1
        if not dry_run:
            await self._prune_builds()
        return count

    async def _make_room(self, count: int, progress: Progress | None) -> bool:
        """Evicts up to `count` images. If all are in use, it waits for one to come free."""
        self.on_full_disk()
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            was_in_use = await self._in_use() & {entry.id for entry in await self._entries()}
            if any([await self._evict_one() for _ in range(count)]):
                return True
            if not was_in_use or time.monotonic() > deadline:
                return False
            if progress:
                progress("The disk is full: waiting for images that are in use")
            await anyio.sleep(POLL_SECONDS)

    async def _await_full_disk(self) -> None:
        while not await self._has_less_than(FULL_BYTES):
            await anyio.sleep(WATCH_SECONDS)

    async def _has_less_than(self, free_bytes: int) -> bool:
        """Of a small disk, a tenth is enough."""
        space = await self._engine.disk_space()
        return space is not None and space.free < min(space.total / 10, free_bytes)

    async def _evict_one(self) -> Entry | None:
        async with self._evicting:
            in_use = await self._in_use()
            for entry in await self._entries():
                if entry.id not in in_use and entry.name not in self._pins and await self._remove(entry.name):
                    await self._prune_builds()
                    return entry
        return None

    async def _remove(self, name: str) -> bool:
        try:
            await self._engine.find(methodcaller("remove_image", name))
        except EngineRefusedError:  # A container uses it.
            return False
        (await self._folder("images") / digest(name)).unlink(missing_ok=True)
        return True

    async def _in_use(self) -> set[str]:
        """The images of all containers, with those that they were set up or forked from."""
        containers = await self._engine.call(lambda api: api.containers(all=True))
        images = await self._engine.call(lambda api: api.images(all=True))
        parents = {image["Id"]: image["ParentId"] for image in images}
        in_use = set()
        for container in containers:
            image_id = container["ImageID"]
            while image_id:
                in_use.add(image_id)
                image_id = parents.get(image_id)
        return in_use

    async def _entries(self) -> list[Entry]:
        """The least recently used first."""
        folder = await self._folder("images")
        images = await self._made()
        for note in folder.glob("*"):
            with suppress(FileNotFoundError):
                name, _, image_id = note.read_text().partition(" ")
                if not name:
                    continue
                found = await self._engine.find(methodcaller("inspect_image", name))
                if found and found["Id"] == image_id:
                    images.append((name, image_id))
                else:  # The user has removed it, or put another in its place.
                    note.unlink()
        entries = [Entry(name, image_id, _last_use(folder / digest(name))) for name, image_id in images]
        return sorted(entries, key=lambda entry: entry.last_use)

    async def _made(self) -> list[tuple[str, str]]:
        ours = {"label": f"{HOME_LABEL}={self._home}"}
        images = await self._engine.call(lambda api: api.images(filters=ours))
        tags = [(tag, image["Id"]) for image in images for tag in image["RepoTags"] or ()]
        kinds = (BUILDS, SNAPSHOTS, DOORS)
        return [(tag, image_id) for tag, image_id in tags if tag.partition(":")[0] in kinds]

    async def _layers_of(self, image_id: str) -> dict[str, int]:
        """Their sizes, each under a name that it has in every image that shares it."""
        if image_id not in self._layers:
            history = await self._engine.find(methodcaller("history", image_id)) or []
            layers, name = {}, ""
            for step in reversed(history):
                name = digest(name, step["Created"], step["CreatedBy"], step["Size"])
                layers[name] = step["Size"]
            # An image need not have a history.
            found = await self._engine.find(methodcaller("inspect_image", image_id))
            layers[image_id] = max(0, found["Size"] - sum(layers.values())) if found else 0
            self._layers[image_id] = layers
        return self._layers[image_id]

    async def _prune_builds(self) -> None:
        """Removes what BuildKit cached during our builds. The images keep what they need."""
        notes = list((await self._folder("builds")).glob("*"))

        def records_of(note: Path, records: list[dict[str, Any]]) -> list[str]:
            since, until = map(float, note.name.split("-"))
            return [each["ID"] for each in records if since <= _seconds(each["CreatedAt"]) <= until]

        def prune(api: "APIClient") -> None:
            records = disk_usage(api, "build-cache").get("BuildCache") or []
            if ours := [record for note in notes for record in records_of(note, records)]:
                pattern: Any = {"id": "|".join(ours)}
                api.prune_builds(filters=pattern, all=True)
            records = disk_usage(api, "build-cache").get("BuildCache") or []
            for note in notes:
                if not records_of(note, records):
                    note.unlink(missing_ok=True)

        if notes:
            with suppress(EngineRefusedError):  # Someone else is pruning, so the notes stay for next time.
                await self._engine.call(prune)

    async def _folder(self, kind: str) -> Path:
        """One state folder may be used with several engines."""
        folder = Path(self._home, "docker", digest((await self._engine.info())["ID"]), kind)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        return folder


def is_full_disk(error: BaseException) -> bool:
    return bool(_FULL_DISK.search(str(error)))


def _last_use(note: Path) -> float:
    try:
        return note.stat().st_mtime
    except OSError:
        return -math.inf


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
