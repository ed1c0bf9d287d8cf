"""The commands that look after this machine: `doctor` and `clean`."""

import math
import shutil
from collections import Counter
from contextlib import aclosing
from typing import Annotated

from rich.filesize import decimal
from typer import Option

from taskbay.bay import Bay
from taskbay.catalog.config import home_folder
from taskbay.catalog.needs import Needs
from taskbay.cli.options import AsJson, Selection, Sources
from taskbay.cli.output import emit, note, progress
from taskbay.episodes.cleaning import Freed
from taskbay.extras import EXTRAS, missing_extra
from taskbay.model import InputError
from taskbay.runs.harnesses.base import find_harness, harness_names
from taskbay.runs.harnesses.packages import PackageCache
from taskbay.runs.harnesses.platforms import Platform
from taskbay.sandboxes.base import SandboxSpec

_CAUSES_SHOWN = 20
_LEAST_FREE_MB = 256
_NOUNS = {
    "caches": "cached files",
    "sandboxes": "stopped servers' sandboxes",
    "snapshots": "snapshots and builds",
    "episodes": "episodes",
}


async def doctor(sources: Sources, selection: Selection, as_json: AsJson = False) -> int:
    """Say what this machine can run: sandboxes, extras, harnesses and, for sources, each task and its image.

    Example: taskbay doctor rows.jsonl
    """
    async with sources.open(recover=False) as bay:
        about_tasks = not bay.is_demo
        sandboxes = {f"sandbox {name}": why for name, why in (await bay.sandbox_obstacles()).items()}
        extras = {f"extra {extra}": missing_extra(extra, *modules) for extra, modules in EXTRAS.items()}
        for name, obstacle in (sandboxes | extras | _harness_obstacles(bay)).items():
            line = f"{name:<22} {obstacle or 'ok'}"
            if about_tasks:
                note(line)
            else:
                emit({"check": name, "ok": obstacle is None, "reason": obstacle}, line, as_json)
        note(f"State is kept in {bay.home}")
        if fetched := PackageCache(bay.home).labels():
            note(f"Its cache holds {', '.join(fetched)}")
        if not about_tasks:
            await _suggest_faster_sandbox(bay, [])
            return 0
        return await _examine_tasks(bay, await selection.refs(bay), as_json)


def _harness_obstacles(bay: Bay) -> dict[str, str | None]:
    """One that has been fetched needs nothing more of this machine."""
    obstacles: dict[str, str | None] = {}
    for name in harness_names():
        try:
            harness = find_harness(name)
            packages = harness.packages(harness.version, Platform.usual())
            obstacles[f"harness {name}"] = PackageCache(bay.home).obstacle(str(harness), packages)
        except InputError as error:
            obstacles[f"harness {name}"] = str(error)
    return obstacles


async def _examine_tasks(bay: Bay, refs: list[str], as_json: bool) -> int:
    present: dict[str, bool] = {}
    examined: dict[str, Needs] = {}
    with progress("looking", len(refs)) as advance:
        for ref in refs:
            examined[ref] = needs = await bay.examine_task(ref)
            for image in needs.images:
                if image not in present:
                    present[image] = await bay.has_image(image)
            if as_json:
                emit(_task_fields(ref, needs, present), "", as_json)
            advance("")
    runnable = [needs for needs in examined.values() if needs.obstacle is None]
    specs = [spec for needs in runnable for spec in needs.specs]
    missing = [image for image, is_here in present.items() if not is_here]
    problems = [
        *_empty_tasksets(bay),
        *_obstacles(bay, examined),
        *(f"missing image: {image}" for image in missing),
        *await _disk_shortages(bay, specs, present),
    ]
    for line in [*_unloaded(bay), *problems]:
        if as_json:
            note(line)
        else:
            emit({}, line, as_json)
    if specs:
        await _suggest_faster_sandbox(bay, specs)
    failed = sum(len(source.failures) for source in bay.sources.values())
    totals = f"{len(runnable)} of {len(refs)} tasks can run; {len(missing)} images are missing"
    note(f"{totals}; {failed} failed to load" if failed else totals)
    return 1 if problems or not refs else 0


def _task_fields(ref: str, needs: Needs, present: dict[str, bool]) -> dict[str, object]:
    missing = [image for image in needs.images if not present[image]]
    return {
        "task": ref,
        "runnable": needs.obstacle is None,
        "reason": needs.obstacle,
        "image": needs.image,
        "image_present": not missing if needs.images else None,
        "missing_images": missing,
    }


def _empty_tasksets(bay: Bay) -> list[str]:
    return [f"{name}: no task loaded" for name, source in bay.sources.items() if not source.task_count]


def _unloaded(bay: Bay) -> list[str]:
    causes = Counter(failure.cause for source in bay.sources.values() for failure in source.failures)
    lines = [f"{count} failed to load: {cause}" for cause, count in causes.most_common(_CAUSES_SHOWN)]
    if len(causes) > _CAUSES_SHOWN:
        lines.append(f"and {len(causes) - _CAUSES_SHOWN} more causes: `taskbay tasks` lists all")
    return lines


def _obstacles(bay: Bay, examined: dict[str, Needs]) -> list[str]:
    """Tasks that lack the host's variables share one line, whichever each of them names."""
    variables = {name for needs in examined.values() for name in needs.host_variables}
    counts: Counter[str] = Counter()
    for needs in examined.values():
        if needs.host_variables:
            counts[bay.host_variable_obstacle(variables)] += 1
        elif needs.obstacle:
            counts[needs.obstacle] += 1
    return [f"{count} cannot run: {obstacle}" for obstacle, count in counts.most_common()]


async def _disk_shortages(bay: Bay, specs: list[SandboxSpec], present: dict[str, bool]) -> list[str]:
    disks = [(str(bay.home), shutil.disk_usage(bay.home).free, _LEAST_FREE_MB)]
    image = next((image for image, is_here in present.items() if is_here), None)
    if specs and image and (free := await bay.free_sandbox_bytes(image)) is not None:
        needed_mb = max(spec.disk_mb or _LEAST_FREE_MB for spec in specs)
        disks.append(("the sandboxes' disk", free, needed_mb))
    return [
        f"too little disk space: {disk} has {free >> 20:,} MB free, and a task may need {needed_mb:,} MB"
        for disk, free, needed_mb in disks
        if free >> 20 < needed_mb
    ]


async def _suggest_faster_sandbox(bay: Bay, specs: list[SandboxSpec]) -> None:
    if name := await bay.faster_sandbox(specs):
        note(f"`--sandbox {name}` works here, and starts sandboxes faster than the one that `auto` takes")


async def clean(
    days: Annotated[
        float, Option(min=0, help="Keep the episodes of so many days. 0 keeps only open ones.")
    ] = 30,
    keep_caches: Annotated[
        bool, Option("--keep-caches", help="Keep indexes, downloads, harnesses, snapshots and builds.")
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
