"""The operator's MCP server: every tool, for harnesses, IDEs and probes."""

import base64
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import anyio
import mcp_types as types
from mcp.extensions.skills.server import Skills
from mcp.server import Server, apply_extensions
from pydantic import BaseModel
from pydantic_core import to_json

from taskbay.bay import Bay
from taskbay.catalog import views
from taskbay.episodes.arguments import Arguments
from taskbay.episodes.tools import WORK_TOOLS, Submit
from taskbay.episodes.views import EpisodePage, EpisodeView, Step
from taskbay.model import InfraError, InputError, clip, suggest
from taskbay.surfaces import operator_tools as tools
from taskbay.surfaces import prompts, resources, toolbox
from taskbay.surfaces.toolbox import PATIENCE_SECONDS, Context, Reply, structured_result
from taskbay_tools import tokens

ModelT = TypeVar("ModelT", bound=BaseModel)
AgentAccess = Callable[[Context, str], Mapping[str, str]]

INSTRUCTIONS = (
    "taskbay serves agent tasks and grades them as their benchmarks do. Find one with list_tasksets and "
    "search_tasks, read it with get_task, call start_episode, work with the tools that it names, then submit."
)
_MOST_LISTED = 200
_STEP_BYTES = 4000
_MAX_IMAGE_BYTES = 3 * 2**20
_IMAGE_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}


@dataclass(frozen=True)
class _Tool:
    arguments: type[Arguments]
    result: type[BaseModel] | None = None
    read_only: bool = True


_TOOLS = {
    "list_tasksets": _Tool(tools.ListTasksets, views.Tasksets),
    "search_tasks": _Tool(tools.SearchTasks, views.Hits),
    "random_task": _Tool(tools.RandomTask, views.Card),
    "get_task": _Tool(tools.GetTask, views.TaskView),
    "get_grading": _Tool(tools.GetGrading),
    "list_task_files": _Tool(tools.ListTaskFiles, views.Files),
    "read_task_file": _Tool(tools.ReadTaskFile),
    "list_tables": _Tool(tools.ListTables, views.Tables),
    "read_table": _Tool(tools.ReadTable, views.Rows),
    "start_episode": _Tool(tools.StartEpisode, tools.Started, read_only=False),
    "get_episode": _Tool(tools.GetEpisode, tools.Transcript),
    "end_episode": _Tool(tools.EndEpisode, tools.EpisodeOutcome, read_only=False),
    "regrade": _Tool(tools.Regrade, tools.EpisodeOutcome, read_only=False),
    "list_episodes": _Tool(tools.ListEpisodes, EpisodePage),
    "grade": _Tool(tools.Grade, tools.EpisodeOutcome, read_only=False),
}
TOOL_NAMES = (*_TOOLS, *WORK_TOOLS)


def operator_server(bay: Bay, agent_access: AgentAccess | None = None) -> Server[Any]:
    """`agent_access` gives a new episode's `agent_url` and `agent_token`, where there is such an endpoint."""

    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tool_list())

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        call = _Call(bay, context, agent_access)
        return await toolbox.respond(context, lambda: call.run(params.name, params.arguments or {}))

    server = toolbox.new_server(
        "taskbay",
        instructions=INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        **resources.handlers(bay),
        **prompts.handlers(bay),
    )
    apply_extensions(server, [Skills(skills_folder())])
    return server


def skills_folder() -> Path:
    """In the package, or for an editable install in the checkout."""
    package = Path(__file__).parents[1]
    return package / "skills" if (package / "skills").is_dir() else package.parents[1] / "skills"


@cache
def tool_list() -> list[types.Tool]:
    return [
        types.Tool(
            **tool.arguments.spec(name).model_dump(),
            output_schema=tool.result and toolbox.output_schema(tool.result),
            annotations=types.ToolAnnotations(read_only_hint=True) if tool.read_only else None,
        )
        for name, tool in (_TOOLS | {name: _work_tool(name) for name in WORK_TOOLS}).items()
    ]


@cache
def _work_tool(name: str) -> _Tool:
    """The agent's tool, with `episode` as its first argument."""
    tool = WORK_TOOLS[name]
    description = f"{tool.description()} {tool.operator_note}"
    arguments = type(name, (tool, tools.OfEpisode), {"__doc__": description})
    return _Tool(arguments, tools.Submitted if tool is Submit else None, tool.read_only)


class _Call:
    """One tool call. A tool with no method here is the `Bay` verb of the same name."""

    def __init__(self, bay: Bay, context: Context, agent_access: AgentAccess | None) -> None:
        self._bay = bay
        self._context = context
        self._agent_access = agent_access
        self._deadline = anyio.current_time() + PATIENCE_SECONDS

    async def run(self, name: str, given: dict[str, Any]) -> Reply:
        if name in WORK_TOOLS:
            return await self._work(name, dict(given))
        if name not in _TOOLS:
            raise InputError(f"no tool {name[:100]!r}. {suggest(name[:100], TOOL_NAMES)}")
        arguments = _TOOLS[name].arguments.parse(given)
        verb: Callable[..., Awaitable[Reply]] = getattr(self, name, None) or getattr(self._bay, name)
        with anyio.CancelScope(deadline=self._deadline + 1):
            return await verb(**vars(arguments))
        raise InfraError(
            f"{name} is waiting for a download, an image or an index, which goes on: call it again"
        )

    async def _work(self, name: str, given: dict[str, Any]) -> Reply:
        if name == "submit" or not isinstance(given.get("episode"), str):
            _work_tool(name).arguments.parse(given)
        episode = given.pop("episode")
        if name != "submit":
            return await self._bay.call_tool(episode, name, given, wait_seconds=self._patience())
        view = await self._bay.submit(episode, Submit.parse(given).answer, wait_seconds=self._patience())
        submitted = _excerpt(tools.Submitted, view, prompt=view.prompt if view.status == "running" else None)
        return structured_result(submitted, resources.whole_episode(episode))

    async def list_tasksets(self) -> Reply:
        return await _shrinking(30, lambda most: self._bay.list_tasksets(facet_values=most))

    async def search_tasks(self, limit: int, **search: Any) -> Reply:
        return await _shrinking(limit, lambda most: self._bay.search_tasks(limit=most, **search))

    async def get_task(self, task: str) -> Reply:
        view = await self._bay.get_task(task)
        return structured_result(view, f"the whole is the resource {resources.task_uri(view.ref)}")

    async def get_grading(self, task: str) -> Reply:
        remedy = f"the whole is the resource {resources.task_uri(task)}/grading"
        return tokens.clip(await self._bay.get_grading(task), remedy)

    async def read_task_file(self, task: str, path: str, offset: int, limit: int | None) -> Reply:
        text = await self._bay.read_task_file(task, path, offset, limit)
        if not text.startswith(f"[{path} is a binary file"):
            return text
        result = toolbox.text_result(f"{text}\nIts bytes are the resource {resources.file_uri(task, path)}")
        kind = _IMAGE_TYPES.get(Path(path).suffix.lower())
        if kind and len(data := await self._bay.read_task_bytes(task, path)) <= _MAX_IMAGE_BYTES:
            image = types.ImageContent(data=base64.b64encode(data).decode(), mime_type=f"image/{kind}")
            result.content.append(image)
        return result

    async def start_episode(self, task: str, **limits: Any) -> Reply:
        episode = (await self._bay.start_episode(task, **limits, wait_seconds=0)).episode
        view = await self._bay.view_episode(episode, self._patience())
        access = self._agent_access(self._context, episode) if self._agent_access else {}
        return structured_result(_excerpt(tools.Started, view, **access), resources.whole_episode(episode))

    async def get_episode(self, episode: str, wait_seconds: float | None, offset: int) -> Reply:
        detail = await self._bay.get_episode(episode, self._patience(wait_seconds or 0), offset, _MOST_LISTED)
        remedy = resources.whole_episode(episode)
        steps = [_abridged(step, remedy) for step in detail.steps]

        async def transcript(most: int) -> tools.Transcript:
            is_last = most >= len(steps) and len(steps) < _MOST_LISTED
            return _excerpt(
                tools.Transcript,
                detail,
                prompt=detail.prompt if detail.status == "running" else None,
                systems=detail.systems if detail.status == "running" else (),
                answer=detail.answer and clip(detail.answer, 4 * _STEP_BYTES, remedy),
                steps=steps[:most],
                next_offset=None if is_last else offset + most,
            )

        return structured_result(await _shrinking(len(steps), transcript), remedy)

    async def end_episode(self, episode: str, wait_seconds: float | None) -> Reply:
        return _outcome(await self._bay.end_episode(episode, wait_seconds=self._patience(wait_seconds)))

    async def regrade(self, episode: str, wait_seconds: float | None) -> Reply:
        return _outcome(await self._bay.regrade(episode, wait_seconds=self._patience(wait_seconds)))

    async def list_episodes(self, limit: int, **wanted: Any) -> Reply:
        return await _shrinking(limit, lambda most: self._bay.list_episodes(limit=most, **wanted))

    async def grade(self, task: str, answer: str) -> Reply:
        episode = (await self._bay.grade(task, answer, wait_seconds=0)).episode
        return _outcome(await self._bay.view_episode(episode, self._patience()))

    def _patience(self, asked: float | None = None) -> float:
        left = max(0, self._deadline - anyio.current_time())
        return left if asked is None else min(asked, left)


async def _shrinking(limit: int, page: Callable[[int], Awaitable[ModelT]]) -> ModelT:
    """The longest page that fits a result, so that its cursor stays true."""
    limit = min(limit, _MOST_LISTED)
    found = await page(limit)
    while not tokens.fits(to_json(found)) and limit > 1:
        limit = limit * 2 // 3
        found = await page(limit)
    return found


def _excerpt(model: type[ModelT], view: EpisodeView, **given: Any) -> ModelT:
    shared = {name: value for name, value in vars(view).items() if name in model.model_fields}
    return model.model_construct(**shared | given)


def _outcome(view: EpisodeView) -> Reply:
    return structured_result(_excerpt(tools.EpisodeOutcome, view), resources.whole_episode(view.episode))


def _abridged(step: Step, remedy: str) -> Step:
    arguments = {
        name: clip(value, _STEP_BYTES, remedy) if isinstance(value, str) else value
        for name, value in step.arguments.items()
    }
    return step.model_copy(update={"arguments": arguments, "result": clip(step.result, _STEP_BYTES, remedy)})
