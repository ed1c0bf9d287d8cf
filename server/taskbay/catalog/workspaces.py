"""A task's workspace as a folder. One that lives in an image is copied out once."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from taskbay.adapters.base import HasFiles
from taskbay.adapters.drafts import draft_of
from taskbay.catalog.tasksets import Entry
from taskbay.model import InfraError, Task, describe, digest
from taskbay.sandboxes.archives import unpack
from taskbay.sandboxes.base import Provider, SandboxSpec
from taskbay.sandboxes.lease import Lease

log = logging.getLogger(__name__)
_MAX_BYTES = 2**30


@dataclass
class _Copy:
    done: anyio.Event = field(default_factory=anyio.Event)
    failure: str | None = None


class Workspaces:
    def __init__(
        self,
        cache: Path,
        provider: Provider,
        background: TaskGroup,
        before_start: Callable[[], Awaitable[None]],
    ) -> None:
        self._before_start = before_start
        self._cache = cache
        self._provider = provider
        self._background = background
        self._copies: dict[Path, _Copy] = {}

    async def locate(self, entry: Entry, task: Task) -> Path | SandboxSpec | None:
        """The folder, if there is one yet. This never starts a sandbox."""
        if not isinstance(entry.adapter, HasFiles):
            return None
        place = await anyio.to_thread.run_sync(entry.adapter.workspace, task, abandon_on_cancel=True)
        if isinstance(place, SandboxSpec) and self._folder_for(place).exists():
            return self._folder_for(place)
        return None if isinstance(place, Path) and not place.is_dir() else place

    async def folder(self, entry: Entry) -> Path | None:
        place = await self.locate(entry, await entry.completed())
        if not isinstance(place, SandboxSpec):
            return place
        folder = self._folder_for(place)
        if folder not in self._copies:
            # In the background, so that a caller who gives up finds the work done when it asks again.
            self._copies[folder] = _Copy()
            self._background.start_soon(self._copy, place, folder)
        copy = self._copies[folder]
        await copy.done.wait()
        if copy.failure:
            raise InfraError(
                f"the workspace of {entry.task.ref} cannot be read from its image: {copy.failure}"
            )
        return folder

    def _folder_for(self, spec: SandboxSpec) -> Path:
        return self._cache / digest(spec.model_dump_json(include={"image", "setup", "workdir"}))

    async def _copy(self, spec: SandboxSpec, folder: Path) -> None:
        copy = self._copies[folder]
        try:
            async with Lease(self._provider, log.info, self._before_start) as lease:
                sandbox = await lease.start(spec)
                archive = await sandbox.download(sandbox.workdir, exclude=[".git"], limit=_MAX_BYTES)
            await anyio.to_thread.run_sync(_install, archive, folder)
        except Exception as error:
            copy.failure = describe(error)
        finally:
            del self._copies[folder]
            copy.done.set()


def _install(archive: bytes, folder: Path) -> None:
    with draft_of(folder) as draft:
        draft.mkdir()
        unpack(archive, draft)
