"""The stdin and stdout of a process in a container, over a connection that the SDK has upgraded."""

import socket
import struct
from contextlib import suppress
from typing import Any

import anyio

from taskbay.sandboxes.streams import PipeStream

HEADER = struct.Struct(">BxxxL")
STDOUT = 1
# More than a TLS record, so that nothing decrypted is left where a wait cannot see it.
READ_BYTES = 256 * 1024
# The engine copies stdout and stderr apart, so word of the end can overtake the last output.
LAST_OUTPUT_SECONDS = 0.3


class Demultiplexer:
    """Takes stdout from the engine's frames. Our shells use stderr only to say that they have ended."""

    def __init__(self) -> None:
        self.ended = False
        self._header = b""
        self._left = 0
        self._source = STDOUT

    def feed(self, data: bytes) -> bytes:
        pieces = []
        rest = memoryview(data)
        while rest:
            if self._left:
                taken = min(self._left, len(rest))
                if self._source == STDOUT:
                    pieces.append(rest[:taken])
                self._left -= taken
            else:
                taken = HEADER.size - len(self._header)
                self._header += rest[:taken]
                if len(self._header) == HEADER.size:
                    self._source, self._left = HEADER.unpack(self._header)
                    self._header = b""
                    self.ended |= self._source != STDOUT
            rest = rest[taken:]
        return b"".join(pieces)


class EngineStream(PipeStream):
    """Waits in the event loop, so an open sandbox costs no thread."""

    def __init__(self, upgraded: Any) -> None:
        # The SDK gives a TLS socket or a file around a plain one, and hangs the HTTP response on it.
        self._response = upgraded._response
        self._socket: socket.socket = getattr(upgraded, "_sock", upgraded)
        self._socket.setblocking(False)
        super().__init__(self._socket.fileno(), self._socket.fileno())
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

    def close(self) -> None:
        if self._incoming is not None:
            self._incoming = self._outgoing = None
            anyio.notify_closing(self._socket)
            self._response.close()
            self._socket.close()

    def _read(self, descriptor: int, max_bytes: int) -> bytes:
        return self._socket.recv(max_bytes)

    def _write(self, descriptor: int, data: memoryview) -> int:
        return self._socket.send(data)
