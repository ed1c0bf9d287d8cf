"""The actor that runs one server's sandboxes on one node."""

import os
import pickle
import sys
from collections import defaultdict
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
from anyio.abc import ByteStream

from taskbay.model import InfraError
from taskbay.sandboxes.base import Sandbox, SandboxLostError, SandboxSpec
from taskbay.sandboxes.ray import janitor, wire
from taskbay.sandboxes.ray.parcels import Shelf
from taskbay.sandboxes.ray.wire import Facts, Offer

Address = tuple[str, ...]
"""Empty for the host. Else a sandbox's handle, then the name of one of its services or streams, if any."""


class Host:
    """Ray calls `call` and `cancel`. The other methods are reached through `call`."""

    def __init__(self, server_version: str) -> None:
        if (own := version("taskbay")) != server_version:
            raise InfraError(f"it has taskbay {own}, and the server has {server_version}")
        # Ray offers its workers to the kernel as the first to kill, which an agent could bring about.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("0")
        self._provider = janitor.watched_provider()
        self._shelf = Shelf(self._provider.tenant.home / "parcels")
        self._scopes: defaultdict[int, anyio.CancelScope] = defaultdict(anyio.CancelScope)
        self._things: dict[Address, Any] = {(): self}
        self._notes: dict[str, str] = {}

    async def call(self, number: int, request: bytes) -> bytes:
        address, method, arguments, options = pickle.loads(request)
        try:
            with self._scopes[number]:
                return wire.reply(await getattr(self._find(address), method)(*arguments, **options))
            return wire.reply(None)
        except Exception as error:
            return wire.failure(error)
        finally:
            del self._scopes[number]

    async def cancel(self, number: int) -> None:
        """Ray's own cancellation would cut through the shields that a provider cleans up behind."""
        self._scopes[number].cancel()

    async def offer(self, spec: SandboxSpec | None, travels: bool) -> Offer:
        """If the spec's image `travels`, it is a path of the server's that is yet to come."""
        if spec is None or not isinstance(spec.image, str):
            return Offer(await self._provider.obstacle(spec))
        if travels:
            obstacle = await self._provider.obstacle(spec.model_copy(update={"image": sys.executable}))
            return Offer(obstacle and obstacle.replace(sys.executable, spec.image))
        if obstacle := await self._provider.obstacle(spec):
            return Offer(obstacle)
        return Offer(
            None, await self._provider.has_image(spec.image), await self._provider.image_id(spec.image)
        )

    async def kills_for_memory(self) -> bool:
        return os.environ.get("RAY_memory_monitor_refresh_ms") != "0"  # noqa: SIM112

    async def find_parcel(self, key: str) -> Path | None:
        return self._shelf.find(key)

    async def add_to_parcel(self, draft: str, data: bytes) -> None:
        await anyio.to_thread.run_sync(self._shelf.append, draft, data)

    async def finish_parcel(self, draft: str, key: str) -> Path:
        return await anyio.to_thread.run_sync(self._shelf.finish, draft, key)

    async def start(self, handle: str, spec: SandboxSpec) -> Facts:
        try:
            sandbox = await self._provider.start(spec, lambda note: self._notes.update({handle: note}))
        finally:
            self._notes.pop(handle, None)
        return self._keep((handle,), sandbox)

    async def note(self, handle: str) -> str | None:
        """How a start is getting on."""
        return self._notes.get(handle)

    async def open_service(self, owner: Address, address: Address, name: str) -> Facts:
        return self._keep(address, await self._find(owner).service(name))

    async def open_stream(
        self, owner: Address, address: Address, method: str, *arguments: object, **options: object
    ) -> None:
        self._things[address] = await getattr(self._find(owner), method)(*arguments, **options)

    async def release(self, address: Address) -> None:
        """Closes what is at that address, and forgets whatever belongs to it."""
        thing = self._things.get(address)
        for each in [each for each in self._things if each[: len(address)] == address]:
            del self._things[each]
        if isinstance(thing, Sandbox):
            await thing.close()
        elif isinstance(thing, ByteStream):
            await thing.aclose()

    async def retry_removals(self) -> None:
        await self._provider.retry_removals()

    async def clean(self, dry_run: bool) -> int:
        if not dry_run:
            await janitor.sweep(self._provider)
        count = await self._provider.clean(dry_run=dry_run)
        # A sandbox may be a view of a parcel.
        if not await janitor.has_sandboxes(self._provider):
            count += await anyio.to_thread.run_sync(self._shelf.clear, dry_run)
        return count

    def _find(self, address: Address) -> Any:
        if address not in self._things:
            raise SandboxLostError(f"the sandbox {address[0]} has been removed")
        return self._things[address]

    def _keep(self, address: Address, sandbox: Sandbox) -> Facts:
        self._things[address] = sandbox
        return Facts(sandbox.workdir, sandbox.scratch, sandbox.entrypoint)
