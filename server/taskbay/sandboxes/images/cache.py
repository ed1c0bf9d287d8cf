"""The store's folder: what is in it, what is in use, and what goes when room is needed.

layers/KEY/root    a layer's files, with their size in layers/KEY/size
records/KEY        a `StoredImage`. Its time is its last use, and a shared lock on it is a hold
names/KEY          a link to the record of a reference, a tar or a build
drafts/KEY         work in progress, locked by its process, and the layers that it counts on
"""

import json
import os
import secrets
import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio
import anyio.to_thread
from pydantic import ValidationError

from taskbay.model import InfraError
from taskbay.sandboxes.files import digest
from taskbay.sandboxes.images.image import StoredImage
from taskbay.sandboxes.images.owners import remove_as_owner, run_as_owner

if sys.platform != "win32":
    import fcntl

POLL_SECONDS = 0.05


class ImageEvictedError(InfraError):
    """The image went between `get` and `hold`."""


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._turns: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    def layer(self, key: str) -> Path:
        return self.folder / "layers" / digest(key) / "root"

    def record(self, image_id: str) -> Path:
        return self.folder / "records" / digest(image_id)

    def name(self, name: str) -> Path:
        return self.folder / "names" / digest(name)

    def read(self, record: Path) -> StoredImage | None:
        try:
            image = StoredImage.model_validate_json(record.read_bytes())
        except (OSError, ValidationError):
            return None
        return image if all(map(os.path.isdir, image.layers)) else None

    def touch(self, image: StoredImage) -> None:
        with suppress(OSError):
            os.utime(self.record(image.id))

    def size(self, layers: Iterable[Path]) -> int:
        total = 0
        for layer in filter(self.is_ours, layers):
            with suppress(OSError, ValueError):
                total += int(layer.with_name("size").read_text())
        return total

    def create(self) -> Path:
        """Only we may enter it: images have set-uid files."""
        if not (self.folder / "locks").exists():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in ("layers", "records", "names", "drafts", "locks"):
                (self.folder / name).mkdir(exist_ok=True)
        return self.folder

    @asynccontextmanager
    async def new_layer(self) -> AsyncIterator[Path]:
        """An empty folder, for `add_layer`."""
        async with self.draft() as draft:
            (made := draft / "layer" / "root").mkdir(parents=True)
            made.chmod(0o755)
            yield made

    async def add_layer(self, made: Path, layer: Path, lower: Iterable[Path] = ()) -> None:
        """Hard links into `lower` do not count towards its size."""
        await _measure(made, *filter(self.is_ours, lower))
        if not layer.exists():
            made.parent.rename(layer.parent)

    @asynccontextmanager
    async def storage(self, program: str) -> AsyncIterator[Path]:
        """A program's own cache. It is counted and evicted as an image of one layer."""
        folder = self.layer(program)
        async with self.draft([folder]) as draft:
            folder.mkdir(parents=True, exist_ok=True)
            self.add_image(StoredImage(id=program, layers=(folder,)), draft)
            yield folder
            with suppress(InfraError):  # Files vanish under `du` while another build runs.
                await _measure(folder)

    def add_image(self, image: StoredImage, draft: Path, name: str | None = None) -> None:
        record = self.record(image.id)
        with self._no_eviction():
            if self.read(record) != image:
                (draft / "record").write_text(image.model_dump_json())
                (draft / "record").replace(record)
            if name:
                (draft / "name").symlink_to(record)
                (draft / "name").replace(self.name(name))
        self.touch(image)

    @contextmanager
    def hold(self, image: StoredImage) -> Iterator[None]:
        with ExitStack() as stack:
            if any(map(self.is_ours, image.layers)):
                try:
                    with self._no_eviction():
                        stack.enter_context(_locked(self.record(image.id), fcntl.LOCK_SH))
                except FileNotFoundError as error:
                    raise ImageEvictedError("the image was removed as soon as it was there") from error
            yield

    @asynccontextmanager
    async def draft(self, layers: Iterable[Path] = ()) -> AsyncIterator[Path]:
        """A folder to work in. Meanwhile `layers` are not evicted, whether or not they exist yet."""
        folder = self.create() / "drafts" / secrets.token_hex(8)
        with ExitStack() as stack:
            try:
                with self._no_eviction():
                    folder.mkdir()
                    stack.enter_context(_locked(folder, fcntl.LOCK_SH))
                    if wanted := [str(layer) for layer in layers]:
                        (folder / "wanted").write_text(json.dumps({"layers": wanted}))
                yield folder
            finally:
                await remove_as_owner(folder)

    @asynccontextmanager
    async def turn(self, key: str) -> AsyncIterator[None]:
        """One task of one process at a time."""
        path = self.create() / "locks" / digest(key)
        path.touch()
        async with self._turns[key]:
            with ExitStack() as stack:
                while True:
                    with suppress(BlockingIOError):
                        stack.enter_context(_locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                        break
                    await anyio.sleep(POLL_SECONDS)
                yield

    async def evict(self, excess: Callable[[int], float], *, dry_run: bool = False) -> int:
        """Removes `excess(bytes stored)` bytes if it can, least recently used first.

        It counts the images, and as one more any layers that were no image's.
        """
        if not self.folder.exists():
            return 0
        count = await anyio.to_thread.run_sync(self._evict, excess, dry_run)
        if not dry_run:
            async with self.turn("removals"):
                for draft in await anyio.to_thread.run_sync(self._abandoned_drafts):
                    await remove_as_owner(draft)
        return count

    def layers_in_use(self) -> set[Path]:
        """Holds are read before sandboxes, as a start holds its image until the sandbox has its record."""
        records = list(self.folder.glob("records/*"))
        drafts = [draft / "wanted" for draft in self.folder.glob("drafts/*") if _is_locked(draft)]
        held = _layers_named([*drafts, *filter(_is_locked, records)])
        # Sandboxes outlive their server and its locks.
        running = _layers_named(self.folder.parent.glob("*/live/*/sandbox.json"))
        for image in filter(None, map(self.read, records)):
            if image.layers[-1] in running:
                held.update(image.layers)
        return held | running

    def _evict(self, excess: Callable[[int], float], dry_run: bool) -> int:
        sizes = {layer: self.size([layer]) for layer in self.folder.glob("layers/*/root")}
        if (wanted := excess(sum(sizes.values()))) <= 0:
            return 0
        with _locked(self.folder, fcntl.LOCK_EX):
            in_use = self.layers_in_use()
            by_age = sorted(self.folder.glob("records/*"), key=lambda record: record.stat().st_mtime_ns)
            records = {record: _layers_named([record]) for record in by_age}
            users = Counter(layer for layers in (in_use, *records.values()) for layer in layers)
            has_orphans = any(not users[layer] for layer in sizes)
            evicted = []
            for record, layers in records.items():
                if sum(size for layer, size in sizes.items() if not users[layer]) >= wanted:
                    break
                if not (layers and layers <= in_use):
                    evicted.append(record)
                    users.subtract(layers)
            if not dry_run:
                self._discard(evicted, [layer for layer in sizes if not users[layer]])
        return len(evicted) + int(has_orphans)

    def _discard(self, records: list[Path], layers: list[Path]) -> None:
        for record in records:
            record.unlink()
        for name in self.folder.glob("names/*"):
            if not name.exists():
                name.unlink()
        for layer in layers:
            with suppress(FileNotFoundError):
                layer.parent.rename(self.folder / "drafts" / secrets.token_hex(8))

    def _abandoned_drafts(self) -> list[Path]:
        with _locked(self.folder, fcntl.LOCK_EX):
            return [draft for draft in self.folder.glob("drafts/*") if not _is_locked(draft)]

    def is_ours(self, layer: Path) -> bool:
        return layer.is_relative_to(self.folder)

    @contextmanager
    def _no_eviction(self) -> Iterator[None]:
        """It may block, but an eviction only chooses and renames under its lock."""
        with _locked(self.folder, fcntl.LOCK_SH):
            yield


async def _measure(layer: Path, *counted: Path) -> None:
    sizes = await run_as_owner(["du", "-sk", *counted, layer], what="Measuring a layer")
    kilobytes = sizes.splitlines()[-1].split()[0]
    layer.with_name("size").write_text(str(int(kilobytes) * 1024))


@contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    """`filelock` has no shared locks, and none on folders."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _is_locked(path: Path) -> bool:
    try:
        with suppress(FileNotFoundError), _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            pass
    except BlockingIOError:
        return True
    return False


def _layers_named(documents: Iterable[Path]) -> set[Path]:
    layers: set[Path] = set()
    for document in documents:
        with suppress(OSError, ValueError, KeyError, TypeError):
            layers.update(map(Path, json.loads(document.read_bytes())["layers"]))
    return layers
