"""One module for each API that an endpoint may speak. Each meets `Dialect`, with chat form on our side."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from taskbay.llm import Json


class Events(Protocol):
    """Reads one stream."""

    def feed(self, event: Json) -> Json | None:
        """The chat chunk that the event amounts to, if any."""

    def whole(self) -> Json | None:
        """The body that an unstreamed call would have got. None if the stream has not reached its end."""


class Dialect(Protocol):
    PATH: str

    @property
    def Events(self) -> Callable[[], Events]: ...

    def request(self, chat: Json) -> Json:
        """Fields that it does not know are passed on as they are."""

    def completion(self, body: Json) -> Json:
        """A reply's body as a chat completion."""


def text_of(content: Any) -> str:
    """The text of a chat message's content."""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def chunk_of(**delta: Any) -> Json:
    return {
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": delta, "finish_reason": None}],
    }


def call_chunk(index: int, arguments: str, id: Any = None, name: Any = None) -> Json:
    """With a name it opens a tool call. Without one it goes on with the arguments."""
    if name is None:
        return chunk_of(tool_calls=[{"index": index, "function": {"arguments": arguments}}])
    function = {"name": name, "arguments": arguments}
    return chunk_of(tool_calls=[{"index": index, "id": id, "type": "function", "function": function}])


class Draft:
    """Builds a chat message of another API's parts.

    Those APIs want their reasoning back untouched, and in its place among the text and the calls. So that
    layout travels in the message's `reasoning_details`, and `laid_out` reads it.
    """

    def __init__(self, api: str) -> None:
        self._api = api
        self._layout: list[Json] = []
        self._text = self._reasoning = ""
        self.calls: list[Json] = []

    def add_reasoning(self, part: Json, readable: str) -> None:
        self._layout.append({"reasoning": part})
        self._reasoning += readable

    def add_text(self, text: str, **kept: Any) -> None:
        self._layout.append({"characters": len(text), "kept": kept})
        self._text += text

    def add_call(self, call_id: Any, name: Any, arguments: Any, /, **kept: Any) -> None:
        self._layout.append({"kept": kept})
        self.calls.append(
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        )

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": self._text or None}
        if self.calls:
            message["tool_calls"] = self.calls
        if self._reasoning:
            message["reasoning_content"] = self._reasoning
        if any("reasoning" in entry or "phase" in entry["kept"] for entry in self._layout):
            message["reasoning_details"] = [{"type": f"{self._api}.layout", "layout": self._layout}]
        return message


def laid_out(message: Json, api: str) -> Iterator[tuple[str, Any, Json]]:
    """An assistant message's parts in order: the kind (reasoning, text or call), the part, what was kept."""
    details = [
        entry for entry in message.get("reasoning_details") or () if entry.get("type") == f"{api}.layout"
    ]
    text, calls = text_of(message.get("content")), list(message.get("tool_calls") or ())
    layout: list[Json] = details[0]["layout"] if details else [{"characters": len(text), "kept": {}}]
    texts_left = sum("characters" in entry for entry in layout)
    for entry in layout:
        if "reasoning" in entry:
            yield "reasoning", entry["reasoning"], {}
        elif "characters" in entry:
            texts_left -= 1
            end = entry["characters"] if texts_left else len(text)
            if text[:end].strip():
                yield "text", text[:end], entry["kept"]
            text = text[end:]
        elif calls:
            yield "call", calls.pop(0), entry["kept"]
    if text.strip():
        yield "text", text, {}
    for call in calls:
        yield "call", call, {}
