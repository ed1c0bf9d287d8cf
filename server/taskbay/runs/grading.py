"""Grading a file of predictions, or a folder of saved test logs."""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

from taskbay.bay import Bay
from taskbay.catalog.predictions import Answer, Grade
from taskbay.model import InputError, describe
from taskbay.runs.parallel import map_in_order

LOG_NAME = "test_output.txt"
read_answers = Bay.read_answers


async def grade_answers(
    bay: Bay, answers: Sequence[Answer | Grade], concurrency: int, emit: Callable[[Grade], None]
) -> None:
    in_bulk = bay.bulk_tasksets

    def bulk_taskset(answer: Answer | Grade) -> str | None:
        if isinstance(answer, Answer) and answer.task.taskset in in_bulk:
            return answer.task.taskset
        return None

    async def grade_one(answer: Answer | Grade) -> Grade:
        if isinstance(answer, Grade):
            return answer
        try:
            view = await bay.grade(answer.task.ref, answer.text)
        except Exception as error:
            return Grade(answer.task.ref, None, describe(error))
        return Grade(view.task, view.reward, view.reason, view.info)

    for taskset, group in groupby(answers, bulk_taskset):
        if taskset:
            await bay.grade_in_bulk([answer for answer in group if isinstance(answer, Answer)], emit)
        else:
            await map_in_order(grade_one, group, concurrency, emit)


def find_logs(folder: Path) -> list[Path]:
    logs = sorted(folder.glob(f"*/{LOG_NAME}"))
    if not logs:
        raise InputError(f"{folder} holds no logs: each is expected at {folder / '<id>' / LOG_NAME}")
    return logs
