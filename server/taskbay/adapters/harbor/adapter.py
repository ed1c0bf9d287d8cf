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
from taskbay.adapters.harbor.config import HarborOptions, HostVariableError
from taskbay.adapters.harbor.discovery import TASK_TOML, TASK_YAML, candidates, task_id, walk
from taskbay.adapters.harbor.dockerfile import windows_scripts
from taskbay.adapters.harbor.folder import Step, TaskFolder
from taskbay.adapters.harbor.progress import OWN_TESTS, Progress
from taskbay.adapters.harbor.secrets import folder_secrets
from taskbay.adapters.harbor.session import HarborSession, observed
from taskbay.adapters.harbor.terminal_bench import open_folder
from taskbay.adapters.harbor.trial import RunningEnvironment, Trial, launch
from taskbay.adapters.host_variables import HOST_VARIABLES
from taskbay.adapters.registry import adapter_types, claims
from taskbay.adapters.rows import reading
from taskbay.grading.faults import Run
from taskbay.grading.outcomes import report
from taskbay.model import BadRow, InputError, Key, Outcome, Secrets, Submission, Task, printable
from taskbay.sandboxes.base import Build, Provider, SandboxSpec
from taskbay.sandboxes.files import fingerprint
from taskbay.sandboxes.lease import Lease

_FOLDERS_TO_DETECT_IN = 2000
_WATCHED = {
    TASK_TOML: (TASK_TOML, "instruction.md", "tests"),
    TASK_YAML: (TASK_YAML, "run-tests.sh", "docker-compose.yaml", "Dockerfile"),
    None: (TASK_YAML, "instruction.md", "tests"),
}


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
        task = next((it for it in islice(walk(path), _FOLDERS_TO_DETECT_IN) if it.config), None)
        if task is None:
            return False
        if "/" not in task_id(path, Path(task.path), ()):
            return True
        # Another format's data set may have its exported twins somewhere inside.
        others = [other for other in adapter_types().values() if not issubclass(other, HarborAdapter)]
        return not any(claims(other, path) for other in others if not other.is_fallback)

    @classmethod
    def hub_files(cls, files: Sequence[str], options: Mapping[str, Any]) -> Sequence[str]:
        names = [PurePosixPath(file).name for file in files]
        wanted = {TASK_TOML, "instruction.md"} if TASK_TOML in names else set()
        if TASK_YAML in names and "run-tests.sh" in names:
            wanted |= {TASK_YAML, "run-tests.sh"}
        return [file for file, name in zip(files, names, strict=True) if name in wanted]

    def watched(self) -> Iterable[Path]:
        if self.source.hub:  # One revision, which only fills up.
            return
        for folder in candidates(self.source.path):
            yield from (Path(f"{folder.path}/{name}") for name in _WATCHED[folder.config])

    def scan(self) -> Iterator[Task | BadRow]:
        source, ids = self.source.path, set[str]()
        if not (folders := candidates(source)):
            raise InputError(
                f"{source} is not a Harbor task, and no folder under it has a {TASK_TOML} or {TASK_YAML}"
            )
        for folder in folders:
            if folder.fault:
                yield BadRow(file=printable(folder.path), cause=printable(folder.fault))
                continue
            entry = self._scan_folder(Path(folder.path), task_id(source, Path(folder.path), ids))
            if isinstance(entry, Task):
                ids.add(entry.id)
            yield entry

    def complete(self, task: Task) -> Task:
        if hub := self.source.hub:
            prefix = "".join(f"{part}/" for part in self._root(task).relative_to(hub.root).parts)
            hub.fetch([name for name in hub.files if name.startswith(prefix)])
        folder = None
        try:
            with reading(self._root(task)):
                folder = self._folder(task)
                trial = Trial(folder, self.options, task.image)
                trial.check()
                prompt = card.prompt(folder, folder.instruction(trial.steps[0]))
                warnings = (*task.warnings, *_warnings(trial))
        except HostVariableError as error:
            facts = {**task.setup, HOST_VARIABLES: sorted(error.names)}
            return task.model_copy(update={"unrunnable": str(error), "setup": facts})
        except InputError as error:
            obstacle = folder.in_own_terms(str(error)) if folder else str(error)
            return task.model_copy(update={"unrunnable": obstacle})
        setup = dict(task.setup)
        if services := trial.blueprint.spec.services:
            setup["services"] = [service.name for service in services]
        return task.model_copy(update={"prompt": prompt, "warnings": warnings, "setup": setup})

    def key(self, task: Task) -> HarborKey:
        return HarborKey(trial=Trial(self._folder(task), self.options, task.image))

    def key_digest(self, task: Task, key: HarborKey) -> str:
        return fingerprint(self._root(task))

    def secrets(self, task: Task, key: HarborKey) -> Secrets:
        return folder_secrets(key.trial.folder)

    def grading(self, task: Task) -> str:
        return "\n\n".join(card.grading(self._folder(task), self.options))

    def workspace(self, task: Task) -> Path | None:
        try:
            return card.workspace(self._folder(task), self.source.cache / "workspaces")
        except InputError:  # `complete` has made this the reason why the task cannot run.
            return None

    async def obstacle(self, task: Task, provider: Provider) -> str | None:
        if not provider.isolates:
            return (
                "a Harbor task needs a file system of its own, for /tests and /logs: use `--sandbox docker`"
            )
        for spec in await anyio.to_thread.run_sync(self.sandbox_specs, task):
            if obstacle := await provider.obstacle(spec):
                folder = await anyio.to_thread.run_sync(self._folder, task)
                return folder.in_own_terms(obstacle)
        return None

    def sandbox_specs(self, task: Task) -> Sequence[SandboxSpec]:
        return self.key(task).trial.specs()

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
            return await trial.verify_shared(environment, step, lease)

        if progress.pending is not None:
            run = await observed(verify(trial.steps[progress.pending]), lease)
            progress.record(trial.steps, run)
        return report(progress.total(trial.folder.config.multi_step_reward_strategy, self.options.reward_key))

    async def solve(self, task: Task, key: HarborKey, player: Player) -> str | None:
        trial, session = key.trial, player.session
        assert isinstance(session, HarborSession)
        if not all(map(trial.folder.solution, trial.steps)):
            raise NoSolutionError(f"{task.ref} has no solution/solve.sh or other solution script")
        await session.run_solution()
        for index in range(1, len(trial.steps)):
            await player.call("submit")
            if session.index < index:
                break
            await session.run_solution()
        return None

    def _root(self, task: Task) -> Path:
        return Path(str(task.locator["folder"]))

    def _folder(self, task: Task) -> TaskFolder:
        return open_folder(self._root(task), self.source.cache)

    def _scan_folder(self, root: Path, id: str) -> Task | BadRow:
        folder = None
        try:
            if printable(id) != id:
                raise InputError("the folder's name is not UTF-8: rename it")
            folder = open_folder(root, self.source.cache)
            if not self.source.hub:
                folder.check_files()
            return card.describe(folder, id, self.options)
        except InputError as error:
            # A misspelt key is often why something seems to be missing.
            hints = folder.unknown_keys() if folder else ()
            cause = "; ".join([str(error).replace(f"{root}{os.sep}", ""), *hints])
            return BadRow(file=printable(str(root)), cause=cause)


def _warnings(trial: Trial) -> Iterator[str]:
    yield from trial.folder.warnings()
    yield from trial.blueprint.warnings()
    for build in (spec.image for spec in trial.specs() if isinstance(spec.image, Build)):
        for script in windows_scripts(build):
            if script.name != "test.sh":
                yield f"{script.name} has Windows line ends or a BOM, so it may not run in the image"
