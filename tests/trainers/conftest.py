"""These tests need torch. `.ci/trainers` runs them, each trainer's in an environment of its own."""

import pytest

from taskbay.training import Gym
from tests.support import machine
from tests.trainers.tasks import write_config

collect_ignore_glob = ["test_*.py"]  # A file that is named on the command line is still collected.


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(machine.ROOT))
    return write_config(tmp_path)


@pytest.fixture
def gym(config):
    with Gym(config=config) as gym:
        yield gym
