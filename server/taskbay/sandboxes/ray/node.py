"""The server's end of one node's actor."""

import itertools
import math
import pickle
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any

import anyio

from taskbay.model import InfraError, TaskbayError
from taskbay.sandboxes.base import NodeLostError
from taskbay.sandboxes.ray import wire
from taskbay.sandboxes.ray.actor import NodeActor
from taskbay.sandboxes.ray.connection import CONNECTION, last_line
from taskbay.sandboxes.ray.wire import ACTOR, Address

# A stream that waits for data is a call too.
MAX_CALLS = 50_000
CANCEL_SECONDS = 60


class Node:
    """It belongs to no event loop. The actor is this process's, so Ray ends it when the process ends."""

    def __init__(self, id: str, name: str) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.id = id
        self.name = name
        self.loss: str | None = None
        """Why the actor is gone."""
        self.failed_at = -math.inf
        self.users: set[object] = set()
        """The questions and sandboxes that keep the actor from being stopped."""
        self.last_used = time.monotonic()
        """When its actor started, or a sandbox last left it."""
        self._numbers = itertools.count()
        here = NodeAffinitySchedulingStrategy(id, soft=False)
        self._actor = _actor_class().options(scheduling_strategy=here).remote(version("taskbay"))

    async def call(self, address: Address, method: str, *arguments: object, **options: object) -> Any:
        """A cancellation waits until the node has cleared up."""
        number, reply = self.send(address, method, *arguments, **options)
        try:
            return await self.receive(reply)
        except anyio.get_cancelled_exc_class():
            self._actor.cancel.remote(number)
            with anyio.move_on_after(CANCEL_SECONDS, shield=True), suppress(Exception):
                await reply
            raise

    def send(self, address: Address, method: str, *arguments: object, **options: object) -> tuple[int, Any]:
        if self.loss:
            raise NodeLostError(self.loss)
        number = next(self._numbers)
        return number, self._actor.call.remote(number, pickle.dumps((address, method, arguments, options)))

    async def receive(self, reply: Any) -> Any:
        try:
            message = await reply
        except Exception as error:
            raise self._failure(error) from error
        return wire.outcome(message)

    async def release(self, address: Address) -> None:
        """Closes a sandbox or stream. What was on a lost node is its reaper's to remove."""
        with anyio.CancelScope(shield=True), suppress(NodeLostError):
            await self.call(ACTOR, "release", address)

    def touch(self) -> None:
        self.last_used = time.monotonic()

    def stop(self, reason: str) -> None:
        """Ends the actor, and so its sandboxes."""
        import ray

        if not self.loss:
            self.loss = reason
            # Ray waits for its head node, which may be what is lost.
            CONNECTION.tell(lambda: ray.kill(self._actor))

    def _failure(self, error: Exception) -> TaskbayError:
        from ray import exceptions

        if isinstance(error, exceptions.RayActorError) and error.actor_init_failed:
            self.stop(f"the Ray node {self.name} cannot run taskbay: {last_line(error)}")
        elif isinstance(error, exceptions.OutOfMemoryError):
            self.stop(f"the Ray node {self.name} was lost to Ray's memory monitor")
        elif isinstance(
            error, exceptions.RayActorError | exceptions.ActorUnschedulableError | exceptions.ObjectLostError
        ):
            self.stop(f"the Ray node {self.name} was lost")
        else:
            return InfraError(f"a call to the Ray node {self.name} failed: {last_line(error)}")
        self.failed_at = time.monotonic()
        return NodeLostError(self.loss)


@cache
def _actor_class() -> Any:
    import ray

    options: dict[str, Any] = {"num_cpus": 0, "max_concurrency": MAX_CALLS, "enable_task_events": False}
    return ray.remote(**options)(NodeActor)
