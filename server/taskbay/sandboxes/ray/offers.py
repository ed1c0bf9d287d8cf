"""Asks the nodes which of them can run a spec, and which have its image."""

import asyncio
from collections.abc import Collection

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.ray import uploads
from taskbay.sandboxes.ray.cluster import ACTORS, Machine, machines
from taskbay.sandboxes.ray.wire import ACTOR, Offer

ANSWER_SECONDS = 120
# Once one node has accepted, a slow or dying one holds a start up no longer than this.
SLOW_NODE_SECONDS = 2
VALID_SECONDS = 5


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
