"""Reads Spider's and BIRD's own prediction files, which pair answers with questions by order alone."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from taskbay.adapters.base import Prediction
from taskbay.adapters.rows import read_text
from taskbay.adapters.sql.questions import Question
from taskbay.model import BadRow, InputError

log = logging.getLogger(__name__)

_BIRD_MARK = "----- bird -----"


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
