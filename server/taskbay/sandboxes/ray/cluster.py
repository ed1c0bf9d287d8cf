"""The cluster's nodes, and the actors that this process has on them."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from taskbay.model import InfraError
from taskbay.sandboxes.ray.connection import CONNECTION
from taskbay.sandboxes.ray.node import Node

# The autoscaler removes no node that has an actor.
IDLE_SECONDS = 60
AVOID_SECONDS = 60


@dataclass(frozen=True)
class Machine:
    id: str
    name: str
    resources: dict[str, float]


def required_labels() -> dict[str, str]:
    """The labels that a node must have to get sandboxes."""
    pairs = [pair.partition("=") for pair in os.environ.get("TASKBAY_RAY_LABELS", "").split(",") if pair]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise InfraError("TASKBAY_RAY_LABELS must be KEY=VALUE pairs with commas between them")
    return {key.strip(): value.strip() for key, _, value in pairs}


async def machines() -> dict[str, Machine]:
    """The living nodes that may get sandboxes, by id."""
    labels = required_labels()
    await CONNECTION.open()
    import ray

    listed: list[dict[str, Any]] = await CONNECTION.ask(ray.nodes)
    return {
        node["NodeID"]: Machine(
            node["NodeID"], f"{node['NodeName']} ({node['NodeID'][:8]})", node["Resources"]
        )
        for node in listed
        if node["Alive"] and node["Resources"].get("CPU") and labels.items() <= node["Labels"].items()
    }


class Actors:
    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._lock = threading.Lock()

    @contextmanager
    def using(self, machine: Machine) -> Iterator[Node]:
        """Starts an actor there if there is none, and keeps it meanwhile."""
        user = object()
        with self._lock:
            if not self._nodes:
                threading.Thread(target=self._stop_idle, daemon=True).start()
            if machine.id not in self._nodes or self._nodes[machine.id].loss:
                self._nodes[machine.id] = Node(machine.id, machine.name)
            node = self._nodes[machine.id]
            node.users.add(user)
        try:
            yield node
        finally:
            node.users.discard(user)

    def running(self) -> list[Node]:
        with self._lock:
            return [node for node in self._nodes.values() if not node.loss]

    def is_stopped(self, machine: Machine) -> bool:
        """Whether its actor was stopped or lost."""
        return machine.id in self._nodes and self._nodes[machine.id].loss is not None

    def recently_failed(self) -> set[str]:
        """The nodes whose actor has just failed. Ray takes a while to notice that one is dead."""
        with self._lock:
            since = time.monotonic() - AVOID_SECONDS
            return {id for id, node in self._nodes.items() if node.failed_at > since}

    def _stop_idle(self) -> None:
        while True:
            time.sleep(1)
            with self._lock:
                for node in self._nodes.values():
                    if not node.users and time.monotonic() - node.last_used > IDLE_SECONDS:
                        node.stop(f"the Ray node {node.name} was idle")


ACTORS = Actors()
