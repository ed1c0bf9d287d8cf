"""These run in a trainer's environment, which may have only taskbay-client."""

import json
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from taskbay.training import Gym


@pytest.fixture(scope="session")
def config():
    return Path(os.environ["TASKBAY_TEST_CONFIG"])


@pytest.fixture(scope="session")
def url(config):
    assert not find_spec("taskbay.bay")
    command = [os.environ["TASKBAY_TEST_PYTHON"], "-m", "taskbay", "serve", "--config", config]
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[3])}
    with subprocess.Popen(
        [*command, "--http", "8765", "--json"], stdout=subprocess.PIPE, env=variables
    ) as server:
        try:
            told = json.loads(server.stdout.readline())
            os.environ["TASKBAY_TOKEN"] = told["token"]
            yield told["url"]
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def gym(request, config):
    is_whole = find_spec("taskbay.bay")
    with Gym(config=config) if is_whole else Gym.connect(request.getfixturevalue("url")) as gym:
        yield gym


@pytest.fixture(autouse=True)
def no_episode_is_left_open(gym, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    statuses = {each["status"] for each in gym.call("list_episodes", limit=1000)["episodes"]}
    assert not statuses & {"starting", "running"}
