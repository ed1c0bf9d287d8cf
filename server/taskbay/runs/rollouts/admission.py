"""How an agent that is a program gets in: to its episode's tools, and to its model."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio

from taskbay.llm.faults import HopelessError, ProviderError
from taskbay.llm.gateway.gateway import GRACE_SECONDS, Gateway
from taskbay.runs.rollouts.gateways import Gateways
from taskbay.runs.rollouts.run import MAX_FAILURES_IN_A_ROW, Agent, Attempt

MODEL_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY")


@dataclass
class AgentServer:
    """A server on loopback that has nothing but the agents' MCP endpoint and the gateways."""

    port: int
    mcp_path: str
    gateway_path: str
    token_of: Callable[[str], str]
    connected: set[str]
    """The episodes whose agent has reached `mcp_path`. The server adds to it."""
    gateways: Gateways | None
    _outages_in_a_row: int = field(default=0, init=False)

    @asynccontextmanager
    async def admit(self, agent: Agent, attempt: Attempt) -> AsyncIterator["Admission"]:
        """Goes around all of `agent.play`, which need do nothing more about its model.

        The calls are saved before work is handed in, and on leaving. A call after the cap ends the episode as
        a limit does. After an outage any reward under 1 is null, and a lasting one stops the run.
        """

        def on_settled(outage: ProviderError | None) -> None:
            self._outages_in_a_row = self._outages_in_a_row + 1 if outage else 0
            if isinstance(outage, HopelessError):
                agent.obstacle = str(outage)
            elif self._outages_in_a_row >= MAX_FAILURES_IN_A_ROW:
                agent.obstacle = f"{self._outages_in_a_row} episodes in a row failed. The last: {outage}"

        episode, settings, gateway = attempt.view.episode, attempt.settings, None
        if self.gateways:
            settings.require_price(self.gateways.client.has_price, self.gateways.client.model)
            sampling = settings.request_fields(attempt.sample)
            gateway = self.gateways.open(episode, sampling, settings.cap, attempt.recording, on_settled)
        grace_seconds = 0
        try:
            yield Admission(self, episode, self.token_of(episode), gateway)
            grace_seconds = GRACE_SECONDS
        except anyio.get_cancelled_exc_class():
            if gateway:
                gateway.outages.note_time_out()
            raise
        finally:
            self.connected.discard(episode)
            if self.gateways:
                await self.gateways.close(episode, grace_seconds)


@dataclass(frozen=True)
class Admission:
    """One episode's. An agent that reaches the server through a forwarded port passes that as `port`."""

    server: AgentServer
    episode: str
    token: str = field(repr=False)
    """For the MCP endpoint and for the gateway."""
    gateway: Gateway | None

    @property
    def has_connected(self) -> bool:
        return self.episode in self.server.connected

    @property
    def has_called_model(self) -> bool:
        """If so, the agent has started, and how it ends is its own doing."""
        return self.gateway is not None and self.gateway.was_used

    def mcp_url(self, port: int | None = None) -> str:
        return self._url(self.server.mcp_path, port)

    def model_variables(self, port: int | None = None) -> dict[str, str]:
        if self.gateway is None:
            return {}
        url = self._url(self.server.gateway_path, port)
        return dict(zip(MODEL_VARIABLES, (f"{url}/v1", self.token, url, self.token), strict=True))

    def _url(self, path: str, port: int | None) -> str:
        return f"http://127.0.0.1:{port or self.server.port}{path}"
