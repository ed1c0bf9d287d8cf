"""The Ray provider: which nodes to prefer, starts, and the sandboxes that this process has."""

import asyncio
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

import anyio

from taskbay.model import InfraError, TaskbayError
from taskbay.sandboxes.base import (
    NodeLostError,
    Progress,
    Provider,
    Sandbox,
    SandboxLostError,
    SandboxSpec,
    Tenant,
)
from taskbay.sandboxes.ray import uploads
from taskbay.sandboxes.ray.actor import ACTOR, PROVIDER, UPLOADS
from taskbay.sandboxes.ray.cluster import CONNECTION, Machine, machines
from taskbay.sandboxes.ray.node import ACTORS, Node, RaySandbox
from taskbay.sandboxes.ray.placement import Demand, OfferCache, Offers, nodes_with, offer, reserve, reserve_on

log = logging.getLogger(__name__)

MAX_LOSSES = 3
PROGRESS_SECONDS = 1


# A sandbox ends with the process that started it, so no other process has any to take over or to reap.
# By home and handle: the server, and the sandbox once it has started.
_SANDBOXES: defaultdict[Path, dict[str, tuple[str, RaySandbox | None]]] = defaultdict(dict)


class _DeclinedError(Exception):
    """The node that Ray chose cannot run the spec."""


class RayProvider(Provider):
    name = "ray"
    is_remote = True
    features = (*Provider.features, "forks", "doors", "mounts")

    def __init__(self, tenant: Tenant) -> None:
        super().__init__(tenant)
        self._sandboxes = _SANDBOXES[tenant.home]
        self._offers = OfferCache()
        self._uploader = uploads.Uploader()
        self._warned: set[str] = set()
        # The nodes on which we have left an image, and an image's set-up in a workdir.
        self._have_image: defaultdict[str, set[str]] = defaultdict(set)
        self._have_setup: defaultdict[tuple[str | None, ...], set[str]] = defaultdict(set)

    async def obstacle(self, spec: SandboxSpec | None = None) -> str | None:
        try:
            offers = await self._offers.of(spec)
        except InfraError as error:
            return str(error)
        if spec and CONNECTION.is_local:
            demand = Demand.of(spec)
            if not any(demand.fits(machine.resources) for machine in offers.machines.values()):
                return f"the local Ray cluster has no node with {demand}: set RAY_ADDRESS to a larger one"
        return offers.obstacle

    async def has_image(self, image: str) -> bool:
        return uploads.is_server_path(image) or bool(await nodes_with(image))

    async def image_id(self, image: str) -> str | None:
        if uploads.is_server_path(image):
            return await anyio.to_thread.run_sync(self._uploader.image_version, Path(image).resolve())
        offers = await self._offers.of(SandboxSpec(image=image))
        return " ".join(sorted({each.image_id for each in offers.by_node.values() if each.image_id})) or None

    async def start(self, spec: SandboxSpec, progress: Progress | None = None) -> Sandbox:
        if obstacle := await self.obstacle(spec):
            raise InfraError(obstacle)
        handle = _new_handle()
        self._sandboxes[handle] = self.tenant.server, None
        try:
            sandbox = await self._start_anywhere(handle, spec, progress or (lambda note: None))
        except BaseException:
            self._sandboxes.pop(handle, None)
            raise
        self._sandboxes[handle] = self.tenant.server, sandbox
        return sandbox

    async def attach(self, handle: str) -> Sandbox:
        _, sandbox = self._sandboxes.get(handle, ("", None))
        if not sandbox:
            raise SandboxLostError(f"the sandbox {handle} is gone, as a Ray sandbox ends with its server")
        return sandbox

    async def reap(self, is_wanted: Callable[[str, str], bool]) -> int:
        count = 0
        for handle, (server, sandbox) in list(self._sandboxes.items()):
            if not is_wanted(server, handle) and sandbox:
                await sandbox.close()
                count += 1
        return count

    async def retry_removals(self) -> None:
        for node in ACTORS.running():
            with suppress(NodeLostError):
                node.send(PROVIDER, "retry_removals")

    async def clean(self, *, dry_run: bool = False) -> int:
        async def clean(machine: Machine) -> int:
            try:
                with ACTORS.using(machine) as node:
                    return int(await node.call(ACTOR, "clean", dry_run))
            except TaskbayError as error:
                log.warning("the Ray node %s was not cleaned: %s", machine.name, error)
                return 0

        return sum(await asyncio.gather(*map(clean, (await machines()).values())))

    async def close(self) -> None:
        self._offers.close()

    async def _start_anywhere(self, handle: str, spec: SandboxSpec, progress: Progress) -> RaySandbox:
        offers = await self._offers.of(spec)
        excluded = {id for id, answer in offers.by_node.items() if answer.obstacle}
        failed = ACTORS.recently_failed()
        if offers.machines.keys() - excluded - failed:
            excluded |= failed
        losses = 0
        while True:
            async with AsyncExitStack() as stack:
                reservation = await reserve(
                    Demand.of(spec), self._preferred(spec, offers, excluded), excluded, progress
                )
                stack.push_async_callback(reservation.release)
                excluded.add(reservation.node)
                try:
                    return await self._start_on(reservation.node, offers, handle, spec, progress, stack)
                except (NodeLostError, _DeclinedError) as error:
                    if isinstance(error, NodeLostError):
                        losses += 1
                    if losses == MAX_LOSSES or excluded >= (await machines()).keys():
                        raise InfraError(str(error)) from error
                except InfraError:
                    # An image that no registry has may be on a node that was full, or was not asked.
                    found = await nodes_with(spec.image) if isinstance(spec.image, str) else set()
                    if reservation.node in found or found <= excluded:
                        raise
                    excluded |= (await machines()).keys() - found

    def _preferred(self, spec: SandboxSpec, offers: Offers, excluded: set[str]) -> list[set[str]]:
        """Nodes that have the spec's set-up done, then those that have its image."""
        usable = offers.machines.keys() - excluded
        have_setup = self._have_setup[str(spec.image), spec.setup, spec.workdir] & usable
        offered = {id for id, answer in offers.by_node.items() if answer.has_image}
        have_image = (self._have_image[str(spec.image)] | offered) & usable
        return [nodes for nodes in (have_setup, have_image - have_setup) if nodes]

    async def _start_on(
        self,
        id: str,
        offers: Offers,
        handle: str,
        spec: SandboxSpec,
        progress: Progress,
        stack: AsyncExitStack,
    ) -> RaySandbox:
        """What `stack` holds goes to the sandbox, and is let go when that closes."""
        machine = offers.machines.get(id) or (await machines()).get(id)
        if not machine:
            raise NodeLostError("the Ray node that was chosen was lost at once")
        node = stack.enter_context(ACTORS.using(machine))
        answer = offers.by_node.get(id) or await offer(machine, spec)
        if answer.obstacle:
            raise _DeclinedError(answer.obstacle)
        if answer.kills_for_memory and id not in self._warned:
            self._warned.add(id)
            log.warning(
                "on the Ray node %s, an agent that fills the memory can void every episode: "
                "start Ray there with RAY_memory_monitor_refresh_ms=0",
                node.name,
            )
        stack.push_async_callback(node.release, (handle,))
        there = await self._uploader.upload(spec, node.name, partial(node.call, UPLOADS))
        relay = asyncio.create_task(_relay_notes(node, handle, progress))
        try:
            attributes = await node.call(ACTOR, "start", handle, there)
        finally:
            relay.cancel()
        self._have_image[str(spec.image)].add(id)
        if spec.setup:
            self._have_setup[str(spec.image), spec.setup, spec.workdir].add(id)
        stack.callback(self._sandboxes.pop, handle, None)
        fork = partial(self._fork, machine, Demand.of(spec))
        return RaySandbox(node, (handle,), attributes, stack.pop_all().aclose, fork)

    async def _fork(self, machine: Machine, demand: Demand, parent: RaySandbox, count: int) -> list[Sandbox]:
        """Forks stay on their parent's node, where its files are, and each takes its own share of it."""
        node = parent.node
        stacks = {_new_handle(): AsyncExitStack() for _ in range(count)}
        async with AsyncExitStack() as on_failure:
            for handle, stack in stacks.items():
                await on_failure.enter_async_context(stack)
                if node.loss:
                    raise NodeLostError(node.loss)
                stack.enter_context(ACTORS.using(machine))
                stack.push_async_callback((await reserve_on(machine, demand)).release)
                stack.push_async_callback(node.release, (handle,))
                stack.callback(self._sandboxes.pop, handle, None)
            made = await node.call(ACTOR, "fork", parent.address, list(stacks))
            on_failure.pop_all()
        forks: list[Sandbox] = []
        fork_again = partial(self._fork, machine, demand)
        for (handle, stack), attributes in zip(stacks.items(), made, strict=True):
            fork = RaySandbox(node, (handle,), attributes, stack.aclose, fork_again)
            self._sandboxes[handle] = self.tenant.server, fork
            forks.append(fork)
        return forks


def _new_handle() -> str:
    return f"ray-{secrets.token_hex(10)}"


async def _relay_notes(node: Node, handle: str, progress: Progress) -> None:
    told = None
    with suppress(TaskbayError):
        while True:
            await anyio.sleep(PROGRESS_SECONDS)
            _, reply = node.send(ACTOR, "note", handle)
            note = await node.receive(reply)
            if note and note != told:
                progress(note)
                told = note
