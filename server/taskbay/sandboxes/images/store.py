"""The images of one state folder, shared by its servers and by the providers that have no engine."""

import math
import os
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, Progress, Tenant
from taskbay.sandboxes.docker.dockerfile import Dockerfile
from taskbay.sandboxes.docker.engine import Engine
from taskbay.sandboxes.docker.images import Images
from taskbay.sandboxes.files import digest, fingerprint
from taskbay.sandboxes.images import registry
from taskbay.sandboxes.images.archive import open_archive
from taskbay.sandboxes.images.buildah import build_with_buildah
from taskbay.sandboxes.images.cache import Cache, ImageEvictedError
from taskbay.sandboxes.images.image import StoredImage
from taskbay.sandboxes.images.layers import Unpacking
from taskbay.sandboxes.images.room import with_evictions, with_waits

__all__ = ["ImageStore", "StoredImage"]

ResultT = TypeVar("ResultT")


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

    async def obstacle(self, image: str | Build) -> str | None:
        """Why nothing here can fetch or build it. It asks no registry."""
        if isinstance(image, Build):
            if shutil.which("buildah") or await self._has_engine() or await self.has(image):
                return None
            return f"nothing here can build {_label(image)}: install the package `buildah`"
        if os.path.exists(image) or self._cache.name(image).exists():
            return None
        if os.path.isabs(image):
            return f"the image {image} does not exist"
        if shutil.which("skopeo") or await self._has_engine():
            return None
        return (
            f"nothing here can fetch {image!r}: install the package `skopeo`, "
            "or give its root folder, or a `docker save` or OCI archive, with --image REF=PATH"
        )

    async def get(self, image: str | Build, progress: Progress | None = None) -> StoredImage:
        """`image` is a folder, a tar, a name in the local Docker engine or in a registry, or a build."""
        try:
            if isinstance(image, str) and os.path.isdir(image):
                return StoredImage(id=await self._path_version(image), layers=(Path(image).resolve(),))
            name = await self._name(image)
            if not (stored := self._named(name)):
                fetch = partial(self._fetch, image, name, progress or _ignore)
                async with self._cache.turn(name):
                    stored = self._named(name) or await with_waits(self._cache, fetch, progress)
        except OSError as error:
            raise InfraError(f"the image {_label(image)} cannot be stored: {error}") from error
        self._cache.touch(stored)
        return stored

    def hold(self, image: StoredImage) -> AbstractContextManager[None]:
        """Keeps it from eviction by any process. Raises `ImageEvictedError` if it has gone: see `held`."""
        return self._cache.hold(image)

    async def held(self, stack: ExitStack, obtain: Callable[[], Awaitable[StoredImage]]) -> StoredImage:
        """Holds what `obtain` gives until `stack` ends, asking again if it was evicted in between."""
        while True:
            image = await obtain()
            with suppress(ImageEvictedError):
                stack.enter_context(self.hold(image))
                return image

    @asynccontextmanager
    async def use(self, image: str | Build, progress: Progress | None = None) -> AsyncIterator[StoredImage]:
        """`get` and `hold`, with no eviction in between."""
        with ExitStack() as stack:
            yield await self.held(stack, partial(self.get, image, progress))

    async def with_layer(
        self, image: StoredImage, name: str, make: Callable[[Path], Awaitable[None]]
    ) -> StoredImage:
        """`image` with one more layer, made once for each `name` however many servers ask.

        `make` fills an empty folder, or renames another onto it. If the disk was full, it is called again.
        """
        cache, key = self._cache, digest(image.id, name)
        layer = cache.layer(key)
        result = image.model_copy(update={"id": key, "layers": (*image.layers, layer)})

        async def attempt(spare_bytes: int) -> None:
            async with cache.new_layer() as made:
                await make(made)
                await cache.add_layer(made, layer, image.layers)

        try:
            if not cache.read(cache.record(key)):
                with self.hold(image):
                    async with cache.turn(key):
                        if not cache.read(cache.record(key)):
                            async with cache.draft(result.layers) as draft:
                                await with_waits(
                                    cache, partial(with_evictions, cache, attempt, own=result.layers)
                                )
                                cache.add_image(result, draft)
        except OSError as error:
            raise InfraError(f"a layer cannot be added to the image: {error}") from error
        cache.touch(result)
        cache.touch(image)  # Last, so that it is not evicted before what is made of it.
        return result

    async def with_room_to_copy(self, image: StoredImage, copy: Callable[[], Awaitable[ResultT]]) -> ResultT:
        """Calls `copy`, which writes all of the image's files again, once the disk can take them."""
        needed = max(self._cache.size(image.layers[:-1]), self._cache.size(image.layers[-1:]))
        return await with_evictions(self._cache, lambda spare: copy(), needed=needed, own=image.layers)

    async def with_waits(self, start: Callable[[], Awaitable[ResultT]], progress: Progress | None) -> ResultT:
        """Calls `start` again if it found the disk full, once another image has gone out of use."""
        return await with_waits(self._cache, start, progress)

    async def has(self, image: str | Build) -> bool:
        """Whether `get` would need no download and no build."""
        if isinstance(image, Build):
            with suppress(InfraError):
                return self._named(await self._name(image)) is not None
            return False
        return os.path.exists(image) or await self._known_id(image) is not None

    async def image_id(self, image: str) -> str | None:
        """As `Provider.image_id`. It fetches nothing."""
        if os.path.exists(image):
            return await self._path_version(image)
        if "@sha256:" in image:
            return image.partition("@")[2]
        return await self._known_id(image)

    async def trim(self, max_bytes: int) -> int:
        """Evicts the least recently used images that are not in use, down to `max_bytes`, and counts them."""
        return await self._cache.evict(lambda stored: stored - max_bytes)

    async def clean(self, *, dry_run: bool = False) -> int:
        """Removes every image that is not in use, and counts them."""
        return await self._cache.evict(lambda stored: math.inf, dry_run=dry_run)

    def close(self) -> None:
        self._engine.close()

    def _named(self, name: str) -> StoredImage | None:
        return self._cache.read(self._cache.name(name))

    async def _name(self, image: str | Build) -> str:
        """What it is stored under. A pulled tag is not looked up again; all else follows its content."""
        if isinstance(image, Build):
            return await anyio.to_thread.run_sync(self._engine_images._tag, image)
        if os.path.isfile(image):
            return await self._path_version(image)
        if self._cache.name(image).exists():
            return image
        return await self._engine_id(image) or image

    async def _path_version(self, image: str) -> str:
        if os.path.isdir(image):
            return await anyio.to_thread.run_sync(self._folder_version, Path(image).resolve())
        return fingerprint(Path(image))

    async def _known_id(self, reference: str) -> str | None:
        stored = self._named(reference)
        return stored.id if stored else await self._engine_id(reference)

    async def _engine_id(self, reference: str) -> str | None:
        with suppress(InfraError):
            if found := await self._engine_images.find(reference):
                return found.id
        return None

    async def _has_engine(self) -> bool:
        with suppress(InfraError):
            return bool(await self._engine.call(lambda api: api.ping()))
        return False

    async def _fetch(self, image: str | Build, name: str, progress: Progress) -> StoredImage:
        if obstacle := await self.obstacle(image):
            raise InfraError(obstacle)
        unpacking = Unpacking(self._cache, name, f"Unpacking {_label(image)}", progress)
        if isinstance(image, Build):
            return await self._build(image, name, unpacking, progress)
        if os.path.isfile(image):
            async with open_archive(Path(image)) as packed:
                return await unpacking.store(packed)
        if await self._engine_id(name):
            return await self._from_engine(name, unpacking)
        if shutil.which("skopeo"):
            pulling = Unpacking(self._cache, name, f"Pulling {image}", progress)
            return await registry.pull(image, pulling.store, progress)
        # Unlike `_engine_id`, this does not take an engine that fails for one that lacks the image.
        is_ours = not await self._engine_images.find(image)
        await self._engine_images.obtain(image, progress)
        return await self._from_engine(name, unpacking, is_ours)

    async def _build(self, build: Build, tag: str, unpacking: Unpacking, progress: Progress) -> StoredImage:
        """An engine comes first, as only its builders see the base images that it has."""
        if await self._engine_id(tag):
            return await self._from_engine(tag, unpacking)
        if await self._has_engine():
            obstacle = await self._engine_images.builder.obstacle(Dockerfile(build))
            if not obstacle:
                await self._engine_images.obtain(build, progress)
                return await self._from_engine(tag, unpacking, is_ours=True)
            if not shutil.which("buildah"):
                raise InfraError(obstacle)
        progress(f"Building {_label(build)}")

        async def write(archive: Path) -> None:
            async with self._cache.storage("buildah") as storage:
                await build_with_buildah(build, storage, archive, progress)

        return await self._from_new_archive(write, unpacking)

    async def _from_engine(self, name: str, unpacking: Unpacking, is_ours: bool = False) -> StoredImage:
        """The engine keeps no copy of an image that it fetched or built for us."""
        try:
            save = self._engine_images.save
            return await self._from_new_archive(
                lambda path: anyio.to_thread.run_sync(save, name, path), unpacking
            )
        finally:
            if is_ours:
                with anyio.CancelScope(shield=True), suppress(InfraError):
                    await self._engine.call(lambda api: api.remove_image(name))

    async def _from_new_archive(
        self, write: Callable[[Path], Awaitable[object]], unpacking: Unpacking
    ) -> StoredImage:
        async with self._cache.draft() as draft:
            archive = draft / "image.tar"

            async def attempt(spare_bytes: int) -> None:
                try:
                    await write(archive)
                except BaseException:
                    archive.unlink(missing_ok=True)
                    raise

            await with_evictions(self._cache, attempt)
            async with open_archive(archive) as packed:
                return await unpacking.store(packed)


def _label(image: str | Build) -> str:
    return image if isinstance(image, str) else str(image.context / image.dockerfile)


def _ignore(note: str) -> None:
    pass
