"""An end from outside is a lost sandbox, and one from inside is not. Measures hold in both."""

import json
import os
import signal
from contextlib import closing
from datetime import datetime

import anyio
import psutil
import pytest

from taskbay.sandboxes.base import SandboxBrokenError, SandboxLostError, SandboxSpec, Tenant
from taskbay.sandboxes.contract.fixtures import eventually, output
from taskbay.sandboxes.lease import Lease
from taskbay.sandboxes.providers import make_provider
from tests.support import machine
from tests.support.faults import own_engine, small_disk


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


@pytest.mark.parametrize(
    "command",
    ["rm /bin/sleep; kill -9 -1 $$", "echo 1000 > /proc/1/oom_score_adj; head -c 200000000 /dev/zero | tail"],
    ids=["its init gives up", "its init meets the memory limit"],
)
async def test_a_container_stopped_from_inside_is_restarted(start, base_image, command):
    sandbox = await start(image=base_image, memory_mb=64)
    container = machine.engine().containers.get(sandbox.handle)
    await sandbox.run(f"touch kept; {command}", timeout=60)
    await anyio.to_thread.run_sync(wait_for_end, container)
    assert await output(sandbox, "ls") == "kept\n"


def wait_for_end(container):
    """Its first, which may be past."""
    since = int(datetime.fromisoformat(container.attrs["Created"]).timestamp())
    ends = {"container": container.id, "event": "die"}
    with closing(container.client.events(since=since, filters=ends)) as events:
        next(events)


def make_remote(sandbox, monkeypatch):
    monkeypatch.setattr(sandbox, "_has_process", lambda pid: False)
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")


async def test_a_remote_engine_is_asked_and_a_lying_stat_is_not_believed(start, base_image, monkeypatch):
    sandbox = await start(image=base_image)
    total = (await sandbox.disk_space()).total
    make_remote(sandbox, monkeypatch)
    assert (await sandbox.disk_space()).total == total
    await output(sandbox, "(while :; do :; done) > /dev/null 2>&1 &")
    use = await sandbox.cpu_use()
    assert use.is_runnable and use.seconds > 0
    await sandbox.write("/usr/bin/stat", b"#!/bin/sh\necho 4096 9 0 9 0")
    assert await sandbox.disk_space() is None


async def test_a_container_that_fills_its_engines_disk_is_known(home, monkeypatch):
    with own_engine(megabytes=40) as engine:
        monkeypatch.setenv("DOCKER_HOST", engine.address)
        provider = make_provider("docker", Tenant(home, "test"))
        async with Lease(provider) as lease:
            sandbox, neighbour = [await lease.start(SandboxSpec(image=engine.IMAGE)) for _ in range(2)]
            assert "No space" in (await sandbox.run("cat /dev/zero > ballast", timeout=60)).text
            assert (await neighbour.disk_space()).free < 2**20
            assert await neighbour.written_bytes() < 2**20 < 4 * 2**20 < await sandbox.written_bytes()
            make_remote(neighbour, monkeypatch)
            assert (await neighbour.disk_space()).free == 0
        await provider.close()


async def test_a_disk_out_of_inodes_is_full_and_the_culprit_known(open_provider, home, tmp_path):
    (home / "sandboxes").mkdir(parents=True)
    (tmp_path / "image").mkdir()
    with small_disk(home / "sandboxes", 4, inodes=400):
        async with Lease(open_provider("local")) as lease:
            sandbox = await lease.start(SandboxSpec(image=str(tmp_path / "image")))
            await sandbox.run("seq 500 | xargs touch", timeout=60)
            space = await sandbox.disk_space()
            assert space.free == 0 and await sandbox.written_bytes() > space.total / 10


async def test_the_copy_of_an_image_is_not_counted_as_written(open_provider, busybox_root, monkeypatch):
    machine.require_program("bwrap")
    monkeypatch.setattr("taskbay.sandboxes.bubblewrap.provider._can_overlay", lambda parent: False)
    async with Lease(open_provider("bubblewrap")) as lease:
        sandbox = await lease.start(SandboxSpec(image=str(busybox_root)))
        await output(sandbox, "head -c 500000 /dev/urandom > ballast")
        assert 500_000 <= await sandbox.written_bytes() < 600_000
