"""What an environment can do with its episode. Nothing that a model wrote makes one of these raise."""

import json
from typing import Any

from pydantic_core import from_json

from taskbay.bay import Bay, receipt
from taskbay.episodes.tools import Submit, agent_tools
from taskbay.episodes.views import EpisodeView
from taskbay.grading.reasoning import visible
from taskbay.model import JsonObject, ToolError
from taskbay.runs.rollouts import text

MAX_IDLE_REPLIES = 3
REMINDER = "Your reply called no tool. Go on with the tools or, if you have finished, call `submit`."
TOO_LARGE = "Error: that is too long to be sent. Write less at a time."

Told = tuple[str, EpisodeView]
"""The text for the model, and the episode afterwards."""


async def call(bay: Bay, view: EpisodeView, tool: str, written: str | None) -> Told:
    """`written` is the arguments as JSON, or None if they were too large to send."""
    if view.notes.get("env_idle"):
        await bay.annotate_episode(view.episode, {"env_idle": 0})
    if written is None:
        return await _waste(bay, view, TOO_LARGE)
    if (arguments := _json_object(written)) is None:
        told = f"Error: the arguments must be one JSON object. They began: {written[:200]}"
        return await _waste(bay, view, told)
    if tool == "submit":
        return await _submit(bay, view, arguments)
    try:
        told = await bay.call_tool(view.episode, tool, arguments)
    except ToolError as error:
        told = str(error)
    return told, await bay.view_episode(view.episode)


async def reply(bay: Bay, view: EpisodeView, written: str | None) -> Told:
    """A reply that called no tool. With nothing but submit to call, it is the answer."""
    if len(agent_tools(view)) == 1:
        if written is None:
            return await _waste(bay, view, TOO_LARGE)
        return await _submit(bay, view, {"answer": visible(written)})
    idle = _count(view, "env_idle") + 1
    await bay.annotate_episode(view.episode, {"env_idle": idle})
    if idle >= MAX_IDLE_REPLIES:
        view = await bay.expire_episode(view.episode, f"the model called no tool in {idle} replies in a row")
    return REMINDER, view


async def take_turn(bay: Bay, view: EpisodeView, written: str | None) -> Told:
    """A reply in the text protocol. One that was too large to send counts as an empty one."""
    dialogue = text.Dialogue(view, _count(view, "env_max_rounds"), _count(view, "env_rounds"))
    dialogue = await text.take_turn(bay, dialogue, written or "")
    return dialogue.observation, dialogue.view


async def _submit(bay: Bay, view: EpisodeView, arguments: JsonObject) -> Told:
    try:
        view = await bay.submit(view.episode, Submit.parse_call(arguments).answer)
    except ToolError as error:
        return await _waste(bay, view, str(error))
    return receipt(view), view


async def _waste(bay: Bay, view: EpisodeView, told: str) -> Told:
    """A call that was refused before it became a step. Without a limit on these, a model could loop."""
    wasted, most = _count(view, "env_refused") + 1, view.limits.max_steps
    await bay.annotate_episode(view.episode, {"env_refused": wasted})
    if most and wasted + view.step_count > most:
        view = await bay.expire_episode(view.episode, f"the limit of {most} steps was reached")
    return told, view


def _json_object(written: str) -> dict[str, Any] | None:
    try:
        arguments = from_json(written.strip() or "{}")
        json.dumps(arguments, allow_nan=False)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _count(view: EpisodeView, note: str) -> int:
    count = view.notes.get(note)
    return count if isinstance(count, int) else 0
