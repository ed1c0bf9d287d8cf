"""The process that holds a sandbox's mounts and is the ancestor of its processes. It runs `holder.sh`.

The mounts are in its own namespace, so they never show on the host and end with it. It outlives its server,
for a later one to take over or remove.
"""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import IO

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import CpuUse, SandboxLostError
from taskbay.sandboxes.channel import script
from taskbay.sandboxes.oci import programs
from taskbay.sandboxes.oci.programs import Command
from taskbay.sandboxes.pool import ANSWER_SECONDS

STARTED = "taskbay-started"
# Columns of /proc/PID/stat, counted from the one after the program's name.
STATE, TIMES, EXIT_STATUS = 0, slice(11, 15), 49


class Holder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parent: subprocess.Popen[bytes] | None = None
        self._killed: int | None = None

    async def start(self, device: IO[bytes] | None, layers: list[str], runtime: Command) -> None:
        """Mounts the disk and the overlay, and runs `runtime`."""
        # Without `volatile`, each unmount would wait for the whole disk to be written out.
        options = "volatile,index=off,metacopy=off"
        namespaces = ["--mount", "--propagation", "slave", "--pid", "--fork"]
        if programs.is_rootless():
            options += ",userxattr"
            namespaces += programs.AS_ROOT
        holder = ["/bin/sh", "-c", script(Path(__file__).with_suffix(".sh")), "taskbay-holder"]
        arguments = [device.name if device else "", ":".join(reversed(layers)), options, *runtime]
        # As stdin, the device stays attached until it is mounted, even if the server dies.
        stdin = device or subprocess.DEVNULL
        command = ["unshare", *namespaces, *holder, *arguments]
        self._parent = programs.launch(command, stdin=stdin, cwd=self._folder)
        output = await programs.read_output(self._parent, until=STARTED)
        if STARTED not in output:
            raise InfraError(f"the container did not start: {output or 'it gave no reason'}")

    def kill(self) -> None:
        """Begins to end every process, and so every mount."""
        with suppress(SandboxLostError, ProcessLookupError):
            self._killed = self.find()
            os.kill(self._killed, signal.SIGKILL)

    async def stop(self) -> None:
        self.kill()
        with anyio.move_on_after(ANSWER_SECONDS):
            if self._killed:
                await programs.wait_for_id(self._killed)
                self._killed = None
            if self._parent:  # As the last in the namespace, it does the unmounting.
                await programs.wait_for(self._parent)
            return
        raise InfraError(f"the processes of the sandbox {self._folder.name} do not end")

    def find(self) -> int:
        """Its id. Raises `SandboxLostError` if it has ended, which nothing in the container can cause."""
        with suppress(OSError, ValueError):
            pid = int((self._folder / "holder.pid").read_text())
            # The id may since have gone to another process.
            if self._folder.samefile(f"/proc/{pid}/cwd"):
                return pid
        how = "was killed from outside" if self._folder.exists() else "has been removed"
        raise SandboxLostError(f"the sandbox {self._folder.name} {how}")

    @property
    def disk(self) -> Path:
        return Path(f"/proc/{self.find()}/cwd/disk")

    def enter(self, command: Command) -> Command:
        """`command` as it runs beside the holder: as root, in the sandbox's folder, outside the container."""
        return [*self._nsenter(), "--mount", "--pid", "--wd", *command]

    def enter_network(self, pid: str) -> list[str]:
        """What runs a command of the host's in the network of that process."""
        return [*self._nsenter(), f"--net={self.process(pid)}/ns/net"]

    def _nsenter(self) -> list[str]:
        user = ["--user", "--preserve-credentials"] if programs.is_rootless() else []
        return ["nsenter", f"--target={self.find()}", *user]

    def process(self, pid: str) -> Path:
        """The /proc folder of a process, by its id in the holder's namespace."""
        return self._proc / pid

    def exit_status(self, pid: str) -> int | None:
        """As `wait` would give it. None while that child of the holder runs."""
        columns = _stat(self.process(pid))
        return int(columns[EXIT_STATUS]) if columns[STATE] == "Z" else None

    def has_cpu_time_limit(self, pid: str) -> bool:
        """The kernel enforces these with a SIGKILL."""
        limits = (self.process(pid) / "limits").read_text()
        return bool(re.search(r"(?m)^Max (cpu time|realtime timeout) +\S+ +\d", limits))

    def cpu_use(self) -> CpuUse:
        """Of the processes that exist, and those that they have waited for."""
        ticks, is_runnable = 0, False
        for process in self._proc.glob("[0-9]*"):
            with suppress(OSError):
                ticks += sum(map(int, _stat(process)[TIMES]))
                threads = (process / "task").iterdir()
                is_runnable = is_runnable or any(_stat(thread)[STATE] in "RD" for thread in threads)
        return CpuUse(ticks / os.sysconf("SC_CLK_TCK"), is_runnable)

    @property
    def _proc(self) -> Path:
        return Path(f"/proc/{self.find()}/root/proc")


def _stat(process: Path) -> list[str]:
    return (process / "stat").read_bytes().rpartition(b")")[2].decode().split()
