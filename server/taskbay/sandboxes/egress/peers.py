"""The two ends of HTTP/1.1 that the proxy speaks, and one exchange between them."""

from contextlib import suppress
from typing import Any

import anyio
import h11
from anyio.abc import ByteStream

from taskbay.model import sole_cause
from taskbay.sandboxes.channel import READ_BYTES, STREAM_ERRORS

MAX_HEAD_BYTES = 64 * 1024
# How long a connection that nobody uses is kept, so that it makes room for others.
IDLE_SECONDS = 60
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade"}


class StatusError(Exception):
    """Ends a connection with this status. Its text is the reason phrase too: some clients show no more."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Peer:
    """One end of HTTP/1.1 over a stream."""

    def __init__(self, stream: ByteStream, role: Any, arrived: bytes = b"") -> None:
        self.stream = stream
        self.has_hung_up = False
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        if arrived:
            self.http.receive_data(arrived)

    async def receive(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.read()
        return event

    async def read(self) -> bool:
        """False once the other end has no more to say."""
        data = b""
        with suppress(anyio.EndOfStream):
            data = await self.stream.receive(READ_BYTES)
        self.http.receive_data(data)
        return bool(data)

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            try:
                await self.stream.send(data)
            except STREAM_ERRORS:
                self.has_hung_up = True
                raise

    async def pass_body_to(self, other: "Peer") -> None:
        while isinstance(event := await self.receive(), h11.Data):
            await other.send(event)
        await other.send(h11.EndOfMessage())


async def next_request(client: Peer) -> object:
    try:
        with anyio.move_on_after(IDLE_SECONDS):
            return await client.receive()
    except h11.RemoteProtocolError as error:
        raise StatusError(error.error_status_hint, "This proxy carries only HTTP and HTTPS") from error
    return None


async def exchange(client: Peer, server: Peer) -> None:
    """The request's body and the answer travel at once, as a server may answer before it has read all."""
    waiting = anyio.CancelScope()

    async def upload() -> None:
        try:
            await client.pass_body_to(server)
            if await client.read():  # Its next request.
                return
        except h11.ProtocolError:
            group.cancel_scope.cancel()
        except STREAM_ERRORS:
            pass
        # The client has given up, or has only closed its own half. A silent server must not keep its place.
        waiting.deadline = anyio.current_time() + IDLE_SECONDS

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(upload)
            with waiting:
                while isinstance(head := await server.receive(), h11.InformationalResponse):
                    if client.http.their_http_version == b"1.1":
                        await client.send(h11.InformationalResponse(status_code=head.status_code, headers=[]))
            if waiting.cancelled_caught:
                raise TimeoutError
            headers = end_to_end(head.headers)
            await client.send(h11.Response(status_code=head.status_code, reason=head.reason, headers=headers))
            await server.pass_body_to(client)
            group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise sole_cause(errors) from None


async def answer(client: Peer, status: int, text: str) -> None:
    """An answer that has begun can only be cut short."""
    if client.http.our_state in (h11.IDLE, h11.SEND_RESPONSE):
        body = f"{text}\n".encode()
        headers = [
            ("Content-Type", "text/plain"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        await client.send(h11.Response(status_code=status, reason=text, headers=headers))
        await client.send(h11.Data(body))


def end_to_end(headers: Any) -> list[tuple[bytes, bytes]]:
    dropped = set(_HOP_BY_HOP)
    if b"transfer-encoding" in dict(headers):  # With both, the two sides could disagree on where a body ends.
        dropped.add(b"content-length")
    return [(name, value) for name, value in headers.raw_items() if name.lower() not in dropped]
