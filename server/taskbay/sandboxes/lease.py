"""The sandboxes of one episode, removed together however it ends."""

import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Self

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import Progress, Provider, Sandbox, SandboxSpec

log = logging.getLogger(__name__)


class Lease:
    """Adapters start sandboxes here and need not close them, though they may do so early."""

    def __init__(
        self,
        provider: Provider,
        progress: Progress | None = None,
        before_start: Callable[[], Awaitable[None]] | None = None,
        before_attach: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._provider = provider
        self._progress = progress
        self._before_start = before_start
        self._before_attach = before_attach
        self._open: dict[str, Sandbox] = {}

    @property
    def sandboxes(self) -> list[Sandbox]:
        return list(self._open.values())

    async def start(self, spec: SandboxSpec) -> Sandbox:
        if obstacle := await self._provider.obstacle(spec):
            raise InfraError(obstacle)
        if self._before_start:
            await self._before_start()
        sandbox = await self._provider.start(spec, self._progress)
        self._open[sandbox.handle] = sandbox
        return sandbox

    async def attach(self, handle: str) -> Sandbox:
        """A sandbox named in `Submission.held`, whether this server started it or an earlier one."""
        if self._before_attach:
            await self._before_attach()
        return await self.adopt(handle)

    async def adopt(self, handle: str) -> Sandbox:
        """Makes a sandbox that a stopped server left one of this lease's."""
        if handle not in self._open:
            self._open[handle] = await self._provider.attach(handle)
        return self._open[handle]

    async def release(self, keep: Collection[str] = ()) -> None:
        with anyio.CancelScope(shield=True):
            for handle in [handle for handle in self._open if handle not in keep]:
                try:
                    await self._open.pop(handle).close()
                except Exception:
                    log.warning(
                        "sandbox %s could not be removed, and is tried again later", handle, exc_info=True
                    )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()
