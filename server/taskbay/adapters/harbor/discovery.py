"""Finds the task folders of a source, however deep they lie in category folders."""

import os
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from taskbay.adapters.rows import file_mode, reading
from taskbay.model import InputError

TASK_TOML, TASK_YAML = "task.toml", "task.yaml"
_BESIDE_TASK_YAML = {"run-tests.sh", "docker-compose.yaml", "Dockerfile", "solution.sh", "solution.yaml"}
_SIGNS_OF_A_TASK = {"instruction.md", "run-tests.sh", TASK_YAML}
_PARTS_OF_A_TASK = {"environment", "tests", "solution", "steps"}


@dataclass(frozen=True)
class Folder:
    path: str
    config: str | None = None
    """The name of its config file, if it is a task."""
    looks_like_task: bool = False
    """It has a task's other files, but may still be a category."""
    fault: str | None = None
    """Why it is left out."""


def walk(source: Path) -> Iterator[Folder]:
    """Every folder down to the tasks and none inside them: the nearest first, and links last."""
    if source.name in (TASK_TOML, TASK_YAML):
        yield Folder(str(source.parent), source.name)
        return
    if file_mode(source / TASK_TOML):
        yield Folder(str(source), TASK_TOML)
        return
    if not source.is_dir():
        return
    top, real_top = str(source), Path(os.path.realpath(source))
    folders, links, categories = deque([top]), deque[str](), set[str]()
    while folders or links:
        path = (folders or links).popleft()
        if os.path.lexists(f"{path}/{TASK_TOML}"):  # Most folders, and far cheaper than a listing.
            yield Folder(path, TASK_TOML)
            continue
        try:
            with reading(Path(path)), os.scandir(path) as listing:
                entries = {entry.name: entry for entry in listing}
        except InputError as error:
            if path == top:
                raise
            yield Folder(path, fault=str(error))
            continue
        if config := _config(entries):
            yield Folder(path, config)
            continue
        real = os.path.realpath(path)
        if path != top and (real in categories or real_top.is_relative_to(real)):
            continue  # A link to what has been searched, or to a folder around the source.
        categories.add(real)
        has_signs = bool(_SIGNS_OF_A_TASK & entries.keys()) or os.path.lexists(f"{path}/tests/test.sh")
        looks_like_task = has_signs and path != top
        yield Folder(path, looks_like_task=looks_like_task)
        for name, entry in sorted(entries.items()):
            if looks_like_task and name in _PARTS_OF_A_TASK:
                continue
            if name.startswith("."):
                if any(os.path.lexists(f"{entry.path}/{file}") for file in (TASK_TOML, TASK_YAML)):
                    yield Folder(entry.path, fault="its name starts with a dot")
            elif entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry.path):
                links.append(entry.path)
            elif entry.is_symlink() and "." not in name and not os.path.exists(entry.path):
                yield Folder(entry.path, fault="it is a link that leads nowhere")


def _config(names: Collection[str]) -> str | None:
    if TASK_TOML in names:
        return TASK_TOML
    return TASK_YAML if TASK_YAML in names and _BESIDE_TASK_YAML.intersection(names) else None


def candidates(source: Path) -> list[Folder]:
    """By path: the tasks, and what looks like one and holds none."""
    found = [it for it in walk(source) if it.config or it.looks_like_task or it.fault]
    doubtful = [it for it in found if it.looks_like_task]
    if doubtful:
        holders = {str(above) for it in found if it.config for above in Path(it.path).parents}
        found = [it for it in found if it.path not in holders]
    return sorted(found, key=lambda folder: folder.path)


def task_id(source: Path, folder: Path, taken: Collection[str]) -> str:
    """Its path under the source, less a leading `tasks/`. So no task's id depends on its neighbours."""
    if source not in folder.parents:
        return folder.name
    path = folder.relative_to(source).as_posix()
    short = path.removeprefix("tasks/")
    return path if short in taken else short
