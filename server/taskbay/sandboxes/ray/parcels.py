"""Files of the server's that a spec names, and their copies on a node. No file system is shared."""

import os
import tarfile
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, SandboxSpec
from taskbay.sandboxes.files import publish, remove_tree

Deliver = Callable[[Path], Awaitable[Path]]


def travels(image: str | Build) -> bool:
    """Whether an image is a path that the server has. One that it lacks is looked for on the nodes."""
    return isinstance(image, str) and image.startswith(("/", ".")) and os.path.exists(image)


async def relocated(spec: SandboxSpec, deliver: Deliver) -> SandboxSpec:
    """The spec as a node sees it. `deliver` gives the node's copy of a path."""
    image = spec.image
    if isinstance(image, Build):
        context, recipe = image.context.resolve(), (image.context / image.dockerfile).resolve()
        there = await deliver(context)
        dockerfile = recipe.relative_to(context) if recipe.is_relative_to(context) else await deliver(recipe)
        image = image.model_copy(update={"context": there, "dockerfile": str(dockerfile)})
    elif travels(image):
        image = str(await deliver(Path(image).resolve()))
    services = [
        side.model_copy(update={"spec": await relocated(side.spec, deliver)}) for side in spec.services
    ]
    return spec.model_copy(update={"image": image, "services": tuple(services)})


def pack(path: Path, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(path, path.name or "root", filter=lambda entry: None if entry.isdev() else entry)
    file.seek(0)


class Shelf:
    """A node's parcels. Each is a folder that holds one file or folder, under the name that it had."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._drafts: dict[str, IO[bytes]] = {}
        """Files with no name, so that one that is never finished goes with this process."""

    def find(self, key: str) -> Path | None:
        return next(self._folder.glob(f"{key}/*"), None)

    def append(self, draft: str, data: bytes) -> None:
        # Only we may enter: an image can hold set-uid files.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if draft not in self._drafts:
            self._drafts[draft] = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._drafts[draft].write(data)

    def finish(self, draft: str, key: str) -> Path:
        packed, unpacked = self._drafts.pop(draft), self._folder / draft
        try:
            packed.seek(0)
            with tarfile.open(fileobj=packed) as archive:
                # The server packed it, and an image needs its modes and absolute links as they are.
                # It is our own. Python before 3.11.4, such as Debian 12's, takes no `filter` argument.
                archive.extraction_filter = lambda entry, _: entry
                archive.extractall(unpacked)
            name = next(unpacked.iterdir()).name
            publish(unpacked, self._folder / key)
        except tarfile.TarError as error:
            raise InfraError(f"its copy arrived damaged: {error}") from error
        finally:
            remove_tree(unpacked)
            packed.close()
        return self._folder / key / name

    def clear(self, dry_run: bool) -> int:
        count = len(list(self._folder.glob("*")))
        if not dry_run:
            remove_tree(self._folder)
        return count
