"""The host's programs that make and tend a container, and how they are run."""

import io
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import anyio

from taskbay.model import InfraError, as_text
from taskbay.sandboxes.channel import PipeStream
from taskbay.sandboxes.folders import signal_reset

# Root in a user namespace that has this user's subordinate ids.
AS_ROOT = ("--user", "--map-auto", "--map-root-user")
MAX_MESSAGE_BYTES = 4000
Command = Sequence[str | Path]


def is_rootless() -> bool:
    return os.geteuid() != 0


def search_path() -> str:
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def has_program(name: str) -> bool:
    return shutil.which(name, path=search_path()) is not None


def find_program(name: str) -> str:
    if not (found := shutil.which(name, path=search_path())):
        raise InfraError(f"the program {name} is not installed")
    return found


def launch(command: Command, **options: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that no signal for the server reaches it."""
    # The newer mount call takes no option of over 256 bytes, which is too few for many layers.
    env = {"PATH": search_path(), "LC_ALL": "C", "LIBMOUNT_FORCE_MOUNT2": "always"}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen(
        command, bufsize=0, env=env, start_new_session=True, preexec_fn=signal_reset(), **options
    )


async def read_output(process: subprocess.Popen[bytes], until: str | None = None) -> str:
    """The start of what it prints, once that has `until` or all who share its stdout have closed it."""
    output = b""
    async with PipeStream(process.stdout, process.stdout) as stream:
        async for data in stream:
            output = (output + data)[:MAX_MESSAGE_BYTES]
            if until and until.encode() in output:
                break
    return as_text(output).strip()


async def wait_for(process: subprocess.Popen[bytes]) -> int:
    if process.poll() is None:
        await wait_for_id(process.pid)
    return process.wait()


async def wait_for_id(pid: int) -> None:
    """Until that process has ended. It need not be our child."""
    with suppress(ProcessLookupError), io.FileIO(os.pidfd_open(pid)) as ending:
        await anyio.wait_readable(ending)


async def call(command: Command, stdin: int | IO[bytes] = subprocess.DEVNULL) -> tuple[int, str]:
    """The exit code and the output. A cancellation kills it."""
    process = launch(command, stdin=stdin)
    try:
        output = await read_output(process)
        return await wait_for(process), output
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            with anyio.CancelScope(shield=True):
                await wait_for(process)


async def remove(*paths: Path) -> None:
    """Removes what a sandbox wrote, which may be of any depth and belong to any of its users."""
    as_root = ["unshare", *AS_ROOT] if is_rootless() else []
    _, output = await call([*as_root, "rm", "-rf", "--", *paths])
    if any(map(os.path.lexists, paths)):
        raise InfraError(f"a sandbox's files cannot be removed: {output[:500]}")
