"""Writes the references from the code: `python docs/generate.py`."""

import ast
import re
from collections.abc import Iterable, Iterator
from inspect import cleandoc, getsource
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_json
from typer.main import get_command

from taskbay import Bay
from taskbay.adapters.harbor.config import HarborOptions
from taskbay.adapters.mimo.options import MimoOptions
from taskbay.adapters.qa.options import QaOptions
from taskbay.adapters.sql.options import SqlOptions
from taskbay.adapters.swe.options import SweOptions
from taskbay.catalog.config import CommonOptions
from taskbay.cli import build_app
from taskbay.episodes.tools import WORK_TOOLS
from taskbay.runs.rollouts.settings import Settings
from taskbay.runs.selection import Choice
from taskbay.surfaces.operator import TEMPLATES, tool_list
from taskbay.training import Gym, TextEnv, ToolEnv

NOTICE = "Generated from the code by `python docs/generate.py`."


def tool_reference() -> Iterator[str]:
    yield f"# Tools\n\n{NOTICE}"
    yield (
        f"The operator has all of these. An agent has those of {_names(WORK_TOOLS)} that fit its task, "
        "without `episode`, and each system's tools under their own names in place of `call_system`. "
        "Under `taskbay serve` it also has [`get_task_prompt`](serve.md#the-agents-endpoint). "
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


def option_reference() -> Iterator[str]:
    yield f"# Options\n\n{NOTICE}"
    yield "Give them as `-o KEY=VALUE`, or in a task set's table in [`taskbay.toml`](tasks.md#taskbaytoml)."
    tables = {
        "Every task set": CommonOptions,
        "sql": SqlOptions,
        "swe": SweOptions,
        "harbor": HarborOptions,
        "qa": QaOptions,
        "mimo": MimoOptions,
        "Rollout settings": Settings,
    }
    for heading, model in tables.items():
        yield f"## {heading}\n\n{_field_table(model)}"


def _field_table(model: type[BaseModel]) -> str:
    about: dict[str, str] = {}
    for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        for field, text in pairwise(_definition(base).body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                about[ast.unparse(field.target)] = " ".join(ast.literal_eval(text.value).split())
    rows = ["| name | default | |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        default = "" if field.default in (None, "", (), {}) else f"`{to_json(field.default).decode()}`"
        kinds = (field.annotation, *get_args(field.annotation))
        values = [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
        choices = f"One of {_names(values)}. " if values else ""
        rows.append(f"| `{name}` | {default} | {choices}{about.get(name, '')} |")
    return "\n".join(rows)


def python_reference() -> Iterator[str]:
    yield f"# Python\n\n{NOTICE}"
    for kind, module in ((Bay, "taskbay"), *((env, "taskbay.training") for env in (Gym, ToolEnv, TextEnv))):
        yield f"## {kind.__name__}\n\n`from {module} import {kind.__name__}`\n\n{cleandoc(kind.__doc__)}"
        own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("taskbay")]
        methods = {
            node.name: node
            for base in own
            for node in _definition(base).body
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.name.startswith("_")
        }
        yield "\n".join(_method(node, kind) for node in methods.values())
    yield "## Choosing tasks\n\n`Gym.choose` and `Gym.rows` take these. " + cleandoc(Choice.__doc__)
    yield _field_table(Choice)


def _method(node: ast.FunctionDef | ast.AsyncFunctionDef, owner: type) -> str:
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(node.args))
    decorators = set(map(ast.unparse, node.decorator_list))
    name, result = node.name, f" -> {ast.unparse(node.returns)}"
    usage = f"{name}({arguments})"
    if "property" in decorators:
        usage = name + result
    elif "asynccontextmanager" in decorators:
        usage = f"async with {usage}"
    elif "contextmanager" in decorators:
        usage = f"with {usage}"
    elif isinstance(node, ast.FunctionDef):
        usage += result
    elif name.startswith("a") and hasattr(owner, name[1:]):
        usage = f"{usage[1:]}{result}`, or `await {name}(...)"
    else:
        usage = f"await {usage}{result}"
    return " ".join([f"- `{usage}`.", *(ast.get_docstring(node) or "").split()])


def _definition(kind: type) -> ast.ClassDef:
    return ast.parse(getsource(kind)).body[0]


def pages() -> dict[Path, str]:
    parts = {
        "tools.md": tool_reference(),
        "cli.md": command_reference(),
        "options.md": option_reference(),
        "python.md": python_reference(),
    }
    return {Path(__file__).with_name(name): "\n\n".join(page) + "\n" for name, page in parts.items()}


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _default(field: dict[str, object]) -> str:
    return f"`{field['default']}`" if field.get("default") not in (None, "", {}) else ""


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
