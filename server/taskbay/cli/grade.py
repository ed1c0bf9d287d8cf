"""`taskbay grade`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from taskbay.catalog.predictions import Grade
from taskbay.cli.options import AsJson, Concurrency, Sources
from taskbay.cli.output import Tally, emit, note, outcome_line, progress
from taskbay.model import InputError
from taskbay.runs import grading


async def grade(
    sources: Sources,
    predictions: Annotated[
        Path | None, Option(help='Lines of {"task", "answer"}, or the benchmark\'s own prediction file.')
    ] = None,
    logs: Annotated[
        Path | None, Option(help="Score saved DIR/<id>/test_output.txt, running nothing.")
    ] = None,
    concurrency: Concurrency = 4,
    as_json: AsJson = False,
) -> int:
    """Grade predictions, or saved test logs. A bad row is reported, and the others are graded.

    Example: taskbay grade ./spider --predictions predictions.sql
    """
    if (predictions is None) == (logs is None):
        raise InputError("give either --predictions FILE or --logs DIR")
    tally, refused, covered = Tally(), [], set[str | None]()

    @contextmanager
    def showing(total: int) -> Iterator[Callable[[Grade], None]]:
        def show(grade: Grade) -> None:
            tally.add(grade.reward)
            if grade.reward is not None:
                covered.add(grade.task)
            emit(vars(grade), outcome_line(grade.task or "?", grade.reward, grade.reason), as_json)
            advance(str(tally))

        with progress("grading", total) as advance:
            yield show

    async with sources.open(quiet=True) as bay:
        served = sum(source.task_count for source in bay.sources.values())
        if predictions:
            answers = bay.read_answers(predictions)
            refused = [answer for answer in answers if isinstance(answer, Grade)]
            with showing(len(answers)) as show:
                await grading.grade_answers(bay, answers, concurrency, show)
        elif logs:
            found = grading.find_logs(logs)
            with showing(len(found)) as show:
                for log in found:
                    show(await bay.grade_log(log.parent.name, log))
    for row in refused[:20]:
        note(f"taskbay: not graded: {row.reason}")
    if tally.scored and not tally.scored == len(covered) == served:
        note(f"the mean is of {tally.scored} scores, which cover {len(covered)} of the {served} tasks")
    note(str(tally))
    return 2 if refused else int(tally.unscored > 0)
