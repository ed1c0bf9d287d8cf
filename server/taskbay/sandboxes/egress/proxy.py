"""An HTTP proxy that reaches only what an allow-list names: plain requests, and TLS through CONNECT."""

import logging
import re
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from taskbay.model import sole_cause
from taskbay.sandboxes.allow_lists import Address, AllowList, Refusal, as_address
from taskbay.sandboxes.channel import READ_BYTES, STREAM_ERRORS
from taskbay.sandboxes.door.forwarding import join
from taskbay.sandboxes.egress import tls

log = logging.getLogger(__name__)

MAX_HEAD_BYTES = 64 * 1024
MAX_LOOKUPS = 4
# How long a client may take to begin a request, so that idle connections make room for others.
IDLE_SECONDS = 60
LOOKUP_SECONDS, DIAL_SECONDS, MAX_ADDRESSES = 30, 10, 4
_PORTS = {b"http": 80, b"https": 443}
_URL = re.compile(rb"(https?)://([^/?#]*)([^#]*)", re.IGNORECASE)
_AUTHORITY = re.compile(rb"(?:([\w-][\w.-]{0,253})|\[([0-9a-f.:]{2,45})\])(?::(\d{1,5}))?", re.IGNORECASE)
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade"}


class Target(NamedTuple):
    host: str
    port: int


class _StatusError(Exception):
    """Ends a connection with this status. Its text is the reason phrase too: some clients show no more."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class _Peer:
    """One end of HTTP/1.1 over a stream."""

    def __init__(self, stream: ByteStream, role: Any, arrived: bytes = b"") -> None:
        self.stream = stream
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)
        if arrived:
            self.http.receive_data(arrived)

    async def receive(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            try:
                self.http.receive_data(await self.stream.receive(READ_BYTES))
            except anyio.EndOfStream:
                self.http.receive_data(b"")
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.stream.send(data)

    async def pass_body_to(self, other: "_Peer") -> None:
        while isinstance(event := await self.receive(), h11.Data):
            await other.send(event)
        await other.send(h11.EndOfMessage())


class Proxy:
    def __init__(self, on_refusal: Callable[[Refusal], None]) -> None:
        self._on_refusal = on_refusal
        self._allowed = AllowList()
        self._connections: set[anyio.CancelScope] = set()
        # Threads of its own, so that slow names hold up nothing else in the server.
        self._lookups = anyio.CapacityLimiter(MAX_LOOKUPS)

    def allow(self, allowed: AllowList) -> None:
        """A change ends the connections that were made under the last list."""
        if (allowed.entries, allowed.any_public) != (self._allowed.entries, self._allowed.any_public):
            self._allowed = allowed
            for connection in self._connections:
                connection.cancel()

    async def handle(self, stream: ByteStream) -> None:
        """Serves one connection. Nothing that either side sends makes it raise."""
        with anyio.CancelScope() as connection:
            self._connections.add(connection)
            try:
                await self._serve(_Peer(stream, h11.SERVER), tunnel=None)
            except Exception as error:
                if not isinstance(sole_cause(error), (h11.ProtocolError, *STREAM_ERRORS)):
                    log.exception("a connection to the proxy failed")
            finally:
                self._connections.discard(connection)

    async def _serve(self, client: _Peer, tunnel: Target | None) -> None:
        """Each request of a connection is checked by itself. Within a tunnel, all must be for its host."""
        try:
            while isinstance(request := await _next_request(client), h11.Request):
                if request.method == b"CONNECT" and not tunnel:
                    await self._tunnel(client, request)
                    return
                await self._forward(client, request, tunnel)
                if client.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    return
                client.http.start_next_cycle()
        except Refusal as refusal:
            self._on_refusal(refusal)
            await _answer(client, 403, str(refusal))
        except _StatusError as error:
            await _answer(client, error.status, str(error))

    async def _tunnel(self, client: _Peer, request: h11.Request) -> None:
        target = _target(request.target, None)
        if not isinstance(await _next_request(client), h11.EndOfMessage):
            raise _StatusError(400, "CONNECT takes no body")
        async with await self._dial(target) as server:
            await client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
            with anyio.fail_after(IDLE_SECONDS):
                first = client.http.trailing_data[0] or await client.stream.receive()
            if first.startswith(tls.HANDSHAKE):
                await self._pass_tls(client.stream, server, target, first)
                return
        # Node tunnels plain HTTP too.
        await self._serve(_Peer(client.stream, h11.SERVER, first), target)

    async def _pass_tls(self, client: ByteStream, server: ByteStream, target: Target, first: bytes) -> None:
        try:
            with anyio.fail_after(IDLE_SECONDS):
                name, hello = await tls.read_hello(client, first)
            # One address may serve many names, of which only the target has been checked.
            if name is not None:
                _require_same(_target(name.encode(), target.port), target)
            elif not as_address(target.host):
                raise Refusal(target.host, "must also be named in the TLS handshake (SNI)")
        except Refusal as refusal:
            self._on_refusal(refusal)
        except (_StatusError, ValueError):
            self._on_refusal(Refusal(target.host, "needs a valid greeting of TLS 1.2 or later"))
        else:
            await server.send(hello)
            await join(client, server)
            return
        await client.send(tls.ACCESS_DENIED)

    async def _forward(self, client: _Peer, request: h11.Request, tunnel: Target | None) -> None:
        headers, is_secure = _end_to_end(request.headers), False
        if tunnel and request.target.startswith(b"/"):
            target, path, authority = tunnel, request.target, tunnel.host.encode()
        elif not tunnel and (url := _URL.fullmatch(request.target)):
            scheme, authority, path = url[1].lower(), url[2], url[3]
            target, is_secure = _target(authority, _PORTS[scheme]), scheme == b"https"
            path = path if path.startswith(b"/") else b"/" + path
        else:
            raise _StatusError(400, "This proxy takes http:// and https:// URLs, and CONNECT")
        self._require_allowed(target)
        if named := dict(request.headers).get(b"host"):
            _require_same(_target(named, target.port), target)
        else:
            headers = [(b"Host", authority), *(header for header in headers if header[0].lower() != b"host")]
        # The server reads no second request, whatever it makes of the first one's body.
        headers.append((b"Connection", b"close"))
        async with await self._dial(target) as stream:
            try:
                server = _Peer(await _secured(stream, target) if is_secure else stream, h11.CLIENT)
                await server.send(h11.Request(method=request.method, target=path, headers=headers))
                await _exchange(client, server)
            except (h11.ProtocolError, *STREAM_ERRORS) as error:
                raise _StatusError(502, f"{target.host} gave no valid answer") from error

    def _require_allowed(self, target: Target) -> None:
        if not self._allowed.allows_host(target.host):
            raise Refusal(target.host)

    async def _dial(self, target: Target) -> ByteStream:
        """Looks up only a name that is allowed, and connects to the very address that it has checked."""
        self._require_allowed(target)
        addresses = list(filter(self._allowed.allows_address, await self._look_up(target.host)))
        if not addresses:
            raise Refusal(target.host, "has a private address, which is not in allowed_hosts")
        for address in addresses[:MAX_ADDRESSES]:
            with suppress(OSError), anyio.fail_after(DIAL_SECONDS):
                return await anyio.connect_tcp(address, target.port)
        raise _StatusError(502, f"{target.host} does not answer on port {target.port}")

    async def _look_up(self, host: str) -> list[Address]:
        if address := as_address(host):
            return [address]
        look_up = partial(socket.getaddrinfo, host.encode(), None, type=socket.SOCK_STREAM)
        try:
            with anyio.fail_after(LOOKUP_SECONDS):
                found = await anyio.to_thread.run_sync(look_up, abandon_on_cancel=True, limiter=self._lookups)
        except OSError as error:
            raise _StatusError(502, f"The name {host} cannot be resolved") from error
        addresses = filter(None, (as_address(str(place[0])) for *_, place in found))
        # IPv4 first, as a route for IPv6 that leads nowhere is common.
        return sorted(dict.fromkeys(addresses), key=lambda address: address.version)


async def _next_request(client: _Peer) -> object:
    try:
        with anyio.move_on_after(IDLE_SECONDS):
            return await client.receive()
    except h11.RemoteProtocolError as error:
        raise _StatusError(error.error_status_hint, "This proxy carries only HTTP and HTTPS") from error
    return None


async def _exchange(client: _Peer, server: _Peer) -> None:
    """The request's body and the answer travel at once, as a server may answer before it has read all."""

    async def upload() -> None:
        try:
            await client.pass_body_to(server)
        except h11.ProtocolError:
            group.cancel_scope.cancel()
        except STREAM_ERRORS:
            pass

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(upload)
            while isinstance(head := await server.receive(), h11.InformationalResponse):
                if client.http.their_http_version == b"1.1":
                    await client.send(h11.InformationalResponse(status_code=head.status_code, headers=[]))
            headers = _end_to_end(head.headers)
            await client.send(h11.Response(status_code=head.status_code, reason=head.reason, headers=headers))
            await server.pass_body_to(client)
            group.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise sole_cause(errors) from None


async def _answer(client: _Peer, status: int, text: str) -> None:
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


def _target(authority: bytes, default_port: int | None) -> Target:
    parts = _AUTHORITY.fullmatch(authority)
    port = int(parts[3]) if parts and parts[3] else default_port
    if not parts or not port or port > 65535:
        raise _StatusError(400, "The host or the port is not valid")
    host = (parts[1] or parts[2]).decode().lower().removesuffix(".")
    address = as_address(host)
    if parts[2] and not address:
        raise _StatusError(400, "The IPv6 address is not valid")
    return Target(str(address or host), port)


def _require_same(named: Target, target: Target) -> None:
    if named.host != target.host:
        raise Refusal(named.host, f"cannot be asked for on a connection to {target.host}")


def _end_to_end(headers: Any) -> list[tuple[bytes, bytes]]:
    dropped = set(_HOP_BY_HOP)
    if b"transfer-encoding" in dict(headers):  # With both, the two sides could disagree on where a body ends.
        dropped.add(b"content-length")
    return [(name, value) for name, value in headers.raw_items() if name.lower() not in dropped]


async def _secured(stream: ByteStream, target: Target) -> ByteStream:
    """For a client that leaves TLS to its proxy, as BusyBox's wget does."""
    context = await anyio.to_thread.run_sync(_certificates)
    try:
        with anyio.fail_after(DIAL_SECONDS):
            return await TLSStream.wrap(
                stream, hostname=target.host, ssl_context=context, standard_compatible=False
            )
    except (ssl.SSLCertVerificationError, UnicodeError) as error:
        raise _StatusError(502, f"The certificate of {target.host} is not trusted") from error


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()
