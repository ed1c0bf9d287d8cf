import os

import pytest

from taskbay.llm.client import ModelClient
from tests.support.judge import fake_judge
from tests.support.llama import llama  # noqa: F401
from tests.support.providers import PATHS


@pytest.fixture(autouse=True)
def _own_world(monkeypatch):
    """No test can reach an endpoint that the machine's variables name, and none waits between tries."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "TASKBAY_JUDGE_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr("taskbay.llm.client.FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr("taskbay.grading.judge.FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def server():
    with fake_judge(500) as scripted:
        yield scripted


@pytest.fixture
async def connect(server):
    """Gives a client of `server`, which then speaks that API and gives those replies."""
    clients = []

    def connect(api, *replies, key=None, **options):
        server.path, server.replies = PATHS[api], list(replies)
        clients.append(ModelClient("fake", server.base_url, key, api=api, **options))
        return clients[-1]

    yield connect
    for client in clients:
        await client.aclose()
