"""OpenAI's Responses. Each request holds the whole conversation, so the server need store nothing."""

from collections.abc import Iterator
from typing import Any

from taskbay.llm import Json
from taskbay.llm.apis import Draft, call_chunk, chunk_of, laid_out, text_of
from taskbay.llm.replies import without_none

PATH = "/responses"
_WHY_INCOMPLETE = {"max_output_tokens": "length", "content_filter": "content_filter", None: "length"}
_TEXT_DELTAS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "content",
    "response.reasoning_text.delta": "reasoning_content",
    "response.reasoning_summary_text.delta": "reasoning_content",
}


def request(chat: Json) -> Json:
    body = {
        name: value for name, value in chat.items() if name not in ("n", "stream_options", "return_token_ids")
    }
    body["input"] = [item for message in body.pop("messages") for item in _items(message)]
    if tools := body.get("tools"):
        # Here a tool is strict unless it says otherwise, which would make all its arguments required.
        body["tools"] = [_flat(tool, "function", strict=False) for tool in tools]
    if isinstance(body.get("tool_choice"), dict):
        body["tool_choice"] = _flat(body["tool_choice"], "function")
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["max_output_tokens"] = body.pop(name)
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {**body.get("reasoning", {}), "effort": effort}
    if form := body.pop("response_format", None):
        body["text"] = {**body.get("text", {}), "format": _flat(form, "json_schema")}
    if verbosity := body.pop("verbosity", None):
        body["text"] = {**body.get("text", {}), "verbosity": verbosity}
    if body.pop("logprobs", None):
        body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
    return body


def _flat(nested: Json, kind: str, **defaults: Any) -> Json:
    return {"type": kind, **defaults, **nested[kind]} if kind in nested else nested


def _items(message: Json) -> Iterator[Json]:
    role, content = message["role"], message.get("content")
    if role == "tool":
        yield {"type": "function_call_output", "call_id": message["tool_call_id"], "output": _input(content)}
    elif role != "assistant":
        yield {"role": role, "content": _input(content)}
    else:
        for kind, part, kept in laid_out(message, "responses"):
            if kind == "reasoning":
                yield part
            elif kind == "text":
                parts = [{"type": "output_text", "text": part, "annotations": []}]
                yield {
                    "type": "message",
                    "role": "assistant",
                    "status": "completed",
                    "content": parts,
                    **kept,
                }
            else:
                yield {"type": "function_call", "call_id": part["id"], **part["function"], **kept}


def _input(content: Any) -> str | list[Json]:
    if not isinstance(content, list):
        return text_of(content)
    return list(map(_input_part, content))


def _input_part(part: Json) -> Json:
    if part["type"] == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    return {"type": "input_text", "text": part["text"]} if part["type"] == "text" else part


def completion(body: Json) -> Json:
    draft, tokens = Draft("responses"), list[Json]()
    for item in body["output"]:
        parts, kept = item.get("content") or [], without_none(id=item.get("id"), phase=item.get("phase"))
        if item["type"] == "reasoning":
            unchanged = without_none(**{**item, "status": None})  # OpenAI refuses the status that it gave.
            draft.add_reasoning(unchanged, text_of(parts or item.get("summary")))
        elif item["type"] == "message":
            draft.add_text("".join(part.get("text") or part.get("refusal") or "" for part in parts), **kept)
            tokens += [token for part in parts for token in part.get("logprobs") or ()]
        elif item["type"] == "function_call":
            draft.add_call(item.get("call_id"), item.get("name"), item.get("arguments"), **kept)
    choice = {
        "index": 0,
        "message": draft.message(),
        "finish_reason": _finish_reason(body, bool(draft.calls)),
    }
    choice |= without_none(logprobs={"content": tokens} if tokens else None, error=body.get("error"))
    head = {"id": body.get("id"), "created": body.get("created_at"), "model": body.get("model")}
    return {
        **head,
        "object": "chat.completion",
        "choices": [choice],
        "usage": _usage(body.get("usage") or {}),
    }


def _finish_reason(body: Json, has_calls: bool) -> str:
    status = body.get("status") or "completed"
    if status == "completed":
        return "tool_calls" if has_calls else "stop"
    why = (body.get("incomplete_details") or {}).get("reason")
    if status == "incomplete" and why in _WHY_INCOMPLETE:
        return _WHY_INCOMPLETE[why]
    return f"error ({why or status})"


def _usage(usage: Json) -> Json:
    return without_none(
        prompt_tokens=usage.get("input_tokens"),
        completion_tokens=usage.get("output_tokens"),
        total_tokens=usage.get("total_tokens"),
        prompt_tokens_details=usage.get("input_tokens_details"),
        completion_tokens_details=usage.get("output_tokens_details"),
    )


class Events:
    def __init__(self) -> None:
        self._response: Json | None = None
        self._items: list[Json] = []
        self._calls: dict[object, int] = {}
        """The position of each tool call, by the name that its events go under."""

    def feed(self, event: Json) -> Json | None:
        kind, item = event.get("type"), event.get("item") or {}
        if kind in _TEXT_DELTAS:
            return chunk_of(**{_TEXT_DELTAS[kind]: event["delta"]})
        if kind == "response.output_item.added" and item.get("type") == "function_call":
            position = len(set(self._calls.values()))
            names = (event.get("output_index"), item.get("id"), None)  # With no name, the newest is meant.
            self._calls |= dict.fromkeys(names, position)
            return call_chunk(position, "", item.get("call_id"), item.get("name") or "")
        if kind == "response.function_call_arguments.delta" and self._calls:
            name = event.get("output_index", event.get("item_id"))
            return call_chunk(self._calls.get(name, self._calls[None]), event["delta"])
        if kind == "response.output_item.done":
            self._items.append(item)
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            ending = event["response"]
            self._response = {"status": kind.removeprefix("response."), **ending}
            self._response["output"] = ending.get("output") or self._items
        return None

    def whole(self) -> Json | None:
        return self._response
