"""Finds and reads the files of Spider, BIRD and their derivatives: questions, and predictions for them.

Prediction files pair answers with questions by order alone.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePath
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, Field, StringConstraints, ValidationError

from taskbay.adapters.base import Prediction
from taskbay.adapters.rows import ROW_SUFFIXES, Row, peek_rows, read_rows, read_text, reading
from taskbay.adapters.sql.options import Comparator
from taskbay.model import BadRow, Frozen, InputError, JsonObject, explain, suggest

PathT = TypeVar("PathT", bound=PurePath)

SPLITS = ("dev", "validation", "mini_dev_sqlite", "test", "train_spider", "train", "train_others")
"""The upstream names of question files. Of a folder that has several, the first is served."""
_SHARD = re.compile(r"-\d+-of-\d+.*")
_MAX_ENTRIES_SEARCHED = 50
# In Spider, `sql` is a parse tree and `query` the gold.
_GOLD_FIELDS = ("SQL", "query", "sql")


_Text = Annotated[str, StringConstraints(strip_whitespace=True)]
_Required = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
log = logging.getLogger(__name__)

_BIRD_MARK = "----- bird -----"


class Question(Frozen, extra="ignore", strict=True):
    position: int
    benchmark: Comparator
    db_id: _Required
    question: _Required
    gold: _Required = Field(validation_alias=AliasChoices(*_GOLD_FIELDS), repr=False)
    evidence: _Text = ""
    difficulty: _Text = ""
    question_id: _Text = ""
    rollout_args: JsonObject = {}

    @property
    def identity(self) -> str:
        """Public, so the gold has no part in it: a hash would let a guess be checked."""
        content = f"{self.position}\0{self.db_id}\0{self.question}\0{self.evidence}"
        return f"sql:{hashlib.sha256(content.encode()).hexdigest()[:20]}"


def split_of(path: PurePath) -> str:
    return _SHARD.sub("", path.name.partition(".")[0])


def has_questions(path: Path) -> bool:
    return any("db_id" in row and "question" in row for row in peek_rows(path))


def question_files(source: Path, split: str | None = None) -> list[Path]:
    """The file to serve, or the shards of one. Raises `InputError`."""
    if not source.is_dir():
        return [source]
    files = _row_files(source, depth=2)
    named = [path for path in files if split_of(path) in (*SPLITS, split) or path.name == split]
    for path in choose_split(named, split)[:1]:
        # A damaged dev.json is reported, not passed over for train.json.
        if split or has_questions(path) or not isinstance(next(read_rows(path), None), Row):
            _refuse_several_releases(source, path, named)
            return choose_split(named, split)
    found = [path for path in files if path.parent == source and has_questions(path)]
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


def holds_questions(source: Path) -> bool:
    if not source.is_dir():
        return has_questions(source)
    files = _row_files(source, depth=2)
    return any(has_questions(path) for path in files if path.parent == source or split_of(path) in SPLITS)


def choose_split(files: Sequence[PathT], split: str | None) -> list[PathT]:
    for wanted in [split] if split else SPLITS:
        if found := [path for path in files if wanted in (split_of(path), path.name)]:
            first = min(found, key=lambda path: (len(path.parts), path))
            if not _SHARD.search(first.name):
                return [first]
            return sorted(path for path in found if path.parent == first.parent and _SHARD.search(path.name))
    return []


def read_questions(files: Iterable[Path]) -> Iterator[Question | BadRow]:
    rows = ((path, row) for path in files for row in read_rows(path))
    for position, (path, row) in enumerate(rows):
        if isinstance(row, BadRow):
            yield row.model_copy(update={"position": position})
            continue
        try:
            yield _question(position, row.fields)
        except ValueError as error:
            cause = explain(error) if isinstance(error, ValidationError) else str(error)
            yield BadRow(file=str(path), position=position, cause=cause)


def _refuse_several_releases(source: Path, chosen: Path, files: Sequence[Path]) -> None:
    """Serving one of two releases that lie side by side would drop the other without a word."""
    alike = [path for path in files if split_of(path) == split_of(chosen)]
    folders = sorted(
        {str(path.parent.relative_to(source)) for path in alike if len(path.parts) == len(chosen.parts)}
    )
    if len(folders) > 1:
        raise InputError(f"{source} holds several task sets ({', '.join(folders)}): give each as a source")


def _row_files(folder: Path, depth: int) -> list[Path]:
    """Archives unpack into a folder or two of their own. A folder of many things is not such a wrapper."""
    try:
        with reading(folder):
            entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    except InputError:
        return []
    files = (entry for entry in entries if entry.name.lower().endswith(ROW_SUFFIXES) and entry.is_file())
    found = list(islice(files, _MAX_ENTRIES_SEARCHED))
    if depth and len(entries) <= _MAX_ENTRIES_SEARCHED:
        inner = [entry for entry in entries if entry.is_dir() and "database" not in entry.name]
        found += [path for entry in inner for path in _row_files(entry, depth - 1)]
    return found


def _question(position: int, row: Mapping[str, Any]) -> Question:
    fields = _without_nulls(row)
    gold_field = next((name for name in _GOLD_FIELDS if name in fields), None)
    if gold_field is None:
        raise ValueError("SQL (BIRD) or query (Spider): the gold query is missing")
    number = fields.get("question_id")
    # A data frame turns a column of ids with one gap into floats.
    if type(number) is int or (isinstance(number, float) and number.is_integer()):
        fields["question_id"] = str(int(number))
    if isinstance(fields.get("rollout_args"), dict):
        fields["rollout_args"] = _without_nulls(fields["rollout_args"])
    benchmark = "spider" if gold_field == "query" else "bird"
    question = Question.model_validate(fields | {"position": position, "benchmark": benchmark})
    if question.db_id in (".", "..") or any(sign in question.db_id for sign in "/\\\0"):
        raise ValueError("db_id: must be a folder's name, not a path")
    return question


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    """In parquet, a row has a null for every field that only other rows give."""
    return {name: value for name, value in fields.items() if value is not None}


def read_predictions(path: Path, questions: Sequence[Question | BadRow]) -> list[Prediction]:
    text = read_text(path)
    if text.lstrip().startswith(("{", "[")):
        entries = _json_entries(path, text, len(questions))
    else:
        benchmarks = {question.benchmark for question in questions if isinstance(question, Question)}
        entries = _spider_lines(text) if "spider" in benchmarks else _bird_lines(text, len(questions))
        _require_count(path, len(entries), len(questions))
    predictions = []
    for position, ((place, entry), question) in enumerate(zip(entries, questions, strict=False)):
        sql, _, db_id = (part.strip() for part in entry.partition(_BIRD_MARK))
        if isinstance(question, Question):
            if db_id not in ("", question.db_id):
                raise InputError(
                    f"{path}, {place}: this prediction is for the database {db_id!r}, but question "
                    f"{position} is on {question.db_id!r}. Predictions are paired with questions by order."
                )
            sql = sql.removesuffix(f"\t{question.db_id}")
        predictions.append(Prediction(str(position), sql))
    return predictions


def _json_entries(path: Path, text: str, count: int) -> list[tuple[str, str]]:
    try:
        # As pairs, because a repeated key must not drop an entry and shift the others.
        document = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", None) == "Extra data":
            raise InputError(f'{path}: each line of JSON needs the fields "task" and "answer"') from error
        raise InputError(f"{path} is not valid JSON: {error}") from error
    pairs = document
    if isinstance(document, list):
        pairs = [(str(key), item) for key, item in enumerate(document)]
    for key, value in pairs:
        if isinstance(value, tuple | list):
            raise InputError(f"{path}, entry {key!r}: expected the SQL as a string")
    keys, positions = [key for key, _ in pairs], [str(position) for position in range(len(pairs))]
    if keys != positions and set(keys) == set(positions):
        log.warning("%s: its keys are out of order; like BIRD's evaluator, taskbay goes by order alone", path)
    is_beginning = 0 < len(pairs) < count and keys == positions
    if not (is_beginning and isinstance(document, tuple)):
        _require_count(path, len(pairs), count)
    # BIRD's own baselines write 0 where the model gave nothing.
    return [(f"entry {key!r}", value if isinstance(value, str) else "") for key, value in pairs]


def _spider_lines(text: str) -> list[tuple[str, str]]:
    """A blank line separates dialogues, and is no answer."""
    return [(place, line.partition("\t")[0]) for place, line in _lines(text) if line]


def _bird_lines(text: str, count: int) -> list[tuple[str, str]]:
    lines = _lines(text)
    written = [(place, line) for place, line in lines if line]
    while len(lines) > count and not lines[-1][1]:
        lines.pop()
    return lines if len(lines) == count else written


def _lines(text: str) -> list[tuple[str, str]]:
    lines = text.removesuffix("\n").split("\n")
    return [(f"line {number}", line.strip()) for number, line in enumerate(lines, 1)]


def _require_count(path: Path, found: int, count: int) -> None:
    if found != count:
        raise InputError(
            f"{path} has {found} predictions for {count} questions, so they cannot be paired by order. "
            'To grade only some, write lines of {"task": ID, "answer": SQL}.'
        )
