"""The one MCP client for taskbay and its peers. It does next to nothing, so that the server is timed.

A full client would add its own time to both sides, and bring every ratio nearer to 1.
"""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

TASKBAY = Path(sys.executable).with_name("taskbay")
EMPTY_SERVER = [sys.executable, str(Path(__file__).with_name("empty_server.py"))]
# The newest that the peers speak, and the newest there is.
STDIO_VERSION, HTTP_VERSION = "2025-06-18", "2026-07-28"
_IDENTITY = {"name": "benchmarks", "version": "1"}


def environment(home: Path) -> dict[str, str]:
    return os.environ | {"TASKBAY_HOME": str(home)}


def checked(reply: dict[str, Any]) -> dict[str, Any]:
    """A reply's result. A failure must never pass for a quick success."""
    if "error" in reply or reply["result"].get("isError"):
        raise RuntimeError(f"the server failed: {str(reply)[:1000]}")
    return dict(reply["result"])


class StdioClient:
    def __init__(
        self, *command: str | Path, env: Mapping[str, str] | None = None, quiet: bool = False
    ) -> None:
        pipe, errors = subprocess.PIPE, subprocess.DEVNULL if quiet else None
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=env)
        assert self._process.stdin and self._process.stdout
        self._input, self._output, self.pid = self._process.stdin, self._process.stdout, self._process.pid
        self._ids = count()
        self.request("initialize", protocolVersion=STDIO_VERSION, capabilities={}, clientInfo=_IDENTITY)
        self._send(method="notifications/initialized")
        self.request("tools/list")

    def request(self, method: str, **params: Any) -> dict[str, Any]:
        self._send(id=(id := next(self._ids)), method=method, params=params)
        for line in self._output:
            if (reply := json.loads(line)).get("id") == id:
                return checked(reply)
        raise RuntimeError(f"{self._process.args!r} has ended")

    def text(self, tool: str, /, **arguments: Any) -> str:
        return str(self.request("tools/call", name=tool, arguments=arguments)["content"][0]["text"])

    def fields(self, tool: str, /, **arguments: Any) -> dict[str, Any]:
        return dict(self.request("tools/call", name=tool, arguments=arguments)["structuredContent"])

    def start_episode(self, task: str) -> str:
        view = self.fields("start_episode", task=task)
        while view["status"] == "starting":
            view = self.fields("get_episode", episode=view["episode"], wait_seconds=40)
        expect(view["status"] == "running", view)
        return str(view["episode"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._input.close()
        self._process.wait()
        self._output.close()

    def _send(self, **message: Any) -> None:
        self._input.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self._input.flush()


def serve(home: Path, *arguments: str | Path) -> StdioClient:
    """`taskbay serve`, with its state in `home`."""
    return StdioClient(TASKBAY, "serve", *arguments, env=environment(home), quiet=True)


@contextmanager
def listening(home: Path, *command: str | Path) -> Iterator[dict[str, str]]:
    """An HTTP server's `url` and `token`."""
    env = environment(home)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env) as process:
        try:
            assert process.stdout
            yield json.loads(process.stdout.readline())
        finally:
            process.terminate()


class HttpClient:
    """One kept-alive connection to a server that replies in plain JSON."""

    def __init__(self, url: str, token: str) -> None:
        self._url = urlsplit(url)
        self._head = (
            f"POST {self._url.path} HTTP/1.1\r\nHost: {self._url.netloc}\r\nAuthorization: Bearer {token}\r\n"
            "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
            f"MCP-Protocol-Version: {HTTP_VERSION}\r\nMcp-Method: tools/call\r\n"
        )
        meta = {"protocolVersion": HTTP_VERSION, "clientInfo": _IDENTITY, "clientCapabilities": {}}
        self._meta = {f"io.modelcontextprotocol/{name}": value for name, value in meta.items()}

    async def __aenter__(self) -> Self:
        self._reader, self._writer = await asyncio.open_connection(self._url.hostname, self._url.port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._writer.close()

    async def call(self, tool: str, /, **arguments: Any) -> dict[str, Any]:
        params = {"name": tool, "arguments": arguments, "_meta": self._meta}
        body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        self._writer.write(
            f"{self._head}Mcp-Name: {tool}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        expect(head.startswith(b"http/1.1 200"), head)
        size = int(head.partition(b"content-length:")[2].split()[0])
        return checked(json.loads(await self._reader.readexactly(size)))

    async def fields(self, tool: str, /, **arguments: Any) -> dict[str, Any]:
        return dict((await self.call(tool, **arguments))["structuredContent"])

    async def settled(self, view: dict[str, Any]) -> dict[str, Any]:
        """The episode's view once it is neither starting nor being graded."""
        while view["status"] in ("starting", "grading"):
            view = await self.fields("get_episode", episode=view["episode"], wait_seconds=40)
        return view

    async def start_episode(self, task: str) -> str:
        view = await self.settled(await self.fields("start_episode", task=task))
        expect(view["status"] == "running", view)
        return str(view["episode"])

    async def submit(self, episode: str, reward: float, **arguments: Any) -> None:
        """Fails unless the episode earns `reward`."""
        view = await self.settled(await self.fields("submit", episode=episode, **arguments))
        expect(view["reward"] == reward, view)


def expect(holds: object, seen: object) -> None:
    if not holds:
        raise RuntimeError(f"unexpected result: {str(seen)[:1000]}")
