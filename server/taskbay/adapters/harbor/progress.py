"""What a submission stores of an episode, and the run that it amounts to: steps' results, and artifacts.

Artifacts are taken from the agent's sandbox, made harmless, and put into a verifier's.
"""

import errno
import math
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyio
from pydantic import BaseModel, Field

from taskbay.adapters.harbor.config import MAIN, Artifact, Hook
from taskbay.adapters.harbor.folder import Step
from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.grading.machine import run_in_time, try_twice
from taskbay.grading.reward_script import shell
from taskbay.grading.reward_script.verifier import (
    Metrics,
    combine,
    headline,
    missing_key_reason,
)
from taskbay.model import Frozen, InfraError, Submission
from taskbay.sandboxes.archives import pack_folder, unpack
from taskbay.sandboxes.base import Sandbox, SandboxFileError

OWN_TESTS = "private/image-tests.tar"
_KINDS = Path(__file__).with_name("kinds.sh").read_text()
ALWAYS_COLLECTED = "/logs/artifacts"


class Collected(Frozen):
    path: str
    is_folder: bool
    file: str
    """The name of its archive among the submission's files."""


class StepResult(Frozen):
    name: str | None
    metrics: Metrics | None = {}
    """Empty if the step got no reward. The first release stored None where that was not the agent's fault."""
    raw_metrics: Metrics | None = None
    test_seconds: float = 0
    fault: str | None = None
    """The name of the `Fault` that ended the task here."""
    usable_seconds: float = 0


class Progress(BaseModel):
    results: list[StepResult] = []
    notes: list[str] = []
    pending: int | None = None
    """The step that has yet to be graded."""
    artifacts: list[Collected] = []
    """Those of the latest step."""
    download_failed: bool = False
    own_processes: list[str] = []
    files: dict[str, bytes] = Field(default={}, exclude=True)

    @classmethod
    def of(cls, submission: Submission) -> "Progress":
        return cls.model_validate({**submission.state, "files": submission.files})

    def as_submission(self, answer: str | None, held: tuple[str, ...] = ()) -> Submission:
        return Submission(answer, self.files, self.model_dump(mode="json"), held)

    def record(self, steps: Sequence[Step], run: Run) -> None:
        """For the next step. If it failed, the rest count as 0, so that wrecking cannot raise the mean."""
        step, *rest = steps[len(self.results) :]
        if self.download_failed and step.separate and run.fault is Fault.WRONG_ANSWER:
            run = replace(run, failure=Fault.NO_VERDICT)  # The verifier has not seen all of the work.
        fault = run.failure.name if run.failure else None
        self.results.append(
            StepResult(name=step.name, fault=fault, usable_seconds=run.usable_seconds, **run.info)
        )
        if run.failure:
            self.results += [StepResult(name=later.name) for later in rest]
        if run.reason:
            self.notes.append(f"step {step.name}: {run.reason}" if step.name else run.reason)
        for name, data in run.files.items():
            self.keep_log(step, name.removeprefix("private/"), data)

    def keep_log(self, step: Step, name: str, data: bytes) -> None:
        if data:
            self.files[f"private/{step.name}/{name}" if step.name else f"private/{name}"] = data

    def misses_min_reward(self, step: Step) -> bool:
        """Judged by the latest result."""
        metrics = self.results[-1].metrics or {}
        misses = any(metrics.get(key, -math.inf) < minimum for key, minimum in step.thresholds.items())
        if misses:
            self.notes.append(f"step {step.name} fell short of its min_reward, which ends the task")
        return misses

    def total(self, strategy: str, reward_key: str | None) -> Run:
        """After a failed step, the reward is what the task earns if the agent is to blame."""
        results, reason = self.results, "; ".join(self.notes) or None
        logs = {name: data for name, data in self.files.items() if name.endswith(".txt")}
        info: dict[str, Any] = {
            "metrics": combine([result.metrics or {} for result in results], strategy),
            "raw_reward": self._raw_reward(strategy, reward_key),
            "test_seconds": round(sum(result.test_seconds for result in results), 3),
        }
        if results[0].name:
            info["steps"] = {result.name: result.metrics for result in results}
        counted = combine([{} if it.fault else it.metrics or {} for it in results], strategy)
        reward = headline(counted, reward_key)
        if reward is None:
            return Run(0, missing_key_reason(counted, reward_key), Fault.UNGRADABLE, info, logs)
        for result in results:
            if result.metrics is None:
                return Run(0, reason, Fault.UNGRADABLE, info, logs)
            if result.fault:
                return Run(reward, reason, Fault[result.fault], info, logs, result.usable_seconds)
        return Run(reward, reason, None, info, logs)

    def _raw_reward(self, strategy: str, reward_key: str | None) -> float | None:
        """Harbor leaves a step with no reward out of the mean."""
        results = self.results[-1:] if strategy == "final" else self.results
        graded = [result.raw_metrics for result in results if result.raw_metrics]
        return headline(combine(graded, strategy), reward_key) if graded else None


async def collect_artifacts(sandbox: Sandbox, step: Step, progress: Progress, *, is_last: bool) -> None:
    """Stores a step's artifacts. Missing ones are left out, and those that are refused get a note."""
    progress.artifacts, progress.download_failed = [], False
    artifacts, downloads = step.artifacts, []
    if not any((it.source.rstrip("/"), it.service) == (ALWAYS_COLLECTED, MAIN) for it in artifacts):
        artifacts = (Artifact(source=ALWAYS_COLLECTED), *artifacts)
    for service in step.services:
        if service != MAIN and is_last and step.separate:
            # What a side service has recorded is evidence, which the agent must not reach any more.
            await sandbox.kill_processes()
        container = sandbox if service == MAIN else await sandbox.service(service)
        for hook in step.verifier.collect:
            if hook.service == service and not await _succeeds(container, hook):
                progress.notes.append(f"a collect command failed in {service}")
        downloads += await _download(container, [it for it in artifacts if it.service == service], progress)
    if is_last and step.separate:
        await sandbox.close()  # It may have filled the disk that unpacking needs.
    for artifact, path, is_folder, archive in downloads:
        try:
            only = None if is_folder else posixpath.basename(path)
            archive = await anyio.to_thread.run_sync(_harmless, archive, only)
        except (SandboxFileError, OSError) as error:
            is_disk_full = getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            # Only a separate verifier's reward depends on it.
            if step.separate and (isinstance(error, OSError) or is_disk_full):
                raise InfraError(f"the server cannot unpack the artifact {path}: {error}") from error
            progress.notes.append(f"the artifact {path} was left out: {error}")
            continue
        name = "/".join(filter(None, ["artifacts", step.name, (artifact.destination or path).strip("/")]))
        if f"{name}.tar" in progress.files:
            name += f".{len(progress.artifacts)}"
        progress.files[f"{name}.tar"] = archive
        progress.artifacts.append(Collected(path=path, is_folder=is_folder, file=f"{name}.tar"))


async def _download(
    sandbox: Sandbox, artifacts: Sequence[Artifact], progress: Progress
) -> list[tuple[Artifact, str, bool, bytes]]:
    """Each that is there, with its path, whether it is a folder, and its archive."""
    paths = [posixpath.normpath(posixpath.join(sandbox.workdir, it.source)) for it in artifacts]
    listing = await shell.run_chore(sandbox, _KINDS, *paths, failure="the artifacts cannot be listed")
    downloads = []
    for artifact, path, kind in zip(artifacts, paths, shell.reported(listing, "kind"), strict=False):
        if kind == "link":
            progress.notes.append(f"the artifact {path} is a link, and was left out")
        if kind not in ("file", "folder", "empty") or (kind, path) == ("empty", ALWAYS_COLLECTED):
            continue
        try:
            download = partial(sandbox.download, path, exclude=artifact.exclude, user=shell.ROOT)
            downloads.append((artifact, path, kind != "file", await try_twice(download)))
        except SandboxFileError as error:
            progress.notes.append(f"the artifact {path} was left out: {error}")
            progress.download_failed = True
    return downloads


async def restore_artifacts(sandbox: Sandbox, progress: Progress) -> None:
    """Raises `SandboxFileError` or `GradingError`."""
    for item in progress.artifacts:
        if item.is_folder:
            await shell.clear(sandbox, item.path)
        folder = item.path if item.is_folder else posixpath.dirname(item.path)
        await shell.upload(sandbox, progress.files[item.file], folder)
        if not item.is_folder and folder not in ("/", "/tests"):
            # As in Harbor, so that a verifier that is not root can build beside the file.
            await shell.run_as_root(sandbox, 'chmod a+rwx "$1"', folder)


async def _succeeds(sandbox: Sandbox, hook: Hook) -> bool:
    what = "a collect command"
    try:
        result = await run_in_time(sandbox, hook.command, timeout=hook.timeout_sec, what=what, user=hook.user)
        return result.ok
    except GradingError as error:
        if error.fault is Fault.STARVED:  # What it would have collected may be right work.
            raise
        return False


def _harmless(archive: bytes, only: str | None) -> bytes:
    """The agent may have replaced `tar`, and a link could lead to the verifier's own answers."""
    with TemporaryDirectory(prefix="taskbay-") as name:
        folder = Path(name)
        unpack(archive, folder)
        if only is not None and ((folder / only).is_symlink() or not (folder / only).is_file()):
            raise SandboxFileError("it is not a regular file")
        return pack_folder(folder, skip=lambda path: only is not None and path != only)
