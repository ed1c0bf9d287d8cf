"""Folders on this machine: their versions, and moving and removing them whole."""

import hashlib
import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path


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
