"""A sandbox that is a set of namespaces. Its channels are named pipes, so it outlives its server."""

import errno
import json
import logging
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
import anyio.to_thread
import psutil
from anyio.abc import ByteStream

from taskbay.model import InfraError
from taskbay.sandboxes.base import SandboxBrokenError, SandboxLostError
from taskbay.sandboxes.channel import ChannelClosedError, script
from taskbay.sandboxes.folders import FolderSandbox
from taskbay.sandboxes.pool import ANSWER_SECONDS
from taskbay.sandboxes.signals import signal_reset
from taskbay.sandboxes.streams import PipeStream

log = logging.getLogger(__name__)

ISOLATION = ("--unshare-all", "--unshare-user", "--uid", "0", "--gid", "0", "--cap-drop", "ALL")
# What root needs to treat the sandbox's own files as root does. They reach no further than the namespace.
CAPABILITIES = ("CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_NET_BIND_SERVICE")
KERNEL_FOLDERS = ("dev", "proc", "sys")
POLL_SECONDS = 0.005
EXIT_SECONDS = 1
# Bubblewrap's parent, which outlives the server. It leaves the info file only after a SIGKILL, which
# cannot come from inside. A removal, unlike a note, works on a full disk.
SUPERVISOR = '"$@"; [ $? -eq 137 ] || command -p rm -f "$0"'


class BubblewrapSandbox(FolderSandbox):
    _process: subprocess.Popen[bytes] | None = None

    @property
    def files(self) -> Path:
        return self.folder / "root"

    @property
    def _pipes(self) -> Path:
        return self.folder / "pipes"

    @property
    def _info(self) -> Path:
        """Where bubblewrap names the sandbox's process 1."""
        return self.folder / "info.json"

    async def create(self) -> None:
        for folder in (self.files, self._pipes, self.folder / "overlay"):
            folder.mkdir()
        os.mkfifo(self.folder / "control")
        if self.record.public:
            with suppress(OSError):
                shutil.copyfile("/etc/resolv.conf", self._pipes / "resolv.conf")
        if not self.record.overlay:
            await anyio.to_thread.run_sync(
                _copy_root, self.record.layers[-1], self.files, limiter=self.threads
            )
        with anyio.CancelScope(shield=True):
            await self._launch()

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
        if self._alive() and (pid := self._init_pid()):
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
            while self._alive() or (self._process and self._process.poll() is None):
                await anyio.sleep(POLL_SECONDS)
            return True
        return False

    async def open_shell(self, user: str | None) -> ByteStream:
        name = secrets.token_hex(8)
        stdin, stdout = self._pipes / f"{name}.in", self._pipes / f"{name}.out"
        with ExitStack() as always, ExitStack() as on_failure:
            try:
                for pipe in (stdin, stdout):
                    os.mkfifo(pipe)
                    always.callback(pipe.unlink, missing_ok=True)
            except FileNotFoundError as error:
                raise SandboxLostError(f"the sandbox {self.handle} has been removed") from error
            except OSError as error:
                raise ChannelClosedError(str(error)) from error
            # Until the shell has its end, the pipe needs a reader for ours to open.
            always.callback(os.close, os.open(stdin, os.O_RDONLY | os.O_NONBLOCK))
            stream = PipeStream(os.open(stdout, os.O_RDONLY | os.O_NONBLOCK), os.open(stdin, os.O_WRONLY))
            on_failure.callback(stream.close)
            await self._await_shell(name, stream)
            on_failure.pop_all()
        return stream

    async def _await_shell(self, name: str, stream: PipeStream) -> None:
        request = f"{name}\n".encode()
        with anyio.move_on_after(ANSWER_SECONDS), suppress(anyio.EndOfStream):
            while self._alive(request):
                request = b""
                with anyio.move_on_after(0.2):
                    await stream.receive(1)
                    return
        message = ""
        with suppress(OSError):
            message = (self.folder / "log").read_text(errors="replace")[:1000].strip()
        raise ChannelClosedError(message or "its shell gave no answer")

    def _alive(self, request: bytes = b"") -> bool:
        """Whether bubblewrap still holds the control pipe, to which `request` then goes."""
        try:
            control = os.open(self.folder / "control", os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return False
            raise
        with suppress(BlockingIOError, BrokenPipeError):
            os.write(control, request)
        os.close(control)
        return True

    async def _launch(self) -> None:
        init = script(Path(__file__).with_name("init.sh"))
        with ExitStack() as stack:
            # In a file, as the variables may be secrets and any user can see a command line.
            options = stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=self.folder))
            options.write(b"".join(os.fsencode(option) + b"\0" for option in self._options()))
            options.seek(0)
            info = stack.enter_context(self._info.open("w+b"))
            passed = (options.fileno(), info.fileno())
            command = [
                program(),
                "--args",
                str(passed[0]),
                "--info-fd",
                str(passed[1]),
                "/bin/sh",
                "-c",
                init,
            ]
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", SUPERVISOR, self._info, *command],
                stdin=stack.enter_context((self.folder / "control").open("r+b", buffering=0)),
                stdout=subprocess.DEVNULL,
                stderr=stack.enter_context((self.folder / "log").open("wb")),
                pass_fds=passed,
                env={},
                start_new_session=True,
                preexec_fn=signal_reset(),
            )
            with anyio.move_on_after(ANSWER_SECONDS):
                while self._process.poll() is None and not os.pread(info.fileno(), 4096, 0).endswith(b"}\n"):
                    await anyio.sleep(POLL_SECONDS)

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
        for name, value in self.record.env.items():
            options += ["--setenv", name, value]
        return options


def program() -> str:
    if not (found := shutil.which("bwrap")):
        raise InfraError("bubblewrap is not installed: on Linux, install the package `bubblewrap`")
    return found


def _copy_root(source: Path, target: Path) -> None:
    entries = [str(entry) for entry in source.iterdir() if entry.name not in KERNEL_FOLDERS]
    options = ["-R", "-d", "--preserve=mode,timestamps", "--reflink=auto"]
    command = ["cp", *options, "-t", str(target), "--", *entries]
    copied = subprocess.run(command, capture_output=True, env=os.environ | {"LC_ALL": "C"}, check=False)
    messages = os.fsdecode(copied.stderr).splitlines()
    if faults := [line for line in messages if not line.endswith("Permission denied")]:
        raise InfraError(f"the image {source} cannot be copied: {faults[0]}")
    if messages:
        log.warning("%d paths of %s are left out, as this user cannot read them", len(messages), source)
