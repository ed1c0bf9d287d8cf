"""One episode as plain data, whoever played it: the row of its outcome, and its chat messages."""

import json
from typing import Any

from taskbay.episodes.records import Records
from taskbay.episodes.tools import agent_tools
from taskbay.episodes.views import EpisodeSummary, EpisodeView
from taskbay.model import JsonObject, ToolSpec

TRANSCRIPT = "transcript.json"
Transcript = dict[str, list[dict[str, Any]]]
"""`messages` and `tools` in OpenAI's form, and under `replies` the facts of each assistant message."""


def result_row(episode: EpisodeSummary) -> JsonObject:
    """What `taskbay grade` prints, and what tells this episode from the task's others."""
    return {
        "task": episode.task,
        "reward": episode.reward,
        "reason": episode.reason,
        "info": full_info(episode),
        "sample": episode.sample,
        "episode": episode.episode,
        "run": episode.run,
        "steps": episode.step_count,
        **{name: episode.notes.get(name) for name in ("prompt_tokens", "completion_tokens", "exposed")},
    }


def full_info(episode: EpisodeSummary) -> JsonObject:
    """The grader's `info` and, under the text protocol, what only the harness can count."""
    if "env_rounds" not in episode.notes:
        return episode.info
    return {**episode.info, "env_rounds": episode.notes["env_rounds"], "final_reward": episode.reward}


def without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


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
