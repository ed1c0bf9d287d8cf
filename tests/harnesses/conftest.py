import pytest

from tests.harnesses.plays import REAL_KEY
from tests.support import machine


@pytest.fixture(autouse=True)
def _own_world(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", REAL_KEY)
    monkeypatch.setattr("taskbay.llm.client.FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def root(tmp_path):
    """Where a test's task goes. With no engine the test skips, before anything is downloaded."""
    machine.engine()
    machine.require_program("runc")
    return tmp_path / "set" / "task"


@pytest.fixture
def outside_harnesses(tmp_path, monkeypatch):
    (info := tmp_path / "site" / "tiny-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: tiny\nVersion: 1\n")
    entries = "tiny = tests.harnesses.tiny:HARNESS\nbroken = no_such_module:HARNESS\nodd = os:sep\n"
    (info / "entry_points.txt").write_text(f"[taskbay.harnesses]\n{entries}")
    monkeypatch.syspath_prepend(info.parent)
