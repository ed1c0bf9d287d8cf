"""The agent's files, on their way from its sandbox to a grader."""

import errno
from pathlib import Path

from taskbay.grading.faults import Fault, GradingError
from taskbay.sandboxes.archives import unpack
from taskbay.sandboxes.base import Sandbox, SandboxFileError, SandboxFileMissingError


async def download_work(sandbox: Sandbox, path: str) -> bytes:
    """An archive of the folder. Empty if there is no such folder."""
    try:
        return await sandbox.download(path)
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
