"""Serves the rows of any SWE family.

An image of the user's own needs the repository at the workdir, installed so that edits take effect. It needs
no conda and need not have `base_commit`. Set-up cuts the history and deletes the files that a family names,
and searches no further: a second clone or an installed later release stays.

An exported verifier needs Python 3.10 or later in the image, and writes no reward without it. It cannot tell
a busy machine from slow tests.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from shlex import quote
from typing import Any

import anyio

from taskbay.adapters.base import Adapter, NoSolutionError, Player, Prediction, Session, Source
from taskbay.adapters.export import Files
from taskbay.adapters.patch_task import PatchSession, export_patch_task, own_sources
from taskbay.adapters.rows import NOT_AN_OBJECT, RowFile, peek_rows, read_rows, require_same_row
from taskbay.adapters.secrets import patch_secrets
from taskbay.adapters.swe import sources
from taskbay.adapters.swe.families.base import Instance
from taskbay.adapters.swe.options import SweOptions
from taskbay.adapters.swe.records import FAMILIES, Record, is_swe, read_record
from taskbay.adapters.swe.verifier import upstream
from taskbay.adapters.swe.verifier.results import read_results
from taskbay.adapters.swe.verifier.suite import Suite
from taskbay.extras import missing_extra
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.patches import repository
from taskbay.grading.patches.diffs import added_paths, applicable
from taskbay.grading.patches.shell import run_chore
from taskbay.model import (
    SANDBOX_TOOLS,
    BadRow,
    InfraError,
    InputError,
    Key,
    Limits,
    Outcome,
    Scored,
    Secret,
    Secrets,
    Submission,
    Task,
    UngradableError,
    as_text,
)
from taskbay.sandboxes.base import Provider, SandboxSpec
from taskbay.sandboxes.lease import Lease

_ROWS_PEEKED = 100
_SIGNS_OF_A_TASK = {"problem_statement", "base_commit", "test_patch", "resolved_issues"}
_QUIET = {"PAGER": "cat", "MANPAGER": "cat", "PIP_PROGRESS_BAR": "off"}

_PROMPT = """\
Resolve the issue below in the repository {repo}, which is your working directory.

<issue>
{statement}
</issue>

Change the source code. When you submit, your changes to the repository are checked by hidden tests in a \
fresh copy of this environment. Changes to tests and test configuration do not count.\
"""

_GRADING = """\
# Graded by hidden tests, as in {family.benchmark}

The reward is 1 or 0. {rule}

1. On `submit`, every change in the repository is saved as a patch, whether it was committed or not.
2. The patch is applied in a fresh sandbox. Changes to tests, to the test runner and to its configuration \
are left out, unless the real fix touches that file.
3. The hidden tests are put in place and run {family.runs}. The time limit is {timeout:g} s.
4. A pass counts only if the runner's JUnit report, where there is one, agrees. A skip or an expected \
failure counts only if the real fix gets the same.

A patch earns 0 if it does not apply, or makes the tests crash or hang. If the real fix does not pass \
here either, the episode is unscored.

Withheld: the real fix, the hidden tests and their names.
"""


class SweKey(Key):
    instance: Instance
    suite: Suite


class SweAdapter(Adapter[SweKey]):
    format = "swe"
    needed_fields = ("instance_id", "repo", "base_commit", "problem_statement", "patch", "test_patch")
    secret_fields = (
        *("patch", "test_patch", "fix_patch", "f2p_patch", "parsed_commit_content"),
        *("eval_script", "run_script", "f2p_script", "parser_script", "parsing_script", "parser"),
        *("test_cmd", "install_config", "selected_test_files_to_run", "before_repo_set_cmd"),
        *("FAIL_TO_PASS", "PASS_TO_PASS", "f2p_tests", "s2p_tests", "n2p_tests", "p2p_tests", "fixed_tests"),
        *("expected_output_json", "run_result", "test_patch_result", "fix_patch_result"),
    )
    options_type = SweOptions
    options: SweOptions
    reward_design = (
        "1 if the hidden tests end as they do with the real fix, else 0. "
        "The agent's patch is tested in a fresh sandbox, less its changes to tests and test configuration."
    )
    facet_order = {"repo": (), "family": (), "language": (), "difficulty": ()}

    def __init__(self, source: Source, options: SweOptions) -> None:
        super().__init__(source, options)
        self._family = FAMILIES[options.task_type] if options.task_type else None
        self._rows: dict[str, RowFile] = {}
        self._grader = repository.PatchGrader()

    @classmethod
    def detect(cls, path: Path) -> bool:
        files = [path / name for name in sources.row_files(path)[:20]] if path.is_dir() else [path]
        return any(map(_holds_tasks, files))

    @classmethod
    def hub_files(cls, files: Sequence[str], options: Mapping[str, Any]) -> Sequence[str]:
        if not (options.get("task_type") or options.get("dataset") or sources.could_be_rows(files)):
            return ()
        return sources.choose(files, options.get("dataset"), options.get("split"))

    def watched(self) -> Iterable[Path]:
        path = self.source.path
        return [path / name for name in sources.row_files(path)] if path.is_dir() else [path]

    def scan(self) -> Iterator[Task | BadRow]:
        for file in self._files():
            try:
                yield from self._scan_file(file)
            except InputError as error:
                if file == self.source.path:
                    raise
                yield BadRow(file=str(file), cause=str(error))

    def key(self, task: Task) -> SweKey:
        instance = self._instance(task)
        if reason := instance.row_obstacle() or _obstacle(instance):
            raise InfraError(reason)
        try:
            suite = replace(instance.suite(), timeout_seconds=self.options.test_timeout_seconds)
        except GradingError as error:
            raise InfraError(str(error)) from error
        return SweKey(instance=instance, suite=suite)

    def secrets(self, task: Task, key: SweKey) -> Secrets:
        suite = key.suite
        items = [Secret(kind="solution", name="the gold patch", content=(suite.gold or "").encode())]
        items += patch_secrets("tests", "the test patch", suite.test_patch)
        items += [
            Secret(kind="tests", name="a test file", content=it.encode()) for it in suite.files.values()
        ]
        return Secrets(items=tuple(items))

    def grading(self, task: Task) -> str:
        instance, timeout = self._instance(task), self.options.test_timeout_seconds
        return _GRADING.format(family=type(instance), rule=instance.grading_rule(), timeout=timeout)

    async def obstacle(self, task: Task, provider: Provider) -> str | None:
        instance = await anyio.to_thread.run_sync(self._instance, task)
        if reason := await anyio.to_thread.run_sync(_obstacle, instance):
            return reason
        if not provider.isolates and not shutil.which("git"):
            return "coding tasks need git: install it"
        return await provider.obstacle(self._spec(task, instance))

    async def prepare(self, task: Task, key: SweKey, lease: Lease) -> Session:
        started = await repository.Repository.start(lease, self._spec(task, key.instance))
        return PatchSession(started, added_paths(key.suite.gold or ""))

    def submission(self, task: Task, answer: str) -> Submission:
        return repository.patch_submission(answer)

    async def grade(self, task: Task, key: SweKey, submission: Submission, lease: Lease) -> Outcome:
        spec = self._spec(task, key.instance, grading=True)
        digest = self.key_digest(task, key)
        return await self._grader.grade(key.suite, digest, submission, lease, spec)

    async def solve(self, task: Task, key: SweKey, player: Player) -> None:
        if not key.suite.gold or not (sandbox := player.session.sandbox):
            raise NoSolutionError(f"{task.ref} has no gold patch")
        path = f"{sandbox.scratch}/gold.diff"
        await sandbox.write(path, applicable(key.suite.gold.encode()))
        # Not through `bash`, whose time limit is too short for a busy machine.
        command = f"{{ {_gold_command(key.suite, path)}; }} || exit $(($? > 128 ? 2 : 1))"
        try:
            await run_chore(repository.Repository(sandbox), command, "applying the gold patch", rejection=1)
        except GradingError as error:
            if error.fault is Fault.WRONG_ANSWER:
                raise UngradableError("the gold patch does not apply to the image's repository") from error
            raise

    def sandbox_specs(self, task: Task) -> list[SandboxSpec]:
        instance = self._instance(task)
        return [self._spec(task, instance), self._spec(task, instance, grading=True)]

    def workspace(self, task: Task) -> Path | SandboxSpec:
        instance, folder = self._instance(task), Path(str(task.image))
        untouched = not (instance.checkout() or instance.answers or instance.shipped_tests)
        # A plain project folder can be shown as it is. One with a history or a whole system in it cannot.
        plain = folder.is_dir() and not any(os.path.lexists(folder / name) for name in (".git", "bin/sh"))
        if untouched and plain:
            return folder
        return self._spec(task, instance)

    def predictions(self, path: Path) -> Sequence[Prediction]:
        return list(sources.read_predictions(path))

    def grade_log(self, task: Task, key: SweKey, log: Path) -> Outcome:
        try:
            text = as_text(log.read_bytes())
            results = read_results(key.suite, text, xml=text if key.suite.parser == "junit" else "")
        except OSError as error:
            raise InputError(f"cannot read {log}: {error.strerror}") from error
        except GradingError as error:
            if error.fault is Fault.MACHINERY:
                raise InfraError(str(error)) from error
            return Scored(reward=0, reason=str(error), info={"raw_reward": 0.0})
        return Scored(reward=results.resolved, reason=results.shortfall, info=results.info)

    def export(self, task: Task, key: SweKey, folder: Path) -> None:
        suite = key.suite
        solution: Files = {}
        if suite.gold:
            command = _gold_command(suite, "/solution/gold.diff")
            solution = {"gold.diff": applicable(suite.gold.encode()), "solve.sh": f"#!/bin/sh\n{command}\n"}
        export_patch_task(
            folder,
            task,
            suite,
            working=self._spec(task, key.instance),
            grading=self._spec(task, key.instance, grading=True),
            sources=_verifier_sources(task, suite),
            solution=solution,
            wanted=added_paths(suite.gold or ""),
            base_image=self.options.export_image,
        )

    def _files(self) -> list[Path]:
        path, options = self.source.path, self.options
        if not path.is_dir():
            return [path]
        names = [name for name in sources.row_files(path) if _is_meant_as_tasks(path / name)]
        if not names:
            raise InputError(
                f"{path} has no file of SWE rows: name the file itself to see what its rows lack"
            )
        return [path / name for name in sources.choose(names, options.dataset, options.split)]

    def _scan_file(self, file: Path) -> Iterator[Task | BadRow]:
        for row in read_rows(file):
            if isinstance(row, BadRow):
                yield row
                continue
            try:
                record = read_record(row.fields, self._family)
                if self.options.admits(record.instance.repo):
                    yield self._task(record, file, row.position)
            except InputError as error:
                yield BadRow(file=str(file), position=row.position, cause=str(error))

    def _task(self, record: Record, file: Path, position: int) -> Task:
        instance, statement = record.instance, record.instance.statement()
        facets = {name: getattr(instance, name, None) for name in self.facet_order}
        return Task(
            id=instance.instance_id,
            title=_title(statement) or instance.instance_id,
            brief=statement,
            prompt=record.prompt or _PROMPT.format(repo=instance.repo, statement=statement.strip()),
            system_prompt=record.system_prompt,
            tools=SANDBOX_TOOLS,
            facets={name: (value,) for name, value in facets.items() if value},
            identity=f"swe:{instance.family}:{instance.instance_id}",
            image=self._image(record.image, file),
            setup={
                "workdir": self.options.workdir or instance.workdir(),
                **self.options.model_dump(
                    include={"cpus", "memory_mb", "network", "test_timeout_seconds"}, exclude_none=True
                ),
            },
            withheld=("gold patch", "hidden tests", "test lists"),
            limits=Limits(timeout_minutes=60),
            unrunnable=instance.row_obstacle(),
            locator={"file": str(file), "position": position},
        )

    def _image(self, name: str, file: Path) -> str:
        if not name.startswith((".", "/")):
            return f"{self.options.image_prefix.rstrip('/')}/{name}".lstrip("/")
        folder = (file.parent / name).resolve()
        if file.parent.resolve() not in folder.parents:
            raise InputError("its image is a folder that is not below the row file's: use --image for that")
        return str(folder)

    def _instance(self, task: Task) -> Instance:
        file = str(task.locator["file"])
        rows = self._rows.setdefault(file, RowFile(Path(file)))
        instance = read_record(rows[int(str(task.locator["position"]))], self._family).instance
        found = (instance.instance_id, instance.statement())
        require_same_row(task, file, indexed=(task.id, task.brief), found=found)
        scripts = self.options.scripts
        return instance.with_files([scripts, scripts.parent] if scripts else list(Path(file).parents[:2]))

    def _spec(self, task: Task, instance: Instance, *, grading: bool = False) -> SandboxSpec:
        options, workdir = self.options, str(task.setup["workdir"])
        remove = instance.answers if grading else instance.answers + instance.shipped_tests
        return SandboxSpec(
            image=str(task.image),
            workdir=workdir,
            setup=repository.setup_script(
                workdir, checkout=instance.checkout(), remove=remove, new_root=instance.new_root
            ),
            env={**_QUIET, "BASH_ENV": repository.ACTIVATE, **options.env},
            cpus=options.cpus,
            memory_mb=options.memory_mb,
            network=options.network,
        )


def _holds_tasks(file: Path) -> bool:
    return any(map(is_swe, peek_rows(file, 5)))


def _is_meant_as_tasks(file: Path) -> bool:
    """So is a file that is damaged, or whose rows lack a field. Predictions and results are not."""
    is_damaged = False
    try:
        for row in islice(read_rows(file), _ROWS_PEEKED):
            if isinstance(row, BadRow):
                is_damaged |= row.cause != NOT_AN_OBJECT
            elif is_swe(row.fields) or not _SIGNS_OF_A_TASK.isdisjoint(row.fields):
                return True
    except InputError:
        return True
    return is_damaged and not peek_rows(file, _ROWS_PEEKED)


def _obstacle(instance: Instance) -> str | None:
    if remedy := missing_extra("swe", *instance.packages):
        return f"grading {instance.benchmark} {remedy}"
    try:
        return instance.setup_obstacle()
    except GradingError as error:
        return str(error)


def _gold_command(suite: Suite, path: str) -> str:
    """A shell command that applies the gold patch at `path` to the work tree."""
    reverse = " --reverse" if suite.gold_reversed else ""
    apply = f"git --git-dir=.git apply --whitespace=nowarn{reverse} {quote(path)}"
    return f"{apply} || {apply} --recount --ignore-space-change"


def _verifier_sources(task: Task, suite: Suite) -> Files:
    """Our code, and the benchmark's own parser if the suite uses it."""
    files = dict(own_sources("adapters/swe/verifier"))
    if suite.parser_input:
        try:
            paths = upstream.ask("sources", parser=suite.parser, arguments=suite.parser_input)
        except GradingError as error:
            raise InputError(f"cannot export {task.ref}: {error}") from error
        files |= {f"taskbay/adapters/swe/verifier/vendor/{name}": Path(path) for name, path in paths.items()}
    return files


def _title(statement: str) -> str:
    """The first line that says something, less the markup that some families put around it."""
    for line in statement.split("\n"):
        if title := re.sub(r"\[/?ISSUE\]|^[#*\s]*(Title:)?|\*+\s*$", "", line).strip(" *").strip():
            return title if len(title) <= 120 else f"{title[:119]}…"
    return ""
