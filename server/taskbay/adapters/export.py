"""What every exporter shares: writing one task as a Harbor folder."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote
from types import ModuleType
from typing import Any

from taskbay.grading.patches.repository import PATCH
from taskbay.grading.patches.shell import GIT_TIMEOUT_SECONDS, STORE, script
from taskbay.model import InputError, Task
from taskbay.sandboxes.base import SandboxSpec

Files = Mapping[str, str | bytes | Path]
"""By relative path: text, bytes, or a file or folder to copy. Names that end in `.sh` become executable."""

PATCH_VERIFIER_LINES = ("COPY test.sh suite.json /tests/", "COPY taskbay /tests/taskbay")
"""The end of a Dockerfile beside the files of `patch_verifier`."""

_ARTIFACT = f"/logs/artifacts/{PATCH}"
_CAPTURED = "/tmp/taskbay-git"
_MOST_RUNS = 6  # Three tries of a patch, each with a run to compare it with.
_LINKED_BYTES = 64 * 1024
_copies: dict[tuple[object, ...], tuple[Path, tuple[int, ...]]] = {}


def write_harbor_task(
    folder: Path,
    task: Task,
    *,
    instruction: str,
    config: Mapping[str, Any],
    environment: Files,
    tests: Files,
    solution: Files,
) -> None:
    """Fills `folder`. `config` is task.toml, to which the task's identity, facets and time limit are added.

    None values in `config` are left out. The agent sees `instruction` and `environment`, so secrets belong in
    `tests` (which needs a `test.sh`) and `solution` (a `solve.sh`, or nothing). Raises `InputError`.
    """
    import tomli_w

    files: dict[str, str | bytes | Path] = {"instruction.md": instruction.rstrip() + "\n"}
    for part, contents in (("environment", environment), ("tests", tests), ("solution", solution)):
        files.update({f"{part}/{name}": content for name, content in contents.items()})
    # Last, so that a folder left half written is not taken for a task.
    files["task.toml"] = tomli_w.dumps(_without_none(_settings(task, config)))
    try:
        (folder / "environment").mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            if ".." in Path(name).parts:
                raise InputError(f"cannot export {task.ref}: the path {name!r} leaves its folder")
            _write(folder / name, content)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot export {task.ref} to {folder}: {error}") from error


def harbor_environment(spec: SandboxSpec) -> dict[str, Any]:
    """The `[environment]` table of task.toml for this sandbox, less its image."""
    return {
        "workdir": spec.workdir,
        "cpus": spec.cpus,
        "memory_mb": spec.memory_mb,
        "network_mode": "public" if spec.network == "public" else "no-network",
    }


def separate_verifier(
    spec: SandboxSpec, *, artifact: str, collect: str, collect_seconds: float, test_seconds: float
) -> dict[str, Any]:
    """The `config` of a task that is graded in a second container like `spec`.

    That one gets only the file `artifact`, which the command `collect` writes in the agent's.
    """
    environment = {**harbor_environment(spec), "build_timeout_sec": 3600}
    return {
        "artifacts": [artifact],
        "environment": environment,
        "verifier": {
            "environment_mode": "separate",
            "environment": environment,
            "timeout_sec": test_seconds,
            "collect": [{"command": collect, "timeout_sec": collect_seconds}],
        },
    }


def patch_config(spec: SandboxSpec, test_seconds: float, wanted: Sequence[str] = ()) -> dict[str, Any]:
    """For a task whose verifier gets only the agent's patch. `wanted` is as in `Repository.capture`."""
    collect = [
        f"mkdir -p {Path(_ARTIFACT).parent} && rm -rf {_ARTIFACT} {_CAPTURED}",
        f"cd {quote(str(spec.workdir))} || exit",
        script("store", "capture", arguments=wanted, store=STORE, tmp=_CAPTURED),
        f"mv {_CAPTURED}/{PATCH} {_ARTIFACT}",
    ]
    return separate_verifier(
        spec,
        artifact=_ARTIFACT,
        collect="\n".join(collect),
        collect_seconds=GIT_TIMEOUT_SECONDS,
        test_seconds=_MOST_RUNS * (test_seconds + GIT_TIMEOUT_SECONDS),
    )


def patch_verifier(grader: ModuleType, suite: Mapping[str, Any], *sources: str) -> Files:
    """The `tests` of such a task. `sources` are the files and folders of taskbay that `grader` needs."""
    sources += ("grading/faults.py", "grading/procedure.py", "grading/patches")
    return {
        "test.sh": f"#!/bin/sh\n{script('harbor', grader=grader.__name__, patch=_ARTIFACT)}\n",
        "suite.json": json.dumps(suite, indent=1),
        "taskbay/__init__.py": "",
        **{f"taskbay/{name}": Path(__file__).parents[1] / name for name in sources},
    }


def build_files(spec: SandboxSpec, *, start: Sequence[str] = (), end: Sequence[str] = ()) -> Files:
    """A build context that runs the set-up script of `spec` and sets its variables.

    `start` and `end` are a Dockerfile's first and last lines. By default it starts from the image of `spec`.
    """
    # On one line, as each line of a Dockerfile costs a container.
    variables = " ".join(f"{name}={_literal(value)}" for name, value in spec.env.items())
    lines = [
        *(start or [f"FROM {spec.image}", "USER root"]),
        f"WORKDIR {spec.workdir}",
        "COPY setup.sh /taskbay-setup.sh",
        'RUN "$(command -v bash || echo sh)" /taskbay-setup.sh && rm /taskbay-setup.sh',
        *([f"ENV {variables}"] if variables else []),
        *end,
    ]
    return {"setup.sh": f"{spec.setup}\n", "Dockerfile": "\n".join(lines) + "\n"}


def _literal(value: str) -> str:
    return json.dumps(value, ensure_ascii=False).replace("$", "\\$")


def _settings(task: Task, config: Mapping[str, Any]) -> dict[str, Any]:
    facets = {name: values[0] if len(values) == 1 else list(values) for name, values in task.facets.items()}
    minutes = task.limits.timeout_minutes
    return {
        "schema_version": "1.4",
        **config,
        "metadata": {**facets, **config.get("metadata", {}), "taskbay_identity": task.identity},
        "agent": {"timeout_sec": minutes * 60 if minutes else None, **config.get("agent", {})},
    }


def _without_none(table: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: _without_none(item) if isinstance(item, Mapping) else item for key, item in table.items()}
    return {key: item for key, item in kept.items() if item is not None and item != {}}


def _write(target: Path, content: str | bytes | Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, Path):
        target.write_bytes(content.encode() if isinstance(content, str) else content)
    elif content.is_dir():
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(content, target, symlinks=True, ignore=litter, dirs_exist_ok=True)
    else:
        _copy(content, target)
    if target.suffix == ".sh":
        target.chmod(0o755)


def _copy(source: Path, target: Path) -> None:
    """A thousand tasks may share one database, so later copies of a large file are links to the first."""
    origin = _stamp(source)
    with suppress(KeyError, OSError):
        first, stamp = _copies[origin]
        if _stamp(first) == stamp:
            os.link(first, target)
            return
    shutil.copyfile(source, target)
    target.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)
    if target.stat().st_size >= _LINKED_BYTES:
        _copies[origin] = target, _stamp(target)


def _stamp(path: Path) -> tuple[int, ...]:
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns
