"""The server's end of a relay. `program.py` is the other."""

import asyncio
import errno
import itertools
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from taskbay.model import InfraError
from taskbay.sandboxes import pipes
from taskbay.sandboxes.base import Door
from taskbay.sandboxes.channel import STREAM_ERRORS, PipeStream
from taskbay.sandboxes.door import program
from taskbay.sandboxes.door.program import (
    ACCEPT,
    CLOSE,
    CONNECT,
    HEADER,
    LISTEN,
    PIECE_BYTES,
    RECEIVE,
    SEND,
    SEND_EOF,
)
from taskbay.sandboxes.pool import ANSWER_SECONDS

PYTHON_OPTIONS = ("-I", "-S", "-X", "utf8")
LISTENER = 0
RETRY_SECONDS = 0.1
Reply = asyncio.Future[tuple[int, bytes]]


def python_arguments() -> list[str]:
    """What makes a Python run the relay."""
    return [*PYTHON_OPTIONS, "-c", Path(program.__file__).read_text()]


class HostRelay(PipeStream):
    """A relay on this machine's Python. `enter` is a command that runs another in the sandbox's network."""

    def __init__(self, enter: Sequence[str] = ()) -> None:
        try:
            self._process = subprocess.Popen(
                [*enter, sys.executable, *python_arguments()],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ},
                start_new_session=True,
            )
        except OSError as error:
            raise InfraError(f"the sandbox's door cannot be opened: {error}") from error
        super().__init__(self._process.stdout, self._process.stdin)

    async def aclose(self) -> None:
        await super().aclose()
        self._process.kill()
        pipes.reap_later(self._process)


class Relay:
    """Calls on the sockets of one running relay."""

    def __init__(self, stream: ByteStream) -> None:
        self.has_ended = False
        self._stream = stream
        self._numbers = itertools.count()
        self._replies: dict[int, Reply] = {}
        # One task writes them, as a caller's cancellation must not cut a request short.
        self._requests: asyncio.Queue[bytes] = asyncio.Queue()
        self._tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read())]

    def ask(self, verb: int, name: int, data: bytes = b"") -> Reply:
        reply: Reply = asyncio.get_running_loop().create_future()
        if self.has_ended:
            reply.set_result((errno.EPIPE, b""))
        else:
            number = next(self._numbers)
            self._replies[number] = reply
            self._requests.put_nowait(HEADER.pack(number, verb, name, len(data)) + data)
        return reply

    async def close(self) -> None:
        self._end()
        with anyio.CancelScope(shield=True):
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            await self._stream.aclose()

    async def _write(self) -> None:
        with suppress(*STREAM_ERRORS):
            while True:
                await self._stream.send(await self._requests.get())

    async def _read(self) -> None:
        replies = BufferedByteReceiveStream(self._stream)
        with suppress(anyio.IncompleteRead, *STREAM_ERRORS):
            while not self.has_ended:
                number, status, _, size = HEADER.unpack(await replies.receive_exactly(HEADER.size))
                data = await replies.receive_exactly(size)
                if reply := self._replies.pop(number, None):
                    reply.set_result((status, data))
        self._end()

    def _end(self) -> None:
        self.has_ended = True
        while self._replies:
            self._replies.popitem()[1].set_result((errno.EPIPE, b""))


class RelayedDoor(Door):
    def __init__(self, start_relay: Callable[[], Awaitable[ByteStream]], port: int) -> None:
        self.port = port
        self.is_closed = False
        self._start_relay = start_relay
        self._relay: Relay | None = None
        """None until it is open, and after it could not be opened again."""
        self._changing = anyio.Lock()
        self._opened = anyio.Event()
        self._accepting: tuple[Relay, Reply] | None = None

    async def open(self) -> None:
        """Also after a restart, which gives a sandbox a new network. Raises `InfraError` or `OSError`."""
        async with self._changing:
            await self._shut()
            if self.is_closed:
                return
            relay = Relay(await self._start_relay())
            try:
                self.port = await self._listen(relay)
            except BaseException:
                await relay.close()
                raise
            self._relay = relay
            self._opened.set()

    async def accept(self) -> ByteStream:
        while not self.is_closed:
            if not self._relay:
                self._opened = anyio.Event()
                await self._opened.wait()
                continue
            # A cancelled call stays under way, so that the next one gets its connection.
            self._accepting = self._accepting or (self._relay, self._relay.ask(ACCEPT, LISTENER))
            relay, reply = self._accepting
            status, name = await asyncio.shield(reply)
            self._accepting = None
            if not status:
                return _Connection(relay, int(name))
            if relay is not self._relay:
                continue
            if relay.has_ended:
                raise InfraError("the relay at the sandbox's door was ended from outside")
            await anyio.sleep(RETRY_SECONDS)
        raise anyio.ClosedResourceError

    async def connect(self, host: str, port: int) -> ByteStream:
        if relay := self._relay:
            status, name = await asyncio.shield(relay.ask(CONNECT, LISTENER, f"{host} {port}".encode()))
            if not status:
                return _Connection(relay, int(name))
        return await super().connect(host, port)

    async def aclose(self) -> None:
        self.is_closed = True
        self._opened.set()
        with anyio.CancelScope(shield=True):
            async with self._changing:
                await self._shut()

    async def _listen(self, relay: Relay) -> int:
        with anyio.move_on_after(ANSWER_SECONDS):
            status, port = await asyncio.shield(relay.ask(LISTEN, LISTENER, b"%d" % self.port))
            if not status:
                return int(port)
            if not relay.has_ended:
                raise OSError(status, f"port {self.port} of the sandbox is not free")
        raise InfraError("the sandbox's door cannot be opened: its relay did not start")

    async def _shut(self) -> None:
        relay, self._relay = self._relay, None
        if relay:
            await relay.close()


class _Connection(ByteStream):
    def __init__(self, relay: Relay, name: int) -> None:
        self._relay = relay
        self._name = name
        self._receiving: Reply | None = None
        self._arrived = b""
        self._is_closed = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if not self._arrived:
            # A cancelled call stays under way, so that the next one gets its data.
            self._receiving = self._receiving or self._relay.ask(RECEIVE, self._name)
            self._arrived = await self._result(self._receiving)
            self._receiving = None
        if not self._arrived:
            raise anyio.EndOfStream
        data, self._arrived = self._arrived[:max_bytes], self._arrived[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        for start in range(0, len(item), PIECE_BYTES):
            await self._result(self._relay.ask(SEND, self._name, item[start : start + PIECE_BYTES]))

    async def send_eof(self) -> None:
        await self._result(self._relay.ask(SEND_EOF, self._name))

    async def aclose(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._relay.ask(CLOSE, self._name)

    async def _result(self, reply: Reply) -> bytes:
        status, data = await asyncio.shield(reply)
        if self._is_closed:
            raise anyio.ClosedResourceError
        if status:
            raise anyio.BrokenResourceError
        return data
