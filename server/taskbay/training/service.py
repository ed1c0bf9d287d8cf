"""A `Bay` in a process of its own, which threads and forked workers reach through a private socket.

Neither an event loop nor an open SQLite file survives a fork, so a trainer's process holds neither.
"""

import atexit
import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

from taskbay.model import InfraError

HEADER = struct.Struct("!Q")


def frame(value: object) -> bytes:
    data = pickle.dumps(value)
    return HEADER.pack(len(data)) + data


def read_frame(stream: IO[bytes]) -> Any:
    """Raises `EOFError` if the other side is gone."""
    header = stream.read(HEADER.size)
    if len(header) == HEADER.size:
        (size,) = HEADER.unpack(header)
        if len(data := stream.read(size)) == size:
            return pickle.loads(data)
    raise EOFError


class Service:
    """It ends when it is stopped, or when the process that started it and all its forks are gone."""

    def __init__(self, opening: bytes) -> None:
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "taskbay.training.host"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the trainer's to act on.
        )
        self.idle: list[socket.socket] = []
        try:
            assert self._process.stdin and self._process.stdout
            with self._process.stdout as replies:
                self._process.stdin.write(frame(opening))
                self._process.stdin.flush()
                self._address: str = _result(read_frame(replies))
        except BaseException as error:
            self.stop()
            if isinstance(error, EOFError | BrokenPipeError):
                raise InfraError("taskbay's process did not start: its error is on stderr") from None
            raise

    def ask(self, request: bytes) -> Any:
        """Raises `EOFError` or `ConnectionError` if the process is gone."""
        try:
            connection = self.idle.pop()
        except IndexError:
            connection = socket.socket(socket.AF_UNIX)
            if connection.connect_ex(self._address):
                connection.close()
                raise EOFError from None
        try:
            connection.sendall(request)
            with connection.makefile("rb") as stream:
                reply = read_frame(stream)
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
    service = connect(opening)
    try:
        reply = service.ask(frame(request))
    except (EOFError, ConnectionError):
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
