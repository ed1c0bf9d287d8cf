"""Sockets for code that is written once, as coroutines, and is either awaited or run as a blocking call.

Under `blocking`, every wait holds the thread, so the coroutine never suspends and needs no event loop.
A socket belongs to no loop, so threads and loops share one pool.
"""

import asyncio
import errno
import json
import os
import select
import socket
import ssl
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, Protocol, Self, TypeVar

from taskbay import model
from taskbay.model import InfraError, InputError, TaskbayError

P = ParamSpec("P")
T = TypeVar("T")
MAX_REQUEST_BYTES = 64 * 2**20
_MOST_IDLE_CONNECTIONS = 512
_is_blocking = ContextVar("is_blocking", default=False)


class LostError(InfraError):
    """A request got no answer, and may or may not have been carried out."""


class TooLargeError(InputError):
    """A request was refused for its size, and was not carried out."""


class Link(Protocol):
    """The way to a `Host`: in a helper process, or in a server."""

    @property
    def outage_at(self) -> float:
        """When a failure last held up a request, by `time.time`."""

    async def ask(self, verb: str, /, **arguments: Any) -> Any: ...

    async def tell(self, verb: str, /, **arguments: Any) -> None:
        """For tidying up. It neither raises, nor waits for a host that is away."""

    def close(self) -> None: ...


def blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The blocking form of an async function that waits for nothing but this module."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        mode = _is_blocking.set(True)
        try:
            function(*args, **kwargs).send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            _is_blocking.reset(mode)
        raise RuntimeError(f"{function.__qualname__} waited for an event loop")

    return run


async def sleep(seconds: float) -> None:
    if _is_blocking.get():
        time.sleep(seconds)
    else:
        await asyncio.sleep(seconds)


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    """For the rare slow call that has no async form."""
    return function(*arguments) if _is_blocking.get() else await asyncio.to_thread(function, *arguments)


def encode(message: object) -> bytes:
    """Half a surrogate pair becomes `?`."""
    return _ENCODER.encode(message).encode(errors="replace")


def _as_json(value: Any) -> Any:
    """Trainers' numbers and lists often come as NumPy's or as OmegaConf's."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "keys"):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__iter__") and not isinstance(value, bytes):
        return list(value)
    raise InputError(f"a value of the type {type(value).__name__} cannot be sent as JSON")


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_as_json)


def require_sendable(request: bytes) -> None:
    if len(request) > MAX_REQUEST_BYTES:
        raise TooLargeError(f"a request may have at most {MAX_REQUEST_BYTES:,} bytes")


def result_of(reply: dict[str, Any]) -> Any:
    """Raises the host's error, if that is what it sent."""
    if "error" not in reply:
        return reply["result"]
    kind = getattr(model, reply["error"], None)
    is_ours = isinstance(kind, type) and issubclass(kind, TaskbayError)
    raise (kind if kind and is_ours else InfraError)(reply["message"])


class Connection:
    """Its methods raise `OSError`, also when the peer has hung up or is silent for `timeout` seconds."""

    def __init__(self, peer: socket.socket, timeout: float | None = None) -> None:
        peer.setblocking(False)
        self.socket = peer
        self.timeout = timeout
        self.is_used = False
        self.is_reusable = True
        self._received = bytearray()

    @classmethod
    async def open(cls, peer: socket.socket, address: Any, timeout: float | None = None) -> Self:
        connection = cls(peer, timeout)
        with connection.closed_on_error():
            code = peer.connect_ex(address)
            if code == errno.EINPROGRESS:
                await connection._wait(to_write=True)
                code = peer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
        return connection

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """After an interruption, a request's reply would be taken for the next one's."""
        try:
            yield
        except BaseException:
            self.socket.close()
            raise

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        with self.closed_on_error():
            self.socket = context.wrap_socket(
                self.socket, server_hostname=host, do_handshake_on_connect=False
            )
            await self._when_ready(self.socket.do_handshake, to_write=False)

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self._when_ready(self.socket.send, rest, to_write=True) :]

    async def receive_exactly(self, size: int) -> bytes:
        while len(self._received) < size:
            await self._receive_more()
        data = bytes(self._received[:size])
        del self._received[:size]
        return data

    async def receive_until(self, end: bytes) -> bytes:
        while (position := self._received.find(end)) < 0:
            await self._receive_more()
        return await self.receive_exactly(position + len(end))

    async def receive_rest(self) -> bytes:
        with suppress(ConnectionResetError):
            while True:
                await self._receive_more()
        return await self.receive_exactly(len(self._received))

    async def _receive_more(self) -> None:
        data = await self._when_ready(self.socket.recv, 2**16, to_write=False)
        if not data:
            raise ConnectionResetError(errno.ECONNRESET, "the connection was closed")
        self._received += data

    async def _when_ready(self, action: Callable[..., T], *arguments: Any, to_write: bool) -> T:
        while True:
            try:
                return action(*arguments)
            except BlockingIOError:
                await self._wait(to_write)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                await self._wait(isinstance(want, ssl.SSLWantWriteError))

    async def _wait(self, to_write: bool) -> None:
        file = self.socket.fileno()
        if _is_blocking.get():
            poll = select.poll()
            poll.register(file, select.POLLOUT if to_write else select.POLLIN)
            if not poll.poll(self.timeout and 1000 * self.timeout):
                raise TimeoutError
            return
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        (loop.add_writer if to_write else loop.add_reader)(file, ready.set)
        try:
            async with asyncio.timeout(self.timeout) if self.timeout else nullcontext():
                await ready.wait()
        finally:
            (loop.remove_writer if to_write else loop.remove_reader)(file)


class Pool:
    """A request has a connection to itself, so that none waits for another."""

    def __init__(self, dial: Callable[[], Awaitable[Connection]]) -> None:
        self._dial = dial
        self._idle: list[Connection] = []
        weakref.finalize(self, _close_all, self._idle)
        _pools.add(self)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        connection = await self._take()
        with connection.closed_on_error():
            yield connection
        connection.is_used = True
        if connection.is_reusable and len(self._idle) < _MOST_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.socket.close()

    async def _take(self) -> Connection:
        while True:
            try:
                return self._idle.pop()
            except IndexError:
                pass
            try:
                return await self._dial()
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.EAGAIN):
                    raise
            await sleep(0.05)  # Out of files, or of the listener's backlog, until another request ends.

    def hang_up(self) -> None:
        _close_all(self._idle)


def _close_all(connections: list[Connection]) -> None:
    while True:
        try:
            connections.pop().socket.close()
        except IndexError:
            return


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
fork_count = 0
"""Of this process and its ancestors. Whatever was made before a fork may be in use elsewhere."""


def _count_fork() -> None:
    global fork_count
    fork_count += 1


def _leave_parents_connections() -> None:
    for pool in _pools:
        pool.hang_up()


os.register_at_fork(before=_count_fork, after_in_child=_leave_parents_connections)
