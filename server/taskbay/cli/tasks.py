"""`taskbay tasks`."""

from taskbay.cli.options import AsJson, Selection, Sources
from taskbay.cli.output import emit, note


async def tasks(sources: Sources, selection: Selection, as_json: AsJson = False) -> int:
    """List or search tasks. Rows that failed to load are told on stderr.

    Example: taskbay tasks ./bird/dev --query schools --filter difficulty=simple
    """
    async with sources.open(recover=False) as bay:
        refs = await selection.refs(bay)
        width = min(48, max(map(len, refs), default=0))
        for ref in refs:
            found = bay.indexed_task(ref)
            title = " ".join(found.title.split())
            emit(
                {"task": ref, "ref": ref, "title": found.title, "facets": found.facets},
                f"{ref:<{width}}  {title}",
                as_json,
            )
        loaded = sum(source.task_count for source in bay.sources.values())
        failed = sum(len(source.failures) for source in bay.sources.values())
    note(f"{len(refs)} of {loaded} tasks" + (f"; {failed} failed to load" if failed else ""))
    return 2 if failed and not loaded else 0
