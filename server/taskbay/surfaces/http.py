"""The HTTP server: `/mcp` for the operator, `/agent/mcp` for agents, `/gym`, monitoring, and the pages."""

import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property

import anyio
import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from taskbay.bay import Bay
from taskbay.model import InputError
from taskbay.surfaces import connections
from taskbay.surfaces.access import Access, bearer
from taskbay.surfaces.agent import agent_server
from taskbay.surfaces.endpoint import Endpoint
from taskbay.surfaces.gym import GymEndpoint
from taskbay.surfaces.monitoring import Monitor
from taskbay.surfaces.operator import operator_server
from taskbay.surfaces.toolbox import Context

OPERATOR_PATH = "/mcp"
AGENT_PATH = "/agent/mcp"
GYM_PATH = "/gym"
_EPISODE = "taskbay.episode"
# Longer than clients keep an idle connection, so that none reuses one that we are closing.
_KEEP_ALIVE_SECONDS = 620


class App:
    def __init__(self, bay: Bay, access: Access, prompt_tool: bool) -> None:
        self._access = access
        self._monitor = Monitor(bay)
        servers = operator_server(bay, self._agent_access), agent_server(bay, _episode_of, prompt_tool)
        for server in servers:
            server.middleware.append(self._monitor.time_call)
        self.operator, self.agent = map(Endpoint, servers)
        self.gym = GymEndpoint(bay)
        self._bay = bay

    @cached_property
    def _pages(self) -> ASGIApp:
        from taskbay.surfaces.explorer.app import Explorer  # Late: most servers never show a page.

        return Explorer(self._bay, self._access)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._route(scope)(scope, receive, send)

    def _route(self, scope: Scope) -> ASGIApp:
        headers, path = Headers(scope=scope), scope["path"].rstrip("/")
        host, token = headers.get("host", ""), bearer(headers.get("authorization", ""))
        if not self._access.allows_host(host):
            return PlainTextResponse("This Host is not allowed: the server takes --allow-host NAME.\n", 421)
        if not self._access.allows_origin(headers.get("origin"), host):
            return PlainTextResponse("This Origin is not allowed.\n", 403)
        if path == OPERATOR_PATH:
            return self.operator if self._access.is_operator(token) else _unauthorised("the operator's token")
        if path == GYM_PATH:
            return self.gym if self._access.is_operator(token) else _unauthorised("the operator's token")
        if path == AGENT_PATH:
            scope[_EPISODE] = self._access.episode_of(token)
            return self.agent if scope[_EPISODE] else _unauthorised("the agent_token from start_episode")
        if path == "/healthz":
            return self._monitor.health()
        if path == "/metrics":
            is_allowed = self._access.is_operator(token)
            return self._monitor.metrics() if is_allowed else _unauthorised("the operator's token")
        return self._pages

    def _agent_access(self, context: Context, episode: str) -> Mapping[str, str]:
        url = str(context.request.url.replace(path=AGENT_PATH, query="")) if context.request else AGENT_PATH
        return {"agent_url": url, "agent_token": self._access.agent_token(episode)}


def _episode_of(context: Context) -> str:
    return str(context.request.scope[_EPISODE]) if context.request else ""


def _unauthorised(what: str) -> PlainTextResponse:
    return PlainTextResponse(
        f"Send {what} as `Authorization: Bearer TOKEN`.\n", 401, {"WWW-Authenticate": "Bearer"}
    )


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's, which has episodes to close."""
        yield


def listen(host: str, port: int) -> socket.socket:
    """Port 0 is any free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@asynccontextmanager
async def serving(
    bay: Bay, listener: socket.socket, access: Access, *, prompt_tool: bool = False
) -> AsyncIterator[str]:
    """Serves until the block is left, and gives the base URL. `prompt_tool` is as in `agent_server`."""
    app = App(bay, access, prompt_tool)
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    server, accepting = _Server(config), anyio.CancelScope()

    async def serve() -> None:
        with anyio.CancelScope(shield=True):
            await server.serve(sockets=[])

    async def accept() -> None:
        with accepting, listener:
            await connections.accept(listener, server)

    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    async with (
        app.operator.running(),
        app.agent.running(),
        app.gym.running(),
        anyio.create_task_group() as group,
    ):
        group.start_soon(serve)
        group.start_soon(accept)
        try:
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            accepting.cancel()
            server.should_exit = True
