"""What an environment can do with its episode. Nothing that a model wrote makes one of these raise."""

from taskbay.bay import Bay, receipt
from taskbay.episodes.tools import Submit
from taskbay.episodes.views import EpisodeView
from taskbay.grading.reasoning import visible
from taskbay.llm.replies import Call
from taskbay.model import JsonObject, ToolError
from taskbay.runs.rollouts import text, tool_calls

TOO_LARGE = "Error: that is too long to be sent. Write less at a time."

Told = tuple[str, EpisodeView]
"""The text for the model, and the episode afterwards."""


async def call(bay: Bay, view: EpisodeView, tool: str, written: str | None) -> Told:
    """`written` is the arguments as JSON, or None if they were too large to send."""
    if view.notes.get("env_idle"):
        await bay.annotate_episode(view.episode, {"env_idle": 0})
    if written is None:
        return await _reject(bay, view, tool, {}, TOO_LARGE)
    if (arguments := Call.model_validate({"function": {"arguments": written}}).arguments) is None:
        told = tool_calls.reject_malformed(bay, view.episode, tool, written)
        return told, await _within_limit(bay, view.episode)
    if tool == "submit":
        return await _submit(bay, view, arguments)
    try:
        told = await bay.call_tool(view.episode, tool, arguments)
    except ToolError as error:
        told = str(error)
    return told, await bay.view_episode(view.episode)


async def reply(bay: Bay, view: EpisodeView, written: str | None) -> Told:
    """A reply that called no tool."""
    if tool_calls.is_answered_by_reply(view):
        if written is None:
            return await _reject(bay, view, "submit", {}, TOO_LARGE)
        return await _submit(bay, view, {"answer": visible(written)})
    idle = _count(view, "env_idle") + 1
    await bay.annotate_episode(view.episode, {"env_idle": idle})
    if reason := tool_calls.idle_ending(idle):
        view = await bay.expire_episode(view.episode, reason)
    return tool_calls.NO_CALL_REMINDER, view


async def take_turn(bay: Bay, view: EpisodeView, written: str | None) -> Told:
    """A reply in the text protocol. One that was too large to send counts as an empty one."""
    dialogue = text.Dialogue(view, _count(view, "env_max_rounds"), _count(view, "env_rounds"))
    dialogue = await text.take_turn(bay, dialogue, written or "")
    return dialogue.observation, dialogue.view


async def _submit(bay: Bay, view: EpisodeView, arguments: JsonObject) -> Told:
    """Not by `call_tool`, after which the outcome would have to be read back from the store."""
    try:
        answer = Submit.parse_call(arguments).answer
    except ToolError as error:
        return await _reject(bay, view, "submit", arguments, str(error))
    try:
        view = await bay.submit(view.episode, answer)
    except ToolError as error:
        return str(error), await _within_limit(bay, view.episode)
    return receipt(view), view


async def _reject(bay: Bay, view: EpisodeView, tool: str, arguments: JsonObject, told: str) -> Told:
    bay.record_rejected_call(view.episode, tool, arguments, told)
    return told, await _within_limit(bay, view.episode)


async def _within_limit(bay: Bay, episode: str) -> EpisodeView:
    """The episode's own limit counts no rejected call, so a model could repeat one for ever."""
    view = await bay.view_episode(episode)
    if (most := view.limits.max_steps) and view.step_count > most:
        return await bay.expire_episode(episode, f"the limit of {most} steps was reached")
    return view


def _count(view: EpisodeView, note: str) -> int:
    count = view.notes.get(note)
    return count if isinstance(count, int) else 0
