"""Serving the connections that come through a door."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import ByteStream

from taskbay.model import sole_cause
from taskbay.sandboxes.base import Door, Sandbox
from taskbay.sandboxes.channel import READ_BYTES, STREAM_ERRORS

# Further ones wait in the sandbox's own kernel queue.
MAX_CONNECTIONS = 128


@asynccontextmanager
async def forward(sandbox: Sandbox, port: int) -> AsyncIterator[int]:
    """Gives a port on the sandbox's 127.0.0.1 that leads to `port` on ours, until the block ends.

    If the door fails, the block is cancelled and an `InfraError` is raised. Nothing inside can cause that.
    """

    async def pass_on(client: ByteStream) -> None:
        async with await anyio.connect_tcp("127.0.0.1", port) as server:
            await join(client, server)

    try:
        async with await sandbox.listen() as door, anyio.create_task_group() as group:
            group.start_soon(serve, door, pass_on)
            yield door.port
            group.cancel_scope.cancel()
    except BaseExceptionGroup as errors:
        raise sole_cause(errors) from None


async def serve(door: Door, handle: Callable[[ByteStream], Awaitable[None]]) -> None:
    """Handles each connection and then closes it, until the door or its sandbox is closed."""
    room = anyio.Semaphore(MAX_CONNECTIONS)

    async def handle_one(client: ByteStream) -> None:
        try:
            with suppress(*STREAM_ERRORS):
                async with client:
                    await handle(client)
        finally:
            room.release()

    async with anyio.create_task_group() as group:
        with suppress(anyio.ClosedResourceError):
            while True:
                await room.acquire()
                group.start_soon(handle_one, await door.accept())
        group.cancel_scope.cancel()


async def join(client: ByteStream, server: ByteStream) -> None:
    """Copies both ways, until the server has no more to say or the client is gone."""

    async def upload() -> None:
        # A server may answer and close before it has read all, and that answer must still arrive.
        with suppress(*STREAM_ERRORS):
            while data := await receive_from_client():
                await server.send(data)
            await server.send_eof()

    async def receive_from_client() -> bytes:
        try:
            return await client.receive(READ_BYTES)
        except anyio.EndOfStream:
            return b""
        except STREAM_ERRORS:
            group.cancel_scope.cancel()
            raise

    async with anyio.create_task_group() as group:
        group.start_soon(upload)
        with suppress(*STREAM_ERRORS):
            while True:
                await client.send(await server.receive(READ_BYTES))
        group.cancel_scope.cancel()
