"""The images of one state folder, shared by its servers and by the providers that have no engine."""

import math
import os
import shutil
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection
from contextlib import AbstractContextManager, ExitStack, aclosing, asynccontextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, Progress, Tenant
from taskbay.sandboxes.docker.engine import Engine
from taskbay.sandboxes.docker.images import Images
from taskbay.sandboxes.files import digest, fingerprint
from taskbay.sandboxes.images.archive import open_archive
from taskbay.sandboxes.images.cache import Cache, ImageEvictedError
from taskbay.sandboxes.images.image import PackedImage, PackedLayer, StoredImage
from taskbay.sandboxes.images.owners import run_module

__all__ = ["ImageStore", "StoredImage"]

ResultT = TypeVar("ResultT")
MAX_SPARE_BYTES = 2 * 2**30
ROOM_WAIT_SECONDS = 300
ROOM_POLL_SECONDS = 0.25
PROGRESS_SECONDS = 1


class DiskFullError(InfraError):
    """Evicting and waiting made no room."""


class ImageStore:
    """Making one is free. Every failure is an `InfraError`.

    An image is kept from eviction while it is held, and while the `layers` of any
    `sandboxes/PROVIDER/live/HANDLE/sandbox.json` name it, so also after its server was killed.
    """

    def __init__(self, tenant: Tenant) -> None:
        self._cache = Cache(tenant.home.resolve() / "sandboxes" / "images")
        self._engine = Engine()
        self._engine_images = Images(self._engine, str(tenant.home))
        # Walking a root file system takes longer than a start, so each server does it once.
        self._folder_version = lru_cache(1024)(fingerprint)

    async def get(self, image: str | Build, progress: Progress | None = None) -> StoredImage:
        """`image` is a folder, a tar, a name in the local Docker engine or in a registry, or a build."""
        progress = progress or _ignore
        try:
            if isinstance(image, str) and os.path.isdir(image):
                return StoredImage(id=await self._path_version(image), layers=(Path(image).resolve(),))
            name = await self._name(image)
            if not (stored := self._cache.read(self._cache.name(name))):
                async with self._cache.turn(name):
                    stored = self._cache.read(self._cache.name(name)) or await self._fetch(
                        image, name, progress
                    )
        except OSError as error:
            raise InfraError(f"the image {_label(image)} cannot be stored: {error}") from error
        self._cache.touch(stored)
        return stored

    def hold(self, image: StoredImage) -> AbstractContextManager[None]:
        """Keeps it from eviction by any process. Raises `ImageEvictedError` if it has gone: see `use`."""
        return self._cache.hold(image)

    @asynccontextmanager
    async def use(self, image: str | Build, progress: Progress | None = None) -> AsyncIterator[StoredImage]:
        """`get` and `hold`, with no eviction in between."""
        with ExitStack() as stack:
            yield await self.held(stack, partial(self.get, image, progress))

    async def held(self, stack: ExitStack, obtain: Callable[[], Awaitable[StoredImage]]) -> StoredImage:
        """Holds what `obtain` gives until `stack` ends, asking again if it was evicted in between."""
        while True:
            image = await obtain()
            with suppress(ImageEvictedError):
                stack.enter_context(self.hold(image))
                return image

    async def with_layer(
        self, image: StoredImage, name: str, make: Callable[[Path], Awaitable[None]]
    ) -> StoredImage:
        """`image` with one more layer, made once for each `name` however many servers ask.

        `make` fills an empty folder, or renames another onto it. If the disk was full, it is called again.
        """
        key = digest(image.id, name)
        layer = self._cache.layer(key)
        result = image.model_copy(update={"id": key, "layers": (*image.layers, layer)})

        async def attempt(spare_bytes: int) -> None:
            async with self._cache.draft(result.layers) as draft:
                await make(made := _new_root(draft))
                await self._cache.add_layer(made, layer)

        try:
            if not self._cache.read(self._cache.record(key)):
                with self.hold(image):
                    async with self._cache.turn(key), self._cache.draft(result.layers) as draft:
                        if not layer.exists():
                            await self.with_room(attempt, own=result.layers)
                        self._cache.add_image(result, draft)
        except OSError as error:
            raise InfraError(f"a layer cannot be added to the image: {error}") from error
        self._cache.touch(result)
        self._cache.touch(image)  # Last, so that it is not evicted before what is made of it.
        return result

    async def has(self, image: str | Build) -> bool:
        """Whether `get` would need no download and no build."""
        if isinstance(image, Build):
            return self._cache.read(self._cache.name(await self._name(image))) is not None
        return os.path.exists(image) or await self._known_id(image) is not None

    async def image_id(self, image: str) -> str | None:
        """As `Provider.image_id`. It fetches nothing."""
        if os.path.exists(image):
            return await self._path_version(image)
        if "@sha256:" in image:
            return image.partition("@")[2]
        return await self._known_id(image)

    def size(self, image: StoredImage) -> int:
        """Bytes on the disk, shared layers included. A folder of the user's counts as nothing."""
        return self._cache.size(image.layers)

    async def trim(self, max_bytes: int) -> int:
        """Evicts the least recently used images that are not in use, down to `max_bytes`, and counts them."""
        return await self._cache.evict(lambda stored: stored - max_bytes)

    async def clean(self, *, dry_run: bool = False) -> int:
        """Removes every image that is not in use, and counts them."""
        return await self._cache.evict(lambda stored: math.inf, dry_run=dry_run)

    def close(self) -> None:
        self._engine.close()

    async def with_room(
        self,
        attempt: Callable[[int], Awaitable[ResultT]],
        *,
        needed: int = 0,
        own: Collection[Path] = (),
        progress: Progress | None = None,
    ) -> ResultT:
        """Calls `attempt` until the disk has room for it, evicting images or waiting for those in use.

        `attempt` is told how many bytes to leave for running sandboxes. `own` are the layers that it uses.
        """
        spare = min(shutil.disk_usage(self._cache.create()).total // 10, MAX_SPARE_BYTES)
        deadline = time.monotonic() + ROOM_WAIT_SECONDS
        await self._free(needed + spare)
        while True:
            free = self._cache.free_bytes()
            try:
                return await attempt(spare)
            except (OSError, InfraError) as error:
                if isinstance(error, DiskFullError) or "no space left on device" not in str(error).lower():
                    raise
            while True:
                others = await anyio.to_thread.run_sync(self._cache.layers_in_use) - set(own)
                await self._free(2 * max(free, spare))
                if self._cache.free_bytes() > free + spare // 10:
                    break
                if not others and spare:  # No one is left to spare room for.
                    spare = 0
                    break
                if not others or time.monotonic() > deadline:
                    raise DiskFullError(f"no space left on device for the image, in {self._cache.folder}")
                if progress:
                    progress("The disk is full: waiting for other images to be done with")
                    progress = None
                await anyio.sleep(ROOM_POLL_SECONDS)

    async def _free(self, wanted: int) -> None:
        if (lacking := wanted - self._cache.free_bytes()) > 0:
            await self._cache.evict(lambda stored: lacking)

    async def _path_version(self, image: str) -> str:
        if os.path.isdir(image):
            return await anyio.to_thread.run_sync(self._folder_version, Path(image).resolve())
        return fingerprint(Path(image))

    async def _known_id(self, reference: str) -> str | None:
        if stored := self._cache.read(self._cache.name(reference)):
            return stored.id
        with suppress(InfraError):
            if found := await self._engine_images.find(reference):
                return found.id
        return None

    async def _name(self, image: str | Build) -> str:
        """What it is stored under. A pulled tag is not looked up again; all else follows its content."""
        if isinstance(image, Build):
            return await anyio.to_thread.run_sync(self._engine_images._tag, image)
        if os.path.isfile(image):
            return await self._path_version(image)
        if os.path.isabs(image):
            raise InfraError(f"the image {image} does not exist")
        if self._cache.name(image).exists():
            return image
        return await self._known_id(image) or image

    async def _fetch(self, image: str | Build, name: str, progress: Progress) -> StoredImage:
        note = f"Unpacking {_label(image)}"
        if isinstance(image, str) and os.path.isfile(image):
            async with open_archive(Path(image)) as packed:
                return await self._add(packed, name, note, progress)
        found = await self._engine_images.obtain(image, progress)
        async with self._cache.draft() as draft:
            archive = await anyio.to_thread.run_sync(self._engine_images.save, found.id, draft / "image.tar")
            async with open_archive(archive) as packed:
                return await self._add(packed, name, note, progress)

    async def _add(self, packed: PackedImage, name: str, note: str, progress: Progress) -> StoredImage:
        # A layer has one place for all images, unless what it unpacks to depends on the layers below.
        keys = [layer.key for layer in packed.layers]
        places = [
            (self._cache.layer(key), self._cache.layer(digest(keys[: position + 1])))
            for position, key in enumerate(keys)
        ]
        own = [place for pair in places for place in pair]
        missing = [layer for layer, pair in zip(packed.layers, places, strict=True) if not _stored(pair)]
        meter = _Meter(note, sum(layer.size for layer in missing), progress)
        stack: list[Path] = []
        async with self._cache.draft(own) as draft:
            for layer, pair in zip(packed.layers, places, strict=True):
                async with self._cache.turn(f"layer {layer.key}"):
                    if not _stored(pair):
                        attempt = partial(self._unpack, layer, pair, stack, meter)
                        try:
                            await self.with_room(attempt, needed=layer.size, own=own, progress=progress)
                        except InfraError as error:
                            raise type(error)(f"{note} failed: {error}") from error
                # An overlay takes no folder twice, and the upper of the two hides all of the lower.
                stack = [lower for lower in stack if lower not in pair[:1]] + _stored(pair)[:1]
            if not stack:
                raise InfraError(f"{note} failed: it has no files")
            image = packed.settings.model_copy(update={"layers": tuple(stack)})
            self._cache.add_image(image, draft, name)
        return image

    async def _unpack(
        self, layer: PackedLayer, places: tuple[Path, Path], lower: list[Path], meter: "_Meter", spare: int
    ) -> None:
        async with self._cache.draft() as draft:
            made, feed = _new_root(draft), meter.count(layer.read())
            output = await run_module(f"{__package__}.unpack", made, spare, *reversed(lower), feed=feed)
            found, uses_lower = output.split()[-2:]
            if ":" in layer.key and found != layer.key:
                raise InfraError(f"the layer {layer.key} has the digest {found}")
            await self._cache.add_layer(made, places[1] if uses_lower == "True" else places[0])


class _Meter:
    def __init__(self, note: str, total: int, progress: Progress) -> None:
        self._note, self._total, self._progress = note, total, progress
        self._done = 0
        self._told_at = -math.inf

    async def count(self, chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        async with aclosing(chunks):
            async for chunk in chunks:
                self._done = min(self._done + len(chunk), self._total)
                if time.monotonic() - self._told_at >= PROGRESS_SECONDS:
                    self._told_at = time.monotonic()
                    self._progress(f"{self._note}: {self._done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB")
                yield chunk


def _stored(places: tuple[Path, Path]) -> list[Path]:
    return [place for place in places if place.exists()]


def _new_root(draft: Path) -> Path:
    root = draft / "layer" / "root"
    root.mkdir(parents=True)
    root.chmod(0o755)
    return root


def _label(image: str | Build) -> str:
    return image if isinstance(image, str) else str(image.context / image.dockerfile)


def _ignore(note: str) -> None:
    pass
