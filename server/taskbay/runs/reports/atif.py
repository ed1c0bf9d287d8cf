"""An episode in ATIF, Harbor's format for trajectories."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version

from taskbay.episodes.views import EpisodeView
from taskbay.llm.recording import TOKEN_COUNTS, Json, ModelCall
from taskbay.llm.replies import without_none
from taskbay.runs.reports.conversations import Conversation, text_of
from taskbay.runs.reports.transcripts import all_facts, result_row

ATIF_VERSION = "ATIF-v1.8"
_METRICS = (*TOKEN_COUNTS, "prompt_token_ids", "completion_token_ids", "logprobs")


def trajectory(view: EpisodeView, conversations: Sequence[Conversation]) -> Json:
    """The first conversation gives the steps, and each other one an embedded trajectory."""
    main, *others = (_conversation(view, conversation) for conversation in conversations)
    sides = [{**other, "trajectory_id": f"{view.episode}.{n}"} for n, other in enumerate(others, 1)]
    totals = without_none(
        **{f"total_{name}": view.notes.get(name) for name in TOKEN_COUNTS},
        total_cost_usd=view.notes.get("cost"),
        total_steps=len(main["steps"]),
    )
    return without_none(
        **main, subagent_trajectories=sides or None, final_metrics=totals, extra=result_row(view)
    )


def _conversation(view: EpisodeView, conversation: Conversation) -> Json:
    player, is_model = view.notes.get("agent"), view.notes.get("protocol") in ("tools", "text")
    models = (call.facts.get("model") for call in conversation.calls.values())
    steps = _steps(conversation, is_text=view.notes.get("protocol") == "text")
    return {
        "schema_version": ATIF_VERSION,
        "session_id": view.episode,
        "agent": without_none(
            name="taskbay" if is_model else player or "unknown",
            version=version("taskbay") if is_model else "unknown",
            model_name=player if is_model else next(models, None),
            tool_definitions=conversation.tools or None,
        ),
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
    }


def _steps(conversation: Conversation, *, is_text: bool) -> list[Json]:
    steps: list[Json] = []
    asked_in: dict[str, Json] = {}
    for place, message in enumerate(conversation.messages):
        role, content = message["role"], text_of(message.get("content"))
        if role == "assistant":
            steps.append(step := _agent_step(message, conversation.calls.get(place)))
            asked_in |= {call["tool_call_id"]: step for call in step.get("tool_calls", ())}
        elif role == "tool" and (id := message.get("tool_call_id")) in asked_in:
            _observe(asked_in[id], {"source_call_id": id, "content": content})
        elif is_text and steps and steps[-1]["source"] == "agent":
            _observe(steps[-1], {"content": content})
        else:
            source = "system" if role in ("system", "developer") else "user"
            steps.append({"source": source, "message": content})
    return steps


def _observe(step: Json, result: Json) -> None:
    step.setdefault("observation", {"results": []})["results"].append(result)


def _agent_step(message: Json, call: ModelCall | None) -> Json:
    facts = all_facts(call) if call else {}
    time, cost = facts.pop("time", None), facts.pop("cost", None)
    metrics = without_none(**{name: facts.pop(name, None) for name in _METRICS}, cost_usd=cost)
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return without_none(
        source="agent",
        timestamp=None if time is None else datetime.fromtimestamp(time, UTC).isoformat(),
        model_name=facts.pop("model", None),
        message=text_of(message.get("content")),
        reasoning_content=reasoning if isinstance(reasoning, str) else None,
        tool_calls=list(map(_tool_call, message.get("tool_calls") or ())) or None,
        metrics=metrics or None,
        is_copied_context=None if call else True,
        extra=facts or None,
    )


def _tool_call(call: Json) -> Json:
    """ATIF's arguments are an object, so whatever else a model wrote goes under `raw`."""
    function = call.get("function", {})
    written = function.get("arguments") or "{}"
    try:
        arguments = json.loads(written) if isinstance(written, str) else written
    except (ValueError, RecursionError):
        arguments = None
    return {
        "tool_call_id": str(call.get("id")),
        "function_name": str(function.get("name")),
        "arguments": arguments if isinstance(arguments, dict) else {"raw": written},
    }
