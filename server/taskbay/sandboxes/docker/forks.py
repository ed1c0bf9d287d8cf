"""Copies of a container. They share one image of its files, which goes when the last of them does.

The parent is not paused, so a file that is being written may be copied in part. Each generation adds a layer,
and an engine takes about 125, the image's own included.
"""

import secrets
from typing import Any

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import Sandbox, SandboxLostError
from taskbay.sandboxes.docker.container import (
    FORK_LABEL,
    METADATA_LABEL,
    SANDBOX_LABEL,
    SERVER_LABEL,
    Container,
    remove_fork_images,
)
from taskbay.sandboxes.docker.engine import Engine, EngineRefusedError


class ForkableContainer(Container):
    async def fork(self, count: int) -> list[Sandbox]:
        try:
            return list(await _fork(self._engine, self, count))
        except InfraError as error:
            if cause := await self._loss():
                raise SandboxLostError(cause) from error
            raise


async def commit(engine: Engine, container: Container) -> str:
    """An image of the container's files, without its volumes."""
    label = {"Labels": {FORK_LABEL: container.handle}}
    # A pause that meets an exec can freeze a container for good.
    image = await engine.call(lambda api: api.commit(container.handle, conf=label, pause=False))
    return str(image["Id"])


async def _fork(engine: Engine, parent: Container, count: int) -> list[Container]:
    if parent.metadata.services or parent.metadata.is_service:
        raise InfraError("a sandbox with side services cannot be forked: their state cannot be copied")
    if tmpfs := parent.started["HostConfig"].get("Tmpfs"):
        raise InfraError(f"a sandbox with folders in memory cannot be forked: {', '.join(tmpfs)}")
    forks: list[Container] = []
    errors: list[Exception] = []
    images: tuple[str, ...] = ()

    async def start(child: Container, found: dict[str, Any]) -> None:
        settings = {"Image": images[-1], "Labels": child.labels, "HostConfig": found["HostConfig"]}
        try:
            await child.start(found["Config"] | settings | {"Hostname": ""}, volumes_from=parent)
            if parent.metadata.switches_network:
                is_public = parent.outer_network in found["NetworkSettings"]["Networks"]
                await child.route("public" if is_public else "none")
            await child.initialize()
            child.known_users |= parent.known_users
        except Exception as error:
            errors.append(error)

    try:
        found = await engine.inspect(parent.handle)
        if parent.metadata.switches_network:
            found["HostConfig"]["NetworkMode"] = "none"
        with anyio.CancelScope(shield=True):
            images = (*parent.metadata.fork_images, await commit(engine, parent))
        forks = [_child(engine, parent, images) for _ in range(count)]
        async with anyio.create_task_group() as group:
            for child in forks:
                group.start_soon(start, child, found)
        if errors:
            raise errors[0]
    except BaseException as error:
        with anyio.CancelScope(shield=True):
            for child in forks:
                await child.close()
            await remove_fork_images(engine, images)
        if isinstance(error, EngineRefusedError):
            raise InfraError(f"the sandbox cannot be forked: {error}") from error
        raise
    if not forks:
        await remove_fork_images(engine, images)
    return forks


def _child(engine: Engine, parent: Container, images: tuple[str, ...]) -> Container:
    handle = f"taskbay-{secrets.token_hex(10)}"
    metadata = parent.metadata.model_copy(update={"fork_images": images})
    own = {SANDBOX_LABEL: handle, SERVER_LABEL: parent.server, METADATA_LABEL: metadata.model_dump_json()}
    return ForkableContainer(engine, handle, parent.labels | own)
