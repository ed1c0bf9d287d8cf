"""The agent's MCP server: one episode's work tools and prompt. It has no lookup and tells no reward."""

from collections.abc import Callable
from typing import Any

import mcp_types as types
from mcp.server import Server
from mcp.shared.exceptions import MCPError

from taskbay.bay import Bay
from taskbay.episodes.tools import agent_tools
from taskbay.episodes.views import EpisodeView
from taskbay.surfaces import toolbox
from taskbay.surfaces.toolbox import PATIENCE_SECONDS, Context

PROMPT = types.Prompt(name="task", description="The task to work on.")
_GENERAL_INSTRUCTIONS = "Work on the task in the prompt `task` with these tools, then call submit."


def agent_server(bay: Bay, episode: str | Callable[[Context], str]) -> Server[Any]:
    """`episode` is an id or, where one server answers many agents, what finds a request's."""
    episode_of = (lambda _: episode) if isinstance(episode, str) else episode

    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        view = await bay.view_episode(episode_of(context))
        if view.status == "starting":  # Its systems may tell their tools only once they run.
            view = await bay.view_episode(view.episode, PATIENCE_SECONDS)
        return types.ListToolsResult(tools=[types.Tool(**spec.model_dump()) for spec in agent_tools(view)])

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        id, arguments = episode_of(context), params.arguments or {}
        return await toolbox.respond(
            context, lambda: bay.call_tool(id, params.name, arguments, wait_seconds=PATIENCE_SECONDS)
        )

    async def list_prompts(context: Context, params: object) -> types.ListPromptsResult:
        return types.ListPromptsResult(prompts=[PROMPT])

    async def get_prompt(context: Context, params: types.GetPromptRequestParams) -> types.GetPromptResult:
        if params.name != PROMPT.name:
            raise MCPError(code=types.INVALID_PARAMS, message=f"the one prompt is {PROMPT.name!r}")
        text = types.TextContent(text=full_prompt(await bay.view_episode(episode_of(context))))
        return types.GetPromptResult(messages=[types.PromptMessage(role="user", content=text)])

    live = bay.live_episode(episode) if isinstance(episode, str) else None
    return toolbox.new_server(
        "taskbay-agent",
        instructions=full_prompt(live) if live else _GENERAL_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
    )


def full_prompt(view: EpisodeView) -> str:
    """For clients that take one text: MCP prompts have no system role."""
    return "\n\n".join(filter(None, [view.system_prompt, view.prompt]))
