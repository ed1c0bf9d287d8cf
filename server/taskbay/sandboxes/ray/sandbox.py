"""A sandbox on another node, and the streams that it opens."""

import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import anyio
from anyio.abc import ByteStream

from taskbay.model import MAX_RESULT_BYTES
from taskbay.sandboxes.base import (
    MAX_TRANSFER_BYTES,
    Chunk,
    CpuUse,
    DiskSpace,
    Network,
    NodeLostError,
    Result,
    Sandbox,
    SandboxLostError,
)
from taskbay.sandboxes.ray.host import Address
from taskbay.sandboxes.ray.node import Node
from taskbay.sandboxes.ray.wire import Facts


class RaySandbox(Sandbox):
    def __init__(
        self, node: Node, address: Address, facts: Facts, close: Callable[[], Awaitable[None]]
    ) -> None:
        self.node = node
        self.handle = "/".join(address)
        self.workdir, self.scratch, self.entrypoint = facts.workdir, facts.scratch, facts.entrypoint
        self._address = address
        self._close = close

    async def run(
        self,
        command: str,
        *,
        timeout: float,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        max_output: int = MAX_RESULT_BYTES,
    ) -> Result:
        result: Result = await self._call(
            "run", command, timeout=timeout, user=user, env=dict(env or {}), cwd=cwd, max_output=max_output
        )
        return result

    async def read(
        self, path: str, *, offset: int = 0, limit: int = MAX_TRANSFER_BYTES, user: str | None = None
    ) -> Chunk:
        chunk: Chunk = await self._call("read", path, offset=offset, limit=limit, user=user)
        return chunk

    async def write(self, path: str, data: bytes, *, user: str | None = None) -> None:
        await self._call("write", path, data, user=user)

    async def upload(self, archive: bytes, folder: str, *, user: str | None = None) -> None:
        await self._call("upload", archive, folder, user=user)

    async def download(
        self,
        path: str,
        *,
        exclude: Sequence[str] = (),
        limit: int = MAX_TRANSFER_BYTES,
        user: str | None = None,
    ) -> bytes:
        archive: bytes = await self._call("download", path, exclude=list(exclude), limit=limit, user=user)
        return archive

    async def spawn(
        self, command: str, *, user: str | None = None, env: Mapping[str, str] | None = None
    ) -> ByteStream:
        return await self._open("spawn", command, user=user, env=dict(env or {}))

    async def connect(self, host: str, port: int) -> ByteStream:
        return await self._open("connect", host, port)

    async def kill_processes(self) -> None:
        await self._call("kill_processes")

    async def disk_space(self) -> DiskSpace | None:
        return cast(DiskSpace | None, await self._call("disk_space"))

    async def written_bytes(self) -> int | None:
        return cast(int | None, await self._call("written_bytes"))

    async def cpu_use(self) -> CpuUse | None:
        return cast(CpuUse | None, await self._call("cpu_use"))

    async def set_network(self, network: Network) -> None:
        await self._call("set_network", network)

    async def service(self, name: str) -> Sandbox:
        address = (*self._address, name)
        facts = await self.node.call((), "open_service", self._address, address, name)
        return RaySandbox(self.node, address, facts, lambda: release(self.node, address))

    async def close(self) -> None:
        await self._close()

    async def _call(self, method: str, *arguments: object, **options: object) -> Any:
        return await self.node.call(self._address, method, *arguments, **options)

    async def _open(self, method: str, *arguments: object, **options: object) -> ByteStream:
        stream = RayStream(self.node, (*self._address, secrets.token_hex(8)))
        try:
            await self.node.call(
                (), "open_stream", self._address, stream.address, method, *arguments, **options
            )
        except anyio.get_cancelled_exc_class():
            await stream.aclose()
            raise
        return stream


class RayStream(ByteStream):
    """It breaks when its sandbox is lost, as a stream of any other provider does."""

    def __init__(self, node: Node, address: Address) -> None:
        self.address = address
        self._node = node
        self._awaited: Any = None
        self._arrived = b""
        self._is_closed = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if not self._arrived:
            with self._usable():
                # A cancelled call stays under way, so that the next one gets its data.
                self._awaited = self._awaited or self._node.send(self.address, "receive", max_bytes)[1]
                self._arrived = await self._node.receive(self._awaited)
                self._awaited = None
        data, self._arrived = self._arrived[:max_bytes], self._arrived[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        with self._usable():
            await self._node.call(self.address, "send", item)

    async def send_eof(self) -> None:
        with self._usable():
            await self._node.call(self.address, "send_eof")

    async def aclose(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            await release(self._node, self.address)

    @contextmanager
    def _usable(self) -> Iterator[None]:
        if self._is_closed:
            raise anyio.ClosedResourceError
        try:
            yield
        except SandboxLostError as error:
            raise anyio.BrokenResourceError from error


async def release(node: Node, address: Address) -> None:
    """What was on a lost node is its janitor's to remove."""
    with anyio.CancelScope(shield=True), suppress(NodeLostError):
        await node.call((), "release", address)
