"""An episode as chat messages, whoever played it."""

import json
from typing import Any

from taskbay.episodes.records import Records
from taskbay.episodes.tools import agent_tools
from taskbay.episodes.views import EpisodeView
from taskbay.model import ToolSpec

TRANSCRIPT = "transcript.json"
Transcript = dict[str, list[dict[str, Any]]]
"""`messages` and `tools` in OpenAI's form, and under `replies` the facts of each assistant message."""


def first_messages(system: str | None, prompt: str) -> list[dict[str, Any]]:
    user = {"role": "user", "content": prompt}
    return [{"role": "system", "content": system}, user] if system else [user]


def as_function(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


async def load_transcript(records: Records, view: EpisodeView) -> Transcript:
    """A model's is stored. Of any other agent only the tool calls are known, one to a message."""
    if data := await records.file(view.episode, TRANSCRIPT):
        stored: Transcript = json.loads(data)
        if stored["messages"]:
            return stored
    messages = first_messages(view.system_prompt, view.prompt)
    steps = await records.steps(view.episode, 0, None)
    for step in steps:
        id, function = f"step{step.number}", {"name": step.tool, "arguments": json.dumps(step.arguments)}
        call = {"id": id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": id, "content": step.result})
    tools = list(map(as_function, agent_tools(view)))
    return {"messages": messages, "tools": tools, "replies": [{"time": step.started} for step in steps]}
