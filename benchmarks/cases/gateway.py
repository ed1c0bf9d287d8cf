"""What a gateway adds to a model call with a short history and a long one, and to each chunk of a stream.

The endpoint is this module, run as a program. It reads no request, so that the direct call is a floor.
"""

import asyncio
import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.client import TASKBAY, expect, listening
from benchmarks.measure import Row, Samples, interleave, timed

MOST_ADDED_MS, MOST_ADDED_SHARE = 5, 0.02
"""Whichever is more."""
THINKING_SECONDS = 0.02
CHUNKS, CHUNK_SECONDS = 20, 0.005
TURNS, TOOLS = 100, 20
_CODE = 'def handle(request):\n    return {"status": 200, "body": request.json()["résumé"]}\n'
_SCHEMA = {
    "type": "object",
    "properties": {f"field{n}": {"type": "string", "description": "What goes here. " * 5} for n in range(5)},
}
_USAGE = {"prompt_tokens": 100_000, "completion_tokens": CHUNKS}
_Json = dict[str, Any]


def run(scratch: Path) -> Iterator[Row]:
    long, short = _bodies(TURNS, TOOLS), _bodies(1, 1)
    with listening(scratch, sys.executable, "-m", __name__) as endpoint:
        model = ["--model", "m", "--base-url", endpoint["url"]]
        command = [TASKBAY, "serve", "--http", "0", "--json", "--task", "demo-sql/0", *model]
        with listening(scratch, *command) as server:

            def compare(bodies: dict[str, _Json], work: str, *, streams: bool = False) -> Iterator[Row]:
                chat = bodies["/chat/completions"]
                ways = [(endpoint["url"] + "/chat/completions", "", chat)]
                ways += [
                    (server["gateway_url"] + path, server["gateway_key"], bodies[path]) for path in bodies
                ]
                direct, *ours = _measure(ways, streams)
                size = len(json.dumps(chat)) // 1000
                for name, samples in zip(("relayed", "from Responses", "from Messages"), ours, strict=True):
                    yield _row(f"{work} of {size} KB through a gateway, {name}", samples, direct)

            yield from compare(short, "a model call")
            yield from compare(long, "a model call")
            yield from compare(long, "the delay of each chunk of a streamed call", streams=True)


def _row(work: str, ours: Samples, direct: Samples) -> Row:
    at_most = round(1 + max(MOST_ADDED_MS / statistics.median(direct), MOST_ADDED_SHARE), 3)
    against = f"the direct call, plus {MOST_ADDED_MS} ms or {MOST_ADDED_SHARE:.0%}"
    return Row(work, ours, against, direct, at_most=at_most)


def _measure(ways: list[tuple[str, str, _Json]], streams: bool) -> list[list[float]]:
    """For each way, the times of whole calls, or the median delay of each stream's chunks."""
    sides: list[Callable[[], float]] = []
    with ExitStack() as stack:
        for url, key, body in ways:
            connection = stack.enter_context(closing(HTTPConnection(urlsplit(url).netloc)))
            data = json.dumps({**body, "stream": True} if streams else body).encode()
            post = partial(_post, connection, urlsplit(url).path, key, data)
            sides.append(post if streams else timed(post))
        return interleave(*sides, rounds=20 if streams else 60, warm_up=2)


def _post(connection: HTTPConnection, path: str, key: str, body: bytes) -> float:
    """Each piece of a reply is the time when it was sent. This gives their median delay."""
    connection.request("POST", path, body, {"Authorization": f"Bearer {key}"})
    delays: dict[bytes, float] = {}
    with closing(connection.getresponse()) as response:
        expect(response.status == 200, response.status)
        for line in response:
            for sent in re.findall(rb"<([\d.]+)>", line):
                delays.setdefault(sent, 1000 * (time.monotonic() - float(sent)))
    expect(len(delays) in (1, CHUNKS), delays)
    return statistics.median(delays.values())


def _bodies(turn_count: int, tool_count: int) -> dict[str, _Json]:
    """A coding agent's conversation in each API. A turn has about 1,000 tokens."""
    system, task = "Work with care. " * 1000, {"role": "user", "content": "Fix the bug."}
    chat: list[_Json] = [{"role": "system", "content": system}, task]
    items: list[_Json] = [task]
    turns: list[_Json] = [task]
    for turn in range(turn_count):
        id, said, output = f"call_{turn}", f"Step {turn}: I read the next file. " * 5, _CODE * 35
        given = {"field0": f"cat src/module{turn}.py"}
        call = {"name": "tool0", "arguments": json.dumps(given)}
        chat += [
            {
                "role": "assistant",
                "content": said,
                "tool_calls": [{"id": id, "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": id, "content": output},
        ]
        items += [
            {"role": "assistant", "content": [{"type": "output_text", "text": said}]},
            {"type": "function_call", "call_id": id, **call},
            {"type": "function_call_output", "call_id": id, "output": output},
        ]
        use = {"type": "tool_use", "id": id, "name": "tool0", "input": given}
        turns += [
            {"role": "assistant", "content": [{"type": "text", "text": said}, use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": output}]},
        ]
    tools = [{"name": f"tool{n}", "description": "It does one thing. " * 50} for n in range(tool_count)]
    functions = [{**tool, "parameters": _SCHEMA} for tool in tools]
    return {
        "/chat/completions": {
            "messages": chat,
            "tools": [{"type": "function", "function": f} for f in functions],
        },
        "/responses": {
            "instructions": system,
            "input": items,
            "tools": [{"type": "function", **f} for f in functions],
        },
        "/messages": {
            "system": system,
            "messages": turns,
            "tools": [{**t, "input_schema": _SCHEMA} for t in tools],
        },
    }


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    def send(text: str) -> None:
        writer.write(f"{len(text):x}\r\n{text}\r\n".encode())

    while await reader.read(1):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        is_stream = b'"stream"' in body[-100:]
        await asyncio.sleep(THINKING_SECONDS)
        kind = "text/event-stream" if is_stream else "application/json"
        writer.write(
            f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        )
        if is_stream:
            for _ in range(CHUNKS):
                await asyncio.sleep(CHUNK_SECONDS)
                send(
                    f"data: {json.dumps({'choices': [{'delta': {'content': f'<{time.monotonic()}>'}}]})}\n\n"
                )
            last = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": _USAGE}
            send(f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n")
        else:
            message = {"role": "assistant", "content": f"<{time.monotonic()}>"}
            send(json.dumps({"choices": [{"message": message, "finish_reason": "stop"}], "usage": _USAGE}))
        send("")


async def _serve() -> None:
    server = await asyncio.start_server(_answer, "127.0.0.1", 0, limit=2**20)
    print(json.dumps({"url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"}), flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve())
