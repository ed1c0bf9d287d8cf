"""The oci provider, as root or as a user with subordinate ids. test_oci_rootless.py runs it as the latter."""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import anyio
import psutil
import pytest

from taskbay.model import InfraError
from taskbay.sandboxes import providers
from taskbay.sandboxes.archives import pack, pack_folder
from taskbay.sandboxes.base import (
    SandboxBrokenError,
    SandboxFileError,
    SandboxLostError,
    SandboxSpec,
    Service,
    Tenant,
)
from taskbay.sandboxes.contract import IsolatedSandboxContract
from taskbay.sandboxes.contract.fixtures import eventually, output
from taskbay.sandboxes.disk_limits import OwnDiskSpace
from taskbay.sandboxes.lease import Lease
from tests.sandboxes.test_loss import is_lost_to
from tests.support import machine
from tests.support.faults import small_disk


def require_root():
    machine.require(os.geteuid() == 0, "root")


def require_oci():
    machine.require(sys.platform == "linux", "Linux")
    from taskbay.sandboxes.oci.machine import lacks

    machine.require(not lacks(), ", and ".join(lacks()))


def traces(home, handles):
    """Whatever is left on the machine of these sandboxes."""
    found = [*home.glob("sandboxes/oci/*/*")]
    for handle in handles:
        found += [path for parent in cgroup_parents() for path in parent.glob(f"*{handle}")]
        found += [path for path in Path("/sys/block").glob("loop*/loop/backing_file") if names(path, handle)]
        found += [path for path in Path("/proc").glob("[0-9]*/mountinfo") if names(path, handle)]
    return found


def cgroup_parents():
    from taskbay.sandboxes.oci import cgroups

    return cgroups.parents()


def names(path, handle):
    try:
        return handle in path.read_text()
    except OSError:
        return False


def init_of(sandbox):
    children = psutil.Process(sandbox.holder.find()).children()
    return next(
        child for child in children if child.status() != "zombie" and "tb_pipes" in child.cmdline()[-1]
    )


@pytest.fixture
def oci(open_provider):
    require_oci()
    return open_provider("oci")


@pytest.fixture
async def start(oci, busybox_root):
    async with Lease(oci) as lease:
        yield lambda **fields: lease.start(
            SandboxSpec(**{"image": str(busybox_root), "workdir": "/work", **fields})
        )


class TestOci(IsolatedSandboxContract):
    @pytest.fixture(scope="class")
    @classmethod
    def make_provider(cls):
        require_oci()
        return partial(providers.make_provider, "oci")

    @pytest.fixture(scope="class")
    @classmethod
    def image(cls, busybox_root):
        return str(busybox_root)

    @pytest.mark.xfail(raises=SandboxFileError, reason="the tar of Debian's busybox has no --exclude")
    async def test_download_leaves_out_what_is_excluded(self, sandbox, tmp_path):
        await super().test_download_leaves_out_what_is_excluded(sandbox, tmp_path)


async def test_an_images_settings_and_users_hold(start, busybox_root, tmp_path):
    settings = {"User": "agent", "Env": ["A=image", "B=image"], "WorkingDir": "/app", "Entrypoint": ["/go"]}
    files = {
        "manifest.json": json.dumps([{"Config": "config", "Layers": ["base", "top"]}]).encode(),
        "config": json.dumps({"config": settings}).encode(),
        "base": pack_folder(busybox_root),
        "top": pack({"etc/group": b"staff:x:50:other,agent\n"}),
    }
    (tmp_path / "image.tar").write_bytes(pack(files))
    sandbox = await start(image=str(tmp_path / "image.tar"), workdir=None, env={"B": "spec"})
    assert await output(sandbox, "touch mine; echo $(id -u) $(id -G) $HOME $PWD $A $B") == (
        "1000 1000 50 /tmp /app image spec\n"
    )
    assert sandbox.entrypoint == ("/go",)
    await output(sandbox, "umask 77; echo $B > /secret; stat -c %u mine | grep -x 1000", user="root")
    with pytest.raises(SandboxFileError, match="Permission denied"):
        await sandbox.read("/secret")
    assert (await sandbox.read("/secret", user="root")).data == b"spec\n"
    assert await output(sandbox, "grep CapEff /proc/self/status") == "CapEff:\t0000000000000000\n"


async def test_a_user_may_come_later_and_one_of_the_images_cannot_go(start):
    sandbox = await start()
    with pytest.raises(InfraError, match="no user 'late'"):
        await sandbox.run("true", timeout=60, user="late")
    await output(sandbox, "echo late:x:1234:99::/tmp:/bin/sh > /etc/passwd")
    assert await output(sandbox, "id -u; id -g", user="late") == "1234\n99\n"
    assert await output(sandbox, "id -u", user="agent") == "1000\n"
    with pytest.raises(InfraError, match="no user 'absent'"):
        await start(user="absent")


async def test_root_has_dockers_capabilities_and_a_filter(start):
    sandbox = await start()
    status = await output(sandbox, "grep -E '^(CapEff|Seccomp):' /proc/self/status")
    assert status == "CapEff:\t00000000a80425fb\nSeccomp:\t2\n"
    assert "not permitted" in (await sandbox.run("unshare -U true", timeout=60)).text
    assert "Read-only" in (await sandbox.run("echo other > /proc/sys/kernel/hostname", timeout=60)).text
    assert await output(sandbox, "cat /proc/interrupts") == ""


async def test_restrictions_hold_after_the_set_up(start):
    restrictions = {"cap_drop": ("all",), "no_new_privileges": True, "read_only": True, "tmpfs": ("/root",)}
    setup = "touch /etc/made /root/hidden kept; chown agent ."
    sandbox = await start(setup=setup, user="agent", writable=("/work", "/work/a/b", "/new"), **restrictions)
    status = await output(sandbox, "grep -E '^(CapBnd|NoNewPrivs):' /proc/self/status", user="root")
    assert status == "CapBnd:\t0000000000000000\nNoNewPrivs:\t1\n"
    assert "Read-only" in (await sandbox.run("rm /etc/made", timeout=60, user="root")).text
    assert await output(sandbox, "touch /new/a /root/b; ls /root", user="root") == "b\n"
    await output(sandbox, "sleep 600 > /dev/null 2>&1 & touch added")
    assert await output(*await sandbox.fork(1), "ls") == "added\nkept\n"
    await sandbox.kill_processes()
    await eventually(sandbox, "! pidof sleep")


async def test_a_writable_folder_behind_a_link_is_refused(start, tmp_path):
    with pytest.raises(InfraError, match="/link/new is behind a link"):
        await start(setup=f"ln -s {tmp_path} /link", read_only=True, writable=("/link/new",))
    assert not (tmp_path / "new").exists()


async def test_processes_are_limited_and_the_sandbox_recovers(start):
    sandbox = await start(max_processes=40)
    await sandbox.run("for i in $(seq 80); do sleep 600 > /dev/null 2>&1 & echo >> count; done", timeout=60)
    await sandbox.kill_processes()
    assert 10 < int(await output(sandbox, "wc -l < count")) < 40


async def test_memory_and_cpu_are_limited_or_refused(oci, start, busybox_root):
    limits = {"memory_mb": 64, "cpus": 0.25}
    if obstacle := await oci.obstacle(SandboxSpec(image=str(busybox_root), **limits)):
        assert os.geteuid() and "cannot limit CPU or memory" in obstacle
        with pytest.raises(InfraError, match="cannot limit"):
            await oci.start(SandboxSpec(image=str(busybox_root), memory_mb=64))
        return
    sandbox = await start(**limits)
    quota = await output(sandbox, "cd /sys/fs/cgroup; cat cpu.max cpu/cpu.cfs_quota_us 2> /dev/null; :")
    assert quota.split()[0] == "25000"
    await output(sandbox, "dd if=/dev/zero of=/dev/null bs=20M count=1")
    assert not (await sandbox.run("dd if=/dev/zero of=/dev/null bs=100M count=1", timeout=60)).ok
    assert await output(sandbox, "echo next") == "next\n"


async def test_side_services_are_refused(oci, busybox_root):
    spec = SandboxSpec(image=str(busybox_root))
    with_service = spec.model_copy(update={"services": (Service(name="db", spec=spec),)})
    assert "side services" in await oci.obstacle(with_service)


@pytest.mark.parametrize("victim", ["holder", "init"])
async def test_a_kill_from_outside_is_a_loss(oci, start, victim):
    sandbox = await start()
    pid = sandbox.holder.find() if victim == "holder" else init_of(sandbox).pid
    await is_lost_to(sandbox, lambda: os.kill(pid, signal.SIGKILL))
    with pytest.raises(SandboxLostError):
        await oci.attach(sandbox.handle)


async def test_an_init_that_met_a_cpu_time_limit_is_restarted(start):
    sandbox = await start()
    await output(sandbox, "touch kept")
    # Root inside may set the limit, and the kernel then sends the signal.
    init = init_of(sandbox)
    init.rlimit(psutil.RLIMIT_CPU, (1000, 1000))
    init.kill()
    await anyio.to_thread.run_sync(lambda: any(iter(lambda: init.status() == "zombie", True)))
    assert await output(sandbox, "ls") == "kept\n"


async def test_an_init_that_met_the_memory_limit_is_restarted(start):
    require_root()
    sandbox = await start(memory_mb=32, disk_mb=20)
    command = "touch kept; echo 1000 > /proc/1/oom_score_adj; cat /dev/zero > /dev/shm/ballast"
    assert (await sandbox.run(command, timeout=60)).exit_code is None
    assert await output(sandbox, "ls") == "kept\n"


async def test_a_wrecked_sandbox_stays_broken_and_is_still_measured(start):
    sandbox = await start(disk_mb=20)
    await output(sandbox, "head -c 3000000 /dev/zero > ballast")
    for command in ("rm -rf /bin; kill -9 -1 $$", "true"):
        with pytest.raises(SandboxBrokenError):
            await sandbox.run(command, timeout=60)
            await sandbox.run("true", timeout=60)
    with pytest.raises(SandboxBrokenError):
        await sandbox.fork(1)
    assert await sandbox.written_bytes() >= 3_000_000


async def test_a_full_disk_is_the_sandboxs_own(start):
    require_root()
    sandbox, neighbour = await start(disk_mb=20), await start(disk_mb=20)
    assert "No space" in (await sandbox.run("cat /dev/zero > ballast", timeout=60)).text
    space = await sandbox.disk_space()
    assert isinstance(space, OwnDiskSpace)
    assert space.free < 2**20 and 18 * 2**20 < await sandbox.written_bytes() <= space.total <= 20 * 2**20
    assert not (await sandbox.run("head -c 100000 /dev/zero >> /etc/hosts", timeout=60)).ok
    assert await output(sandbox, "id -u", user="agent") == "1000\n"
    await output(neighbour, "head -c 15000000 /dev/zero > ballast")
    await output(sandbox, "rm ballast; sync -f .; head -c 15000000 /dev/zero > other")


async def test_a_large_disk_takes_little_room(start):
    sandbox = await start(disk_mb=20_000)
    await output(sandbox, "head -c 1000000 /dev/zero > file; sync -f .")
    assert 1_000_000 < await sandbox.written_bytes() < 2_000_000
    if os.geteuid() == 0:
        assert (await sandbox.disk_space()).total > 19_000 * 2**20
        assert (sandbox.folder / "disk.img").stat().st_blocks * 512 < 5_000_000


async def test_a_full_host_shows_through_a_disk_with_room(oci, busybox_root, home):
    (home / "sandboxes").mkdir(parents=True)
    with small_disk(home / "sandboxes", 16):
        async with Lease(oci) as lease:
            sandbox = await lease.start(SandboxSpec(image=str(busybox_root), disk_mb=100))
            assert (await sandbox.disk_space()).free > 80 * 2**20
            with pytest.raises(OSError, match="No space"):
                (home / "sandboxes" / "ballast").write_bytes(bytes(17 * 2**20))
            space = await sandbox.disk_space()
            assert space.free < 2**20 and not isinstance(space, OwnDiskSpace)


async def test_what_another_user_hides_is_counted(start):
    sandbox = await start()
    await output(sandbox, "mkdir -m 700 /tmp/mine; head -c 3000000 /dev/zero > /tmp/mine/x", user="agent")
    assert await sandbox.written_bytes() >= 3_000_000


@pytest.mark.parametrize("disk_mb", [None, 20])
async def test_forks_have_the_files_and_outlive_their_parent(start, home, disk_mb):
    parent = await start(disk_mb=disk_mb, setup="mkdir folder; touch doomed folder/old")
    changes = "rm -r doomed folder; mkdir folder; echo a > new; chown 1000 new; ln -s /etc/hosts link"
    await output(parent, f"{changes}; echo b > /etc/hosts; sleep 600 > /dev/null 2>&1 &")
    forks = await parent.fork(2)
    await output(parent, "touch late")
    await parent.close()
    await output(forks[0], "echo c > new")
    await forks[0].close()
    seen = await output(forks[1], "echo $(find . | sort); stat -c %u new; cat new link; pidof sleep; :")
    assert seen == ". ./folder ./link ./new\n1000\na\nb\n"
    await forks[1].close()
    assert not traces(home, [each.handle for each in (parent, *forks)])


async def test_forks_of_forks_with_disks_leave_nothing(start, home):
    sandbox = await start(disk_mb=20_000)
    for depth in range(3):
        await output(sandbox, f"rm -f only-*; touch only-{depth}; printf {depth} >> all")
        parent, (sandbox,) = sandbox, await sandbox.fork(1)
        await parent.close()
    assert await output(sandbox, "ls; cat all") == "all\nonly-2\n012"
    await sandbox.close()
    assert not traces(home, [])


async def test_a_fork_has_only_the_room_that_its_parent_had(start):
    parent = await start(disk_mb=20)
    await output(parent, "head -c 12000000 /dev/zero > first")
    (fork,) = await parent.fork(1)
    assert 12_000_000 <= await fork.written_bytes() < 13_000_000
    if os.geteuid() == 0:
        await output(fork, "head -c 5000000 /dev/zero > second")
        assert "No space" in (await fork.run("cat second > third", timeout=60)).text


async def test_a_fork_is_made_while_files_come_and_go(start):
    parent = await start()
    await output(
        parent, "(while :; do mkdir d; touch d/$(seq -s ' d/' 30); rm -r d; done) > /dev/null 2>&1 &"
    )
    for _ in range(3):
        assert await output(*await parent.fork(1), "echo up") == "up\n"


KILLED_SERVER = """
import anyio, os, pathlib, sys
from taskbay.sandboxes.base import SandboxSpec, Tenant
from taskbay.sandboxes.providers import make_provider

async def main():
    provider = make_provider("oci", Tenant(pathlib.Path(sys.argv[1]), "killed"))
    spec = SandboxSpec(image=sys.argv[2], disk_mb=20)
    parent = await provider.start(spec)
    await parent.run("sleep 600 > /dev/null 2>&1 &", timeout=60)
    await parent.fork(1)
    print(parent.handle, flush=True)
    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(provider.start, spec)
            await anyio.sleep(0.01)
        os.kill(os.getpid(), 9)

anyio.run(main)
"""


async def test_a_killed_servers_sandboxes_are_taken_over_or_leave_nothing(oci, busybox_root, home):
    command = [sys.executable, "-c", KILLED_SERVER, home, busybox_root]
    server = subprocess.run(command, capture_output=True, text=True, check=False)
    assert server.returncode == -signal.SIGKILL, server.stderr
    handles = await oci.list_handles()
    sandbox = await oci.attach(server.stdout.strip())
    await output(sandbox, "pidof sleep")
    assert len(traces(home, [sandbox.handle])) > len(traces(home, []))
    assert await oci.reap(lambda server, handle: False) == len(handles) >= 3
    with anyio.fail_after(60):  # The kernel unmounts in its own time.
        while traces(home, handles):
            await anyio.sleep(0.05)
    await sandbox.close()


async def has_route(sandbox):
    return "tap0" in await output(sandbox, "cat /proc/net/route")


async def test_a_public_network_hides_the_hosts_loopback_and_can_be_switched(start):
    machine.require_program("slirp4netns")
    machine.require(os.access("/dev/net/tun", os.W_OK), "access to /dev/net/tun")
    sandbox = await start(network="public", switches_network=True)
    assert await has_route(sandbox)
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in ("127.0.0.1", "10.0.2.2"):  # The second is slirp's name for the host's loopback.
            with pytest.raises(ConnectionError):
                await sandbox.connect(address, server.getsockname()[1])
    await sandbox.set_network("none")
    assert not await has_route(sandbox)
    assert not await has_route(*await sandbox.fork(1))
    await sandbox.set_network("public")
    await sandbox.channels.restart(unless_since=0)
    assert await has_route(sandbox)


async def test_the_hosts_network_is_used_only_when_asked_for(oci, start, busybox_root, monkeypatch):
    monkeypatch.setattr("taskbay.sandboxes.oci.network.lack", lambda: "the package `slirp4netns`")
    with pytest.raises(InfraError, match=r"slirp4netns.*TASKBAY_OCI_HOST_NETWORK=1.*host's loopback"):
        await start(network="public")
    monkeypatch.setenv("TASKBAY_OCI_HOST_NETWORK", "1")
    with pytest.raises(InfraError, match="a network that changes"):
        await start(switches_network=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        sandbox = await start(network="public")
        async with await sandbox.connect("127.0.0.1", server.getsockname()[1]) as stream:
            with server.accept()[0] as peer:
                peer.send(b"hello")
                assert await stream.receive() == b"hello"
        with pytest.raises(ConnectionError):
            await (await start()).connect("127.0.0.1", server.getsockname()[1])


async def test_prepare_sets_up_once_and_starts_nothing(oci, busybox_root):
    notes = []
    spec = SandboxSpec(image=str(busybox_root), setup="touch /made")
    await oci.prepare(spec, notes.append)
    assert not await oci.list_handles()
    sandbox = await oci.start(spec, notes.append)
    assert notes == ["Setting up the image"]
    assert await oci.clean() == 0
    await eventually(sandbox, "[ -e /made ]")
    await sandbox.close()
    assert await oci.clean() == 1


async def test_an_image_that_cannot_run_says_why_and_leaves_nothing(start, home, tmp_path):
    (tmp_path / "image" / "bin").mkdir(parents=True)
    with pytest.raises(InfraError, match="has no /bin/sh"):
        await start(image=str(tmp_path / "image"))
    (tmp_path / "image" / "bin" / "sh").touch(0o755)
    with pytest.raises(InfraError, match=r"(?i)exec format error"):
        await start(image=str(tmp_path / "image"))
    assert not traces(home, [])


async def test_the_obstacle_names_what_is_missing(oci, monkeypatch):
    monkeypatch.setattr(
        "taskbay.sandboxes.oci.programs.has_program", lambda name: name in ("unshare", "mount")
    )
    monkeypatch.setattr("os.geteuid", lambda: 54321)
    obstacle = await oci.obstacle()
    assert all(part in obstacle for part in ("`runc`", "`util-linux`", "`uidmap`", "/etc/subuid"))
    assert "`mount`" not in obstacle


def test_auto_ranks_it_between_docker_and_bubblewrap(home):
    require_oci()
    ranked = [provider.name for provider in providers.local_providers(Tenant(home, "test"))]
    assert ranked[:3] == ["docker", "oci", "bubblewrap"]


async def test_someone_elses_folder_can_be_changed_inside(start, busybox_root):
    image = Path(os.environ.get("ROOTS_IMAGE", busybox_root))
    await output(await start(image=str(image)), "echo >> /etc/passwd; rm /bin/vi; touch /root/new")
    assert (image / "bin" / "vi").is_symlink()
