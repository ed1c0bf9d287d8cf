"""Reads the benchmarks' own prediction files, most of which pair answers with questions by order alone.

- Spider, SParC, CoSQL: one query a line, cut at the first tab.
- BIRD: `{"0": "SQL<tab>----- bird -----<tab>DB_ID", ...}`, which may stop early; an array; or one query a
  line.
- Spider 2.0-Lite: a folder of `<id>.sql`.
- CSV or TSV: a header with a column of answers and, unless rows go by order, one of tasks.
"""

import json
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from taskbay.adapters.base import Prediction
from taskbay.adapters.rows import CSV_SUFFIXES, Row, read_rows, read_text, reading
from taskbay.adapters.sql.questions import NO_TURNS, Question
from taskbay.model import BadRow, InputError

log = logging.getLogger(__name__)

_BIRD_MARK = "----- bird -----"
_STARTS_AS_SQL = re.compile(r"\s*(select|with)\s", re.IGNORECASE)
_ANSWER_COLUMN = re.compile(r"answer|pred(ict|icted|iction)?(_sql|_query)?|generated_(sql|query)")
_ID_COLUMNS = ("task", "instance_id", "question_id", "task_id", "id", "index")
_DATABASE_COLUMNS = ("db_id", "database_id", "database", "db")


def read_predictions(path: Path, rows: Sequence[Question | BadRow]) -> list[Prediction]:
    if path.is_dir():
        return _from_folder(path)
    questions = [row for row in rows if isinstance(row, Question) or row.cause != NO_TURNS]
    text = read_text(path)
    if path.name.lower().endswith(CSV_SUFFIXES) and not _STARTS_AS_SQL.match(text):
        return _from_table(path, questions)
    if text.lstrip().startswith(("{", "[")):
        entries = _json_entries(path, text, len(questions))
    else:
        benchmarks = {question.benchmark for question in questions if isinstance(question, Question)}
        entries = _spider_lines(text) if "spider" in benchmarks else _bird_lines(text, len(questions))
        _require_count(path, len(entries), len(questions))
    predictions = []
    for (place, entry), question in zip(entries, questions, strict=False):
        sql, _, db_id = (part.strip() for part in entry.partition(_BIRD_MARK))
        if isinstance(question, Question):
            _require_database(f"{path}, {place}", db_id, question)
            sql = sql.removesuffix(f"\t{question.db_id}")
        predictions.append(Prediction(_id(question), sql))
    return predictions


def _id(question: Question | BadRow) -> str:
    return question.id if isinstance(question, Question) else str(question.position)


def _require_database(place: str, db_id: str, question: Question) -> None:
    if db_id not in ("", question.db_id):
        raise InputError(
            f"{place}: this prediction is for the database {db_id!r}, but question "
            f"{question.id} is on {question.db_id!r}. Without ids, predictions are paired by order."
        )


def _from_folder(folder: Path) -> list[Prediction]:
    """Spider 2.0's layout."""
    with reading(folder):
        files = sorted(path for path in folder.iterdir() if path.match("[!.]*.sql"))
    if not files:
        raise InputError(f"{folder} holds no <id>.sql files: queries are graded, and not their saved results")
    return [Prediction(file.stem, read_text(file)) for file in files]


def _from_table(path: Path, questions: Sequence[Question | BadRow]) -> list[Prediction]:
    rows: list[Row] = []
    for row in read_rows(path):
        if isinstance(row, BadRow):
            raise InputError(f"{path}: {row.cause}")
        rows.append(row)
    if not rows:
        return []
    columns = list(dict.fromkeys(name for row in rows for name in row.fields))
    answer = _answer_column(path, columns)
    database = next((name for name in _DATABASE_COLUMNS if name in columns), "")
    by_id = {question.id: question for question in questions if isinstance(question, Question)}
    predictions = []
    for row, task in zip(rows, _tasks_of_table(path, rows, columns, questions), strict=True):
        if task in by_id:
            _require_database(
                f"{path}, row {row.position}", row.fields.get(database, "").strip(), by_id[task]
            )
        predictions.append(Prediction(task, row.fields.get(answer, "")))
    return predictions


def _answer_column(path: Path, columns: Collection[str]) -> str:
    """`sql` or `query` may hold the gold, so it counts only if no other column could hold the answer."""
    found = list(filter(_ANSWER_COLUMN.fullmatch, columns))
    others = [name for name in columns if name not in (*_ID_COLUMNS, *_DATABASE_COLUMNS, "question")]
    if others in (["sql"], ["query"]):
        found = others
    if len(found) != 1:
        raise InputError(
            f"{path} has the columns {', '.join(columns)}: name the one with the predicted queries `answer`, "
            "and the one with their tasks, if any, `task`"
        )
    return found[0]


def _tasks_of_table(
    path: Path, rows: Sequence[Row], columns: Collection[str], questions: Sequence[Question | BadRow]
) -> list[str]:
    column = next((name for name in _ID_COLUMNS if name in columns), None)
    if column is None:
        _require_count(path, len(rows), len(questions))
        return list(map(_id, questions))
    names = [row.fields.get(column, "").strip().removesuffix(".0") for row in rows]  # A data frame's floats.
    numbered = [question for question in questions if isinstance(question, Question) and question.question_id]
    if column == "question_id" and numbered:
        if names == [question.question_id for question in numbered]:  # Mini-Dev repeats some ids.
            return list(map(_id, numbered))
        return [f"q{name}" for name in names]
    if column in ("task", "instance_id"):
        return names
    if any(question.question_id != question.id for question in numbered):
        raise InputError(f"{path}: name the column {column} `task` if it holds positions, or `question_id`")
    if str(len(questions)) in names:
        raise InputError(f"{path}: the column {column} seems to count from 1, but tasks count from 0")
    return names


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
