"""A `Bay` in a process of its own, which threads and forked workers reach through a private socket.

Neither an event loop nor an open SQLite file survives a fork, so a trainer's process holds neither.
"""

import asyncio
import atexit
import json
import logging
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import anyio
from anyio.abc import SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from taskbay.bay import Bay
from taskbay.model import InfraError, TaskbayError, describe

_SIZE = struct.Struct("!Q")
_GONE = (EOFError, pickle.UnpicklingError, ConnectionError)
"""The ways in which a call finds that the process has ended."""


class Service:
    """It ends when it is stopped, or when the process that started it and all its forks are gone."""

    def __init__(self, opening: bytes) -> None:
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from taskbay.training.service import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the trainer's to act on.
        )
        self.idle: list[socket.socket] = []
        try:
            assert self._process.stdin and self._process.stdout
            with self._process.stdout as replies:
                self._process.stdin.write(opening + b"\n")
                self._process.stdin.flush()
                self._address: str = _result(pickle.load(replies))
        except BaseException as error:
            self.stop()
            if isinstance(error, _GONE):
                raise InfraError("taskbay's process did not start: its error is on stderr") from None
            raise

    def ask(self, request: bytes) -> Any:
        try:
            connection = self.idle.pop()
        except IndexError:
            connection = socket.socket(socket.AF_UNIX)
            if connection.connect_ex(self._address):
                connection.close()
                raise EOFError from None
        try:
            connection.sendall(_SIZE.pack(len(request)) + request)
            with connection.makefile("rb") as replies:
                reply = pickle.load(replies)
        except BaseException:
            connection.close()  # After an interruption, its reply would be taken for the next call's.
            raise
        self.idle.append(connection)
        return reply

    def hang_up(self) -> None:
        while self.idle:
            self.idle.pop().close()

    def stop(self) -> None:
        """A fork only lets go."""
        self.hang_up()
        if self._owner == os.getpid():
            self._process.terminate()
            self._process.wait()
        if self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()


_services: dict[bytes, Service] = {}
_starting = threading.RLock()  # An environment may be collected, and closed, while it is held.
fork_count = 0
"""Of this process and its ancestors. Whatever was made before a fork may be in use elsewhere."""


def call(opening: bytes, request: object) -> Any:
    """`opening` holds the arguments of `Bay.open`. All calls with the same ones share one process."""
    service, data = connect(opening), pickle.dumps(request)
    try:
        reply = service.ask(data)
    except _GONE:
        with _starting:
            if _services.get(opening) is service:
                _services.pop(opening).stop()
        raise InfraError(
            "taskbay's process has ended, with its episodes. The next call starts another"
        ) from None
    return _result(reply)


def connect(opening: bytes) -> Service:
    if service := _services.get(opening):
        return service
    with _starting:
        if opening not in _services:
            _services[opening] = Service(opening)
        return _services[opening]


def is_running(opening: bytes) -> bool:
    return opening in _services


def stop(opening: bytes) -> None:
    if service := _services.pop(opening, None):
        service.stop()


def _result(reply: object) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


@atexit.register
def _stop_all() -> None:
    for opening in list(_services):
        stop(opening)


def _after_fork() -> None:
    global _starting
    _starting = threading.RLock()
    for service in _services.values():
        service.hang_up()


def _count_fork() -> None:
    global fork_count
    fork_count += 1


os.register_at_fork(before=_count_fork, after_in_child=_after_fork)


async def _host(opening: bytes, ready: IO[bytes]) -> None:
    settings = json.loads(opening)
    if os.path.isdir(start := settings.pop("folder")):  # A pickled `Gym` may come from another machine.
        os.chdir(start)
    with tempfile.TemporaryDirectory(prefix="taskbay-") as folder:
        address = Path(folder, "socket")
        async with anyio.create_task_group() as group:
            group.start_soon(_end_with_owner, group.cancel_scope)
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, group.cancel_scope.cancel)
            try:
                async with (
                    Bay.open(*settings.pop("sources"), **settings) as bay,
                    await anyio.create_unix_listener(address, backlog=4096) as listener,
                ):
                    pickle.dump(str(address), ready)
                    await listener.serve(partial(_answer, bay))
            except TaskbayError as error:
                pickle.dump(error, ready)
                group.cancel_scope.cancel()


async def _answer(bay: Bay, stream: SocketStream) -> None:
    """A request is an async function of a `Bay`, with its other arguments."""
    incoming = BufferedByteReceiveStream(stream)
    with suppress(anyio.IncompleteRead, anyio.BrokenResourceError):
        async with stream:
            while True:
                (size,) = _SIZE.unpack(await incoming.receive_exactly(_SIZE.size))
                request = await incoming.receive_exactly(size)
                try:
                    function, arguments, keywords = pickle.loads(request)
                    reply = pickle.dumps(await function(bay, *arguments, **keywords))
                except Exception as error:
                    told = error if isinstance(error, TaskbayError) else InfraError(describe(error))
                    reply = pickle.dumps(told)
                await stream.send(reply)


async def _end_with_owner(scope: anyio.CancelScope) -> None:
    await anyio.wait_readable(sys.stdin.fileno())
    scope.cancel()


def main() -> None:
    """The process behind a `Service`."""
    logging.basicConfig(format="taskbay: %(message)s", level=logging.WARNING)
    with os.fdopen(os.dup(1), "wb", buffering=0) as pipe:
        os.dup2(2, 1)  # A stray print must not be taken for a reply.
        anyio.run(_host, sys.stdin.buffer.readline(), pipe)
