"""This process's terminal, joined to a shell in a sandbox."""

import os
import select
import signal
import sys
import termios
import tty
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from shlex import quote

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from taskbay.cli.output import note
from taskbay.model import InfraError, TaskbayError, as_text
from taskbay.sandboxes.base import Sandbox

# The agent's commands read no start-up file, so neither does this shell.
# It marks its end, as a job in the background may hold its output open for ever.
_SHELL = (
    "if command -v bash >/dev/null; then bash --norc {flags}; else sh {flags}; fi; printf '\\377taskbay-end'"
)
_END = b"\377taskbay-end"
# A pseudo-terminal takes system calls that a shell cannot make. These programs can.
_TERMINAL_MAKERS = {
    "script": "SHELL=/bin/sh exec script -qc {} /dev/null",
    "python3": """exec python3 -Ic 'import pty, sys; pty.spawn(["/bin/sh", "-c", sys.argv[1]])' {}""",
}
_CHORE_SECONDS = 30


async def attach(sandbox: Sandbox, processes: AsyncExitStack, output: int) -> None:
    """Returns when the shell exits. What it has started lives on until `processes` is closed."""
    is_interactive = os.isatty(0)
    maker = await _terminal_maker(sandbox) if is_interactive else None
    if maker is None:
        if is_interactive:
            note("taskbay: the image has neither script nor python3, so this shell has no job control")
        shell = _SHELL.format(flags="-i" if is_interactive else "-s")
        stream = await processes.enter_async_context(await sandbox.spawn(f"exec 2>&1; {shell}"))
        await _relay(stream, BufferedByteReceiveStream(stream), output)
        return
    command = maker.format(quote(f"tty; stty {_size()}; {_SHELL.format(flags='-i')}"))
    spawned = await sandbox.spawn(f"exec 2>&1; {command}", env={"TERM": os.environ.get("TERM", "xterm")})
    stream = await processes.enter_async_context(spawned)
    screen = BufferedByteReceiveStream(stream)
    device = await _device(screen)
    with _raw_mode():
        async with anyio.create_task_group() as group:
            group.start_soon(_follow_size, sandbox, device)
            await _relay(stream, screen, output)
            group.cancel_scope.cancel()


async def _terminal_maker(sandbox: Sandbox) -> str | None:
    for program, command in _TERMINAL_MAKERS.items():
        if (await sandbox.run(f"command -v {program}", timeout=_CHORE_SECONDS)).ok:
            return command
    return None


async def _device(screen: BufferedByteReceiveStream) -> str:
    """The shell's first line names its terminal."""
    line = ""
    with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound):
        line = as_text(await screen.receive_until(b"\n", 4096)).strip()
    if not line.startswith("/dev/"):
        raise InfraError(f"the sandbox gave no terminal: {line or 'its shell ended'}")
    return line


async def _relay(stream: ByteStream, screen: BufferedByteReceiveStream, output: int) -> None:
    async def send_keys() -> None:
        with suppress(anyio.BrokenResourceError, OSError):
            while keys := await _keys():
                await stream.send(keys)
            await stream.send_eof()

    async with anyio.create_task_group() as group:
        group.start_soon(send_keys)
        with open(output, "wb", closefd=False) as shown, suppress(anyio.BrokenResourceError):
            async for data in _until_end(screen):
                shown.write(data)
                shown.flush()
        group.cancel_scope.cancel()


async def _until_end(screen: BufferedByteReceiveStream) -> AsyncIterator[bytes]:
    held = b""
    async for data in screen:
        text, end, _ = (held + data).partition(_END)
        tail = text[text.rfind(_END[:1]) :]
        held = tail if _END.startswith(tail) and not end else b""
        yield text.removesuffix(held)
        if end:
            return


async def _keys() -> bytes:
    # An event loop cannot watch a file. The thread only waits, or it would take the next shell's keys.
    await anyio.to_thread.run_sync(lambda: select.select([0], [], []), abandon_on_cancel=True)
    return os.read(0, 65536)


async def _follow_size(sandbox: Sandbox, device: str) -> None:
    with anyio.open_signal_receiver(signal.SIGWINCH) as resizes:
        async for _ in resizes:
            with suppress(TaskbayError):
                await sandbox.run(f"stty {_size()} <{quote(device)}", timeout=_CHORE_SECONDS)


def _size() -> str:
    size = os.get_terminal_size(0)
    return f"rows {size.lines} cols {size.columns}"


@contextmanager
def _raw_mode() -> Iterator[None]:
    """Every key goes to the sandbox, Ctrl-C too."""
    sys.stdout.flush()
    usual = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)  # The default would drop what was typed ahead.
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, usual)
