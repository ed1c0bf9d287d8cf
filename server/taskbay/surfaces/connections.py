"""Accepting only as many HTTP connections as leave open files for the store, workers and sandboxes.

The others wait in the kernel's backlog, which takes no file of ours. uvicorn's own limit refuses requests,
and so does nothing about a connection that sends none.
"""

import asyncio
import logging
import socket
import sys
import time
from itertools import islice

import anyio
import uvicorn
from cachetools.func import ttl_cache
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = logging.getLogger(__name__)
# While clients wait, a connection that has kept us waiting this long makes room for them.
_STALLED_SECONDS = 3
_CLOSED_AT_ONCE = 32
_PAUSE_SECONDS = 0.05


def max_connections() -> int:
    """Half of the files that a server at rest has left."""
    if sys.platform == "win32":
        return 4096
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 65_536 if files == resource.RLIM_INFINITY else max((files - 64) // 2, 8)


class _Connection(HttpToolsProtocol):
    def __init__(self, server: uvicorn.Server, admitted: dict["_Connection", None], is_early: bool) -> None:
        super().__init__(server.config, server.server_state, {})
        self._admitted = admitted
        self._is_early = is_early
        self._is_kept = False
        self._idle_since = time.monotonic()
        admitted[self] = None

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # A client that was served before the crowd came keeps its connection.
        self._is_kept, self._idle_since = self._is_early, time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        del self._admitted[self]

    def is_stalled(self) -> bool:
        """Whether it is idle, or slow to send a request or to read a reply."""
        if self._is_kept or not self.transport or time.monotonic() < self._idle_since + _STALLED_SECONDS:
            return False
        call = self.cycle
        if not call or call.scope["method"] != "POST":
            return True
        return call.more_body or call.response_complete or self.flow.write_paused


async def accept(listener: socket.socket, server: uvicorn.Server) -> None:
    """Hands connections to `server` until it is cancelled."""
    most, loop = max_connections(), asyncio.get_running_loop()
    admitted: dict[_Connection, None] = {}  # Oldest first.

    async def attach(client: socket.socket, connection: _Connection) -> None:
        try:
            await loop.connect_accepted_socket(lambda: connection, client)
        except OSError:  # The client has gone already.
            client.close()
            admitted.pop(connection, None)

    listener.setblocking(False)
    async with anyio.create_task_group() as group:
        while True:
            await anyio.wait_readable(listener)
            if len(admitted) >= most:
                _warn(f"all {most} connections are in use, so new ones wait: raise `ulimit -n` for more")
                for connection in islice(filter(_Connection.is_stalled, admitted), _CLOSED_AT_ONCE):
                    connection.transport.abort()
                await anyio.sleep(_PAUSE_SECONDS)
                continue
            try:
                while len(admitted) < most:
                    client, _ = listener.accept()
                    group.start_soon(attach, client, _Connection(server, admitted, len(admitted) < most / 2))
            except BlockingIOError:
                continue
            except OSError as error:
                _warn(f"cannot accept a connection: {error.strerror}")
                await anyio.sleep(_PAUSE_SECONDS)


@ttl_cache(ttl=60)
def _warn(message: str) -> None:
    """The same warning is logged once a minute."""
    log.warning(message)
