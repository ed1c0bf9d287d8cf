"""What the providers with no engine share: a sandbox is a folder under the state folder."""

import os
import secrets
import signal
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import ClassVar

import anyio
import anyio.to_thread
import psutil
from pydantic import ValidationError

from taskbay.model import Frozen, InfraError
from taskbay.sandboxes import usage
from taskbay.sandboxes.base import (
    CpuUse,
    DiskSpace,
    Feature,
    Mount,
    Progress,
    Provider,
    Sandbox,
    SandboxLostError,
    SandboxSpec,
    Tenant,
)
from taskbay.sandboxes.files import digest, fingerprint, publish, remove_tree
from taskbay.sandboxes.shell import ROOT, ShellSandbox

RECORD = "sandbox.json"
# Copies have threads of their own, so that many starts cannot starve the rest of the server.
_MAX_COPIES = 4


class Record(Frozen):
    """What another server needs to take a sandbox over."""

    server: str
    workdir: str | None
    env: dict[str, str]
    public: bool
    layers: tuple[Path, ...]
    """The image's folder, then the snapshot that its set-up made."""
    overlay: bool = False
    """Whether the layers are stacked copy-on-write. If not, the last is copied."""
    entrypoint: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()


class FolderSandbox(ShellSandbox):
    files: Path
    """The folder that holds whatever commands have changed."""

    def __init__(self, folder: Path, record: Record, threads: anyio.CapacityLimiter) -> None:
        super().__init__(folder.name, record.workdir or "/")
        self.folder = folder
        self.record = record
        self.entrypoint = record.entrypoint
        self.threads = threads
        self._cpu = usage.CpuMeter(self.owns)

    @abstractmethod
    async def create(self) -> None:
        """Lays out the files and makes the sandbox ready for `open_shell`."""

    @abstractmethod
    async def halt(self) -> None:
        """Ends all its processes."""

    @abstractmethod
    def owns(self, process: psutil.Process) -> bool:
        """Whether a process is this sandbox's. Descendants of such a one need not be recognised."""

    async def disk_space(self) -> DiskSpace:
        return usage.disk_space(self.folder.parent)

    async def written_bytes(self) -> int | None:
        try:
            started = (self.folder / RECORD).stat().st_mtime_ns
        except OSError:
            return None
        return await anyio.to_thread.run_sync(usage.bytes_changed, self.folder, started, limiter=self.threads)

    async def cpu_use(self) -> CpuUse:
        return await self._cpu.read()

    def shell_user(self, user: str | None) -> str | None:
        if super().shell_user(user) not in (None, ROOT):
            raise InfraError(f"this sandbox has one user, so it cannot act as {user!r}: use --sandbox docker")
        return None

    async def remove(self) -> None:
        if self.folder.exists():
            await self.halt()
            await anyio.to_thread.run_sync(remove_tree, self.folder, limiter=self.threads)


class FolderProvider(Provider):
    features: ClassVar[Collection[Feature]] = ()
    sandbox_class: type[FolderSandbox]

    def __init__(self, tenant: Tenant) -> None:
        super().__init__(tenant)
        self.threads = anyio.CapacityLimiter(_MAX_COPIES)
        self._setting_up: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    @property
    def root(self) -> Path:
        return self.tenant.home.resolve() / "sandboxes" / self.name

    @abstractmethod
    async def describe(self, spec: SandboxSpec, progress: Progress | None) -> Record:
        """The record of a sandbox of the spec's image, before any set-up."""

    def version(self, image: Path) -> str:
        """Changes when the image does. It is called in a thread."""
        return fingerprint(image)

    async def image_id(self, image: str) -> str | None:
        if not os.path.exists(image):
            return None
        return await anyio.to_thread.run_sync(self.version, Path(image).resolve(), limiter=self.threads)

    async def start(self, spec: SandboxSpec, progress: Progress | None = None) -> Sandbox:
        if obstacle := await self.obstacle(spec):
            raise InfraError(obstacle)
        try:
            record = await self.describe(spec, progress)
            if spec.setup:
                snapshot = await self._snapshot(spec, spec.setup, record, progress)
                record = record.model_copy(update={"layers": (*record.layers, snapshot)})
            return await self._create(record)
        except OSError as error:
            raise InfraError(f"the {self.name} sandbox did not start: {error}") from error

    async def attach(self, handle: str) -> Sandbox:
        folder = self.root / "live" / handle
        if not handle.isalnum() or not (record := _read_record(folder)):
            raise SandboxLostError(f"the sandbox {handle} is gone")
        return self.sandbox_class(folder, record, self.threads)

    async def reap(self, is_wanted: Callable[[str, str], bool]) -> int:
        count = 0
        for folder in list(self.root.glob("live/*")):
            if (record := _read_record(folder)) and not is_wanted(record.server, folder.name):
                await self.sandbox_class(folder, record, self.threads).close()
                count += 1
        return count

    async def clean(self, *, dry_run: bool = False) -> int:
        records = filter(None, map(_read_record, self.root.glob("live/*")))
        in_use = [layer for record in records for layer in record.layers]
        cached = [*self.root.glob("snapshots/*"), *self.root.glob("images/*")]
        unused = [path for path in cached if not any(layer.is_relative_to(path) for layer in in_use)]
        if not dry_run:
            for path in unused:
                await anyio.to_thread.run_sync(remove_tree, path, limiter=self.threads)
        return len(unused)

    def subfolder(self, name: str) -> Path:
        """A folder of the provider's. Only we may enter it: sandboxes can leave set-uid files."""
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.root / name).mkdir(exist_ok=True)
        return self.root / name

    async def _create(self, record: Record) -> FolderSandbox:
        sandbox = self.sandbox_class(self.subfolder("live") / secrets.token_hex(10), record, self.threads)
        try:
            sandbox.folder.mkdir()
            (sandbox.folder / RECORD).write_text(record.model_dump_json())
            await sandbox.create()
            (sandbox.folder / RECORD).touch()  # What changes from now on is the sandbox's own writing.
            await sandbox.initialize()
        except BaseException:
            await sandbox.close()
            raise
        return sandbox

    async def _snapshot(
        self, spec: SandboxSpec, setup: str, record: Record, progress: Progress | None
    ) -> Path:
        version = await self.image_id(str(record.layers[0]))
        key = digest(version, setup, record.workdir, record.overlay, spec.env, spec.setup_network)
        snapshot = self.subfolder("snapshots") / key
        async with self._setting_up[key]:
            if not snapshot.exists():
                if progress:
                    progress("Setting up the image")
                public = spec.setup_network == "public"
                sandbox = await self._create(record.model_copy(update={"public": public}))
                try:
                    await sandbox.set_up(setup)
                    await sandbox.halt()
                    publish(sandbox.files, snapshot)
                finally:
                    await sandbox.close()
        return snapshot


def _read_record(folder: Path) -> Record | None:
    try:
        return Record.model_validate_json((folder / RECORD).read_bytes())
    except (OSError, ValidationError):
        return None


def signal_reset() -> Callable[[], None] | None:
    """A `preexec_fn`, if one is needed. `nohup` and `&` ignore signals, and no shell can undo that."""
    inherited = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
    ignored = [number for number in inherited if signal.getsignal(number) == signal.SIG_IGN]

    def reset() -> None:
        for number in ignored:
            signal.signal(number, signal.SIG_DFL)

    return reset if ignored else None
