"""The scripts that run beside a repository, and what they need to run in."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from shlex import join, quote
from typing import Protocol

from taskbay.grading.faults import Fault, GradingError

STORE = "/var/lib/taskbay/baseline"
"""Where an image keeps the record of its untouched work tree."""
GIT_TIMEOUT_SECONDS = 600
FULL_DISK = re.compile(r"[Nn]o space left on device|[Dd]isk quota exceeded|disk is full|\bENOSPC\b")


class Shell(Protocol):
    """A shell whose commands start in the repository. Its methods may raise `GradingError`."""

    store: str
    tmp: str
    """A folder for our own files, which need not exist yet."""

    async def run(self, command: str, timeout: float, what: str) -> tuple[int, str]:
        """The exit code, and stdout and stderr together. `what` names the command if it runs out of time."""

    async def read(self, path: str) -> bytes: ...

    async def write(self, path: str, data: bytes) -> None: ...


async def run_chore(shell: Shell, command: str, what: str, *, rejection: int = 0) -> str:
    """What a command of our own prints. The exit code `rejection` means that a patch does not apply."""
    try:
        code, output = await shell.run(command, GIT_TIMEOUT_SECONDS, what)
    except GradingError as error:
        if error.fault is Fault.STARVED:  # How long the reference's tests take says nothing of a chore.
            raise GradingError(f"{error} on a busy machine", Fault.MACHINERY) from error
        raise
    if code == 0:
        return output
    if code == rejection and not FULL_DISK.search(output):
        complaint = output.strip().rpartition("\n")[2][:300]
        raise GradingError(f"the patch does not apply: {complaint}", Fault.WRONG_ANSWER)
    raise GradingError(f"{what} failed", output=output)


def script(*names: str, arguments: Sequence[str] = (), **variables: str) -> str:
    """The named scripts in one subshell, with `variables` and "$@" set."""
    settings = [f"{name}={quote(value)}" for name, value in variables.items()]
    sources = [source(f"{name}.sh") for name in names]
    return "\n".join(["(", *settings, f"set -- {join(arguments)}", *sources, ")"])


@cache
def source(name: str) -> str:
    return (Path(__file__).parent / "scripts" / name).read_text(encoding="utf-8")
