from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

import anthropic
import httpx2
import openai
import pytest

from taskbay import Bay
from taskbay.llm.client import ModelClient
from taskbay.llm.recording import TRANSCRIPT, read_calls
from taskbay.runs.rollouts.gateways import Gateways
from taskbay.surfaces import http
from taskbay.surfaces.access import Access
from tests.support.endpoint import Said, serving_endpoint
from tests.support.servers import ask, http_client
from tests.support.toy import write_toy

PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}


@pytest.fixture(autouse=True)
def _own_world(monkeypatch, toy_format):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("taskbay.llm.client.FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr("taskbay.llm.gateway.outages.QUIET_SECONDS", 0)


@dataclass
class Agent:
    """One episode's."""

    world: "World"
    episode: str
    url: str
    key: str

    @property
    def openai(self):
        return openai.AsyncOpenAI(**self._sdk_options)

    @property
    def anthropic(self):
        return anthropic.AsyncAnthropic(**self._sdk_options)

    @property
    def _sdk_options(self):
        return {"base_url": self.url, "api_key": self.key, "max_retries": 0, "http_client": self.world.http}

    async def post(self, api="chat", text="Hi", headers=None, **fields):
        said = {"input": text} if api == "responses" else {"messages": [{"role": "user", "content": text}]}
        headers = {"Authorization": f"Bearer {self.key}", **(headers or {})}
        return await self.world.http.post(self.url + PATHS[api], json=said | fields, headers=headers)

    async def submit(self, answer="wrong"):
        return await self.world.bay.submit(self.episode, answer)

    async def calls(self):
        return read_calls(await self.world.bay.read_episode_file(self.episode, TRANSCRIPT)).calls


@dataclass
class World:
    """A server with a model, the endpoint behind it, and an operator."""

    bay: Bay
    endpoint: object
    operator: object
    http: httpx2.AsyncClient
    gateways: Gateways
    real_key = "sk-real-0123456789"

    async def start(self, gateway=True, **arguments):
        return self.agent(
            await ask(self.operator, "start_episode", task="toy/t0", gateway=gateway, **arguments)
        )

    def agent(self, told):
        return Agent(self, told["episode"], told["gateway_url"], told["gateway_key"])


@pytest.fixture
def world(tmp_path):
    @asynccontextmanager
    async def open_world(script=None, api="chat", rows=(), **options):
        async with (
            serving_endpoint(script or Said("Hello")) as endpoint,
            aclosing(ModelClient("served", endpoint.base_url, World.real_key, api=api, **options)) as client,
            Bay.open(write_toy(tmp_path, *rows), sandbox="local") as bay,
            http.serving(
                bay,
                http.listen("127.0.0.1", 0),
                Access("127.0.0.1", None),
                gateways=(gateways := Gateways(bay, client)),
            ) as base,
            http_client(base + http.OPERATOR_PATH, None) as operator,
            httpx2.AsyncClient(verify=False, timeout=120) as agents_http,
        ):
            yield World(bay, endpoint, operator, agents_http, gateways)

    return open_world
