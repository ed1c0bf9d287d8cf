"""Checks of the way out of a sandbox. A provider that declares no `doors` must refuse one."""

import random

import anyio
import pytest
from anyio.abc import ByteStream, SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream

from taskbay.sandboxes.base import Door, Provider, Sandbox, SandboxSpec
from taskbay.sandboxes.contract.fixtures import PATIENCE, Fixtures, Start, output
from taskbay.sandboxes.door.forwarding import forward


async def assert_leads_out(sandbox: Sandbox, door: Door) -> None:
    with anyio.fail_after(PATIENCE):
        async with await sandbox.connect("127.0.0.1", door.port) as inside, await door.accept() as outside:
            await inside.send(b"?")
            assert await outside.receive() == b"?"
            await outside.send(b"!")
            assert await inside.receive() == b"!"


class DoorChecks(Fixtures):
    @pytest.fixture
    def has_doors(self, provider: Provider) -> None:
        if "doors" not in provider.features:
            pytest.skip("this provider has no doors")

    async def test_a_door_is_declared_or_refused(self, provider: Provider, image: str) -> None:
        obstacle = await provider.obstacle(SandboxSpec(image=image, has_door=True))
        assert (obstacle is None) == ("doors" in provider.features)

    async def test_a_forwarded_port_carries_bytes_past_a_stalled_connection(
        self, has_doors: None, sandbox: Sandbox
    ) -> None:
        data = random.Random(0).randbytes(1_000_000)

        async def answer(client: ByteStream) -> None:
            async with client:
                async for request in client:
                    await client.send(data * 30 if request == b"flood" else data)

        listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
        with anyio.fail_after(PATIENCE):
            async with (
                listener,
                forward(sandbox, listener.extra(SocketAttribute.local_port)) as port,
                await sandbox.connect("127.0.0.1", port) as stalled,
                await sandbox.connect("127.0.0.1", port) as reader,
                anyio.create_task_group() as group,
            ):
                group.start_soon(listener.serve, answer)
                await stalled.send(b"flood")
                await stalled.receive()
                await reader.send(b"once")
                assert await BufferedByteReceiveStream(reader).receive_exactly(len(data)) == data
                group.cancel_scope.cancel()
        with pytest.raises(OSError):
            await sandbox.connect("127.0.0.1", port)

    async def test_a_door_leads_in_to_a_port_that_is_open(self, has_doors: None, sandbox: Sandbox) -> None:
        with anyio.fail_after(PATIENCE):
            async with (
                await sandbox.listen() as door,
                await door.connect("localhost", door.port) as client,
                await door.accept() as served,
            ):
                await client.send(b"?")
                assert await served.receive() == b"?"
                with pytest.raises(OSError):
                    await door.connect("unknown.test", door.port)

    async def test_commands_can_be_told_of_a_door(self, has_doors: None, sandbox: Sandbox) -> None:
        sandbox.command_env = {"FIRST": "ours", "SECOND": "ours"}
        try:
            assert await output(sandbox, "echo $FIRST $SECOND", env={"SECOND": "given"}) == "ours given\n"
        finally:
            sandbox.command_env = {}

    async def test_a_door_outlives_processes_and_ends_with_its_sandbox(
        self, has_doors: None, start: Start
    ) -> None:
        sandbox = await start(has_door=True)
        door = await sandbox.listen()
        with pytest.raises(OSError):
            await sandbox.listen(door.port)
        with anyio.move_on_after(0.05):  # A wait that is given up loses no connection.
            await door.accept()
        await sandbox.kill_processes()
        await assert_leads_out(sandbox, door)
        await sandbox.close()
        with pytest.raises(anyio.ClosedResourceError):
            await door.accept()
