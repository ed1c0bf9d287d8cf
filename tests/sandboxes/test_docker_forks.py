"""Forks of containers, and containers under restrictions."""

import pytest

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, SandboxFileError, SandboxLostError, SandboxSpec, Service
from taskbay.sandboxes.contract.fixtures import eventually, output
from tests.support import machine

HARDENED = {"cap_drop": ("ALL",), "no_new_privileges": True, "read_only": True}


def fork_images(home):
    return machine.engine().api.images(all=True, filters={"label": [f"taskbay.home={home}", "taskbay.fork"]})


async def test_forks_have_the_files_and_limits_but_no_processes(start, docker, home):
    parent = await start(user="agent", env={"WORD": "kept"}, memory_mb=64)
    await output(parent, "echo 1 > file; sleep 600 > /dev/null 2>&1 &")
    first, second = await parent.fork(2)
    await parent.close()
    await first.write("file", b"2")
    assert await output(second, "cat file; echo $WORD $(id -un) $PWD") == "1\nkept agent /work\n"
    assert "sleep 600" not in await output(second, "ps")
    assert machine.engine().api.inspect_container(second.handle)["HostConfig"]["Memory"] == 64 * 2**20
    assert await docker.list_handles() == {first.handle, second.handle}
    await first.close()
    assert len(fork_images(home)) == 1
    await second.close()
    assert fork_images(home) == []
    with pytest.raises(SandboxLostError):
        await parent.fork(1)


async def test_forks_of_forks_leave_nothing_after_a_killed_server(start, open_provider, home):
    sandbox = await start()
    for depth in range(3):
        await output(sandbox, f"printf {depth} >> path")
        parent, (sandbox,) = sandbox, await sandbox.fork(1)
        await parent.close()
    await sandbox.channels.close()
    later = open_provider("docker")
    (last,) = await (await later.attach(sandbox.handle)).fork(1)
    assert await output(last, "cat path") == "012"
    await last.channels.close()
    assert await later.reap(lambda server, handle: False) == 2
    assert fork_images(home) == []


async def test_a_fork_has_its_own_copy_of_volumes(start, busybox_image, tmp_path, home):
    steps = "RUN mkdir /data && touch /data/deleted\nVOLUME /data"
    (tmp_path / "Dockerfile").write_text(f"FROM {busybox_image}\n{steps}")
    setup = "echo 1 > /data/file; chown -R agent /data; chmod 750 /data; touch /set-up"
    parent = await start(image=Build(context=tmp_path), setup=setup, user="agent", **HARDENED)
    await output(parent, "rm /data/deleted && touch /tmp/scratch")
    (fork,) = await parent.fork(1)
    await output(parent, "echo 2 > /data/file")
    seen = await output(fork, "ls /data /set-up /tmp/scratch; cat /data/file; stat -c '%U %a' /data /tmp")
    assert seen.split() == ["/set-up", "/tmp/scratch", "/data:", "file", "1", "agent", "750", "root", "1777"]
    await fork.write("/data/file", b"3")
    await parent.close()
    await fork.close()
    assert fork_images(home) == []


async def test_a_fork_can_switch_its_own_network(start):
    parent = await start(switches_network=True, network="public")
    (fork,) = await parent.fork(1)
    await parent.close()
    assert "default" in await output(fork, "ip route")
    await fork.set_network("none")
    assert await output(fork, "ip route") == ""
    await fork.close()


async def test_what_cannot_be_copied_is_not_forked(start, busybox_image):
    side = Service(name="db", spec=SandboxSpec(image=busybox_image), command=("sleep", "600"))
    for fields, message in (({"services": (side,)}, "side services"), ({"tmpfs": ("/run",)}, "memory.*/run")):
        with pytest.raises(InfraError, match=message):
            await (await start(**fields)).fork(1)


async def test_restrictions_hold_and_leave_set_up_and_files_working(start):
    setup = "echo set > /etc/set; chown agent /etc/set; echo image > /work/old"
    sandbox = await start(setup=setup, writable=("/work",), tmpfs=("/fast:exec",), **HARDENED)
    status = await output(sandbox, "grep -E 'CapEff|NoNewPrivs' /proc/self/status")
    assert status.split() == ["CapEff:", "0" * 16, "NoNewPrivs:", "1"]
    for path in ("new", "/tmp/new", "/fast/new"):
        await sandbox.write(path, b"#!/bin/sh\necho ran")
    assert await output(sandbox, "cat /etc/set old; chmod +x /fast/new; /fast/new") == "set\nimage\nran\n"
    assert await output(sandbox, "stat -f -c %T /fast") == "tmpfs\n"
    with pytest.raises(SandboxFileError, match="Read-only"):
        await sandbox.write("/etc/new", b"")
    assert await sandbox.written_bytes() < 100_000


@pytest.mark.parametrize("tmpfs", [(), ("/tmp",)])
async def test_processes_are_ended_though_root_may_not_signal_them(start, tmpfs):
    sandbox = await start(user="agent", cap_drop=("ALL",), tmpfs=tmpfs)
    await output(sandbox, "touch mine /tmp/kept; sleep 617 > /dev/null 2>&1 &")
    await eventually(sandbox, "ps | grep -q 'sleep 61[7]'")
    await sandbox.kill_processes()
    await eventually(sandbox, "! ps | grep -q 'sleep 61[7]'")
    await output(sandbox, "ls mine /tmp/kept")
