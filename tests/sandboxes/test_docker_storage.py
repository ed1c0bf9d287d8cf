"""Pulls from a real registry, platforms, the image cache and disk limits."""

import os
import secrets
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from docker import APIClient

from taskbay.model import InfraError
from taskbay.sandboxes.archives import pack, pack_folder
from taskbay.sandboxes.base import Build, SandboxSpec, Service, Tenant
from taskbay.sandboxes.contract.fixtures import output
from taskbay.sandboxes.lease import Lease
from taskbay.sandboxes.providers import make_provider
from tests.support import machine
from tests.support.engines import storage_engine
from tests.support.registry import ARCHITECTURE, PASSWORD, USER, running_registry

MB = 2**20
OTHER_ARCHITECTURE = {"amd64": "arm64", "arm64": "amd64"}[ARCHITECTURE]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        own = Path(os.environ.get("DOCKER_CONFIG", "~/.docker")).expanduser()
        (registry.docker_config / "cli-plugins").symlink_to(own / "cli-plugins")
        yield registry
    for image in machine.engine().images.list(f"{registry.host}/*"):
        for tag in image.tags:
            machine.engine().images.remove(tag)


@pytest.fixture
def registry(running, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(running.docker_config))
    return running


@pytest.fixture
def push(registry, busybox_root):
    """Pushes busybox with so many megabytes of its own on top."""
    system = pack_folder(busybox_root)
    return lambda name, size=1: registry.push(name, [system, pack({"own": secrets.token_bytes(size * MB)})])


async def test_a_pull_uses_the_users_password(push, docker, open_provider, tmp_path, monkeypatch):
    spec = SandboxSpec(image=push("private"), setup="touch /set-up")
    with monkeypatch.context() as logged_out:
        logged_out.setenv("DOCKER_CONFIG", str(tmp_path))
        logged_out.setenv("HOME", str(tmp_path))
        with pytest.raises(InfraError, match=r"private cannot be pulled.*auth"):
            await open_provider("docker").prepare(spec)
    notes = []
    await docker.prepare(spec, notes.append)
    assert notes[0].startswith("Pulling") and notes[-1] == "Setting up the image"
    assert await docker.list_handles() == set()
    sandbox = await docker.start(spec, pytest.fail)
    assert await output(sandbox, "ls /own /set-up") == "/own\n/set-up\n"


async def test_a_build_pulls_its_base_with_the_password(push, start, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {push('base')}\nRUN mv /own /built")
    await output(await start(image=Build(context=tmp_path)), "ls /built")


async def test_another_platform_needs_an_emulator_and_leaves_the_name_alone(
    registry, docker, busybox_root, tmp_path, monkeypatch
):
    system = pack_folder(busybox_root)
    layers = {arch: [system, pack({"arch": arch.encode()})] for arch in (ARCHITECTURE, OTHER_ARCHITECTURE)}
    name = registry.push_index("both", layers)
    own, other = (SandboxSpec(image=name, platform=f"linux/{arch}") for arch in layers)
    monkeypatch.setattr("taskbay.sandboxes.docker.platforms.EMULATORS", tmp_path)
    assert "qemu-user-static" in await docker.obstacle(other)
    assert "run Linux" in await docker.obstacle(SandboxSpec(image=name, platform="windows/amd64"))
    # Both images hold this machine's programs, so they run with no real emulator.
    (tmp_path / f"qemu-{OTHER_ARCHITECTURE}").write_text("enabled\n")
    async with Lease(docker) as lease:
        specs = (own, other, SandboxSpec(image=name))
        seen = [await output(await lease.start(spec), "cat /arch") for spec in specs]
    assert seen == [ARCHITECTURE, OTHER_ARCHITECTURE, ARCHITECTURE]
    await docker.trim_cache(0)
    assert not await docker.has_image(name)


async def test_the_least_recently_used_of_our_own_idle_images_go_first(push, registry, docker):
    old, recent, busy, users = (push(name) for name in ("old", "recent", "busy", "users"))
    machine.engine().api.pull(users, auth_config={"username": USER, "password": PASSWORD})
    sandbox = await docker.start(SandboxSpec(image=busy, setup="true"))
    for name in (users, recent, old, recent):
        await docker.prepare(SandboxSpec(image=name))

    async def kept(images):
        await docker.trim_cache(int(images * machine.engine().api.inspect_image(busy)["Size"]))
        return [name for name in (old, recent, busy, users) if await docker.has_image(name)]

    # Ours are three pulls and a set-up. With no history to show what they share, each counts whole.
    assert await kept(4.5) == [old, recent, busy, users]
    assert await kept(3.5) == [recent, busy, users]
    assert await kept(0) == [busy, users]
    await sandbox.close()
    assert await kept(0) == [users]
    assert await docker.clean() == 0


@contextmanager
def provider_on(folder, home, monkeypatch):
    with storage_engine(folder) as address:
        monkeypatch.setenv("DOCKER_HOST", address)
        yield make_provider("docker", Tenant(home, "test"))


async def test_more_images_than_fit_the_disk_are_all_played(push, tmp_path, home, monkeypatch):
    images = [push(f"large{number}", 10) for number in range(3)]
    base = push("small", 0)
    for number in range(3):
        (context := tmp_path / str(number)).mkdir()
        step = f"RUN head -c {10 * MB} /dev/urandom > /own # {number}"
        (context / "Dockerfile").write_text(f"FROM {base}\n{step}")
        images.append(Build(context=context))
    with (
        loop_disk(tmp_path, 34, ["mkfs.ext4", "-m0", "-O", "^has_journal"]) as disk,
        provider_on(disk, home, monkeypatch) as provider,
    ):
        for image in images:
            async with Lease(provider) as lease:
                sandbox = await lease.start(SandboxSpec(image=image))
                assert await output(sandbox, "wc -c < /own") == f"{10 * MB}\n"
        with pytest.raises(InfraError, match="no space left"):
            await provider.prepare(SandboxSpec(image=push("too-large", 35)))
        await provider.close()


@contextmanager
def loop_disk(folder, megabytes, make):
    machine.require(os.geteuid() == 0, "root, to mount a file system")
    file, disk = folder / "disk.img", folder / "disk"
    file.touch()
    os.truncate(file, megabytes * MB)
    disk.mkdir()
    subprocess.run([machine.require_program(make[0]), *make[1:], "-q", file], check=True)
    subprocess.run(["mount", "-o", "loop", file, disk], check=True)
    try:
        yield disk
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
        file.unlink()


async def test_a_disk_limit_is_asked_of_xfs_and_left_to_the_episode_if_refused(
    push, tmp_path, home, monkeypatch
):
    asked, create = [], APIClient.create_container_from_config

    def spy(api, config, name):
        asked.append(config["HostConfig"].get("StorageOpt"))
        return create(api, config, name)

    monkeypatch.setattr(APIClient, "create_container_from_config", spy)
    with loop_disk(tmp_path, 320, ["mkfs.xfs"]) as disk, provider_on(disk, home, monkeypatch) as provider:
        async with Lease(provider) as lease:
            spec = SandboxSpec(image=push("limited"), disk_mb=8)
            sandbox, _ = [await lease.start(spec) for _ in range(2)]
            assert asked == [{"size": str(8 * MB)}, None, None]
            await output(sandbox, f"head -c {20 * MB} /dev/zero > /big")
            assert await sandbox.written_bytes() >= 20 * MB
        await provider.close()


@pytest.mark.parametrize("sees_the_disk", [True, False])
async def test_written_bytes_has_volumes_and_services(start, busybox_image, monkeypatch, sees_the_disk):
    side = Service(name="db", spec=SandboxSpec(image=busybox_image), command=("sleep", "600"))
    sandbox = await start(read_only=True, services=(side,))
    await sandbox.write("/tmp/file", bytes(2 * MB))
    await (await sandbox.service("db")).write("/file", bytes(MB))
    if not sees_the_disk:
        monkeypatch.setitem(sandbox.started, "GraphDriver", None)
    assert 3 * MB <= await sandbox.written_bytes() < 3.5 * MB
