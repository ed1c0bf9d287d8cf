"""A task's workspace: finding its folder, and reading that and nothing outside it."""

import logging
import os
import stat
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from taskbay.adapters.base import HasFiles
from taskbay.adapters.drafts import draft_of
from taskbay.catalog import previews
from taskbay.catalog.tasksets import Entry
from taskbay.catalog.views import FileEntry, Files, Rows, first_fitting
from taskbay.model import InfraError, InputError, NotFoundError, Task, as_text, describe, digest
from taskbay.sandboxes.archives import unpack
from taskbay.sandboxes.base import Provider, SandboxSpec
from taskbay.sandboxes.lease import Lease
from taskbay_tools import tokens, windows

log = logging.getLogger(__name__)
_MAX_COPIED_BYTES = 2**30
MAX_RAW_BYTES = 32 * 2**20


@dataclass
class _Copy:
    done: anyio.Event = field(default_factory=anyio.Event)
    failure: str | None = None


@dataclass
class Workspaces:
    """Finds a task's workspace as a folder. One that lives in an image is copied out once."""

    _cache: Path
    _provider: Provider
    _background: TaskGroup
    _before_start: Callable[[], Awaitable[None]]
    _copies: dict[Path, _Copy] = field(default_factory=dict)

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
                archive = await sandbox.download(sandbox.workdir, exclude=[".git"], limit=_MAX_COPIED_BYTES)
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


def top_level(root: Path) -> list[str]:
    names = sorted(_shown(f"{child.name}/" if child.is_dir() else child.name) for child in root.iterdir())
    return names if len(names) <= 100 else [*names[:100], f"... {len(names) - 100} more: see list_task_files"]


def list_files(root: Path, path: str, offset: int, limit: int) -> Files:
    if offset < 0 or limit < 0:
        raise InputError("offset and limit must not be negative")
    root = root.resolve()
    found = list(_walk(root, _inside(root, path)))
    files = first_fitting(
        FileEntry(path=_shown(file.relative_to(root).as_posix()), size=file.stat().st_size)
        for file in found[offset : offset + limit]
    )
    end = offset + len(files)
    return Files(files=files, total=len(found), next_offset=end if end < len(found) else None)


def read_window(root: Path, path: str, offset: int, limit: int | None, plain: bool = False) -> str:
    """A window of a text file or, unless `plain`, of a document's text."""
    if offset < 0 or (limit is not None and limit < 1):
        raise InputError("offset must not be negative, and limit must be at least 1")
    file, size = _regular_file(root, path)
    most, is_csv = windows.window_size(limit), previews.is_csv(path)
    is_document = previews.is_document(path) and not previews.file_image_type(file)
    if is_document and size <= MAX_RAW_BYTES and not (plain or (is_csv and offset)):
        text = (previews.preview(path, file.read_bytes()) or "").encode()
        # In a CSV file an offset counts the file's own bytes, so its preview is shown whole or not at all.
        if not is_csv or (0 < len(text) <= most and tokens.fits(text)):
            return windows.render(path, text[offset : offset + most], offset, len(text))
    with file.open("rb") as stream:
        stream.seek(min(offset, size))
        return windows.render(path, stream.read(most), offset, size)


def read_bytes(root: Path, path: str) -> bytes:
    file, size = _regular_file(root, path)
    if size > MAX_RAW_BYTES:
        raise InputError(f"{path} has {size:,} bytes, over the {MAX_RAW_BYTES:,} served whole: read windows")
    return file.read_bytes()


def read_csv(root: Path, path: str, offset: int, limit: int) -> Rows:
    if offset < 0 or limit < 0:
        raise InputError("offset and limit must not be negative")
    return previews.csv_rows(locate(root, path), offset, limit)


def locate(root: Path, path: str) -> Path:
    return _regular_file(root, path)[0]


def _regular_file(root: Path, path: str) -> tuple[Path, int]:
    file = _inside(root.resolve(), path)
    status = file.stat()
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder: list it with list_task_files" if file.is_dir() else "not a regular file"
        raise InputError(f"{path} is {kind}")
    if not os.access(file, os.R_OK):
        raise InputError(f"{path} is not readable by the server's user")
    return file, status.st_size


def _inside(root: Path, path: str) -> Path:
    try:
        target = Path(os.path.realpath(root / path))
    except (ValueError, OSError) as error:
        raise InputError(f"{path!r} is not a valid path") from error
    if not target.is_relative_to(root):
        raise InputError(f"{path} is outside the workspace: give a relative path from list_task_files")
    if not os.path.exists(target):
        raise NotFoundError(f"{path} is not in the workspace: see list_task_files")
    return target


def _walk(root: Path, start: Path) -> Iterator[Path]:
    if start.is_file():
        yield start
    for folder, subfolders, names in os.walk(start):
        subfolders.sort()
        for file in (Path(folder, name) for name in sorted(names)):
            if file.is_file() and (not file.is_symlink() or file.resolve().is_relative_to(root)):
                yield file


def _shown(name: str) -> str:
    return as_text(os.fsencode(name))
