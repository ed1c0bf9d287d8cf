"""Finds the question file to serve in a release's folder."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path, PurePath
from typing import TypeVar

from taskbay.adapters.rows import CSV_SUFFIXES, ROW_SUFFIXES, Row, peek_rows, read_rows, reading
from taskbay.adapters.sql.questions import is_question
from taskbay.model import InputError, suggest

PathT = TypeVar("PathT", bound=PurePath)

SPLITS = (
    "spider2-lite",
    "dev",
    "validation",
    "mini_dev_sqlite",
    "test",
    "train_spider",
    "train",
    "train_others",
)
"""The upstream names of question files. Of a folder that has several, the first is served."""
_SHARD = re.compile(r"-\d+-of-\d+.*")
_RELEASE = re.compile(r"^cosql_|_\d{8}$")
_MAX_ENTRIES_SEARCHED = 50
# CoSQL's other two tasks ask for no SQL, in files of the same names.
_OTHER_TASKS = ("system_response_generation", "user_intent_prediction")


def split_of(path: PurePath) -> str:
    return _SHARD.sub("", path.name.partition(".")[0])


def question_files(source: Path, split: str | None = None) -> list[Path]:
    """The file to serve, or the shards of one. Raises `InputError`."""
    if not source.is_dir():
        return [source]
    files = _candidates(source, split)
    named = [path for path in files if _plain_split(path) in SPLITS or _is_split(path, split)]
    for path in choose_split(named, split)[:1]:
        # A damaged dev.json is reported, not passed over for train.json.
        if split or _has_questions(path) or not isinstance(next(read_rows(path), None), Row):
            _refuse_several_releases(source, path, named, split)
            return choose_split(named, split)
    found = [path for path in files if path.parent == source and _has_questions(path)]
    names = sorted({split_of(path) for path in (*named, *found)})
    if split:
        raise InputError(f"{source} has no question file for the split {split!r}. {suggest(split, names)}")
    if not found:
        raise InputError(
            f"{source} has no question file, such as dev.json, with `db_id` and `question` fields"
        )
    if len({split_of(path) for path in found}) > 1:
        splits = "|".join(names)
        raise InputError(f"{source} has several question files: give one, or the option split={splits}")
    return choose_split(found, split_of(found[0]))


def holds_questions(source: Path, suffixes: tuple[str, ...] = ROW_SUFFIXES + CSV_SUFFIXES) -> bool:
    if not source.is_dir():
        return _has_questions(source)
    return _any_has_questions(source, _row_files(source, suffixes))


def choose_split(files: Sequence[PathT], split: str | None) -> list[PathT]:
    for wanted in [split] if split else SPLITS:
        found = [path for path in files if _is_split(path, wanted)]
        found = [path for path in found if split_of(path) == wanted] or found
        if found:
            first = min(found, key=lambda path: (len(path.parts), path))
            if not _SHARD.search(first.name):
                return [first]
            return sorted(path for path in found if path.parent == first.parent and _SHARD.search(path.name))
    return []


def _plain_split(path: PurePath) -> str:
    """`dev` for BIRD's `dev_20251106` and CoSQL's `cosql_dev`."""
    return _RELEASE.sub("", split_of(path))


def _is_split(path: PurePath, split: str | None) -> bool:
    return split in (split_of(path), _plain_split(path), path.name)


def _has_questions(path: Path) -> bool:
    return any(map(is_question, peek_rows(path)))


def _any_has_questions(source: Path, files: Sequence[Path]) -> bool:
    return any(
        _has_questions(path) for path in files if path.parent == source or _plain_split(path) in SPLITS
    )


def _candidates(source: Path, split: str | None) -> list[Path]:
    """A table beside other question files is likelier to hold results, so `split` must name it."""
    files, tables = _row_files(source, ROW_SUFFIXES), _row_files(source, CSV_SUFFIXES)
    if _any_has_questions(source, tables) and not _any_has_questions(source, files):
        return files + tables
    if choose_split(files, split):
        return files
    return files + [path for path in tables if _is_split(path, split)]


def _refuse_several_releases(source: Path, chosen: Path, files: Sequence[Path], split: str | None) -> None:
    """Serving one of two releases that lie side by side would drop the other without a word."""
    alike = [path for path in files if split_of(path) == split_of(chosen)]
    folders = sorted(
        {str(path.parent.relative_to(source)) for path in alike if len(path.parts) == len(chosen.parts)}
    )
    if len(folders) > 1:
        raise InputError(f"{source} holds several task sets ({', '.join(folders)}): give each as a source")
    releases = sorted({split_of(path) for path in files if _plain_split(path) == _plain_split(chosen)})
    if len(releases) > 1 and split_of(chosen) not in (split, *SPLITS) and chosen.name != split:
        raise InputError(f"{source} holds several releases: give the option split={'|'.join(releases)}")


def _row_files(folder: Path, suffixes: tuple[str, ...], depth: int = 2) -> list[Path]:
    """Archives unpack into a folder or two of their own. A folder of many things is not such a wrapper."""
    try:
        with reading(folder):
            entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    except InputError:
        return []
    files = (entry for entry in entries if entry.name.lower().endswith(suffixes) and entry.is_file())
    found = list(islice(files, _MAX_ENTRIES_SEARCHED))
    if depth and len(entries) <= _MAX_ENTRIES_SEARCHED:
        inner = [entry for entry in entries if entry.is_dir() and "database" not in entry.name]
        for entry in inner:
            if entry.name not in _OTHER_TASKS:
                found += _row_files(entry, suffixes, depth - 1)
    return found
