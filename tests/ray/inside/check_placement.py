import os
import secrets
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import docker
import psutil
import pytest

from taskbay.episodes import cleaning
from taskbay.model import BusyError, InfraError
from taskbay.sandboxes.base import Build, SandboxSpec, Service
from taskbay.sandboxes.contract.fixtures import output
from tests.ray.cluster import Node, server_folder
from tests.ray.patience import PATIENCE, until
from tests.support import machine

pytestmark = pytest.mark.anyio


def pending_demand():
    """What the autoscaler is told."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    demands = get_cluster_status(ray.get_runtime_context().gcs_address).resource_demands
    return [count.bundle for group in demands.placement_group_demand for count in group.bundles_by_count]


async def test_a_full_cluster_shows_its_demand_and_serves_it_later(
    provider, lease, head, worker, busybox_image
):
    spec, notes = SandboxSpec(image=busybox_image, cpus=1.5, memory_mb=300), []
    first, _ = [await lease.start(spec) for _ in range(2)]
    assert (len(head.containers()), len(worker.containers())) == (1, 1)

    async def third():
        await (await provider.start(spec, notes.append)).close()

    async with anyio.create_task_group() as group:
        group.start_soon(third)
        await until(lambda: pending_demand() == [{"CPU": 1.5, "memory": 300 * 2**20}])
        await until(lambda: notes)
        await first.close()
    assert notes[0] == "Waiting for a Ray node with 1.5 CPUs and 300 MB free"


async def test_forks_that_do_not_fit_their_node_are_refused_at_once(provider, lease, busybox_image):
    parent = await lease.start(SandboxSpec(image=busybox_image, memory_mb=3000))
    with pytest.raises(BusyError, match="3,000 MB free for each fork"):
        await parent.fork(2)
    assert await provider.list_handles() == {parent.handle}
    await until(lambda: not pending_demand())


async def test_demand_that_is_never_met_is_withdrawn(lease, busybox_image, monkeypatch):
    monkeypatch.setenv("TASKBAY_RAY_WAIT_MINUTES", "0.005")
    with pytest.raises(InfraError, match=r"no Ray node had 0\.1 CPUs and 1,000,000 MB free"):
        await lease.start(SandboxSpec(image=busybox_image, memory_mb=10**6))
    await until(lambda: not pending_demand())


async def test_a_build_travels_and_its_node_is_preferred(lease, head, worker, busybox_image, private):
    (private / "context").mkdir()
    (private / "context" / "file").write_text("first")
    (private / "context" / "link").symlink_to("/file")
    (private / "Dockerfile").write_text(f"FROM {busybox_image}\nCOPY . /\n")
    spec = SandboxSpec(image=Build(context=private / "context", dockerfile="../Dockerfile", network="none"))
    for _ in range(2):
        assert await output(await lease.start(spec), "cat /link") == "first"
    assert sorted([len(head.containers()), len(worker.containers())]) == [0, 2]
    (private / "context" / "file").write_text("second")
    assert await output(await lease.start(spec), "cat /link") == "second"
    with pytest.raises(InfraError, match="absent cannot be copied"):
        await lease.start(SandboxSpec(image=Build(context=private / "absent")))


async def test_services_and_connections(lease, base_image):
    listen = ("python3", "-m", "http.server", "80")
    probe = ("bash", "-c", ": < /dev/tcp/127.0.0.1/80")
    web = Service(name="web", spec=SandboxSpec(image=base_image), command=listen, healthcheck=probe)
    sandbox = await lease.start(SandboxSpec(image=base_image, services=(web,)))
    await (await sandbox.service("web")).write("/page", b"served")
    async with await sandbox.connect("web", 80) as stream:
        with anyio.move_on_after(0.1):
            await stream.receive()  # Must not swallow what comes later.
        await stream.send(b"GET /page HTTP/1.0\r\n\r\n")
        reply = b"".join([chunk async for chunk in stream])
    assert reply.startswith(b"HTTP/1.0 200") and reply.endswith(b"served")


@pytest.fixture(scope="class")
def bare(nodes):
    """A node with bubblewrap, an empty engine of its own and the most room, so Ray's own first choice."""
    folder = server_folder().with_name("engine")
    host = f"unix://{folder}.sock"
    command = ["dockerd", "--host", host, "--data-root", folder / "data", "--exec-root", folder / "exec"]
    command += ["--pidfile", f"{folder}.pid", "--bridge=none", "--iptables=false", "--storage-driver=vfs"]
    with subprocess.Popen(["unshare", "--mount", *command], stderr=subprocess.DEVNULL) as engine:
        node = Node("bare", cpus=16, TASKBAY_NODE_SANDBOX="bubblewrap", DOCKER_HOST=host)
        try:
            anyio.run(until, lambda: os.path.exists(f"{folder}.sock"))
            docker.APIClient(host, timeout=PATIENCE).ping()
            yield node.ready()
        finally:
            node.kill()
            engine.terminate()


@pytest.fixture
def unpublished(busybox_image):
    """An image that only the shared engine has, and what its registry, which is empty, has been asked."""
    asked = []

    class Registry(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as registry:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        image = f"127.0.0.1:{registry.server_port}/{secrets.token_hex(8)}:1"
        machine.engine().api.tag(busybox_image, *image.rsplit(":", 1))
        yield image, asked
        machine.engine().api.remove_image(image, force=True)
        registry.shutdown()


@pytest.mark.usefixtures("bare")
class TestWithABareNode:
    async def test_nodes_with_the_image_are_preferred_and_waited_for(self, provider, lease, unpublished):
        image, asked = unpublished
        assert await provider.has_image(image) and not await provider.has_image(f"{image}0")
        await (await lease.start(SandboxSpec(image=image))).close()
        assert not asked
        first, _ = [await lease.start(SandboxSpec(image=image, cpus=2)) for _ in range(2)]

        async def third():
            await (await provider.start(SandboxSpec(image=image))).close()

        async with anyio.create_task_group() as group:
            group.start_soon(third)
            await until(lambda: asked and pending_demand())
            await first.close()

    async def test_a_folder_travels_to_the_one_node_that_can_run_it(
        self, provider, lease, bare, busybox_root, private, home, monkeypatch
    ):
        root = shutil.copytree(busybox_root, private / "root", symlinks=True)
        with monkeypatch.context() as patch:
            patch.setenv("TASKBAY_RAY_LABELS", "name=head")
            refusal = await provider.obstacle(SandboxSpec(image=str(root)))
        assert f"Docker cannot run the path {root} " in refusal
        sandbox = await lease.start(SandboxSpec(image=str(root), workdir="/work"))
        assert await output(sandbox, "hostname; ls -ld /tmp | cut -c-10") == "sandbox\ndrwxrwxrwt\n"
        await lease.release()
        assert list(bare.home.rglob("busybox"))
        async for _ in cleaning.clean(home, days=0, keep_caches=False, dry_run=False, sandbox="ray"):
            pass
        assert not list(bare.home.rglob("busybox"))


async def test_an_idle_node_is_let_go_and_used_again(lease, head, worker, busybox_image, monkeypatch):
    def actors(node):
        return [
            each
            for each in node.processes()
            if each.is_running() and each.name().startswith("ray::NodeActor")
        ]

    monkeypatch.setenv("TASKBAY_RAY_LABELS", "name=head")
    kept = await lease.start(SandboxSpec(image=busybox_image))
    assert actors(worker)
    with monkeypatch.context() as patch:
        patch.setattr("taskbay.sandboxes.ray.node.IDLE_SECONDS", 0)
        await anyio.to_thread.run_sync(psutil.wait_procs, actors(worker), PATIENCE)
    assert not actors(worker) and await output(kept, "echo kept") == "kept\n"
    monkeypatch.setenv("TASKBAY_RAY_LABELS", "name=worker")
    await lease.start(SandboxSpec(image=busybox_image, workdir="/other"))
    assert len(worker.containers()) == 1
