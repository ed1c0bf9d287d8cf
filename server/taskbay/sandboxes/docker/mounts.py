"""A spec's mounts as volumes, each filled once through the API: the engine may not see our files."""

import secrets
import tarfile
import tempfile
from contextlib import suppress
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from filelock import AsyncFileLock

from taskbay.model import InfraError
from taskbay.sandboxes.base import Mount
from taskbay.sandboxes.docker.cache import HOME_LABEL
from taskbay.sandboxes.docker.container import SANDBOX_LABEL
from taskbay.sandboxes.docker.engine import Engine, EngineRefusedError
from taskbay.sandboxes.files import digest

if TYPE_CHECKING:
    from docker import APIClient

# Its value names the note in the state folder which says that this very volume was filled to the end.
NOTE_LABEL = "taskbay.mount"


def volume_name(home: str, mount: Mount) -> str:
    return f"taskbay-mount-{digest(home, mount.key)}"


def volume_config(home: str, mount: Mount) -> dict[str, Any]:
    place = {"Source": volume_name(home, mount), "Target": mount.target}
    return {"Type": "volume", **place, "ReadOnly": True, "VolumeOptions": {"NoCopy": True}}


class MountVolumes:
    def __init__(self, engine: Engine, labels: dict[str, str]) -> None:
        self._engine = engine
        self._labels = labels
        self._home = labels[HOME_LABEL]
        self._notes = Path(self._home, "docker", "mounts")
        self._filling = anyio.Lock()

    async def provide(self, mount: Mount, image: str) -> None:
        """`image` is any that the engine has."""
        name = volume_name(self._home, mount)
        if await self._is_filled(name):
            return
        try:
            self._notes.mkdir(parents=True, exist_ok=True)
            async with self._filling, AsyncFileLock(self._notes / "lock"):
                if not await self._is_filled(name):
                    with tempfile.TemporaryFile(dir=self._notes) as archive:
                        await anyio.to_thread.run_sync(_pack, mount.source, archive)
                        note = await self._engine.call_slow(partial(self._fill, mount, image, archive))
                    (self._notes / note).touch()
        except (OSError, EngineRefusedError) as error:
            raise InfraError(f"{mount.source} cannot be copied to the Docker engine: {error}") from error

    async def clean(self, dry_run: bool) -> int:
        unused = {"label": [f"{HOME_LABEL}={self._home}", NOTE_LABEL], "dangling": True}
        volumes = (await self._engine.call(lambda api: api.volumes(unused)))["Volumes"] or []
        for volume in [] if dry_run else volumes:
            with suppress(EngineRefusedError):  # A sandbox has just taken it.
                await self._engine.call(methodcaller("remove_volume", volume["Name"]))
                (self._notes / volume["Labels"][NOTE_LABEL]).unlink(missing_ok=True)
        return len(volumes)

    async def _is_filled(self, name: str) -> bool:
        volume = await self._engine.find(lambda api: api.inspect_volume(name)) or {}
        note = (volume.get("Labels") or {}).get(NOTE_LABEL)
        return note is not None and (self._notes / note).exists()

    def _fill(self, mount: Mount, image: str, archive: Any, api: "APIClient") -> str:
        """Through a container that never runs. Gives the name of the note to leave."""
        name, note = volume_name(self._home, mount), secrets.token_hex(16)
        # A server that died here has left these, half filled.
        for container in api.containers(all=True, filters={"volume": name, "status": "created"}):
            api.remove_container(container["Id"], v=True)
        if api.volumes({"name": name})["Volumes"]:
            api.remove_volume(name)
        api.create_volume(name, labels={HOME_LABEL: self._home, NOTE_LABEL: note})
        host = {"Mounts": [volume_config(self._home, mount) | {"ReadOnly": False}], "NetworkMode": "none"}
        labels = self._labels | {SANDBOX_LABEL: f"{name}-filler"}
        config = {"Image": image, "Cmd": ["true"], "Labels": labels, "HostConfig": host}
        filler = api.create_container_from_config(config)["Id"]
        try:
            api.put_archive(filler, mount.target, archive)
        finally:
            api.remove_container(filler, v=True)
        return note


def _pack(folder: Path, file: Any) -> None:
    def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid = entry.gid = 0
        entry.mode &= 0o777
        return entry

    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(folder.resolve(), ".", filter=owned_by_root)
    file.seek(0)
