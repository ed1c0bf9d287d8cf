"""The Docker provider: set-up snapshots, starts, and clearing up."""

import dataclasses
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from graphlib import TopologicalSorter
from typing import get_args
from weakref import WeakValueDictionary

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, Feature, Progress, Provider, Sandbox, SandboxSpec, Tenant
from taskbay.sandboxes.docker import forks, platforms
from taskbay.sandboxes.docker.cache import HOME_LABEL, SNAPSHOTS
from taskbay.sandboxes.docker.container import (
    FORK_LABEL,
    SANDBOX_LABEL,
    SERVER_LABEL,
    Container,
    remove_fork_images,
    remove_group,
    take_over,
)
from taskbay.sandboxes.docker.dockerfile import Dockerfile
from taskbay.sandboxes.docker.engine import MAX_SERVICES, Engine, EngineRefusedError
from taskbay.sandboxes.docker.images import Image, Images
from taskbay.sandboxes.docker.launch import Launch
from taskbay.sandboxes.docker.mounts import MountVolumes
from taskbay.sandboxes.docker.warm import WarmPool
from taskbay.sandboxes.files import digest

# How long an answer from the engine counts as a sign of life.
PING_VALID_SECONDS = 1


class DockerProvider(Provider):
    name = "docker"
    rank = 20
    features = get_args(Feature)

    def __init__(self, tenant: Tenant) -> None:
        super().__init__(tenant)
        self._home = str(tenant.home.resolve())
        self._labels = {HOME_LABEL: self._home, SERVER_LABEL: tenant.server}
        self._engine = Engine()
        self._images = Images(self._engine, self._home)
        self._mounts = MountVolumes(self._engine, self._labels)
        self._warm = WarmPool()
        self._images.cache.on_full_disk = self._warm.empty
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
        for part in _parts(spec) if spec else ():
            if obstacle := await self._image_obstacle(part):
                return obstacle
        return await super().obstacle(spec)

    async def _image_obstacle(self, spec: SandboxSpec) -> str | None:
        if obstacle := await platforms.obstacle(self._engine, spec.platform):
            return obstacle
        if isinstance(spec.image, Build):
            with suppress(InfraError):  # A start reports a Dockerfile that cannot be read.
                return await self._images.builder.obstacle(Dockerfile(spec.image))
        return None

    async def has_image(self, image: str) -> bool:
        try:
            return not os.path.isabs(image) and await self._images.find(image) is not None
        except EngineRefusedError:
            return False  # Not a valid name.

    async def image_id(self, image: str) -> str | None:
        return await self._images.content_id(image)

    async def start(self, spec: SandboxSpec, progress: Progress | None = None) -> Sandbox:
        try:
            return await self._start(spec, progress)
        except InfraError as error:
            # Another server may have evicted it just before our container was made.
            if "No such image" not in str(error):
                raise
            return await self._start(spec, progress)

    async def prepare(self, spec: SandboxSpec, progress: Progress | None = None) -> None:
        async with self._use_images(spec, progress):
            pass

    async def trim_cache(self, max_bytes: int) -> None:
        await self._images.cache.trim(max_bytes)

    async def attach(self, handle: str) -> Sandbox:
        container = await take_over(
            self._engine, handle, self._home, must_run=True, kind=forks.ForkableContainer
        )
        container.server = self.tenant.server
        return container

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
        await self._remove_stray_fork_images(living_parents=owners.keys() - set(unwanted))
        return len(unwanted)

    async def retry_removals(self) -> None:
        for handle in list(self._engine.unremoved):
            with suppress(InfraError):
                await remove_group(self._engine, handle)
                self._engine.unremoved.discard(handle)
                await self.list_handles()  # Its reaping removes the images of forks.

    async def clean(self, *, dry_run: bool = False) -> int:
        return await self._images.cache.clean(dry_run) + await self._mounts.clean(dry_run)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._warm.close()
            await self._images.close()
        self._engine.close()

    async def _remove_stray_fork_images(self, living_parents: set[str]) -> None:
        """A living parent's newest may be about to get its first container."""
        ours = {"label": [f"{HOME_LABEL}={self._home}", FORK_LABEL]}
        images = await self._engine.call(lambda api: api.images(all=True, filters=ours))
        parents = {image["Id"]: [image["ParentId"]] for image in images}
        strays = {image["Id"] for image in images if image["Labels"][FORK_LABEL] not in living_parents}
        oldest_first = TopologicalSorter(parents).static_order()
        await remove_fork_images(self._engine, [image for image in oldest_first if image in strays])

    async def _start(self, spec: SandboxSpec, progress: Progress | None) -> Sandbox:
        async with self._use_images(spec, progress) as images:
            for mount in spec.mounts:
                await self._mounts.provide(mount, images[0].id)
            key = digest(spec.model_dump(mode="json"), [image.id for image in images])
            return await self._warm.take(key, lambda: self._launch(spec, images))

    async def _launch(self, spec: SandboxSpec, images: list[Image]) -> Container:
        if not (_setup(spec) and images[0].has_volumes):
            return await Launch(self._engine, self._labels, spec, images).start()
        # A snapshot leaves out volumes, so an image that has any is set up at each start.
        if _is_restricted(spec):
            return await self._launch_copy(spec, images)
        switches = spec.switches_network or spec.setup_network != spec.network
        first = spec.model_copy(update={"network": spec.setup_network, "switches_network": switches})
        container = await Launch(self._engine, self._labels, first, images).start()
        try:
            await container.set_up(_setup(spec))
            if switches:
                await container.route(spec.network)
        except BaseException:
            await container.close()
            raise
        return container

    async def _launch_copy(self, spec: SandboxSpec, images: list[Image]) -> Container:
        """Restrictions cannot be added to a container, so it is a copy of the one that was set up."""
        async with self._set_up(spec, images[0]) as original:
            with anyio.CancelScope(shield=True):
                image = dataclasses.replace(images[0], id=await forks.commit(self._engine, original))
            return await Launch(self._engine, self._labels, spec, [image, *images[1:]], original).start()

    @asynccontextmanager
    async def _use_images(self, spec: SandboxSpec, progress: Progress | None) -> AsyncIterator[list[Image]]:
        """The spec's image and its services', with set-up done if a snapshot can keep it."""
        if obstacle := await self.obstacle(spec):
            raise InfraError(obstacle)
        async with AsyncExitStack() as stack:
            images = [
                await stack.enter_async_context(self._images.use(part.image, part.platform, progress))
                for part in _parts(spec)
            ]
            if _setup(spec) and not images[0].has_volumes:
                inputs = (_setup(spec), spec.workdir, spec.user, spec.env, spec.setup_network)
                name = f"{SNAPSHOTS}:{digest(self._home, images[0].id, *inputs)}"
                stack.enter_context(self._images.cache.pin(name))
                images[0] = await self._snapshot(spec, images[0], name, progress)
            yield images

    async def _snapshot(self, spec: SandboxSpec, image: Image, name: str, progress: Progress | None) -> Image:
        async def make() -> None:
            async with self._set_up(spec, image) as container:
                # Nothing writes any more, and a pause that meets an exec can freeze a container for good.
                tag = name.partition(":")[2]
                await self._engine.call(lambda api: api.commit(container.handle, SNAPSHOTS, tag, pause=False))

        if not (snapshot := await self._images.find(name)):
            async with self._setting_up.setdefault(name, anyio.Lock()):
                if not await self._images.find(name):
                    if progress:
                        progress("Setting up the image")
                    await self._images.cache.with_room(make, progress)
                snapshot = await self._images.obtain(name, progress)
        await self._images.cache.touch(name)
        return dataclasses.replace(image, id=snapshot.id)

    @asynccontextmanager
    async def _set_up(self, spec: SandboxSpec, image: Image) -> AsyncIterator[Container]:
        """A container in which the spec's set-up has run, free of the spec's restrictions."""
        # The variables may be secrets, and a snapshot keeps those of its container.
        kept = ("image", "workdir", "user", "cpus", "memory_mb", "max_processes")
        bare = SandboxSpec(**{field: getattr(spec, field) for field in kept}, network=spec.setup_network)
        container = await Launch(self._engine, self._labels, bare, [image]).start()
        try:
            await container.set_up(_setup(spec), spec.env)
            yield container
        finally:
            await container.close()


def _parts(spec: SandboxSpec) -> list[SandboxSpec]:
    return [spec, *(side.spec for side in spec.services)]


def _is_restricted(spec: SandboxSpec) -> bool:
    return spec.read_only or bool(spec.cap_drop)


def _setup(spec: SandboxSpec) -> str:
    """A restricted sandbox may be unable to make its workdir, which any set-up does for it."""
    if not spec.setup and spec.workdir and _is_restricted(spec):
        return "true"
    return spec.setup or ""
