"""Native tool calling: the rules that `taskbay run` and `ToolEnv` share."""

from taskbay.bay import Bay
from taskbay.episodes.tools import agent_tools
from taskbay.model import Opening

NO_CALL_REMINDER = "Your reply called no tool. Go on with the tools or, if you have finished, call `submit`."
_MAX_IDLE_REPLIES = 3


def is_answered_by_reply(task: Opening) -> bool:
    """With nothing but submit to call, a reply that calls no tool is the answer."""
    return len(agent_tools(task)) == 1


def idle_ending(idle: int) -> str | None:
    """The reason to end an episode after so many replies in a row that called no tool, if there is one."""
    return f"the model called no tool in {idle} replies in a row" if idle >= _MAX_IDLE_REPLIES else None


def reject_malformed(bay: Bay, episode: str, tool: str, written: str) -> str:
    """Records a call whose arguments are no JSON object, and gives the text for the model."""
    told = f"Error: the arguments must be one JSON object. They began: {written[:200]}"
    bay.record_rejected_call(episode, tool, {"as_written": written}, told)
    return told
