"""The Docker provider: images, set-up snapshots, starts and clearing up."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import Provider, Sandbox, SandboxSpec, Tenant
from taskbay.sandboxes.docker.container import SANDBOX_LABEL, SERVER_LABEL, Container, remove_group, take_over
from taskbay.sandboxes.docker.engine import Engine, EngineRefusedError
from taskbay.sandboxes.docker.images import HOME_LABEL, SNAPSHOTS, Image, Images, Progress
from taskbay.sandboxes.docker.launch import Launch
from taskbay.sandboxes.docker.networks import MAX_SERVICES
from taskbay.sandboxes.docker.warm import WarmPool
from taskbay.sandboxes.files import digest

# How long an answer from the engine counts as a sign of life.
PING_VALID_SECONDS = 1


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
        images = [
            await self._prepared(each, progress) for each in (spec, *(side.spec for side in spec.services))
        ]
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
        snapshot = await self._images.find(f"{SNAPSHOTS}:{tag}")
        if not snapshot:
            async with self._setting_up.setdefault(tag, anyio.Lock()):
                snapshot = await self._images.find(f"{SNAPSHOTS}:{tag}")
                snapshot = snapshot or await self._snapshot(spec, spec.setup, image, tag, progress)
        return dataclasses.replace(image, id=snapshot.id)

    async def _snapshot(
        self, spec: SandboxSpec, setup: str, image: Image, tag: str, progress: Progress | None
    ) -> Image:
        if progress:
            progress("Setting up the image")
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
        return await self._images.obtain(f"{SNAPSHOTS}:{tag}", progress)
