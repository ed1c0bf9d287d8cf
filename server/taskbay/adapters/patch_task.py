"""A task whose submission is the patch of all that the agent changed: as an episode, and exported."""

import copy
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from shlex import quote
from typing import Any, Self

from taskbay.adapters.base import Session
from taskbay.adapters.export import Files, harbor_environment, write_harbor_task
from taskbay.adapters.export import own_sources as own_sources
from taskbay.grading.patches.diffs import applicable
from taskbay.grading.patches.repository import PATCH, Repository
from taskbay.grading.patches.shell import GIT_TIMEOUT_SECONDS, STORE, run_chore, script
from taskbay.model import InputError, Submission, Task
from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.lease import Lease

_ARTIFACT = f"/logs/artifacts/{PATCH}"
_CAPTURED = "/tmp/taskbay-git"
_MOST_RUNS = 6  # Three tries of a patch, each with a run to compare it with.


class PatchSession(Session):
    can_fork = True

    def __init__(self, repository: Repository, wanted: Sequence[str] = ()) -> None:
        self.sandbox = repository.sandbox
        self._repository = repository
        self._wanted = wanted

    async def collect(self, answer: str | None) -> Submission:
        return Submission(answer=answer, files={PATCH: await self._repository.capture(self._wanted)})

    async def restore(self, submission: Submission) -> bool:
        if diff := applicable(submission.files[PATCH]):
            path = f"{self._repository.sandbox.scratch}/submission.diff"
            await self._repository.write(path, diff)
            command = f"git apply --whitespace=nowarn {quote(path)} && rm {quote(path)}"
            await run_chore(self._repository, command, "applying the episode's patch")
        return True

    async def fork(self, lease: Lease) -> Self:
        fork, original = await super().fork(lease), self._repository
        fork._repository = repository = copy.copy(original)
        repository.sandbox = lease.copy_of(original.sandbox)
        # With no file system of its own, a sandbox keeps these in a scratch folder that is its alone.
        if (old := original.sandbox.scratch) != (new := repository.sandbox.scratch):
            repository.store = original.store.replace(old, new, 1)
            repository.tmp = original.tmp.replace(old, new, 1)
        return fork


def export_patch_task(
    folder: Path,
    task: Task,
    tests: Any,
    *,
    working: SandboxSpec,
    grading: SandboxSpec,
    sources: Files,
    solution: Files,
    wanted: Sequence[str] = (),
    base_image: str | None = None,
) -> None:
    """A Harbor task whose verifier has a container of its own, and gets only the agent's patch.

    `tests` is the format's `HiddenTests`, a dataclass, and `sources` are the files that its module needs.
    `wanted` is as in `Repository.capture`. An image that is a folder is copied onto `base_image`.
    """
    collect = [
        f"mkdir -p {Path(_ARTIFACT).parent} && rm -rf {_ARTIFACT} {_CAPTURED}",
        f"cd {quote(str(working.workdir))} || exit",
        script("store", "capture", arguments=wanted, store=STORE, tmp=_CAPTURED),
        f"mv {_CAPTURED}/{PATCH} {_ARTIFACT}",
    ]
    environment = {**harbor_environment(working), "build_timeout_sec": 3600}
    verifier = {
        "environment_mode": "separate",
        "environment": environment,
        "timeout_sec": _MOST_RUNS * (tests.timeout_seconds + GIT_TIMEOUT_SECONDS),
        "collect": [{"command": "\n".join(collect), "timeout_sec": GIT_TIMEOUT_SECONDS}],
    }
    copy_tests = [f"COPY {name} /tests/{name}" for name in ("taskbay", "taskbay_tools")]
    write_harbor_task(
        folder,
        task,
        instruction=task.prompt,
        config={"artifacts": [_ARTIFACT], "environment": environment, "verifier": verifier},
        environment=_build_context(task, working, base_image),
        tests={
            **_build_context(task, grading, base_image, "COPY test.sh suite.json /tests/", *copy_tests),
            "test.sh": f"#!/bin/sh\n{script('harbor', grader=tests.__module__, patch=_ARTIFACT)}\n",
            "suite.json": json.dumps(asdict(tests), indent=1),
            **own_sources("grading/patches"),
            **sources,
        },
        solution=solution,
    )


def _build_context(task: Task, spec: SandboxSpec, base_image: str | None, *last_lines: str) -> Files:
    """For an image that has run the set-up script of `spec`, and has its variables."""
    image = str(spec.image)
    files: dict[str, str | Path] = {"setup.sh": f"{spec.setup}\n"}
    if not base_image or not os.path.isdir(image):
        lines = [f"FROM {image}", "USER root"]
    elif os.path.lexists(f"{image}/bin/sh"):
        raise InputError(
            f"cannot export {task.ref}: its image is an unpacked system, and Harbor needs a name"
        )
    else:
        files["repository"] = Path(image)
        pytest = "RUN python -m pytest --version || pip install pytest"
        lines = [f"FROM {base_image}", pytest, f"COPY repository {spec.workdir}"]
    lines += [
        f"WORKDIR {spec.workdir}",
        "COPY setup.sh /taskbay-setup.sh",
        'RUN "$(command -v bash || echo sh)" /taskbay-setup.sh && rm /taskbay-setup.sh',
    ]
    if spec.env:  # On one line, as each line of a Dockerfile costs a container.
        pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in spec.env.items())
        lines.append("ENV " + " ".join(pairs).replace("$", "\\$"))
    return {**files, "Dockerfile": "\n".join([*lines, *last_lines]) + "\n"}
