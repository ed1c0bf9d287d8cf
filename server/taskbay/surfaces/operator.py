"""The operator's MCP server, for harnesses, IDEs and probes: tools, resources, a prompt and skills."""

import base64
import mimetypes
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import anyio
import mcp_types as types
from mcp.extensions.skills.server import Skills
from mcp.server import Server, apply_extensions
from mcp.shared.exceptions import MCPError

from taskbay.bay import Bay
from taskbay.episodes.arguments import Arguments
from taskbay.episodes.tools import WORK_TOOLS, Submit
from taskbay.model import InfraError, InputError, NotFoundError, TaskbayError, describe, printable, suggest
from taskbay.surfaces import toolbox
from taskbay.surfaces.operator_tools import TOOLS, Call, Submitted, episode_result
from taskbay.surfaces.toolbox import PATIENCE_SECONDS, Context, Reply

if TYPE_CHECKING:
    from taskbay.runs.rollouts.gateways import Gateways

AgentAccess = Callable[[Context, str], Mapping[str, str]]

INSTRUCTIONS = (
    "taskbay serves agent tasks and grades them as their benchmarks do. Find one with list_tasksets and "
    "search_tasks, read it with get_task, call start_episode, work with the tools that it names, then submit."
)
# IDEs offer a prompt as a command.
SOLVE = types.Prompt(
    name="solve",
    description="Work on a task and report its reward.",
    arguments=[types.PromptArgument(name="task", description="A ref. With none, a random task.")],
)
TOOL_NAMES = (*TOOLS, *WORK_TOOLS)
# Resources give raw bytes, and the whole of what a tool result has to cut.
TEMPLATES = {
    "taskbay://tasks/{task}": "A task as get_task gives it, uncut.",
    "taskbay://tasks/{task}/grading": "A task's grading text, uncut.",
    "taskbay://tasks/{task}/files/{+path}": "The bytes of a file in a task's workspace.",
    "taskbay://episodes/{episode}": "An episode with its prompt and every step, uncut.",
    "taskbay://episodes/{episode}/files/{+path}": "A file kept with an episode: its patch, a screenshot.",
}
_URI = re.compile(r"taskbay://(tasks|episodes)/(.+?)(?:/(grading)|/files/(.+))?", re.DOTALL)
_Contents = types.TextResourceContents | types.BlobResourceContents


def operator_server(
    bay: Bay, agent_access: AgentAccess = lambda context, episode: {}, gateways: "Gateways | None" = None
) -> Server[Any]:
    """`agent_access` gives a new episode's `agent_url` and `agent_token`, where there is such an endpoint."""

    async def list_tools(context: Context) -> list[types.Tool]:
        return tool_list()

    async def run_tool(context: Context, name: str, given: dict[str, Any]) -> Reply:
        call = Call(bay, anyio.current_time() + PATIENCE_SECONDS, partial(agent_access, context), gateways)
        if name in WORK_TOOLS:
            return await _work(call, name, dict(given))
        if name not in TOOLS:
            raise InputError(f"no tool {name[:100]!r}. {suggest(name[:100], TOOL_NAMES)}")
        arguments = TOOLS[name].arguments.parse(given)
        with anyio.CancelScope(deadline=call.deadline + 1):
            return await TOOLS[name].run(call, **vars(arguments))
        raise InfraError(
            f"{name} is waiting for a download, an image or an index, which goes on: call it again"
        )

    async def prompt_text(context: Context, given: dict[str, str]) -> str:
        try:
            ref = await bay.task_ref(given["task"]) if given.get("task") else (await bay.random_task()).ref
        except TaskbayError as error:
            raise MCPError(code=types.INVALID_PARAMS, message=str(error)) from None
        return (
            f"Call start_episode with the task {ref!r}. Follow the prompt that it gives, using only that "
            "episode's tools. Then call submit, and tell me the reward and its reason."
        )

    async def complete(context: Context, params: types.CompleteRequestParams) -> types.CompleteResult:
        refs: list[str] = []
        if params.argument.name == "task":
            prefix, _, rest = params.argument.value[:200].partition("/")
            taskset, query = (prefix, rest) if prefix in bay.taskset_names else (None, f"{prefix} {rest}")
            refs = [card.ref for card in (await bay.search_tasks(query, taskset)).tasks]
        return types.CompleteResult(completion=types.Completion(values=refs))

    async def list_templates(context: Context, params: object) -> types.ListResourceTemplatesResult:
        templates = [
            types.ResourceTemplate(uri_template=uri, name=uri.removeprefix("taskbay://"), description=about)
            for uri, about in TEMPLATES.items()
        ]
        return types.ListResourceTemplatesResult(resource_templates=templates)

    async def read(context: Context, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        try:
            return types.ReadResourceResult(contents=[await _contents(bay, params.uri)])
        except Exception as error:
            code = types.INVALID_PARAMS if isinstance(error, InputError) else types.INTERNAL_ERROR
            raise MCPError(code=code, message=printable(describe(error)), data={"uri": params.uri}) from None

    server = toolbox.new_server(
        "taskbay",
        list_tools,
        run_tool,
        SOLVE,
        prompt_text,
        instructions=INSTRUCTIONS,
        on_completion=complete,
        on_list_resource_templates=list_templates,
        on_read_resource=read,
    )
    apply_extensions(server, [Skills(skills_folder())])
    return server


def skills_folder() -> Path:
    """In the package, or for an editable install in the checkout."""
    package = Path(__file__).parents[1]
    return package / "skills" if (package / "skills").is_dir() else package.parents[1] / "skills"


@cache
def tool_list() -> list[types.Tool]:
    described = [(name, tool.arguments, tool.result, tool.read_only) for name, tool in TOOLS.items()]
    for name, work in WORK_TOOLS.items():
        described.append((name, _with_episode(name), Submitted if work is Submit else None, work.read_only))
    return [
        types.Tool(
            **arguments.spec(name).model_dump(),
            output_schema=result and toolbox.output_schema(result),
            annotations=types.ToolAnnotations(read_only_hint=True) if read_only else None,
        )
        for name, arguments, result, read_only in described
    ]


class _OfEpisode(Arguments):
    episode: str


@cache
def _with_episode(name: str) -> type[Arguments]:
    """The agent's tool, with `episode` as its first argument."""
    tool = WORK_TOOLS[name]
    return type(name, (tool, _OfEpisode), {"__doc__": f"{tool.description()} {tool.operator_note}"})


async def _work(call: Call, name: str, given: dict[str, Any]) -> Reply:
    if name == "submit" or not isinstance(given.get("episode"), str):
        _with_episode(name).parse(given)
    episode = given.pop("episode")
    if name != "submit":
        return await call.bay.call_tool(episode, name, given, wait_seconds=call.patience())
    view = await call.bay.submit(episode, Submit.parse(given).answer, wait_seconds=call.patience())
    return episode_result(Submitted, view, prompt=view.prompt if view.status == "running" else None)


async def _contents(bay: Bay, uri: str) -> _Contents:
    if not (match := _URI.fullmatch(uri)):
        raise NotFoundError(f"no such resource. The forms are {', '.join(TEMPLATES)}")
    kind, name, grading, path = (part and unquote(part) for part in match.groups())
    if path:
        read_file = bay.read_task_bytes if kind == "tasks" else bay.read_episode_file
        data = await read_file(name, path)
        media = mimetypes.guess_type(path)[0] or "application/octet-stream"
        return types.BlobResourceContents(uri=uri, mime_type=media, blob=base64.b64encode(data).decode())
    if grading:
        text = await bay.get_grading(name)
        return types.TextResourceContents(uri=uri, mime_type="text/markdown", text=text)
    view = await bay.get_task(name) if kind == "tasks" else await bay.get_episode(name)
    return types.TextResourceContents(uri=uri, mime_type="application/json", text=view.model_dump_json())
