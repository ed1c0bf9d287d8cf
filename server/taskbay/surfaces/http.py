"""The HTTP server: the operator's `/mcp` and `/gym`, agents' `/agent/mcp` and `/gateway`, metrics, pages.

It speaks plain HTTP. A TLS proxy must pass on `Host` and wait as long as the longest command. `agent_url`
follows its `X-Forwarded-Proto`, from another machine only if `FORWARDED_ALLOW_IPS` has its address.
"""

import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from taskbay.runs.rollouts.gateways import Gateways

OPERATOR_PATH = "/mcp"
AGENT_PATH = "/agent/mcp"
GYM_PATH = "/gym"
GATEWAY_PATH = "/gateway"
EPISODE = "taskbay.episode"
# Longer than clients keep an idle connection, so that none reuses one that we are closing.
_KEEP_ALIVE_SECONDS = 620


class AgentApp:
    """What agents reach: their MCP endpoint and, if there are any, the gateways."""

    def __init__(self, bay: Bay, access: Access, prompt_tool: bool, gateways: "Gateways | None") -> None:
        self._access, self._gateways = access, gateways
        self._agent_server = agent_server(bay, episode_of_request, prompt_tool)
        self.agent = Endpoint(self._agent_server)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.route(scope)(scope, receive, send)

    def route(self, scope: Scope) -> ASGIApp:
        headers, path = Headers(scope=scope), scope["path"].rstrip("/")
        host, token = headers.get("host", ""), bearer(headers.get("authorization", ""))
        if not self._access.allows_host(host):
            return PlainTextResponse("This Host is not allowed: the server takes --allow-host NAME.\n", 421)
        if not self._access.allows_origin(headers.get("origin"), host):
            return PlainTextResponse("This Origin is not allowed.\n", 403)
        if path == AGENT_PATH:
            scope[EPISODE] = self._access.episode_of(token)
            return self.agent if scope[EPISODE] else _unauthorised("the agent_token from start_episode")
        if self._gateways and path.startswith(f"{GATEWAY_PATH}/"):
            from taskbay.surfaces.gateway import GatewayApp  # Late: most servers have no model.

            return GatewayApp(self._gateways, self._access, GATEWAY_PATH)
        return self._route_others(path, token)

    def _route_others(self, path: str, token: str) -> ASGIApp:
        return PlainTextResponse("Not found.\n", 404)


class App(AgentApp):
    def __init__(self, bay: Bay, access: Access, prompt_tool: bool, gateways: "Gateways | None") -> None:
        super().__init__(bay, access, prompt_tool, gateways)
        self._monitor = Monitor(bay)
        operator = operator_server(bay, self._agent_access, gateways)
        for server in (operator, self._agent_server):
            server.middleware.append(self._monitor.time_call)
        self.operator = Endpoint(operator)
        self.gym = GymEndpoint(bay)
        self._bay = bay

    @cached_property
    def _pages(self) -> ASGIApp:
        from taskbay.surfaces.explorer.app import Explorer  # Late: most servers never show a page.

        return Explorer(self._bay, self._access)

    def _route_others(self, path: str, token: str) -> ASGIApp:
        if path == OPERATOR_PATH:
            return self.operator if self._access.is_operator(token) else _unauthorised("the operator's token")
        if path == GYM_PATH:
            return self.gym if self._access.is_operator(token) else _unauthorised("the operator's token")
        if path == "/healthz":
            return self._monitor.health()
        if path == "/metrics":
            is_allowed = self._access.is_operator(token)
            return self._monitor.metrics() if is_allowed else _unauthorised("the operator's token")
        return self._pages

    def _agent_access(self, context: Context, episode: str) -> Mapping[str, str]:
        def url(path: str) -> str:
            return str(context.request.url.replace(path=path, query="")) if context.request else path

        token = self._access.agent_token(episode)
        access = {"agent_url": url(AGENT_PATH), "agent_token": token}
        if self._gateways and episode in self._gateways:
            access |= {"gateway_url": url(f"{GATEWAY_PATH}/v1"), "gateway_key": token}
        return access


def episode_of_request(context: Context) -> str:
    return str(context.request.scope[EPISODE]) if context.request else ""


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
    bay: Bay,
    listener: socket.socket,
    access: Access,
    *,
    prompt_tool: bool = False,
    gateways: "Gateways | None" = None,
) -> AsyncIterator[str]:
    """Serves until the block is left, and gives the base URL. `prompt_tool` is as in `agent_server`."""
    app = App(bay, access, prompt_tool, gateways)
    async with (
        app.operator.running(),
        app.agent.running(),
        app.gym.running(),
        listening(app, listener) as base,
    ):
        try:
            yield base
        finally:
            if gateways:
                await gateways.close_all()


@asynccontextmanager
async def listening(app: ASGIApp, listener: socket.socket) -> AsyncIterator[str]:
    """Gives the base URL."""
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
    async with anyio.create_task_group() as group:
        group.start_soon(serve)
        group.start_soon(accept)
        try:
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            accepting.cancel()
            server.should_exit = True
