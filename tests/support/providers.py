"""Replies of Responses and Messages, and streams of all three APIs, for `fake_judge` to give."""

import json

from tests.support.judge import Raw

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}


def sse(*events):
    """A string is sent as it is."""
    lines = [event if isinstance(event, str) else f"data: {json.dumps(event)}" for event in events]
    return Raw(200, "".join(f"{line}\n\n" for line in lines).encode(), {"Content-Type": "text/event-stream"})


def chunk(finish_reason=None, top=None, choice=None, **delta):
    first = {"index": 0, "delta": delta, "finish_reason": finish_reason, **(choice or {})}
    return {"id": "c", "object": "chat.completion.chunk", "model": "fake", "choices": [first], **(top or {})}


def response(*output, status="completed", **fields):
    usage = {"input_tokens": 100, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 60}}
    head = {"id": "resp_1", "object": "response", "model": "fake", "status": status, "error": None}
    return {**head, "output": list(output), "usage": usage, **fields}


def output_text(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    head = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    return {**head, "content": content, **fields}


def message(*content, stop_reason="end_turn"):
    cache = {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "fake"}
    usage = {"input_tokens": 10, "output_tokens": 5, **cache}
    return {**head, "content": list(content), "stop_reason": stop_reason, "usage": usage}


def message_events(whole):
    start = {**whole, "content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    yield {"type": "ping"}
    for index, block in enumerate(whole["content"]):
        if block["type"] == "tool_use":
            text = json.dumps(block["input"]) if block["input"] else ""
            empty = {**block, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in (text[:3], text[3:])]
        else:
            names = [name for name in ("text", "thinking", "signature") if name in block]
            empty = {**block, **dict.fromkeys(names, "")}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in names]
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    usage = {"input_tokens": None, "output_tokens": whole["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": usage}
    yield {"type": "message_stop"}


def response_events(whole):
    yield {"type": "response.created", "response": {**whole, "status": "in_progress", "output": []}}
    for index, item in enumerate(whole["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        yield {"type": "response.output_item.added", **place, "item": item}
        if item["type"] == "function_call":
            for part in (item["arguments"][:3], item["arguments"][3:]):
                yield {"type": "response.function_call_arguments.delta", **place, "delta": part}
        elif item["type"] == "message":
            yield {"type": "response.output_text.delta", **place, "delta": item["content"][0]["text"]}
        yield {"type": "response.output_item.done", **place, "item": item}
    yield {"type": f"response.{whole['status']}", "response": whole}
