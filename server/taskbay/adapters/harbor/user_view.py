"""A sandbox as one step's agent has it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import anyio
from anyio.abc import ByteStream

from taskbay.model import ToolError
from taskbay.sandboxes.base import Chunk, DiskSpace, Result, Sandbox


class UserView(Sandbox):
    """The sandbox keeps the image's user, whom set-up and tests need. The agent's may differ step by step."""

    def __init__(self, sandbox: Sandbox, user: str | None) -> None:
        self.handle, self.workdir, self.scratch = sandbox.handle, sandbox.workdir, sandbox.scratch
        self.user = user
        self.deadline = math.inf
        """When the step's time is over."""
        self._sandbox = sandbox

    async def run(self, command: str, *, timeout: float, user: str | None = None, **more: Any) -> Result:
        timeout = min(timeout, self.require_time())
        return await self._sandbox.run(command, timeout=timeout, user=user or self.user, **more)

    async def read(self, path: str, *, user: str | None = None, **more: Any) -> Chunk:
        return await self._sandbox.read(path, user=user or self.user, **more)

    async def write(self, path: str, data: bytes, *, user: str | None = None) -> None:
        self.require_time()
        await self._sandbox.write(path, data, user=user or self.user)

    async def rewrite(
        self, path: str, change: Callable[[bytes], bytes], *, limit: int, user: str | None = None
    ) -> None:
        self.require_time()
        await self._sandbox.rewrite(path, change, limit=limit, user=user or self.user)

    async def upload(self, archive: bytes, folder: str, *, user: str | None = None) -> None:
        await self._sandbox.upload(archive, folder, user=user or self.user)

    async def download(self, path: str, *, user: str | None = None, **more: Any) -> bytes:
        return await self._sandbox.download(path, user=user or self.user, **more)

    async def spawn(
        self, command: str, *, user: str | None = None, env: Mapping[str, str] | None = None
    ) -> ByteStream:
        return await self._sandbox.spawn(command, user=user or self.user, env=env)

    async def connect(self, host: str, port: int) -> ByteStream:
        return await self._sandbox.connect(host, port)

    async def kill_processes(self) -> None:
        await self._sandbox.kill_processes()

    async def disk_space(self) -> DiskSpace | None:
        return await self._sandbox.disk_space()

    async def written_bytes(self) -> int | None:
        return await self._sandbox.written_bytes()

    async def close(self) -> None:
        await self._sandbox.close()

    def require_time(self) -> float:
        """The seconds that are left, of which there must be some."""
        if (left := self.deadline - anyio.current_time()) <= 0:
            raise ToolError("the time for this step is over: call submit")
        return left
