"""Checks of starting, taking over and removing sandboxes, and of what they are kept from."""

import socket
from pathlib import Path

import anyio
import pytest

from taskbay.model import InfraError
from taskbay.sandboxes.base import (
    Provider,
    Sandbox,
    SandboxBrokenError,
    SandboxLostError,
    SandboxSpec,
    Tenant,
)
from taskbay.sandboxes.contract.fixtures import PATIENCE, Fixtures, MakeProvider, Start, eventually, output


class LifecycleChecks(Fixtures):
    async def test_setup_runs_once_and_sandboxes_share_nothing(self, start: Start) -> None:
        setup = "head -c 16 /dev/urandom > drawn; touch doomed"
        first = await start(setup=setup)
        await output(first, "rm doomed; touch added")
        second = await start(setup=setup)
        assert await first.read("drawn") == await second.read("drawn")
        assert await output(second, "ls added doomed 2> /dev/null; :") == "doomed\n"

    async def test_failed_setup_is_quoted_and_leaves_nothing(self, provider: Provider, start: Start) -> None:
        before = await provider.list_handles()
        with pytest.raises(InfraError, match="the cause: 42"):
            await start(setup="echo the cause: $((6 * 7)); exit 1")
        assert await provider.list_handles() == before

    async def test_cancelled_start_leaves_nothing(self, provider: Provider, start: Start) -> None:
        before = await provider.list_handles()
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: start(setup="sleep 600"))
            while await provider.list_handles() == before:
                await anyio.sleep(0.02)
            group.cancel_scope.cancel()
        assert await provider.list_handles() == before

    async def test_servers_environment_stays_out(self, start: Start, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.setenv("TASKBAY_TOKEN", "the-operators-token")
        assert "the-operators-token" not in await output(await start(), "env")

    async def test_another_server_takes_over_or_reaps(
        self, make_provider: MakeProvider, image: str, provider: Provider, sandbox: Sandbox, tmp_path: Path
    ) -> None:
        old, new = (make_provider(Tenant(tmp_path, server)) for server in ("old", "new"))
        held, dropped = [await old.start(SandboxSpec(image=image, workdir="/work")) for _ in range(2)]
        try:
            await output(held, "sleep 600 > /dev/null 2>&1 & echo $! > pid")
            await old.close()
            assert await new.reap(lambda server, handle: server != "old" or handle == held.handle) == 1
            taken = await new.attach(held.handle)
            assert await output(taken, "kill -0 $(cat pid) && pwd") == f"{held.workdir}\n"
            for _ in range(2):
                await taken.close()
            for handle in (held.handle, dropped.handle, sandbox.handle):
                with pytest.raises(SandboxLostError):
                    await new.attach(handle)
            assert sandbox.handle in await provider.list_handles()
        finally:
            await held.close()
            await dropped.close()
            await new.close()

    async def test_what_is_not_declared_is_refused(self, provider: Provider, image: str) -> None:
        obstacle = await provider.obstacle(SandboxSpec(image=image, switches_network=True))
        assert (obstacle is None) == ("network" in provider.features)

    async def test_disk_use_is_measured(self, start: Start) -> None:
        sandbox, neighbour = await start(), await start()
        if (space := await sandbox.disk_space()) is None:
            pytest.skip("this provider does not measure disks")
        await output(sandbox, "head -c 5000000 /dev/urandom > ballast")
        assert 0 < space.free <= space.total
        assert 5_000_000 <= (await sandbox.written_bytes() or 0) < 6_000_000
        assert (await neighbour.written_bytes() or 0) < 1_000_000

    async def test_processor_use_is_measured(self, start: Start) -> None:
        sandbox, neighbour = await start(), await start()
        await output(sandbox, "(while :; do :; done) > /dev/null 2>&1 &")
        with anyio.fail_after(PATIENCE):
            while (use := await sandbox.cpu_use()) and use.seconds < 0.5:
                await anyio.sleep(0.1)
        if use is None:
            pytest.skip("this provider does not measure processor time")
        idle = await neighbour.cpu_use()
        assert use.is_runnable
        assert idle and not idle.is_runnable and idle.seconds < 0.4

    async def test_image_id_is_steady(self, provider: Provider, image: str, sandbox: Sandbox) -> None:
        before = await provider.image_id(image)
        await sandbox.write("file", b"")
        assert await provider.image_id(image) == before
        assert await provider.image_id("/no/such/image") is None


class IsolationChecks(Fixtures):
    @pytest.mark.parametrize(
        "command", ["kill -9 -1", "kill -9 1", "kill 1", "kill -STOP 1", "kill -9 -1 $$"]
    )
    async def test_killing_everything_is_recovered_from(self, sandbox: Sandbox, command: str) -> None:
        assert not (await sandbox.run(f"touch kept; {command}", timeout=PATIENCE)).timed_out
        assert await output(sandbox, "ls") == "kept\n"

    async def test_deleting_the_system_is_not_a_lost_sandbox(self, start: Start) -> None:
        sandbox = await start()
        with pytest.raises(SandboxBrokenError):
            await sandbox.run("rm -rf /bin/ /usr/bin; kill -9 -1", timeout=PATIENCE)
            await sandbox.run("true", timeout=PATIENCE)

    async def test_orphans_are_reaped(self, sandbox: Sandbox) -> None:
        pid = await output(sandbox, "(sleep 0.1 > /dev/null 2>&1 & echo $!)")
        await eventually(sandbox, f"[ ! -e /proc/{pid.strip()} ]")

    async def test_host_network_is_out_of_reach(self, sandbox: Sandbox) -> None:
        with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(ConnectionError):
            await sandbox.connect("127.0.0.1", server.getsockname()[1])
        assert (await output(sandbox, "cat /proc/net/route")).count("\n") <= 1
