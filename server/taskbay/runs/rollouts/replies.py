"""A chat completion, read leniently: whatever a model writes, the conversation must be able to go on."""

import json
import re
import time
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from taskbay.model import JsonObject, printable

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
# Several servers refuse a conversation that holds an empty message.
EMPTY = "(no text)"


@dataclass(frozen=True)
class Call:
    id: str
    tool: str
    arguments: JsonObject | None
    """None if they are not a JSON object."""
    written: str


@dataclass(frozen=True)
class Reply:
    text: str
    calls: list[Call]
    message: JsonObject
    """As it goes back to the endpoint, with anything mended that a server would refuse."""
    facts: JsonObject
    """Why it ended, its token counts and, where given, token ids and logprobs."""
    stopped_at: list[str] | None
    """The stop string that ended it, or none. None if the server does not say."""

    def possible_stops(self, requested: object) -> list[str]:
        """The stop strings that the server may have left out at the end of `text`."""
        if self.facts.get("finish_reason") != "stop":
            return []
        if self.stopped_at is not None:
            return self.stopped_at
        given = requested if isinstance(requested, list) else [requested]
        return [stop for stop in given if isinstance(stop, str)]

    @property
    def was_cut(self) -> bool:
        return self.facts.get("finish_reason") == "length"


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class _Function(_Open):
    name: Any = None
    arguments: Any = None


class _ToolCall(_Open):
    id: Any = None
    function: _Function = Field(default_factory=_Function)


class _Message(_Open):
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[_ToolCall] | None = None


class _Logprobs(_Open):
    content: list[dict[str, Any]] | None = None


class _Choice(_Open):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None


class _Usage(_Open):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(_Open):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None


def read_reply(body: str, turn: int) -> Reply | None:
    """None if `body` is not a chat completion."""
    try:
        whole = printable(json.dumps(json.loads(body), ensure_ascii=False))
        completion = _Completion.model_validate(json.loads(whole))
    except (ValueError, RecursionError, ValidationError):
        return None
    choice = completion.choices[0]
    if choice.finish_reason in ("error", "abort"):
        return None
    content = choice.message.content or ""
    if not isinstance(content, str):  # Other kinds of part hold reasoning.
        parts = [part for part in content if part.get("type", "text") in ("text", "output_text")]
        content = "".join(str(part.get("text", "")) for part in parts)
    given = choice.message.tool_calls or []
    ids, calls = [call.id for call in given], []
    for position, call in enumerate(given):
        has_own_id = isinstance(call.id, str) and call.id and ids.count(call.id) == 1
        calls.append(_call(call.id if has_own_id else f"c{turn:04}{position:04}", call))
    extras = choice.message.model_extra or {}
    message: JsonObject = {
        "role": "assistant",
        "content": content,
        **{name: extras[name] for name in REASONING_FIELDS if extras.get(name)},
    }
    if not content.strip():
        message["content"] = None if calls else EMPTY
    if calls:
        message["tool_calls"] = [_echo(call, original) for call, original in zip(calls, given, strict=True)]
    return Reply(content, calls, message, _facts(completion, calls), _stopped_at(choice))


def _stopped_at(choice: _Choice) -> list[str] | None:
    extras = choice.model_extra or {}
    for name in ("stop_reason", "matched_stop"):  # vLLM's, and SGLang's.
        if name in extras:
            return [extras[name]] if isinstance(extras[name], str) else []
    return None


def _call(id: str, call: _ToolCall) -> Call:
    given = call.function.arguments
    if given is None:
        given = ""
    written = given if isinstance(given, str) else json.dumps(given)
    try:
        arguments = from_json(written.strip() or "{}")
        json.dumps(arguments, allow_nan=False)
    except ValueError:
        arguments = None
    return Call(
        id=id,
        tool=str(call.function.name or ""),
        arguments=arguments if isinstance(arguments, dict) else None,
        written=written,
    )


def _echo(call: Call, original: _ToolCall) -> JsonObject:
    name = re.sub(r"[^\w-]", "_", call.tool[:64], flags=re.ASCII) or "_"
    function: JsonObject = {"name": name, "arguments": call.written if call.arguments else "{}"}
    # Gemini wants the signature of its thoughts back.
    signature = {key: value for key, value in (original.model_extra or {}).items() if key == "extra_content"}
    return {"id": call.id, "type": "function", "function": function, **signature}


def _facts(completion: _Completion, calls: list[Call]) -> JsonObject:
    choice, usage = completion.choices[0], completion.usage or _Usage()
    tokens = (choice.logprobs and choice.logprobs.content) or []
    facts = {
        "time": time.time(),
        "finish_reason": choice.finish_reason,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "prompt_token_ids": completion.prompt_token_ids,
        "completion_token_ids": choice.token_ids or _column(tokens, "id", int),
        "logprobs": _column(tokens, "logprob", int | float),
        "top_logprobs": _column(tokens, "top_logprobs", list)
        if any(t.get("top_logprobs") for t in tokens)
        else None,
        "malformed_arguments": {call.id: call.written for call in calls if call.arguments is None} or None,
    }
    return {name: value for name, value in facts.items() if value is not None}


def _column(tokens: list[dict[str, Any]], name: str, kind: Any) -> Any:
    """All or nothing, so that the values stay in line with the tokens."""
    values = [token.get(name) for token in tokens]
    return values if values and all(isinstance(value, kind) for value in values) else None
