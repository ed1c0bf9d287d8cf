"""The CPU that `taskbay grade` takes for published predictions, with nothing remembered between rounds.

It is counted in process, from reading the predictions until the workers have ended, and each round must give
the official verdicts. taskbay runs a repeated answer once and skips one that is the gold's own text, so the
last row gives `sqlite3` the same saving.
"""

import gc
import json
import resource
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import anyio

from benchmarks.client import expect
from benchmarks.measure import Row, interleave
from taskbay.bay import Bay
from taskbay.runs import batches
from tests.support import machine

_SPIDER = {"spider-*": "spider/dev.json"}
_BIRD = {"bird-[dt]*": "bird/dev.json", "bird-mini-*": "bird/mini_dev_sqlite.json"}
# Grading so few is all start-up: it reads the questions and starts the workers.
_FEW = 4
Query = tuple[Path, str]


@dataclass(frozen=True)
class _Prediction:
    task: str
    database: Path
    gold: str
    answer: str
    correct: bool


def run(scratch: Path) -> Iterator[Row]:
    yield from _compare("Spider", _SPIDER, scratch, rounds=7, at_most=3.5)
    yield from _compare("BIRD and Mini-Dev", _BIRD, scratch, rounds=3, at_most=1.25)


def _compare(name: str, sets: dict[str, str], scratch: Path, rounds: int, at_most: float) -> Iterator[Row]:
    files = [machine.shared(f"sql/{questions}") for questions in sets.values()]
    predictions = [each for pair in zip(sets, files, strict=True) for each in _read(*pair)]
    golds = {each.task: (each.database, each.gold) for each in predictions}
    queries = [*golds.values(), *((each.database, each.answer) for each in predictions)]
    distinct = list(dict.fromkeys(queries))
    gc.freeze()  # As the command does after its imports.
    whole, start_up, floor, least = interleave(
        lambda: anyio.run(_grade, files, predictions, scratch),
        lambda: anyio.run(_grade, files, predictions[:_FEW], scratch),
        lambda: _bare(queries),
        lambda: _bare(distinct),
        rounds=rounds,
        warm_up=0,
    )
    ours = [seconds - median(start_up) for seconds in whole]
    work = f"grading {len(predictions):,} {name} predictions"
    yield Row(work, ours, "bare `sqlite3`, each gold once", floor, "CPU-s", at_most=at_most)
    yield Row("the same, with start-up", whole, "the same", floor, "CPU-s")
    yield Row("the same, without", ours, f"only the {len(distinct):,} distinct queries", least, "CPU-s")


def _read(verdicts: str, file: Path) -> Iterator[_Prediction]:
    questions = json.loads(file.read_text())
    databases = {path.stem: path for path in file.parent.rglob("*.sqlite")}
    for path in sorted(machine.shared("sql/verdicts").glob(verdicts)):
        for row in map(json.loads, path.read_text().splitlines()):
            question = questions[row["index"]]
            task, gold = f"{file.stem}/{row['index']}", question.get("SQL") or question["query"]
            yield _Prediction(task, databases[row["db_id"]], gold, row["sql"], row["correct"])


async def _grade(files: list[Path], predictions: list[_Prediction], scratch: Path) -> float:
    lines, official = scratch / "predictions.jsonl", [each.correct for each in predictions]
    lines.write_text("".join(json.dumps({"task": p.task, "answer": p.answer}) + "\n" for p in predictions))
    grades: list[batches.Grade] = []
    async with Bay.open(*files, home=scratch / "home") as bay:
        started = _cpu_seconds()
        await batches.grade_answers(bay, bay.read_answers(lines), 4, grades.append)
    seconds = _cpu_seconds() - started  # Workers count only once they have ended.
    expect([grade.reward for grade in grades] == official, "rewards that differ from the official verdicts")
    return seconds


def _bare(queries: list[Query]) -> float:
    started = _cpu_seconds()
    with ExitStack() as stack:
        connections = {
            path: stack.enter_context(
                closing(sqlite3.connect(f"{path.as_uri()}?mode=ro&immutable=1", uri=True))
            )
            for path in {path for path, _ in queries}
        }
        for path, sql in queries:
            with suppress(sqlite3.Error):
                connections[path].execute(sql).fetchall()
    return _cpu_seconds() - started


def _cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
