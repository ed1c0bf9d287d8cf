"""Grading a file of predictions, or a folder of saved test logs."""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

import anyio

from taskbay.adapters.base import GradesInBulk, GradesLogs, Prediction, ReadsPredictions
from taskbay.adapters.rows import Row, peek_rows, read_rows
from taskbay.bay import Bay
from taskbay.catalog.tasksets import Entry
from taskbay.model import BadRow, InputError, JsonObject, describe, printable
from taskbay.runs.parallel import map_in_order

LOG_NAME = "test_output.txt"


@dataclass(frozen=True)
class Grade:
    task: str | None
    reward: float | None
    reason: str | None
    info: JsonObject


@dataclass(frozen=True)
class Answer:
    entry: Entry
    text: str


def read_answers(bay: Bay, path: Path) -> list[Answer | Grade]:
    """In file order. A row that cannot be graded is a `Grade` already, with no reward and its fault."""
    resolve = cache(bay.catalog.resolve)
    answers: list[Answer | Grade] = []
    for position, prediction in enumerate(_predictions(bay, path)):
        if isinstance(prediction, Grade):
            answers.append(prediction)
            continue
        try:
            answers.append(Answer(resolve(prediction.task), printable(prediction.answer)))
        except InputError as error:
            answers.append(_refused(prediction.task, path, position, f"task: {error}"))
    if not answers:
        raise InputError(f"{path} holds no predictions")
    return answers


async def grade_answers(
    bay: Bay, answers: Sequence[Answer | Grade], concurrency: int, emit: Callable[[Grade], None]
) -> None:
    async def grade_one(answer: Answer | Grade) -> Grade:
        if isinstance(answer, Grade):
            return answer
        try:
            view = await bay.grade(answer.entry.task.ref, answer.text)
        except Exception as error:
            return Grade(answer.entry.task.ref, None, describe(error), {})
        return Grade(view.task, view.reward, view.reason, view.info)

    for adapter, group in groupby(
        answers, lambda answer: isinstance(answer, Answer) and answer.entry.adapter
    ):
        if isinstance(adapter, GradesInBulk):
            pairs = [(answer.entry.task, answer.text) for answer in group if isinstance(answer, Answer)]
            refs = (task.ref for task, _ in pairs)
            async with aclosing(adapter.grade_all(pairs)) as outcomes:
                async for outcome in outcomes:
                    emit(Grade(next(refs), outcome.reward, outcome.reason, outcome.info))
        else:
            await map_in_order(grade_one, group, concurrency, emit)


def find_logs(folder: Path) -> list[Path]:
    if not any(logs := sorted(folder.glob(f"*/{LOG_NAME}"))):
        raise InputError(f"{folder} holds no logs: each is expected at {folder / '<id>' / LOG_NAME}")
    return logs


async def grade_log(bay: Bay, log: Path) -> Grade:
    ref = log.parent.name
    try:
        entry = bay.catalog.resolve(ref)
        ref, adapter, task = entry.task.ref, entry.adapter, await entry.completed()
        if not isinstance(adapter, GradesLogs):
            raise InputError(f"{entry.taskset.format} tasks are not graded from logs")
        key = await anyio.to_thread.run_sync(entry.adapter.key, task)
        outcome = await anyio.to_thread.run_sync(adapter.grade_log, task, key, log)
    except Exception as error:
        return Grade(ref, None, f"{log}: {describe(error)}", {})
    return Grade(ref, outcome.reward, outcome.reason, outcome.info)


def _predictions(bay: Bay, path: Path) -> Sequence[Prediction | Grade]:
    adapters = [taskset.edition.adapter for taskset in bay.catalog.select(None)]
    readers = [adapter for adapter in adapters if isinstance(adapter, ReadsPredictions)]
    if not readers or any(row.keys() & {"task", "answer"} for row in peek_rows(path)):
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
    return Prediction(str(task), answer)


def _refused(task: str | None, path: Path, position: int | None, fault: str) -> Grade:
    return Grade(task, None, f"{path}, row {position}: {fault}", {})
