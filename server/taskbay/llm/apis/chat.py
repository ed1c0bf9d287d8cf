"""Chat Completions: our own form, so all that is left is to put a stream together, and servers' quirks."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from taskbay.llm import Json
from taskbay.llm.faults import CallError
from taskbay.llm.replies import REASONING_FIELDS
from taskbay.model import as_text

Remedy = Callable[[Json], Json]

PATH = "/chat/completions"
_TOKEN_LISTS = ("token_ids", "response_token_ids")
# Servers repeat these in each delta. All other text comes in pieces.
_WHOLE = {"role", "id", "type", "name", "format", "index"}


def request(chat: Json) -> Json:
    if not chat.get("stream"):
        return _without(chat, "stream_options")
    # Or a stream has no token counts.
    return {**chat, "stream_options": {"include_usage": True}}


def completion(body: Json) -> Json:
    return body


class Events:
    """Only the first choice is put together."""

    def __init__(self) -> None:
        self._top: Json = {}
        self._choice: Json = {"index": 0}
        self._tokens: list[Json] = []
        self._calls: dict[object, Json] = {}
        self._details: list[Json] = []
        self.message: Json = {"role": "assistant", "content": None}
        self.has_choice = False

    def feed(self, event: Json) -> Json | None:
        self._top |= {name: value for name, value in event.items() if value}
        for choice in event.get("choices") or ():
            if not choice.get("index"):
                self._add_choice(choice)
        return event

    def _add_choice(self, choice: Json) -> None:
        self.has_choice = True
        for name, value in choice.items():
            if value is None:
                self._choice.setdefault(name, None)
            elif name == "logprobs":
                self._tokens += value.get("content") or ()
            elif name in _TOKEN_LISTS:
                self._choice[name] = self._choice.get(name) or []
                self._choice[name] += value
            elif name != "delta":
                self._choice[name] = value
        delta = choice.get("delta") or {}
        _extend(self.message, _without(delta, "tool_calls", "reasoning_details"))
        for call in delta.get("tool_calls") or ():
            self._add_call(call)
        for detail in delta.get("reasoning_details") or ():
            last = self._details[-1] if self._details else {}
            is_piece = detail.get("type") in ("reasoning.text", "reasoning.summary")
            if is_piece and all(last.get(name) == detail.get(name) for name in ("type", "index")):
                _extend(last, detail)
            else:
                self._details.append(dict(detail))
                self.message["reasoning_details"] = self._details

    def _add_call(self, delta: Json) -> None:
        call = self._calls.get(delta.get("index"))
        # Gemini gives all calls one index, or none.
        is_another = call and delta.get("id") not in (None, "", call.get("id"))
        if call is None or (is_another and (delta.get("function") or {}).get("name")):
            call = self._calls[delta.get("index")] = {}
            self.message.setdefault("tool_calls", []).append(call)
        _extend(call, _without(delta, "index"))

    def whole(self) -> Json | None:
        return self.so_far() if self._choice.get("finish_reason") else None

    def so_far(self) -> Json:
        choice = {**self._choice, "message": self.message}
        if self._tokens:
            choice["logprobs"] = {"content": self._tokens}
        return {**self._top, "object": "chat.completion", "choices": [choice]}


def _extend(whole: Json, delta: Json) -> None:
    for name, value in delta.items():
        earlier: Any = whole.get(name)
        if isinstance(value, dict):
            whole[name] = earlier if isinstance(earlier, dict) else {}
            _extend(whole[name], value)
        elif name in _WHOLE:
            whole[name] = earlier or value
        elif type(value) in (str, list) and type(earlier) is type(value):
            whole[name] = earlier + value
        elif isinstance(earlier, str | list) and isinstance(
            value, str | list
        ):  # Mistral mixes text and parts.
            whole[name] = _parts(earlier) + _parts(value)
        elif value is not None:
            whole[name] = value


def _parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def _renamed_limit(body: Json) -> Json:
    if "max_tokens" not in body:
        return body
    return {**_without(body, "max_tokens"), "max_completion_tokens": body["max_tokens"]}


def _ids_in_sglext(body: Json) -> Json:
    if not (body.get("stream") and body.get("return_token_ids")):
        return body
    flags = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
    return _without(body, "return_token_ids") | flags


def _logprobs_unstreamed(body: Json) -> Json:
    return _without(body, "stream", "stream_options") if body.get("logprobs") and body.get("tools") else body


def _with_each_reply(change: Remedy) -> Remedy:
    def apply(body: Json) -> Json:
        messages = [change(said) if said.get("role") == "assistant" else said for said in body["messages"]]
        return {**body, "messages": messages}

    return apply


class Quirk(NamedTuple):
    refusal: str
    remedy: Remedy


# What some servers refuse, and how to ask them for the same thing. The first that fits is tried.
QUIRKS = (
    Quirk(
        r"max_completion_tokens|unsupported.*max_tokens|max_tokens.*(unsupported|not supported)",
        _renamed_limit,
    ),
    Quirk(r"return_token_ids.{0,40}stream", _ids_in_sglext),
    Quirk(r"return_token_ids", lambda body: _without(body, "return_token_ids")),
    Quirk(r"logprobs.{0,40}stream", _logprobs_unstreamed),
    Quirk(r"stream_options", lambda body: _without(body, "stream_options")),
    Quirk(
        r"reasoning_content.{0,60}(passed back|missing)|missing.{0,10}reasoning_content",
        _with_each_reply(lambda said: {**said, "reasoning_content": said.get("reasoning_content") or ""}),
    ),
    Quirk(
        r"reasoning(_content|_details)?\b.{0,60}(is unsupported|not permitted)"
        r"|extra_forbidden.{0,80}reasoning\b",
        _with_each_reply(lambda said: _without(said, *REASONING_FIELDS)),
    ),
)


def remedy_for(fault: CallError, body: Json, tried: list[Remedy]) -> Remedy | None:
    if fault.status not in (400, 422, 500):
        return None
    said = as_text(fault.body)
    for refusal, remedy in QUIRKS:
        if remedy not in tried and re.search(refusal, said, re.IGNORECASE) and remedy(body) != body:
            return remedy
    return None
