"""What one sandbox may reach in each phase of its episode, and the proxy that holds it to that.

The task set's own list, if it has one, combines with what the task asks for:

    the task asks for    the agent reaches    grading reaches
    no network           the task set's       nothing
    a list               both lists           the task's
    a public network     the task set's       the task set's
"""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import anyio

from taskbay.model import JsonObject, describe
from taskbay.sandboxes.allow_lists import AllowList, Refusal, Refusals
from taskbay.sandboxes.base import Door, Network, Sandbox, SandboxBrokenError, SandboxSpec
from taskbay.sandboxes.door.forwarding import serve
from taskbay.sandboxes.files import allow_many_files

if TYPE_CHECKING:
    from taskbay.sandboxes.egress.proxy import Proxy

log = logging.getLogger(__name__)

# Above the ports that Linux hands out, and the same in a fork or under a later server.
PORT = 61080
_OWN_NAMES = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


@dataclass(frozen=True)
class NetworkPhase:
    """What the task asks for during one part of an episode."""

    network: Network = "none"
    allowed_hosts: tuple[str, ...] = ()
    is_grading: bool = False


def allow_list(phase: NetworkPhase, taskset_hosts: tuple[str, ...] | None) -> AllowList:
    if phase.network == "public":
        return AllowList(any_public=True) if taskset_hosts is None else AllowList(taskset_hosts)
    if phase.is_grading:
        return AllowList(phase.allowed_hosts)
    return AllowList([*phase.allowed_hosts, *(taskset_hosts or ())])


def shown_setup(setup: JsonObject, taskset_hosts: tuple[str, ...]) -> JsonObject:
    """The set-up on a task's card, as it is under the task set's list."""
    own = setup.get("allowed_hosts")
    hosts = dict.fromkeys([*(own if isinstance(own, list) else ()), *taskset_hosts])
    return {**setup, "network": "allowlist", "allowed_hosts": list(hosts)}


def grading_note(taskset_hosts: tuple[str, ...]) -> str:
    hosts = ", ".join(f"`{host}`" for host in taskset_hosts) or "no host"
    return (
        f"The task set's `allowed_hosts` option names {hosts}. Tests that would have a public network reach "
        "only that list. Tests that have no network, or a list of their own, keep it."
    )


class Egress:
    """It costs nothing where neither the task nor its task set has a list."""

    def __init__(self, spec: SandboxSpec, taskset_hosts: tuple[str, ...] | None, refusals: Refusals) -> None:
        self.spec = spec
        self.phase = NetworkPhase()
        self.failure: str | None = None
        self._taskset_hosts = taskset_hosts
        self._refusals = refusals
        self._proxy: Proxy | None = None
        self._port = PORT
        self._serving: asyncio.Task[None] | None = None
        self._stop = anyio.Event()

    def spec_to_start(self, phase: NetworkPhase) -> SandboxSpec:
        """As the provider has to start it, for that first phase."""
        spec, changes = self.spec, dict[str, object]()
        if self._taskset_hosts is not None:
            changes = {"network": "none", "switches_network": False}
        if not self._needs_proxy(phase):
            return spec.model_copy(update=changes)
        changes["has_door"] = True
        variables = self._variables(allow_list(phase, self._taskset_hosts))
        services = []
        for side in spec.services:
            own = {**changes, "env": side.spec.env | variables}
            services.append(side.model_copy(update={"spec": side.spec.model_copy(update=own)}))
        return spec.model_copy(update={**changes, "services": tuple(services)})

    async def switch(self, sandbox: Sandbox, phase: NetworkPhase) -> None:
        if self.spec.switches_network and self._taskset_hosts is None:
            await sandbox.set_network(phase.network)
        await self.enter(sandbox, phase)

    async def end_agents_turn(self, sandbox: Sandbox) -> None:
        await self.enter(sandbox, replace(self.phase, is_grading=True))

    async def enter(self, sandbox: Sandbox, phase: NetworkPhase) -> None:
        """For a sandbox whose own network is as the phase needs it."""
        self.phase = phase
        if not self._proxy and self._needs_proxy(phase):
            await self._open(sandbox)
        if self._proxy:
            allowed = allow_list(phase, self._taskset_hosts)
            self._proxy.allow(allowed)
            # In a public phase, only programs that were started in an earlier one still come to the proxy.
            sandbox.command_env = {} if allowed.any_public else self._variables(allowed)

    async def close(self) -> None:
        self._stop.set()
        if self._serving:
            await asyncio.wait([self._serving])

    def _needs_proxy(self, phase: NetworkPhase) -> bool:
        if self.spec.allowed_hosts is not None:
            return True
        may_be_public = self.spec.switches_network or phase.network == "public"
        return self._taskset_hosts is not None and (may_be_public or not phase.is_grading)

    def _own_names(self) -> list[str]:
        services = [name for side in self.spec.services for name in (side.name, *side.aliases)]
        return [*_OWN_NAMES, *(["main", *services] if services else ())]

    def _variables(self, allowed: AllowList) -> dict[str, str]:
        # If 127.0.0.1 is listed, clients must ask the proxy for it, or they could not reach the server's.
        listed = AllowList(allowed.entries)
        direct = [name for name in self._own_names() if not listed.allows_host(name)]
        url = f"http://127.0.0.1:{self._port}"
        variables = {"http_proxy": url, "https_proxy": url, "no_proxy": ",".join(direct)}
        # Not NODE_USE_ENV_PROXY: with it Node 22 prints a warning at each start, which tests may compare.
        return variables | {name.upper(): value for name, value in variables.items()}

    async def _open(self, sandbox: Sandbox) -> None:
        from taskbay.sandboxes.egress.proxy import Proxy  # Most servers never need h11.

        allow_many_files()  # Or a few agents' connections could leave the server with none.
        async with AsyncExitStack() as stack:
            doors = [await stack.enter_async_context(await _listen(sandbox))]
            for side in self.spec.services:
                with suppress(SandboxBrokenError, OSError):  # It has exited, or taken the port.
                    door = await (await sandbox.service(side.name)).listen(PORT)
                    doors.append(await stack.enter_async_context(door))
            self._port, self._proxy = doors[0].port, Proxy(self._note_refusal, self._own_names())
            self._serving = asyncio.create_task(self._serve(sandbox, self._proxy, doors, stack.pop_all()))

    async def _serve(
        self, sandbox: Sandbox, proxy: "Proxy", doors: list[Door], stack: AsyncExitStack
    ) -> None:
        async def serve_one(door: Door) -> None:
            await serve(door, partial(proxy.handle, door))
            self._stop.set()  # The sandbox has been closed.

        try:
            async with stack, anyio.create_task_group() as group:
                for door in doors:
                    group.start_soon(serve_one, door)
                await self._stop.wait()
                group.cancel_scope.cancel()
        except Exception as error:
            # Work without the hosts that it was promised says nothing of the agent. A lost sandbox is null.
            self.failure = f"the proxy for allowed_hosts failed: {describe(error)}"
            log.warning("sandbox %s is removed, as %s", sandbox.handle, self.failure)
            with suppress(Exception):  # Its lease tries again.
                await sandbox.close()

    def _note_refusal(self, refusal: Refusal) -> None:
        # What hidden tests ask for is not for the agent's next step to read.
        self._refusals.add(refusal, tells_agent=not self.phase.is_grading)


async def _listen(sandbox: Sandbox) -> Door:
    with suppress(OSError):
        return await sandbox.listen(PORT)
    try:
        return await sandbox.listen()
    except OSError as error:
        raise SandboxBrokenError("no port of the sandbox is free for the proxy") from error
