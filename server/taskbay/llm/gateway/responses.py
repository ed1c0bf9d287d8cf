"""Responses, as an agent speaks it.

Chat has only plain functions. So a namespace becomes a prefix of its tools' names, and a custom tool, whose
input is free text, becomes a function with one argument.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from pydantic_core import to_json

from taskbay.llm import Json
from taskbay.llm.gateway.chat import error_body
from taskbay.llm.gateway.screening import screen_responses
from taskbay.llm.gateway.wire import (
    OVERFLOW,
    AgentError,
    Block,
    Dialect,
    Ending,
    History,
    Writer,
    event,
    new_id,
    picked,
    read_object,
)
from taskbay.model import digest

_MAX_NAME = 64
_SEARCH = "tool_search"
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


def to_chat(body: Json) -> Json:
    history = History()
    history.system(body.get("instructions", ""))
    for item in _items(body):
        _add_item(history, item)
    request = {"messages": history.messages(), **picked(body, "temperature", "top_p")}
    if "max_output_tokens" in body:
        request["max_tokens"] = body["max_output_tokens"]
    if effort := body.get("reasoning", {}).get("effort"):
        request["reasoning_effort"] = effort
    if tools := _tools(body):
        request["tools"] = [_function(name, tool) for name, tool in tools.items()]
        request |= picked(body, "parallel_tool_calls", "tool_choice")
        if isinstance(choice := body.get("tool_choice"), dict):
            request["tool_choice"] = choice.get("mode") or {
                "type": "function",
                "function": {"name": _flat(choice)},
            }
    match body.get("text", {}).get("format"):
        case {"type": "json_schema", **schema}:
            request["response_format"] = {"type": "json_schema", "json_schema": schema}
        case {"type": "json_object"}:
            request["response_format"] = {"type": "json_object"}
    return request


def _items(body: Json) -> list[Json]:
    given = body["input"]
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _add_item(history: History, item: Json) -> None:
    match item.get("type") or "message":
        case "message" if item["role"] == "user":
            history.user(_parts(item["content"]))
        case "message" if item["role"] == "assistant":
            history.assistant("content", _text(_parts(item["content"]), ""))
        case "message" if item["role"] in ("system", "developer"):
            history.system(_text(_parts(item["content"])))
        case "message":
            raise AgentError(f"{item['role']!r} is no role of a message")
        case "reasoning":
            history.assistant("reasoning_content", _text(item.get("content") or item.get("summary") or []))
        case "function_call":
            history.call(item["call_id"], _flat(item), item["arguments"])
        case "custom_tool_call":
            history.call(item["call_id"], _flat(item), to_json({"input": item["input"]}).decode())
        case "tool_search_call":
            history.call(item["call_id"], _SEARCH, to_json(item["arguments"]).decode())
        case "function_call_output" | "custom_tool_call_output":
            history.result(item["call_id"], _parts(item["output"]))
        case "tool_search_output":
            names = ", ".join(map(_flat, _unnested(item["tools"])))
            history.result(item["call_id"], _parts(f"Tools found: {names or 'none'}"))


def _parts(content: str | list[Json]) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(map(_part, content))


def _part(part: Json) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    if part["type"] == "input_file":
        return {"type": "file", "file": picked(part, "filename", "file_data")}
    return {"type": "text", "text": part["refusal" if part["type"] == "refusal" else "text"]}


def _text(parts: list[Json], between: str = "\n\n") -> str:
    return between.join([part["text"] for part in parts])


def _tools(body: Json) -> dict[str, Json]:
    """By their names in Chat. Items of the input may add some."""
    listed = [*body.get("tools", ())]
    for item in _items(body):
        if item.get("type") in ("additional_tools", "tool_search_output"):
            listed += item["tools"]
    return {_flat(tool): tool for tool in _unnested(listed)}


def _unnested(tools: list[Json]) -> Iterator[Json]:
    for tool in tools:
        if tool["type"] == "namespace":
            yield from ({**inner, "namespace": tool["name"]} for inner in tool["tools"])
        else:
            yield {**tool, "name": _SEARCH} if tool["type"] == _SEARCH else tool


def _flat(tool: Json) -> str:
    """The name in Chat of a tool, or of a call's. `functions` is the namespace of those that have none."""
    name: str = tool["name"]
    if tool.get("namespace") not in (None, "", "functions"):
        name = f"{tool['namespace'].removesuffix('__')}__{name}"
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}_{digest(name)[:8]}"


def _function(name: str, tool: Json) -> Json:
    function = {"name": name, **picked(tool, "description", "parameters")}
    if tool.get("strict"):
        function["strict"] = True
    if tool["type"] == "custom":
        about = "The tool's whole input, as plain text."
        if (grammar := tool.get("format") or {}).get("type") == "grammar":
            about += f" It follows this {grammar['syntax']} grammar:\n{grammar['definition']}"
        properties = {"input": {"type": "string", "description": about}}
        function["parameters"] = {"type": "object", "properties": properties, "required": ["input"]}
    return {"type": "function", "function": function}


@dataclass
class ResponsesWriter(Writer):
    id: str = field(default_factory=lambda: new_id(""))
    created: int = field(default_factory=lambda: int(time.time()))
    _output: list[Json] = field(default_factory=list, init=False)
    _events: int = field(default=0, init=False)

    @cached_property
    def _known(self) -> dict[str, Json]:
        return _tools(self.request)

    def begun(self) -> bytes:
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def opened(self, block: Block) -> bytes:
        item = self._item(Block(block.kind, "", block.name, block.id), "in_progress")
        written = self._event("output_item.added", output_index=len(self._output), item=item)
        if block.kind == "text":
            written += self._of_item("content_part.added", content_index=0, part=_output_text(""))
        elif block.kind == "reasoning":
            written += self._of_item("reasoning_summary_part.added", summary_index=0, part=_summary(""))
        return written

    def grown(self, block: Block, piece: str) -> bytes:
        if block.kind == "text":
            return self._of_item("output_text.delta", content_index=0, delta=piece, logprobs=[])
        if block.kind == "reasoning":
            return self._of_item("reasoning_summary_text.delta", summary_index=0, delta=piece)
        if self._tool(block)["type"] == "function":
            return self._of_item("function_call_arguments.delta", delta=piece)
        return b""  # Its input is known only once the JSON around it is whole.

    def closed(self, block: Block) -> bytes:
        item, text, written = self._item(block, "completed"), block.text, b""
        if block.kind == "text":
            written += self._of_item("output_text.done", content_index=0, text=text, logprobs=[])
            written += self._of_item("content_part.done", content_index=0, part=_output_text(text))
        elif block.kind == "reasoning":
            written += self._of_item("reasoning_summary_text.done", summary_index=0, text=text)
            written += self._of_item("reasoning_summary_part.done", summary_index=0, part=_summary(text))
        elif item["type"] == "function_call":
            written += self._of_item("function_call_arguments.done", name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            written += self._of_item("custom_tool_call_input.delta", delta=item["input"])
            written += self._of_item("custom_tool_call_input.done", input=item["input"])
        written += self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        return written

    def ended(self, ending: Ending) -> bytes:
        response = self.whole(ending)
        return self._event(response["status"], response=response)

    def whole(self, ending: Ending) -> Json:
        usage = {
            "input_tokens": ending.prompt_tokens,
            "input_tokens_details": {"cached_tokens": ending.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": ending.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": ending.prompt_tokens + ending.completion_tokens,
        }
        if reason := _INCOMPLETE.get(ending.finish_reason or ""):
            return self._response("incomplete", usage=usage, incomplete_details={"reason": reason})
        return self._response("completed", usage=usage)

    def failed(self, error: AgentError) -> bytes:
        """Codex reads the second event, and OpenAI's SDKs the first."""
        told = error_body(error)["error"]
        brief = {"code": error.code or "server_error", "message": told["message"]}
        written = event("error", sequence_number=self._events, error=told, param=None, **brief)
        self._events += 1
        return written + self._event("failed", response=self._response("failed", error=brief))

    def _item(self, block: Block, status: str) -> Json:
        id, text = self._item_id(), block.text
        if block.kind == "reasoning":
            return {"id": id, "type": "reasoning", "summary": [_summary(text)] if text else []}
        if block.kind == "text":
            content = [_output_text(text)] if text else []
            return {"id": id, "type": "message", "role": "assistant", "status": status, "content": content}
        tool, call = self._tool(block), {"id": id, "call_id": block.id, "status": status}
        if tool["type"] == _SEARCH:
            arguments = read_object(text) or {}
            return {**call, "type": "tool_search_call", "execution": "client", "arguments": arguments}
        call |= picked(tool, "name", "namespace")
        if tool["type"] == "custom":
            given = (read_object(text) or {}).get("input")
            return {**call, "type": "custom_tool_call", "input": given if isinstance(given, str) else text}
        return {**call, "type": "function_call", "arguments": text}

    def _tool(self, call: Block) -> Json:
        return self._known.get(call.name) or {"type": "function", "name": call.name}

    def _item_id(self) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[self.blocks[-1].kind]
        return f"{prefix}_{self.id}{len(self._output):02}"

    def _response(self, status: str, **fields: object) -> Json:
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": self.created, "status": status}
        asked = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return {**head, "model": self.model, "output": self._output, "error": None, **asked, **fields}

    def _of_item(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, item_id=self._item_id(), output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._events += 1
        return event(f"response.{kind}", sequence_number=self._events - 1, **fields)


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}


RESPONSES = Dialect("responses", screen_responses, to_chat, ResponsesWriter, error_body, (OVERFLOW.encode(),))
