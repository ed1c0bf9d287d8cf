"""Anthropic's Messages."""

import json
import re
from typing import Any

from taskbay.llm import Json
from taskbay.llm.apis import Draft, call_chunk, chunk_of, laid_out, text_of
from taskbay.llm.replies import EMPTY, load_json, without_none

PATH = "/messages"
DEFAULT_MAX_TOKENS = 16_384
"""The API demands a limit. This one leaves room for thinking."""
_NO_EQUIVALENT = ("n", "stream_options", "return_token_ids", "logprobs", "top_logprobs")
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "pause_turn": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
    "schema_enforcement_failed": "stop",
    None: "error (no stop reason)",
}
_DATA_URL = re.compile(r"data:([^;,]+);base64,")


def request(chat: Json) -> Json:
    body = {name: value for name, value in chat.items() if name not in _NO_EQUIVALENT}
    system, body["messages"] = _conversation(chat["messages"])
    if system:
        body["system"] = system
    body["max_tokens"] = (
        body.pop("max_completion_tokens", None) or body.get("max_tokens") or DEFAULT_MAX_TOKENS
    )
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if tools := body.get("tools"):
        body["tools"] = list(map(_tool, tools))
    if choice := _tool_choice(body.pop("tool_choice", None), body.pop("parallel_tool_calls", None)):
        body["tool_choice"] = choice
    if (effort := body.pop("reasoning_effort", None)) == "none":
        body["thinking"] = {"type": "disabled"}
    elif effort:
        body["output_config"] = {**body.get("output_config", {}), "effort": effort}
    if schema := (body.pop("response_format", None) or {}).get("json_schema"):
        form = {"type": "json_schema", "schema": schema["schema"]}
        body["output_config"] = {**body.get("output_config", {}), "format": form}
    return body


def _conversation(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """The system prompt's blocks, and the turns, in which the roles alternate."""
    system, turns = list[Json](), list[Json]()
    for message in messages:
        if message["role"] in ("system", "developer") and not turns:
            system += _blocks(message.get("content"))
            continue
        role = "assistant" if message["role"] == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += _content(message) or _blocks(EMPTY)
    return system, turns


def _content(message: Json) -> list[Json]:
    if message["role"] == "tool":
        content = message.get("content")
        result = content if isinstance(content, str) else _blocks(content)
        return [{"type": "tool_result", "tool_use_id": _call_id(message["tool_call_id"]), "content": result}]
    if message["role"] != "assistant":
        return _blocks(message.get("content"))
    blocks = []
    for kind, part, _ in laid_out(message, "messages"):
        if kind == "call":
            given = load_json(part["function"].get("arguments") or "{}")
            call = {"type": "tool_use", "id": _call_id(part["id"]), "name": part["function"]["name"]}
            blocks.append({**call, "input": given if isinstance(given, dict) else {}})
        else:
            blocks.append(part if kind == "reasoning" else {"type": "text", "text": part})
    return blocks


def _call_id(id: str) -> str:
    return re.sub(r"[^\w-]", "_", id, flags=re.ASCII)


def _blocks(content: Any) -> list[Json]:
    parts = content if isinstance(content, list) else [{"type": "text", "text": text_of(content)}]
    kept = [
        part for part in parts if part["type"] != "text" or part["text"].strip()
    ]  # Blank text is refused.
    return list(map(_block, kept))


def _block(part: Json) -> Json:
    if part["type"] == "image_url":
        return {"type": "image", "source": _source(part["image_url"]["url"])}
    if part["type"] == "file":
        return {"type": "document", "source": _source(part["file"]["file_data"])}
    return part


def _source(url: str) -> Json:
    if data := _DATA_URL.match(url):
        return {"type": "base64", "media_type": data[1], "data": url[data.end() :]}
    return {"type": "url", "url": url}


def _tool(tool: Json) -> Json:
    if not (function := tool.get("function")):
        return tool
    schema = function.get("parameters") or {"type": "object"}
    return without_none(name=function["name"], description=function.get("description"), input_schema=schema)


def _tool_choice(choice: Any, parallel: bool | None) -> Json | None:
    if isinstance(choice, str):
        choice = {"type": _TOOL_CHOICES.get(choice, choice)}
    elif choice and "function" in choice:
        choice = {"type": "tool", "name": choice["function"]["name"]}
    if parallel is False and choice != {"type": "none"}:
        return {"type": "auto", **(choice or {}), "disable_parallel_tool_use": True}
    return choice or None


def completion(body: Json) -> Json:
    draft = Draft("messages")
    for block in body["content"]:
        if block["type"] in ("thinking", "redacted_thinking"):
            draft.add_reasoning(block, block.get("thinking") or "")
        elif block["type"] == "text":
            draft.add_text(block["text"])
        elif block["type"] == "tool_use":
            given = block.get("input")
            arguments = given if isinstance(given, str) else json.dumps(given or {}, ensure_ascii=False)
            draft.add_call(block.get("id"), block.get("name"), arguments)
    why = body.get("stop_reason", "end_turn")
    choice = {"index": 0, "message": draft.message(), "finish_reason": _FINISH_REASONS.get(why, why)}
    choice["stop_reason"] = body.get("stop_sequence")
    head = {"id": body.get("id"), "object": "chat.completion", "model": body.get("model")}
    return {**head, "choices": [choice], "usage": _usage(body.get("usage") or {})}


def _usage(usage: Json) -> Json:
    """Anthropic's `input_tokens` leaves out what was read from the cache, or written to it."""
    read, written = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    prompt, output = usage.get("input_tokens"), usage.get("output_tokens")
    if prompt is not None:
        prompt += (read or 0) + (written or 0)
    return without_none(
        prompt_tokens=prompt,
        completion_tokens=output,
        total_tokens=None if prompt is None or output is None else prompt + output,
        prompt_tokens_details=without_none(cached_tokens=read, cache_write_tokens=written) or None,
    )


class Events:
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}
        self._calls: dict[int, int] = {}
        """The position of each tool call, by its block's index."""

    def feed(self, event: Json) -> Json | None:
        kind = event.get("type")
        if kind == "message_start":
            self._message = dict(event["message"])
        elif kind == "message_delta":
            usage = {**(self._message.get("usage") or {}), **without_none(**event.get("usage") or {})}
            self._message |= {**event["delta"], "usage": usage}
        elif kind == "content_block_start":
            block = self._blocks[event["index"]] = dict(event["content_block"])
            if block["type"] == "tool_use":
                self._calls[event["index"]] = position = len(self._calls)
                return call_chunk(position, "", block.get("id"), block.get("name") or "")
            if block.get("text"):
                return chunk_of(content=block["text"])
        elif kind == "content_block_delta":
            return self._extend(event["index"], event["delta"])
        return None

    def _extend(self, index: int, delta: Json) -> Json | None:
        block = self._blocks[index]
        if piece := delta.get("partial_json"):
            # It stays text, as a call that the token limit cuts short is no JSON.
            block["input"] = (block["input"] if isinstance(block.get("input"), str) else "") + piece
            return call_chunk(self._calls[index], piece) if index in self._calls else None
        for name in delta.keys() & {"text", "thinking", "signature"}:
            block[name] = (block.get(name) or "") + delta[name]
        if delta.get("thinking"):
            return chunk_of(reasoning_content=delta["thinking"])
        return chunk_of(content=delta["text"]) if delta.get("text") else None

    def whole(self) -> Json | None:
        return (
            {**self._message, "content": [*self._blocks.values()]}
            if self._message.get("stop_reason")
            else None
        )
