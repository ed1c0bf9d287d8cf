"""Writing tasks as Harbor folders."""

import re
from dataclasses import dataclass
from pathlib import Path

from taskbay.bay import Bay
from taskbay.model import InputError, describe


@dataclass(frozen=True)
class Exported:
    task: str
    folder: str | None
    reason: str | None


def check_destination(bay: Bay, to: Path) -> None:
    for source in bay.sources.values():
        if to.resolve().is_relative_to(source.path.resolve()):
            raise InputError(f"{to} is inside the source {source.path}, which is never written to")
    if to.exists() and not to.is_dir():
        raise InputError(f"{to} is not a folder")


async def export_task(bay: Bay, ref: str, to: Path) -> Exported:
    """Writes `to/<id>`, or with several task sets `to/<name>-<id>`. What is there already is left alone."""
    task = bay.indexed_task(ref)
    name = task.ref if len(bay.taskset_names) > 1 else task.id
    folder = to / re.sub(r"[^\w.-]|^\.", "-", name)
    try:
        await bay.export_task(ref, folder)
    except Exception as error:
        return Exported(ref, None, describe(error))
    return Exported(ref, str(folder), None)
