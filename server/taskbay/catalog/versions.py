"""Digests that change when a source's files do, or the code that makes tasks of them."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from uuid import uuid4

from taskbay.model import digest

_MAX_CODE_FILES = 2000


def file_version(paths: Iterable[Path]) -> str:
    stamps = []
    for path in sorted(map(str, paths)):
        try:
            stat = os.stat(path)
            stamps.append(f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
        except OSError:
            stamps.append(path)
    return digest(*stamps)


def code_version(adapter: type) -> str:
    """Covers the class and its bases: their packages, with sub-packages and data files."""
    files: set[Path] = set()
    for base in adapter.__mro__:
        if base.__module__ in sys.stdlib_module_names:
            continue
        module = sys.modules.get(base.__module__)
        file = Path(getattr(module, "__file__", None) or "")
        if "<locals>" in base.__qualname__ or not file.is_file():
            return uuid4().hex  # No file tells what a class from a function or a notebook does.
        files.update(_files_under([file.parent] if getattr(module, "__package__", "") else _named_in(file)))
    return file_version(files)


def _named_in(module: Path) -> list[Path]:
    """A module with no package, and what it names of all that lies beside it."""
    words = {module.stem, *map(os.fsdecode, re.findall(rb"[\w-]+", module.read_bytes()))}
    return sorted(path for path in module.parent.iterdir() if path.name.partition(".")[0] in words)


def _files_under(roots: list[Path]) -> list[Path]:
    """The nearest first, up to a bound: a package may hold a whole data set."""
    paths, files = list(roots), []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif len(paths) < _MAX_CODE_FILES and path.name != "__pycache__":
            paths += sorted(path.glob("[!.]*"))[:_MAX_CODE_FILES]
    return files
