"""Commands on this machine, as this user, with no isolation. An image is a folder, copied as the workdir.

A fork has a path of its own, so a path that was written into a file, as in a virtual environment, still leads
to its parent. This is written for macOS's programs too, but tested only on Linux.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import anyio.to_thread
import psutil
from anyio.abc import ByteStream

from taskbay.model import InfraError
from taskbay.sandboxes.base import Progress, SandboxBrokenError, SandboxFileError, SandboxSpec
from taskbay.sandboxes.channel import Channel, ChannelClosedError, PipeStream
from taskbay.sandboxes.door.relay import HostRelay
from taskbay.sandboxes.folder_forks import ForkableSandbox, run_copy
from taskbay.sandboxes.folders import FolderProvider, FolderSandbox, Record, signal_reset
from taskbay.sandboxes.pool import SWEEP_SECONDS

# Nothing else is inherited: the server's environment holds tokens and keys.
INHERITED = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME")
EXIT_SECONDS = 0.2


class _Shell(PipeStream):
    def __init__(self, env: dict[str, str]) -> None:
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-s"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd="/",
                env=env,
                start_new_session=True,
                preexec_fn=signal_reset(),
            )
        except OSError as error:
            raise InfraError(f"a shell cannot be started: {error}") from error
        super().__init__(self._process.stdout, self._process.stdin)

    async def aclose(self) -> None:
        await super().aclose()
        # Given a moment, it removes the draft of a write that was cut short.
        with anyio.move_on_after(EXIT_SECONDS, shield=True):
            while self._process.poll() is None:
                await anyio.sleep(0.002)
        self._process.kill()
        self._process.wait()


class LocalSandbox(ForkableSandbox):
    def __init__(self, folder: Path, record: Record, threads: anyio.CapacityLimiter) -> None:
        super().__init__(folder, record, threads)
        self.files = folder / "work"
        self.workdir, self.scratch = str(self.files), str(folder / "tmp")

    async def create(self) -> None:
        for name in ("tmp", "home"):
            (self.folder / name).mkdir(exist_ok=True)
        if not self.files.exists():
            await anyio.to_thread.run_sync(self._copy_image, limiter=self.threads)

    def copy_files(self, fork: FolderSandbox) -> None:
        if folders := [path for name in ("work", "tmp", "home") if (path := self.folder / name).is_dir()]:
            run_copy("cp", "-a", *folders, fork.folder)
        fork.files.mkdir(exist_ok=True)
        # A fork has a path of its own, and must not reach its parent's files through a link.
        for link in [path for path in fork.folder.rglob("*") if path.is_symlink()]:
            if (target := link.readlink()).is_relative_to(self.folder):
                link.unlink()
                link.symlink_to(fork.folder / target.relative_to(self.folder))

    def processes(self) -> Iterator[psutil.Process]:
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if self.owns(process):
                    yield process

    def _copy_image(self) -> None:
        shutil.copytree(self.record.layers[-1], self.files, symlinks=True)
        # An image that was installed with a package may be read-only.
        for path in (self.files, *self.files.rglob("*")):
            mode = path.lstat().st_mode
            if not path.is_symlink() and not mode & 0o200:
                path.chmod(mode | 0o200)

    def owns(self, process: psutil.Process) -> bool:
        env = process.environ()
        return bool(env.get("TMPDIR") == self.scratch or env.get("TASKBAY_JOB", "").startswith(self.handle))

    def locate(self, path: str) -> str:
        located = super().locate(path)
        real = Path(os.path.realpath(located))
        if not (real.is_relative_to(self.workdir) or real.is_relative_to(self.scratch)):
            raise SandboxFileError("The path leads outside the workspace")
        return located

    async def open_shell(self, user: str | None) -> ByteStream:
        if not self.folder.exists():
            raise SandboxBrokenError("the sandbox's folder has been deleted")
        return _Shell(self._environment())

    async def start_relay(self) -> ByteStream:
        return HostRelay()

    async def halt(self) -> None:
        channel = Channel(_Shell(self._environment()))
        async with channel.stream:
            with anyio.move_on_after(SWEEP_SECONDS), suppress(ChannelClosedError):
                await channel.greet()
                await channel.request("sweep", f"{self.handle}.")
                await channel.reply()

    restart = kill_processes = halt

    def _environment(self) -> dict[str, str]:
        return {
            **{name: os.environ[name] for name in INHERITED if name in os.environ},
            # There is no image to bring a Python, so tasks get the server's.
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]),
            "HOME": str(self.folder / "home"),
            "TMPDIR": self.scratch,
            # The state folder may lie in a repository of the user's.
            "GIT_CEILING_DIRECTORIES": str(self.folder),
            **self.record.env,
        }


class LocalProvider(FolderProvider):
    name = "local"
    isolates = False
    features = frozenset({"forks", "doors"})
    sandbox_class = LocalSandbox

    async def obstacle(self, spec: SandboxSpec | None = None) -> str | None:
        if not os.path.exists("/bin/sh"):
            return "the local sandbox needs /bin/sh: use --sandbox docker, or run taskbay in WSL"
        if spec and isinstance(spec.image, str) and not await self.has_image(spec.image):
            return (
                f"the local sandbox takes a folder as its image, and {spec.image!r} is not one: "
                "use --sandbox docker, or --image REF=FOLDER"
            )
        return await super().obstacle(spec)

    async def has_image(self, image: str) -> bool:
        return os.path.isdir(image)

    async def describe(self, spec: SandboxSpec, progress: Progress | None) -> Record:
        image = Path(str(spec.image)).resolve()
        if self.root.is_relative_to(image):
            raise InfraError(f"the image folder {image} holds the state folder: set TASKBAY_HOME elsewhere")
        return Record(server=self.tenant.server, workdir=None, env=spec.env, public=True, layers=(image,))
