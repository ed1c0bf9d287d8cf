"""Artifacts: taken from the agent's sandbox, made harmless, and put into a verifier's."""

import errno
import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio

from taskbay.adapters.harbor.config import MAIN, Artifact, Hook
from taskbay.adapters.harbor.folder import Step
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.machine import run_in_time
from taskbay.grading.reward_script.shell import CLEAR, ROOT, reported, run_as_root
from taskbay.model import Frozen, InfraError
from taskbay.sandboxes.archives import pack_folder, unpack
from taskbay.sandboxes.base import Sandbox, SandboxFileError

_KINDS = Path(__file__).with_name("kinds.sh").read_text()
ALWAYS_COLLECTED = "/logs/artifacts"


class Collected(Frozen):
    path: str
    is_folder: bool
    file: str
    """The name of its archive among the submission's files."""


class ArtifactCollector:
    """One step's artifacts. Those that are missing are left out, and those that are refused get a note."""

    def __init__(self, step: Step) -> None:
        self.items: list[Collected] = []
        self.files: dict[str, bytes] = {}
        self.notes: list[str] = []
        self._step = step
        self._raw: list[tuple[Artifact, str, bool, bytes]] = []

    async def collect(self, sandbox: Sandbox, *, is_last: bool) -> None:
        step = self._step
        artifacts = step.artifacts
        if not any((it.source.rstrip("/"), it.service) == (ALWAYS_COLLECTED, MAIN) for it in artifacts):
            artifacts = (Artifact(source=ALWAYS_COLLECTED), *artifacts)
        for service in step.services:
            if service != MAIN and is_last and step.separate:
                # What a side service has recorded is evidence, which the agent must not reach any more.
                await sandbox.kill_processes()
            container = sandbox if service == MAIN else await sandbox.service(service)
            for hook in step.verifier.collect:
                if hook.service == service and not await _succeeds(container, hook):
                    self.notes.append(f"a collect command failed in {service}")
            await self._take(container, [artifact for artifact in artifacts if artifact.service == service])
        if is_last and step.separate:
            await sandbox.close()  # It may have filled the disk that unpacking needs.
        for download in self._raw:
            await self._keep(*download)

    async def _take(self, sandbox: Sandbox, artifacts: Sequence[Artifact]) -> None:
        paths = tuple(posixpath.normpath(posixpath.join(sandbox.workdir, it.source)) for it in artifacts)
        kinds = reported(await run_as_root(sandbox, _KINDS, *paths), "kind")
        for artifact, path, kind in zip(artifacts, paths, kinds, strict=False):
            if kind == "link":
                self.notes.append(f"the artifact {path} is a link, and was left out")
            if kind not in ("file", "folder", "empty") or (kind, path) == ("empty", ALWAYS_COLLECTED):
                continue
            try:
                archive = await sandbox.download(path, exclude=artifact.exclude, user=ROOT)
            except SandboxFileError as error:
                self.notes.append(f"the artifact {path} was left out: {error}")
            else:
                self._raw.append((artifact, path, kind != "file", archive))

    async def _keep(self, artifact: Artifact, path: str, is_folder: bool, archive: bytes) -> None:
        try:
            only = None if is_folder else posixpath.basename(path)
            archive = await anyio.to_thread.run_sync(_harmless, archive, only)
        except (SandboxFileError, OSError) as error:
            is_disk_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            # Only a separate verifier's reward depends on it.
            if self._step.separate and (isinstance(error, OSError) or is_disk_full):
                raise InfraError(f"the server cannot unpack the artifact {path}: {error}") from error
            self.notes.append(f"the artifact {path} was left out: {error}")
            return
        parts = ["artifacts", self._step.name, (artifact.destination or path).strip("/")]
        name = "/".join(filter(None, parts))
        file = f"{name}.{len(self.items)}.tar" if f"{name}.tar" in self.files else f"{name}.tar"
        self.files[file] = archive
        self.items.append(Collected(path=path, is_folder=is_folder, file=file))


async def restore(sandbox: Sandbox, items: Sequence[Collected], files: Mapping[str, bytes]) -> None:
    """Raises `SandboxFileError`."""
    for item in items:
        if item.is_folder and not (await run_as_root(sandbox, CLEAR, item.path)).ok:
            raise SandboxFileError(f"{item.path} cannot be emptied")
        folder = item.path if item.is_folder else posixpath.dirname(item.path)
        await sandbox.upload(files[item.file], folder, user=ROOT)
        if not item.is_folder and folder not in ("/", "/tests"):
            # As in Harbor, so that a verifier that is not root can build beside the file.
            await run_as_root(sandbox, 'chmod a+rwx "$1"', folder)


async def _succeeds(sandbox: Sandbox, hook: Hook) -> bool:
    try:
        what = "a collect command"
        return (
            await run_in_time(sandbox, hook.command, timeout=hook.timeout_sec, what=what, user=hook.user)
        ).ok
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
