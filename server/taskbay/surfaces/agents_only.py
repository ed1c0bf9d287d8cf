"""The server that `taskbay run` starts for programs. No operator's route and no page exists on it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import Receive, Scope, Send

from taskbay.bay import Bay
from taskbay.llm.client import ModelClient
from taskbay.runs.rollouts.admission import AgentServer
from taskbay.runs.rollouts.gateways import Gateways
from taskbay.surfaces import http
from taskbay.surfaces.access import Access
from taskbay.surfaces.agent import systems_server
from taskbay.surfaces.endpoint import Endpoint


class _App(http.AgentApp):
    def __init__(self, bay: Bay, access: Access, gateways: Gateways | None, systems_only: bool) -> None:
        super().__init__(bay, access, False, gateways)
        if systems_only:
            self.agent = Endpoint(systems_server(bay, http.episode_of_request))
        self.connected: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.route(scope)
        if app is self.agent:
            self.connected.add(scope[http.EPISODE])
        await app(scope, receive, send)


@asynccontextmanager
async def serving_agents(
    bay: Bay, client: ModelClient | None, *, systems_only: bool = False
) -> AsyncIterator[AgentServer]:
    """On a free port of loopback. With no `client` there are no gateways.

    With `systems_only`, agents get their tasks' own tools and none of ours.
    """
    access = Access("127.0.0.1", operator_token=None)
    gateways = Gateways(bay, client) if client else None
    app = _App(bay, access, gateways, systems_only)
    with http.listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        async with app.agent.running(), http.listening(app, listener):
            yield AgentServer(
                port, http.AGENT_PATH, http.GATEWAY_PATH, access.agent_token, app.connected, gateways
            )
