"""Writes the tool and command references from the code: `python docs/generate.py`."""

import re
from collections.abc import Iterable, Iterator
from inspect import cleandoc
from pathlib import Path
from typing import Any

from typer.main import get_command

from taskbay.cli import build_app
from taskbay.episodes.tools import WORK_TOOLS
from taskbay.surfaces.operator import TEMPLATES, tool_list

NOTICE = "Generated from the code by `python docs/generate.py`."


def tool_reference() -> Iterator[str]:
    yield f"# Tools\n\n{NOTICE}"
    yield (
        f"The operator has all of these. An agent has those of {_names(WORK_TOOLS)} that fit its task, "
        "without `episode`, and each system's tools under their own names in place of `call_system`. "
        "Under `taskbay serve` it also has [`get_task_prompt`](serving.md#the-agents-prompt). "
        "A failure is a text that starts with `Error`, flagged `isError`."
    )
    for tool in tool_list():
        yield f"## {tool.name}\n\n{tool.description}"
        required = tool.input_schema.get("required", [])
        rows = [
            f"| `{name}` | {field['type']} | {'required' if name in required else _default(field)} "
            f"| {field.get('description') or _names(field.get('enum', []))} |"
            for name, field in tool.input_schema["properties"].items()
        ]
        if rows:
            yield "\n".join(["| argument | type | default | |", "|---|---|---|---|", *rows])
        yield f"Gives {_names(tool.output_schema['properties']) if tool.output_schema else 'text'}."
    yield "## Resources\n\nPercent-encode `{task}` and `{+path}`. Each skill is at `skill://NAME/SKILL.md`."
    yield "\n".join(
        ["| URI | |", "|---|---|", *(f"| `{uri}` | {about} |" for uri, about in TEMPLATES.items())]
    )


def command_reference() -> Iterator[str]:
    root = get_command(build_app())
    yield f"# Commands\n\n{NOTICE}\n\n{cleandoc(root.help)}"
    own = {name: [_option(p) for p in command.params] for name, command in root.commands.items()}
    takers = {row: [name for name in own if row in own[name]] for rows in own.values() for row in rows}
    for name, command in root.commands.items():
        yield f"## {name}\n\n" + re.sub(r"Example: (.*)", r"Example: `\1`", cleandoc(command.help))
        if rows := [f"{row} |" for row in own[name] if len(takers[row]) < 3]:
            yield "\n".join(["| option | default | |", "|---|---|---|", *rows])
    shared = [f"{row} | {', '.join(names)} |" for row, names in takers.items() if len(names) >= 3]
    yield "\n".join(
        ["## Shared options\n", "| option | default | | taken by |", "|---|---|---|---|", *shared]
    )


def _option(parameter: Any) -> str:
    flags = [flag for flag in parameter.opts + parameter.secondary_opts if flag.startswith("-")]
    usage = " ".join(filter(None, [", ".join(flags), parameter.metavar])) or parameter.name.upper()
    default = "required" if parameter.required else _default({"default": parameter.default or None})
    return "| " + " | ".join(
        cell.replace("|", "\\|") for cell in (f"`{usage}`", default, parameter.help or "")
    )


def pages() -> dict[Path, str]:
    parts = {"tools.md": tool_reference(), "cli.md": command_reference()}
    return {Path(__file__).with_name(name): "\n\n".join(page) + "\n" for name, page in parts.items()}


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _default(field: dict[str, object]) -> str:
    return f"`{field['default']}`" if field.get("default") not in (None, "", {}) else ""


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
