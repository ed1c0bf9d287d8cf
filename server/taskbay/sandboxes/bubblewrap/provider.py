"""The bubblewrap provider: finds an image's root folder, and whether it can be shared copy-on-write."""

import os
import posixpath
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.base import SandboxSpec, Tenant
from taskbay.sandboxes.bubblewrap.rootfs import ImageConfig, unpack_image
from taskbay.sandboxes.bubblewrap.sandbox import ISOLATION, BubblewrapSandbox, program
from taskbay.sandboxes.docker.engine import Engine
from taskbay.sandboxes.docker.images import Images, Progress
from taskbay.sandboxes.files import digest, fingerprint, publish, remove_tree
from taskbay.sandboxes.folders import FolderProvider, FolderSandbox, Record

if TYPE_CHECKING:
    from docker import APIClient

DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


class BubblewrapProvider(FolderProvider):
    name = "bubblewrap"
    rank = 10

    def __init__(self, tenant: Tenant) -> None:
        super().__init__(tenant)
        self._engine = Engine()
        self._images = Images(self._engine, str(tenant.home))
        self._works = False
        self._overlays: bool | None = None
        self._folder_version = lru_cache(1024)(fingerprint)
        self._unpacking: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    def sandbox(self, folder: Path, record: Record) -> FolderSandbox:
        return BubblewrapSandbox(folder, record, record.workdir or "/", self.threads)

    async def obstacle(self, spec: SandboxSpec | None = None) -> str | None:
        try:
            if not self._works and (fault := await anyio.to_thread.run_sync(_probe)):
                return f"bubblewrap cannot run here ({fault}): it needs unprivileged user namespaces"
        except InfraError as error:
            return str(error)
        self._works = True
        if spec and isinstance(spec.image, str) and (obstacle := await self._image_obstacle(spec.image)):
            return obstacle
        return await super().obstacle(spec)

    async def _image_obstacle(self, image: str) -> str | None:
        if os.path.isdir(image):
            if any(os.path.lexists(os.path.join(image, shell)) for shell in ("bin/sh", "usr/bin/sh")):
                return None
            return f"the folder {image} is not a root file system, as it has no /bin/sh: try --sandbox local"
        if os.path.isfile(image):
            return None
        if os.path.isabs(image):
            return f"the image {image} does not exist"
        try:
            await self._engine.call(lambda api: api.ping())
        except InfraError:
            return (
                f"with no Docker engine, bubblewrap cannot fetch {image!r}: "
                "give its root folder, or a `docker save` or OCI archive, with --image REF=PATH"
            )
        return None

    async def has_image(self, image: str) -> bool:
        try:
            return os.path.exists(image) or await self._images.find(image) is not None
        except InfraError:
            return False

    async def image_id(self, image: str) -> str | None:
        return await super().image_id(image) or await self._images.content_id(image)

    async def describe(self, spec: SandboxSpec, progress: Progress | None) -> Record:
        root, config = await self._root(str(spec.image), progress)
        if self._overlays is None:
            self._overlays = await anyio.to_thread.run_sync(_can_overlay, self.subfolder("probes"))
        return Record(
            server=self.tenant.server,
            workdir=posixpath.join(config.workdir, spec.workdir) if spec.workdir else config.workdir,
            entrypoint=config.entrypoint,
            env=DEFAULT_ENV | config.env | spec.env,
            public=spec.network == "public",
            layers=(root,),
            # Another user's files could be seen through an overlay, but not changed.
            overlay=self._overlays and root.stat().st_uid == os.geteuid(),
        )

    def version(self, image: Path) -> str:
        """Walking a root file system takes longer than a start, so each server does it once."""
        return self._folder_version(image) if image.is_dir() else fingerprint(image)

    async def close(self) -> None:
        self._engine.close()

    async def _root(self, image: str, progress: Progress | None) -> tuple[Path, ImageConfig]:
        if os.path.isdir(image):
            return Path(image).resolve(), ImageConfig()
        if os.path.isfile(image):
            return await self._unpacked(image, fingerprint(Path(image)), lambda _: Path(image), progress)
        found = await self._images.obtain(image, progress)

        def save(draft: Path) -> Path:
            return self._engine.call_here(lambda api: _save(api, found.id, draft / "image.tar"))

        return await self._unpacked(image, found.id, save, progress)

    async def _unpacked(
        self, image: str, version: str, archive: Callable[[Path], Path], progress: Progress | None
    ) -> tuple[Path, ImageConfig]:
        folder = self.subfolder("images") / digest(version)

        def unpack() -> None:
            draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
            try:
                (draft / "image").mkdir()
                config = unpack_image(archive(draft), draft / "image" / "root")
                (draft / "image" / "config.json").write_text(config.model_dump_json())
                publish(draft / "image", folder)
            finally:
                remove_tree(draft)

        async with self._unpacking[version]:
            if not folder.exists():
                if progress:
                    progress(f"Unpacking {image}")
                await anyio.to_thread.run_sync(unpack, limiter=self.threads)
        return folder / "root", ImageConfig.model_validate_json((folder / "config.json").read_bytes())


def _save(api: "APIClient", image: str, path: Path) -> Path:
    with path.open("wb") as file:
        file.writelines(api.get_image(image))
    return path


def _probe(*options: str | Path) -> str | None:
    """What bubblewrap says if it cannot run a trivial sandbox."""
    mounts = ["--ro-bind", "/", "/", "--proc", "/proc"]
    command = [program(), *ISOLATION, *mounts, *options, "/bin/sh", "-c", ":"]
    tried = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    return (tried.stderr.strip() or f"exit code {tried.returncode}") if tried.returncode else None


def _can_overlay(parent: Path) -> bool:
    """It depends on bubblewrap's version, on the kernel and on the state folder's file system."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        lower, upper, work = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(3))
        return _probe("--overlay-src", lower, "--overlay", upper, work, "/tmp") is None
    finally:
        remove_tree(folder)
