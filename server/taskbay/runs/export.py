"""Writing tasks as Harbor folders."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import anyio

from taskbay.adapters.base import Exports
from taskbay.bay import Bay
from taskbay.model import InputError, describe


@dataclass(frozen=True)
class Exported:
    task: str
    folder: str | None
    reason: str | None


def check_destination(bay: Bay, to: Path) -> None:
    for taskset in bay.catalog.select(None):
        if to.resolve().is_relative_to(taskset.source.path.resolve()):
            raise InputError(f"{to} is inside the source {taskset.source.path}, which is never written to")
    if to.exists() and not to.is_dir():
        raise InputError(f"{to} is not a folder")


async def export_task(bay: Bay, ref: str, to: Path) -> Exported:
    """Writes `to/<id>`, or with several task sets `to/<name>-<id>`. What is there already is left alone."""
    entry = bay.catalog.resolve(ref)
    name = entry.task.ref if len(bay.catalog.tasksets) > 1 else entry.task.id
    folder, adapter = to / re.sub(r"[^\w.-]|^\.", "-", name), entry.adapter
    if not isinstance(adapter, Exports):
        return Exported(ref, None, f"{entry.taskset.format} tasks cannot be exported")
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        return Exported(ref, None, f"cannot create {folder}: {error.strerror}")
    try:
        task = await entry.completed()
        await anyio.to_thread.run_sync(lambda: adapter.export(task, entry.adapter.key(task), folder))
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if not isinstance(error, Exception):
            raise
        return Exported(ref, None, describe(error))
    return Exported(ref, str(folder), None)
