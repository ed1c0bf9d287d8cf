"""Artifacts: taken from the agent's sandbox, made harmless, and put into a verifier's."""

import errno
import posixpath
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio

from taskbay.adapters.harbor.config import MAIN, Artifact, Hook
from taskbay.adapters.harbor.folder import Step
from taskbay.adapters.harbor.progress import Collected, Progress
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.machine import run_in_time
from taskbay.grading.reward_script import shell
from taskbay.model import InfraError
from taskbay.sandboxes.archives import pack_folder, unpack
from taskbay.sandboxes.base import Sandbox, SandboxFileError

_KINDS = Path(__file__).with_name("kinds.sh").read_text()
ALWAYS_COLLECTED = "/logs/artifacts"


async def collect(sandbox: Sandbox, step: Step, progress: Progress, *, is_last: bool) -> None:
    """Stores a step's artifacts. Missing ones are left out, and those that are refused get a note."""
    progress.artifacts, progress.download_failed = [], False
    artifacts, downloads = step.artifacts, []
    if not any((it.source.rstrip("/"), it.service) == (ALWAYS_COLLECTED, MAIN) for it in artifacts):
        artifacts = (Artifact(source=ALWAYS_COLLECTED), *artifacts)
    for service in step.services:
        if service != MAIN and is_last and step.separate:
            # What a side service has recorded is evidence, which the agent must not reach any more.
            await sandbox.kill_processes()
        container = sandbox if service == MAIN else await sandbox.service(service)
        for hook in step.verifier.collect:
            if hook.service == service and not await _succeeds(container, hook):
                progress.notes.append(f"a collect command failed in {service}")
        downloads += await _download(container, [it for it in artifacts if it.service == service], progress)
    if is_last and step.separate:
        await sandbox.close()  # It may have filled the disk that unpacking needs.
    for artifact, path, is_folder, archive in downloads:
        try:
            only = None if is_folder else posixpath.basename(path)
            archive = await anyio.to_thread.run_sync(_harmless, archive, only)
        except (SandboxFileError, OSError) as error:
            is_disk_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            # Only a separate verifier's reward depends on it.
            if step.separate and (isinstance(error, OSError) or is_disk_full):
                raise InfraError(f"the server cannot unpack the artifact {path}: {error}") from error
            progress.notes.append(f"the artifact {path} was left out: {error}")
            continue
        name = "/".join(filter(None, ["artifacts", step.name, (artifact.destination or path).strip("/")]))
        if f"{name}.tar" in progress.files:
            name += f".{len(progress.artifacts)}"
        progress.files[f"{name}.tar"] = archive
        progress.artifacts.append(Collected(path=path, is_folder=is_folder, file=f"{name}.tar"))


async def _download(
    sandbox: Sandbox, artifacts: Sequence[Artifact], progress: Progress
) -> list[tuple[Artifact, str, bool, bytes]]:
    """Each that is there, with its path, whether it is a folder, and its archive."""
    paths = [posixpath.normpath(posixpath.join(sandbox.workdir, it.source)) for it in artifacts]
    listing = await shell.run_chore(sandbox, _KINDS, *paths, failure="the artifacts cannot be listed")
    downloads = []
    for artifact, path, kind in zip(artifacts, paths, shell.reported(listing, "kind"), strict=False):
        if kind == "link":
            progress.notes.append(f"the artifact {path} is a link, and was left out")
        if kind not in ("file", "folder", "empty") or (kind, path) == ("empty", ALWAYS_COLLECTED):
            continue
        try:
            download = partial(sandbox.download, path, exclude=artifact.exclude, user=shell.ROOT)
            downloads.append((artifact, path, kind != "file", await shell.with_retry(download)))
        except SandboxFileError as error:
            progress.notes.append(f"the artifact {path} was left out: {error}")
            progress.download_failed = True
    return downloads


async def restore(sandbox: Sandbox, progress: Progress) -> None:
    """Raises `SandboxFileError` or `GradingError`."""
    for item in progress.artifacts:
        if item.is_folder:
            await shell.clear(sandbox, item.path)
        folder = item.path if item.is_folder else posixpath.dirname(item.path)
        await shell.upload(sandbox, progress.files[item.file], folder)
        if not item.is_folder and folder not in ("/", "/tests"):
            # As in Harbor, so that a verifier that is not root can build beside the file.
            await shell.run_as_root(sandbox, 'chmod a+rwx "$1"', folder)


async def _succeeds(sandbox: Sandbox, hook: Hook) -> bool:
    what = "a collect command"
    try:
        result = await run_in_time(sandbox, hook.command, timeout=hook.timeout_sec, what=what, user=hook.user)
        return result.ok
    except GradingError as error:
        if error.fault is Fault.STARVED:  # What it would have collected may be right work.
            raise
        return False


def _harmless(archive: bytes, only: str | None) -> bytes:
    """The agent may have replaced `tar`, and a link could lead to the verifier's own answers."""
    with TemporaryDirectory(prefix="taskbay-") as name:
        folder = Path(name)
        unpack(archive, folder)
        if only is not None and ((folder / only).is_symlink() or not (folder / only).is_file()):
            raise SandboxFileError("it is not a regular file")
        return pack_folder(folder, skip=lambda path: only is not None and path != only)
