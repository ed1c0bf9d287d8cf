"""The sandboxes of one episode, removed together however it ends."""

import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import anyio
from pydantic import field_validator

from taskbay.model import Frozen, InfraError
from taskbay.sandboxes.allow_lists import Refusals
from taskbay.sandboxes.base import Mount, Progress, Provider, Sandbox, SandboxSpec
from taskbay.sandboxes.disk_limits import SHORTEST_PAUSE_SECONDS, DiskMeter, limited
from taskbay.sandboxes.egress.policy import Egress, NetworkPhase

log = logging.getLogger(__name__)


class Extras(Frozen):
    """What the agent's own program needs of its sandbox, whatever the task."""

    mounts: tuple[Mount, ...] = ()
    has_door: bool = False

    @field_validator("mounts")
    @classmethod
    def _find_sources(cls, mounts: tuple[Mount, ...]) -> tuple[Mount, ...]:
        for mount in mounts:
            if not mount.source.is_dir():
                raise ValueError(f"{mount.source} is not a folder")
        return tuple(mount.model_copy(update={"source": mount.source.resolve()}) for mount in mounts)

    def added_to(self, spec: SandboxSpec) -> SandboxSpec:
        changes = {"mounts": (*spec.mounts, *self.mounts), "has_door": spec.has_door or self.has_door}
        return spec.model_copy(update=changes)


class Lease:
    """Adapters start sandboxes here and need not close them, though they may do so early."""

    def __init__(
        self,
        provider: Provider,
        progress: Progress | None = None,
        before_start: Callable[[], Awaitable[None]] | None = None,
        before_attach: Callable[[], Awaitable[None]] | None = None,
        allowed_hosts: tuple[str, ...] | None = None,
    ) -> None:
        """`allowed_hosts` is the task set's list."""
        self.refusals = Refusals()
        self._allowed_hosts = allowed_hosts
        self._egress: dict[str, Egress] = {}
        self._provider = provider
        self._progress = progress
        self._before_start = before_start
        self._before_attach = before_attach
        self._open: dict[str, Sandbox] = {}
        self._copies: dict[str, Sandbox] = {}
        self._agents_extras: Extras | None = None
        """Set while the agent's sandbox is being started."""

    @property
    def sandboxes(self) -> list[Sandbox]:
        return list(self._open.values())

    @contextmanager
    def starting_for_agent(self, extras: Extras) -> Iterator[None]:
        """What starts meanwhile is for the agent to work in, and not for grading."""
        self._agents_extras = extras
        try:
            yield
        finally:
            self._agents_extras = None

    async def start(self, spec: SandboxSpec, *, is_private: bool = False) -> Sandbox:
        """One that `is_private` is not the agent's, though it starts with that."""
        extras = None if is_private else self._agents_extras
        if extras:
            spec = extras.added_to(spec)
        phase = NetworkPhase(spec.network, spec.allowed_hosts or (), is_grading=extras is None)
        egress = self._new_egress(spec)
        spec = egress.spec_to_start(phase)
        if obstacle := await self._provider.obstacle(spec):
            raise InfraError(obstacle)
        if self._before_start:
            await self._before_start()
        sandbox = await self._provider.start(spec, self._progress)
        self._open[sandbox.handle], self._egress[sandbox.handle] = sandbox, egress
        await egress.enter(sandbox, phase)
        return sandbox

    async def enter_phase(self, sandbox: Sandbox, spec: SandboxSpec, phase: NetworkPhase) -> None:
        """Gives a sandbox the network or the hosts of that phase. `spec` is what it was started from."""
        egress = self._egress.setdefault(sandbox.handle, self._new_egress(spec))
        await egress.switch(sandbox, phase)

    @property
    def proxy_failure(self) -> str | None:
        """Why a sandbox was removed, if it was for that."""
        return next((egress.failure for egress in self._egress.values() if egress.failure), None)

    def _new_egress(self, spec: SandboxSpec) -> Egress:
        return Egress(spec, self._allowed_hosts, self.refusals)

    async def attach(self, handle: str) -> Sandbox:
        """A sandbox named in `Submission.held`, whether this server started it or an earlier one.

        An earlier server's proxy has gone with it, so tests that need allowed hosts call `enter_phase`.
        """
        if self._before_attach:
            await self._before_attach()
        sandbox = await self.adopt(handle)
        if egress := self._egress.get(handle):
            await egress.end_agents_turn(sandbox)
        return sandbox

    async def adopt(self, handle: str) -> Sandbox:
        """Makes a sandbox that a stopped server left one of this lease's."""
        if handle not in self._open:
            self._open[handle] = await self._provider.attach(handle)
        return self._open[handle]

    async def fork_into(self, leases: Sequence[Self]) -> None:
        """Gives each of `leases` a copy of every sandbox of this one."""
        for sandbox in self.sandboxes:
            for lease, fork in zip(leases, await sandbox.fork(len(leases)), strict=True):
                lease._take_fork(self, sandbox, fork)
        async with anyio.create_task_group() as group:
            for lease in leases:
                group.start_soon(lease._inherit_egress, self)

    async def _inherit_egress(self, parent: Self) -> None:
        self.refusals.take_over(parent.refusals.info)
        for handle, fork in self._copies.items():
            if egress := parent._egress.get(handle):
                self._egress[fork.handle] = self._new_egress(egress.spec)
                await self._egress[fork.handle].enter(fork, egress.phase)

    def copy_of(self, sandbox: Sandbox) -> Sandbox:
        """In the lease of a fork: its own copy of one of its parent's sandboxes."""
        return self._copies[sandbox.handle]

    def _take_fork(self, parent: Self, sandbox: Sandbox, fork: Sandbox) -> None:
        self._open[fork.handle] = self._copies[sandbox.handle] = fork

    async def release(self, keep: Collection[str] = ()) -> None:
        with anyio.CancelScope(shield=True):
            for handle in [handle for handle in self._open if handle not in keep]:
                try:
                    if sandbox := self._open.pop(handle, None):  # Another release may have been quicker.
                        if egress := self._egress.get(handle):
                            await egress.close()
                        await sandbox.close()
                except Exception:
                    log.warning(
                        "sandbox %s could not be removed, and is tried again later", handle, exc_info=True
                    )

    async def leave(self, held: Collection[str]) -> None:
        """As `release`, when the server stops: `held` stay for the next one, without their proxies."""
        await self.release(keep=held)
        with anyio.CancelScope(shield=True):
            for egress in self._egress.values():
                await egress.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()


class LimitedLease(Lease):
    """Holds each sandbox that it starts to a disk limit, and removes one that is over it."""

    def __init__(self, provider: Provider, disk_mb: int | None, **hooks: Any) -> None:
        """`disk_mb` wins over a spec's own limit."""
        super().__init__(provider, **hooks)
        self.overrun: str | None = None
        """Says that a sandbox went over its limit. No other starts until this is cleared."""
        self._disk_mb = disk_mb
        self._meters: dict[str, DiskMeter] = {}

    async def start(self, spec: SandboxSpec, *, is_private: bool = False) -> Sandbox:
        if self.overrun:
            raise InfraError(self.overrun)
        spec = limited(spec, self._disk_mb)
        sandbox = await super().start(spec, is_private=is_private)
        if spec.disk_mb:
            meter = DiskMeter(sandbox, spec.disk_mb)
            await meter.start()
            self._meters[sandbox.handle] = meter
        return sandbox

    async def check_disks(self) -> None:
        """Looks now, so that an outcome does not depend on when `watch_disks` last did."""
        for meter in self._open_meters():
            await self._check(meter)

    async def watch_disks(self, on_overrun: Callable[[], None]) -> None:
        """Goes on until it is cancelled."""
        while True:
            await anyio.sleep(SHORTEST_PAUSE_SECONDS)
            for meter in self._open_meters():
                if meter.due <= anyio.current_time() and await self._check(meter):
                    on_overrun()

    async def _check(self, meter: DiskMeter) -> bool:
        handle = meter.sandbox.handle
        if not await meter.is_over() or handle not in self._open:
            return False
        self.overrun = f"a sandbox wrote more than its limit of {meter.disk_mb:,} MB (disk_mb)"
        await self.release(keep=self._open.keys() - {handle})
        return True

    def _open_meters(self) -> list[DiskMeter]:
        return [meter for handle, meter in self._meters.items() if handle in self._open]

    def _take_fork(self, parent: Self, sandbox: Sandbox, fork: Sandbox) -> None:
        super()._take_fork(parent, sandbox, fork)
        if meter := parent._meters.get(sandbox.handle):
            self._meters[fork.handle] = meter.for_fork(fork)
