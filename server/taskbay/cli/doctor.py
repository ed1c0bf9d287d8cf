"""`taskbay doctor`."""

from collections import Counter

from taskbay.bay import Bay
from taskbay.cli.options import AsJson, Selection, Sources
from taskbay.cli.output import emit, note, progress
from taskbay.extras import EXTRAS, missing_extra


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
    """Each sandbox and extra, with its obstacle."""
    sandboxes = await bay.sandbox_obstacles()
    extras = {f"extra {extra}": missing_extra(extra, *modules) for extra, modules in EXTRAS.items()}
    return {f"sandbox {name}": obstacle for name, obstacle in sandboxes.items()} | extras


async def _tasks(bay: Bay, refs: list[str], as_json: bool) -> int:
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
