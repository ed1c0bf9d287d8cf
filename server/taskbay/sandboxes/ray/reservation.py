"""Has Ray choose a node for a sandbox, and set its CPU and memory aside there."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.ray.cluster import required_labels
from taskbay.sandboxes.ray.connection import CONNECTION

# For a spec that names none. Most of the time a sandbox waits for a model.
DEFAULT_CPUS = 0.1
DEFAULT_MEMORY_MB = 256
DEFAULT_WAIT_MINUTES = 60
PREFERENCE_SECONDS = 5
_POLL_SECONDS = 0.05
_QUIET_SECONDS = 1
_NODE_ID = "ray.io/node-id"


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
    group: Any

    async def release(self) -> None:
        await _remove(self.group)


async def reserve(
    demand: Demand,
    preferred: Sequence[Collection[str]],
    excluded: Collection[str],
    progress: Callable[[str], None],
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


async def _request(
    demand: Demand, selector: dict[str, str], waiting: Callable[[str], None] | None
) -> Reservation | None:
    """With no one to tell that it is `waiting`, it gives up as soon as Ray finds no room."""
    from ray.util import placement_group, placement_group_table

    labels = required_labels() | selector
    with anyio.CancelScope(shield=True):
        group = await CONNECTION.ask(lambda: placement_group([demand.bundle], bundle_label_selector=[labels]))
    found = None
    try:
        pause: float | None = _QUIET_SECONDS if waiting else _POLL_SECONDS
        while True:
            with anyio.move_on_after(pause):
                await group.ready()
            state = await CONNECTION.ask(lambda: placement_group_table(group))
            if state["state"] == "CREATED":
                found = Reservation(state["bundles_to_node_id"][0], group)
                return found
            if waiting:
                waiting(f"Waiting for a Ray node with {demand} free")
                pause = None
            elif state["stats"]["scheduling_state"] in ("NO_RESOURCES", "INFEASIBLE"):
                return None
    finally:
        if not found:
            await _remove(group)


async def _remove(group: Any) -> None:
    from ray.util import remove_placement_group

    with anyio.CancelScope(shield=True):
        await CONNECTION.ask(lambda: remove_placement_group(group))


def _wait_minutes() -> float:
    text = os.environ.get("TASKBAY_RAY_WAIT_MINUTES") or str(DEFAULT_WAIT_MINUTES)
    if not text.replace(".", "", 1).isdecimal():
        raise InfraError(f"TASKBAY_RAY_WAIT_MINUTES must be a number, with 0 for no limit, not {text!r}")
    return float(text)
