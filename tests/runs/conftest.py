import asyncio

import pytest

from tests.support.judge import fake_judge


@pytest.fixture(autouse=True)
def _own_world(monkeypatch, toy_format):
    """No test can reach an endpoint that the machine's variables name, and none waits between tries or
    stops a program that is slow to exit."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("taskbay.llm.client.FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr("taskbay.runs.rollouts.program.FAREWELL_SECONDS", 600)


@pytest.fixture
def skip_minutes(monkeypatch):
    """Puts the running event loop's clock forward, from any thread. A real time limit would be a race."""
    real_time, loop, skipped = asyncio.BaseEventLoop.time, None, 0

    def time(self):
        nonlocal loop
        loop = self
        return real_time(self) + skipped

    def skip(minutes):
        nonlocal skipped
        skipped += 60 * minutes
        loop.call_soon_threadsafe(lambda: None)

    monkeypatch.setattr(asyncio.BaseEventLoop, "time", time)
    return skip


@pytest.fixture
def server():
    with fake_judge(500) as scripted:
        yield scripted


@pytest.fixture
def image(tmp_path):
    """What the `local` provider takes as an image."""
    (folder := tmp_path / "image").mkdir()
    return str(folder)
