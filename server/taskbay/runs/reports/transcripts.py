"""One episode as plain data, whoever played it: the row of its outcome, and its chat messages."""

import json
from typing import Any

from taskbay.episodes.records import Records
from taskbay.episodes.tools import agent_tools
from taskbay.episodes.views import EpisodeSummary, EpisodeView
from taskbay.llm.recording import TOKEN_COUNTS, ModelCall
from taskbay.llm.recording import TRANSCRIPT as TRANSCRIPT
from taskbay.llm.replies import without_none
from taskbay.model import JsonObject, ToolSpec
from taskbay.runs.reports.conversations import Conversation, conversations


def result_row(episode: EpisodeSummary) -> JsonObject:
    """What `taskbay grade` prints, and what tells this episode from the task's others."""
    usage = episode.info.get("judge_usage")
    judge = usage if isinstance(usage, dict) else {}
    return {
        "task": episode.task,
        "reward": episode.reward,
        "reason": episode.reason,
        "info": full_info(episode),
        "sample": episode.sample,
        "step": episode.notes.get("step"),
        "episode": episode.episode,
        "run": episode.run,
        "steps": episode.step_count,
        **{name: episode.notes.get(name) for name in (*TOKEN_COUNTS, "cost", "unpriced_calls", "exposed")},
        **{f"judge_{name}": judge.get(name) for name in (*TOKEN_COUNTS, "cost")},
    }


def full_info(episode: EpisodeSummary) -> JsonObject:
    """The grader's `info` and, under the text protocol, what only the harness can count."""
    if "env_rounds" not in episode.notes:
        return episode.info
    return {**episode.info, "env_rounds": episode.notes["env_rounds"], "final_reward": episode.reward}


def first_messages(system: str | None, prompt: str) -> list[dict[str, Any]]:
    user = {"role": "user", "content": prompt}
    return [{"role": "system", "content": system}, user] if system else [user]


def as_function(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


async def load_conversations(records: Records, view: EpisodeView) -> list[Conversation]:
    """The main one first. Of an agent whose model was not recorded, its tool calls, one to a message."""
    if recorded := conversations(await records.model_calls(view.episode)):
        return recorded
    messages, calls = first_messages(view.system_prompt, view.prompt), {}
    for step in await records.steps(view.episode, 0, None):
        id, function = f"step{step.number}", {"name": step.tool, "arguments": json.dumps(step.arguments)}
        call = {"id": id, "type": "function", "function": function}
        reply = {"role": "assistant", "content": None, "tool_calls": [call]}
        calls[len(messages)] = ModelCall([], [], reply, {"time": step.started})
        messages += [reply, {"role": "tool", "tool_call_id": id, "content": step.result}]
    return [Conversation(messages, list(map(as_function, agent_tools(view))), calls)]


def all_facts(call: ModelCall) -> dict[str, Any]:
    return without_none(**call.facts, prompt_token_ids=call.prompt_token_ids() or None)


def as_transcript(conversation: Conversation) -> dict[str, Any]:
    """`messages` and `tools` in OpenAI's form, and under `replies` the facts of each assistant message."""
    replies = [
        all_facts(conversation.calls[place]) if place in conversation.calls else {}
        for place, message in enumerate(conversation.messages)
        if message["role"] == "assistant"
    ]
    return {"messages": conversation.messages, "tools": conversation.tools, "replies": replies}


async def load_transcript(records: Records, view: EpisodeView) -> dict[str, Any]:
    """The main conversation and, under `side_conversations`, any others."""
    main, *others = map(as_transcript, await load_conversations(records, view))
    return {**main, "side_conversations": others} if others else main
