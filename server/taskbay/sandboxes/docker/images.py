"""Pulls and builds. Each runs once, in a task of its own, however many starts wait for it.

A build is cached by its folder's content, so a base image that moves under its tag needs `taskbay clean`.
"""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, Progress
from taskbay.sandboxes.docker import platforms
from taskbay.sandboxes.docker.builder import Builder
from taskbay.sandboxes.docker.cache import BUILDS, HOME_LABEL, Cache, is_full_disk
from taskbay.sandboxes.docker.dockerfile import Dockerfile
from taskbay.sandboxes.docker.engine import Engine, EngineDownError, EngineRefusedError
from taskbay.sandboxes.files import digest, fingerprint

if TYPE_CHECKING:
    from docker import APIClient

# An engine has one image under a name, so that of another platform is kept under one of these.
PLATFORMS = "taskbay-platform"
# How long a failed build is not tried again. Its cause may be one that passes, such as a mirror's outage.
RETRY_SECONDS = 300
PROGRESS_SECONDS = 1


@dataclass(frozen=True)
class Image:
    id: str
    architecture: str
    user: str
    workdir: str
    entrypoint: tuple[str, ...]
    has_volumes: bool
    healthcheck: tuple[str, ...]


@dataclass(frozen=True)
class _FailedBuild:
    message: str
    bases: dict[str, str | None]
    """The ids that its base images had, by name."""
    time: float


class _Fetch:
    """It outlives a start that is cancelled, so the next one finds the image."""

    def __init__(self, note: str, work: Callable[[Progress], Awaitable[None]]) -> None:
        self.note = note
        self.task = asyncio.ensure_future(work(self._report))
        # With no start left to hear of a failure, asyncio would log it.
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def _report(self, note: str) -> None:
        self.note = note

    async def wait(self, progress: Progress | None) -> None:
        told = ""
        while not self.task.done():
            if progress and self.note != told:
                told = self.note
                progress(told)
            await asyncio.wait([self.task], timeout=PROGRESS_SECONDS)
        if self.task.cancelled():
            raise InfraError("the provider was closed while it fetched the image")
        self.task.result()


class Images:
    def __init__(self, engine: Engine, home: str) -> None:
        self._engine = engine
        self._home = home
        self.cache = Cache(engine, home)
        self.builder = Builder(engine, {HOME_LABEL: home})
        self._fetches: dict[str, _Fetch] = {}
        self._failed_builds: dict[str, _FailedBuild] = {}

    async def find(self, name: str) -> Image | None:
        found = await self._engine.find(lambda api: api.inspect_image(name))
        if not found:
            return None
        config = found.get("Config") or {}
        form, *check = (config.get("Healthcheck") or {}).get("Test") or ["NONE"]
        return Image(
            id=found["Id"],
            architecture=found.get("Architecture") or "",
            user=config.get("User") or "",
            workdir=config.get("WorkingDir") or "/",
            entrypoint=tuple(config.get("Entrypoint") or ()),
            has_volumes=bool(config.get("Volumes")),
            healthcheck=("/bin/sh", "-c", *check) if form == "CMD-SHELL" else tuple(check),
        )

    async def content_id(self, name: str) -> str | None:
        """A name with a digest stands for the same content before its pull and after."""
        if "@sha256:" in name:
            return name.partition("@")[2]
        try:
            image = await self.find(name)
        except InfraError:
            return None
        return image.id if image else None

    async def obtain(self, source: str | Build, progress: Progress | None) -> Image:
        async with self.use(source, None, progress) as image:
            return image

    @asynccontextmanager
    async def use(
        self, source: str | Build, platform: str | None, progress: Progress | None
    ) -> AsyncIterator[Image]:
        """Pulls or builds as needed, and keeps the image from eviction until the block ends."""
        name = await self._name(source, platform)
        with self.cache.pin(name):
            if not (image := await self.find(name)):
                await self._raise_recent_failure(name)
                if name not in self._fetches or self._fetches[name].task.done():
                    self._fetches[name] = self._begin(source, platform, name)
                await self._fetches[name].wait(progress)
                if not (image := await self.find(name)):
                    raise InfraError(f"the image {name} was removed as soon as it was there")
            if platform and platforms.architecture(platform) not in (None, image.architecture):
                raise InfraError(f"the image {name} is for {image.architecture}, not for {platform}")
            await self.cache.touch(name)
            yield image

    def save(self, name: str, path: Path) -> Path:
        """Writes what `docker save` would. It blocks."""
        with path.open("wb") as file:
            self._engine.call_here(lambda api: file.writelines(api.get_image(name)))
        return path

    async def close(self) -> None:
        """Stops the builds that are still running."""
        running = [fetch.task for fetch in self._fetches.values() if fetch.task.cancel()]
        if running:
            await asyncio.wait(running)

    async def _name(self, source: str | Build, platform: str | None) -> str:
        """What the engine calls the image once it has it."""
        is_foreign = await platforms.foreign(self._engine, platform)
        if isinstance(source, Build):
            return await anyio.to_thread.run_sync(self._tag, source, platform if is_foreign else None)
        if platform is None:
            return source
        present = await self.find(source)
        fits = platforms.architecture(platform) in (None, present.architecture) if present else not is_foreign
        return source if fits else f"{PLATFORMS}:{digest(source, platform)}"

    def _begin(self, source: str | Build, platform: str | None, name: str) -> _Fetch:
        if isinstance(source, str):
            return _Fetch(f"Pulling {source}", partial(self._pull, source, platform, name))
        note = f"Building {source.context / source.dockerfile}"
        return _Fetch(note, partial(self._build, source, platform, name))

    async def _pull(self, source: str, platform: str | None, name: str, report: Progress) -> None:
        def pull(api: "APIClient") -> None:
            if name == source:
                _pull(api, source, platform, report)
            else:
                _pull_aside(api, source, platform, name, report)

        with self.cache.pin(name):
            ids_before = await self.cache.image_ids()
            await self.cache.with_room(lambda: self._engine.call_slow(pull), report)
            if image := await self.find(name):
                await self.cache.note_pull(name, image.id, ids_before)

    async def _build(self, build: Build, platform: str | None, tag: str, report: Progress) -> None:
        bases = Dockerfile(build).bases()

        async def attempt() -> None:
            ids_before, since = await self.cache.image_ids(), await self._engine.clock()
            missing = [base for base in bases if not await self._id(base)]
            try:
                await self.builder.build(build, platform, tag, report)
            finally:
                await self.cache.note_build(since)
                for base in missing:  # The classic builder pulls them into the engine.
                    if image_id := await self._id(base):
                        await self.cache.note_pull(base, image_id, ids_before)

        try:
            with ExitStack() as pins:
                for name in (*bases, tag):
                    pins.enter_context(self.cache.pin(name))
                await self.cache.with_room(attempt, report)
        except InfraError as error:
            if not isinstance(error, EngineDownError) and not is_full_disk(error):
                base_ids = {base: await self._id(base) for base in bases}
                self._failed_builds[tag] = _FailedBuild(str(error), base_ids, time.monotonic())
            raise

    async def _raise_recent_failure(self, tag: str) -> None:
        failed = self._failed_builds.get(tag)
        if not failed or time.monotonic() >= failed.time + RETRY_SECONDS:
            return
        if failed.bases == {base: await self._id(base) for base in failed.bases}:
            raise InfraError(failed.message)

    async def _id(self, name: str) -> str | None:
        with suppress(EngineRefusedError):  # Not a valid name.
            if image := await self.find(name):
                return image.id
        return None

    def _tag(self, build: Build, platform: str | None = None) -> str:
        dockerfile = Dockerfile(build)
        try:
            content = _content(build.context, fingerprint(build.context))
        except OSError as error:
            raise InfraError(f"the image cannot be built: {error.filename}: {error.strerror}") from error
        recipe = hashlib.sha256(dockerfile.content).hexdigest()
        parts: list[object] = [self._home, recipe, content, build.args, build.target]
        # So that what the classic builder once made of such a file is never taken for it.
        if dockerfile.need() or platform:
            parts.append(platform or "buildkit")
        return f"{BUILDS}:{digest(*parts)}"


@lru_cache(maxsize=1024)
def _content(context: Path, version: str) -> str:
    """Hashes a build context, once for each `version` of it."""
    entries = []
    for path in sorted(context.rglob("*")):
        content = os.readlink(path) if path.is_symlink() else ""
        if not content and path.is_file():
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        entries.append((str(path.relative_to(context)), path.lstat().st_mode, content))
    return digest(entries)


def _pull(api: "APIClient", name: str, platform: str | None, report: Progress) -> None:
    from docker.errors import APIError

    layers: dict[str, dict[str, int]] = {}
    try:
        for event in api.pull(name, platform=platform, stream=True, decode=True):
            if "error" in event:
                raise InfraError(f"the image {name} cannot be pulled: {event['error']}")
            if event.get("status") == "Downloading" and event.get("progressDetail"):
                layers[event["id"]] = event["progressDetail"]
                done = sum(layer.get("current", 0) for layer in layers.values())
                size = sum(layer.get("total", 0) for layer in layers.values())
                report(f"Pulling {name}: {done / 1e6:,.0f} of {size / 1e6:,.0f} MB")
    except APIError as error:
        raise InfraError(f"the image {name} cannot be pulled: {error.explanation}") from error


def _pull_aside(api: "APIClient", name: str, platform: str | None, alias: str, report: Progress) -> None:
    """Pulls to `alias`, and leaves `name` as it was."""
    from docker.errors import ImageNotFound
    from docker.utils import parse_repository_tag

    try:
        previous = api.inspect_image(name)["Id"]
    except ImageNotFound:
        previous = None
    _pull(api, name, platform, report)
    api.tag(name, *parse_repository_tag(alias))
    if previous is None:
        api.remove_image(name)
    elif "@" not in name:
        api.tag(previous, *parse_repository_tag(name))
