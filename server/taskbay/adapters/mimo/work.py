"""The agent's files, on their way from its sandbox to a grader."""

import errno
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from taskbay.grading.faults import Fault, GradingError
from taskbay.sandboxes.archives import unpack
from taskbay.sandboxes.base import Sandbox, SandboxBrokenError, SandboxFileError, SandboxFileMissingError

FetchedT = TypeVar("FetchedT")


async def try_twice(fetch: Callable[[], Awaitable[FetchedT]]) -> FetchedT:
    """Fetching changes nothing, and one failure may be the machine's and not the agent's."""
    with suppress(SandboxFileError, SandboxBrokenError):
        return await fetch()
    return await fetch()


async def download_work(sandbox: Sandbox, path: str) -> bytes:
    """An archive of the folder. Empty if there is no such folder."""
    try:
        return await try_twice(lambda: sandbox.download(path))
    except SandboxFileMissingError:
        return b""
    except SandboxFileError as error:
        raise GradingError(f"the work cannot be collected: {error}") from error


def unpack_work(archive: bytes, folder: Path) -> None:
    """Less any link that leads out of `folder`. Blocks."""
    try:
        if archive:
            unpack(archive, folder)
    except Exception as error:  # tarfile raises errors of many kinds on a damaged archive.
        if getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise GradingError("the server's temporary folder is full", Fault.MACHINERY) from error
        raise GradingError(f"the work cannot be read: {error}") from error
