"""Reads a Harbor task or a folder of them, and grades as `harbor run` does."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import anyio
from pydantic import InstanceOf

from taskbay.adapters.base import Adapter, NoSolutionError, Player, Session
from taskbay.adapters.harbor import card
from taskbay.adapters.harbor.config import HarborOptions, unknown_keys
from taskbay.adapters.harbor.folder import Step, TaskFolder
from taskbay.adapters.harbor.progress import OWN_TESTS, Progress
from taskbay.adapters.harbor.session import HarborSession, observed
from taskbay.adapters.harbor.trial import RunningEnvironment, Trial, launch
from taskbay.adapters.rows import file_mode, is_file, is_folder, reading
from taskbay.grading.faults import Run
from taskbay.grading.outcomes import report
from taskbay.model import BadRow, InputError, Key, Outcome, Submission, Task, printable
from taskbay.sandboxes.base import Build, Provider
from taskbay.sandboxes.files import fingerprint
from taskbay.sandboxes.lease import Lease

_CONFIG = "task.toml"
_SIGNS_OF_A_TASK = (_CONFIG, "instruction.md", "tests/test.sh")


class HarborKey(Key):
    trial: InstanceOf[Trial]


class HarborAdapter(Adapter[HarborKey]):
    format = "harbor"
    options_type = HarborOptions
    options: HarborOptions
    reward_design = "Each task's hidden test script writes its reward, by convention from 0 to 1."
    facet_order = {**dict.fromkeys(card.FACETS, ()), "difficulty": ("trivial", "easy", "medium", "hard")}

    @classmethod
    def detect(cls, path: Path) -> bool:
        return any(is_file(Path(folder, _CONFIG)) for folder in islice(_candidates(path), 1000))

    @classmethod
    def hub_files(cls, files: Sequence[str], options: Mapping[str, Any]) -> Sequence[str]:
        wanted = [name for name in files if PurePosixPath(name).name in (_CONFIG, "instruction.md")]
        return wanted if any(name.endswith(_CONFIG) for name in wanted) else ()

    def watched(self) -> Iterable[Path]:
        if self.source.hub:  # One revision, which only fills up.
            return
        for folder in map(Path, _candidates(self.source.path)):
            yield from (folder / _CONFIG, folder / "instruction.md", folder / "tests")

    def scan(self) -> Iterator[Task | BadRow]:
        found = False
        for root in map(Path, _candidates(self.source.path)):
            if any(file_mode(root / name, follow_symlinks=False) for name in _SIGNS_OF_A_TASK):
                found = True
                yield self._scan_folder(root)
        if not found:
            raise InputError(f"{self.source.path} is not a Harbor task, and no folder in it has a {_CONFIG}")

    def complete(self, task: Task) -> Task:
        if hub := self.source.hub:
            prefix = "".join(f"{part}/" for part in self._root(task).relative_to(hub.root).parts)
            hub.fetch([name for name in hub.files if name.startswith(prefix)])
        try:
            with reading(self._root(task)):
                trial = self.key(task).trial
                trial.check()
                prompt = card.prompt(trial.folder, trial.folder.instruction(trial.steps[0]))
                warnings = (*task.warnings, *_warnings(trial))
        except InputError as error:
            return task.model_copy(update={"unrunnable": str(error)})
        setup = dict(task.setup)
        if services := trial.blueprint.spec.services:
            setup["services"] = [service.name for service in services]
        return task.model_copy(update={"prompt": prompt, "warnings": warnings, "setup": setup})

    def key(self, task: Task) -> HarborKey:
        return HarborKey(trial=Trial(TaskFolder(self._root(task)), self.options, task.image))

    def key_digest(self, task: Task, key: HarborKey) -> str:
        return fingerprint(self._root(task))

    def grading(self, task: Task) -> str:
        return "\n\n".join(card.grading(TaskFolder(self._root(task)), self.options))

    def workspace(self, task: Task) -> Path | None:
        try:
            return card.workspace(TaskFolder(self._root(task)), self.source.cache / "workspaces")
        except InputError:  # `complete` has made this the reason why the task cannot run.
            return None

    async def obstacle(self, task: Task, provider: Provider) -> str | None:
        if not provider.isolates:
            return (
                "a Harbor task needs a file system of its own, for /tests and /logs: use `--sandbox docker`"
            )
        for spec in await anyio.to_thread.run_sync(lambda: self.key(task).trial.specs()):
            if obstacle := await provider.obstacle(spec):
                return obstacle
        return None

    async def prepare(self, task: Task, key: HarborKey, lease: Lease) -> Session:
        await anyio.to_thread.run_sync(key.trial.check)
        is_shared = any(not step.separate for step in key.trial.steps)
        environment = await launch(key.trial.blueprint, lease, save_tests=is_shared)
        session = HarborSession(key.trial, environment, lease)
        await session.open()
        return session

    async def grade(self, task: Task, key: HarborKey, submission: Submission, lease: Lease) -> Outcome:
        trial, progress = key.trial, Progress.of(submission)

        async def verify(step: Step) -> Run:
            if step.separate:
                return await trial.verify_separately(step, progress, lease)
            sandbox = await lease.attach(submission.held[0])
            environment = RunningEnvironment(sandbox, progress.own_processes, progress.files.get(OWN_TESTS))
            return await trial.verify_shared(environment, step)

        if progress.pending is not None:
            run = await observed(verify(trial.steps[progress.pending]), lease)
            progress.record(trial.steps, run)
        return report(progress.total(trial.folder.config.multi_step_reward_strategy, self.options.reward_key))

    async def solve(self, task: Task, key: HarborKey, player: Player) -> str | None:
        trial, session = key.trial, player.session
        assert isinstance(session, HarborSession)
        if not all(map(trial.folder.solution, trial.steps)):
            raise NoSolutionError(f"{task.ref} has no solution/solve.sh")
        await session.run_solution()
        for index in range(1, len(trial.steps)):
            await player.call("submit")
            if session.index < index:
                break
            await session.run_solution()
        return None

    def _root(self, task: Task) -> Path:
        return Path(str(task.locator["folder"]))

    def _scan_folder(self, root: Path) -> Task | BadRow:
        folder = None
        try:
            if printable(root.name) != root.name:
                raise InputError("the folder's name is not UTF-8: rename it")
            folder = TaskFolder(root)
            if not self.source.hub:
                folder.check_files()
            return card.describe(folder, self.options)
        except InputError as error:
            # A misspelt key is often why something seems to be missing.
            hints = unknown_keys(folder.config) if folder else ()
            cause = "; ".join([str(error).replace(f"{root}{os.sep}", ""), *hints])
            return BadRow(file=printable(str(root)), cause=cause)


def _candidates(path: Path) -> list[str]:
    """The folders that may be tasks: `path` itself, its children, or those of its `tasks` folder."""
    if path.name == _CONFIG:
        return [str(path.parent)]
    with reading(path):
        if file_mode(path / _CONFIG) or not path.is_dir():
            return [str(path)]
        children = list(os.scandir(path))
        if is_folder(path / "tasks") and not file_mode(path / "tasks" / _CONFIG):
            children += os.scandir(path / "tasks")
        return sorted(entry.path for entry in children if entry.is_dir() and not entry.name.startswith("."))


def _warnings(trial: Trial) -> Iterator[str]:
    yield from trial.blueprint.warnings()
    for build in (spec.image for spec in trial.specs() if isinstance(spec.image, Build)):
        for script in card.windows_scripts(build):
            if script.name != "test.sh":
                yield f"{script.name} has Windows line ends or a BOM, so it may not run in the image"
