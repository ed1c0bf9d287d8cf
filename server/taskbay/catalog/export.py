"""Writing one task as a Harbor folder."""

import shutil
from pathlib import Path

import anyio

from taskbay.adapters.base import Exports
from taskbay.catalog.tasksets import Entry
from taskbay.model import InputError


async def export_task(entry: Entry, folder: Path) -> None:
    """`folder` must not exist. After a failure, it does not."""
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
