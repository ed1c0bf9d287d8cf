"""The server's end of the nodes' actors, and of the sandboxes and streams that they hold."""

import itertools
import math
import pickle
import secrets
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

import anyio
from anyio.abc import ByteStream

from taskbay.model import InfraError, TaskbayError
from taskbay.sandboxes.base import Door, NodeLostError, Sandbox, SandboxLostError
from taskbay.sandboxes.ray.actor import ACTOR, Address, NodeActor, outcome
from taskbay.sandboxes.ray.cluster import CONNECTION, Machine, last_line

# A stream that waits for data is a call too.
MAX_CALLS = 50_000
_OPTIONS = {"num_cpus": 0, "max_concurrency": MAX_CALLS, "enable_task_events": False}
CANCEL_SECONDS = 60
# The autoscaler removes no node that has an actor.
IDLE_SECONDS = 60
AVOID_SECONDS = 60


class Node:
    """It belongs to no event loop. The actor is this process's, so Ray ends it when the process ends."""

    def __init__(self, machine: Machine) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.name = machine.name
        self.loss: str | None = None
        """Why the actor is gone."""
        self.failed_at = -math.inf
        self.users: set[object] = set()
        """The questions and sandboxes that keep the actor from being stopped."""
        self.last_used = time.monotonic()
        """When its actor started, or a sandbox last left it."""
        self._numbers = itertools.count()
        here = NodeAffinitySchedulingStrategy(machine.id, soft=False)
        actor_class: Any = ray.remote(NodeActor)
        self._actor = actor_class.options(scheduling_strategy=here, **_OPTIONS).remote(version("taskbay"))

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
        return outcome(message)

    async def release(self, address: Address) -> None:
        """Closes a sandbox or stream. What was on a lost node is its reaper's to remove."""
        with anyio.CancelScope(shield=True), suppress(NodeLostError):
            await self.call(ACTOR, "release", address)
        self.last_used = time.monotonic()

    def stop(self, reason: str) -> None:
        """Ends the actor, and so its sandboxes."""
        import ray

        if not self.loss:
            self.loss = reason
            # Ray waits for its head node, which may be what is lost.
            CONNECTION.threads.submit(ray.kill, self._actor)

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
                self._nodes[machine.id] = Node(machine)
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


def _forwarded(method: str, *, gives_stream: bool = False) -> Any:
    """A method that runs on the node's own sandbox, with the same arguments."""

    async def forward(self: "RaySandbox", *arguments: object, **options: Any) -> Any:
        if method in ("run", "spawn"):
            options["env"] = {**self.command_env, **(options.get("env") or {})}
        if not gives_stream:
            return await self.node.call(self.address, method, *arguments, **options)
        stream = RayStream(self.node, (*self.address, secrets.token_hex(8)))
        try:
            await self.node.call(ACTOR, "open", stream.address, method, *arguments, **options)
        except anyio.get_cancelled_exc_class():
            await stream.aclose()
            raise
        return stream

    return forward


class RaySandbox(Sandbox):
    def __init__(
        self,
        node: Node,
        address: Address,
        attributes: dict[str, Any],
        close: Callable[[], Awaitable[None]],
        fork: Callable[["RaySandbox", int], Awaitable[list[Sandbox]]] | None = None,
    ) -> None:
        self.node = node
        self.address = address
        self.handle = "/".join(address)
        vars(self).update(attributes)
        self._close = close
        self._fork = fork

    run = _forwarded("run")
    read = _forwarded("read")
    write = _forwarded("write")
    upload = _forwarded("upload")
    download = _forwarded("download")
    spawn = _forwarded("spawn", gives_stream=True)
    connect = _forwarded("connect", gives_stream=True)
    kill_processes = _forwarded("kill_processes")
    disk_space = _forwarded("disk_space")
    written_bytes = _forwarded("written_bytes")
    cpu_use = _forwarded("cpu_use")
    set_network = _forwarded("set_network")

    async def fork(self, count: int) -> list[Sandbox]:
        return await (self._fork(self, count) if self._fork else super().fork(count))

    async def listen(self, port: int = 0) -> Door:
        door = RayDoor(self.node, (*self.address, secrets.token_hex(8)))
        try:
            door.port = (await self.node.call(ACTOR, "open", door.address, "listen", port))["port"]
        except anyio.get_cancelled_exc_class():
            await door.aclose()
            raise
        return door

    async def service(self, name: str) -> Sandbox:
        address = (*self.address, name)
        attributes = await self.node.call(ACTOR, "open", address, "service", name)
        return RaySandbox(self.node, address, attributes, lambda: self.node.release(address))

    async def close(self) -> None:
        await self._close()


class RayDoor(Door):
    def __init__(self, node: Node, address: Address) -> None:
        self.address = address
        self._node = node
        self._accepting: tuple[Address, Any] | None = None

    async def accept(self) -> ByteStream:
        # A cancelled call stays under way, so that the next one gets its connection.
        if not self._accepting:
            address = (*self.address, secrets.token_hex(8))
            self._accepting = address, self._node.send(ACTOR, "open", address, "accept")[1]
        address, reply = self._accepting
        try:
            await self._node.receive(reply)
        except NodeLostError:
            raise
        except SandboxLostError as error:  # The node has forgotten a door that was closed.
            raise anyio.ClosedResourceError from error
        self._accepting = None
        return RayStream(self._node, address)

    async def connect(self, host: str, port: int) -> ByteStream:
        stream = RayStream(self._node, (*self.address, secrets.token_hex(8)))
        with suppress(SandboxLostError):
            await self._node.call(ACTOR, "open", stream.address, "connect", host, port)
            return stream
        return await super().connect(host, port)

    async def aclose(self) -> None:
        await self._node.release(self.address)


class RayStream(ByteStream):
    """It breaks when its sandbox is lost, as a stream of any other provider does."""

    def __init__(self, node: Node, address: Address) -> None:
        self.address = address
        self._node = node
        self._awaited: Any = None
        self._arrived = b""
        self._is_closed = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if not self._arrived:
            with self._usable():
                # A cancelled call stays under way, so that the next one gets its data.
                self._awaited = self._awaited or self._node.send(self.address, "receive", max_bytes)[1]
                self._arrived = await self._node.receive(self._awaited)
                self._awaited = None
        data, self._arrived = self._arrived[:max_bytes], self._arrived[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        with self._usable():
            await self._node.call(self.address, "send", item)

    async def send_eof(self) -> None:
        with self._usable():
            await self._node.call(self.address, "send_eof")

    async def aclose(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            await self._node.release(self.address)

    @contextmanager
    def _usable(self) -> Iterator[None]:
        if self._is_closed:
            raise anyio.ClosedResourceError
        try:
            yield
        except SandboxLostError as error:
            raise anyio.BrokenResourceError from error
