"""An end from outside is a lost sandbox, and one from inside is not. Measures hold in both."""

import json
import os
import signal

import anyio
import psutil
import pytest

from taskbay.sandboxes.base import SandboxBrokenError, SandboxLostError, SandboxSpec
from taskbay.sandboxes.contract.fixtures import eventually, output
from taskbay.sandboxes.lease import Lease
from tests.support import machine
from tests.support.faults import small_disk


async def is_lost_to(sandbox, end):
    async def interrupt():
        await eventually(sandbox, "[ -e started ]")
        await anyio.to_thread.run_sync(end)

    async with anyio.create_task_group() as group:
        group.start_soon(interrupt)
        with pytest.raises(SandboxLostError):
            await sandbox.run("sleep 0.2; touch started; sleep 600", timeout=60)
    for _ in range(2):
        with pytest.raises(SandboxLostError):
            await sandbox.run("true", timeout=60)


@pytest.mark.parametrize("how", ["kill", "stop", "restart", "signal", "kill after its own OOM"])
async def test_a_container_ended_from_outside_is_lost(start, how):
    sandbox = await start(memory_mb=64)
    container = machine.engine().containers.get(sandbox.handle)
    if "OOM" in how:
        assert not (await sandbox.run("head -c 200000000 /dev/zero | tail", timeout=60)).ok
    if how == "signal":
        machine.require(os.geteuid() == 0, "root, to signal a container")
    ends = {
        "stop": lambda: container.stop(timeout=0),
        "restart": lambda: container.restart(timeout=0),
        "signal": lambda: os.kill(container.attrs["State"]["Pid"], signal.SIGKILL),
    }
    await is_lost_to(sandbox, ends.get(how, container.kill))


@pytest.mark.parametrize("victim", ["bwrap", "init"])
async def test_killed_bubblewrap_is_lost(open_provider, busybox_root, victim):
    machine.require_program("bwrap")
    async with Lease(open_provider("bubblewrap")) as lease:
        sandbox = await lease.start(SandboxSpec(image=str(busybox_root)))
        init = psutil.Process(json.loads((sandbox.folder / "info.json").read_text())["child-pid"])
        await is_lost_to(sandbox, (init if victim == "init" else init.parent()).kill)


async def test_a_wrecked_container_stays_broken_and_is_still_measured(start):
    sandbox = await start()
    await output(sandbox, "head -c 3000000 /dev/zero > ballast")
    for command in ("rm -rf /bin; kill -9 -1 $$", "true", "true"):
        with pytest.raises(SandboxBrokenError):
            await sandbox.run(command, timeout=60)
            await sandbox.run("true", timeout=60)
    assert (await sandbox.disk_space()).free > 0
    assert await sandbox.written_bytes() >= 3_000_000


async def test_a_remote_engine_is_asked_and_a_lying_stat_is_not_believed(start, monkeypatch):
    sandbox = await start()
    total = (await sandbox.disk_space()).total
    monkeypatch.setattr(sandbox, "_has_process", lambda pid: False)
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    assert (await sandbox.disk_space()).total == total
    await output(sandbox, "(while :; do :; done) > /dev/null 2>&1 &")
    use = await sandbox.cpu_use()
    assert use.is_runnable and use.seconds > 0
    await sandbox.write("/usr/bin/stat", b"#!/bin/sh\necho 4096 9 0 9 0")
    await output(sandbox, "chmod +x /usr/bin/stat")
    await sandbox.run("kill -9 -1", timeout=60)
    space = await sandbox.disk_space()
    assert space is None or space.total == total  # Busybox may run its own `stat`.


async def test_a_disk_out_of_inodes_is_full_and_the_culprit_known(open_provider, home, tmp_path):
    (home / "sandboxes").mkdir(parents=True)
    (tmp_path / "image").mkdir()
    with small_disk(home / "sandboxes", 4, inodes=400):
        async with Lease(open_provider("local")) as lease:
            sandbox = await lease.start(SandboxSpec(image=str(tmp_path / "image")))
            await sandbox.run("seq 500 | xargs touch", timeout=60)
            space = await sandbox.disk_space()
            assert space.free == 0 and await sandbox.written_bytes() > space.total / 10
