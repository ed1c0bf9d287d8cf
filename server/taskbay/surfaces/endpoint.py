"""One MCP server as an HTTP endpoint."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from taskbay.surfaces.cancellation import Cancellations, cancels_by_disconnect, until_disconnect
from taskbay.surfaces.messages import MAX_MESSAGE_BYTES, is_too_large, refusal


class Endpoint:
    """Replies in plain JSON, which is faster, unless the request asks for progress and so needs a stream."""

    def __init__(self, server: Server[Any]) -> None:
        self._cancellations = Cancellations()
        server.middleware.insert(0, self._cancellations.guard)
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
        is_watched = manager is self._plain and cancels_by_disconnect(scope)
        with until_disconnect(receive) if is_watched else nullcontext():
            await manager.handle_request(scope, replay, self._cancellations.observe(scope, body, send))
