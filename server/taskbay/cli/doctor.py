"""`taskbay doctor`."""

from collections import Counter
from contextlib import suppress

from taskbay.bay import Bay
from taskbay.catalog.tasksets import Entry
from taskbay.cli.options import AsJson, Selection, Sources
from taskbay.cli.output import emit, note, progress
from taskbay.extras import EXTRAS, missing_extra
from taskbay.model import InfraError, describe
from taskbay.sandboxes.providers import local_providers


async def doctor(sources: Sources, selection: Selection, as_json: AsJson = False) -> int:
    """Say what this machine can run: sandboxes and extras and, for sources, each task and its image.

    Example: taskbay doctor rows.jsonl
    """
    async with sources.open(quiet=True, recover=False) as bay:
        about_tasks = not bay.is_demo
        for name, obstacle in (await _machine(bay)).items():
            line = f"{name:<20} {obstacle or 'ok'}"
            if about_tasks:
                note(line)
            else:
                emit({"check": name, "ok": obstacle is None, "reason": obstacle}, line, as_json)
        note(f"State is kept in {bay.home}")
        return await _tasks(bay, await selection.refs(bay), as_json) if about_tasks else 0


async def _machine(bay: Bay) -> dict[str, str | None]:
    """Each sandbox and extra, with its obstacle. A remote sandbox is asked only if it was chosen."""
    sandboxes: dict[str, str | None] = {}
    for provider in local_providers(bay.provider.tenant, on_error=sandboxes.__setitem__):
        sandboxes[provider.name] = await provider.obstacle()
        await provider.close()
    if bay.provider.is_remote:
        sandboxes[bay.provider.name] = await bay.provider.obstacle()
    extras = {f"extra {extra}": missing_extra(extra, *modules) for extra, modules in EXTRAS.items()}
    return {f"sandbox {name}": obstacle for name, obstacle in sandboxes.items()} | extras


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
