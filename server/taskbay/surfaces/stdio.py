"""MCP over stdin and stdout.

The SDK's own streams cross to a thread three times a call, and its reader cannot be cancelled, so a
server would not stop on a signal. These wait on the event loop instead.
"""

import os
import select
import sys
from collections.abc import AsyncIterator
from typing import Any, cast

import anyio
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage

from taskbay.model import as_text
from taskbay.surfaces.messages import END_BYTES, MAX_MESSAGE_BYTES, is_too_large, refusal

_IS_POSIX = sys.platform != "win32"


class Stdio:
    """Takes descriptors 0 and 1 for the protocol. From then on, whatever is printed goes to stderr."""

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), os.dup(1)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    async def serve(self, server: Server[Any]) -> None:
        """Returns when the client closes its end."""
        file = cast("anyio.AsyncFile[str]", self)
        async with stdio_server(file, file) as (incoming, self._outgoing):
            await server.run(incoming, self._outgoing, server.create_initialization_options())

    async def __aiter__(self) -> AsyncIterator[str]:
        line, is_cut = bytearray(), False
        while chunk := await self._read():
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line += end
                if is_cut or is_too_large(line):
                    await self._outgoing.send(SessionMessage(refusal(line)))
                elif line and not line.isspace():
                    yield as_text(line)
                line, is_cut = bytearray(), False
            line += rest
            if is_cut or len(line) > MAX_MESSAGE_BYTES:
                del line[END_BYTES:-END_BYTES]
                is_cut = True

    async def write(self, text: str) -> None:
        rest = memoryview(text.encode())
        try:
            # A pipe that is ready takes this much without blocking.
            while rest and _IS_POSIX and select.select([], [self._output], [], 0)[1]:
                rest = rest[os.write(self._output, rest[: select.PIPE_BUF]) :]
            while rest:
                written = await anyio.to_thread.run_sync(os.write, self._output, rest, abandon_on_cancel=True)
                rest = rest[written:]
        except ConnectionError:
            return  # The client has gone, which the reader is about to find too.

    async def flush(self) -> None:
        """Nothing is buffered."""

    async def _read(self) -> bytes:
        if not _IS_POSIX:
            return await anyio.to_thread.run_sync(os.read, self._input, 2**20, abandon_on_cancel=True)
        if not select.select([self._input], [], [], 0)[0]:
            await anyio.wait_readable(self._input)
        try:
            return os.read(self._input, 2**20)
        except ConnectionError:
            return b""
