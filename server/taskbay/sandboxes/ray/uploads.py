"""Copies the server's files that a spec names to a node, once. No file system is shared."""

import os
import secrets
import tarfile
import tempfile
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

import anyio
from anyio.to_thread import run_sync

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, Mount, SandboxSpec
from taskbay.sandboxes.files import digest, draft_folder, fingerprint, publish, remove_tree

PIECE_BYTES = 8 * 2**20
CallCache = Callable[..., Awaitable[Any]]
"""Calls a method of one node's `UploadCache`, by name."""


def is_server_path(image: str | Build) -> bool:
    """Whether an image is a path that the server has. One that it lacks is looked for on the nodes."""
    return isinstance(image, str) and image.startswith(("/", ".")) and os.path.exists(image)


class Uploader:
    """The server's side."""

    def __init__(self) -> None:
        # Walking a root file system takes longer than a start, so each server does it once.
        self.image_version = lru_cache(1024)(fingerprint)
        self._sending: WeakValueDictionary[tuple[str, str], anyio.Lock] = WeakValueDictionary()

    async def upload(self, spec: SandboxSpec, node: str, call: CallCache) -> SandboxSpec:
        """Gives the spec with the node's own paths."""
        image = spec.image
        if isinstance(image, Build):
            context, recipe = image.context.resolve(), (image.context / image.dockerfile).resolve()
            if recipe.is_relative_to(context):
                recipe = recipe.relative_to(context)
            else:
                recipe = await self._copy(recipe, fingerprint, node, call)
            context = await self._copy(context, fingerprint, node, call)
            image = image.model_copy(update={"context": context, "dockerfile": str(recipe)})
        elif is_server_path(image):
            image = str(await self._copy(Path(image).resolve(), self.image_version, node, call))
        services = [
            side.model_copy(update={"spec": await self.upload(side.spec, node, call)})
            for side in spec.services
        ]
        mounts = [await self._upload_mount(mount, node, call) for mount in spec.mounts]
        return spec.model_copy(update={"image": image, "services": tuple(services), "mounts": tuple(mounts)})

    async def _upload_mount(self, mount: Mount, node: str, call: CallCache) -> Mount:
        copy = await self._copy(mount.source.resolve(), lambda _: digest("mount", mount.key), node, call)
        return mount.model_copy(update={"source": copy})

    async def _copy(self, path: Path, version: Callable[[Path], str], node: str, call: CallCache) -> Path:
        try:
            key = await run_sync(version, path)
            async with self._sending.setdefault((node, key), anyio.Lock()):
                copy: Path = await call("find", key) or await _send(path, key, call)
                return copy
        except OSError as error:
            raise InfraError(f"{path} cannot be copied to the Ray node {node}: {error}") from error


async def _send(path: Path, key: str, call: CallCache) -> Any:
    draft = f"draft-{secrets.token_hex(8)}"
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            add = partial(archive.add, filter=lambda entry: None if entry.isdev() else entry)
            await run_sync(add, path, path.name or "root")
        file.seek(0)
        while piece := await run_sync(file.read, PIECE_BYTES):
            await call("append", draft, piece)
    return await call("finish", draft, key)


class UploadCache:
    """A node's side. Each upload is a folder that holds one file or folder, under the name that it had."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._drafts: dict[str, IO[bytes]] = {}
        """Files with no name, so that one that is never finished goes with this process."""

    async def find(self, key: str) -> Path | None:
        return next(self._folder.glob(f"{key}/*"), None)

    async def append(self, draft: str, data: bytes) -> None:
        # Only we may enter: an image can hold set-uid files.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if draft not in self._drafts:
            self._drafts[draft] = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        await run_sync(self._drafts[draft].write, data)

    async def finish(self, draft: str, key: str) -> Path:
        return await run_sync(self._unpack, draft, key)

    def _unpack(self, draft: str, key: str) -> Path:
        with self._drafts.pop(draft) as packed, draft_folder(self._folder) as unpacked:
            packed.seek(0)
            try:
                with tarfile.open(fileobj=packed) as archive:
                    # The server packed it, and an image needs its modes and absolute links as they are.
                    # Python before 3.11.4, such as Debian 12's, takes no `filter` argument.
                    archive.extraction_filter = lambda entry, _: entry
                    archive.extractall(unpacked)
            except tarfile.TarError as error:
                raise InfraError(f"its copy arrived damaged: {error}") from error
            publish(unpacked, self._folder / key)
        return next((self._folder / key).iterdir())

    def clear(self, dry_run: bool) -> int:
        count = len(list(self._folder.glob("*")))
        if not dry_run:
            remove_tree(self._folder)
        return count
