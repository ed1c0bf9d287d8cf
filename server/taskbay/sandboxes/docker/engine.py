"""What we need of a Docker engine beyond its SDK, which is imported late and called from threads.

A proxy in front of the engine must allow one idle connection to `/events` and not cut it, as that is how we
see a restart.
"""

import ipaddress
import random
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

import anyio
import anyio.to_thread

from taskbay.model import InfraError
from taskbay.sandboxes import usage
from taskbay.sandboxes.base import DiskSpace
from taskbay.sandboxes.channel import PipeStream

if TYPE_CHECKING:
    from docker import APIClient

T = TypeVar("T")
API_SECONDS = 180
PING_SECONDS = 20
# Threads of our own: many starts must not starve the rest of the server.
MAX_CALLS = 24
HEADER = struct.Struct(">BxxxL")
STDOUT = 1
# More than a TLS record, so that nothing decrypted is left where a wait cannot see it.
READ_BYTES = 256 * 1024
# The engine copies stdout and stderr apart, so word of the end can overtake the last output.
LAST_OUTPUT_SECONDS = 0.3
# The engine's own pools hold about 30 networks. These hold 2,048, and let us fix addresses in advance.
ADDRESSES = ipaddress.IPv4Network("10.231.0.0/16")
SUBNET_SIZE, SUBNET_BITS = 32, 27
MAX_SERVICES = SUBNET_SIZE - 4
SUBNET_TRIES = 20


class EngineWatch:
    """Sees an engine's restart, which no agent can cause, by a subscription to events that never come."""

    def __init__(self, api: "APIClient") -> None:
        self.has_stopped = False
        self._events = api.events(filters={"label": "taskbay.watch"})
        threading.Thread(target=self._hold, name="docker events", daemon=True).start()

    def close(self) -> None:
        # The SDK reaches for a socket that the thread may just have lost.
        with suppress(OSError, AttributeError):
            self._events.close()

    def _hold(self) -> None:
        from docker.errors import APIError

        try:
            for _ in self._events:
                pass
        except APIError:
            return  # A proxy that forbids events says nothing about the engine.
        except Exception:  # Which one depends on the transport, and on who closed it.
            pass
        self.has_stopped = True


class EngineDownError(InfraError):
    """The engine does not answer."""


class EngineRefusedError(InfraError):
    def __init__(self, status: int, explanation: str) -> None:
        super().__init__(explanation)
        self.status = status


class Engine:
    """Connects when first called, and again after an engine has come back."""

    def __init__(self) -> None:
        self.unremoved: set[str] = set()
        """Handles of closed sandboxes that the engine may still have."""
        self.refuses_quotas = False
        self._api: APIClient | None = None
        self._watch: EngineWatch | None = None
        self._connecting = threading.Lock()
        self._threads = anyio.CapacityLimiter(MAX_CALLS)
        self._info: dict[str, Any] = {}

    async def call(self, function: Callable[["APIClient"], T]) -> T:
        """A cancellation waits for the call, so that whatever it makes can be removed."""
        return await anyio.to_thread.run_sync(self.call_here, function, limiter=self._threads)

    async def call_slow(self, function: Callable[["APIClient"], T]) -> T:
        """For a call that may hold its thread for an hour, so takes none of those that `call` shares."""
        return await anyio.to_thread.run_sync(self.call_here, function, limiter=anyio.CapacityLimiter(1))

    async def find(self, function: Callable[["APIClient"], T]) -> T | None:
        """As `call`, with None for something that the engine does not have."""
        try:
            return await self.call(function)
        except EngineRefusedError as error:
            if error.status == 404:
                return None
            raise

    async def info(self) -> dict[str, Any]:
        """What `docker info` said when first asked."""
        self._info = self._info or await self.call(lambda api: api.info())
        return self._info

    async def clock(self) -> float:
        now = await self.call(lambda api: api.info()["SystemTime"])
        return datetime.fromisoformat(now).timestamp()

    async def is_local(self) -> bool:
        return bool((await self.info())["Name"] == socket.gethostname())

    async def disk_space(self) -> DiskSpace | None:
        """Of the disk that holds its data, if that can be seen from here."""
        if await self.is_local():
            with suppress(OSError):
                return usage.disk_space(self._info["DockerRootDir"])
        return None

    async def inspect(self, container: str) -> dict[str, Any]:
        return dict(await self.call(lambda api: api.inspect_container(container)))

    def call_here(self, function: Callable[["APIClient"], T]) -> T:
        """As `call`, in this thread."""
        from docker.errors import APIError, DockerException
        from urllib3.exceptions import HTTPError

        try:
            return function(self._connect())
        except APIError as error:
            raise EngineRefusedError(error.status_code or 500, str(error.explanation or error)) from error
        except (DockerException, HTTPError, OSError) as error:
            cause: BaseException = error
            while deeper := cause.__cause__ or cause.__context__:
                cause = deeper
            advice = "start or install Docker, or set DOCKER_HOST"
            if isinstance(cause, PermissionError):
                advice = "add this user to the docker group"
            raise EngineDownError(f"the Docker engine does not answer ({cause}): {advice}") from error

    def watch(self, api: "APIClient") -> EngineWatch:
        """The one that sees the engine's next stop. For use within `call`."""
        with self._connecting:
            if self._watch is None or self._watch.has_stopped:
                self._watch = EngineWatch(api)
            return self._watch

    def reconnect(self) -> None:
        """Later calls use new connections. Those under way are not disturbed."""
        self._api = None

    def close(self) -> None:
        if self._watch:
            self._watch.close()
        if self._api:
            self._api.close()
            self._api = None

    def _connect(self) -> "APIClient":
        import docker

        with self._connecting:
            if (api := self._api) is None:
                api = docker.from_env(timeout=PING_SECONDS, max_pool_size=MAX_CALLS).api
                if api.base_url.startswith(("http+docker://ssh", "http+docker://localnpipe")):
                    raise InfraError("DOCKER_HOST must be a unix:// or tcp:// address: forward the socket")
                api.timeout = API_SECONDS
                self._api = api
            return api


class Demultiplexer:
    """Takes stdout from the engine's frames. Our shells use stderr only to say that they have ended."""

    def __init__(self) -> None:
        self.ended = False
        self._held = bytearray()

    def feed(self, data: bytes) -> bytes:
        self._held += data
        output = bytearray()
        while len(self._held) >= HEADER.size:
            source, size = HEADER.unpack_from(self._held)
            end = HEADER.size + size
            if len(self._held) < end:
                break
            if source == STDOUT:
                output += self._held[HEADER.size : end]
            else:
                self.ended = True
            del self._held[:end]
        return bytes(output)


class EngineStream(PipeStream):
    """A process's stdin and stdout. It waits in the event loop, so an open sandbox costs no thread."""

    def __init__(self, upgraded: Any) -> None:
        # The SDK gives a TLS socket or a file around a plain one, and hangs the HTTP response on it.
        self._response = upgraded._response
        self._socket: socket.socket = getattr(upgraded, "_sock", upgraded)
        self._socket.setblocking(False)
        file = self._socket.makefile("rwb", buffering=0)
        super().__init__(file, file)
        self._frames = Demultiplexer()
        self._output = b""

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while not self._output:
            with anyio.move_on_after(LAST_OUTPUT_SECONDS if self._frames.ended else None) as wait:
                self._output = self._frames.feed(await super().receive(READ_BYTES))
            if wait.cancelled_caught:
                raise anyio.EndOfStream
        data, self._output = self._output[:max_bytes], self._output[max_bytes:]
        return data

    async def send_eof(self) -> None:
        # Beneath any TLS, whose own shutdown would end both directions.
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_WR)

    async def aclose(self) -> None:
        await super().aclose()
        self._response.close()
        self._socket.close()


async def remove_container(engine: Engine, name: str) -> None:
    try:
        await engine.find(lambda api: api.remove_container(name, v=True, force=True))
    except EngineRefusedError as error:
        if "already in progress" not in str(error):
            raise


def disk_usage(api: "APIClient", kind: str) -> dict[str, Any]:
    """`docker system df` of one kind. The SDK's own call measures all, as engines before 23 do anyway."""
    url = f"{api.base_url}/v{api.api_version}/system/df"
    response = api.get(url, params={"type": kind}, timeout=API_SECONDS)
    if not response.ok:
        raise EngineRefusedError(response.status_code, response.text)
    return dict(response.json())


def create_network(api: "APIClient", name: str, labels: dict[str, str], *, internal: bool) -> list[str]:
    """Returns the addresses that containers may take. For use within `Engine.call`."""
    from docker.errors import APIError

    # With an address on the bridge, the host could be reached even from an internal network.
    options = {"com.docker.network.bridge.inhibit_ipv4": "true"} if internal else {}
    for _ in range(SUBNET_TRIES):
        first = ADDRESSES[random.randrange(0, ADDRESSES.num_addresses, SUBNET_SIZE)]
        subnet = ipaddress.IPv4Network((first, SUBNET_BITS))
        gateway, *addresses = map(str, subnet.hosts())
        ipam: Any = {"Driver": "default", "Config": [{"Subnet": str(subnet), "Gateway": gateway}]}
        try:
            api.create_network(name, "bridge", options, ipam, internal=internal, labels=labels)
            return addresses
        except APIError as error:
            if "overlap" not in str(error):
                raise InfraError(f"the sandbox's network cannot be made: {error.explanation}") from error
    raise InfraError(f"no subnet of {ADDRESSES} is free: run `taskbay clean`")
