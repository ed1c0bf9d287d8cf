"""Joining a cluster, and leaving it, as a process of its own."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from taskbay.model import InfraError
from taskbay.sandboxes.base import Tenant
from taskbay.sandboxes.providers import make_provider
from taskbay.sandboxes.ray.cluster import probe
from tests.ray.cluster import lean_environment
from tests.ray.patience import PATIENCE, until

pytestmark = pytest.mark.anyio


def serve(*arguments, **variables):
    command = [sys.executable, "-m", "tests.ray.inside.server", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=lean_environment() | variables, text=True, **pipes)


def until_ready(server):
    told = ""
    while (line := server.stderr.readline()) != "ready\n":
        assert line, told
        told += line
    return told


async def test_a_killed_server_leaves_no_sandbox(head, worker, busybox_image):
    with serve(busybox_image, "1.5", "1.5") as server:
        try:
            until_ready(server)
            assert head.containers() and worker.containers()
        finally:
            server.kill()
        assert server.stdout.read() == ""
    await until(lambda: not head.containers() and not worker.containers())


def test_a_local_cluster_is_quiet_and_ends_with_its_server(busybox_image, private):
    with serve(busybox_image, "0.1", RAY_ADDRESS="", RAY_TMPDIR=str(private)) as server:
        try:
            assert "huge: the local Ray cluster has no node with 10000 CPUs" in until_ready(server)
            cluster = psutil.Process(server.pid).children(recursive=True)
            assert "raylet" in [process.name() for process in cluster]
        finally:
            server.terminate()
        assert (*server.communicate(timeout=PATIENCE), server.returncode) == ("", "closed\n", 0)
    assert not psutil.wait_procs(cluster, PATIENCE)[1]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RAY_ADDRESS": "127.0.0.1:1"}, "no Ray cluster answers at 127.0.0.1:1"),
        ({"RAY_AUTH_TOKEN": "wrong"}, "RAY_AUTH_TOKEN"),
    ],
)
def test_no_cluster_is_a_refusal(head, variables, message):
    with serve("any", **variables) as server:
        out, errors = server.communicate(timeout=PATIENCE)
    assert (out, server.returncode) == ("", 1) and message in errors


def test_another_programs_port_is_a_refusal():
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as web:
        threading.Thread(target=web.handle_request, daemon=True).start()
        with pytest.raises(InfraError, match="another program does"):
            probe(f"127.0.0.1:{web.server_port}")


def test_a_client_address_is_a_refusal():
    with pytest.raises(InfraError, match="must be the head node's HOST:PORT"):
        probe("ray://127.0.0.1:1")


async def test_malformed_labels_are_refused(home, monkeypatch):
    monkeypatch.setenv("TASKBAY_RAY_LABELS", "name")
    assert "KEY=VALUE" in await make_provider("ray", Tenant(home, "test")).obstacle()
