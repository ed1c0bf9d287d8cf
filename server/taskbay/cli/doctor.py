"""`taskbay doctor`."""

from collections import Counter
from contextlib import suppress

from taskbay.bay import Bay
from taskbay.catalog.tasksets import Entry
from taskbay.cli.options import AsJson, Selection, Sources
from taskbay.cli.output import emit, note, progress
from taskbay.extras import EXTRAS, missing_extra
from taskbay.model import InfraError, describe
from taskbay.sandboxes.providers import make_provider


async def doctor(sources: Sources, selection: Selection, as_json: AsJson = False) -> int:
    """Say what this machine can run: sandboxes and extras and, for sources, each task and its image.

    Example: taskbay doctor rows.jsonl
    """
    async with sources.open(quiet=True, recover=False) as bay:
        about_tasks = not bay.is_demo
        for name, fault in (await _machine(bay)).items():
            line = f"{name:<20} {fault or 'ok'}"
            if about_tasks:
                note(line)
            else:
                emit({"check": name, "ok": fault is None, "reason": fault}, line, as_json)
        note(f"State is kept in {bay.home}")
        return await _tasks(bay, await selection.refs(bay), as_json) if about_tasks else 0


async def _machine(bay: Bay) -> dict[str, str | None]:
    faults = {}
    for name in ("docker", "bubblewrap"):
        provider = make_provider(name, bay.provider.tenant)
        faults[f"sandbox {name}"] = await provider.obstacle()
        await provider.close()
    return faults | {f"extra {extra}": missing_extra(extra, *modules) for extra, modules in EXTRAS.items()}


async def _tasks(bay: Bay, refs: list[str], as_json: bool) -> int:
    present: dict[str, bool] = {}
    obstacles: Counter[str] = Counter()
    with progress("looking", len(refs)) as advance:
        for ref in refs:
            image, obstacle = await _needs(bay, bay.catalog.resolve(ref))
            if image and image not in present:
                present[image] = False
                with suppress(InfraError):
                    present[image] = await bay.provider.has_image(image)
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


async def _needs(bay: Bay, entry: Entry) -> tuple[str | None, str | None]:
    """The task's image, and why it cannot run."""
    if entry.task.unrunnable:
        return entry.task.image, entry.task.unrunnable
    try:
        task = await entry.completed()
        return task.image, task.unrunnable or await entry.adapter.obstacle(task, bay.provider)
    except Exception as error:
        return entry.task.image, describe(error)
