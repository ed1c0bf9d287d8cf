"""A `Bay` in a process of its own, which threads and forked workers reach through a private socket.

Neither an event loop nor an open SQLite file survives a fork, so a trainer's process holds neither.
Each request and each reply is one line of JSON.
"""

import atexit
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from taskbay.model import TaskbayError
from taskbay.training import wire
from taskbay.training.wire import Connection, LostError, Pool


class Service:
    """It ends when it is stopped, or when the process that started it and all its forks are gone."""

    def __init__(self, opening: bytes) -> None:
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from taskbay.training.helper import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the trainer's to act on.
        )
        self._pool = Pool(self._dial)
        try:
            assert self._process.stdin and self._process.stdout
            with self._process.stdout as replies, suppress(ConnectionError):
                self._process.stdin.write(opening + b"\n")
                self._process.stdin.flush()
                if ready := replies.readline():
                    self._address: str = wire.result_of(json.loads(ready))
                    return
            raise LostError("taskbay's process did not start: its error is on stderr")
        except BaseException:
            self.stop()
            raise

    async def ask(self, verb: str, arguments: dict[str, Any]) -> Any:
        request = wire.encode({"verb": verb, "arguments": arguments})
        wire.require_sendable(request)
        async with self._pool.connection() as connection:
            await connection.send(request + b"\n")
            reply = await connection.receive_until(b"\n")
        return wire.result_of(json.loads(reply))

    async def _dial(self) -> Connection:
        return await Connection.open(socket.socket(socket.AF_UNIX), self._address)

    def stop(self) -> None:
        """A fork only lets go."""
        self._pool.hang_up()
        if self._owner == os.getpid():
            self._process.terminate()
            self._process.wait()
        if self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()


@dataclass(frozen=True)
class LocalLink:
    opening: bytes
    """The arguments of `Bay.open`. All links with the same ones share one process."""
    outage_at = 0.0

    async def ask(self, verb: str, /, **arguments: Any) -> Any:
        service = _services.get(self.opening) or await wire.off_loop(connect, self.opening)
        try:
            return await service.ask(verb, arguments)
        except OSError:
            with _starting:
                if _services.get(self.opening) is service:
                    _services.pop(self.opening).stop()
            raise LostError(
                "taskbay's process has ended, with its episodes. The next call starts another"
            ) from None

    async def tell(self, verb: str, /, **arguments: Any) -> None:
        if self.opening in _services:
            with suppress(TaskbayError):
                await self.ask(verb, **arguments)

    def close(self) -> None:
        if service := _services.pop(self.opening, None):
            service.stop()


_services: dict[bytes, Service] = {}
_starting = threading.RLock()  # An environment may be collected, and closed, while it is held.


def connect(opening: bytes) -> Service:
    with _starting:
        if opening not in _services:
            _services[opening] = Service(opening)
        return _services[opening]


@atexit.register
def _stop_all() -> None:
    for opening in list(_services):
        LocalLink(opening).close()


def _after_fork() -> None:
    global _starting
    _starting = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
