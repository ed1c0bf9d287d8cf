"""Which files of a folder or a hub dataset hold the rows to serve."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from taskbay.adapters.rows import ROW_SUFFIXES
from taskbay.model import InputError

_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(?:-\w+)?\.parquet")
_USUAL_SPLITS = ("filtered", "resolved", "test", "train")
_PAPERWORK = (".md", ".png", ".jpg", ".svg", ".pdf", ".gitattributes", ".gitignore", "LICENSE")
_DEPTH = 2


def row_files(folder: Path) -> list[str]:
    """Relative paths, down to the depth at which datasets keep their shards."""
    found: list[str] = []
    for parent, folders, files in os.walk(folder):
        relative = Path(parent).relative_to(folder)
        names = [(relative / name).as_posix() for name in files if name.endswith(ROW_SUFFIXES)]
        found += [name for name in names if not PurePosixPath(name).name.startswith(".")]
        descend = len(relative.parts) < _DEPTH and "task.toml" not in files
        folders[:] = [name for name in folders if descend and not name.startswith(".")]
    return sorted(found)


def could_be_rows(files: Sequence[str]) -> bool:
    """Whether a hub dataset is plain rows, going by its file names."""
    return any(map(_split, files)) or all(name.endswith(ROW_SUFFIXES + _PAPERWORK) for name in files)


def choose(files: Sequence[str], dataset: str | None, split: str | None) -> list[str]:
    """The files of one dataset and split. Of the hub's shards, the usual split is the default."""
    chosen = [name for name in files if name.endswith(ROW_SUFFIXES)]
    for option, wanted in (("dataset", dataset), ("split", split)):
        if wanted and chosen:
            matching = [name for name in chosen if wanted in _labels(name)]
            if not matching:
                raise InputError(
                    f"no file is of the {option} {wanted!r}. There are: {', '.join(chosen[:10])}"
                )
            chosen = matching
    splits = set(map(_split, chosen))
    usual = next((name for name in _USUAL_SPLITS if name in splits), None)
    if usual and not split:
        return [name for name in chosen if _split(name) == usual]
    return chosen


def _split(name: str) -> str | None:
    shard = _SHARD.fullmatch(PurePosixPath(name).name)
    return shard[1] if shard else None


def _labels(name: str) -> set[str]:
    path = PurePosixPath(name)
    stem = _split(name) or path.name.partition(".")[0]
    return {*path.parent.parts, stem, *re.split(r"[-_]", stem)}
