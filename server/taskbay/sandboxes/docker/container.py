"""A sandbox that is a container.

One that was killed, stopped, paused, restarted or removed from outside is lost, which is never the agent's 0.
One that stopped in any other way is restarted, since the agent may have stopped it. So a bare SIGKILL goes
unnoticed once it has met its memory limit or been restarted by us. And root inside can have the kernel kill
process 1, as by lowering its limit on CPU time, which passes for a loss.
"""

import os
import posixpath
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
import anyio.to_thread
from anyio.abc import ByteStream

from taskbay.model import Frozen, InfraError
from taskbay.sandboxes import usage
from taskbay.sandboxes.archives import pack
from taskbay.sandboxes.base import (
    CpuUse,
    DiskSpace,
    Network,
    Sandbox,
    SandboxBrokenError,
    SandboxFileError,
    SandboxLostError,
)
from taskbay.sandboxes.channel import ChannelClosedError
from taskbay.sandboxes.docker import door
from taskbay.sandboxes.docker.cache import HOME_LABEL
from taskbay.sandboxes.docker.engine import (
    Engine,
    EngineDownError,
    EngineRefusedError,
    EngineStream,
    EngineWatch,
    create_network,
    disk_usage,
    remove_container,
)
from taskbay.sandboxes.pool import ANSWER_SECONDS
from taskbay.sandboxes.shell import ROOT, ShellSandbox

if TYPE_CHECKING:
    from docker import APIClient

SERVER_LABEL, SANDBOX_LABEL, METADATA_LABEL = "taskbay.server", "taskbay.sandbox", "taskbay.plan"
# On the image that forks start from: the handle of their parent.
FORK_LABEL = "taskbay.fork"
# How long the engine may take to learn that a container has ended.
EXIT_SECONDS = 2
KILLED = 137
PROBE = ".taskbay-probe"
_NO_QUOTAS = re.compile("storage.?opt|quota", re.IGNORECASE)


class Metadata(Frozen):
    """What another server needs to take a container over. It is kept in a label."""

    workdir: str
    entrypoint: tuple[str, ...] = ()
    services: tuple[str, ...] = ()
    switches_network: bool = False
    is_service: bool = False
    fork_images: tuple[str, ...] = ()
    """The images of its ancestors' files, the oldest first."""


class Container(ShellSandbox):
    def __init__(self, engine: Engine, name: str, labels: dict[str, str]) -> None:
        self.metadata = Metadata.model_validate_json(labels[METADATA_LABEL])
        super().__init__(name, self.metadata.workdir)
        self.entrypoint = self.metadata.entrypoint
        self.labels = labels
        self.server = labels[SERVER_LABEL]
        """The one that looks after it, which need not be the one that started it."""
        self.first_shell: EngineStream | None = None
        self.watch: EngineWatch | None = None
        """The engine's, when the container was last seen running."""
        self.started: dict[str, Any] = {}
        """The container's inspection after we last started it, or took it over."""
        self._engine = engine
        self._cpu = usage.CpuMeter(lambda process: self._has_process(process.pid))
        self._was_killed = False
        self._stopped_by_us = False
        self._services: dict[str, Container] = {}
        self._removed = False
        self._first_start_ns = 0

    @property
    def inner_network(self) -> str:
        return f"{self.labels[SANDBOX_LABEL]}-inner"

    @property
    def outer_network(self) -> str:
        return f"{self.handle}-outer"

    def service_handle(self, service: str) -> str:
        return f"{self.handle}-{self.metadata.services.index(service)}"

    def note_start(self, inspection: dict[str, Any]) -> None:
        self.started = inspection
        started_at = datetime.fromisoformat(inspection["State"]["StartedAt"])
        self._first_start_ns = self._first_start_ns or int(started_at.timestamp() * 1e9)

    async def create(self, config: dict[str, Any]) -> None:
        """Leaves out a disk quota that the engine's storage cannot enforce."""
        try:
            await self._engine.call(lambda api: api.create_container_from_config(config, self.handle))
        except EngineRefusedError as error:
            if not (config["HostConfig"].get("StorageOpt") and _NO_QUOTAS.search(str(error))):
                raise
            self._engine.refuses_quotas = True
            await self.create(config | {"HostConfig": config["HostConfig"] | {"StorageOpt": None}})

    async def start(self, config: dict[str, Any], volumes_from: "Container | None" = None) -> None:
        """Creates and starts a container whose process 1 is our init."""

        def start(api: "APIClient") -> None:
            streams = dict.fromkeys(("stdin", "stdout", "stderr", "stream"), 1)
            self.first_shell = EngineStream(api.attach_socket(self.handle, streams))
            self.watch = self._engine.watch(api)
            api.start(self.handle)
            self.note_start(api.inspect_container(self.handle))

        folders = sorted(mount["Destination"] for mount in volumes_from.volumes) if volumes_from else []
        if folders:
            # These start empty, or a file that was deleted would come back from the image.
            mounts = [
                {"Type": "volume", "Target": folder, "VolumeOptions": {"NoCopy": True}} for folder in folders
            ]
            own = config["HostConfig"].get("Mounts") or ()
            mounts += [mount for mount in own if mount["Target"] not in folders]
            config = config | {"HostConfig": config["HostConfig"] | {"Mounts": mounts}}
        await self.create(config)
        if volumes_from and folders:
            await self._engine.call(partial(self._copy_volumes, volumes_from, folders, config["Image"]))
        await self._engine.call(start)

    def _copy_volumes(self, source: "Container", folders: list[str], image: str, api: "APIClient") -> None:
        # A volume's own owner and mode are set from the folder above it, which may be read-only here.
        # So they are written through a container that shares the volumes and never runs.
        host = {"VolumesFrom": [self.handle], "NetworkMode": "none"}
        config = {"Image": image, "Labels": self.labels, "HostConfig": host}
        sharer = api.create_container_from_config(config)["Id"]
        try:
            for folder in folders:
                with tempfile.TemporaryFile() as archive:
                    archive.writelines(api.get_archive(source.handle, folder)[0])
                    archive.seek(0)
                    api.put_archive(sharer, posixpath.dirname(folder), archive)
        finally:
            api.remove_container(sharer)

    @property
    def volumes(self) -> list[dict[str, Any]]:
        return _own_volumes(self.started)

    async def kill_processes(self) -> None:
        host = self.started["HostConfig"]
        dropped = {name.upper().removeprefix("CAP_") for name in host.get("CapDrop") or ()}
        if not dropped & {"ALL", "KILL"}:
            await super().kill_processes()
        elif not host.get("Tmpfs"):  # Root cannot kill another user's processes.
            await self.channels.restart(unless_since=self.channels.restarts)
        else:  # A restart would empty the folders in memory, so each user kills their own.
            listed = await self._engine.call(lambda api: api.top(self.handle, "-o pid,uid"))
            for uid in {uid for _, uid in listed["Processes"]} - {ROOT}:
                await self.run("kill -9 -1", timeout=ANSWER_SECONDS, user=uid, cwd="/")
            await super().kill_processes()

    async def open_shell(self, user: str | None) -> ByteStream:
        if user is None and self.first_shell:
            shell, self.first_shell = self.first_shell, None
            return shell
        if user and self.known_users:
            await self._check_user(user)

        def execute(api: "APIClient") -> EngineStream:
            process = api.exec_create(
                self.handle, ["/bin/sh", "-s"], stdin=True, user=user or "", workdir="/"
            )
            # A restart discards the execs that were made before it, so none can slip in after this.
            if self._was_killed or self._was_restarted(api.inspect_container(self.handle)["State"]):
                raise ChannelClosedError("the container has been restarted")
            self.watch = self._engine.watch(api)
            return EngineStream(api.exec_start(process["Id"], socket=True))

        try:
            return await self._engine.call(execute)
        except InfraError as error:
            raise ChannelClosedError(str(error)) from error

    async def _check_user(self, user: str) -> None:
        """A user that never existed is the task's fault. One that is gone is not."""
        name = user.partition(":")[0]
        if name.isdecimal() or name in self.known_users:
            return
        with suppress(SandboxFileError):
            accounts = (await self.read("/etc/passwd", limit=2**20)).data
            if f"\n{name}:".encode() not in b"\n" + accounts:
                raise InfraError(f"the image has no user {name!r}")
            self.known_users.add(name)

    async def restart(self) -> None:
        if self.watch and self.watch.has_stopped:
            raise SandboxLostError(await self._loss() or "the Docker engine was restarted")
        try:
            self._was_killed = self._was_killed or await self._was_ended_from_outside()
            if not self._was_killed:
                self._stopped_by_us = True
                await self._engine.call(lambda api: api.restart(self.handle, timeout=0))
                self.started = await self._engine.inspect(self.handle)
                self._stopped_by_us = False
                return
        except InfraError as error:
            if cause := await self._loss():
                raise SandboxLostError(cause) from error
            raise SandboxBrokenError(f"the sandbox can no longer start: {error}") from error
        raise SandboxLostError(await self._loss() or f"the container {self.handle} was stopped from outside")

    async def _was_ended_from_outside(self) -> bool:
        if self._stopped_by_us:
            return False
        deadline = anyio.current_time() + EXIT_SECONDS
        while True:
            state = (await self._engine.inspect(self.handle))["State"]
            if state["Paused"] or self._was_restarted(state):
                return True
            if not state["Running"] or anyio.current_time() > deadline:
                break
            await anyio.sleep(0.1)
        # Nothing inside can kill our init. A service's, or one that was restarted, may exit as it likes.
        has_our_init = not self.metadata.is_service and not self.channels.restarts
        if has_our_init and state["ExitCode"] == KILLED and not state["OOMKilled"]:
            return True
        return await self._engine.call(self._was_signalled)

    def _was_restarted(self, state: dict[str, Any]) -> bool:
        return bool(state["StartedAt"] != self.started["State"]["StartedAt"])

    def _was_signalled(self, api: "APIClient") -> bool:
        """Whether someone has asked the engine to kill or stop it since it started."""
        since = datetime.fromisoformat(self.started["State"]["StartedAt"]).timestamp()
        until = datetime.fromisoformat(api.info()["SystemTime"]).timestamp()
        kills = {"container": self.started["Id"], "event": "kill"}
        # As text, which the SDK passes on: it would round a time to whole seconds.
        period: dict[str, Any] = {"since": f"{since:.6f}", "until": f"{until:.6f}"}
        return bool(list(api.events(filters=kills, **period)))

    async def _loss(self) -> str | None:
        """The cause of a failure, if it lies outside the container."""
        # An engine that is shutting down still answers on the connections that it has.
        self._engine.reconnect()
        try:
            # A listing, unlike an inspection, does not wait for a container that is stuck.
            named = {"name": f"^/?{self.handle}$", "status": ["created", "running", "restarting", "exited"]}
            found = await self._engine.call(lambda api: api.containers(all=True, filters=named))
        except InfraError as error:
            return str(error)
        return None if found else f"the container {self.handle} has been removed"

    async def disk_space(self) -> DiskSpace | None:
        if self._has_process(pid := self.started["State"]["Pid"]):
            with suppress(OSError):  # Only root may look there.
                return usage.disk_space(f"/proc/{pid}/root")
        return await self._engine.disk_space() or await self._remote_disk_space()

    async def _remote_disk_space(self) -> DiskSpace | None:
        """Asks the container, whose `stat` may lie. So a full disk counts only if the engine finds it so."""
        try:
            reply = await self._call(None, "disk", seconds=ANSWER_SECONDS)
            block_size, blocks, free_blocks, inodes, free_inodes = map(int, reply.detail.split())
        except (SandboxBrokenError, SandboxFileError, ValueError):
            return None
        if block_size * free_blocks >= 2**20 and (free_inodes or not inodes):
            return DiskSpace(block_size * blocks, block_size * free_blocks)
        try:
            probe = pack({PROBE: bytes(2**20)})
            await self._engine.call(lambda api: api.put_archive(self.handle, "/", probe))
        except EngineRefusedError as error:
            if "no space left" in str(error).lower():
                return DiskSpace(block_size * blocks, 0)
        return None

    async def written_bytes(self) -> int:
        """By this container and its services, in their own layers and in their volumes."""
        layer = ((self.started.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir")
        if not (layer and os.access(layer, os.R_OK)):
            return await self._written_bytes_by_engine()
        total = await anyio.to_thread.run_sync(usage.bytes_changed, Path(layer), 0)
        for volume in self.volumes:
            folder = Path(volume["Source"])
            total += await anyio.to_thread.run_sync(usage.bytes_changed, folder, self._first_start_ns)
        for name in self.metadata.services:
            total += await (await self.service(name)).written_bytes() or 0
        return total

    async def _written_bytes_by_engine(self) -> int:
        handles = [self.handle, *map(self.service_handle, self.metadata.services)]
        named = {"name": [f"^/?{handle}$" for handle in handles]}
        # Counting files reads the whole image, and matters only once the disk may be out of inodes.
        space = await self.disk_space()
        counts_files = space is not None and space.free == 0

        def measure(api: "APIClient") -> int:
            total = 0
            names = set()
            for container in api.containers(all=True, size=True, filters=named):
                files = api.diff(container["Id"]) if counts_files else None
                total += max(container.get("SizeRw", 0), len(files or ()) * usage.FILE_BYTES)
                names |= {mount["Name"] for mount in _own_volumes(container)}
            if names:
                volumes = disk_usage(api, "volume")["Volumes"]
                total += sum(each["UsageData"]["Size"] for each in volumes if each["Name"] in names)
            return total

        return await self._engine.call(measure)

    async def cpu_use(self) -> CpuUse:
        if self._has_process(self.started["State"]["Pid"]):
            use = await self._cpu.read()
        else:
            stats = await self._engine.call(lambda api: api.stats(self.handle, stream=False, one_shot=True))
            threads = await self._engine.call(lambda api: api.top(self.handle, "-eLo pid,stat"))
            is_runnable = any(status[0] in "RD" for _, status in threads["Processes"] or ())
            use = CpuUse(stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9, is_runnable)
        cpus = self.started["HostConfig"]["CpuQuota"] / 100_000
        return CpuUse(use.seconds / cpus, use.is_runnable) if 0 < cpus < 1 else use

    def _has_process(self, pid: int) -> bool:
        """Of this machine's, so never with an engine elsewhere."""
        try:
            return self.started["Id"] in Path(f"/proc/{pid}/cgroup").read_text()
        except OSError:
            return False

    async def require_running(self) -> None:
        if not self.metadata.is_service:
            await super().require_running()
        elif not (await self._engine.inspect(self.handle))["State"]["Running"]:  # It may have no shell.
            raise SandboxBrokenError("the service has exited")

    async def start_relay(self) -> ByteStream:
        labels = {name: self.labels[name] for name in (HOME_LABEL, SERVER_LABEL, SANDBOX_LABEL)}
        try:
            return await door.start_relay(self._engine, self.handle, labels)
        except InfraError as error:
            if cause := await self._loss():
                raise SandboxLostError(cause) from error
            if self.metadata.is_service:  # It may have just exited.
                await self.require_running()
            raise

    async def set_network(self, network: Network) -> None:
        if not self.metadata.switches_network:
            raise InfraError("this sandbox was not started with `switches_network`")
        await self.route(network)

    async def route(self, network: Network) -> None:
        """Joins or leaves a network with a way out, which is this container's alone."""
        name = self.outer_network

        def switch(api: "APIClient") -> None:
            joined = api.inspect_container(self.handle)["NetworkSettings"]["Networks"]
            if network == "none" and name in joined:
                api.disconnect_container_from_network(self.handle, name)
                api.remove_network(name)
            elif network == "public" and name not in joined:
                if "none" in joined:
                    api.disconnect_container_from_network(self.handle, "none")
                create_network(api, name, self.labels, internal=False)
                api.connect_container_to_network(self.handle, name)

        await self._engine.call(switch)

    async def service(self, name: str) -> Sandbox:
        if name not in self.metadata.services:
            return await super().service(name)
        if name not in self._services:
            found = await take_over(self._engine, self.service_handle(name), self.labels[HOME_LABEL])
            self._services.setdefault(name, found)
        return self._services[name]

    async def remove(self) -> None:
        if self.first_shell:
            await self.first_shell.aclose()
        for service in self._services.values():
            await service.channels.close()
        if self._removed:
            return
        try:
            if self.metadata.services or (self.metadata.switches_network and not self.metadata.is_service):
                await remove_group(self._engine, self.handle)
            else:
                await remove_container(self._engine, self.handle)
            await remove_fork_images(self._engine, self.metadata.fork_images)
            self._removed = True
        except InfraError as error:
            if not self.metadata.is_service:
                self._engine.unremoved.add(self.handle)
            if not isinstance(error, EngineDownError):
                raise


def _own_volumes(container: dict[str, Any]) -> list[dict[str, Any]]:
    """Not those of a spec's `mounts`, which are shared and read-only."""
    return [mount for mount in container["Mounts"] if mount["Type"] == "volume" and mount["RW"]]


async def take_over(
    engine: Engine, name: str, home: str, *, must_run: bool = False, kind: type[Container] = Container
) -> Container:
    try:
        found = await engine.find(lambda api: api.inspect_container(name))
    except EngineDownError as error:
        raise SandboxLostError(str(error)) from error
    labels = (found and found["Config"]["Labels"]) or {}
    if not found or labels.get(HOME_LABEL) != home or METADATA_LABEL not in labels:
        raise SandboxLostError(f"the container {name} has been removed")
    if must_run and not found["State"]["Running"]:
        raise SandboxLostError(f"the container {name} stopped while no server was looking after it")
    container = kind(engine, name, labels)
    container.note_start(found)
    return container


async def remove_fork_images(engine: Engine, images: Sequence[str]) -> None:
    """The newest first. The engine keeps those that a container, or a later image, still needs."""
    for image in reversed(images):
        with suppress(InfraError):  # The next reaping tries again.
            # Pruning would go on to an untagged base image, which may be the user's.
            await engine.find(methodcaller("remove_image", image, noprune=True))


async def remove_group(engine: Engine, handle: str) -> None:
    """Removes a sandbox with its services and networks."""
    group = {"label": f"{SANDBOX_LABEL}={handle}"}
    for container in await engine.call(lambda api: api.containers(all=True, filters=group)):
        await remove_container(engine, container["Id"])
    for network in await engine.call(lambda api: api.networks(filters=group)):
        await engine.find(methodcaller("remove_network", network["Id"]))
