"""Anthropic Messages, as an agent speaks it."""

from dataclasses import dataclass, field

from pydantic_core import to_json

from taskbay.llm import Json
from taskbay.llm.gateway.screening import screen_messages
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

# Agents keep only the thinking that has one. What the endpoint really signed, `Replies` remembers.
_SIGNATURE = "taskbay"
# Claude Code's first system block is for Anthropic's accounts. It changes, and would break each prefix.
_BILLING_NOTE = "x-anthropic-billing-header:"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def to_chat(body: Json) -> Json:
    """`thinking` and `effort` are left out: agents send them unasked, and most endpoints refuse the like."""
    history = History()
    for block in _blocks(body.get("system")):
        if not block["text"].startswith(_BILLING_NOTE):
            history.system(block["text"])
    for message in body["messages"]:
        _add_message(history, message["role"], _blocks(message["content"]))
    request = {"messages": history.messages(), **picked(body, "max_tokens", "temperature", "top_p", "top_k")}
    if body.get("stop_sequences"):
        request["stop"] = body["stop_sequences"]
    if tools := _tools(body):
        request["tools"] = list(map(_function, tools))
        request |= _tool_choice(body.get("tool_choice"))
    if wanted := body.get("output_config", {}).get("format") or body.get("output_format"):
        schema = {"name": "output", "schema": wanted["schema"]}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
    return request


def asks_for_thinking(body: Json) -> bool:
    is_on = body.get("thinking", {}).get("type") not in (None, "disabled")
    return is_on or "effort" in body.get("output_config", {})


def _tools(body: Json) -> list[Json]:
    """A deferred tool is shown once the conversation has named it, which is Claude Code's tool search."""
    known = {tool["name"]: tool for tool in body.get("tools", ())}
    shown = {name: tool for name, tool in known.items() if not tool.get("defer_loading")}
    for message in body["messages"]:
        for block in _blocks(message["content"]):
            if block["type"] == "tool_result":
                for part in _blocks(block.get("content")):
                    if part["type"] == "tool_reference":
                        shown[part["tool_name"]] = known[part["tool_name"]]
            elif block["type"] == "tool_addition":
                tool = block["tool"].get("definition") or known[block["tool"]["name"]]
                shown[tool["name"]] = known[tool["name"]] = tool
            elif block["type"] == "tool_removal":
                shown.pop(block["tool"]["name"], None)
    return list(shown.values())


def _add_message(history: History, role: str, blocks: list[Json]) -> None:
    if role not in ("user", "assistant", "system"):
        raise AgentError(f"a message's role is user or assistant, not {role!r}")
    for block in blocks:
        match role, block["type"]:
            case "system", "text":
                history.system(block["text"])
            case "assistant", "text":
                history.assistant("content", block["text"])
            case "assistant", "thinking":
                history.assistant("reasoning_content", block["thinking"])
            case "assistant", "tool_use":
                history.call(block["id"], block["name"], to_json(block["input"]).decode())
            case "user", "tool_result":
                history.result(block["tool_use_id"], _parts(_blocks(block.get("content"))))
            case "user", kind if kind not in ("tool_addition", "tool_removal", "compaction"):
                history.user(_parts([block]))


def _blocks(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _parts(blocks: list[Json]) -> list[Json]:
    parts: list[Json] = []
    for block in blocks:
        match block:
            case {"type": "text", "text": text} | {"source": {"type": "text", "data": text}}:
                parts.append({"type": "text", "text": text})
            case {"type": "tool_reference", "tool_name": name}:
                parts.append({"type": "text", "text": f"The tool {name} is available."})
            case {"type": "search_result", "content": inner} | {"source": {"content": inner}}:
                parts += _parts(_blocks(inner))
            case {"type": "image", "source": source}:
                parts.append({"type": "image_url", "image_url": {"url": _data_url(source)}})
            case {"type": "document", "source": source}:
                file = {"filename": block.get("title") or "document.pdf", "file_data": _data_url(source)}
                parts.append({"type": "file", "file": file})
            case _:
                raise AgentError(f"a {block['type']} block lacks a field, or is out of place")
    return parts


def _data_url(source: Json) -> str:
    return f"data:{source['media_type']};base64,{source['data']}"


def _function(tool: Json) -> Json:
    function = picked(tool, "name", "description", "strict")
    if "input_schema" in tool:  # Anthropic's own tools have none.
        function["parameters"] = tool["input_schema"]
    return {"type": "function", "function": function}


def _tool_choice(choice: Json | None) -> Json:
    if not choice:
        return {}
    fields: Json = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
    if choice["type"] == "tool":
        return fields | {"tool_choice": {"type": "function", "function": {"name": choice["name"]}}}
    return fields | {"tool_choice": _TOOL_CHOICES[choice["type"]]}


def error_body(error: AgentError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = f"prompt is too long: {error}" if error.code == OVERFLOW else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


@dataclass
class MessagesWriter(Writer):
    id: str = field(default_factory=lambda: new_id("msg_"))

    def begun(self) -> bytes:
        usage = {"input_tokens": 0, "output_tokens": 0}  # The counts come last from a Chat endpoint.
        return event("message_start", message=self._message([], None, usage))

    def opened(self, block: Block) -> bytes:
        empty = _content(Block(block.kind, "", block.name, block.id))
        return self._event("content_block_start", content_block=empty)

    def grown(self, block: Block, piece: str) -> bytes:
        if block.kind == "call":
            return self._delta(type="input_json_delta", partial_json=piece)
        if block.kind == "reasoning":
            return self._delta(type="thinking_delta", thinking=piece)
        return self._delta(type="text_delta", text=piece)

    def closed(self, block: Block) -> bytes:
        signed = b""
        if block.kind == "reasoning":
            signed = self._delta(type="signature_delta", signature=_SIGNATURE)
        return signed + self._event("content_block_stop")

    def ended(self, ending: Ending) -> bytes:
        delta = {"stop_reason": self._stop_reason(ending), "stop_sequence": None}
        return event("message_delta", delta=delta, usage=_usage(ending)) + event("message_stop")

    def whole(self, ending: Ending) -> Json:
        return self._message(list(map(_content, self.blocks)), self._stop_reason(ending), _usage(ending))

    def failed(self, error: AgentError) -> bytes:
        return event("error", error=error_body(error)["error"])

    def _stop_reason(self, ending: Ending) -> str:
        return _STOP_REASONS.get(ending.finish_reason or "", "tool_use" if self.calls else "end_turn")

    def _message(self, content: list[Json], stop_reason: str | None, usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, "stop_reason": stop_reason, "stop_sequence": None, "usage": usage}

    def _delta(self, **delta: str) -> bytes:
        return self._event("content_block_delta", delta=delta)

    def _event(self, kind: str, **fields: object) -> bytes:
        return event(kind, index=len(self.blocks) - 1, **fields)


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = read_object(block.text) or {}
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    return {"type": "text", "text": block.text}


def _usage(ending: Ending) -> Json:
    return {
        "input_tokens": ending.prompt_tokens - ending.cached_tokens,
        "cache_read_input_tokens": ending.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": ending.completion_tokens,
    }


_OVERFLOW_WORDS = (b"prompt is too long", b"exceed context limit")
MESSAGES = Dialect("messages", screen_messages, to_chat, MessagesWriter, error_body, _OVERFLOW_WORDS)
