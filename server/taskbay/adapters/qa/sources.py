"""Which files of a folder, or of a hub dataset, hold the questions to serve."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from taskbay.adapters.rows import CSV_SUFFIXES, ROW_SUFFIXES
from taskbay.model import InputError

# Of several, the first is served.
_USUAL_SPLITS = ("test", "validation", "dev", "train")
_SHARD = re.compile(r"-\d+-of-\d+.*")
# As deep as MATH's `MATH/test/algebra/1.json`, seen from the folder that it was unpacked into.
_DEPTH = 3


def is_row_file(name: str) -> bool:
    return name.lower().endswith(ROW_SUFFIXES + CSV_SUFFIXES) and not name.startswith(".")


def row_files(folder: Path) -> Iterator[str]:
    """Relative paths, with 2.json before 10.json. What lies in another format's task is left out."""
    for parent, folders, names in os.walk(folder):
        relative = Path(parent).relative_to(folder)
        is_task = "task.toml" in names or "task.yaml" in names
        if is_task or len(relative.parts) == _DEPTH:
            folders.clear()
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        if not is_task:
            for name in sorted(filter(is_row_file, names), key=lambda name: (len(name), name)):
                yield (relative / name).as_posix()


def of_split(files: Sequence[str], split: str | None) -> list[str]:
    """Those of `split`, which may be `main/test`, or else of the usual one. None, if no name has that."""
    for wanted in [split] if split else _USUAL_SPLITS:
        if found := [name for name in files if _labels(name).issuperset(wanted.split("/"))]:
            return found
    return []


def question_files(source: Path, split: str | None) -> list[Path]:
    if not source.is_dir():
        return [source]
    files = list(row_files(source))
    if not files:
        raise InputError(f"{source} holds no JSON, CSV or parquet file")
    chosen = of_split(files, split)
    if split and not chosen:
        raise InputError(f"{source} has no file of the split {split!r}. There are: {', '.join(files[:10])}")
    return [source / name for name in chosen or files]


def of_no_split(source: Path, served: Sequence[Path]) -> list[Path]:
    """A folder's row files that are left out, though no word of their path names a split."""
    if not source.is_dir():
        return []
    names = [name for name in row_files(source) if set(re.split(r"[-_./]", name)).isdisjoint(_USUAL_SPLITS)]
    return sorted({source / name for name in names}.difference(served))


def _labels(name: str) -> set[str]:
    path = PurePosixPath(name)
    return {*path.parent.parts, _SHARD.sub("", path.name.partition(".")[0])}
