import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import extras, machine

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if extras.IS_ACTIVE:
        config.pluginmanager.register(extras)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Each test has a state folder of its own."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("TASKBAY_HOME", str(folder))
    monkeypatch.delenv("TASKBAY_TOKEN", raising=False)
    return folder


@pytest.fixture(scope="session")
def base_image():
    return machine.base_image()


@pytest.fixture
def toy_format(monkeypatch):
    """Installs the `toy` format through its entry point, here and in the servers that a test starts."""
    from taskbay.adapters import registry
    from tests.support.toy import PLUGIN

    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [PLUGIN, machine.ROOT])))
    registry.adapter_types.cache_clear()
    yield
    registry.adapter_types.cache_clear()
