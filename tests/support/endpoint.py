"""A scripted model endpoint that speaks all three APIs, streaming too, in the shapes of the SDKs' types."""

import inspect
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from taskbay.surfaces import http

PROMPT_TOKENS, CACHED_TOKENS, COMPLETION_TOKENS = 100, 40, 20
SEALED = "sealed-by-the-provider"


@dataclass
class Said:
    """A model's reply. Each call is a name and the text of its arguments."""

    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    between_events: object = None
    """An async function that is awaited with each event before it is sent. If it gives True, no more are."""


def error(status, message="scripted failure"):
    return JSONResponse({"error": {"message": message}}, status, {"Retry-After": "0"})


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _chat(said, body):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(said.calls)
    ]
    message = {"role": "assistant", "content": said.text or None}
    message |= {"reasoning_content": said.reasoning} if said.reasoning else {}
    message |= {"tool_calls": calls} if calls else {}
    ending = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    head = {"id": "chatcmpl-1", "created": 1, "model": body["model"]}
    if body.get("return_token_ids"):
        head["prompt_token_ids"], ending["token_ids"] = [1, 2, 3], [4, 5]
    if body.get("logprobs"):
        tokens = [{"token": "x", "logprob": value, "top_logprobs": []} for value in (-0.5, -0.25)]
        ending["logprobs"] = {"content": tokens}
    usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": COMPLETION_TOKENS}
    usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS}}
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": half} for half in _halves(said.reasoning)]
    deltas += [{"content": half} for half in _halves(said.text)]
    for index, call in enumerate(calls):
        name, arguments = call["function"].values()
        deltas.append({"tool_calls": [{**call, "index": index, "function": {"name": name, "arguments": ""}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": h}}]} for h in _halves(arguments)
        ]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{**ending, "delta": {}}]})
    if body.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    whole = {**head, "object": "chat.completion", "choices": [{**ending, "message": message}], "usage": usage}
    return whole, [f"data: {data}\n\n" for data in (*events, "[DONE]")]


def _named(events):
    return [f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n" for kind, fields in events]


def _messages(said, body):
    blocks = []  # Each whole, as it starts, and its deltas.
    if said.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(said.reasoning)]
        deltas.append({"type": "signature_delta", "signature": SEALED})
        block = {"type": "thinking", "thinking": said.reasoning, "signature": SEALED}
        blocks.append((block, {"thinking": "", "signature": ""}, deltas))
    if said.text:
        deltas = [{"type": "text_delta", "text": half} for half in _halves(said.text)]
        blocks.append(({"type": "text", "text": said.text}, {"text": ""}, deltas))
    for n, (name, arguments) in enumerate(said.calls):
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(arguments)]
        block = {"type": "tool_use", "id": f"toolu_{n}", "name": name, "input": json.loads(arguments)}
        blocks.append((block, {"input": {}}, deltas))
    usage = {"input_tokens": PROMPT_TOKENS - CACHED_TOKENS, "cache_read_input_tokens": CACHED_TOKENS}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
    stop = {"stop_reason": "tool_use" if said.calls else "end_turn", "stop_sequence": None}
    start = {**head, "content": [], "usage": {**usage, "output_tokens": 1}}
    events = [("message_start", {"message": start}), ("ping", {})]
    for index, (block, empty, deltas) in enumerate(blocks):
        events.append(("content_block_start", {"index": index, "content_block": block | empty}))
        events += [("content_block_delta", {"index": index, "delta": delta}) for delta in deltas]
        events.append(("content_block_stop", {"index": index}))
    output = {"output_tokens": COMPLETION_TOKENS}
    events += [("message_delta", {"delta": stop, "usage": output}), ("message_stop", {})]
    return {**head, **stop, "content": [block for block, *_ in blocks], "usage": usage | output}, _named(
        events
    )


def _responses(said, body):
    items = []  # Each whole, as it starts, and its events.
    if said.reasoning:
        summary = [{"type": "summary_text", "text": said.reasoning}]
        item = {"id": "rs_1", "type": "reasoning", "summary": summary, "encrypted_content": SEALED}
        deltas = [{"summary_index": 0, "delta": half} for half in _halves(said.reasoning)]
        items.append((item, {"summary": []}, [("reasoning_summary_text.delta", delta) for delta in deltas]))
    if said.text:
        part = {"type": "output_text", "text": said.text, "annotations": []}
        item = {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [part],
        }
        inner = [("content_part.added", {"content_index": 0, "part": {**part, "text": ""}})]
        inner += [
            ("output_text.delta", {"content_index": 0, "delta": h, "logprobs": []})
            for h in _halves(said.text)
        ]
        items.append((item, {"content": []}, inner))
    for n, (name, arguments) in enumerate(said.calls):
        item = {"id": f"fc_{n}", "type": "function_call", "call_id": f"call_{n}", "name": name}
        inner = [("function_call_arguments.delta", {"delta": half}) for half in _halves(arguments)]
        items.append(({**item, "arguments": arguments}, {"arguments": ""}, inner))
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": COMPLETION_TOKENS}
    usage |= {"total_tokens": sum(usage.values()), "input_tokens_details": {"cached_tokens": CACHED_TOKENS}}
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": body["model"]}
    whole = {**head, "status": "completed", "output": [item for item, *_ in items], "usage": usage}
    events = [("created", {"response": {**head, "status": "in_progress", "output": []}})]
    for index, (item, empty, inner) in enumerate(items):
        events.append(("output_item.added", {"output_index": index, "item": item | empty}))
        events += [(kind, {"output_index": index, "item_id": item["id"], **rest}) for kind, rest in inner]
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append(("completed", {"response": whole}))
    return whole, _named(
        (f"response.{kind}", {"sequence_number": n, **rest}) for n, (kind, rest) in enumerate(events)
    )


_APIS = {"/v1/chat/completions": _chat, "/v1/messages": _messages, "/v1/responses": _responses}


class Endpoint:
    """`script` is a `Said`, a `Response`, or a function, async or not, from a request's body to one."""

    def __init__(self, script):
        self.script = script
        self.bodies, self.requests = [], []

    async def __call__(self, scope, receive, send):
        await (await self._respond(Request(scope, receive)))(scope, receive, send)

    async def _respond(self, request):
        if request.url.path == "/v1/models":
            return JSONResponse({"data": [{"id": "other"}, {"id": "served", "max_model_len": 4096}]})
        if request.url.path == "/v1/messages/count_tokens":
            return JSONResponse({"input_tokens": 1234})
        body = await request.json()
        self.bodies.append(body)
        self.requests.append(request)
        said = self.script(body) if inspect.isfunction(self.script) else self.script
        said = await said if inspect.isawaitable(said) else said
        return said if isinstance(said, Response) else respond(request.url.path, body, said)


def respond(path, body, said):
    whole, events = _APIS[path](said, body)

    async def stream():
        for event in events:
            if said.between_events and await said.between_events(event):
                return
            yield event

    return (
        StreamingResponse(stream(), media_type="text/event-stream")
        if body.get("stream")
        else JSONResponse(whole)
    )


@asynccontextmanager
async def serving_endpoint(script):
    endpoint = Endpoint(script)
    with http.listen("127.0.0.1", 0) as listener:
        async with http.listening(endpoint, listener) as base:
            endpoint.base_url = f"{base}/v1"
            yield endpoint
