"""No Ray process runs in this one. The checks that need a cluster are in `inside/`."""

import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from taskbay.sandboxes.base import (
    SandboxBrokenError,
    SandboxFileTooLargeError,
    SandboxLostError,
    SandboxSpec,
    Service,
    Tenant,
)
from taskbay.sandboxes.providers import make_provider
from taskbay.sandboxes.ray import actor
from taskbay.sandboxes.ray.placement import Demand
from tests.support import machine

pytestmark = pytest.mark.anyio


@pytest.mark.timeout(1800)
def test_on_a_cluster(base_image):
    for module in ("ray", "psutil"):
        machine.require_module(module)
    for program in ("unshare", "ip", "bwrap", "busybox", "dockerd"):
        machine.require_program(program)
    machine.require(os.geteuid() == 0, "root, to make namespaces")
    from tests.ray.cluster import run_confined

    checks = sorted(Path(__file__).with_name("inside").glob("check_*.py"))
    options = ["-q", "-p", "no:cacheprovider", "-p", "no:huggingface_hub", "--durations=5", "--timeout=900"]
    inner = run_confined("-m", "pytest", *options, *checks, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(inner.stdout.decode())
    assert inner.returncode == 0


async def test_without_the_extra_the_remedy_is_named(home, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "pip install '.[ray]'" in await make_provider("ray", Tenant(home, "test")).obstacle()


async def test_clearing_up_after_a_dead_server_needs_no_cluster(home, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    provider = make_provider("ray", Tenant(home, "test"))
    assert await provider.reap(lambda server, handle: False) == 0
    await provider.retry_removals()
    with pytest.raises(SandboxLostError, match="ends with its server"):
        await provider.attach("ray-0")
    await provider.close()


def test_an_error_from_a_nodes_task_group_stays_the_agents():
    with pytest.raises(SandboxBrokenError, match="no shell"):
        actor.outcome(actor.failure(ExceptionGroup("group", [SandboxBrokenError("no shell")])))


class PluginError(SandboxLostError):
    pass


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (PluginError("gone"), SandboxLostError),
        (SandboxFileTooLargeError(1000), SandboxFileTooLargeError),
        (ConnectionRefusedError("nothing listens"), ConnectionRefusedError),
        (anyio.EndOfStream(), anyio.EndOfStream),
    ],
)
def test_a_nodes_error_keeps_its_words_and_its_nearest_shared_type(error, kind):
    with pytest.raises(kind) as raised:
        actor.outcome(actor.failure(error))
    assert (raised.type, str(raised.value)) == (kind, str(error))


@pytest.mark.parametrize(
    ("fields", "demand"),
    [
        ({}, Demand(0.1, 256)),
        ({"cpus": 1.5, "memory_mb": 4096}, Demand(1.5, 4096)),
        ({"cpus": 0, "memory_mb": 0}, Demand(0.1, 256)),
        ({"cpus": 2, "services": [Service(name="db", spec=SandboxSpec(image="db"))]}, Demand(2.1, 512)),
    ],
)
def test_demand_counts_services_and_fills_in_for_no_limit(fields, demand):
    assert Demand.of(SandboxSpec(image="any", **fields)) == demand
