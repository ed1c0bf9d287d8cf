"""A long-lived byte stream to a POSIX shell in a sandbox. `channel.sh` is its far end.

Its bytes are split into output and frames, in bounded memory. A frame is a mark, some words and a newline,
anywhere in the stream. The mark is random, new for each request and never shown to a command, so no output
can pass for a frame.
"""

import io
import os
import re
import secrets
import ssl
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream

from taskbay.model import as_text
from taskbay.sandboxes.base import Result

MAX_FRAME_BYTES = 4096
Sink = Callable[[bytes], object]
STREAM_ERRORS = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)
READ_BYTES = 256 * 1024


@dataclass(frozen=True)
class Frame:
    kind: str
    detail: str = ""


class FrameParser:
    def __init__(self, mark: bytes) -> None:
        self._mark = mark
        self._held = b""

    def feed(self, data: bytes) -> list[bytes | Frame]:
        """The output and frames that `data` completes. What may be the start of a frame is held back."""
        self._held += data
        items: list[bytes | Frame] = []
        while (start := self._held.find(self._mark)) >= 0:
            items.append(self._held[:start])
            rest = self._held[start + len(self._mark) :]
            words, newline, _ = rest[:MAX_FRAME_BYTES].partition(b"\n")
            if not newline and len(words) < MAX_FRAME_BYTES:
                self._held = self._held[start:]
                break
            kind, _, detail = as_text(words).partition(" ")
            items.append(Frame(kind, detail))
            self._held = rest[len(words) + len(newline) :]
        else:
            # A mark's first byte occurs nowhere else in it.
            cut = self._held.rfind(self._mark[:1], -len(self._mark))
            if cut < 0 or not self._mark.startswith(self._held[cut:]):
                cut = len(self._held)
            items.append(self._held[:cut])
            self._held = self._held[cut:]
        return [item for item in items if item]

    def flush(self) -> bytes:
        """What was held back, once no more will come."""
        held, self._held = self._held, b""
        return b"" if held.startswith(self._mark) else held


class Capture:
    """Keeps the first and last halves of `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._head = bytearray()
        self._tail = bytearray()
        self._total = 0

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = self._limit // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: max(0, len(self._head) + len(self._tail) - self._limit)]

    def result(self, exit_code: int | None, *, timed_out: bool = False) -> Result:
        if self._total <= self._limit:
            return Result(exit_code, b"".join((self._head, self._tail)), timed_out=timed_out)
        return Result(exit_code, bytes(self._head), bytes(self._tail), self._total - self._limit, timed_out)


class ChannelClosedError(Exception):
    """The shell is gone, or could not be started. The sandbox may well be fine."""


@dataclass(frozen=True)
class Reply:
    """The last frame before the end of a request, and all its output."""

    kind: str
    detail: str
    output: bytes

    @property
    def ok(self) -> bool:
        return self.kind == "ok"


@contextmanager
def answer_within(seconds: float) -> Iterator[None]:
    """A shell that takes longer counts as gone."""
    with anyio.move_on_after(seconds) as wait:
        yield
    if wait.cancelled_caught:
        raise ChannelClosedError("its shell gave no answer")


def quote(word: str | int) -> bytes:
    try:
        encoded = str(word).encode(errors="surrogateescape")
    except UnicodeEncodeError:
        encoded = str(word).encode(errors="replace")
    return b"'" + encoded.replace(b"'", b"'\\''") + b"'"


@cache
def script(path: Path) -> str:
    """A shell script without its comments and indents, which some shells read a byte at a time."""
    return re.sub(r"(?m)^ *(#.*\n)?", "", path.read_text())


class Channel:
    """Serves one request at a time. Every method raises `ChannelClosedError` once the shell is gone."""

    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream
        self.idle = True
        """False from a request until its end. A channel left so cannot be used again."""
        self.begun = False
        self._mark = b""
        self._parser = FrameParser(b"")
        self._items: deque[bytes | Frame] = deque()

    async def greet(self) -> None:
        await self.send(script(Path(__file__).with_suffix(".sh")).encode())
        await self.request("hello")
        reply = await self.reply()
        if not reply.ok:
            raise ChannelClosedError(reply.detail or "its shell gave no answer")

    async def request(self, verb: str, *arguments: str | int) -> None:
        """Returns once the shell has read the request. Whatever came before that is dropped."""
        self.idle = self.begun = False
        self._mark = b"\x1e" + secrets.token_hex(16).encode()
        self._parser = FrameParser(self._mark)
        self._items.clear()
        call = b" ".join([b"tb_" + verb.encode(), *map(quote, arguments)])
        await self.send(b"tb_mark=%b; tb_say begin; %b; tb_say end\n" % (self._mark, call))
        await self.frame()
        self.begun = True

    async def frame(self, sink: Sink = lambda output: None) -> Frame:
        """The next frame. The output before it goes to `sink`."""
        while True:
            while self._items:
                item = self._items.popleft()
                if isinstance(item, Frame):
                    self.idle = item.kind == "end"
                    return item
                sink(item)
            try:
                self._items.extend(self._parser.feed(await self.stream.receive(READ_BYTES)))
            except STREAM_ERRORS as error:
                sink(self._parser.flush())
                raise ChannelClosedError(str(error) or "its shell has ended") from error

    async def reply(self, *, data: bytes = b"", limit: int = 2**20) -> Reply:
        """Reads to the end of a request, and sends `data` if the shell asks for it."""
        output = bytearray()
        status = Frame("none")

        def keep(chunk: bytes) -> None:
            output.extend(chunk[: limit - len(output)])

        while (frame := await self.frame(keep)).kind != "end":
            if frame.kind != "send":
                status = frame
            elif not await self._transfer(data, keep):
                self.idle = False
                break
        return Reply(status.kind, status.detail, bytes(output))

    async def _transfer(self, data: bytes, sink: Sink) -> bool:
        """Listens while it sends, as a shell that has failed reads no more."""
        sent = received = False

        async def send_all() -> None:
            nonlocal sent
            with suppress(ChannelClosedError):
                await self.send(data)
                sent = True

        async with anyio.create_task_group() as group:
            group.start_soon(send_all)
            with suppress(ChannelClosedError):
                received = (await self.frame(sink)).kind == "received"
            group.cancel_scope.cancel()
        if received and (sent or not data):
            await self.send(self._mark + b"\n")
            return True
        return False

    async def send(self, data: bytes) -> None:
        try:
            await self.stream.send(data)
        except STREAM_ERRORS as error:
            raise ChannelClosedError(str(error) or "its shell has ended") from error

    def unread(self) -> bytes:
        """What has arrived after the last frame."""
        output = b"".join(item for item in self._items if isinstance(item, bytes))
        self._items.clear()
        return output + self._parser.flush()

    async def close(self) -> None:
        self.idle = False
        with anyio.CancelScope(shield=True):
            await self.stream.aclose()


class PipeStream(ByteStream):
    """Owns two unbuffered files. Unlike asyncio's subprocess pipes, it costs no thread."""

    def __init__(self, incoming: Any, outgoing: Any) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        for file in (incoming, outgoing):
            os.set_blocking(file.fileno(), False)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        data: bytes | None = None
        while data is None:
            with _stream_errors():
                await anyio.wait_readable(self._incoming.fileno())
                data = self._incoming.read(max_bytes)
        if not data:
            raise anyio.EndOfStream
        return data

    async def send(self, item: bytes) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(item)
        while rest:
            with _stream_errors():
                rest = rest[self._outgoing.write(rest) or 0 :]
            if rest:
                with _stream_errors():
                    await anyio.wait_writable(self._outgoing.fileno())

    async def send_eof(self) -> None:
        _close(self._outgoing)

    async def aclose(self) -> None:
        _close(self._outgoing)
        _close(self._incoming)


@contextmanager
def _stream_errors() -> Iterator[None]:
    try:
        yield
    except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
        pass  # A TLS socket is not ready. A plain file says that with None.
    except OSError as error:
        raise anyio.BrokenResourceError from error
    except ValueError as error:
        raise anyio.ClosedResourceError from error


def _close(file: io.RawIOBase) -> None:
    if not file.closed:
        anyio.notify_closing(file.fileno())
        file.close()


class ProgramStream(BufferedByteStream):
    """A program's stdin and stdout, starting with what had already arrived."""

    def __init__(self, stream: ByteStream, arrived: bytes, end: Callable[[], Awaitable[None]]) -> None:
        super().__init__(stream)
        self.feed_data(arrived)
        self._on_close = AsyncExitStack()
        self._on_close.push_async_callback(end)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._on_close.aclose()
