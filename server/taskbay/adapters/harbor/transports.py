"""MCP transports that end inside a sandbox, so that a task's URL never reaches the host's network."""

import logging
import shlex
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpcore2
import httpx2
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from httpcore2._backends.anyio import AnyIOStream
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from taskbay.adapters.harbor.config import McpServer
from taskbay.sandboxes.base import Sandbox

log = logging.getLogger(__name__)
_MAX_MESSAGE_BYTES = 32 * 2**20
_STREAM_ERRORS = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


def open_transport(sandbox: Sandbox, server: McpServer, headers: Mapping[str, str]) -> Transport:
    if server.transport == "stdio":
        return _stdio(sandbox, shlex.join([server.command, *server.args]))
    if server.transport == "sse":
        return sse_client(server.url, httpx_client_factory=lambda *_, **__: _http_client(sandbox, headers))
    return _streamable_http(sandbox, server.url, headers)


@asynccontextmanager
async def _streamable_http(sandbox: Sandbox, url: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    async with _http_client(sandbox, headers) as http, streamable_http_client(url, http_client=http) as pair:
        yield pair


@asynccontextmanager
async def _stdio(sandbox: Sandbox, command: str) -> AsyncIterator[Any]:
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
    program = await sandbox.spawn(command)
    try:
        async with incoming, outgoing, anyio.create_task_group() as pumps:
            pumps.start_soon(_read_lines, program, to_client)
            pumps.start_soon(_write_lines, program, from_client)
            yield incoming, outgoing
            pumps.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await program.aclose()


async def _read_lines(program: ByteStream, messages: MemoryObjectSendStream[Any]) -> None:
    lines = BufferedByteReceiveStream(program)
    with messages, suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, *_STREAM_ERRORS):
        while True:
            line = await lines.receive_until(b"\n", _MAX_MESSAGE_BYTES)
            try:
                await messages.send(SessionMessage(jsonrpc_message_adapter.validate_json(line)))
            except ValueError:
                log.debug("a task's MCP server printed a line that is not JSON-RPC")


async def _write_lines(program: ByteStream, messages: MemoryObjectReceiveStream[SessionMessage]) -> None:
    with messages, suppress(*_STREAM_ERRORS):
        async for sent in messages:
            await program.send(
                f"{sent.message.model_dump_json(by_alias=True, exclude_unset=True)}\n".encode()
            )


def _http_client(sandbox: Sandbox, headers: Mapping[str, str]) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        transport=_SandboxTransport(sandbox),
        headers=headers,
        timeout=None,
        follow_redirects=True,
        trust_env=False,
    )


class _SandboxTransport(httpx2.AsyncHTTPTransport):
    def __init__(self, sandbox: Sandbox) -> None:
        # httpx takes no network backend as an argument. The pool is all that its constructor makes.
        self._pool = httpcore2.AsyncConnectionPool(network_backend=_Backend(sandbox), keepalive_expiry=2)


class _Backend(httpcore2.AsyncNetworkBackend):
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore2.AsyncNetworkStream:
        return _Connection(await self._sandbox.connect(host, port))


class _Connection(AnyIOStream):
    def get_extra_info(self, info: str) -> None:
        """There is no socket to ask, and without one httpcore would take the connection for closed."""
