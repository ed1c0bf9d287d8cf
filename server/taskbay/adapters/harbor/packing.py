"""A task's tests and solution, as archives for a sandbox."""

import codecs
import io
import os
import tarfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from taskbay.adapters.harbor.folder import TaskFolder
from taskbay.adapters.rows import read_text
from taskbay.grading.reward_script.text import as_unix, was_saved_on_windows
from taskbay.model import InputError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_IGNORE_FILE = ".harborignore"


def select(task: TaskFolder, layers: Sequence[Path], entry: str) -> dict[str, Path]:
    """What tests/ or solution/ hold by relative name, less what is ignored. Links are followed."""
    try:
        paths = {str(path.relative_to(layer)): path for layer in layers for path in _walk(task, layer, {})}
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    if entry not in paths:
        raise InputError(f"{(layers or [task.root])[-1] / entry} is missing, or listed in {_IGNORE_FILE}")
    return paths


def pack_scripts(paths: Mapping[str, Path], entry: str) -> bytes:
    """What `select` gave, as an archive. Scripts get a run bit, and Unix line ends if `entry` lacks them."""
    buffer = io.BytesIO()
    try:
        repair = was_saved_on_windows(paths[entry].read_bytes())
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for name, path in paths.items():
                member, data = tarfile.TarInfo(name), b"" if path.is_dir() else path.read_bytes()
                is_script = name.endswith(".sh") or data.startswith((b"#!", codecs.BOM_UTF8 + b"#!"))
                if repair and is_script:
                    data = as_unix(data)
                member.type = tarfile.DIRTYPE if path.is_dir() else tarfile.REGTYPE
                member.mode = 0o755 if is_script or path.stat().st_mode & 0o100 else 0o644
                member.size, member.mtime = len(data), int(time.time())
                archive.addfile(member, io.BytesIO(data))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    return buffer.getvalue()


def _walk(task: TaskFolder, folder: Path, rules: Mapping[Path, "GitIgnoreSpec"]) -> Iterator[Path]:
    task.require_inside(folder)
    if any(folder.samefile(parent) for parent in folder.parents if parent.is_relative_to(task.root)):
        raise InputError(f"{folder} is a link to a folder that holds it")
    if (folder / _IGNORE_FILE).exists():
        rules = {**rules, folder: _read_rules(folder / _IGNORE_FILE)}
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name == _IGNORE_FILE or (rules and _is_ignored(path, rules)):
            continue
        if path.is_symlink():
            task.require_inside(path)
        if path.is_dir():
            yield path
            yield from _walk(task, path, rules)
        elif path.is_file():
            yield path


def _read_rules(path: Path) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(read_text(path).splitlines())
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def _is_ignored(path: Path, rules: Mapping[Path, "GitIgnoreSpec"]) -> bool:
    """As in git, the nearest file with a matching rule decides."""
    for folder, spec in reversed(list(rules.items())):
        name = path.relative_to(folder).as_posix()
        is_ignored = spec.check_file(f"{name}/" if path.is_dir() else name).include
        if is_ignored is not None:
            return is_ignored
    return False
