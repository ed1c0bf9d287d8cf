"""A sandbox that is a folder, a holder process and a container.

Its record is written first and removed last, so whatever exists can be reaped.
"""

import errno
import json
import os
import secrets
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import ByteStream

from taskbay.model import InfraError, sole_cause
from taskbay.sandboxes import pipes, usage
from taskbay.sandboxes.base import (
    CpuUse,
    DiskSpace,
    Network,
    Sandbox,
    SandboxBrokenError,
    SandboxFileError,
    SandboxLostError,
)
from taskbay.sandboxes.channel import PipeStream
from taskbay.sandboxes.disk_limits import OwnDiskSpace
from taskbay.sandboxes.door.relay import HostRelay
from taskbay.sandboxes.folders import RECORD
from taskbay.sandboxes.oci import cgroups, disks, network, programs
from taskbay.sandboxes.oci.config import READY, Record, container_config, container_name, process_config
from taskbay.sandboxes.oci.holder import Holder
from taskbay.sandboxes.oci.programs import Command
from taskbay.sandboxes.oci.snapshots import Snapshots
from taskbay.sandboxes.oci.users import MAX_DATABASE_BYTES, User, find_user, image_user
from taskbay.sandboxes.pool import ANSWER_SECONDS
from taskbay.sandboxes.shell import ShellSandbox

POLL_SECONDS = 0.005
# How long process 1 may take to end, after its shells have.
EXIT_SECONDS = 1
FULL_BELOW_BYTES = 2**20
MEASURE = """find disk/upper -printf '%b\\n' 2>/dev/null |
    awk -v least="$0" '{ sum += $1 * 512 < least ? least : $1 * 512 } END { printf "%.0f", sum }'"""


class OciSandbox(ShellSandbox):
    def __init__(self, folder: Path, record: Record) -> None:
        super().__init__(folder.name, record.workdir)
        self.folder = folder
        self.record = record
        self.entrypoint = record.entrypoint
        self.holder = Holder(folder)
        self._snapshots = Snapshots(folder.parents[1] / "forks")
        self._name = container_name(folder)
        self._cgroups = [parent / self._name for parent in record.cgroup_parents]
        self._cpu = usage.CpuTotal(self.holder.cpu_use)
        self._switching = anyio.Lock()

    # --- Starting ---

    @classmethod
    async def start(cls, live: Path, record: Record) -> "OciSandbox":
        sandbox = cls(live / secrets.token_hex(10), record)
        try:
            # What is half started could not be removed for certain.
            with anyio.move_on_after(ANSWER_SECONDS, shield=True) as patience:
                await sandbox._create()
            if patience.cancelled_caught:
                raise InfraError(f"the container did not start in {ANSWER_SECONDS} seconds")
            await sandbox.initialize()
        except BaseException as error:
            await sandbox.close()
            if isinstance(error, OSError | SandboxBrokenError):
                raise InfraError(f"the container did not start: {error}") from error
            raise
        return sandbox

    async def _create(self) -> None:
        self.folder.mkdir()
        self._save()
        for name in self.record.inherited:
            self._snapshots.use(name, self.handle)
        layers = self._lay_out()
        with ExitStack() as stack:
            device = None
            if self.record.disk_mb is not None:
                path = self.folder / "disk.img"
                device = await anyio.to_thread.run_sync(disks.make_disk, path, self.record.disk_mb)
                stack.enter_context(device)
            await self.holder.start(device, layers, self._run_command())
        await self._connect(self.record.public)

    def _save(self) -> None:
        draft = self.folder / "draft.json"
        draft.write_text(self.record.model_dump_json())
        draft.replace(self.folder / RECORD)

    def _lay_out(self) -> list[str]:
        """Fills the folder, and gives the overlay's layers, lowest first."""
        for name in ("root", "disk", "l", "network", "network/etc"):
            (self.folder / name).mkdir()
        # As a layer: what is written to a mounted file would not count towards the sandbox's disk.
        etc = self.folder / "network" / "etc"
        etc.chmod(0o755)
        for name, content in network.etc_files(self.record.shares_network).items():
            (etc / name).write_bytes(content)
            (etc / name).chmod(0o644)
        pipes.make_pipes(self.folder)
        if any("\n" in path for path in self.record.writable or ()):
            raise InfraError("a writable folder's name cannot hold a line break")
        (self.folder / "writable").write_text("".join(f"{path}\n" for path in self.record.writable or ()))
        (self.folder / "config.json").write_text(json.dumps(container_config(self.record, self.folder)))
        layers = [*self.record.layers, etc.parent, *map(self._snapshots.layer, self.record.inherited)]
        # Short names, as all must fit one page.
        links = {f"l/{number}": layer for number, layer in enumerate(layers)}
        for link, layer in links.items():
            (self.folder / link).symlink_to(layer)
        return list(links)

    def _runtime(self, *arguments: str) -> Command:
        manager = []
        if os.path.basename(self.record.runtime) == "crun":
            manager = ["--cgroup-manager", "cgroupfs" if self.record.has_cgroups else "disabled"]
        return [self.record.runtime, "--root", self.folder / "state", *manager, *arguments]

    def _run_command(self) -> Command:
        # A user may have only 200 keyrings, and the filter blocks their use.
        return self._runtime("run", "--detach", "--no-new-keyring", "--pid-file", "init.pid", self._name)

    # --- Shells ---

    async def open_shell(self, user: str | None) -> ByteStream:
        if user is None:
            return await pipes.open_shell(self.folder)
        process = process_config(self.record, await self._find_user(user), ["/bin/sh", "-s"])
        # In memory, as the disk may be full. It is not on the command line, as the variables may be secrets.
        with open(os.memfd_create("process"), "w", closefd=True) as file:
            json.dump(process, file)
            file.flush()
            command = self._runtime("exec", "--process", f"/proc/self/fd/{file.fileno()}", self._name)
            return _RuntimeShell(self.holder.enter(command), file.fileno())

    async def _find_user(self, user: str) -> User:
        """The image's users come first, so that an agent can neither change nor remove one."""
        with suppress(InfraError):
            return image_user(user, self.record.layers)
        databases = []
        for path in ("/etc/passwd", "/etc/group"):
            try:
                databases.append((await self.read(path, limit=MAX_DATABASE_BYTES)).data)
            except SandboxFileError:
                databases.append(b"")
        return find_user(user, *databases)

    async def kill_processes(self) -> None:
        if "CAP_KILL" not in self.record.capabilities:  # Root could then kill only its own.
            await self.run("kill -9 -1", timeout=ANSWER_SECONDS, cwd="/")
        await super().kill_processes()

    async def restart(self) -> None:
        if await self._was_killed_from_outside():
            raise SandboxLostError(f"the sandbox {self.handle} was killed from outside")
        output = "no answer"
        with anyio.move_on_after(ANSWER_SECONDS):
            await self._disconnect()
            await programs.call(self.holder.enter(self._runtime("delete", "--force", self._name)))
            (self.folder / "init.pid").unlink(missing_ok=True)
            # Only now, as a process of the container could have held the pipe's lock.
            with (self.folder / "control").open("r+b", 0) as control:
                _, output = await programs.call(self.holder.enter(self._run_command()), control)
        if READY not in output:
            self.holder.find()  # Raises if it was lost meanwhile.
            raise SandboxBrokenError(f"the sandbox can no longer start: {output[:500]}")
        await self._connect(self.record.public)

    async def _was_killed_from_outside(self) -> bool:
        """Only the kernel or the host can send process 1 a SIGKILL."""
        try:
            with anyio.move_on_after(EXIT_SECONDS):
                while (status := self.holder.exit_status(self._init_pid())) is None:
                    await anyio.sleep(POLL_SECONDS)
            if status != signal.SIGKILL or cgroups.has_killed_for_memory(self._cgroups):
                return False
            return not self.holder.has_cpu_time_limit(self._init_pid())
        except OSError:  # The last restart failed, or the sandbox is gone.
            self.holder.find()
            return False

    def _init_pid(self) -> str:
        return (self.folder / "init.pid").read_text().strip()

    async def check_alive(self) -> None:
        """Raises `SandboxLostError` if it has been killed, whether or not a server was there to see it."""
        with suppress(OSError):
            if self.holder.exit_status(self._init_pid()) is None:
                return
        if await self._was_killed_from_outside():
            raise SandboxLostError(f"the sandbox {self.handle} was killed from outside")

    # --- Network ---

    async def start_relay(self) -> ByteStream:
        if self.record.shares_network:
            return HostRelay()
        return HostRelay(self.holder.enter_network(self._init_pid()))

    async def set_network(self, network: Network) -> None:
        if not self.record.switches_network:
            raise InfraError("this sandbox was not started with `switches_network`")
        public = network == "public"
        async with self._switching:
            if public != self.record.public:
                with anyio.CancelScope(shield=True):
                    await self._disconnect()
                    await self._connect(public)
                self.record = self.record.model_copy(update={"public": public})
                self._save()

    async def _connect(self, public: bool) -> None:
        if public and not self.record.shares_network:
            _, output = await programs.call(self.holder.enter(["/bin/sh", "-c", network.CONNECT]))
            if output != "1":
                raise InfraError(f"slirp4netns did not give the sandbox a network {output}".strip())

    async def _disconnect(self) -> None:
        if (self.folder / "network.pid").exists():
            code, output = await programs.call(self.holder.enter(["/bin/sh", "-c", network.DISCONNECT]))
            if code:
                raise InfraError(f"the sandbox's network was not cut: {output}")

    # --- Measures ---

    async def disk_space(self) -> DiskSpace:
        host = usage.disk_space(self.folder.parent)
        if self.record.disk_mb is None:
            return host
        own = usage.disk_space(self.holder.disk)
        # Its own disk is a sparse file, which cannot grow on a full host.
        if host.free < FULL_BELOW_BYTES <= own.free:
            return host
        return OwnDiskSpace(own.total, own.free)

    async def written_bytes(self) -> int:
        """For a fork, this includes what its ancestors wrote."""
        if self.record.disk_mb is not None:
            disk = os.statvfs(self.holder.disk)
            used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize
            return max(used, (disk.f_files - disk.f_ffree) * usage.FILE_BYTES)
        _, total = await programs.call(self.holder.enter(["/bin/sh", "-c", MEASURE, str(usage.FILE_BYTES)]))
        if not total.isdecimal():
            raise InfraError(f"the sandbox's files cannot be measured: {total}")
        return self.record.inherited_bytes + int(total)

    async def cpu_use(self) -> CpuUse:
        use = await self._cpu.read()
        return CpuUse(use.seconds / min(self.record.cpus or 1, 1), use.is_runnable)

    # --- Forking ---

    async def fork(self, count: int) -> list[Sandbox]:
        """Its changes are copied once, into a layer that all the forks share."""
        # A sandbox that can start no shell is lost or broken, and this says which.
        await self.channels.drop(await self.channels.open(None))
        forks: list[Sandbox] = []

        async def start_one() -> None:
            forks.append(fork := await self.start(self.folder.parent, record))
            fork.known_users = self.known_users
            fork._take_up(record.inherited_bytes)

        try:
            name = self._snapshots.reserve(self.handle)
        except OSError as error:
            raise InfraError(f"the sandbox's files cannot be copied: {error.strerror}") from error
        try:
            await self._snapshots.fill(name, self.holder)
            inherited = {"inherited": (*self.record.inherited, name)}
            record = self.record.model_copy(
                update={**inherited, "inherited_bytes": await self.written_bytes()}
            )
            async with anyio.create_task_group() as group:
                for _ in range(count):
                    group.start_soon(start_one)
        except BaseException as error:
            for fork in forks:
                await fork.close()
            raise sole_cause(error) from None
        finally:
            with anyio.CancelScope(shield=True):
                await self._snapshots.release(name, self.handle)
        return forks

    def _take_up(self, size: int) -> None:
        """Leaves a fork as much room as its parent had. The blocks are reserved, and never written."""
        if self.record.disk_mb is not None:
            with (self.holder.disk / "inherited").open("xb") as file, suppress(OSError):
                os.posix_fallocate(file.fileno(), 0, size)

    # --- Removing ---

    async def keep_changes(self, layer: Path) -> None:
        """Ends the sandbox, and moves what it changed to `layer`. It must have no disk of its own."""
        await self.channels.close()
        await self.holder.stop()
        (self.folder / "disk" / "upper").replace(layer)

    async def remove(self) -> None:
        with suppress(FileNotFoundError):  # Another has removed it.
            await self.holder.stop()
            await self._remove_cgroups()
            await programs.remove(*(path for path in self.folder.iterdir() if path.name != RECORD))
            for name in self.record.inherited:
                await self._snapshots.release(name, self.handle)
            (self.folder / RECORD).unlink(missing_ok=True)
            self.folder.rmdir()

    async def _remove_cgroups(self) -> None:
        deadline = anyio.current_time() + ANSWER_SECONDS
        for group in self._cgroups:
            while group.exists():
                try:
                    group.rmdir()
                except FileNotFoundError:
                    pass
                except OSError as error:
                    if error.errno != errno.EBUSY or anyio.current_time() > deadline:
                        raise InfraError(f"{group} cannot be removed: {error.strerror}") from error
                    await anyio.sleep(POLL_SECONDS)


class _RuntimeShell(PipeStream):
    """Another user's shell. The runtime stays as its parent, since the holder would not reap it."""

    def __init__(self, command: Command, passed: int) -> None:
        self._process = programs.launch(
            command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, pass_fds=[passed]
        )
        super().__init__(self._process.stdout, self._process.stdin)

    async def aclose(self) -> None:
        await super().aclose()
        pipes.reap_later(self._process)
