"""Sandboxes that are sets of namespaces. Their channels are named pipes, so they outlive their server.

From bubblewrap 0.11, a sandbox is a copy-on-write view of a root folder that we own, which must not change
meanwhile. Otherwise each start copies it. There is one user id inside, so `USER` is ignored, and `chown` and
`su` to another fail. No system call is filtered.
"""

import json
import logging
import os
import posixpath
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread
import psutil
from anyio.abc import ByteStream

from taskbay.model import InfraError, as_text
from taskbay.sandboxes import pipes
from taskbay.sandboxes.base import (
    Progress,
    Sandbox,
    SandboxBrokenError,
    SandboxLostError,
    SandboxSpec,
    Tenant,
)
from taskbay.sandboxes.bubblewrap.rootfs import can_stack, for_one_user
from taskbay.sandboxes.channel import ChannelClosedError
from taskbay.sandboxes.door.relay import HostRelay
from taskbay.sandboxes.files import digest, draft_folder
from taskbay.sandboxes.folder_forks import ForkableSandbox, run_copy
from taskbay.sandboxes.folders import FolderProvider, FolderSandbox, Record, signal_reset
from taskbay.sandboxes.images.store import ImageStore, StoredImage
from taskbay.sandboxes.pool import ANSWER_SECONDS

log = logging.getLogger(__name__)

ISOLATION = ("--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL")
# What root needs to treat the sandbox's own files as root does. They reach no further than the namespace.
CAPABILITIES = ("CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_NET_BIND_SERVICE")
KERNEL_FOLDERS = ("dev", "proc", "sys")
PROGRAM_FOLDERS = ("/usr", "/bin", "/lib", "/lib64", "/nix/store")
POLL_SECONDS = 0.005
EXIT_SECONDS = 1
# Bubblewrap's parent, which outlives the server. It leaves the info file only after a SIGKILL, which
# cannot come from inside. A removal, unlike a note, works on a full disk.
SUPERVISOR = '"$@"; [ $? -eq 137 ] || command -p rm -f "$0"'
PRELUDE = """exec 2>/dev/null
[ -s /etc/hosts ] || echo '127.0.0.1 localhost' >/etc/hosts
[ ! -f /dev/.taskbay/resolv.conf ] || { rm -f /etc/resolv.conf; cp /dev/.taskbay/resolv.conf /etc; }"""
# To make a mount point, bubblewrap would follow a sandbox's link out to our files. It can leave none here.
MOUNTS = "/dev/.mounts"
DEFAULT_ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


class BubblewrapSandbox(ForkableSandbox):
    def __init__(self, folder: Path, record: Record, threads: anyio.CapacityLimiter) -> None:
        super().__init__(folder, record, threads)
        self.files = folder / "root"
        self._pipes = folder / "pipes"
        self._info = folder / "info.json"
        """Where bubblewrap names the sandbox's process 1."""
        self._process: subprocess.Popen[bytes] | None = None

    async def create(self) -> None:
        is_fork = self.files.exists()
        for folder in (self.files, self.folder / "overlay"):
            folder.mkdir(exist_ok=True)
        pipes.make_pipes(self.folder)
        if self.record.public:
            with suppress(OSError):
                shutil.copyfile("/etc/resolv.conf", self._pipes / "resolv.conf")
        if not (self.record.overlay or is_fork):
            await anyio.to_thread.run_sync(self._copy_root, limiter=self.threads)
        with anyio.CancelScope(shield=True):
            await self._launch()

    def _copy_root(self) -> None:
        source = self.record.layers[-1]
        entries = [str(entry) for entry in source.iterdir() if entry.name not in KERNEL_FOLDERS]
        options = ["-R", "-d", "--preserve=mode,timestamps", "--reflink=auto"]
        command = ["cp", *options, "-t", str(self.files), "--", *entries]
        copied = subprocess.run(command, capture_output=True, env=os.environ | {"LC_ALL": "C"}, check=False)
        messages = os.fsdecode(copied.stderr).splitlines()
        if faults := [line for line in messages if not line.endswith("Permission denied")]:
            raise InfraError(f"the image {source} cannot be copied: {faults[0]}")
        if messages:
            log.warning("%d paths of %s are left out, as this user cannot read them", len(messages), source)

    def copy_files(self, fork: FolderSandbox) -> None:
        """`cp` is confined too: it reads what the sandbox's root can, and no link leads it to our files."""
        fork.files.mkdir()
        options: list[str | Path] = [*ISOLATION, "--die-with-parent"]
        for capability in CAPABILITIES:
            options += ["--cap-add", capability]
        for folder in PROGRAM_FOLDERS:
            options += ["--ro-bind-try", folder, folder]
        options += ["--ro-bind", self.files, "/parent", "--bind", fork.files, "/fork"]
        # An overlay marks a replaced folder with an attribute, which must not be lost in silence.
        preserved = "--preserve=mode,timestamps,links" + (",xattr" if self.record.overlay else "")
        run_copy(program(), *options, "cp", "-R", "-d", preserved, "--reflink=auto", "/parent/.", "/fork")

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if pid := self._init_pid():
                return list(psutil.Process(pid).children(recursive=True))
        return []

    async def restart(self) -> None:
        # After a restart, process 1 is a program that the agent could replace, so its end proves nothing.
        if not self.channels.restarts and await self._ends_within(EXIT_SECONDS) and self._info.exists():
            raise SandboxLostError(f"the sandbox {self.handle} was killed from outside")
        await self.halt()
        if not self.folder.exists():
            raise SandboxLostError(f"the sandbox {self.handle} has been removed")
        try:
            await self._launch()
        except OSError as error:
            raise SandboxBrokenError(f"the sandbox can no longer start: {error.strerror}") from error

    async def halt(self) -> None:
        if (pid := self._init_pid()) and await self._is_alive():
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        await self._ends_within(ANSWER_SECONDS)
        self._info.unlink(missing_ok=True)

    def owns(self, process: psutil.Process) -> bool:
        return bool(process.pid == self._init_pid())

    def _init_pid(self) -> int | None:
        with suppress(OSError, ValueError, KeyError):
            info = json.loads(self._info.read_bytes())
            # The id may since have gone to another process.
            if os.stat(f"/proc/{info['child-pid']}/ns/pid").st_ino == info["pid-namespace"]:
                return int(info["child-pid"])
        return None

    async def _ends_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            while await self._is_alive() or (self._process and self._process.poll() is None):
                await anyio.sleep(POLL_SECONDS)
            return True
        return False

    async def _is_alive(self) -> bool:
        """Whether bubblewrap still holds the control pipe. If that is locked, something inside runs."""
        with anyio.move_on_after(EXIT_SECONDS):
            return await pipes.tell_init(self.folder)
        return True

    async def open_shell(self, user: str | None) -> ByteStream:
        try:
            return await pipes.open_shell(self.folder)
        except ChannelClosedError as error:
            if not self._pipes.exists():
                raise SandboxLostError(f"the sandbox {self.handle} has been removed") from error
            with suppress(OSError):
                if message := as_text((self.folder / "log").read_bytes())[:1000].strip():
                    raise ChannelClosedError(message) from error
            raise

    async def start_relay(self) -> ByteStream:
        if self.record.public:
            return HostRelay()
        if not (pid := self._init_pid()):
            raise InfraError(f"the sandbox {self.handle} is not running")
        return HostRelay(["nsenter", f"--target={pid}", "--user", "--preserve-credentials", "--net"])

    async def _launch(self) -> None:
        with ExitStack() as stack:
            # In a file, as the variables may be secrets and any user can see a command line.
            options = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=self.folder))
            options.write(b"".join(os.fsencode(option) + b"\0" for option in self._options()))
            options.seek(0)
            info = stack.enter_context(self._info.open("w+b"))
            bubblewrap = [program(), "--args", str(options.fileno()), "--info-fd", str(info.fileno())]
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", SUPERVISOR, self._info, *bubblewrap, *pipes.init_command(self._prelude())],
                stdin=stack.enter_context((self.folder / "control").open("r+b", buffering=0)),
                stdout=subprocess.DEVNULL,
                stderr=stack.enter_context((self.folder / "log").open("wb")),
                pass_fds=(options.fileno(), info.fileno()),
                env={},
                start_new_session=True,
                preexec_fn=signal_reset(),
            )
            with anyio.move_on_after(ANSWER_SECONDS):
                while self._process.poll() is None and not os.pread(info.fileno(), 4096, 0).endswith(b"}\n"):
                    await anyio.sleep(POLL_SECONDS)

    def _prelude(self) -> str:
        lines = [PRELUDE]
        for number, mount in enumerate(self.record.mounts):
            target, parent = shlex.quote(mount.target), shlex.quote(posixpath.dirname(mount.target))
            lines.append(f"mkdir -p {parent}; rm -rf {target}; ln -s {MOUNTS}/{number} {target}")
        return "\n".join(lines)

    def _options(self) -> list[str | Path]:
        options: list[str | Path] = [*ISOLATION, "--as-pid-1", "--new-session", "--hostname", "sandbox"]
        options.append("--die-with-parent")
        if self.record.public:
            options.append("--share-net")
        for capability in CAPABILITIES:
            options += ["--cap-add", capability]
        if self.record.overlay:
            for layer in self.record.layers:
                options += ["--overlay-src", layer]
            options += ["--overlay", self.files, self.folder / "overlay", "/"]
        else:
            options += ["--bind", self.files, "/"]
        # If the server runs as root, the kernel's settings would otherwise be the sandbox's to change.
        options += ["--proc", "/proc", "--ro-bind", "/proc/sys", "/proc/sys"]
        options += ["--dev", "/dev", "--ro-bind", self._pipes, "/dev/.taskbay", "--chdir", "/"]
        for number, mount in enumerate(self.record.mounts):
            options += ["--ro-bind", mount.source, f"{MOUNTS}/{number}"]
        for name, value in self.record.env.items():
            options += ["--setenv", name, value]
        return options


def program() -> str:
    if not (found := shutil.which("bwrap")):
        raise InfraError("bubblewrap is not installed: on Linux, install the package `bubblewrap`")
    return found


class BubblewrapProvider(FolderProvider):
    name = "bubblewrap"
    rank = 10
    features = frozenset({"forks", "doors", "mounts"})
    sandbox_class = BubblewrapSandbox

    def __init__(self, tenant: Tenant) -> None:
        super().__init__(tenant)
        self._images = ImageStore(tenant)
        self._works = False
        self._overlays: bool | None = None

    async def obstacle(self, spec: SandboxSpec | None = None) -> str | None:
        try:
            if not self._works and (fault := await anyio.to_thread.run_sync(_probe)):
                return f"bubblewrap cannot run here ({fault}): it needs unprivileged user namespaces"
        except InfraError as error:
            return str(error)
        self._works = True
        if spec and isinstance(spec.image, str) and (obstacle := await self._image_obstacle(spec.image)):
            return obstacle
        if spec and spec.needs_door and not shutil.which("nsenter"):
            return "a door out of a bubblewrap sandbox needs nsenter: install the package `util-linux`"
        return await super().obstacle(spec)

    async def _image_obstacle(self, image: str) -> str | None:
        if os.path.isdir(image):
            if any(os.path.lexists(os.path.join(image, shell)) for shell in ("bin/sh", "usr/bin/sh")):
                return None
            return f"the folder {image} is not a root file system, as it has no /bin/sh: try --sandbox local"
        return await self._images.obstacle(image)

    async def has_image(self, image: str) -> bool:
        return await self._images.has(image)

    async def image_id(self, image: str) -> str | None:
        return await self._images.image_id(image)

    async def describe(self, spec: SandboxSpec, progress: Progress | None) -> Record:
        image = await self._images.get(spec.image, progress)
        if self._overlays is None:
            self._overlays = await anyio.to_thread.run_sync(_can_overlay, self.subfolder("probes"))
        return Record(
            server=self.tenant.server,
            workdir=posixpath.join(image.workdir, spec.workdir) if spec.workdir else image.workdir,
            entrypoint=image.entrypoint,
            env=DEFAULT_ENV | image.env | spec.env,
            public=spec.network == "public",
            layers=image.layers,
            # Another user's folder could be seen through an overlay, but not changed.
            overlay=self._overlays and not _is_anothers_folder(str(spec.image)),
        )

    async def prepare(self, spec: SandboxSpec, progress: Progress | None = None) -> None:
        async with self._prepared(spec, progress):
            pass

    async def start(self, spec: SandboxSpec, progress: Progress | None = None) -> Sandbox:
        return await self._images.with_waits(partial(self._start, spec, progress), progress)

    async def _start(self, spec: SandboxSpec, progress: Progress | None) -> Sandbox:
        async with self._prepared(spec, progress) as (image, record):
            if record.overlay:
                return await self._create(record)
            return await self._images.with_room_to_copy(image, partial(self._create, record))

    async def trim_cache(self, max_bytes: int) -> None:
        await self._images.trim(max_bytes)

    async def clean(self, *, dry_run: bool = False) -> int:
        """Earlier versions kept their images and set-ups in this provider's own folder."""
        return await super().clean(dry_run=dry_run) + await self._images.clean(dry_run=dry_run)

    async def count_shared(self) -> int:
        return await self._images.clean(dry_run=True)

    async def close(self) -> None:
        self._images.close()

    @asynccontextmanager
    async def _prepared(
        self, spec: SandboxSpec, progress: Progress | None
    ) -> AsyncIterator[tuple[StoredImage, Record]]:
        """The spec's image with its set-up, which is not evicted meanwhile."""
        if obstacle := await self.obstacle(spec):
            raise InfraError(obstacle)
        store = self._images
        try:
            with ExitStack() as holds:
                image = await store.held(holds, partial(store.get, spec.image, progress))
                record = await self.describe(spec, progress)
                first = 0
                if not os.path.isdir(str(spec.image)):
                    whole = not (record.overlay and can_stack(image))
                    first = len(image.layers) if whole else 0
                    image = await store.held(holds, partial(for_one_user, store, image, whole=whole))
                if spec.setup:
                    name = digest(
                        self.name, spec.setup, record.workdir, record.overlay, spec.env, spec.setup_network
                    )
                    changes = {"layers": image.layers[first:], "public": spec.setup_network == "public"}
                    make = partial(self._set_up, spec.setup, record.model_copy(update=changes), progress)
                    image = await store.held(holds, partial(store.with_layer, image, name, make))
                yield image, record.model_copy(update={"layers": image.layers[first:], "mounts": spec.mounts})
        except OSError as error:
            raise InfraError(f"the {self.name} sandbox did not start: {error}") from error

    async def _set_up(self, setup: str, record: Record, progress: Progress | None, layer: Path) -> None:
        if progress:
            progress("Setting up the image")
        sandbox = await self._create(record)
        try:
            await sandbox.set_up(setup)
            await sandbox.halt()
            sandbox.files.rename(layer)
        finally:
            await sandbox.close()


def _is_anothers_folder(image: str) -> bool:
    return os.path.isdir(image) and os.stat(image).st_uid != os.geteuid()


def _probe(*options: str) -> str | None:
    """What bubblewrap says if it cannot run a trivial sandbox."""
    mounts = ["--ro-bind", "/", "/", "--proc", "/proc"]
    command = [program(), *ISOLATION, *mounts, *options, "/bin/sh", "-c", ":"]
    tried = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    return (tried.stderr.strip() or f"exit code {tried.returncode}") if tried.returncode else None


def _can_overlay(parent: Path) -> bool:
    """It depends on bubblewrap's version, on the kernel and on the state folder's file system."""
    with draft_folder(parent) as folder:
        lower, upper, work = (tempfile.mkdtemp(dir=folder) for _ in range(3))
        return _probe("--overlay-src", lower, "--overlay", upper, work, "/tmp") is None
