"""The commands that look after this machine: `doctor` and `clean`."""

import math
from collections import Counter
from contextlib import aclosing
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from taskbay.bay import Bay
from taskbay.catalog.config import home_folder
from taskbay.cli.options import AsJson, Selection, Sources
from taskbay.cli.output import emit, note, progress
from taskbay.episodes.cleaning import Freed
from taskbay.extras import EXTRAS, missing_extra
from taskbay.model import InputError

_NOUNS = {
    "caches": "cached files",
    "sandboxes": "stopped servers' sandboxes",
    "snapshots": "snapshots and builds",
    "episodes": "episodes",
}


async def doctor(sources: Sources, selection: Selection, as_json: AsJson = False) -> int:
    """Say what this machine can run: sandboxes and extras and, for sources, each task and its image.

    Example: taskbay doctor rows.jsonl
    """
    async with sources.open(recover=False) as bay:
        about_tasks = not bay.is_demo
        sandboxes = {f"sandbox {name}": why for name, why in (await bay.sandbox_obstacles()).items()}
        extras = {f"extra {extra}": missing_extra(extra, *modules) for extra, modules in EXTRAS.items()}
        for name, obstacle in (sandboxes | extras).items():
            line = f"{name:<20} {obstacle or 'ok'}"
            if about_tasks:
                note(line)
            else:
                emit({"check": name, "ok": obstacle is None, "reason": obstacle}, line, as_json)
        note(f"State is kept in {bay.home}")
        return await _examine_tasks(bay, await selection.refs(bay), as_json) if about_tasks else 0


async def _examine_tasks(bay: Bay, refs: list[str], as_json: bool) -> int:
    present: dict[str, bool] = {}
    obstacles: Counter[str] = Counter()
    with progress("looking", len(refs)) as advance:
        for ref in refs:
            image, obstacle = await bay.task_needs(ref)
            if image and image not in present:
                present[image] = await bay.has_image(image)
            if obstacle:
                obstacles[obstacle] += 1
            if as_json:
                fields = {"task": ref, "runnable": obstacle is None, "reason": obstacle, "image": image}
                emit({**fields, "image_present": present[image] if image else None}, "", as_json)
            advance("")
    missing = [image for image, is_here in present.items() if not is_here]
    if not as_json:
        for obstacle, count in obstacles.most_common():
            emit({}, f"{count} cannot run: {obstacle}", as_json)
        for image in missing:
            emit({}, f"missing image: {image}", as_json)
    note(f"{len(refs) - obstacles.total()} of {len(refs)} tasks can run; {len(missing)} images are missing")
    return int(bool(obstacles or missing))


async def clean(
    days: Annotated[
        float, Option(min=0, help="Keep the episodes of so many days. 0 keeps only open ones.")
    ] = 30,
    keep_caches: Annotated[
        bool, Option("--keep-caches", help="Keep indexes, downloads, snapshots and builds.")
    ] = False,
    sandbox: Annotated[
        str | None,
        Option(metavar="NAME", help="Whose snapshots go, such as ray's. By default, this machine's."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: AsJson = False,
) -> int:
    """Free disk: old episodes, caches, snapshots, and the sandboxes of servers that died.

    Example: taskbay clean --days 7 --dry-run
    """
    if math.isnan(days):
        raise InputError("--days takes a number")
    home, status = home_folder(), 0
    note(f"{'Looking at' if dry_run else 'Cleaning'} {home}")
    parts = Bay.clean(home, days=days, keep_caches=keep_caches, dry_run=dry_run, sandbox=sandbox)
    async with aclosing(parts):
        async for freed in parts:
            emit({**freed.model_dump(), "dry_run": dry_run}, _freed_line(freed, dry_run), as_json)
            status |= freed.failed
    return status


def _freed_line(freed: Freed, dry_run: bool) -> str:
    done = f"{freed.count:,} {'to remove' if dry_run else 'removed'}"
    if freed.bytes:
        done += f" ({decimal(freed.bytes)})"
    if freed.skipped:
        kept = f"kept: {freed.skipped}"
        done = f"{done}; {kept}" if freed.count else kept
    return f"{_NOUNS[freed.what]:<28}{done}"
