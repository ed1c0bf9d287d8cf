"""A scripted OpenAI-compatible server on loopback, for judges and rollouts."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()
"""A reply that never comes."""
ENDLESS = object()
"""For `Raw`: a body that never ends."""
DROP = object()
"""A connection closed with no reply."""


@dataclass
class Raw:
    """A whole HTTP response. A body that is not bytes is sent as JSON."""

    status: int
    body: object = b""
    headers: dict = field(default_factory=dict)


def completion(content=None, finish_reason="stop", **message):
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content, **message},
    }
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    header = {"id": "c", "object": "chat.completion", "created": 0, "model": "fake"}
    return Raw(200, {**header, "choices": [choice], "usage": usage})


def tool_calls(*calls, content=None):
    """A completion that calls each `(name, arguments)`. Arguments given as a string are sent as they are."""
    functions = [
        {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
        for name, arguments in calls
    ]
    listed = [{"id": f"call_{n}", "type": "function", "function": call} for n, call in enumerate(functions)]
    return completion(content, "tool_calls", tool_calls=listed)


def text_of(request):
    """The text of a request's last message."""
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


class FakeJudge(ThreadingHTTPServer):
    def __init__(self, replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies = list(replies)
        self.requests = []
        self.headers = []
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"
        self.path = "/v1/chat/completions"
        """Any other gets a 404."""
        self.options = {"judge_model": "fake", "judge_base_url": self.base_url}
        self.stopping = threading.Event()
        self._lock = threading.Lock()

    def answer(self, request, headers):
        with self._lock:
            self.requests.append(request)
            self.headers.append(headers)
            reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if callable(reply):
            reply = reply(request)
        if isinstance(reply, int):
            return Raw(reply, {"error": {"message": "scripted failure"}}, {"Retry-After": "0"})
        if isinstance(reply, dict):
            reply = json.dumps(reply)
        return completion(reply) if isinstance(reply, str) else reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        known = self.path.partition("?")[0] == self.server.path
        reply = self.server.answer(request, self.headers) if known else Raw(404)
        if reply is HANG:
            self.server.stopping.wait()
        if not isinstance(reply, Raw):
            return
        if reply.body is ENDLESS:
            self._send_for_ever(reply)
            return
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for header in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **reply.headers,
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def _send_for_ever(self, reply):
        self.send_response(reply.status)
        for header in reply.headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            while not self.server.stopping.is_set():
                self.wfile.write(b" " * 2**16)

    def log_message(self, *_):
        pass


@contextmanager
def fake_judge(*replies):
    """Gives `replies` in order, the last one for ever. Assign to `.replies` to change them.

    A reply is a text, a dict (sent as JSON text), an error status, `completion(...)`, `tool_calls(...)`,
    `Raw`, `HANG`, `DROP`, or a function from the request's body to one of those.
    """
    with FakeJudge(replies) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
