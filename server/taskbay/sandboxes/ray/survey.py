"""Asks the nodes which of them can run a spec, and which have its image."""

import asyncio
from collections.abc import Collection

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.ray import parcels
from taskbay.sandboxes.ray.roster import ROSTER, Machine, machines
from taskbay.sandboxes.ray.wire import Offer

ANSWER_SECONDS = 120
# Once one node has accepted, a slow or dying one holds a start up no longer than this.
STRAGGLER_SECONDS = 2
VALID_SECONDS = 5


class Survey:
    def __init__(self, machines: dict[str, Machine]) -> None:
        self.machines = machines
        self.offers: dict[str, Offer] = {}

    @property
    def obstacle(self) -> str | None:
        """A cluster with no node yet refuses nothing, as its autoscaler may add one."""
        obstacles = [offer.obstacle for offer in self.offers.values()]
        if obstacles and all(obstacles):
            return f"no Ray node can run this sandbox: {'; '.join(sorted(set(map(str, obstacles)))[:3])}"
        return None

    async def ask(self, asked: Collection[Machine], spec: SandboxSpec | None, patience: float) -> None:
        """Waits for the others for `patience` seconds after a node has accepted."""

        async def one(machine: Machine) -> None:
            self.offers[machine.id] = answer = await offer(machine, spec)
            if not answer.obstacle:
                scope.deadline = min(scope.deadline, anyio.current_time() + patience)

        async with anyio.create_task_group() as group:
            scope = group.cancel_scope
            for machine in asked:
                group.start_soon(one, machine)


async def offer(machine: Machine, spec: SandboxSpec | None) -> Offer:
    try:
        with ROSTER.using(machine) as node, anyio.move_on_after(ANSWER_SECONDS):
            _, reply = node.send((), "offer", spec, spec is not None and parcels.travels(spec.image))
            answer: Offer = await node.receive(reply)
            return answer
    except InfraError as error:
        return Offer(str(error))
    return Offer(f"the Ray node {machine.name} gives no answer")


async def holders(image: str) -> set[str]:
    """The nodes that have an image. It wakes them all, and waits for the slow ones."""
    survey = Survey(await machines())
    await survey.ask(survey.machines.values(), SandboxSpec(image=image), ANSWER_SECONDS)
    return {id for id, answer in survey.offers.items() if answer.has_image}


class Surveys:
    """The rollouts of one task start together, and share one survey."""

    def __init__(self) -> None:
        self._recent: dict[str, asyncio.Task[Survey]] = {}

    async def of(self, spec: SandboxSpec | None) -> Survey:
        key = repr(spec)
        if key not in self._recent:
            loop = asyncio.get_running_loop()
            self._recent[key] = loop.create_task(_conduct(spec))
            self._recent[key].add_done_callback(
                lambda _: loop.call_later(VALID_SECONDS, self._recent.pop, key)
            )
        return await asyncio.shield(self._recent[key])

    def close(self) -> None:
        for task in self._recent.values():
            task.cancel()


async def _conduct(spec: SandboxSpec | None) -> Survey:
    """Leaves resting nodes alone while another accepts, so that the autoscaler can remove them."""
    survey = Survey(await machines())
    resting = [machine for machine in survey.machines.values() if ROSTER.is_resting(machine)]
    await survey.ask(
        [each for each in survey.machines.values() if each not in resting], spec, STRAGGLER_SECONDS
    )
    for machine in resting:
        if all(answer.obstacle for answer in survey.offers.values()):
            await survey.ask([machine], spec, 0)
    return survey
