"""The Docker provider: set-up snapshots, starts, sandboxes started ahead of need, and clearing up."""

import asyncio
import dataclasses
import logging
import os
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakValueDictionary

import anyio

from taskbay.model import InfraError, TaskbayError
from taskbay.sandboxes.base import Progress, Provider, Sandbox, SandboxSpec, Tenant
from taskbay.sandboxes.docker.container import SANDBOX_LABEL, SERVER_LABEL, Container, remove_group, take_over
from taskbay.sandboxes.docker.engine import MAX_SERVICES, Engine, EngineRefusedError
from taskbay.sandboxes.docker.images import HOME_LABEL, SNAPSHOTS, Image, Images
from taskbay.sandboxes.docker.launch import Launch
from taskbay.sandboxes.files import digest
from taskbay.sandboxes.shell import ShellSandbox

# How long an answer from the engine counts as a sign of life.
PING_VALID_SECONDS = 1
log = logging.getLogger(__name__)

MAX_SPECS = 8


class DockerProvider(Provider):
    name = "docker"
    rank = 20

    def __init__(self, tenant: Tenant) -> None:
        super().__init__(tenant)
        self._home = str(tenant.home.resolve())
        self._labels = {HOME_LABEL: self._home, SERVER_LABEL: tenant.server}
        self._engine = Engine()
        self._images = Images(self._engine, self._home)
        self._warm = WarmPool()
        self._setting_up: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._alive_until = 0.0

    def keep_warm(self, count: int) -> None:
        self._warm.size = count

    async def obstacle(self, spec: SandboxSpec | None = None) -> str | None:
        if anyio.current_time() > self._alive_until:
            try:
                await self._engine.call(lambda api: api.ping())
            except InfraError as error:
                return str(error)
            self._alive_until = anyio.current_time() + PING_VALID_SECONDS
        if spec and isinstance(spec.image, str) and os.path.isabs(spec.image):
            return f"Docker cannot run the path {spec.image} as an image: use --sandbox bubblewrap or local"
        if spec and len(spec.services) > MAX_SERVICES:
            return f"a sandbox can have at most {MAX_SERVICES} side services"
        if spec and any(side.spec.setup or side.spec.services for side in spec.services):
            return "a side service cannot have a set-up script or services of its own"
        return await super().obstacle(spec)

    async def has_image(self, image: str) -> bool:
        try:
            return not os.path.isabs(image) and await self._images.find(image) is not None
        except EngineRefusedError:
            return False  # Not a valid name.

    async def image_id(self, image: str) -> str | None:
        return await self._images.content_id(image)

    async def start(self, spec: SandboxSpec, progress: Progress | None = None) -> Sandbox:
        if obstacle := await self.obstacle(spec):
            raise InfraError(obstacle)
        parts = [spec, *(side.spec for side in spec.services)]
        images = [await self._prepared(part, progress) for part in parts]
        key = digest(spec.model_dump(mode="json"), [image.id for image in images])
        return await self._warm.take(key, lambda: self._launch(spec, images))

    async def attach(self, handle: str) -> Sandbox:
        return await take_over(self._engine, handle, self._home, must_run=True)

    async def reap(self, is_wanted: Callable[[str, str], bool]) -> int:
        ours = {"label": [f"{HOME_LABEL}={self._home}", SANDBOX_LABEL]}
        found = await self._engine.call(
            lambda api: [*api.containers(all=True, filters=ours), *api.networks(filters=ours)]
        )
        owners = {item["Labels"][SANDBOX_LABEL]: item["Labels"][SERVER_LABEL] for item in found}
        unwanted = [
            handle
            for handle, server in owners.items()
            if not self._warm.holds(handle) and not is_wanted(server, handle)
        ]
        for handle in unwanted:
            await remove_group(self._engine, handle)
        return len(unwanted)

    async def retry_removals(self) -> None:
        for handle in list(self._engine.unremoved):
            with suppress(InfraError):
                await remove_group(self._engine, handle)
                self._engine.unremoved.discard(handle)

    async def clean(self, *, dry_run: bool = False) -> int:
        return await self._images.clean(dry_run)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._warm.close()
        self._engine.close()

    async def _launch(self, spec: SandboxSpec, images: list[Image]) -> Container:
        if not (spec.setup and images[0].has_volumes):
            return await Launch(self._engine, self._labels, spec, images).start()
        # A snapshot leaves out volumes, so an image that has any is set up at each start.
        switches = spec.switches_network or spec.setup_network != spec.network
        first = spec.model_copy(update={"network": spec.setup_network, "switches_network": switches})
        container = await Launch(self._engine, self._labels, first, images).start()
        try:
            await container.set_up(spec.setup)
            if switches:
                await container.route(spec.network)
        except BaseException:
            await container.close()
            raise
        return container

    async def _prepared(self, spec: SandboxSpec, progress: Progress | None) -> Image:
        """The spec's image, with its set-up done if a snapshot can keep it."""
        image = await self._images.obtain(spec.image, progress)
        if not spec.setup or image.has_volumes:
            return image
        tag = digest(self._home, image.id, spec.setup, spec.workdir, spec.user, spec.env, spec.setup_network)
        name = f"{SNAPSHOTS}:{tag}"
        if not (snapshot := await self._images.find(name)):
            async with self._setting_up.setdefault(tag, anyio.Lock()):
                if not await self._images.find(name):
                    if progress:
                        progress("Setting up the image")
                    await self._snapshot(spec, spec.setup, image, tag)
                snapshot = await self._images.obtain(name, progress)
        return dataclasses.replace(image, id=snapshot.id)

    async def _snapshot(self, spec: SandboxSpec, setup: str, image: Image, tag: str) -> None:
        # The variables may be secrets, and a snapshot keeps those of its container.
        bare = spec.model_copy(
            update={"env": {}, "services": (), "network": spec.setup_network, "switches_network": False}
        )
        container = await Launch(self._engine, self._labels, bare, [image]).start()
        try:
            await container.set_up(setup, spec.env)
            # Nothing writes any more, and a pause that meets an exec can freeze a container for good.
            await self._engine.call(lambda api: api.commit(container.handle, SNAPSHOTS, tag, pause=False))
        finally:
            await container.close()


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

    async def close(self) -> None:
        self.size = 0
        while self._starts:
            self._discard(self._starts.popitem()[1])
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
