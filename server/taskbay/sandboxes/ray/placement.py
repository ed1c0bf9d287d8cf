"""Chooses a node: asks which can run a spec, then has Ray set its CPU and memory aside on one."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

import anyio

from taskbay.model import BusyError, InfraError
from taskbay.sandboxes.base import Progress, SandboxSpec
from taskbay.sandboxes.ray import uploads
from taskbay.sandboxes.ray.actor import ACTOR, Offer
from taskbay.sandboxes.ray.cluster import CONNECTION, Machine, machines, required_labels
from taskbay.sandboxes.ray.node import ACTORS

ANSWER_SECONDS = 120
# Once one node has accepted, a slow or dying one holds a start up no longer than this.
SLOW_NODE_SECONDS = 2
VALID_SECONDS = 5
# For a spec that names none. Most of the time a sandbox waits for a model.
# It is a reservation and no limit, so heavy tasks should name their own.
DEFAULT_CPUS = 0.1
DEFAULT_MEMORY_MB = 256
DEFAULT_WAIT_MINUTES = 60
PREFERENCE_SECONDS = 5
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 1
_NODE_ID = "ray.io/node-id"


class Offers:
    def __init__(self, machines: dict[str, Machine]) -> None:
        self.machines = machines
        self.by_node: dict[str, Offer] = {}

    @property
    def obstacle(self) -> str | None:
        """A cluster with no node yet refuses nothing, as its autoscaler may add one."""
        obstacles = [offer.obstacle for offer in self.by_node.values()]
        if obstacles and all(obstacles):
            return f"no Ray node can run this sandbox: {'; '.join(sorted(set(map(str, obstacles)))[:3])}"
        return None

    async def ask(self, asked: Collection[Machine], spec: SandboxSpec | None, grace: float) -> None:
        """Waits for the others for `grace` seconds after a node has accepted."""

        async def one(machine: Machine) -> None:
            self.by_node[machine.id] = answer = await offer(machine, spec)
            if not answer.obstacle:
                scope.deadline = min(scope.deadline, anyio.current_time() + grace)

        async with anyio.create_task_group() as group:
            scope = group.cancel_scope
            for machine in asked:
                group.start_soon(one, machine)


async def offer(machine: Machine, spec: SandboxSpec | None) -> Offer:
    try:
        with ACTORS.using(machine) as node, anyio.move_on_after(ANSWER_SECONDS):
            will_upload = spec is not None and uploads.is_server_path(spec.image)
            _, reply = node.send(ACTOR, "offer", spec, will_upload)
            answer: Offer = await node.receive(reply)
            return answer
    except InfraError as error:
        return Offer(str(error))
    return Offer(f"the Ray node {machine.name} gives no answer")


async def nodes_with(image: str) -> set[str]:
    """The nodes that have an image. It wakes them all, and waits for the slow ones."""
    offers = Offers(await machines())
    await offers.ask(offers.machines.values(), SandboxSpec(image=image), ANSWER_SECONDS)
    return {id for id, answer in offers.by_node.items() if answer.has_image}


class OfferCache:
    """The rollouts of one task start together, and share one round of offers."""

    def __init__(self) -> None:
        self._recent: dict[str, asyncio.Task[Offers]] = {}

    async def of(self, spec: SandboxSpec | None) -> Offers:
        key = repr(spec)
        if key not in self._recent:
            loop = asyncio.get_running_loop()
            self._recent[key] = loop.create_task(_collect(spec))
            self._recent[key].add_done_callback(
                lambda _: loop.call_later(VALID_SECONDS, self._recent.pop, key)
            )
        return await asyncio.shield(self._recent[key])

    def close(self) -> None:
        for task in self._recent.values():
            task.cancel()


async def _collect(spec: SandboxSpec | None) -> Offers:
    """Leaves idle nodes alone while another accepts, so that the autoscaler can remove them."""
    offers = Offers(await machines())
    idle = [machine for machine in offers.machines.values() if ACTORS.is_stopped(machine)]
    others = [machine for machine in offers.machines.values() if machine not in idle]
    await offers.ask(others, spec, SLOW_NODE_SECONDS)
    for machine in idle:
        if all(answer.obstacle for answer in offers.by_node.values()):
            await offers.ask([machine], spec, 0)
    return offers


@dataclass(frozen=True)
class Demand:
    cpus: float
    memory_mb: int

    @classmethod
    def of(cls, spec: SandboxSpec) -> "Demand":
        parts = [spec, *(side.spec for side in spec.services)]
        return cls(
            # Ray counts in steps of 0.0001.
            max(round(sum(part.cpus or DEFAULT_CPUS for part in parts), 4), 0.0001),
            sum(part.memory_mb or DEFAULT_MEMORY_MB for part in parts),
        )

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, "memory": self.memory_mb * 2**20}

    def fits(self, resources: dict[str, float]) -> bool:
        return all(resources.get(name, 0) >= amount for name, amount in self.bundle.items())

    def __str__(self) -> str:
        return f"{self.cpus:g} CPUs and {self.memory_mb:,} MB"


@dataclass(frozen=True)
class Reservation:
    node: str
    release: Callable[[], Awaitable[None]]


async def reserve(
    demand: Demand, preferred: Sequence[Collection[str]], excluded: Collection[str], progress: Progress
) -> Reservation:
    """Tries each set of `preferred` nodes once. Then the demand stays pending, for the autoscaler to see."""
    minutes = _wait_minutes()
    for nodes in preferred:
        with anyio.move_on_after(PREFERENCE_SECONDS):
            if found := await _request(demand, {_NODE_ID: f"in({','.join(nodes)})"}, None):
                return found
    with anyio.move_on_after(60 * minutes or None):
        others = {_NODE_ID: f"!in({','.join(excluded)})"} if excluded else {}
        if found := await _request(demand, others, progress):
            return found
    raise InfraError(
        f"no Ray node had {demand} free within {minutes:g} minutes: "
        "add nodes, lower --max-sandboxes or raise TASKBAY_RAY_WAIT_MINUTES"
    )


async def reserve_on(machine: Machine, demand: Demand) -> Reservation:
    """It does not wait for room, which those who wait for this may be holding."""
    with anyio.move_on_after(ANSWER_SECONDS):
        if found := await _request(demand, {_NODE_ID: f"in({machine.id})"}, None):
            return found
    raise BusyError(f"the Ray node {machine.name} has not {demand} free for each fork: ask for fewer")


async def _request(demand: Demand, selector: dict[str, str], waiting: Progress | None) -> Reservation | None:
    """With no one to tell that it is `waiting`, it gives up as soon as Ray finds no room."""
    from ray.util import placement_group, placement_group_table, remove_placement_group

    labels = required_labels() | selector
    with anyio.CancelScope(shield=True):
        group = await CONNECTION.ask(lambda: placement_group([demand.bundle], bundle_label_selector=[labels]))

    async def release() -> None:
        with anyio.CancelScope(shield=True):
            await CONNECTION.ask(lambda: remove_placement_group(group))

    async with AsyncExitStack() as unless_placed:
        unless_placed.push_async_callback(release)
        pause: float | None = _QUIET_SECONDS if waiting else _POLL_SECONDS
        while True:
            with anyio.move_on_after(pause):
                await group.ready()
            state = await CONNECTION.ask(lambda: placement_group_table(group))
            if state["state"] == "CREATED":
                unless_placed.pop_all()
                return Reservation(state["bundles_to_node_id"][0], release)
            if waiting:
                waiting(f"Waiting for a Ray node with {demand} free")
                pause = None
            elif state["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE"):
                return None


def _wait_minutes() -> float:
    text = os.environ.get("TASKBAY_RAY_WAIT_MINUTES") or str(DEFAULT_WAIT_MINUTES)
    if not text.replace(".", "", 1).isdecimal():
        raise InfraError(f"TASKBAY_RAY_WAIT_MINUTES must be a number, with 0 for no limit, not {text!r}")
    return float(text)
