"""Channels over named pipes, which `init.sh` starts a shell on. Any server can ask it for one."""

import errno
import io
import os
import secrets
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import anyio

from taskbay.sandboxes.channel import ChannelClosedError, PipeStream
from taskbay.sandboxes.pool import ANSWER_SECONDS

POLL_SECONDS = 0.2


def make_pipes(folder: Path) -> None:
    os.mkfifo(folder / "control")
    (folder / "control").chmod(0o666)  # The runtime gives it to the container's user.
    (folder / "pipes").mkdir()
    # Any user can open a pipe whose name it has been told, and can learn no other.
    (folder / "pipes").chmod(0o711)


async def open_shell(folder: Path) -> PipeStream:
    """Raises `ChannelClosedError`."""
    name = secrets.token_hex(8)
    stdin, stdout = folder / "pipes" / f"{name}.in", folder / "pipes" / f"{name}.out"
    async with AsyncExitStack() as always, AsyncExitStack() as on_failure:
        try:
            for pipe in (stdin, stdout):
                os.mkfifo(pipe)
                always.callback(pipe.unlink, missing_ok=True)
                pipe.chmod(0o666)
        except OSError as error:
            raise ChannelClosedError(str(error)) from error
        # Until the shell has its end, the pipe needs a reader for ours to open.
        always.callback(os.close, os.open(stdin, os.O_RDONLY | os.O_NONBLOCK))
        incoming = io.FileIO(os.open(stdout, os.O_RDONLY | os.O_NONBLOCK))
        stream = await on_failure.enter_async_context(PipeStream(incoming, io.FileIO(stdin, "w")))
        request = f"{name}\n".encode()
        with anyio.move_on_after(ANSWER_SECONDS), suppress(anyio.EndOfStream):
            while _tell(folder, request):
                request = b""
                with anyio.move_on_after(POLL_SECONDS):
                    await stream.receive(1)
                    on_failure.pop_all()
                    return stream
        raise ChannelClosedError("its shell gave no answer")


def _tell(folder: Path, request: bytes) -> bool:
    """Whether anything still reads the control pipe."""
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
