"""The agent's MCP server: one episode's work tools and prompt. It has no lookup and tells no reward."""

from collections.abc import Callable
from typing import Any

import mcp_types as types
from mcp.server import Server

from taskbay.bay import Bay
from taskbay.episodes.tools import GetTaskPrompt, agent_tools, system_tools
from taskbay.episodes.views import EpisodeView
from taskbay.model import ToolError, printable, suggest
from taskbay.surfaces import toolbox
from taskbay.surfaces.toolbox import PATIENCE_SECONDS, Context
from taskbay_tools import tokens, windows

PROMPT = types.Prompt(name="task", description="The task to work on.")
PROMPT_TOOL = "get_task_prompt"
# What a task's own tool of that name is called here.
_DISPLACED_TOOL = f"task__{PROMPT_TOOL}"
# Claude Code cuts a server's instructions at 2,048 characters.
MAX_INSTRUCTIONS_BYTES = 2000


def agent_server(bay: Bay, episode: str | Callable[[Context], str], prompt_tool: bool = True) -> Server[Any]:
    """`episode` is an id or, where one server answers many agents, what finds a request's.

    An agent that is handed its prompt in another way needs no `prompt_tool`.
    """
    episode_of = (lambda _: episode) if isinstance(episode, str) else episode

    async def list_tools(context: Context) -> list[types.Tool]:
        view = await bay.view_episode(episode_of(context))
        if view.status == "starting":  # Its systems may tell their tools only once they run.
            view = await bay.view_episode(view.episode, PATIENCE_SECONDS)
        tools = [types.Tool(**spec.model_dump()) for spec in agent_tools(view)]
        if prompt_tool:
            for tool in tools:
                if tool.name == PROMPT_TOOL:
                    tool.name = _DISPLACED_TOOL
            tools.append(types.Tool(**GetTaskPrompt.spec(PROMPT_TOOL).model_dump()))
        return tools

    async def run_tool(context: Context, name: str, arguments: dict[str, Any]) -> str:
        id = episode_of(context)
        if prompt_tool and name == PROMPT_TOOL:
            return await _prompt_window(bay, id, GetTaskPrompt.parse(arguments).offset)
        if prompt_tool and name == _DISPLACED_TOOL:
            name = PROMPT_TOOL
        text = await bay.call_tool(id, name, arguments, wait_seconds=PATIENCE_SECONDS)
        if prompt_tool and name == "submit":
            return tokens.clip(text, f"{PROMPT_TOOL} gives the whole prompt")
        return text

    async def prompt_text(context: Context, arguments: object) -> str:
        return full_prompt(await bay.view_episode(episode_of(context)))

    live = bay.live_episode(episode) if isinstance(episode, str) else None
    told = _instructions(live, prompt_tool)
    return toolbox.new_server("taskbay-agent", list_tools, run_tool, PROMPT, prompt_text, instructions=told)


def systems_server(bay: Bay, episode_of: Callable[[Context], str]) -> Server[Any]:
    """A task's own tools alone, for an agent that brings its work tools and is submitted when it exits."""

    async def own_tools(context: Context) -> dict[str, types.Tool]:
        view = await bay.view_episode(episode_of(context))
        names = system_tools(view.systems)
        return {
            spec.name: types.Tool(**spec.model_dump()) for spec in agent_tools(view) if spec.name in names
        }

    async def list_tools(context: Context) -> list[types.Tool]:
        return list((await own_tools(context)).values())

    async def run_tool(context: Context, name: str, arguments: dict[str, Any]) -> str:
        if name not in (tools := await own_tools(context)):
            raise ToolError(f"no tool {name!r}. {suggest(name, tools)}")
        return await bay.call_tool(episode_of(context), name, arguments)

    async def prompt_text(context: Context, arguments: object) -> str:
        return full_prompt(await bay.view_episode(episode_of(context)))

    return toolbox.new_server("taskbay-systems", list_tools, run_tool, PROMPT, prompt_text)


def _instructions(view: EpisodeView | None, prompt_tool: bool) -> str:
    source = f"that the tool `{PROMPT_TOOL}` gives" if prompt_tool else "in the prompt `task`"
    pointer = f"Work on the task {source} with these tools, then call submit."
    if view is None:
        return pointer
    prompt = full_prompt(view)
    if len(prompt.encode()) <= MAX_INSTRUCTIONS_BYTES:
        return prompt
    return f"{pointer} Read it there first: your client may have cut this copy.\n\n{prompt}"


async def _prompt_window(bay: Bay, episode: str, offset: int) -> str:
    view = await bay.view_episode(episode)
    if view.status == "grading":  # The task may go on with another step.
        view = await bay.view_episode(episode, PATIENCE_SECONDS)
    if view.status == "grading":
        raise ToolError("what you submitted is still being processed: try again")
    data = full_prompt(view).encode()
    return windows.render_text("the prompt", data[offset : offset + windows.MAX_BYTES], offset, len(data))


def full_prompt(view: EpisodeView) -> str:
    """For clients that take one text: MCP prompts have no system role."""
    return printable("\n\n".join(filter(None, [view.system_prompt, view.prompt])))
