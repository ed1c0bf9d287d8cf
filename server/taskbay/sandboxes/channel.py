"""A long-lived byte stream to a POSIX shell in a sandbox. `channel.sh` is its far end."""

import re
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import anyio
from anyio.abc import ByteStream

from taskbay.sandboxes.frames import Frame, FrameParser

Sink = Callable[[bytes], object]
STREAM_ERRORS = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)
READ_BYTES = 256 * 1024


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

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")


def discard(_: bytes) -> None:
    pass


def encode(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


def quote(word: str | int) -> bytes:
    return b"'" + encode(str(word)).replace(b"'", b"'\\''") + b"'"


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
        await self.frame(discard)
        self.begun = True

    async def frame(self, sink: Sink) -> Frame:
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
        sent = anyio.Event()
        received = False

        async def send_all() -> None:
            try:
                await self.stream.send(data)
            except STREAM_ERRORS:
                return
            sent.set()

        async with anyio.create_task_group() as group:
            group.start_soon(send_all)
            try:
                received = (await self.frame(sink)).kind == "received"
            except ChannelClosedError:
                received = False
            group.cancel_scope.cancel()
        if received and (sent.is_set() or not data):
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
