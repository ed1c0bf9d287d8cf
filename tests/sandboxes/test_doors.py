"""What the contract cannot ask of a door: a restart of its sandbox, and an engine's own ways."""

import pytest

from taskbay.model import InfraError
from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.contract.doors import assert_leads_out
from taskbay.sandboxes.lease import Lease
from tests.sandboxes.test_oci import require_oci
from tests.support import machine


@pytest.mark.parametrize("name", ["docker", "oci", "bubblewrap"])
async def test_a_door_keeps_its_port_when_the_sandbox_is_restarted(
    open_provider, busybox_root, request, name
):
    image = request.getfixturevalue("busybox_image") if name == "docker" else str(busybox_root)
    if name == "oci":
        require_oci()
    if name == "bubblewrap":
        machine.require_program("bwrap")
    async with Lease(open_provider(name)) as lease:
        sandbox = await lease.start(SandboxSpec(image=image, has_door=True))
        door = await sandbox.listen()
        port = door.port
        await sandbox.channels.restart(unless_since=0)
        assert (sandbox.channels.restarts, door.port) == (1, port)
        await assert_leads_out(sandbox, door)


async def test_an_engine_that_cannot_run_our_python_takes_another_image(start, base_image, home, monkeypatch):
    sandbox = await start(has_door=True)
    monkeypatch.setenv("TASKBAY_DOOR_IMAGE", "taskbay-test/busybox:1")
    with pytest.raises(InfraError, match="TASKBAY_DOOR_IMAGE may name any image that has python3"):
        await sandbox.listen()
    monkeypatch.setenv("TASKBAY_DOOR_IMAGE", base_image)
    await assert_leads_out(sandbox, await sandbox.listen())
    await sandbox.close()
    assert not machine.engine().api.containers(all=True, filters={"label": f"taskbay.home={home}"})
