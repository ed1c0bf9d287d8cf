"""Text-to-SQL tasks: Spider, BIRD, their derivatives and Spider 2.0-Lite.

A task's id is its position in the file, because Spider has no ids and Mini-Dev repeats some. An exported task
is graded by the same code as here, with its image's own SQLite.
"""

import asyncio
import json
import shlex
import threading
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import anyio

from taskbay.adapters.base import Adapter, NoSolutionError, Player, Prediction, Source
from taskbay.adapters.export import own_sources, write_harbor_task
from taskbay.adapters.rows import ROW_SUFFIXES, as_title, require_same_row
from taskbay.adapters.sql import texts
from taskbay.adapters.sql.databases import Database, Databases
from taskbay.adapters.sql.faults import run_of_verdict
from taskbay.adapters.sql.options import SqlOptions
from taskbay.adapters.sql.predictions import read_predictions
from taskbay.adapters.sql.questions import GOLD_FIELDS, Question, read_questions
from taskbay.adapters.sql.runner import Runner, SqlSession, counts
from taskbay.adapters.sql.spider2 import Release
from taskbay.adapters.sql.splits import choose_split, holds_questions, question_files
from taskbay.grading.faults import Run
from taskbay.grading.outcomes import final_outcome, report, run_of_error
from taskbay.grading.procedure import run_with_retries, why_unscored
from taskbay.model import (
    BadRow,
    InfraError,
    InputError,
    Key,
    Outcome,
    Submission,
    Task,
    TaskbayError,
    UngradableError,
)
from taskbay.sandboxes.lease import Lease
from taskbay_tools import sql_grade

_BULK_WINDOW = 512
_SCRIPTS = Path(__file__).with_name("scripts")
_ANSWER = "/app/answer.sql"
_INSTRUCTIONS = f"""The SQLite database is /app/database.sqlite. Explore it like this:

    python3 /app/run_sql.py 'SELECT ...'

Then write one SQL query that answers the question to {_ANSWER}.
Only that query is graded, by the rows it returns on an untouched copy of the database."""


class SqlKey(Key):
    gold: str


class Spider2Key(SqlKey):
    """A class apart, so that other keys keep their digests. `gold` is empty unless a query is published."""

    tables: sql_grade.GoldTables


@dataclass(frozen=True, slots=True, repr=False)
class _Gold:
    """What a key needs of a question. Whole questions take several times the memory."""

    identity: str
    query: str
    tables: sql_grade.GoldTables | None
    unrunnable: str | None


class SqlAdapter(Adapter[SqlKey]):
    format = "sql"
    grades_against_reference = True
    needed_fields = ("db_id", "question", "SQL")
    secret_fields = (*GOLD_FIELDS, "gold_result", "cot")
    options_type = SqlOptions
    options: SqlOptions
    reward_design = "1 if the submitted query gives the gold query's result, by the benchmark's rule, else 0."
    facet_order = {
        "difficulty": ("simple", "moderate", "challenging"),
        "database": (),
        "evidence": ("yes", "no"),
    }

    def __init__(self, source: Source, options: SqlOptions) -> None:
        super().__init__(source, options)
        self._runner = Runner(options)
        self._reading = threading.Lock()
        self._golds: dict[str, _Gold] | None = None

    @classmethod
    def detect(cls, path: Path) -> bool:
        return holds_questions(path)

    @classmethod
    def gives_way(cls, path: Path) -> bool:
        """A table in another format's folder is likelier to hold results."""
        return not holds_questions(path, ROW_SUFFIXES)

    @classmethod
    def hub_files(cls, files: Sequence[str], options: Mapping[str, Any]) -> Sequence[str]:
        rows = [PurePosixPath(name) for name in files if name.endswith(ROW_SUFFIXES) and name.count("/") <= 2]
        split = options.get("split")
        return [str(path) for path in choose_split(rows, str(split) if split else None)]

    def watched(self) -> Iterable[Path]:
        return [self.source.path, *self._files, *Release(self._files[0].parent).watched()]

    def scan(self) -> Iterator[Task | BadRow]:
        row = None
        for row in read_questions(self._files):
            yield row if isinstance(row, BadRow) else self._task(row)
        if row is None:
            raise InputError(f"{self._files[0]} holds no questions")

    def complete(self, task: Task) -> Task:
        update: dict[str, object] = {"system_prompt": texts.tool_instructions(self.options)}
        try:
            update["prompt"] = texts.problem(task.brief, self._find_database(task), self.options)
        except InfraError as error:
            update |= {"prompt": f"Question: {task.brief}", "unrunnable": str(error)}
        return task.model_copy(update=update)

    def key(self, task: Task) -> SqlKey:
        gold = self._read_golds().get(task.id)
        require_same_row(task, self._files[0], indexed=task.identity, found=gold and gold.identity)
        assert gold
        if gold.unrunnable:
            raise UngradableError(gold.unrunnable)
        if gold.tables:
            return Spider2Key(gold=gold.query, tables=gold.tables)
        return SqlKey(gold=gold.query)

    def grading(self, task: Task) -> str:
        return texts.grading(self._rule(task), self.options)

    async def prepare(self, task: Task, key: SqlKey, lease: Lease) -> SqlSession:
        return SqlSession(self._runner, str((await self._database(task)).path), self.options)

    async def grade(self, task: Task, key: SqlKey, submission: Submission, lease: Lease) -> Outcome:
        return report(await self._grade(self._runner.ask, task, key, submission))

    async def solve(self, task: Task, key: SqlKey, player: Player) -> str:
        if not key.gold:
            raise NoSolutionError(f"{task.ref} has gold results, but no published query")
        return key.gold

    async def close(self) -> None:
        await self._runner.close()

    def databases(self, task: Task) -> Mapping[str, Path]:
        return {_db_id(task): self._find_database(task).path}

    def predictions(self, path: Path) -> Sequence[Prediction]:
        return read_predictions(path, list(read_questions(self._files)))

    async def grade_all(self, answers: Sequence[tuple[Task, str]]) -> AsyncGenerator[Outcome, None]:
        with suppress(TaskbayError):  # Each answer meets the error again, and is Unscored if it lasts.
            await anyio.to_thread.run_sync(self._read_golds)
        # Or every answer in the window would take a thread to look for the same database.
        for task in {_db_id(task): task for task, _ in answers}.values():
            with suppress(InfraError):
                await self._database(task)
        window: deque[asyncio.Task[Outcome]] = deque()
        with self._runner.batched() as ask:
            try:
                for task, answer in answers:
                    window.append(asyncio.create_task(self._grade_answer(ask, task, answer)))
                    if len(window) == _BULK_WINDOW:
                        yield await window.popleft()
                while window:
                    yield await window.popleft()
            finally:
                for unfinished in window:
                    unfinished.cancel()

    def export(self, task: Task, key: SqlKey, folder: Path) -> None:
        if task.unrunnable:
            raise InputError(f"cannot export {task.ref}: {task.unrunnable}")
        rule, options = self._rule(task), self.options
        databases = _graded_on(self._databases.find(_db_id(task)), rule)
        copies = {f"databases/{number}.sqlite": path for number, path in enumerate(databases)}
        settings = {
            "gold": key.gold,
            "tables": asdict(key.tables) if isinstance(key, Spider2Key) else None,
            "databases": list(copies),
            "rule": asdict(rule),
            "seconds": options.query_timeout_seconds,
            "memory_mb": options.query_memory_mb,
        }
        solve = f"#!/bin/sh\nprintf '%s' {shlex.quote(key.gold)} > {_ANSWER}\n"
        write_harbor_task(
            folder,
            task,
            instruction=f"{task.prompt}\n\n{_INSTRUCTIONS}",
            config={
                "artifacts": [_ANSWER],
                "environment": {
                    "docker_image": options.export_image,
                    "workdir": "/app",
                    "network_mode": "no-network" if options.export_network == "none" else None,
                },
                # In its own container, so that the agent cannot have changed Python or the reward file.
                "verifier": {
                    "environment_mode": "separate",
                    "timeout_sec": 60 + 8 * len(databases) * options.query_timeout_seconds,
                },
            },
            environment={
                "run_sql.py": _SCRIPTS / "run_sql.py",
                **_with_logs({"database.sqlite": databases[0]}),
            },
            tests={
                "test.sh": _SCRIPTS / "test.sh",
                "verify.py": _SCRIPTS / "verify.py",
                "key.json": json.dumps(settings, indent=2),
                **own_sources("adapters/sql/faults.py", "adapters/sql/pool.py"),
                **_with_logs(copies),
            },
            solution={"solve.sh": solve} if key.gold else None,
        )

    @cached_property
    def _files(self) -> list[Path]:
        return question_files(self.source.path, self.options.split)

    @cached_property
    def _databases(self) -> Databases:
        return Databases(self.source, self.options.db_root, self._files[0])

    def _read_golds(self) -> dict[str, _Gold]:
        with self._reading:
            if self._golds is None:
                golds: dict[str, _Gold] = {}
                for row in read_questions(self._files):
                    if isinstance(row, Question):  # Of two with one id, the first is served.
                        golds.setdefault(row.id, _Gold(row.identity, row.gold, row.tables, row.unrunnable))
                self._golds = golds
            return self._golds

    def _task(self, question: Question) -> Task:
        facets = {"difficulty": question.difficulty.lower(), "database": question.db_id}
        if question.benchmark != "spider":
            facets["evidence"] = "yes" if question.evidence else "no"
        if question.earlier is not None:
            facets["turn"] = str(len(question.earlier))
        comparator: str = self.options.comparator or question.benchmark
        withheld = "gold query"
        if question.benchmark == "spider2":  # The other rules need a gold query.
            comparator, withheld = "spider2", "gold results"
        return Task(
            id=question.id,
            title=as_title(question.question),
            brief=texts.brief(question),
            tools=("run_sql", "submit"),
            facets={name: (value,) for name, value in facets.items() if value},
            aliases=(f"q{question.question_id}",) if question.question_id else (),
            identity=question.identity,
            setup={"database": question.db_id, "comparator": comparator},
            withheld=(withheld,),
            unrunnable=question.unrunnable,
            rollout_args=question.rollout_args,
        )

    def _rule(self, task: Task) -> sql_grade.Rule:
        return sql_grade.Rule(str(task.setup["comparator"]), self.options.parity, self.options.keep_distinct)

    def _find_database(self, task: Task) -> Database:
        if task.unrunnable:
            raise UngradableError(task.unrunnable)
        return self._databases.find(_db_id(task))

    async def _database(self, task: Task) -> Database:
        db_id = _db_id(task)
        return self._databases.known(db_id) or await anyio.to_thread.run_sync(self._databases.find, db_id)

    async def _grade_answer(self, ask: sql_grade.Ask, task: Task, answer: str) -> Outcome:
        async def run_once() -> Run:
            try:
                return await self._grade(ask, task, self.key(task), Submission(answer))
            except TaskbayError as error:
                return run_of_error(error)

        run = await run_with_retries(run_once)
        return final_outcome(run, await why_unscored(run, controls=None))

    async def _grade(self, ask: sql_grade.Ask, task: Task, key: SqlKey, submission: Submission) -> Run:
        rule = self._rule(task)
        paths = [str(path) for path in _graded_on(await self._database(task), rule)]
        tables = key.tables if isinstance(key, Spider2Key) else None
        verdict = await sql_grade.grade(ask, paths, rule, key.gold, submission.answer, tables)
        return run_of_verdict(verdict, submission.state or counts(submitted=True))


def _db_id(task: Task) -> str:
    return str(task.setup["database"])


def _graded_on(database: Database, rule: sql_grade.Rule) -> Sequence[Path]:
    return database.suite if rule.comparator == "spider" else [database.path]


def _with_logs(databases: dict[str, Path]) -> dict[str, Path]:
    """A write-ahead log may hold committed rows."""
    logs = {f"{name}-wal": Path(f"{path.resolve()}-wal") for name, path in databases.items()}
    return databases | {name: log for name, log in logs.items() if log.is_file()}
