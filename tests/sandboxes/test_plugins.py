"""Providers that another package installs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from taskbay.bay import Bay
from taskbay.model import InputError
from taskbay.sandboxes.base import SandboxSpec, Tenant
from taskbay.sandboxes.providers import make_provider
from tests.support.faults import folders
from tests.support.toy import write_toy

PLUGIN = Path(__file__).with_name("plugin")
DYING_SERVER = """
import anyio, os, sys
from taskbay.bay import Bay

async def main():
    async with Bay.open(sys.argv[1], sandbox="outside") as bay:
        assert (await bay.start_episode("t0")).status == "running"
        os._exit(0)

anyio.run(main)
"""


@pytest.fixture(autouse=True)
def installed(toy_format, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(PLUGIN), prepend=os.pathsep)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "image").mkdir()
    return write_toy(tmp_path, {"image": str(tmp_path / "image")})


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


async def test_a_task_is_solved_in_an_outside_sandbox(source):
    async with Bay.open(source, sandbox="outside") as bay:
        assert (await bay.solve("t0")).reward == 1


def test_a_dead_servers_outside_sandbox_is_cleaned(source, home):
    python("-c", DYING_SERVER, source)
    assert len(list(home.glob("sandboxes/outside/live/*"))) == 1
    python("-m", "taskbay", "clean")
    assert folders(home) == set()


def test_doctor_checks_outside_providers_and_names_a_broken_one():
    lines = map(json.loads, python("-m", "taskbay", "doctor", "--json").splitlines())
    reasons = {line["check"]: line["reason"] for line in lines}
    assert reasons["sandbox outside"] is None and "no_such_module" in reasons["sandbox broken"]
    assert "sandbox ray" not in reasons


def test_listing_imports_no_provider():
    script = "import sys; from taskbay.sandboxes.providers import NAMES; print(*NAMES); print(*sys.modules)"
    names, modules = (set(line.split()) for line in python("-c", script).splitlines())
    assert {"auto", "docker", "bubblewrap", "local", "ray", "outside"} <= names
    assert not modules & {"outside_provider", "ray", "taskbay.sandboxes.docker", "taskbay.sandboxes.ray"}


@pytest.mark.parametrize(("name", "cause"), [("broken", "no_such_module"), ("stranger", "is not a")])
def test_a_provider_that_does_not_load_is_named(home, name, cause):
    with pytest.raises(InputError, match=f"'{name}'.*{cause}"):
        make_provider(name, Tenant(home, "test"))


def test_a_plugin_cannot_replace_a_built_in_provider(home):
    assert type(make_provider("local", Tenant(home, "test"))).__name__ == "LocalProvider"


async def test_auto_goes_by_rank_and_a_spec_is_held_to_the_declaration(home):
    provider = await make_provider("auto", Tenant(home, "test")).resolve()
    assert await provider.obstacle(SandboxSpec(image="any", memory_mb=64)) is None
    refusal = await provider.refusal(SandboxSpec(image="any", user="agent"))
    assert "the nameless sandbox cannot give a second user" in refusal
