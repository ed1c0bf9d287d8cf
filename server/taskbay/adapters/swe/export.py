"""A SWE task as a Harbor folder, graded by the same code as here."""

import os
from dataclasses import asdict
from pathlib import Path
from shlex import quote

import taskbay_tools
from taskbay.adapters.export import (
    PATCH_VERIFIER_LINES,
    Files,
    build_files,
    patch_config,
    patch_verifier,
    write_harbor_task,
)
from taskbay.adapters.swe.verifier import grader, upstream
from taskbay.adapters.swe.verifier.parsers import is_upstream
from taskbay.adapters.swe.verifier.suite import Suite
from taskbay.grading.faults import GradingError
from taskbay.grading.patches.diffs import added_paths, applicable
from taskbay.model import InputError, Task
from taskbay.sandboxes.base import SandboxSpec


def export_task(
    folder: Path, task: Task, suite: Suite, working: SandboxSpec, grading: SandboxSpec, base_image: str
) -> None:
    solution: Files = {}
    if suite.gold:
        command = gold_command(suite, "/solution/gold.diff")
        solution = {"gold.diff": applicable(suite.gold.encode()), "solve.sh": f"#!/bin/sh\n{command}\n"}
    write_harbor_task(
        folder,
        task,
        instruction=task.prompt,
        config=patch_config(working, suite.timeout_seconds, added_paths(suite.gold or "")),
        environment=_image(task, working, base_image),
        tests={
            **_image(
                task, grading, base_image, *PATCH_VERIFIER_LINES, "COPY taskbay_tools /tests/taskbay_tools"
            ),
            "taskbay_tools": Path(taskbay_tools.__file__).parent,
            **patch_verifier(grader, asdict(suite), "adapters/swe/runners", "adapters/swe/verifier"),
            **_upstream_parser(task, suite),
        },
        solution=solution,
    )


def gold_command(suite: Suite, path: str) -> str:
    """A shell command that applies the gold patch at `path` to the work tree."""
    reverse = " --reverse" if suite.gold_reversed else ""
    apply = f"git --git-dir=.git apply --whitespace=nowarn{reverse} {quote(path)}"
    return f"{apply} || {apply} --recount --ignore-space-change"


def _image(task: Task, spec: SandboxSpec, base_image: str, *end: str) -> Files:
    image = str(spec.image)
    if not os.path.isdir(image):
        return build_files(spec, end=end)
    if os.path.lexists(f"{image}/bin/sh"):
        raise InputError(
            f"cannot export {task.ref}: its image is an unpacked system, and Harbor needs a name"
        )
    pytest = "RUN python -m pytest --version || pip install pytest"
    start = [f"FROM {base_image}", pytest, f"COPY repository {spec.workdir}"]
    return {"repository": Path(image), **build_files(spec, start=start, end=end)}


def _upstream_parser(task: Task, suite: Suite) -> Files:
    if not is_upstream(suite.parser):
        return {}
    try:
        sources = upstream.ask("sources", parser=suite.parser, arguments=suite.parser_input)
    except GradingError as error:
        raise InputError(f"cannot export {task.ref}: {error}") from error
    return {f"taskbay/adapters/swe/verifier/vendor/{name}": Path(path) for name, path in sources.items()}
