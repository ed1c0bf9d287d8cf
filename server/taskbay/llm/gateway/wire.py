"""What the three APIs share on the agent's side: JSON, events, and a reply that is written block by block."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json, to_json

from taskbay.llm import Json
from taskbay.model import printable

OVERFLOW = "context_length_exceeded"


class AgentError(Exception):
    """An error for the agent. `code` is OpenAI's name for its kind."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(printable(message))
        self.status, self.code = status, code
        self.may_pass = status == 429 or status >= 500


def read_object(data: bytes | str) -> Json | None:
    """None if `data` is not a JSON object."""
    try:
        found = from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError:
        try:  # JavaScript cuts a long text between the halves of a character.
            mended = printable(json.dumps(json.loads(data), ensure_ascii=False))
            found = from_json(mended, allow_inf_nan=False)
        except (ValueError, RecursionError):
            return None
    return found if isinstance(found, dict) else None


def event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind, **fields}))


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def picked(body: Json, *names: str) -> Json:
    return {name: body[name] for name in names if body.get(name) is not None}


def chat_content(parts: list[Json]) -> str | list[Json]:
    """Plain text where that will do, since many chat templates take nothing else."""
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join([part["text"] for part in parts])
    return parts


class History:
    """Builds Chat messages in the order that strict servers and templates insist on."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._user_parts: list[Json] = []
        """Held back, since nothing may come between calls and their results."""

    def system(self, text: str) -> None:
        """Templates allow one system message, at the start. A later one is the user's."""
        if not text:
            return
        if not (self._messages or self._user_parts):
            self._messages.append({"role": "system", "content": text})
        elif not self._user_parts and self._messages[-1]["role"] == "system":
            self._messages[-1]["content"] += "\n\n" + text
        else:
            self.user([{"type": "text", "text": text}])

    def user(self, parts: list[Json]) -> None:
        self._user_parts += parts

    def result(self, call_id: str, parts: list[Json]) -> None:
        """A tool's message holds only text, so its images follow as the user's."""
        texts = [part["text"] for part in parts if part["type"] == "text"]
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": "\n\n".join(texts)})
        self.user([part for part in parts if part["type"] != "text"])

    def assistant(self, field: Literal["content", "reasoning_content"], text: str) -> None:
        if text:
            message = self._open_assistant()
            message[field] = (message.get(field) or "") + text

    def call(self, id: str, name: str, arguments: str) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._open_assistant().setdefault("tool_calls", []).append(call)

    def messages(self) -> list[Json]:
        if self._user_parts:
            self._messages.append({"role": "user", "content": chat_content(self._user_parts)})
            self._user_parts = []
        return self._messages

    def _open_assistant(self) -> Json:
        messages = self.messages()
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]


@dataclass(eq=False)
class Block:
    """One piece of a reply. The `text` of a call is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    text: str = ""
    name: str = ""
    id: str = ""


@dataclass(frozen=True)
class Ending:
    finish_reason: str | None
    prompt_tokens: int
    """With the cached ones."""
    cached_tokens: int
    completion_tokens: int
    logprobs: Json | None = None


@dataclass
class Writer(ABC):
    """Turns Chat deltas into the events of an API, and then gives the whole reply in that API.

    A block closes before the next opens. Calls whose pieces arrive mixed are held back until the end.
    """

    request: Json
    model: str
    unique_id: Callable[[object], str]
    """What the agent is told in place of a call's id."""
    blocks: list[Block] = field(default_factory=list, init=False)
    calls: list[Block] = field(default_factory=list, init=False)
    _by_index: dict[object, tuple[object, Block]] = field(default_factory=dict, init=False)
    """The newest call of each index in the stream, with the id that the endpoint gave it."""
    _open: Block | None = field(default=None, init=False)
    _has_begun: bool = field(default=False, init=False)

    def feed(self, delta: Json) -> bytes:
        written = self._begin_once()
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            written += self._add_text("reasoning", reasoning)
        if text := delta.get("content") or delta.get("refusal"):
            written += self._add_text("text", text)
        for piece in delta.get("tool_calls") or ():
            written += self._add_to_call(piece)
        return written

    def finish(self, ending: Ending) -> bytes:
        written = self._begin_once()
        for call in self._waiting():
            written += self._switch_to(call)
        return written + self._switch_to(None) + self.ended(ending)

    def _begin_once(self) -> bytes:
        had_begun, self._has_begun = self._has_begun, True
        return b"" if had_begun else self.begun()

    def _add_text(self, kind: Literal["reasoning", "text"], piece: object) -> bytes:
        if isinstance(piece, list):  # Mistral's content comes in parts.
            piece = "".join(part.get("text", "") for part in piece)
        if not piece:
            return b""
        if self._open and self._open.kind == kind:
            self._open.text += str(piece)
            return self.grown(self._open, str(piece))
        if self._is_within_call():
            return b""  # Such as a newline between the pieces of a call. The recording has it.
        return self._switch_to(Block(kind, str(piece)))

    def _add_to_call(self, piece: Json) -> bytes:
        function, index, id = piece.get("function") or {}, piece.get("index"), piece.get("id")
        known_id, call = self._by_index.get(index, (None, None))
        if call is None or (id and id != known_id and function.get("name")):  # Gemini's all have one index.
            call = Block("call", id=self.unique_id(id))
            self._by_index[index] = id, call
            self.calls.append(call)
        arguments = function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = to_json(arguments).decode()
        call.name = call.name or str(function.get("name") or "")
        call.text += arguments
        if call is self._open:
            return self.grown(call, arguments) if arguments else b""
        if call.name and arguments and self._waiting()[:1] == [call] and not self._is_within_call():
            return self._switch_to(call)
        return b""

    def _waiting(self) -> list[Block]:
        return [call for call in self.calls if call not in self.blocks]

    def _is_within_call(self) -> bool:
        return bool(self._open and self._open.kind == "call" and read_object(self._open.text) is None)

    def _switch_to(self, block: Block | None) -> bytes:
        written = self.closed(self._open) if self._open else b""
        self._open = block
        if block:
            self.blocks.append(block)
            block.text = block.text or "{}"  # A call with no arguments.
            written += self.opened(block) + self.grown(block, block.text)
        return written

    @abstractmethod
    def begun(self) -> bytes: ...

    @abstractmethod
    def opened(self, block: Block) -> bytes:
        """`block` is the last of `blocks`, here and in the next two."""

    @abstractmethod
    def grown(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def closed(self, block: Block) -> bytes: ...

    @abstractmethod
    def ended(self, ending: Ending) -> bytes: ...

    @abstractmethod
    def whole(self, ending: Ending) -> Json:
        """After `finish`."""

    @abstractmethod
    def failed(self, error: AgentError) -> bytes:
        """Ends a stream that has begun."""


@dataclass(frozen=True)
class Dialect:
    """One API, as agents speak it."""

    name: str
    screen: Callable[[Json], Json]
    to_chat: Callable[[Json], Json]
    writer: type[Writer]
    error: Callable[[AgentError], Json]
    overflow_words: tuple[bytes, ...]
    """By one of these in an error, its agents know that the context is full."""
