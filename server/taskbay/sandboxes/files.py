"""Files and folders on this machine: their versions and locks, and moving and removing them whole."""

import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

if sys.platform != "win32":
    import fcntl
    import resource


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A new folder, which is removed afterwards unless it has been published."""
    draft = parent / f"draft-{secrets.token_hex(8)}"
    draft.mkdir()
    try:
        yield draft
    finally:
        remove_tree(draft)


def publish(draft: Path, final: Path) -> None:
    """Moves a finished folder into place, unless another server has got there first."""
    try:
        draft.rename(final)
    except OSError:
        if not final.exists():
            raise


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def fingerprint(path: Path) -> str:
    """Changes when the file does, or anything under the folder. It reads no content."""
    hashed = hashlib.sha256()
    entries = [os.path.realpath(path)]
    for folder, folders, files in os.walk(entries[0]):
        entries.extend(os.path.join(folder, name) for name in (*folders, *files))
    for entry in sorted(entries):
        status = os.lstat(entry)
        hashed.update(os.fsencode(f"{entry}\0{status.st_mode} {status.st_size} {status.st_ctime_ns}\0"))
    return hashed.hexdigest()


def remove_tree(path: Path) -> None:
    """Removes a folder, whatever modes and depth a sandbox has left in it."""
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for program in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*program, path], capture_output=True, check=False)


def is_held(path: Path) -> bool:
    """Whether someone holds a `FileLock` on `path`. The system drops one however its process ends."""
    try:
        with path.open("rb") as file:
            if sys.platform == "win32":
                with FileLock(path, blocking=False):
                    return False
            # Shared, or two that ask at once would each take the other for the holder.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, Timeout):
        return True
    except FileNotFoundError:
        pass
    return False


def allow_many_files() -> None:
    """Each channel takes two and each proxied connection one, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        soft, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        # macOS has no hard limit, and may refuse a soft one over this.
        soft = max(soft, 10240) if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, most))


def tells_of_full_disk(error: Exception) -> bool:
    """By its words, which are all that an engine or another program passes on."""
    return any(words in str(error).lower() for words in ("no space left on device", "disk quota exceeded"))
