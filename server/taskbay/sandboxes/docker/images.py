"""Pulls and builds. Each runs once, in a thread of its own, however many starts wait for it."""

import asyncio
import hashlib
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, Progress
from taskbay.sandboxes.docker.engine import Engine, EngineRefusedError
from taskbay.sandboxes.files import digest, fingerprint

if TYPE_CHECKING:
    from docker import APIClient

HOME_LABEL = "taskbay.home"
BUILDS, SNAPSHOTS = "taskbay-build", "taskbay-setup"
PROGRESS_SECONDS = 1


@dataclass(frozen=True)
class Image:
    id: str
    user: str
    workdir: str
    entrypoint: tuple[str, ...]
    has_volumes: bool
    healthcheck: tuple[str, ...]


class _Fetch:
    """It outlives a start that is cancelled, so the next one finds the image."""

    def __init__(self, engine: Engine, note: str, function: Callable[["APIClient", Progress], None]) -> None:
        self.note = note
        work = partial(engine.call_here, lambda api: function(api, self._report))
        # A limiter of its own, as it may hold its thread for an hour.
        self.task = asyncio.create_task(anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1)))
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
        self.task.result()


class Images:
    def __init__(self, engine: Engine, home: str) -> None:
        self._engine = engine
        self._home = home
        self._fetches: dict[str, _Fetch] = {}

    async def find(self, name: str) -> Image | None:
        found = await self._engine.find(lambda api: api.inspect_image(name))
        if not found:
            return None
        config = found.get("Config") or {}
        form, *check = (config.get("Healthcheck") or {}).get("Test") or ["NONE"]
        return Image(
            id=found["Id"],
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
        name = source if isinstance(source, str) else await anyio.to_thread.run_sync(self._tag, source)
        if image := await self.find(name):
            return image
        if name not in self._fetches or self._fetches[name].task.done():
            self._fetches[name] = self._begin(source, name)
        await self._fetches[name].wait(progress)
        if image := await self.find(name):
            return image
        raise InfraError(f"the image {name} was removed as soon as it was there")

    def save(self, name: str, path: Path) -> Path:
        """Writes what `docker save` would. It blocks."""
        with path.open("wb") as file:
            self._engine.call_here(lambda api: file.writelines(api.get_image(name)))
        return path

    async def clean(self, dry_run: bool) -> int:
        ours = {"label": f"{HOME_LABEL}={self._home}"}
        images = await self._engine.call(lambda api: api.images(filters=ours))
        tags = [tag for image in images for tag in image["RepoTags"] or ()]
        count = 0
        for repository in (SNAPSHOTS, BUILDS):
            for tag in [tag for tag in tags if tag.startswith(f"{repository}:")]:
                with suppress(EngineRefusedError):  # A container uses it.
                    if not dry_run:
                        await self._engine.call(methodcaller("remove_image", tag))
                    count += 1
        return count

    def _begin(self, source: str | Build, name: str) -> _Fetch:
        if isinstance(source, str):
            return _Fetch(self._engine, f"Pulling {name}", lambda api, report: _pull(api, name, report))
        labels = {HOME_LABEL: self._home}
        note = f"Building {source.context / source.dockerfile}"
        return _Fetch(self._engine, note, lambda api, report: _build(api, source, name, labels, report))

    def _tag(self, build: Build) -> str:
        try:
            recipe = hashlib.sha256((build.context / build.dockerfile).read_bytes()).hexdigest()
            content = _content(build.context, fingerprint(build.context))
        except OSError as error:
            raise InfraError(f"the image cannot be built: {error.filename}: {error.strerror}") from error
        return f"{BUILDS}:{digest(self._home, recipe, content, build.args, build.target)}"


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


def _pull(api: "APIClient", name: str, report: Progress) -> None:
    from docker.errors import APIError

    layers: dict[str, dict[str, int]] = {}
    try:
        for event in api.pull(name, stream=True, decode=True):
            if "error" in event:
                raise InfraError(f"the image {name} cannot be pulled: {event['error']}")
            if event.get("status") == "Downloading" and event.get("progressDetail"):
                layers[event["id"]] = event["progressDetail"]
                done = sum(layer.get("current", 0) for layer in layers.values())
                size = sum(layer.get("total", 0) for layer in layers.values())
                report(f"Pulling {name}: {done / 1e6:,.0f} of {size / 1e6:,.0f} MB")
    except APIError as error:
        raise InfraError(f"the image {name} cannot be pulled: {error.explanation}") from error


def _build(api: "APIClient", build: Build, tag: str, labels: dict[str, str], report: Progress) -> None:
    from docker.errors import APIError
    from urllib3.exceptions import ReadTimeoutError

    log: deque[str] = deque(maxlen=20)

    def failure(how: str) -> InfraError:
        return InfraError("\n".join([f"the build of {build.context / build.dockerfile} {how}", *log]))

    overdue = f"took over {build.timeout_seconds:g} seconds"
    deadline = time.monotonic() + build.timeout_seconds
    options: dict[str, Any] = {
        "dockerfile": build.dockerfile,
        "buildargs": dict(build.args),
        "target": build.target,
        "network_mode": "none" if build.network == "none" else None,
        "timeout": build.timeout_seconds,
    }
    try:
        for event in api.build(
            str(build.context), tag, labels=labels, rm=True, forcerm=True, decode=True, **options
        ):
            if "error" in event:
                raise failure(f"failed: {event['error']}")
            if time.monotonic() > deadline:
                raise failure(overdue)
            log.extend(line[:500] for line in event.get("stream", "").splitlines() if line.strip())
            if log and log[-1].startswith("Step "):
                report(f"Building the image: {log[-1].partition(' :')[0].lower()}")
    except APIError as error:
        raise failure(f"failed: {error.explanation}") from error
    except ReadTimeoutError as error:
        raise failure(overdue) from error
