"""`taskbay pull`."""

import logging

from taskbay.cli.options import AsJson, Concurrency, Selection, Sources
from taskbay.cli.output import emit, note
from taskbay.runs.images import Pulled, progress_log, pull_images


async def pull(
    sources: Sources, selection: Selection, concurrency: Concurrency = 4, as_json: AsJson = False
) -> int:
    """Fetch, build and set up the tasks' images, so that a later run starts at once.

    Example: taskbay pull rows.jsonl --limit 20
    """
    results: list[Pulled] = []

    def show(result: Pulled) -> None:
        results.append(result)
        emit(vars(result), f"{result.image}  {result.reason or 'ok'}", as_json)

    progress_log.setLevel(logging.INFO)
    async with sources.open() as bay:
        await pull_images(bay, await selection.some_refs(bay), concurrency, show, sources.max_cache_bytes)
    ready = sum(result.ok for result in results)
    note(f"{ready} of {len(results)} images ready" if results else "these tasks need no image")
    return int(ready < len(results))
