"""Chat Completions, as an agent speaks it."""

import time
from dataclasses import dataclass, field

from pydantic_core import to_json

from taskbay.llm import Json
from taskbay.llm.gateway.screening import screen_chat
from taskbay.llm.gateway.wire import OVERFLOW, AgentError, Block, Dialect, Ending, Writer, new_id

# Nothing in a reply depends on these, and the other APIs refuse most of them.
_LEFT_OUT = {"stream", "stream_options", "n", "user", "metadata", "safety_identifier", "prompt_cache_key"}
_FIELDS = {"reasoning": "reasoning_content", "text": "content"}


def to_chat(body: Json) -> Json:
    request = {name: value for name, value in body.items() if name not in _LEFT_OUT}
    if "max_completion_tokens" in request:
        request["max_tokens"] = request.pop("max_completion_tokens")
    return request


def error_body(error: AgentError) -> Json:
    message = str(error)
    if error.code == OVERFLOW:  # LiteLLM and OpenCode go by these words.
        message = f"This model's maximum context length is exceeded: {message}"
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": error.code}}


@dataclass
class ChatWriter(Writer):
    id: str = field(default_factory=lambda: new_id("chatcmpl-"))
    created: int = field(default_factory=lambda: int(time.time()))

    def begun(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def opened(self, block: Block) -> bytes:
        if block.kind != "call":
            return b""
        return self._call_delta(id=block.id, type="function", function={"name": block.name, "arguments": ""})

    def grown(self, block: Block, piece: str) -> bytes:
        if block.kind == "call":
            return self._call_delta(function={"arguments": piece})
        return self._delta({_FIELDS[block.kind]: piece})

    def closed(self, block: Block) -> bytes:
        return b""

    def ended(self, ending: Ending) -> bytes:
        written = self._delta({}, **self._choice(ending))
        if self.request.get("stream_options", {}).get("include_usage"):
            written += self._chunk(choices=[], usage=_usage(ending))
        return written + b"data: [DONE]\n\n"

    def whole(self, ending: Ending) -> Json:
        message: Json = {"role": "assistant", "content": None}
        for block in self.blocks:
            if block.kind == "call":
                function = {"name": block.name, "arguments": block.text}
                call = {"id": block.id, "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            else:
                message[_FIELDS[block.kind]] = (message.get(_FIELDS[block.kind]) or "") + block.text
        choice = {"index": 0, "message": message, **self._choice(ending)}
        return {**self._head("chat.completion"), "choices": [choice], "usage": _usage(ending)}

    def failed(self, error: AgentError) -> bytes:
        return b"data: %b\n\n" % to_json(error_body(error))

    def _choice(self, ending: Ending) -> Json:
        reason = "tool_calls" if self.calls else "stop"
        if ending.finish_reason in ("length", "content_filter"):
            reason = ending.finish_reason
        logprobs = ending.logprobs if self.request.get("logprobs") else None
        return {"finish_reason": reason, "logprobs": logprobs}

    def _call_delta(self, **fields: object) -> bytes:
        index = sum(block.kind == "call" for block in self.blocks) - 1
        return self._delta({"tool_calls": [{"index": index, **fields}]})

    def _delta(self, delta: Json, **fields: object) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": None, **fields}])

    def _chunk(self, **fields: object) -> bytes:
        return b"data: %b\n\n" % to_json(self._head("chat.completion.chunk") | fields)

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}


def _usage(ending: Ending) -> Json:
    return {
        "prompt_tokens": ending.prompt_tokens,
        "completion_tokens": ending.completion_tokens,
        "total_tokens": ending.prompt_tokens + ending.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": ending.cached_tokens},
    }


CHAT = Dialect("chat", screen_chat, to_chat, ChatWriter, error_body, (OVERFLOW.encode(),))
