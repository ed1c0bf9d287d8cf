"""A `Bay` in a process of its own, which threads and forked workers reach through a private socket.

Neither an event loop nor an open SQLite file survives a fork, so a trainer's process holds neither.
"""

import atexit
import os
import pickle
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

from taskbay.model import InfraError

_GONE = (EOFError, pickle.UnpicklingError, ConnectionError, FileNotFoundError)
"""The ways in which a call finds that the process has ended."""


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
        try:
            assert self._process.stdin and self._process.stdout
            with self._process.stdout as replies:
                self._process.stdin.write(opening + b"\n")
                self._process.stdin.flush()
                self._address: str = _receive(replies)
        except BaseException as error:
            self.stop()
            if isinstance(error, _GONE):
                raise InfraError("taskbay's process did not start: its error is on stderr") from None
            raise

    def ask(self, request: bytes) -> Any:
        """Each call has its own connection, so no thread, fork or interrupted call gets another's reply."""
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.connect(self._address)
            connection.sendall(request)
            connection.shutdown(socket.SHUT_WR)
            return _receive(replies)

    def stop(self) -> None:
        """A fork only lets go."""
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
        return service.ask(data)
    except _GONE:
        with _starting:
            if _services.get(opening) is service:
                _services.pop(opening).stop()
        raise InfraError(
            "taskbay's process has ended, with its episodes. The next call starts another"
        ) from None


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


def _receive(replies: IO[bytes]) -> Any:
    reply = pickle.load(replies)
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


def _count_fork() -> None:
    global fork_count
    fork_count += 1


os.register_at_fork(before=_count_fork, after_in_child=_after_fork)
