"""Channels over named pipes, which `init.sh` starts a shell on. Any server can ask it for one.

The event loop never touches a pipe that a sandbox can reach. A program that splices an idle socket into
a pipe holds the kernel's lock on it, and then even a non-blocking open, read or close waits for good.

Under crun, the shell of a second user is not protected so: prefer runc.
"""

import errno
import os
import secrets
import subprocess
import threading
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from taskbay.sandboxes.channel import ChannelClosedError, PipeStream, script
from taskbay.sandboxes.pool import ANSWER_SECONDS

POLL_SECONDS = 0.2


def init_command(prelude: str) -> list[str]:
    """A sandbox's process 1. It needs `control` as its stdin, and `pipes` at /dev/.taskbay."""
    return ["/bin/sh", "-c", f"{prelude}\n{script(Path(__file__).with_name('init.sh'))}"]


def make_pipes(folder: Path) -> None:
    os.mkfifo(folder / "control")
    (folder / "control").chmod(0o666)  # A runtime gives it to the container's user.
    (folder / "pipes").mkdir()
    # Any user can open a pipe whose name it has been told, and can learn no other.
    (folder / "pipes").chmod(0o711)


async def open_shell(folder: Path) -> PipeStream:
    """Raises `ChannelClosedError`."""
    name = secrets.token_hex(8)
    stdin, stdout = folder / "pipes" / f"{name}.in", folder / "pipes" / f"{name}.out"
    async with AsyncExitStack() as on_failure:
        on_failure.callback(threading.Thread(target=_withdraw, args=(stdin, stdout), daemon=True).start)
        try:
            for pipe in (stdin, stdout):
                os.mkfifo(pipe)
                pipe.chmod(0o666)
            with anyio.move_on_after(ANSWER_SECONDS), suppress(anyio.EndOfStream):
                # First, or the relays of a server that is killed here would wait for good.
                if await tell_init(folder, f"{name}\n".encode()):
                    stream = await on_failure.enter_async_context(_RelayedPipes(stdin, stdout))
                    if await _answers(stream, folder):
                        stdin.unlink()
                        stdout.unlink()
                        on_failure.pop_all()
                        return stream
        except OSError as error:
            raise ChannelClosedError(str(error)) from error
        raise ChannelClosedError("its shell gave no answer")


def _withdraw(*pipes: Path) -> None:
    """Removes them, and frees a process 1 that is waiting to open one."""
    with ExitStack() as stack:
        for pipe in pipes:
            with suppress(OSError):
                stack.callback(os.close, os.open(pipe, os.O_RDWR))
                pipe.unlink()


async def _answers(stream: PipeStream, folder: Path) -> bool:
    while True:
        with anyio.move_on_after(POLL_SECONDS):
            await stream.receive(1)
            return True
        if not await tell_init(folder):
            return False


async def tell_init(folder: Path, request: bytes = b"") -> bool:
    """Whether anything still reads the control pipe. It may wait for as long as the sandbox runs."""
    own_thread = anyio.CapacityLimiter(1)
    return await anyio.to_thread.run_sync(_tell, folder, request, abandon_on_cancel=True, limiter=own_thread)


def _tell(folder: Path, request: bytes) -> bool:
    try:
        control = os.open(folder / "control", os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT):
            return False
        raise
    with suppress(BlockingIOError, BrokenPipeError):
        os.write(control, request)
    os.close(control)
    return True


class _RelayedPipes(PipeStream):
    """Through a `dd` each way, since some `cat`s splice. Both end with the server's ends of their pipes."""

    def __init__(self, stdin: Path, stdout: Path) -> None:
        with ExitStack() as stack:
            outgoing = _relay(stack, f"of={stdin}", stdin=subprocess.PIPE).stdin
            incoming = _relay(stack, f"if={stdout}", stdout=subprocess.PIPE).stdout
            super().__init__(incoming, outgoing)
            self._relays = stack.pop_all()

    async def aclose(self) -> None:
        await super().aclose()
        self._relays.close()


def _relay(stack: ExitStack, operand: str, **pipe: Any) -> subprocess.Popen[bytes]:
    """It is killed when `stack` ends. In a session of its own, no signal for the server reaches it."""
    files: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | pipe
    env = {"PATH": os.pathsep.join([os.defpath, os.environ.get("PATH", "")])}
    process = subprocess.Popen(
        ["dd", "bs=65536", operand], bufsize=0, env=env, start_new_session=True, **files
    )
    stack.callback(reap_later, process)
    stack.callback(process.kill)
    return process


def reap_later(process: subprocess.Popen[bytes]) -> None:
    """For one that may take long to end."""
    if process.poll() is None:
        threading.Thread(target=process.wait, daemon=True).start()
