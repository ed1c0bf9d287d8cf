"""Turns a spec into running containers, with each side service ready before the next starts.

A disk quota needs overlay2 on xfs with `pquota`, btrfs or zfs, and does not cover volumes.
"""

import math
import posixpath
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio

from taskbay.model import InfraError, as_text
from taskbay.sandboxes.base import SandboxSpec, Service
from taskbay.sandboxes.channel import script
from taskbay.sandboxes.docker.cache import HOME_LABEL
from taskbay.sandboxes.docker.container import METADATA_LABEL, SANDBOX_LABEL, Container, Metadata
from taskbay.sandboxes.docker.engine import Engine, EngineRefusedError, create_network
from taskbay.sandboxes.docker.forks import ForkableContainer
from taskbay.sandboxes.docker.images import Image
from taskbay.sandboxes.docker.mounts import volume_config

POLL_SECONDS = 0.1
CHECK_SECONDS = 30
# To the engine, 0 is no limit.
MIN_QUOTA_BYTES = 2**20
# The storage drivers and file systems that may have quotas. Whether they do, only a try can tell.
QUOTA_STORAGE = {"xfs", "btrfs", "zfs", "devicemapper"}


class Launch:
    """One start. `images` holds the spec's image, then one for each service.

    With `volumes_from`, the spec's image is a commit of that container, and goes with the sandbox.
    """

    def __init__(
        self,
        engine: Engine,
        labels: dict[str, str],
        spec: SandboxSpec,
        images: Sequence[Image],
        volumes_from: Container | None = None,
    ) -> None:
        self._volumes_from = volumes_from
        self._engine = engine
        self._spec = spec
        self._images = images
        self._handle = f"taskbay-{secrets.token_hex(10)}"
        self._labels = labels | {SANDBOX_LABEL: self._handle}
        self._hosts: dict[str, str] = {}
        self._default_memory = 0
        self._tries_quota = False

    async def start(self) -> Container:
        spec, image = self._spec, self._images[0]
        info = await self._engine.info()
        storage = {info["Driver"], dict(info["DriverStatus"] or ()).get("Backing Filesystem")}
        self._tries_quota = bool(storage & QUOTA_STORAGE) and not self._engine.refuses_quotas
        # With no limit at all, one agent could take the machine down with everyone's episodes.
        self._default_memory = info["MemTotal"] // 2
        main = self._container(self._handle, spec, image)
        try:
            if spec.services:
                await self._start_services(main)
            await self._start_main(main)
            await main.initialize()
        except BaseException as error:
            await main.close()
            if isinstance(error, EngineRefusedError):
                raise InfraError(f"the container did not start: {error}") from error
            raise
        return main

    def _container(self, name: str, spec: SandboxSpec, image: Image) -> Container:
        metadata = Metadata(
            workdir=posixpath.join(image.workdir, spec.workdir) if spec.workdir else image.workdir,
            entrypoint=image.entrypoint,
            services=tuple(service.name for service in spec.services),
            switches_network=spec.switches_network,
            is_service=name != self._handle,
            fork_images=(image.id,) if self._volumes_from and name == self._handle else (),
        )
        return ForkableContainer(
            self._engine, name, self._labels | {METADATA_LABEL: metadata.model_dump_json()}
        )

    async def _start_main(self, main: Container) -> None:
        config = self._config(main, self._spec, self._images[0], ["main"])
        config |= {
            "Entrypoint": ["/bin/sh", "-c", script(Path(__file__).with_name("init.sh"))],
            "Cmd": [],
            # The engine would make a missing workdir for root, whoever the user is.
            "WorkingDir": "/",
            "OpenStdin": True,
            "StdinOnce": True,
        }
        # A log would keep every byte of every reply.
        config["HostConfig"] |= {"Init": False, "LogConfig": {"Type": "none"}}
        await main.start(config, self._volumes_from)
        if self._spec.services or self._spec.switches_network:
            await main.route(self._spec.network)

    async def _start_services(self, main: Container) -> None:
        services = self._spec.services
        addresses = await self._engine.call(
            lambda api: create_network(api, main.inner_network, self._labels, internal=True)
        )
        # In /etc/hosts, as the engine's name server does not work without iptables.
        self._hosts = {"main": addresses[0]}
        for service, address in zip(services, addresses[1:], strict=False):
            self._hosts |= dict.fromkeys((service.name, *service.aliases), address)
        for service, image in zip(services, self._images[1:], strict=True):
            container = self._container(main.service_handle(service.name), service.spec, image)
            await self._start_service(container, service, image)

    async def _start_service(self, container: Container, service: Service, image: Image) -> None:
        config = self._config(container, service.spec, image, [service.name, *service.aliases])
        config |= {"WorkingDir": container.workdir, "Cmd": service.command, "Entrypoint": service.entrypoint}
        config["HostConfig"] |= {
            "Init": True,
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m"}},
        }
        await container.create(config)
        await container.route(service.spec.network)
        await self._engine.call(lambda api: api.start(container.handle))
        await _await_ready(self._engine, container.handle, service, service.healthcheck or image.healthcheck)

    def _config(
        self, container: Container, spec: SandboxSpec, image: Image, names: list[str]
    ) -> dict[str, Any]:
        memory = self._default_memory if spec.memory_mb is None else spec.memory_mb * 2**20
        public = spec.network == "public" and not spec.switches_network
        host: dict[str, Any] = {
            "NetworkMode": "default" if public else "none",
            # A quota, unlike NanoCpus, may exceed the machine's cores.
            "CpuQuota": math.ceil((spec.cpus or 0) * 100_000),
            "Memory": memory,
            "MemorySwap": memory,
            "PidsLimit": spec.max_processes,
            **_restrictions(spec, has_shell=not container.metadata.is_service),
        }
        host["Mounts"] += [volume_config(self._labels[HOME_LABEL], mount) for mount in spec.mounts]
        if spec.disk_mb and self._tries_quota:
            host["StorageOpt"] = {"size": str(max(spec.disk_mb * 2**20, MIN_QUOTA_BYTES))}
        config = {
            "Image": image.id,
            "User": spec.user or image.user or "0",
            "Env": [f"{name}={value}" for name, value in spec.env.items()],
            "Labels": container.labels,
            # The engine would go on running it for the container's whole life.
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": host,
        }
        if self._hosts:
            host["NetworkMode"] = container.inner_network
            host["ExtraHosts"] = [f"{name}:{address}" for name, address in self._hosts.items()]
            endpoint = {"IPAMConfig": {"IPv4Address": self._hosts[names[0]]}, "Aliases": names}
            config["NetworkingConfig"] = {"EndpointsConfig": {container.inner_network: endpoint}}
        return config


def _restrictions(spec: SandboxSpec, *, has_shell: bool) -> dict[str, Any]:
    tmpfs = {}
    for entry in spec.tmpfs:
        folder, _, options = entry.partition(":")
        tmpfs[posixpath.normpath(folder)] = options
    writable = set()
    if spec.read_only:
        writable = {posixpath.normpath(folder) for folder in spec.writable}
        if has_shell:
            writable.add(Container.scratch)
    return {
        "CapDrop": list(spec.cap_drop),
        "SecurityOpt": ["no-new-privileges"] if spec.no_new_privileges else [],
        "ReadonlyRootfs": spec.read_only,
        "Tmpfs": tmpfs,
        # A new volume starts with what the image has there.
        "Mounts": [{"Type": "volume", "Target": folder} for folder in sorted(writable - tmpfs.keys())],
    }


async def _await_ready(engine: Engine, container: str, service: Service, check: Sequence[str]) -> None:
    """Raises an `InfraError` that quotes the end of the service's log."""
    fault = f"was not ready in {service.ready_timeout_seconds:g} seconds"
    with anyio.move_on_after(service.ready_timeout_seconds):
        while (state := (await engine.inspect(container))["State"])["Running"]:
            if not service.runs_once and (not check or await _passes(engine, container, check)):
                return
            await anyio.sleep(POLL_SECONDS)
        if state["ExitCode"] == 0 and (service.runs_once or not check):
            return
        fault = f"exited with code {state['ExitCode']}"
    if service.spec.has_door:
        fault += " (it can reach allowed_hosts only once all services are ready)"
    log = await engine.call(lambda api: api.logs(container, tail=20))
    raise InfraError(f"the service {service.name!r} {fault}\n{as_text(log[-4000:])}".strip())


async def _passes(engine: Engine, container: str, check: Sequence[str]) -> bool:
    """It needs no shell, which a service's image may lack."""
    with suppress(EngineRefusedError):  # The service has just exited.
        process = (await engine.call(lambda api: api.exec_create(container, list(check))))["Id"]
        await engine.call(lambda api: api.exec_start(process, detach=True))
        with anyio.move_on_after(CHECK_SECONDS):
            while (code := (await engine.call(lambda api: api.exec_inspect(process)))["ExitCode"]) is None:
                await anyio.sleep(POLL_SECONDS)
            return bool(code == 0)
    return False
