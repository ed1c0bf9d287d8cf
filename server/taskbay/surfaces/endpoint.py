"""One MCP server as an HTTP endpoint whose calls can be cancelled.

In the protocol versions with a handshake, a client cancels with a notification in another request, which a
stateless endpoint could not match to its call. So `initialize` hands out a session id, which is only a name:
nothing is kept under it. In the later versions a client just hangs up.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from typing import Any

import anyio
from mcp.server import Server
from mcp.server.context import CallNext, HandlerResult
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, REQUEST_CANCELLED
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from taskbay.surfaces.messages import MAX_MESSAGE_BYTES, is_too_large, refusal
from taskbay.surfaces.toolbox import Context

_UNWATCHED_SECONDS = 0.25


class Endpoint:
    """Replies in plain JSON, which is faster, unless the request asks for progress and so needs a stream."""

    def __init__(self, server: Server[Any]) -> None:
        self._calls: dict[Hashable, anyio.CancelScope] = {}
        server.middleware.insert(0, self._cancellable)
        self._plain, self._streaming = (
            StreamableHTTPSessionManager(
                server, stateless=True, json_response=as_json, max_request_body_size=MAX_MESSAGE_BYTES
            )
            for as_json in (True, False)
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._plain.run(), self._streaming.run():
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, more = bytearray(), True
        while more and len(body) <= MAX_MESSAGE_BYTES:
            message = await receive()
            if message["type"] != "http.request":
                return
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if is_too_large(body):
            response = JSONResponse(refusal(body).model_dump(by_alias=True, exclude_unset=True), 413)
            await response(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        manager = self._streaming if b'"progressToken"' in body else self._plain
        protocol = Headers(scope=scope).get(MCP_PROTOCOL_VERSION_HEADER)
        is_watched = manager is self._plain and protocol in MODERN_PROTOCOL_VERSIONS
        with _until_disconnect(receive) if is_watched else nullcontext():
            await manager.handle_request(scope, replay, self._observe(scope, body, send))

    async def _cancellable(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Server middleware: makes a request of a client with a session id cancellable."""
        key = ctx.request and _key(ctx.request.headers, ctx.request_id)
        if not key or key in self._calls:
            return await call_next(ctx)
        with anyio.CancelScope() as self._calls[key]:
            try:
                return await call_next(ctx)
            finally:
                del self._calls[key]
        raise MCPError(code=REQUEST_CANCELLED, message="Request cancelled")

    def _observe(self, scope: Scope, body: bytearray, send: Send) -> Send:
        """Acts on a request that cancels or initializes, and gives what is to send its response."""
        if b'"initialize"' not in body and b'cancelled"' not in body:
            return send
        try:
            message = from_json(body)
        except ValueError:
            return send
        match message:
            case {"method": "initialize"}:
                return _with_session_id(send)
            case {"method": "notifications/cancelled", "params": {"requestId": str() | int() as id}}:
                if call := self._calls.get(_key(Headers(scope=scope), id)):
                    call.cancel()
        return send


@contextmanager
def _until_disconnect(receive: Receive) -> Iterator[None]:
    """Cancels the block if the client goes. The request's body must have been read.

    Only a call that takes a while is watched. The SDK starts a task for each, a fifth of a quick call's cost.
    """
    pending: asyncio.TimerHandle | asyncio.Task[None]

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        call.cancel()

    def start_watching() -> None:
        nonlocal pending
        pending = asyncio.create_task(watch())

    with anyio.CancelScope() as call:
        pending = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, start_watching)
        try:
            yield
        finally:
            pending.cancel()


def _key(headers: Headers, request_id: str | int | None) -> Hashable:
    session = headers.get(MCP_SESSION_ID_HEADER)
    return (headers.get("authorization"), session, request_id) if session and request_id is not None else None


def _with_session_id(send: Send) -> Send:
    async def sending(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)[MCP_SESSION_ID_HEADER] = secrets.token_hex(16)
        await send(message)

    return sending
