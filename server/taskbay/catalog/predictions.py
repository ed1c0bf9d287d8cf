"""Reading a file of predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from taskbay.adapters.base import Prediction, ReadsPredictions
from taskbay.adapters.rows import CSV_SUFFIXES, Row, peek_rows, read_rows
from taskbay.catalog.tasksets import Catalog
from taskbay.model import BadRow, InputError, JsonObject, Task, printable


@dataclass(frozen=True)
class Grade:
    task: str | None
    reward: float | None
    reason: str | None
    info: JsonObject = field(default_factory=lambda: {"raw_reward": None})


@dataclass(frozen=True)
class Answer:
    task: Task
    text: str


def read_answers(catalog: Catalog, path: Path) -> list[Answer | Grade]:
    resolve = cache(catalog.resolve)
    answers: list[Answer | Grade] = []
    for position, prediction in enumerate(_predictions(catalog, path)):
        if isinstance(prediction, Grade):
            answers.append(prediction)
            continue
        try:
            answers.append(Answer(resolve(prediction.task).task, printable(prediction.answer)))
        except InputError as error:
            answers.append(_refused(prediction.task, path, position, f"task: {error}"))
    if not answers:
        raise InputError(f"{path} holds no predictions")
    return answers


def _predictions(catalog: Catalog, path: Path) -> Sequence[Prediction | Grade]:
    adapters = [taskset.snapshot.adapter for taskset in catalog.select(None)]
    readers = [adapter for adapter in adapters if isinstance(adapter, ReadsPredictions)]
    columns = list(dict.fromkeys(name for row in peek_rows(path) for name in row))
    is_table = path.name.lower().endswith(CSV_SUFFIXES)
    # A line of JSON may lack a field by mistake. A table that lacks a column is of another kind.
    found = {"task", "answer"}.intersection(columns)
    is_ours = len(found) == 2 if is_table else bool(found)
    if is_table and columns and not is_ours and (not readers or len(adapters) > 1):
        raise InputError(f"{path} needs the columns task and answer, and has: {', '.join(columns)}")
    if is_ours or not readers:
        return [_prediction(path, row) for row in read_rows(path)]
    if len(adapters) > 1:
        raise InputError(f'{path}: with several sources, write predictions as lines of {{"task", "answer"}}')
    return readers[0].predictions(path)


def _prediction(path: Path, row: Row | BadRow) -> Prediction | Grade:
    if isinstance(row, BadRow):
        return _refused(None, path, row.position, row.cause)
    task, answer = row.fields.get("task"), row.fields.get("answer")
    if type(task) not in (str, int):
        fault = "must be a ref or an id" if "task" in row.fields else "is missing"
        return _refused(None, path, row.position, f"task: {fault}")
    if not isinstance(answer, str):
        fault = "must be text" if "answer" in row.fields else "is missing"
        return _refused(str(task), path, row.position, f"answer: {fault}")
    return Prediction(str(task).strip(), answer)


def _refused(task: str | None, path: Path, position: int | None, fault: str) -> Grade:
    return Grade(task, None, f"{path}, row {position}: {fault}")
