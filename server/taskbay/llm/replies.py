"""A chat completion, read leniently: whatever a model writes, the conversation must be able to go on."""

import json
import re
import time
from functools import cached_property
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field
from pydantic_core import from_json

from taskbay.llm import Json
from taskbay.model import JsonObject, as_text, printable

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
# Several servers refuse a conversation that holds an empty message.
EMPTY = "(no text)"


def _at(key: str, *path: str | int, default: Any = None) -> Any:
    """A field that lies deeper in the JSON."""
    return Field(default, validation_alias=AliasPath(key, *path))


def _at_any(*paths: tuple[Any, ...]) -> Any:
    """A field that servers put in different places."""
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*path) for path in paths)))


def without_none(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Call(BaseModel, defer_build=True):
    """A tool call. Any of its parts may be missing, or of the wrong type."""

    id: Any = None
    name: Any = _at("function", "name")
    given: Any = _at("function", "arguments")
    extra_content: Any = None
    """The signature of Gemini's thoughts, which it wants back."""

    @property
    def tool(self) -> str:
        return str(self.name or "")

    @property
    def written(self) -> str:
        if self.given is None:
            return ""
        return self.given if isinstance(self.given, str) else json.dumps(self.given)

    @cached_property
    def arguments(self) -> JsonObject | None:
        """None if they are not a JSON object."""
        try:
            arguments = from_json(self.written.strip() or "{}")
            json.dumps(arguments, allow_nan=False)
        except ValueError:
            return None
        return arguments if isinstance(arguments, dict) else None

    def echo(self) -> JsonObject:
        name = re.sub(r"[^\w-]", "_", self.tool[:64], flags=re.ASCII) or "_"
        function: JsonObject = {"name": name, "arguments": self.written if self.arguments else "{}"}
        return without_none(id=self.id, type="function", function=function, extra_content=self.extra_content)


class Reply(BaseModel, defer_build=True):
    completion: Any = None
    """The whole chat completion."""
    model: Any = None
    seconds: float | None = None
    cost: float | None = None
    """In US dollars. None if the model has no price, or the endpoint counted no tokens."""
    message: dict[str, Any] = _at("choices", 0, "message", default=...)
    content: str | list[dict[str, Any]] | None = _at("choices", 0, "message", "content")
    tool_calls: list[Call] | None = _at("choices", 0, "message", "tool_calls")
    choice: dict[str, Any] = _at("choices", 0)
    finish_reason: str | None = _at("choices", 0, "finish_reason")
    tokens: list[dict[str, Any]] | None = _at("choices", 0, "logprobs", "content")
    token_ids: list[int] | None = _at_any(
        ("choices", 0, "token_ids"), ("choices", 0, "response_token_ids"), ("sglext", "output_ids", 0)
    )
    prompt_token_ids: list[int] | None = _at_any(
        ("prompt_token_ids",), ("choices", 0, "prompt_token_ids"), ("sglext", "input_ids")
    )
    prompt_tokens: int | None = _at("usage", "prompt_tokens")
    """With those that were read from a cache, or written to one."""
    completion_tokens: int | None = _at("usage", "completion_tokens")
    generated_tokens: Any = _at("timings", "predicted_n")
    total_tokens: int | None = _at("usage", "total_tokens")
    cached_tokens: int | None = _at_any(
        ("usage", "prompt_tokens_details", "cached_tokens"),
        ("usage", "prompt_cache_hit_tokens"),
        ("usage", "cached_tokens"),
    )
    cache_write_tokens: int | None = _at("usage", "prompt_tokens_details", "cache_write_tokens")

    @property
    def text(self) -> str:
        content = self.content or ""
        if isinstance(content, str):
            return content
        # Other kinds of part hold reasoning.
        parts = [part for part in content if part.get("type", "text") in ("text", "as_text")]
        return "".join(str(part.get("text", "")) for part in parts)

    @property
    def calls(self) -> list[Call]:
        return self.tool_calls or []

    @property
    def was_cut(self) -> bool:
        return self.finish_reason in ("length", "model_length", "model_context_window_exceeded")

    def possible_stops(self, requested: object) -> list[str]:
        """The stop strings that the server may have left out at the end of `text`."""
        if self.finish_reason != "stop":
            return []
        # vLLM and SGLang say which one it was, each under its own name.
        choice = self.completion["choices"][0]
        stops = choice.get("stop_reason", choice.get("matched_stop", requested))
        return [stop for stop in (stops if isinstance(stops, list) else [stops]) if isinstance(stop, str)]

    def echo(self) -> JsonObject:
        """The message as it goes back to the endpoint, with nothing in it that a server would refuse."""
        # DeepSeek wants even empty reasoning back.
        reasoning = without_none(**{name: self.message.get(name) for name in REASONING_FIELDS})
        message: JsonObject = {"role": "assistant", "content": self.text, **reasoning}
        if not self.text.strip():
            message["content"] = None if self.calls else EMPTY
        if self.calls:
            message["tool_calls"] = [call.echo() for call in self.calls]
        return message

    def facts(self) -> JsonObject:
        """Why it ended, its token counts and time and, where known, its cost, token ids and logprobs."""
        alternatives = self._column("top_logprobs", list)
        malformed = {call.id: call.written for call in self.calls if call.arguments is None}
        return without_none(
            time=time.time(),
            model=self.model,
            seconds=self.seconds,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            cached_tokens=self.cached_tokens,
            cost=self.cost,
            prompt_token_ids=self.prompt_token_ids,
            completion_token_ids=self.token_ids or self._column("id", int) or None,
            logprobs=self._column("logprob", int | float) or None,
            top_logprobs=alternatives if any(alternatives) else None,
            malformed_arguments=malformed or None,
        )

    def _column(self, name: str, kind: Any) -> list[Any]:
        """All or nothing, so that the values stay in line with the tokens."""
        values = [token.get(name) for token in self.tokens or ()]
        # llama.cpp lists no token that ends inside a character, and none of a stop string.
        if self.generated_tokens not in (None, len(values)):
            return []
        return values if all(isinstance(value, kind) for value in values) else []


def load_json(data: bytes | str) -> Any:
    """With no lone surrogate in it, so that it is fit to store. None if `data` is not JSON."""
    try:
        return from_json(data)
    except (ValueError, TypeError):
        text = data if isinstance(data, str) else as_text(data)
    try:
        return json.loads(printable(json.dumps(json.loads(text), ensure_ascii=False)))
    except (ValueError, RecursionError):
        return None


def read_reply(completion: Json, turn: int = 0) -> Reply:
    """Each call gets an id of its own. Raises `ValueError` for what is not a chat completion."""
    given = _without_nulls(completion)
    if isinstance(choices := given.get("choices"), list):
        given["choices"] = list(map(_without_nulls, choices[:1]))
    reply = Reply.model_validate({**given, "completion": completion, "seconds": None, "cost": None})
    ids = [call.id for call in reply.calls]
    for position, call in enumerate(reply.calls):
        if not (isinstance(call.id, str) and call.id and ids.count(call.id) == 1):
            call.id = f"c{turn:04}{position:04}"
    return reply


def _without_nulls(fields: Any) -> Any:
    """A null in one of a field's places must not hide its value in another."""
    return without_none(**fields) if isinstance(fields, dict) else fields
