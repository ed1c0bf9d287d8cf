"""A task's own MCP server, as a system of the episode. Its URL never reaches the host's network."""

import asyncio
import json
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
from mcp import Client, MCPError, types
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from taskbay.adapters.harbor.config import McpServer
from taskbay.model import InfraError, JsonObject, System, ToolError, ToolSpec, sole_cause
from taskbay.sandboxes.base import Sandbox

log = logging.getLogger(__name__)
_MAX_MESSAGE_BYTES = 32 * 2**20
_STREAM_ERRORS = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)
_START_SECONDS = 60
_CALL_SECONDS = 600
_STDIO_TRIES = 2
_MAX_PAGES = 100


class Relay:
    """Connects again after the server went away, which the agent can bring about."""

    def __init__(self, sandbox: Sandbox, server: McpServer, headers: Mapping[str, str]) -> None:
        self._sandbox = sandbox
        self._server = server
        self._headers = headers
        self._mode = "legacy"
        self._client: Client | None = None
        self._holder: asyncio.Task[None] | None = None
        self._hold_scope = anyio.CancelScope()
        self._connecting = anyio.Lock()

    async def start(self) -> System:
        """Waits for the server to come up, and lists its tools."""
        cause, failures = "it did not answer", 0
        with anyio.move_on_after(_START_SECONDS):
            while self._server.transport != "stdio" or failures < _STDIO_TRIES:
                try:
                    return System(name=self._server.name, tools=await self._tools())
                except Exception as error:
                    cause, failures = _cause(error), failures + 1
                    await self.close()
                    # Nearly all servers know the handshake, while some older ones choke on the newer probe.
                    self._mode = "auto" if failures % 2 and _is_refusal(error) else "legacy"
                    await anyio.sleep(min(0.05 * failures, 1))
        await self.close()
        raise InfraError(f"the task's MCP server {self._server.name!r} did not start: {cause}")

    async def call(self, tool: str, arguments: JsonObject) -> str:
        try:
            with anyio.fail_after(_CALL_SECONDS):
                result = await (await self._connect()).call_tool(tool, arguments)
        except Exception as error:
            if not _is_refusal(error):
                await self.close()
            raise ToolError(f"{self._server.name}: {_cause(error)}") from error
        if result.is_error:
            raise ToolError(_text(result))
        return _text(result)

    async def close(self) -> None:
        holder, self._holder, self._client = self._holder, None, None
        if holder:
            self._hold_scope.cancel()
            with anyio.move_on_after(5, shield=True):
                await asyncio.wait([holder])

    async def _tools(self) -> tuple[ToolSpec, ...]:
        client, tools, cursor = await self._connect(), [], None
        for _ in range(_MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if (cursor := page.next_cursor) is None:
                break
        return tuple(
            ToolSpec(name=tool.name, description=tool.description or "", input_schema=tool.input_schema)
            for tool in tools
        )

    async def _connect(self) -> Client:
        async with self._connecting:
            if self._client is None or self._holder is None or self._holder.done():
                await self.close()
                # A client must be left in the task that entered it, and an episode outlives each call's task.
                ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
                self._hold_scope = anyio.CancelScope()
                self._holder = asyncio.create_task(self._hold(ready, self._hold_scope))
                self._client = await ready
            return self._client

    async def _hold(self, ready: asyncio.Future[Client], scope: anyio.CancelScope) -> None:
        failure: Exception = ConnectionError("the connection was closed")
        try:
            with scope:
                transport = _open_transport(self._sandbox, self._server, self._headers)
                async with Client(transport, mode=self._mode, validate_tool_results=False) as client:
                    ready.set_result(client)
                    await anyio.sleep_forever()
        except Exception as error:
            failure = error
        if not ready.done():
            ready.set_exception(failure)


def _cause(error: Exception) -> str:
    return str(sole_cause(error)) or type(sole_cause(error)).__name__


def _is_refusal(error: Exception) -> bool:
    """Whether the server is there, and said no."""
    inner = sole_cause(error)
    return isinstance(inner, MCPError) and inner.code != types.CONNECTION_CLOSED


def _text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_text, result.content))


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return f"[{block.type} content, which is not relayed]"


def _open_transport(sandbox: Sandbox, server: McpServer, headers: Mapping[str, str]) -> Transport:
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
                await messages.send(SessionMessage(types.jsonrpc_message_adapter.validate_json(line)))
            except ValueError:
                log.debug("a task's MCP server printed a line that is not JSON-RPC")


async def _write_lines(program: ByteStream, messages: MemoryObjectReceiveStream[SessionMessage]) -> None:
    with messages, suppress(*_STREAM_ERRORS):
        async for sent in messages:
            line = sent.message.model_dump_json(by_alias=True, exclude_unset=True)
            await program.send(f"{line}\n".encode())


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
    """The base is private to httpcore, whose public one leaves reading, writing and TLS to us."""

    def get_extra_info(self, info: str) -> None:
        """There is no socket to ask, and without one httpcore would take the connection for closed."""
