"""The files that a benchmark publishes: which of them hold the rows to serve, and its predictions."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from taskbay.adapters.base import Prediction
from taskbay.adapters.rows import ROW_SUFFIXES, read_rows
from taskbay.model import BadRow, InputError

_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}(?:-\w+)?\.parquet")
_USUAL_SPLITS = ("filtered", "resolved", "test", "train")
_PAPERWORK = (".md", ".png", ".jpg", ".svg", ".pdf", ".gitattributes", ".gitignore", "LICENSE")
_DEPTH = 2
_PATCH_FIELDS = ("model_patch", "fix_patch")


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


def read_predictions(path: Path) -> Iterator[Prediction]:
    """SWE-bench's (lines, an array, or an object keyed by id), Multi-SWE-bench's or Pro's."""
    for row in read_rows(path):
        where = f"{path}, row {row.position}"
        if isinstance(row, BadRow):
            raise InputError(f"{where}: {row.cause}")
        if row.fields and all(isinstance(entry, dict) for entry in row.fields.values()):
            for name, entry in row.fields.items():
                yield _prediction({"instance_id": name, **entry}, f"{path}, entry {name}")
        else:
            yield _prediction(row.fields, where)


def _prediction(fields: dict[str, Any], where: str) -> Prediction:
    task = fields.get("instance_id")
    if task is None and fields.keys() >= {"org", "repo", "number"}:
        task = "{org}__{repo}-{number}".format_map(fields)
    if not isinstance(task, str) or not task:
        raise InputError(f"{where}: instance_id must be text")
    # A task's own row has a `patch` too, but no `prefix`.
    names = (*_PATCH_FIELDS, "patch") if "prefix" in fields else _PATCH_FIELDS
    if (name := next((name for name in names if name in fields), None)) is None:
        raise InputError(f"{where}: model_patch is missing")
    if not isinstance(fields[name], str | None):
        raise InputError(f"{where}: {name} must be text, or null for no patch")
    return Prediction(task, fields[name] or "")
