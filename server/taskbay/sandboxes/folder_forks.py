"""Forks a sandbox that is a folder, by copying the folder."""

import os
import secrets
import subprocess
import time
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import anyio
import anyio.to_thread
import psutil

from taskbay.model import InfraError, as_text, sole_cause
from taskbay.sandboxes.base import Sandbox, SandboxLostError
from taskbay.sandboxes.folders import RECORD, FolderSandbox

T = TypeVar("T")
# Files' times move in steps of up to this.
_CLOCK_TICK_SECONDS = 0.01
_MOST_FREEZE_ROUNDS = 20


class ForkableSandbox(FolderSandbox):
    """Its `create` must keep the files that it finds in place."""

    @abstractmethod
    def copy_files(self, fork: FolderSandbox) -> None:
        """Copies whatever commands can have changed into the folder of `fork`. It blocks."""

    @abstractmethod
    def processes(self) -> Iterable[psutil.Process]:
        """All that run in it. It blocks."""

    async def fork(self, count: int) -> list[Sandbox]:
        if not self.folder.exists():
            raise SandboxLostError(f"the sandbox {self.handle} has been removed")
        folders = [self.folder.with_name(secrets.token_hex(10)) for _ in range(count)]
        forks = [type(self)(folder, self.record, self.threads) for folder in folders]

        async def copy(fork: Self) -> None:
            await anyio.to_thread.run_sync(forks[0]._copy_to, fork, written, limiter=self.threads)

        async def start(fork: Self) -> None:
            await fork.create()
            await fork.initialize()
            fork.known_users = self.known_users

        try:
            # The others are copies of the first, so that this sandbox stands still for one copy only.
            written = await anyio.to_thread.run_sync(self._copy_frozen, forks[0], limiter=self.threads)
            await _for_each(copy, forks[1:])
            await _for_each(start, forks)
        except BaseException as error:
            for fork in forks:
                await fork.close()
            if isinstance(cause := sole_cause(error), OSError):
                raise InfraError(f"the sandbox cannot be copied: {cause}") from error
            raise cause from None
        return list(forks)

    def _copy_frozen(self, fork: FolderSandbox) -> list[str]:
        """Gives the paths that have changed since the start."""
        with self._frozen():
            command = ["find", ".", "-cnewer", RECORD, "-print0"]
            found = subprocess.run(command, cwd=self.folder, capture_output=True, check=False)
            written = os.fsdecode(found.stdout).split("\0")[:-1]
            self._copy_to(fork, written)
        return written

    def _copy_to(self, fork: FolderSandbox, written: list[str]) -> None:
        fork.folder.mkdir()
        (fork.folder / RECORD).write_text(self.record.model_dump_json())
        self.copy_files(fork)
        # `written_bytes` counts what has changed after the record, which must be what the parent wrote.
        (fork.folder / RECORD).touch()
        time.sleep(_CLOCK_TICK_SECONDS)
        for path in written:
            with suppress(OSError):
                status = os.lstat(fork.folder / path)
                times = (status.st_atime_ns, status.st_mtime_ns)
                os.utime(fork.folder / path, ns=times, follow_symlinks=False)

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        """Stops its processes, so that the copy is of one moment. Those already stopped stay so."""
        seen, stopped = set[psutil.Process](), []
        try:
            for _ in range(_MOST_FREEZE_ROUNDS):
                if not (new := [process for process in self.processes() if process not in seen]):
                    break
                seen.update(new)
                for process in new:
                    with suppress(psutil.Error):
                        if process.status() != psutil.STATUS_STOPPED:
                            process.suspend()
                            stopped.append(process)
            yield
        finally:
            for process in reversed(stopped):
                with suppress(psutil.Error):
                    process.resume()


def run_copy(*command: str | Path) -> None:
    """Runs a `cp`. Raises `InfraError`."""
    copied = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if copied.returncode:
        cause = as_text(copied.stderr).partition("\n")[0][-500:]
        raise InfraError(f"the sandbox's files cannot be copied: {cause}")


async def _for_each(work: Callable[[T], Coroutine[Any, Any, None]], items: Iterable[T]) -> None:
    async with anyio.create_task_group() as group:
        for item in items:
            group.start_soon(work, item)
