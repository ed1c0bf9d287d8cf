"""Too many values in a message, and too many connections."""

import json
import random
import socket
from contextlib import ExitStack
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from taskbay.episodes.values import MAX_VALUES
from taskbay.surfaces.messages import is_too_large
from tests.support.servers import http_server
from tests.support.toy import write_toy

MANY = 3 * MAX_VALUES


def encoded(value, encoding="utf-8"):
    return bytearray(json.dumps(value, ensure_ascii=False).encode(encoding))


def test_values_are_counted_in_any_shape():
    for value in ([0] * MANY, [[]] * MANY, ["\\"] * MANY, dict.fromkeys(range(MANY), '"'), [""] * 3 * MANY):
        assert is_too_large(encoded({"before": '\\"\\', "value": value}))
    assert is_too_large(bytearray(b"[" * MANY))
    assert is_too_large(encoded(["•", [0] * MANY], "utf-16"))  # That character has a quote's byte.
    for value in ([[]] * MAX_VALUES, dict.fromkeys(range(MAX_VALUES), "a")):
        assert not is_too_large(encoded(value))


@pytest.mark.parametrize("seed", range(3))
def test_what_a_text_holds_is_not_counted(seed):
    draw = random.Random(seed)
    texts = ["".join(draw.choices(',[{"\\\0é', k=draw.randrange(4000))) for _ in range(400)]
    assert not is_too_large(encoded(texts))


def call(connection, tool, **arguments):
    params = {"name": tool, "arguments": arguments}
    message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    connection.request("POST", "/mcp", message, headers)
    reply = json.load(connection.getresponse())
    return reply.get("error") or reply["result"]["structuredContent"]


@pytest.mark.parametrize(
    "opening",
    [b"", b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"],
    ids=["silent", "slow"],
)
def test_a_crowd_leaves_files_for_the_work_and_locks_no_one_out(tmp_path, folder_image, opening):
    resource = pytest.importorskip("resource")
    arguments = (write_toy(tmp_path, {"image": folder_image}), "--no-auth", "--sandbox", "local")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        server = stack.enter_context(http_server(*arguments, stderr=log, preexec_fn=limit_files))
        address = "127.0.0.1", urlsplit(server.url).port
        first, last = HTTPConnection(*address, timeout=100), HTTPConnection(*address, timeout=100)
        stack.callback(first.close)
        stack.callback(last.close)
        assert "100,000 values" in call(first, "search_tasks", filters=[0] * MANY)["message"]
        for _ in range(200):
            stack.enter_context(socket.create_connection(address)).sendall(opening)
        episode = call(first, "start_episode", task="t0")["episode"]
        assert call(last, "get_episode", episode=episode)["status"] == "running"
        assert call(first, "submit", episode=episode)["status"] == "scored"
    assert (tmp_path / "log").read_text().count("connections are in use") == 1
