"""Reads unpacked layers as overlayfs would show them, with no mount. It follows no link."""

import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

WHITEOUT = ".wh."


def is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def is_whiteout(path: Path) -> bool:
    return os.path.lexists(path) and stat.S_ISCHR(path.lstat().st_mode)


def write_whiteout(path: Path) -> None:
    try:
        os.mknod(path, stat.S_IFCHR, 0)
    except PermissionError:
        # As in a container's own root, where no overlay can be mounted either. Copies heed this form too.
        os.close(os.open(path.with_name(WHITEOUT + path.name), os.O_CREAT | os.O_NOFOLLOW, 0o600))


def child(folders: Sequence[Path], name: str) -> list[Path]:
    """What shows as `name` in these folders, top first: nothing, one file, or the folders that merge."""
    found: list[Path] = []
    for folder in folders:
        path = folder / name
        if is_folder(path):
            found.append(path)
        elif is_whiteout(path) or os.path.lexists(folder / (WHITEOUT + name)):
            break
        elif os.path.lexists(path):
            return found or [path]
    return found


def find(layers: Sequence[Path], parts: Iterable[str]) -> list[Path]:
    """As `child`, for a path from the root."""
    found = list(layers)
    for name in parts:
        found = child(list(filter(is_folder, found)), name)
    return found


def children(folders: Sequence[Path]) -> dict[str, list[Path]]:
    names = {name for folder in folders for name in os.listdir(folder) if not name.startswith(WHITEOUT)}
    return {name: found for name in names if (found := child(folders, name))}
