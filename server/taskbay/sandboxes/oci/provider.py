"""The `oci` provider: what this machine can enforce, images and their set-up, starts and clearing up."""

import logging
import os
import posixpath
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

import anyio
from pydantic import ValidationError

from taskbay.model import InfraError
from taskbay.sandboxes.base import (
    Build,
    Feature,
    Progress,
    Provider,
    Sandbox,
    SandboxLostError,
    SandboxSpec,
    Tenant,
)
from taskbay.sandboxes.files import allow_many_files, digest, tells_of_full_disk
from taskbay.sandboxes.folders import RECORD
from taskbay.sandboxes.images.store import ImageStore, StoredImage
from taskbay.sandboxes.oci import cgroups, machine, network, programs
from taskbay.sandboxes.oci.config import Record
from taskbay.sandboxes.oci.sandbox import OciSandbox
from taskbay.sandboxes.oci.snapshots import Snapshots
from taskbay.sandboxes.oci.users import image_user

log = logging.getLogger(__name__)

HOST_FOLDERS = ("/usr", "/bin", "/lib", "/lib64")
RETRY_SECONDS = 10
# A sandbox's folder is without its record for only a moment, unless its server was killed just then.
ABANDONED_SECONDS = 60
COPY_READABLE = """
cp -R -d --preserve=mode,timestamps --reflink=auto "$0/." "$1" 2>&1 | grep -v ': Permission denied$'
chmod 755 "$1"
"""


class OciProvider(Provider):
    name = "oci"
    rank = 15
    is_fast = True

    def __init__(self, tenant: Tenant) -> None:
        super().__init__(tenant)
        self._images = ImageStore(tenant)
        self._trying = anyio.Lock()
        self._proven: Record | None = None
        """The record of a trial sandbox that worked, with the limits that this machine can enforce."""
        self._extras: dict[str, bool] = {}
        """Whether that trial also works with a disk of its own, or with a network."""
        self._has_told_of_network = False
        self._fault = ""
        self._retry_at = 0.0

    @property
    def features(self) -> list[Feature]:  # type: ignore[override]
        found: list[Feature] = ["builds", "users", "restrictions", "forks", "doors", "mounts"]
        if not network.lack():
            found.append("network")
        if not self._proven or self._proven.has_cgroups:
            found.append("limits")
        return found

    @property
    def root(self) -> Path:
        return self.tenant.home.resolve() / "sandboxes" / "oci"

    async def obstacle(self, spec: SandboxSpec | None = None) -> str | None:
        try:
            proven = await self._prove()
        except InfraError as error:
            return str(error)
        if spec is None:
            return None
        if not proven.has_cgroups and (spec.cpus is not None or spec.memory_mb is not None):
            return (
                "the oci sandbox cannot limit CPU or memory here, as this user has no cgroup with those "
                "controllers: run taskbay as root, or under `systemd-run --user --scope -p Delegate=yes`"
            )
        obstacle = self._network_obstacle(spec) or await self._image_obstacle(spec.image)
        return obstacle or await super().obstacle(spec)

    async def has_image(self, image: str) -> bool:
        return await self._images.has(image)

    async def image_id(self, image: str) -> str | None:
        return await self._images.image_id(image)

    async def prepare(self, spec: SandboxSpec, progress: Progress | None = None) -> None:
        async with self._prepared(spec, progress):
            pass

    async def start(self, spec: SandboxSpec, progress: Progress | None = None) -> Sandbox:
        async def attempt() -> Sandbox:
            async with self._prepared(spec, progress) as image:
                return await self._start(await self._describe(spec, image))

        return await self._images.with_waits(attempt, progress)

    async def attach(self, handle: str) -> Sandbox:
        if not handle.isalnum() or not (sandbox := _recorded(self.root / "live" / handle)):
            raise SandboxLostError(f"the sandbox {handle} is gone")
        await sandbox.check_alive()
        return sandbox

    async def reap(self, is_wanted: Callable[[str, str], bool]) -> int:
        unwanted = []
        for folder in list(self.root.glob("live/*")):
            if sandbox := _recorded(folder):
                if not is_wanted(sandbox.record.server, sandbox.handle):
                    unwanted.append(sandbox)
            elif _is_abandoned(folder):
                await programs.remove(folder)
        # All die together, as the kernel takes longer to end each than we take to remove it.
        for sandbox in unwanted:
            sandbox.holder.kill()
        for sandbox in unwanted:
            await sandbox.close()
        if unwanted:
            await Snapshots(self.root / "forks").sweep(lambda user: (self.root / "live" / user).exists())
        return len(unwanted)

    async def trim_cache(self, max_bytes: int) -> None:
        await self._images.trim(max_bytes)

    async def clean(self, *, dry_run: bool = False) -> int:
        return await self._images.clean(dry_run=dry_run)

    async def count_shared(self) -> int:
        return await self._images.clean(dry_run=True)

    async def close(self) -> None:
        self._images.close()

    @property
    def _may_share_network(self) -> bool:
        """`auto` would otherwise refuse what it runs on bubblewrap, which always shares it."""
        return network.may_share_hosts(default=self.is_automatic)

    def _network_obstacle(self, spec: SandboxSpec) -> str | None:
        is_public = spec.network == "public" or (spec.setup and spec.setup_network == "public")
        if not (is_public or spec.switches_network) or not (lack := network.lack()):
            return None
        if spec.switches_network:
            return f"the oci sandbox needs {lack} for a network that changes"
        if self._may_share_network:
            return None
        return (
            f"the oci sandbox needs {lack} for a public network. With {network.SHARE_VARIABLE}=1 it uses the "
            "host's own instead, where it can reach whatever listens on the host's loopback"
        )

    async def _shares_network(self, spec: SandboxSpec) -> bool:
        if spec.network != "public" or spec.switches_network or not self._may_share_network:
            return False
        lack = network.lack()
        if not lack and await self._works_with("public", True):
            return False
        if not self._has_told_of_network:
            self._has_told_of_network = True
            log.warning(
                "Sandboxes with a public network share the host's, and can reach whatever listens on its "
                "loopback. A network of their own needs %s.",
                lack or "a `slirp4netns` that works here",
            )
        return True

    async def _image_obstacle(self, image: str | Build) -> str | None:
        if isinstance(image, Build) or not os.path.isdir(image):
            return await self._images.obstacle(image)
        if any(os.path.lexists(os.path.join(image, shell)) for shell in ("bin/sh", "usr/bin/sh")):
            return None
        return f"the folder {image} is not a root file system, as it has no /bin/sh: try --sandbox local"

    async def _prove(self) -> Record:
        async with self._trying:
            if not self._proven and time.monotonic() >= self._retry_at:
                try:
                    self._proven = await self._try_machine()
                except InfraError as error:
                    self._fault, self._retry_at = str(error), time.monotonic() + RETRY_SECONDS
        if not self._proven:
            raise InfraError(self._fault)
        return self._proven

    async def _try_machine(self) -> Record:
        """Starts a container of the host's own programs, asking for less each time until one works.

        It has no disk of its own, as a set-up has none: the state folder itself must hold an overlay.
        """
        if lacks := machine.lacks():
            raise InfraError(f"the oci sandbox needs {', and '.join(lacks)}")
        allow_many_files()
        plain = Record(
            server=self.tenant.server,
            runtime=str(machine.runtime()),
            layers=(),
            cgroup_parents=cgroups.parents(),
            host_folders=tuple(filter(os.path.exists, HOST_FOLDERS)),
        )
        limited = plain.model_copy(update={"cpus": 1, "memory_mb": 256})
        if not programs.is_rootless():
            # Root needs cgroups in any case: nothing else keeps a container from the machine's devices.
            trials = [limited]
        else:
            trials = [limited] if cgroups.are_writable() else []
            trials.append(plain.model_copy(update={"has_cgroups": False}))
        for trial in trials:
            try:
                await (await self._start(trial)).close()
                return trial
            except InfraError as error:
                cause = " ".join(str(error).split())
        raise InfraError(f"the oci sandbox cannot run here ({cause}): it needs {machine.privileges()}")

    async def _works_with(self, field: str, value: object) -> bool:
        """Whether the trial sandbox also starts with that in its record. Each field is tried once."""
        trial = (await self._prove()).model_copy(update={field: value})
        async with self._trying:
            if field not in self._extras:
                try:
                    await (await self._start(trial)).close()
                    self._extras[field] = True
                except InfraError as error:
                    if tells_of_full_disk(error):  # That may pass.
                        raise
                    self._extras[field] = False
        return self._extras[field]

    @asynccontextmanager
    async def _prepared(self, spec: SandboxSpec, progress: Progress | None) -> AsyncIterator[StoredImage]:
        """The spec's image with its set-up, which is not evicted meanwhile."""
        if obstacle := await self.obstacle(spec):
            raise InfraError(obstacle)
        with ExitStack() as stack:
            image = await self._images.held(stack, partial(self._images.get, spec.image, progress))
            if programs.is_rootless() and image.layers[0].stat().st_uid != os.geteuid():
                # Another user's files could be seen through an overlay, but not changed.
                empty, copy = image.model_copy(update={"layers": ()}), partial(_copy, image.layers[0])
                image = await self._images.held(stack, partial(self._images.with_layer, empty, "copy", copy))
            if spec.setup:
                name = digest("oci", spec.setup, spec.workdir, spec.user, spec.env, spec.setup_network)
                make = partial(self._set_up, spec, spec.setup, image, progress)
                image = await self._images.held(stack, partial(self._images.with_layer, image, name, make))
            yield image

    async def _set_up(
        self, spec: SandboxSpec, setup: str, image: StoredImage, progress: Progress | None, layer: Path
    ) -> None:
        if progress:
            progress("Setting up the image")
        # With no restrictions, and no disk of its own.
        kept = spec.model_dump(include={"workdir", "user", "env", "cpus", "memory_mb", "max_processes"})
        bare = SandboxSpec(image=spec.image, network=spec.setup_network, **kept)
        sandbox = await self._start(await self._describe(bare, image))
        try:
            await sandbox.set_up(setup)
            await sandbox.keep_changes(layer)
        finally:
            await sandbox.close()

    async def _describe(self, spec: SandboxSpec, image: StoredImage) -> Record:
        proven = await self._prove()
        has_disk = spec.disk_mb and not programs.is_rootless() and await self._works_with("disk_mb", 16)
        return Record(
            server=self.tenant.server,
            runtime=proven.runtime,
            layers=image.layers,
            entrypoint=image.entrypoint,
            workdir=posixpath.join(image.workdir, spec.workdir) if spec.workdir else image.workdir,
            user=image_user(spec.user or image.user, image.layers),
            env=image.env | spec.env,
            cpus=spec.cpus,
            memory_mb=spec.memory_mb,
            max_processes=spec.max_processes,
            # With no disk of its own, the limit is kept by whoever watches `written_bytes`.
            disk_mb=spec.disk_mb if has_disk else None,
            cap_drop=tuple(name.upper().removeprefix("CAP_") for name in spec.cap_drop),
            no_new_privileges=spec.no_new_privileges,
            writable=_outermost(spec.writable) if spec.read_only else None,
            tmpfs=spec.tmpfs,
            mounts=spec.mounts,
            public=spec.network == "public",
            switches_network=spec.switches_network,
            shares_network=await self._shares_network(spec),
            has_cgroups=proven.has_cgroups,
            cgroup_parents=proven.cgroup_parents,
        )

    async def _start(self, record: Record) -> OciSandbox:
        try:
            # Only we may enter it: sandboxes can leave set-uid files.
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.root / "live").mkdir(exist_ok=True)
        except OSError as error:
            raise InfraError(f"{self.root} cannot be made: {error.strerror}") from error
        return await OciSandbox.start(self.root / "live", record)


def _outermost(folders: tuple[str, ...]) -> tuple[str, ...]:
    paths = {PurePosixPath(posixpath.normpath("/" + folder.lstrip("/"))) for folder in folders}
    return tuple(sorted(str(path) for path in paths if paths.isdisjoint(path.parents)))


async def _copy(folder: Path, layer: Path) -> None:
    _, faults = await programs.call(["/bin/sh", "-c", COPY_READABLE, folder, layer])
    if faults:
        raise InfraError(f"the image {folder} cannot be copied: {faults[:500]}")


def _recorded(folder: Path) -> OciSandbox | None:
    try:
        return OciSandbox(folder, Record.model_validate_json((folder / RECORD).read_bytes()))
    except (OSError, ValidationError):
        return None


def _is_abandoned(folder: Path) -> bool:
    with suppress(OSError):
        return not (folder / RECORD).exists() and time.time() - folder.stat().st_mtime > ABANDONED_SECONDS
    return False
