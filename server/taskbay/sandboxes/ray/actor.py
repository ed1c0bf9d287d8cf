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
from taskbay.sandboxes.ray import reaper, wire
from taskbay.sandboxes.ray.uploads import UploadCache
from taskbay.sandboxes.ray.wire import ACTOR, PROVIDER, UPLOADS, Address, Offer


class NodeActor:
    """Ray calls `call` and `cancel`. The other methods are reached through `call`."""

    def __init__(self, server_version: str) -> None:
        if (own := version("taskbay")) != server_version:
            raise InfraError(f"it has taskbay {own}, and the server has {server_version}")
        # Ray offers its workers to the kernel as the first to kill, which an agent could bring about.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("0")
        self._provider = reaper.watched_provider()
        self._uploads = UploadCache(self._provider.tenant.home / "parcels")
        self._scopes: defaultdict[int, anyio.CancelScope] = defaultdict(anyio.CancelScope)
        self._targets: dict[Address, Any] = {ACTOR: self, PROVIDER: self._provider, UPLOADS: self._uploads}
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

    async def offer(self, spec: SandboxSpec | None, will_upload: bool) -> Offer:
        """`will_upload` says that the spec's image is a path of the server's, which is yet to come."""
        if spec is None or not isinstance(spec.image, str):
            return Offer(await self._provider.obstacle(spec))
        if will_upload:
            obstacle = await self._provider.obstacle(spec.model_copy(update={"image": sys.executable}))
            return Offer(obstacle and obstacle.replace(sys.executable, spec.image))
        if obstacle := await self._provider.obstacle(spec):
            return Offer(obstacle)
        return Offer(
            None, await self._provider.has_image(spec.image), await self._provider.image_id(spec.image)
        )

    async def kills_for_memory(self) -> bool:
        return os.environ.get("RAY_memory_monitor_refresh_ms") != "0"  # noqa: SIM112

    async def start(self, handle: str, spec: SandboxSpec) -> dict[str, Any]:
        try:
            sandbox = await self._provider.start(spec, lambda note: self._notes.update({handle: note}))
        finally:
            self._notes.pop(handle, None)
        return self._keep((handle,), sandbox)

    async def note(self, handle: str) -> str | None:
        """How a start is getting on."""
        return self._notes.get(handle)

    async def open(self, address: Address, method: str, *arguments: object, **options: object) -> Any:
        """Keeps the service or stream that its sandbox's `method` gives."""
        return self._keep(address, await getattr(self._find(address[:-1]), method)(*arguments, **options))

    async def release(self, address: Address) -> None:
        """Closes what is at that address, and forgets whatever belongs to it."""
        target = self._targets.get(address)
        for each in [each for each in self._targets if each[: len(address)] == address]:
            del self._targets[each]
        if isinstance(target, Sandbox):
            await target.close()
        elif isinstance(target, ByteStream):
            await target.aclose()

    async def clean(self, dry_run: bool) -> int:
        if not dry_run:
            await reaper.reap_dead(self._provider)
        count = await self._provider.clean(dry_run=dry_run)
        # A sandbox may be a view of an upload.
        if not await reaper.has_sandboxes(self._provider):
            count += await anyio.to_thread.run_sync(self._uploads.clear, dry_run)
        return count

    def _find(self, address: Address) -> Any:
        if address not in self._targets:
            raise SandboxLostError(f"the sandbox {address[0]} has been removed")
        return self._targets[address]

    def _keep(self, address: Address, target: Sandbox | ByteStream) -> dict[str, Any]:
        """Gives the attributes that the server needs of a sandbox."""
        self._targets[address] = target
        if isinstance(target, ByteStream):
            return {}
        return {"workdir": target.workdir, "scratch": target.scratch, "entrypoint": target.entrypoint}
