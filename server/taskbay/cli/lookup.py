"""The commands that look tasks up: `tasks` and `show`."""

import json
from typing import Annotated

from typer import Option

from taskbay.catalog.views import TaskView
from taskbay.cli.options import AsJson, Selection, Sources
from taskbay.cli.output import emit, note


async def tasks(sources: Sources, selection: Selection, as_json: AsJson = False) -> int:
    """List or search tasks. Rows that failed to load are told on stderr.

    Example: taskbay tasks ./bird/dev --query schools --filter difficulty=simple
    """
    async with sources.open(failures_shown=None, recover=False) as bay:
        refs = await selection.refs(bay)
        width = min(48, max(map(len, refs), default=0))
        for ref in refs:
            found = bay.indexed_task(ref)
            title = " ".join(found.title.split())
            fields = {"task": ref, "ref": ref, "title": found.title, "facets": found.facets}
            emit(fields, f"{ref:<{width}}  {title}", as_json)
        loaded = sum(source.task_count for source in bay.sources.values())
        failed = sum(len(source.failures) for source in bay.sources.values())
    note(f"{len(refs)} of {loaded} tasks" + (f"; {failed} failed to load" if failed else ""))
    return 2 if failed and not loaded else 0


async def show(
    sources: Sources,
    task: Annotated[str, Option(metavar="REF", help="The task to show.")],
    as_json: AsJson = False,
) -> int:
    """Show one task: its facts, the agent's prompt, and how it is graded.

    Example: taskbay show --task demo-sql/0
    """
    async with sources.open(recover=False) as bay:
        view, grading = await bay.get_task(task), await bay.get_grading(task)
    fields = {"task": view.ref, **view.model_dump(mode="json"), "grading": grading}
    emit(fields, _page(view, grading), as_json)
    return 0


def _page(view: TaskView, grading: str) -> str:
    facts = {
        **{facet: ", ".join(values) for facet, values in view.facets.items()},
        **{
            name: value if isinstance(value, str) else json.dumps(value) for name, value in view.setup.items()
        },
        **view.limits.model_dump(exclude_none=True),
        "tools": ", ".join(view.tools),
        "systems": ", ".join(system.name for system in view.systems),
        "files": ", ".join(view.files or ()),
        "aliases": ", ".join(view.aliases),
        "withheld": ", ".join(view.withheld),
        "warnings": "; ".join(view.warnings),
        "runnable": "yes" if view.runnable else f"no: {view.why_not}",
    }
    width = max(map(len, facts))
    table = "\n".join(f"{name:<{width}}  {value}" for name, value in facts.items() if value != "")
    parts = {"System prompt": view.system_prompt, "Prompt": view.prompt, "Grading": grading}
    sections = [f"== {heading} ==\n{text.strip()}" for heading, text in parts.items() if text]
    return "\n\n".join([f"{view.ref}: {view.title}", table, *sections])
