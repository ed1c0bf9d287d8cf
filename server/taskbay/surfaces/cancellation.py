"""Cancelling a call over HTTP.

In the protocol versions with a handshake, a client cancels with a notification in another request, which a
stateless endpoint could not match to its call. So `initialize` hands out a session id, which is only a name:
nothing is kept under it. In the later versions a client just hangs up.
"""

import asyncio
import secrets
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import anyio
from mcp.server.context import CallNext, HandlerResult
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, REQUEST_CANCELLED
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Receive, Scope, Send

from taskbay.surfaces.toolbox import Context

_UNWATCHED_SECONDS = 0.25


class Cancellations:
    def __init__(self) -> None:
        self._running: dict[Hashable, anyio.CancelScope] = {}

    async def guard(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Server middleware: makes a request of a client with a session id cancellable."""
        key = ctx.request and _key(ctx.request.headers, ctx.request_id)
        if not key or key in self._running:
            return await call_next(ctx)
        with anyio.CancelScope() as self._running[key]:
            try:
                return await call_next(ctx)
            finally:
                del self._running[key]
        raise MCPError(code=REQUEST_CANCELLED, message="Request cancelled")

    def observe(self, scope: Scope, body: bytearray, send: Send) -> Send:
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
                if call := self._running.get(_key(Headers(scope=scope), id)):
                    call.cancel()
        return send


def cancels_by_disconnect(scope: Scope) -> bool:
    return Headers(scope=scope).get(MCP_PROTOCOL_VERSION_HEADER) in MODERN_PROTOCOL_VERSIONS


@contextmanager
def until_disconnect(receive: Receive) -> Iterator[None]:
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
