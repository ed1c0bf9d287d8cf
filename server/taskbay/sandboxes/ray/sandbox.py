"""A sandbox on another node, and the streams that it opens."""

import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import anyio
from anyio.abc import ByteStream

from taskbay.sandboxes.base import Sandbox, SandboxLostError
from taskbay.sandboxes.ray.node import Node
from taskbay.sandboxes.ray.wire import ACTOR, Address


def _forwarded(method: str, *, gives_stream: bool = False) -> Any:
    """A method that runs on the node's own sandbox, with the same arguments."""

    async def forward(self: "RaySandbox", *arguments: object, **options: object) -> Any:
        if isinstance(env := options.get("env"), Mapping):
            options["env"] = dict(env)  # Not every mapping can be pickled.
        if not gives_stream:
            return await self.node.call(self.address, method, *arguments, **options)
        stream = RayStream(self.node, (*self.address, secrets.token_hex(8)))
        try:
            await self.node.call(ACTOR, "open", stream.address, method, *arguments, **options)
        except anyio.get_cancelled_exc_class():
            await stream.aclose()
            raise
        return stream

    return forward


class RaySandbox(Sandbox):
    def __init__(
        self, node: Node, address: Address, attributes: dict[str, Any], close: Callable[[], Awaitable[None]]
    ) -> None:
        self.node = node
        self.address = address
        self.handle = "/".join(address)
        vars(self).update(attributes)
        self._close = close

    run = _forwarded("run")
    read = _forwarded("read")
    write = _forwarded("write")
    upload = _forwarded("upload")
    download = _forwarded("download")
    spawn = _forwarded("spawn", gives_stream=True)
    connect = _forwarded("connect", gives_stream=True)
    kill_processes = _forwarded("kill_processes")
    disk_space = _forwarded("disk_space")
    written_bytes = _forwarded("written_bytes")
    cpu_use = _forwarded("cpu_use")
    set_network = _forwarded("set_network")

    async def service(self, name: str) -> Sandbox:
        address = (*self.address, name)
        attributes = await self.node.call(ACTOR, "open", address, "service", name)
        return RaySandbox(self.node, address, attributes, lambda: self.node.release(address))

    async def close(self) -> None:
        await self._close()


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
            await self._node.release(self.address)

    @contextmanager
    def _usable(self) -> Iterator[None]:
        if self._is_closed:
            raise anyio.ClosedResourceError
        try:
            yield
        except SandboxLostError as error:
            raise anyio.BrokenResourceError from error
