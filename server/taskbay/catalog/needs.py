"""What a task needs of this machine, found out before a run does."""

from collections.abc import Sequence
from dataclasses import dataclass

from anyio.to_thread import run_sync

from taskbay.adapters.host_variables import HOST_VARIABLES
from taskbay.catalog.tasksets import Entry
from taskbay.model import describe
from taskbay.sandboxes.base import Provider, SandboxSpec
from taskbay.sandboxes.base_images import base_images


@dataclass(frozen=True)
class Needs:
    image: str | None
    obstacle: str | None
    specs: Sequence[SandboxSpec] = ()
    """Keep them private: a set-up script may name hidden files."""
    images: Sequence[str] = ()
    """All that its sandboxes, side services and builds start from."""
    host_variables: Sequence[str] = ()
    """If these are the obstacle."""


async def needs_of(entry: Entry, provider: Provider) -> Needs:
    task, adapter = entry.task, entry.adapter
    try:
        if not task.unrunnable:
            task = await entry.completed()
        images = [task.image] if task.image else []
        if task.unrunnable:
            variables = task.setup.get(HOST_VARIABLES)
            names = [str(name) for name in variables] if isinstance(variables, list) else []
            return Needs(task.image, task.unrunnable, images=images, host_variables=names)
        obstacle = await adapter.obstacle(task, provider)
    except Exception as error:
        return Needs(task.image, describe(error))
    try:
        specs = await run_sync(adapter.sandbox_specs, task)
        bases = await run_sync(lambda: [image for spec in specs for image in base_images(spec)])
        images = bases or images
    except Exception as error:
        return Needs(task.image, obstacle or describe(error), images=images)
    return Needs(task.image, obstacle, specs, list(dict.fromkeys(images)))
