"""With no Docker, `auto` may take oci, and must still run whatever it runs on bubblewrap."""

import socket
import subprocess

import pytest

from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.contract.fixtures import output
from taskbay.sandboxes.lease import Lease
from tests.sandboxes.test_oci import require_oci, require_root
from tests.support import machine


@pytest.fixture
def auto(open_provider, monkeypatch, tmp_path):
    require_oci()
    machine.require_program("bwrap")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    return open_provider("auto")


@pytest.mark.parametrize(("name", "value"), [("lack", lambda: "`slirp4netns`"), ("CONNECT", "echo broken")])
async def test_with_no_slirp_the_hosts_network_is_shared(
    auto, busybox_root, monkeypatch, caplog, name, value
):
    monkeypatch.setattr(f"taskbay.sandboxes.oci.network.{name}", value)
    assert (await auto.resolve()).name == "oci"
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with Lease(auto) as lease:
            sandbox = await lease.start(SandboxSpec(image=str(busybox_root), network="public"))
            await (await sandbox.connect("127.0.0.1", server.getsockname()[1])).aclose()
    assert "share the host's" in caplog.text


async def test_sharing_can_be_refused(auto, busybox_root, monkeypatch):
    monkeypatch.setattr("taskbay.sandboxes.oci.network.lack", lambda: "`slirp4netns`")
    monkeypatch.setenv("TASKBAY_OCI_HOST_NETWORK", "0")
    assert "slirp4netns" in await auto.obstacle(SandboxSpec(image=str(busybox_root), network="public"))


async def test_a_state_folder_that_holds_no_overlay_is_left_to_bubblewrap(
    auto, open_provider, home, tmp_path
):
    require_root()
    state, parts = home / "sandboxes", [tmp_path / name for name in ("lower", "upper", "work")]
    for folder in (state, *parts):
        folder.mkdir(parents=True)
    options = "lowerdir={},upperdir={},workdir={}".format(*parts)
    subprocess.run(["mount", "-t", "overlay", "-o", options, "overlay", state], check=True)
    try:
        assert "state folder" in await open_provider("oci").obstacle()
        assert (await auto.resolve()).name == "bubblewrap"
    finally:
        subprocess.run(["umount", "--lazy", state], check=True)


async def test_with_no_loop_device_the_disk_is_watched(auto, busybox_root, monkeypatch):
    def refuse(file):
        raise PermissionError

    monkeypatch.setattr("taskbay.sandboxes.oci.disks._attach", refuse)
    async with Lease(auto) as lease:
        sandbox = await lease.start(SandboxSpec(image=str(busybox_root), disk_mb=1))
        await output(sandbox, "head -c 2000000 /dev/zero > /file")
        assert await sandbox.written_bytes() >= 2_000_000


async def test_what_bubblewrap_left_is_taken_over_and_counted_once(auto, open_provider, busybox_root):
    left = await open_provider("bubblewrap").start(SandboxSpec(image=str(busybox_root), setup="touch /made"))
    await left.channels.close()
    assert (await auto.resolve()).name == "oci"
    sandbox = await auto.attach(left.handle)
    await output(sandbox, "[ -e /made ]")
    await sandbox.close()
    await left.close()
    assert await auto.clean(dry_run=True) == await auto.clean() == 1
