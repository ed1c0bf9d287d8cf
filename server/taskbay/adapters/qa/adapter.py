"""Questions with a reference answer or hidden tests, answered in one reply."""

import asyncio
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from taskbay.adapters.base import Adapter, NoSolutionError, Player, Prediction, Source
from taskbay.adapters.fields import FieldMap, field_map_for
from taskbay.adapters.qa import replies, rules, sources
from taskbay.adapters.qa.maths import MathVerifier, given_expression
from taskbay.adapters.qa.options import QaOptions
from taskbay.adapters.qa.programs import Program, run_tests
from taskbay.adapters.qa.questions import (
    SECRET_FIELDS,
    QaKey,
    Question,
    counts_from_one,
    is_question,
    read_question,
)
from taskbay.adapters.rows import RowFile, as_title, peek_rows, read_rows, require_same_row
from taskbay.extras import missing_extra
from taskbay.model import BadRow, InputError, Outcome, Scored, Submission, Task, digest
from taskbay.sandboxes.base import Provider, SandboxSpec
from taskbay.sandboxes.lease import Lease

_FILES_PEEKED = 20
# More would only starve one another.
_MAX_TEST_RUNS = 2 * (os.cpu_count() or 2)
_WRONG = "the answer does not match the reference"

_ONE_ANSWER = (
    "Reasoning is left out. What counts is the last answer that is marked, by `\\boxed{}`, `####`, "
    "`Answer:` or `<answer>` tags. "
)
_GRADING = {
    "exact": f"{_ONE_ANSWER}It, or the whole reply, must equal the hidden reference apart from case, "
    "spacing and a final full stop.",
    "number": f"{_ONE_ANSWER}With no mark, it is the last line. It must hold one number and no other, equal "
    "to the hidden reference: exactly if that is whole, and otherwise within a millionth.",
    "math": f"{_ONE_ANSWER}With no mark, it is the last line. math-verify must find it equal to the hidden "
    "reference. Several values are read as one list.",
    "choice": f"{_ONE_ANSWER}With no mark, it is the whole reply. It must name the right choice and no "
    "other, by its letter or its text.",
    "tests": "Reasoning is left out. The last Python block that defines what is asked for, or else the whole "
    "reply, runs in a fresh sandbox with no network. Every hidden test must pass. The tests run in another "
    "process, and see only the values that the code returns.",
}


class QaAdapter(Adapter[QaKey]):
    format = "qa"
    options_type = QaOptions
    options: QaOptions
    reward_design = "1 if the one answer in the reply matches the reference, or passes the tests, else 0."
    facet_order = {"match": ("exact", "number", "math", "choice", "tests")}
    needed_fields = ("question", "answer")
    secret_fields = SECRET_FIELDS
    is_fallback = True

    def __init__(self, source: Source, options: QaOptions) -> None:
        super().__init__(source, options)
        named = {"question": options.question, "answer": options.answer}
        self._columns = FieldMap({name: column for name, column in named.items() if column}, source.path)
        # The option `fields` may name the two columns as well, and they then win just the same.
        mapped = field_map_for(source.path).columns
        self._layout = options.model_copy(update={name: mapped[name] for name in named if name in mapped})
        self._rows: dict[str, RowFile] = {}
        self._maths = MathVerifier(options.math_timeout_seconds)
        self._test_runs = asyncio.Semaphore(_MAX_TEST_RUNS)
        self._has_images = True

    @classmethod
    def detect(cls, path: Path) -> bool:
        if not path.is_dir():
            return _holds_questions(path)
        return any(_holds_questions(path / name) for name in islice(sources.row_files(path), _FILES_PEEKED))

    @classmethod
    def hub_files(cls, files: Sequence[str], options: Mapping[str, Any]) -> Sequence[str]:
        rows = [name for name in files if sources.is_row_file(name) and name.count("/") <= 1]
        split = options.get("split")
        if chosen := sources.of_split(rows, split and str(split)):
            return chosen
        return rows if options.keys() & {"question", "answer", "match"} else ()

    def watched(self) -> Iterable[Path]:
        folders = {file.parent for file in self._files} if self.source.path.is_dir() else ()
        return {self.source.path, *folders, *self._files}

    def scan(self) -> Iterator[Task | BadRow]:
        self._columns.refuse_leaks(self.secret_fields)
        is_empty, numbers = True, set[tuple[int, int]]()
        for file in self._files:
            for entry in self._scan_file(file, numbers):
                is_empty = False
                yield entry
        if is_empty:
            raise InputError(f"{self.source.path} holds no questions")
        self._columns.require_columns()
        if counts_from_one(numbers):
            raise InputError(
                f"{self.source.path}: its answers seem to count the choices from 1, as none is 0 and one is "
                "past the last: write them as letters, or count from 0"
            )
        if not self.options.split:
            for file in sources.of_no_split(self.source.path, self._files):
                if any(is_question(self._columns.apply(row)) for row in peek_rows(file)):
                    cause = "its questions are not of the split that is served: give the file as a source"
                    yield BadRow(file=str(file), cause=cause)

    def key(self, task: Task) -> QaKey:
        name, position = str(task.locator["file"]), int(str(task.locator["position"]))
        rows = self._rows.setdefault(name, RowFile(self.source.path / name))
        try:
            question = read_question(self._columns.apply(rows[position]), self._layout)
        except ValueError as error:
            raise InputError(f"{rows.path} has changed: row {position}: {error}") from None
        require_same_row(task, rows.path, indexed=task.prompt, found=question.prompt)
        return question.key

    def key_digest(self, task: Task, key: QaKey) -> str:
        return digest(super().key_digest(task, key), task.image)

    def grading(self, task: Task) -> str:
        return _GRADING[_match(task)]

    async def obstacle(self, task: Task, provider: Provider) -> str | None:
        if _match(task) == "math" and (remedy := missing_extra("math", "math_verify")):
            return f"the rule `math` {remedy}"
        if _match(task) != "tests":
            return None
        self._has_images = provider.isolates  # `grade` is not told the provider, and comes after this.
        return await provider.obstacle(self._spec(task))

    def sandbox_specs(self, task: Task) -> list[SandboxSpec]:
        return [self._spec(task)] if _match(task) == "tests" else []

    async def grade(self, task: Task, key: QaKey, submission: Submission, lease: Lease) -> Outcome:
        text = replies.without_drafts(submission.answer or "")
        if key.program:
            return await self._run_tests(task, key.program, text, lease)
        if _match(task) == "math":
            return await self._compare_maths(key, text)
        if _match(task) == "number":
            if (number := rules.given_number(text)) is None:
                return Scored(reward=0, reason="the reply does not end in one number")
            values = [rules.plain_number(reference) for reference in key.references]
            return _scored(any(value is not None and rules.is_same_number(number, value) for value in values))
        if _match(task) == "choice":
            if (letter := rules.given_letter(text, key.choices)) is None:
                return Scored(reward=0, reason="the reply does not name one choice")
            return _scored(letter in key.references)
        return _scored(rules.is_exact(text, key.references))

    async def solve(self, task: Task, key: QaKey, player: Player) -> str:
        if key.program is None:
            return key.references[0] if _match(task) == "exact" else f"\\boxed{{{key.references[0]}}}"
        if key.program.solution is None:
            raise NoSolutionError(f"{task.ref} has no reference solution")
        return key.program.solution

    async def close(self) -> None:
        await self._maths.close()

    def predictions(self, path: Path) -> Sequence[Prediction]:
        """HumanEval's samples."""
        found = []
        for row in read_rows(path):
            if isinstance(row, BadRow):
                raise InputError(f"{path}, row {row.position}: {row.cause}")
            task, answer = row.fields.get("task_id"), row.fields.get("completion")
            if type(task) not in (str, int) or not isinstance(answer, str):
                raise InputError(
                    f"{path}, row {row.position}: needs task and answer, or task_id and completion"
                )
            found.append(Prediction(str(task), answer))
        return found

    @cached_property
    def _files(self) -> list[Path]:
        return sources.question_files(self.source.path, self.options.split)

    def _scan_file(self, file: Path, numbers: set[tuple[int, int]]) -> Iterator[Task | BadRow]:
        """In a folder, a file that cannot be read is reported, and the others are served.

        It adds to `numbers` what `counts_from_one` takes.
        """
        try:
            for row in read_rows(file):
                if isinstance(row, BadRow):
                    yield row
                    continue
                try:
                    question = read_question(self._columns.apply(row.fields), self._layout)
                    if question.choice_number is not None:
                        numbers.add((question.choice_number, len(question.key.choices)))
                    yield self._task(question, file, row.position)
                except ValueError as error:
                    yield BadRow(file=str(file), position=row.position, cause=str(error))
        except InputError as error:
            if file == self.source.path:
                raise
            yield BadRow(file=str(file), cause=str(error))

    def _task(self, question: Question, file: Path, position: int) -> Task:
        relative = file.relative_to(self.source.path)
        name = question.id or self._place(relative, position)
        is_code = question.match == "tests"
        return Task(
            id=name.replace("/", "-"),
            aliases=(name,) if "/" in name else (),
            title=as_title(question.text),
            brief=question.text,
            prompt=question.prompt,
            system_prompt=question.system_prompt,
            facets={facet: (value,) for facet, value in {"match": question.match, **question.facets}.items()},
            image=self.options.image if is_code else None,
            setup={"match": question.match},
            withheld=("tests", "reference solution") if is_code else ("reference answer",),
            unrunnable=question.unrunnable,
            warnings=question.warnings,
            locator={"file": str(relative), "position": position},
        )

    def _place(self, file: Path, position: int) -> str:
        """Names a row that has no id. `file` is relative to the source."""
        stem = file.parent / file.name.partition(".")[0]
        if stem.name.isdigit() and position == 0:  # MATH has a file for each problem.
            return stem.as_posix()
        return f"{stem.as_posix()}/{position}" if len(self._files) > 1 else str(position)

    def _spec(self, task: Task) -> SandboxSpec:
        image = str(task.image)
        if not (self._has_images or os.path.isdir(image)):
            # With no isolation an image is a folder to work in, and Python is the server's own.
            empty = self.source.cache / "empty"
            empty.mkdir(parents=True, exist_ok=True)
            image = str(empty)
        return SandboxSpec(image=image, workdir="/answer", max_processes=256)

    async def _run_tests(self, task: Task, program: Program, text: str, lease: Lease) -> Scored:
        async with self._test_runs:
            sandbox = await lease.start(self._spec(task))
            return await run_tests(sandbox, program, text, self.options.test_timeout_seconds)

    async def _compare_maths(self, key: QaKey, text: str) -> Scored:
        answer = given_expression(text)
        verdicts = [await self._maths.is_equal(reference, answer) for reference in key.references]
        if None in verdicts and True not in verdicts:
            return Scored(reward=0, reason="the answer takes too much time or memory to evaluate")
        return _scored(True in verdicts)


def _holds_questions(file: Path) -> bool:
    return any(map(is_question, peek_rows(file)))


def _match(task: Task) -> str:
    return str(task.setup["match"])


def _scored(is_right: bool) -> Scored:
    return Scored(reward=1) if is_right else Scored(reward=0, reason=_WRONG)
