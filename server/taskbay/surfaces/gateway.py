"""The HTTP side of the model gateways. A request's token says whose gateway it is for."""

import math
from collections.abc import Mapping
from functools import partial

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from taskbay.llm.gateway import requests
from taskbay.llm.gateway.calls import Outlet
from taskbay.llm.gateway.wire import AgentError
from taskbay.runs.rollouts.gateways import Gateways
from taskbay.surfaces.access import Access, bearer

MAX_REQUEST_BYTES = 32 * 2**20


class GatewayApp:
    def __init__(self, gateways: Gateways, access: Access, prefix: str) -> None:
        self._gateways, self._access, self._prefix = gateways, access, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A call goes on whether or not the agent reads its reply or stays connected.

        So it is always recorded and counted, and a slow reader never looks like a slow endpoint.
        """
        request = Request(scope, receive)
        writer, reader = anyio.create_memory_object_stream[Message](math.inf)

        def start(status: int, headers: Mapping[str, str]) -> None:
            raw = [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers.items()]
            writer.send_nowait({"type": "http.response.start", "status": status, "headers": raw})

        def write(data: bytes) -> None:
            writer.send_nowait({"type": "http.response.body", "body": data, "more_body": True})

        async def deliver() -> None:
            with reader:
                async for message in reader:
                    await send(message)
            await send({"type": "http.response.body"})

        # OpenAI's clients want a base URL with /v1, and Anthropic's one without. Either will do for both.
        path = "/v1" + scope["path"].removeprefix(self._prefix).removeprefix("/v1").removeprefix(
            "/v1"
        ).rstrip("/")
        is_beta = request.query_params.get("beta") == "true"
        asked = requests.Request(
            request.method, path, is_beta, request.headers, partial(_body, request), Outlet(start, write)
        )
        async with anyio.create_task_group() as group:
            group.start_soon(deliver)
            with writer:
                if gateway := await self._gateways.find(self._episode(request)):
                    await gateway.answer(asked)
                else:
                    asked.refuse(AgentError("the key is not that of a running episode's gateway", 401))

    def _episode(self, request: Request) -> str | None:
        """Anthropic's clients send either header, or both."""
        tokens = request.headers.get("x-api-key", ""), bearer(request.headers.get("authorization", ""))
        return next(filter(None, map(self._access.episode_of, tokens)), None)


async def _body(request: Request) -> bytes:
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_REQUEST_BYTES:
                raise AgentError(f"a request may have at most {MAX_REQUEST_BYTES // 2**20} MB", 413)
    except ClientDisconnect:
        raise AgentError("the connection was closed within the request") from None
    return b"".join(chunks)
