"""What every exporter shares: writing one task as a Harbor folder."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import taskbay_tools
from taskbay.model import InputError, Task
from taskbay.sandboxes.base import SandboxSpec

Files = Mapping[str, str | bytes | Path]
"""By relative path: text, bytes, or a file or folder to copy. Names that end in `.sh` become executable."""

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
    solution: Files | None = None,
) -> None:
    """Fills `folder`. `config` is task.toml, to which the task's identity, facets and time limit are added.

    None values in `config` are left out. The agent sees `instruction` and `environment`, so secrets belong in
    `tests` (which needs a `test.sh`) and `solution` (a `solve.sh`, or nothing). Raises `InputError`.
    """
    import tomli_w

    files: dict[str, str | bytes | Path] = {"instruction.md": instruction.rstrip() + "\n"}
    for part, contents in (("environment", environment), ("tests", tests), ("solution", solution or {})):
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


def own_sources(*names: str) -> Files:
    """Copies of these files and folders of taskbay, and of what every exported verifier decides with."""
    names = (*names, "grading/faults.py", "grading/procedure.py")
    files = {f"taskbay/{name}": Path(__file__).parents[1] / name for name in names}
    return {**files, "taskbay/__init__.py": "", "taskbay_tools": Path(taskbay_tools.__file__).parent}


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
