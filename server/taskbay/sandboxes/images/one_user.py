"""A program that gives an image's files to one user: `one_user layer|whole TARGET LAYER...`, top first.

`layer` writes only what must change, to go on top of the others. `whole` writes the entire tree.
Either way a file that needs no change is a hard link, and takes no room.
"""

import os
import shutil
import stat
import sys
from pathlib import Path

from taskbay.sandboxes.images.overlay import children, is_folder


def give(folders: list[Path], target: Path, whole: bool) -> None:
    """`target` is made only if something goes into it."""
    for name, found in children(folders).items():
        source, copy = found[0], target / name
        if is_folder(source):
            # The one user may be unable to look into another's folder, so ours hides it altogether.
            is_replaced = not whole and not all(_is_ours(folder, 0o500) for folder in found)
            if whole or is_replaced or not _is_ours(source, 0o700):
                copy.mkdir(parents=True)
            give(found, copy, whole or is_replaced)
            if is_replaced:
                os.setxattr(copy, "user.overlay.opaque", b"y")
            if copy.exists():
                copy.chmod(source.stat().st_mode & 0o1777 | 0o700)
        elif not _is_ours(source, 0o400):
            target.mkdir(parents=True, exist_ok=True)
            _copy(source, copy)
        elif whole:
            os.link(source, copy, follow_symlinks=False)


def _is_ours(path: Path, rights: int) -> bool:
    status = path.lstat()
    return (status.st_uid, status.st_gid) == (
        os.geteuid(),
        os.getegid(),
    ) and status.st_mode & rights == rights


def _copy(source: Path, copy: Path) -> None:
    status = source.lstat()
    if stat.S_ISLNK(status.st_mode):
        copy.symlink_to(source.readlink())
    elif stat.S_ISREG(status.st_mode):
        shutil.copyfile(source, copy)
        copy.chmod(status.st_mode & 0o777 | 0o400)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))


if __name__ == "__main__":
    form, target, *layers = sys.argv[1:]
    try:
        give([Path(layer) for layer in layers], Path(target), form == "whole")
    except OSError as error:
        sys.exit(str(error))
