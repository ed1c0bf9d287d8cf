"""A chat completion, read leniently: whatever a model writes, the conversation must be able to go on."""

import json
import re
import time
from functools import cached_property
from typing import Any

from pydantic import AliasPath, BaseModel, Field
from pydantic_core import from_json

from taskbay.model import JsonObject, printable
from taskbay.runs.reports.transcripts import without_none

REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
# Several servers refuse a conversation that holds an empty message.
EMPTY = "(no text)"


def _at(key: str, *path: str | int, default: Any = None) -> Any:
    """A field that lies deeper in the JSON."""
    return Field(default, validation_alias=AliasPath(key, *path))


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
    message: dict[str, Any] = _at("choices", 0, "message", default=...)
    content: str | list[dict[str, Any]] | None = _at("choices", 0, "message", "content")
    tool_calls: list[Call] | None = _at("choices", 0, "message", "tool_calls")
    choice: dict[str, Any] = _at("choices", 0)
    finish_reason: str | None = _at("choices", 0, "finish_reason")
    tokens: list[dict[str, Any]] | None = _at("choices", 0, "logprobs", "content")
    token_ids: list[int] | None = _at("choices", 0, "token_ids")
    prompt_token_ids: list[int] | None = None
    prompt_tokens: int | None = _at("usage", "prompt_tokens")
    completion_tokens: int | None = _at("usage", "completion_tokens")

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
        return self.finish_reason == "length"

    def possible_stops(self, requested: object) -> list[str]:
        """The stop strings that the server may have left out at the end of `text`."""
        if self.finish_reason != "stop":
            return []
        # vLLM and SGLang say which one it was, each under its own name.
        stops = self.choice.get("stop_reason", self.choice.get("matched_stop", requested))
        return [stop for stop in (stops if isinstance(stops, list) else [stops]) if isinstance(stop, str)]

    def echo(self) -> JsonObject:
        """The message as it goes back to the endpoint, with nothing in it that a server would refuse."""
        reasoning = {name: self.message[name] for name in REASONING_FIELDS if self.message.get(name)}
        message: JsonObject = {"role": "assistant", "content": self.text, **reasoning}
        if not self.text.strip():
            message["content"] = None if self.calls else EMPTY
        if self.calls:
            message["tool_calls"] = [call.echo() for call in self.calls]
        return message

    def facts(self) -> JsonObject:
        """Why it ended, its token counts and, where given, token ids and logprobs."""
        alternatives = self._column("top_logprobs", list)
        malformed = {call.id: call.written for call in self.calls if call.arguments is None}
        return without_none(
            time=time.time(),
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            prompt_token_ids=self.prompt_token_ids,
            completion_token_ids=self.token_ids or self._column("id", int) or None,
            logprobs=self._column("logprob", int | float) or None,
            top_logprobs=alternatives if any(alternatives) else None,
            malformed_arguments=malformed or None,
        )

    def _column(self, name: str, kind: Any) -> list[Any]:
        """All or nothing, so that the values stay in line with the tokens."""
        values = [token.get(name) for token in self.tokens or ()]
        return values if all(isinstance(value, kind) for value in values) else []


def read_reply(body: str, turn: int) -> Reply | None:
    """None if `body` is not a chat completion. Each call gets an id of its own."""
    try:
        whole = printable(json.dumps(json.loads(body), ensure_ascii=False))
        reply = Reply.model_validate(json.loads(whole))
    except (ValueError, RecursionError):
        return None
    ids = [call.id for call in reply.calls]
    for position, call in enumerate(reply.calls):
        if not (isinstance(call.id, str) and call.id and ids.count(call.id) == 1):
            call.id = f"c{turn:04}{position:04}"
    return None if reply.finish_reason in ("error", "abort") else reply
