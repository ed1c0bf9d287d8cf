"""Runs programs that may give files to any of an image's users, and read and remove such files.

Under subordinate ids a plain `rm` cannot remove the store: `taskbay clean` can.
"""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import cache
from pathlib import Path

import anyio
import anyio.to_thread
from anyio.abc import UNIXSocketStream

from taskbay.model import InfraError

# The program starts only once its ids are mapped, since that is what makes it root there.
_IN_NAMESPACE = ("unshare", "--user", "sh", "-c", 'echo && read -r _ && exec "$@"', "sh")


@cache
def subordinate_ids() -> tuple[range, range] | None:
    """This user's first ranges in /etc/subuid and /etc/subgid. None for root, or if they cannot be used.

    An image's id 0 is this user's own, and its id n is `range[n - 1]`. With None, a user who is not
    root owns every file.
    """
    if os.geteuid() == 0 or not all(map(shutil.which, ("unshare", "newuidmap", "newgidmap"))):
        return None
    users, groups = _first_range(Path("/etc/subuid")), _first_range(Path("/etc/subgid"))
    if not (users and groups):
        return None
    pipe = subprocess.PIPE
    with subprocess.Popen([*_IN_NAMESPACE, "true"], stdin=pipe, stdout=pipe, stderr=pipe) as probe:
        assert probe.stdout
        works = probe.stdout.readline() and _map_ids(probe.pid, users, groups)
    return (users, groups) if works else None


def _first_range(table: Path) -> range | None:
    import pwd

    names = [str(os.geteuid())]
    with suppress(KeyError):
        names.append(pwd.getpwuid(os.geteuid()).pw_name)
    with suppress(OSError, ValueError):
        for line in table.read_text().splitlines():
            owner, *numbers = line.split(":")
            if owner in names:
                first, count = map(int, numbers)
                return range(first, first + count)
    return None


def _map_ids(pid: int, users: range, groups: range) -> bool:
    for program, own, others in (("newuidmap", os.geteuid(), users), ("newgidmap", os.getegid(), groups)):
        numbers = (pid, 0, own, 1, 1, others.start, len(others))
        if subprocess.run([program, *map(str, numbers)], capture_output=True, check=False).returncode:
            return False
    return True


async def run_as_owner(
    command: Sequence[str | Path], *, what: str, feed: AsyncGenerator[bytes, None] | None = None
) -> str:
    """Gives its output, which must be short. Raises `InfraError`."""
    ids = await anyio.to_thread.run_sync(subordinate_ids)
    prefix = _IN_NAMESPACE if ids else ()
    # Not a pipe, since asyncio logs an error when a program leaves one unread.
    ours, theirs = socket.socketpair()
    async with AsyncExitStack() as stack:
        with theirs:
            stdin = await stack.enter_async_context(await UNIXSocketStream.from_socket(ours))
            process = await anyio.open_process(
                [*prefix, *command], stdin=theirs.fileno(), stderr=subprocess.STDOUT
            )
        await stack.enter_async_context(process)
        stack.push_async_callback(stdin.aclose)  # First, or after an error the program would wait for more.
        assert process.stdout
        if ids:
            await process.stdout.receive(1)
            await anyio.to_thread.run_sync(_map_ids, process.pid, *ids)
            await stdin.send(b"\n")
        if feed:
            with suppress(anyio.BrokenResourceError):  # It has failed, and says why.
                async with aclosing(feed):
                    async for chunk in feed:
                        await stdin.send(chunk)
        await stdin.aclose()
        output = os.fsdecode(b"".join([chunk async for chunk in process.stdout])).strip()
    if process.returncode:
        cause = output.rpartition("\n")[2] or f"exit code {process.returncode}"
        raise InfraError(f"{what} failed: {cause}")
    return output


async def run_module(
    name: str, *arguments: object, what: str, feed: AsyncGenerator[bytes, None] | None = None
) -> str:
    """Runs a module of this package in a process of its own, where it also cannot slow the server."""
    command = [sys.executable, "-P", "-m", f"{__package__}.{name}", *map(str, arguments)]
    return await run_as_owner(command, what=what, feed=feed)


async def remove_as_owner(folder: Path) -> None:
    script = 'rm -rf "$0" 2>/dev/null || { chmod -R u+rwx "$0"; rm -rf "$0"; }'
    with anyio.CancelScope(shield=True), suppress(InfraError):
        await run_as_owner(["sh", "-c", script, folder], what="Removing")
