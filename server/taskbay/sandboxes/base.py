"""What every sandbox provider offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from platform import machine
from typing import ClassVar, Literal

import anyio
from anyio.abc import AsyncResource, ByteStream
from pydantic import Field

from taskbay.model import MAX_RESULT_BYTES, Frozen, InfraError, TaskbayError, as_text
from taskbay.sandboxes.allow_lists import AllowedHosts

Network = Literal["none", "public"]
Feature = Literal[
    "builds",
    "services",
    "users",
    "network",
    "limits",
    "restrictions",
    "platforms",
    "forks",
    "doors",
    "mounts",
]
Progress = Callable[[str], None]
MAX_TRANSFER_BYTES = 256 * 2**20
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class SandboxLostError(InfraError):
    """The sandbox was ended from outside, or its engine or node went away. Nothing inside can cause this."""


class NodeLostError(SandboxLostError):
    """One machine of several went away, so a new sandbox is likely to work."""


class SandboxBrokenError(TaskbayError):
    """The sandbox is still there, but what ran inside has made it unusable (say, by deleting `/bin/sh`)."""


class SandboxFileError(TaskbayError):
    """A file in the sandbox could not be read or written. The message is the cause alone."""


class SandboxFileMissingError(SandboxFileError):
    """There is nothing at that path."""


class SandboxFileTooLargeError(SandboxFileError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"It is larger than {limit:,} bytes")


class Build(Frozen):
    """An image to build from a folder. Built once and cached by the folder's content."""

    context: Path
    dockerfile: str = "Dockerfile"
    args: dict[str, str] = {}
    target: str | None = None
    network: Network = "public"
    timeout_seconds: float = 600


class Mount(Frozen):
    """A folder of the server's that a sandbox can read and run. It is no part of its image or disk."""

    source: Path
    """Its files keep their modes, so a sandbox's other users can read only what anyone can."""
    target: str = Field(pattern=r"^(/[^/.\x00\n][^/\x00\n]*)+$")
    """An absolute path outside the workdir, such as `/opt/taskbay/NAME`."""
    key: str = Field(min_length=1)
    """Stands for the content, which must not change: a provider may keep one copy for each key."""


class SandboxSpec(Frozen):
    image: str | Build
    """An image's name. For providers with no engine, it may be a folder."""
    setup: str | None = None
    """A shell script, run as root in the workdir before the sandbox is handed over.

    Providers keep its effect on the files and run it once per image, so it must start no process that
    has to live on. If it exits non-zero, the start fails with an `InfraError` that quotes its last lines.
    """
    setup_network: Network = "none"
    workdir: str | None = None
    """None is the image's own. It is created if missing."""
    user: str | None = None
    """A name or uid. None is the image's own."""
    env: dict[str, str] = {}
    cpus: float | None = None
    memory_mb: int | None = None
    max_processes: int = 4096
    disk_mb: int | None = None
    """The most that it may write. Where the provider cannot stop a write, the episode watches the size."""
    platform: str | None = None
    """Such as `linux/amd64`. None is the machine's own."""
    cap_drop: tuple[str, ...] = ()
    """Capabilities to take away, as Docker names them, or `ALL`."""
    no_new_privileges: bool = False
    read_only: bool = False
    """Whether only `writable` folders and `tmpfs` can be written to."""
    writable: tuple[str, ...] = ()
    """Folders that stay writable under `read_only`, with what the image has in them."""
    tmpfs: tuple[str, ...] = ()
    """Folders in memory, which start empty. Each is `FOLDER` or `FOLDER:MOUNT_OPTIONS`."""
    network: Network = "none"
    switches_network: bool = False
    """Whether `Sandbox.set_network` will be called."""
    switches_user: bool = False
    """Whether the task relies on two users being kept apart."""
    services: tuple["Service", ...] = ()
    """Side containers, started in this order, each healthy before the next, on a network of their own."""
    has_door: bool = Field(default=False, repr=False)
    """Whether `Sandbox.listen` will be called."""
    allowed_hosts: AllowedHosts | None = Field(default=None, repr=False)
    """What it reaches through our proxy while it has no network. A lease sees to that, not the provider.

    None is no proxy. An empty list has one, for the hosts of a later phase.
    """
    mounts: tuple[Mount, ...] = Field(default=(), repr=False)

    @property
    def needs_door(self) -> bool:
        return self.has_door or self.allowed_hosts is not None


class Service(Frozen):
    """A side container that runs its own program. The others reach it by `name`; the agent's is `main`."""

    name: str
    spec: SandboxSpec
    command: tuple[str, ...] | None = None
    entrypoint: tuple[str, ...] | None = None
    aliases: tuple[str, ...] = ()
    healthcheck: tuple[str, ...] | None = None
    """A program and its arguments, tried until it exits 0. None is the image's own check, if any."""
    ready_timeout_seconds: float = 120
    runs_once: bool = False
    """Ready means that it has exited 0."""


def is_native(platform: str | None) -> bool:
    """Whether images for `platform` run on this machine as they are."""
    if platform is None:
        return True
    system, _, rest = platform.lower().partition("/")
    architecture, own = rest.partition("/")[0], machine().lower()
    return system == "linux" and _ARCHITECTURES.get(architecture, architecture) in (
        "",
        _ARCHITECTURES.get(own, own),
    )


@dataclass(frozen=True)
class Result:
    """How a command ended. Its stdout and stderr are one stream, in the order written."""

    exit_code: int | None
    """None if it timed out, or took the sandbox's shell down with it."""
    head: bytes
    tail: bytes = b""
    omitted: int = 0
    """Bytes dropped between `head` and `tail`. If 0, `head` is the whole output."""
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def text(self) -> str:
        gap = f"\n[... {self.omitted:,} bytes cut ...]\n" if self.omitted else ""
        return as_text(self.head + gap.encode() + self.tail)


@dataclass(frozen=True)
class Chunk:
    data: bytes
    file_size: int


@dataclass(frozen=True)
class DiskSpace:
    """Of the disk that a sandbox writes to, in bytes."""

    total: int
    free: int


@dataclass(frozen=True)
class CpuUse:
    seconds: float
    """Processor time that the sandbox's processes have had so far, those that have ended included.

    Under a limit of less than one CPU, a second's allowance counts as a second.
    """
    is_runnable: bool
    """Whether any of them is running, or waiting for a processor or the disk, at this moment."""


class Door(AsyncResource):
    """A port on a sandbox's own 127.0.0.1, whose connections come to us. Closing it ends them too."""

    port: int

    @abstractmethod
    async def accept(self) -> ByteStream:
        """The next connection, for one caller at a time.

        Raises `anyio.ClosedResourceError` once the door or its sandbox has been closed, and `InfraError`
        if the door has failed, which nothing inside can cause.
        """

    async def connect(self, host: str, port: int) -> ByteStream:
        """To the sandbox's loopback or a side service, with no process inside. Raises `OSError`."""
        raise ConnectionRefusedError(f"nothing in the sandbox answers at {host}:{port}")


class Sandbox(ABC):
    """A running sandbox. Relative paths start at `workdir`; `user=None` is the spec's user.

    Methods may be called concurrently. Any of them may raise `SandboxLostError` or `SandboxBrokenError`.
    """

    handle: str
    """Finds this sandbox again through `Provider.attach`."""
    workdir: str
    """The absolute path that commands see. Under `local` it is not the spec's."""
    scratch: str
    """A folder outside the workdir for our own files: `/tmp`, or under `local` one of this sandbox's own."""
    entrypoint: tuple[str, ...] = ()
    """The image's own ENTRYPOINT, which providers do not run."""
    command_env: Mapping[str, str] = {}
    """Variables that `run` and `spawn` add beneath their own `env`, where the provider has `doors`."""

    @abstractmethod
    async def run(
        self,
        command: str,
        *,
        timeout: float,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        max_output: int = MAX_RESULT_BYTES,
    ) -> Result:
        """Runs `command` in a new bash (sh if there is none) with an empty stdin.

        It returns when that shell exits, and background processes live on. A timeout or a
        cancellation kills the command with its children.
        """

    @abstractmethod
    async def read(
        self, path: str, *, offset: int = 0, limit: int = MAX_TRANSFER_BYTES, user: str | None = None
    ) -> Chunk:
        """Up to `limit` bytes of a regular file. Raises `SandboxFileError`."""

    @abstractmethod
    async def write(self, path: str, data: bytes, *, user: str | None = None) -> None:
        """Writes a whole file or, with `SandboxFileError`, changes nothing.

        It creates parent folders, follows symlinks and keeps an existing file's mode and owner.
        """

    @abstractmethod
    async def upload(self, archive: bytes, folder: str, *, user: str | None = None) -> None:
        """Unpacks a tar archive into `folder`, creating it. Raises `SandboxFileError`."""

    @abstractmethod
    async def download(
        self,
        path: str,
        *,
        exclude: Sequence[str] = (),
        limit: int = MAX_TRANSFER_BYTES,
        user: str | None = None,
    ) -> bytes:
        """A tar archive of a folder's content, or of one file under its own name, with links left as links.

        Raises `SandboxFileError`, also past `limit`. The archive is untrusted: see `archives.unpack`.
        """

    @abstractmethod
    async def spawn(
        self, command: str, *, user: str | None = None, env: Mapping[str, str] | None = None
    ) -> ByteStream:
        """Starts a long-lived program and gives its stdin and stdout. Closing the stream ends it."""

    @abstractmethod
    async def connect(self, host: str, port: int) -> ByteStream:
        """A TCP connection opened from inside the sandbox. Raises `OSError` if nothing listens."""

    @abstractmethod
    async def kill_processes(self) -> None:
        """Ends every process that commands have left behind. Files and side services stay."""

    @abstractmethod
    async def close(self) -> None:
        """Removes the sandbox and its services. Safe to call twice, or after it was lost."""

    async def rewrite(
        self, path: str, change: Callable[[bytes], bytes], *, limit: int, user: str | None = None
    ) -> None:
        """Reads a file of up to `limit` bytes, and writes what `change` makes of it unless that raises."""
        chunk = await self.read(path, limit=limit, user=user)
        if chunk.file_size > limit:
            raise SandboxFileTooLargeError(limit)
        await self.write(path, change(chunk.data), user=user)

    async def disk_space(self) -> DiskSpace | None:
        """Quick. This and the next two give None where the provider cannot tell."""
        return None

    async def written_bytes(self) -> int | None:
        """How much of that disk this sandbox has taken since it started. It may be slow."""
        return None

    async def cpu_use(self) -> CpuUse | None:
        return None

    async def fork(self, count: int) -> list["Sandbox"]:
        """New sandboxes with this one's files as they are now, and no processes. They outlive it."""
        raise InfraError("this sandbox cannot be forked")

    async def listen(self, port: int = 0) -> Door:
        """Opens a door at `port`, or at any free one. Raises `OSError` if that port is taken.

        It needs no network and no program in the image. It outlives `kill_processes`, and no fork has it.
        """
        raise InfraError("this sandbox has no door to the server")

    async def set_network(self, network: Network) -> None:
        raise InfraError("this sandbox cannot change its network")

    async def service(self, name: str) -> "Sandbox":
        """One of the spec's side services, to run commands in."""
        raise InfraError(f"this sandbox has no service {name!r}")


@dataclass(frozen=True)
class Tenant:
    """Whose sandboxes these are."""

    home: Path
    """The state folder. Providers keep files under `home/sandboxes` and label containers with it."""
    server: str
    """One of the servers that share `home`."""


class Provider(ABC):
    """Starts sandboxes. Making one is free: it touches no engine until first used."""

    name: str = "unnamed"
    """`make_provider` sets it to the entry point's."""
    isolates: ClassVar[bool] = True
    """Whether a sandbox has a file system and processes of its own."""
    features: ClassVar[Collection[Feature]] = ("builds", "services", "users", "network", "limits")
    """What it can enforce. `obstacle` refuses a spec that needs more."""
    is_remote: ClassVar[bool] = False
    """Whether it reaches past this machine. Such a one is used only when it is named."""
    is_fast: ClassVar[bool] = False
    """Whether it starts a sandbox in tens of milliseconds, which `doctor` points out."""
    rank: ClassVar[int] = 0
    """`auto` takes the highest that works, and never 0."""
    is_automatic = False
    """Whether `auto` chose it, so that the user has not asked for what sets it apart."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant

    def __init_subclass__(cls) -> None:
        # `refusal` is the first release's name for `obstacle`. A provider may define or call either.
        if method := vars(cls).get("obstacle") or vars(cls).get("refusal"):
            for name in ("obstacle", "refusal"):
                setattr(cls, name, method)

    async def resolve(self) -> "Provider":
        """The provider that does the work: this one, unless it chooses among others. Raises `InfraError`."""
        return self

    async def image_id(self, image: str) -> str | None:
        """A text that changes when `image` comes to mean other content. None if that is not known."""
        return None

    def keep_warm(self, count: int) -> None:  # noqa: B027
        """Asks for so many started sandboxes to be kept ready for each spec in recent use."""

    async def obstacle(self, spec: SandboxSpec | None = None) -> str | None:
        """Why this provider cannot run here, or cannot honour `spec`, and what to do about it.

        This holds `spec` to `features`. A provider that checks more ends by calling it.
        """
        if spec is None:
            return None
        is_restricted = bool(spec.cap_drop or spec.no_new_privileges or spec.read_only or spec.tmpfs)
        needs: list[tuple[Feature, str, bool]] = [
            ("builds", "an image built from a Dockerfile", isinstance(spec.image, Build)),
            ("services", "side services", bool(spec.services)),
            ("users", "a second user", spec.switches_user or spec.user not in (None, "root", "0")),
            ("network", "a network that changes", spec.switches_network),
            ("limits", "a CPU limit", spec.cpus is not None),
            ("limits", "a memory limit", spec.memory_mb is not None),
            ("restrictions", "dropped privileges or a read-only system", is_restricted),
            ("platforms", f"the platform {spec.platform}", not is_native(spec.platform)),
            ("doors", "a door to allowed hosts or to a model", spec.needs_door),
            ("mounts", "a read-only folder of the server's", bool(spec.mounts)),
        ]
        if unmet := [need for feature, need, is_asked in needs if is_asked and feature not in self.features]:
            return f"the {self.name} sandbox cannot give {' or '.join(unmet)}: use --sandbox docker"
        return None

    refusal = obstacle

    @abstractmethod
    async def has_image(self, image: str) -> bool:
        """Whether a start would need no download."""

    @abstractmethod
    async def start(self, spec: SandboxSpec, progress: Progress | None = None) -> Sandbox:
        """Pulls, builds and sets up as needed. After an `InfraError` or a cancellation nothing is left."""

    @abstractmethod
    async def attach(self, handle: str) -> Sandbox:
        """Takes over a sandbox that a stopped server left. Raises `SandboxLostError`."""

    @abstractmethod
    async def reap(self, is_wanted: Callable[[str, str], bool]) -> int:
        """Removes this home's sandboxes for which `is_wanted(server, handle)` is false, and counts them."""

    async def prepare(self, spec: SandboxSpec, progress: Progress | None = None) -> None:
        """Pulls, builds and sets up, so that a later start is quick."""
        sandbox = await self.start(spec, progress)
        with anyio.CancelScope(shield=True):
            await sandbox.close()

    async def trim_cache(self, max_bytes: int) -> None:  # noqa: B027
        """Removes the least recently used of what it fetched or built, but nothing in use, to fit."""

    async def list_handles(self) -> set[str]:
        """Of this home's sandboxes, whichever server started them."""
        handles = set()

        def keep(server: str, handle: str) -> bool:
            handles.add(handle)
            return True

        await self.reap(keep)
        return handles

    async def retry_removals(self) -> None:  # noqa: B027
        """Called now and then, to remove the sandboxes that could not be removed when they were closed."""

    async def clean(self, *, dry_run: bool = False) -> int:
        """Removes this home's cached builds and set-ups that are not in use, and counts them."""
        return 0

    async def count_shared(self) -> int:
        """How many of those are in the image store, which the providers with no engine share."""
        return 0

    async def close(self) -> None:  # noqa: B027
        """Lets go of the engine. Sandboxes that are still open stay."""
