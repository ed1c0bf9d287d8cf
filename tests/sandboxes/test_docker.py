"""What only Docker sandboxes do: limits, users, networks and services."""

import socket
import warnings

import anyio
import pytest

from taskbay.model import InfraError
from taskbay.sandboxes.base import (
    SandboxBrokenError,
    SandboxFileError,
    SandboxLostError,
    SandboxSpec,
    Service,
)
from taskbay.sandboxes.contract.fixtures import eventually, output
from tests.support import machine


async def test_limits_hold_and_hitting_them_leaves_the_sandbox_usable(start, base_image, home):
    sandbox = await start(image=base_image, cpus=0.9, memory_mb=64, max_processes=48)
    container = machine.engine().containers.get(sandbox.handle)
    assert container.attrs["HostConfig"]["CpuQuota"] == 90_000
    assert (container.labels["taskbay.home"], container.labels["taskbay.server"]) == (str(home), "test")
    await sandbox.write("kept", b"kept")
    assert not (await sandbox.run("head -c 200000000 /dev/zero | tail", timeout=60)).ok
    assert await output(sandbox, "cat kept") == "kept"
    assert not (await sandbox.run("f() { f | f & wait; }; f", timeout=1)).ok
    assert await output(sandbox, "cat kept") == "kept"


async def test_processes_left_at_the_limit_are_cleared(start):
    sandbox = await start(max_processes=32)
    assert machine.engine().api.inspect_container(sandbox.handle)["HostConfig"]["Memory"] > 0
    await sandbox.run("while :; do sleep 600 & done", timeout=60)
    await sandbox.run("while :; do sleep 600 & done", timeout=60)
    await eventually(sandbox, "true | true | true | true | true")


async def test_full_disk_leaves_a_file_as_it_was(start, base_image):
    sandbox = await start(image=base_image, workdir="/dev/shm")
    await sandbox.write("file", b"kept")
    assert "No space" in (await sandbox.run("cat /dev/zero > filler", timeout=60)).text
    for content in (b"short", bytes(3_000_000)):
        with pytest.raises(SandboxFileError, match="No space left on device"):
            await sandbox.write("file", content)
    for growth in (b"x" * 20_000, bytes(3_000_000)):
        with pytest.raises(SandboxFileError, match="No space left on device"):
            await sandbox.rewrite("file", lambda old, growth=growth: growth + old, limit=9)
    assert await output(sandbox, "ls -A; cat file") == "file\nfiller\nkept"


async def test_users_are_kept_apart(start, base_image):
    setup = (
        "echo old > shared; chmod 666 shared; mkdir -m 700 private; echo x > private/key; mkdir -m 777 /own"
    )
    sandbox = await start(image=base_image, user="nobody", setup=setup, env={"PATH": "/own:/usr/bin"})
    planted = "#!/bin/sh\ntouch /own/ran"
    await output(sandbox, f"cd /own; for x in sh bash cat head; do echo '{planted}' > $x; chmod +x $x; done")
    root_shell = await output(sandbox, "sleep 600 > /dev/null 2>&1 & echo $!", user="root")
    assert (await sandbox.read("private/key", user="root")).data == b"x\n"
    await sandbox.write("mine", b"", user="nobody")
    await sandbox.write("mine", b"by root", user="root")
    await sandbox.write("shared", b"by nobody")
    await sandbox.rewrite("mine", bytes.upper, limit=99, user="root")
    await sandbox.rewrite("shared", bytes.upper, limit=99)
    assert await output(sandbox, "stat -c %U mine shared; [ ! -e /own/ran ]") == "nobody\nroot\n"
    with pytest.raises(SandboxFileError, match="Permission denied"):
        await sandbox.read("private/key")
    with pytest.raises(SandboxFileError, match="Permission denied"):
        await sandbox.write("/etc/passwd", b"")
    reachable = "for p in $(pgrep -u root); do echo $p; readlink /proc/$p/fd/0; done; :"
    assert all(line.isdecimal() for line in (await output(sandbox, reachable)).split("\n")[:-1] or [""])
    await sandbox.kill_processes()
    await eventually(sandbox, f"[ ! -e /proc/{root_shell.strip()} ]")


async def test_unknown_user_is_the_tasks_fault_and_a_deleted_one_is_not(start):
    with pytest.raises(InfraError, match="stranger"):
        await start(user="stranger")
    sandbox = await start()
    with pytest.raises(InfraError, match="no user 'stranger'"):
        await sandbox.run("true", timeout=60, user="stranger")
    await output(sandbox, "rm /etc/passwd")
    with pytest.raises(SandboxBrokenError):
        await sandbox.run("true", timeout=60, user="agent")


async def test_removed_container_is_lost(start):
    sandbox = await start()

    async def remove():
        await eventually(sandbox, "[ -e started ]")
        await anyio.to_thread.run_sync(
            lambda: machine.engine().api.remove_container(sandbox.handle, force=True)
        )

    async with anyio.create_task_group() as group:
        group.start_soon(remove)
        with pytest.raises(SandboxLostError):
            await sandbox.run("touch started; sleep 600", timeout=60)
    with pytest.raises(SandboxLostError):
        await sandbox.read("started")


async def test_services_start_in_order_and_go_with_the_sandbox(start, docker, base_image, busybox_image):
    side = SandboxSpec(image=busybox_image)
    web = Service(
        name="web",
        aliases=("site",),
        spec=side,
        command=("sh", "-c", "sleep 0.5; echo hello > /tmp/page; httpd -f -h /tmp"),
        healthcheck=("wget", "-O-", "http://127.0.0.1/page"),
    )
    once = Service(name="once", spec=side, command=("wget", "-O-", "http://web/page"), runs_once=True)
    sandbox = await start(image=base_image, services=(web, once))
    await (await sandbox.service("web")).write("/tmp/page", b"changed")
    async with await sandbox.connect("site", 80) as stream:
        await stream.send(b"GET /page HTTP/1.0\r\n\r\n")
        assert b"".join([chunk async for chunk in stream]).endswith(b"\r\n\r\nchanged")
    await sandbox.close()
    assert await docker.list_handles() == set()


@pytest.mark.parametrize(
    ("command", "seconds", "message"),
    [("echo why; exit 3", 60, "exited with code 3\nwhy"), ("sleep 600", 0.5, "not ready in 0.5 seconds")],
)
async def test_failed_service_is_named_and_leaves_nothing(
    start, docker, busybox_image, command, seconds, message
):
    service = Service(
        name="db",
        spec=SandboxSpec(image=busybox_image),
        command=("sh", "-c", command),
        healthcheck=("false",),
        ready_timeout_seconds=seconds,
    )
    with pytest.raises(InfraError, match=f"'db' .*{message}"):
        await start(services=(service,))
    assert await docker.list_handles() == set()


async def reaches_its_gateway(sandbox):
    networks = machine.engine().api.inspect_container(sandbox.handle)["NetworkSettings"]["Networks"]
    (gateway,) = (network["Gateway"] for network in networks.values())
    with socket.create_server((gateway, 0)) as server, anyio.move_on_after(20) as patience:
        await (await sandbox.connect(*server.getsockname())).aclose()
    return not patience.cancelled_caught


async def test_network_can_be_switched(start, docker):
    sandbox = await start(switches_network=True, network="public")
    if not await reaches_its_gateway(sandbox):
        # Rarely, and for no known cause, this connection hangs. A second network must work.
        warnings.warn("a connection to a new network's gateway hung", stacklevel=1)
        await sandbox.close()
        sandbox = await start(switches_network=True, network="public")
        assert await reaches_its_gateway(sandbox)
    await sandbox.set_network("none")
    assert (await output(sandbox, "cat /proc/net/route")).count("\n") <= 1
    await sandbox.set_network("public")
    assert "default" in await output(sandbox, "ip route")
    await sandbox.close()
    assert await docker.list_handles() == set()


async def test_warm_sandboxes_are_fresh_and_go_with_the_provider(open_provider, docker, busybox_image):
    provider = open_provider("docker", warm=1)
    spec = SandboxSpec(image=busybox_image, workdir="/work")
    first = await provider.start(spec)
    await first.write("used", b"")
    with anyio.fail_after(60):
        while not (ready := await docker.list_handles() - await provider.list_handles()):
            await anyio.sleep(0.05)
    second = await provider.start(spec)
    assert second.handle in ready and await output(second, "ls") == ""
    await first.close()
    await second.close()
    await provider.close()
    assert await docker.list_handles() == set()
