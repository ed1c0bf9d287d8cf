"""Byte streams over pipes, and over a channel that a program has taken over."""

import os
import ssl
from collections.abc import Awaitable, Callable

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream


class PipeStream(ByteStream):
    """Owns two descriptors. Unlike asyncio's subprocess pipes, it costs no thread."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming: int | None = incoming
        self._outgoing: int | None = outgoing
        os.set_blocking(incoming, False)
        os.set_blocking(outgoing, False)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        while self._incoming is not None:
            await anyio.wait_readable(self._incoming)
            try:
                data = self._read(_still_open(self._incoming), max_bytes)
            except (BlockingIOError, ssl.SSLWantReadError):
                continue
            except OSError as error:
                raise anyio.BrokenResourceError from error
            if not data:
                raise anyio.EndOfStream
            return data
        raise anyio.ClosedResourceError

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(item)
        while rest:
            outgoing = _still_open(self._outgoing)
            try:
                rest = rest[self._write(outgoing, rest) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                await anyio.wait_writable(outgoing)
            except OSError as error:
                raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        self._outgoing = _close(self._outgoing)

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        self._outgoing = _close(self._outgoing)
        self._incoming = _close(self._incoming)

    def _read(self, descriptor: int, max_bytes: int) -> bytes:
        return os.read(descriptor, max_bytes)

    def _write(self, descriptor: int, data: memoryview) -> int:
        return os.write(descriptor, data)


def _still_open(descriptor: int | None) -> int:
    if descriptor is None:
        raise anyio.ClosedResourceError
    return descriptor


def _close(descriptor: int | None) -> int | None:
    if descriptor is not None:
        anyio.notify_closing(descriptor)
        os.close(descriptor)
    return None


class ProgramStream(BufferedByteStream):
    """A program's stdin and stdout, starting with what had already arrived."""

    def __init__(self, stream: ByteStream, arrived: bytes, end: Callable[[], Awaitable[None]]) -> None:
        super().__init__(stream)
        self.feed_data(arrived)
        self._end = end
        self._closed = False

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            with anyio.CancelScope(shield=True):
                await self._end()
