"""What commands ask of the sources: where they are, what a task needs, its key's digest and its export."""

import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio

from taskbay.adapters.base import Exports, Options
from taskbay.catalog.config import CommonOptions
from taskbay.catalog.taskset import Taskset
from taskbay.catalog.tasksets import Catalog, Entry
from taskbay.model import BadRow, InputError, describe, digest
from taskbay.sandboxes.base import Provider


class SourceView(NamedTuple):
    """None of it is a secret."""

    path: Path
    format: str
    task_count: int
    failures: Sequence[BadRow]
    """Every row that could not be loaded."""
    common: CommonOptions
    options: Options
    """The format's own."""


class Needs(NamedTuple):
    image: str | None
    obstacle: str | None
    """Why the task cannot run here."""


def source_view(taskset: Taskset) -> SourceView:
    index, options = taskset.snapshot.index, taskset.snapshot.adapter.options
    return SourceView(
        taskset.source.path, taskset.format, index.count, index.failures, taskset.common, options
    )


def source_files(catalog: Catalog) -> list[Path]:
    paths = []
    for taskset in catalog.select(None):
        paths += [taskset.source.path, *taskset.snapshot.adapter.watched()]
    return paths


async def task_needs(entry: Entry, provider: Provider) -> Needs:
    if entry.task.unrunnable:
        return Needs(entry.task.image, entry.task.unrunnable)
    try:
        task = await entry.completed()
        return Needs(task.image, task.unrunnable or await entry.adapter.obstacle(task, provider))
    except Exception as error:
        return Needs(entry.task.image, describe(error))


def key_digests(catalog: Catalog, refs: Iterable[str]) -> dict[str, str]:
    """It blocks. It leaves out tasks that cannot be loaded, and task sets whose digests do not repeat."""
    digests, repeats = {}, dict[str, bool]()
    for ref in refs:
        with suppress(Exception):
            entry = catalog.resolve(ref)
            adapter, task = entry.adapter, entry.adapter.complete(entry.task)
            key = adapter.key(task)
            key_digest = adapter.key_digest(task, key)
            if task.taskset not in repeats:  # A key may hold an object that is known only by its address.
                repeats[task.taskset] = key_digest == adapter.key_digest(task, adapter.key(task))
            if repeats[task.taskset]:
                digests[ref] = digest(key_digest, task.image)
    return digests


async def export_task(entry: Entry, folder: Path) -> None:
    """In Harbor's layout. `folder` must not exist. After a failure, it does not."""
    adapter = entry.adapter
    if not isinstance(adapter, Exports):
        raise InputError(f"{entry.taskset.format} tasks cannot be exported")
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot create {folder}: {error.strerror}") from error
    try:
        task = await entry.completed()
        await anyio.to_thread.run_sync(lambda: adapter.export(task, entry.adapter.key(task), folder))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
