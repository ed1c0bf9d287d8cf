"""An HTTP proxy that reaches only what an allow-list names: plain requests, and TLS through CONNECT."""

import logging
import re
import socket
import ssl
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple
from urllib.request import getproxies_environment

import anyio
import anyio.to_thread
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from taskbay.model import sole_cause
from taskbay.sandboxes.allow_lists import Address, AllowList, Outage, Refusal, as_address
from taskbay.sandboxes.base import Door
from taskbay.sandboxes.channel import STREAM_ERRORS
from taskbay.sandboxes.door.forwarding import join
from taskbay.sandboxes.egress import tls
from taskbay.sandboxes.egress.peers import (
    IDLE_SECONDS,
    Peer,
    StatusError,
    answer,
    end_to_end,
    exchange,
    next_request,
)

log = logging.getLogger(__name__)

MAX_LOOKUPS = 4
LOOKUP_SECONDS, DIAL_SECONDS, MAX_ADDRESSES = 30, 10, 4
_PORTS = {b"http": 80, b"https": 443}
_URL = re.compile(rb"(https?)://([^/?#]*)([^#]*)", re.IGNORECASE)
_AUTHORITY = re.compile(rb"(?:([\w-][\w.-]{0,253})|\[([0-9a-f.:]{2,45})\])(?::(\d{1,5}))?", re.IGNORECASE)


class Target(NamedTuple):
    host: str
    port: int


class Proxy:
    def __init__(self, on_refusal: Callable[[Refusal], None], own_names: Collection[str] = ()) -> None:
        """`own_names` mean the sandbox itself or a side service, wherever one answers on that port."""
        self._own_names = own_names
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

    async def handle(self, door: Door, stream: ByteStream) -> None:
        """Serves one connection. Nothing that either side sends makes it raise."""
        with anyio.CancelScope() as connection:
            self._connections.add(connection)
            try:
                await self._serve(door, Peer(stream, h11.SERVER), tunnel=None)
            except Exception as error:
                if not isinstance(sole_cause(error), (h11.ProtocolError, *STREAM_ERRORS)):
                    log.exception("a connection to the proxy failed")
            finally:
                self._connections.discard(connection)

    async def _serve(self, door: Door, client: Peer, tunnel: Target | None) -> None:
        """Each request of a connection is checked by itself. Within a tunnel, all must be for its host."""
        try:
            while isinstance(request := await next_request(client), h11.Request):
                if request.method == b"CONNECT" and not tunnel:
                    await self._tunnel(door, client, request)
                    return
                await self._forward(door, client, request, tunnel)
                if client.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    return
                client.http.start_next_cycle()
        except Refusal as refusal:
            self._on_refusal(refusal)
            await answer(client, 502 if isinstance(refusal, Outage) else 403, str(refusal))
        except StatusError as error:
            await answer(client, error.status, str(error))

    async def _tunnel(self, door: Door, client: Peer, request: h11.Request) -> None:
        target = _target(request.target, None)
        if not isinstance(await next_request(client), h11.EndOfMessage):
            raise StatusError(400, "CONNECT takes no body")
        inside = await self._dial_inside(door, target)
        async with inside or await self._dial(target) as server:
            await client.send(h11.Response(status_code=200, reason="Connection established", headers=[]))
            first = client.http.trailing_data[0]
            if inside:
                await inside.send(first)
                await join(client.stream, inside)
                return
            with anyio.fail_after(IDLE_SECONDS):
                first = first or await client.stream.receive()
            if first.startswith(tls.HANDSHAKE):
                await self._pass_tls(client.stream, server, target, first)
                return
        # Node tunnels plain HTTP too.
        await self._serve(door, Peer(client.stream, h11.SERVER, first), target)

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
        except (StatusError, ValueError):
            self._on_refusal(Refusal(target.host, "needs a valid greeting of TLS 1.2 or later"))
        else:
            await server.send(hello)
            await join(client, server)
            return
        await client.send(tls.ACCESS_DENIED)

    async def _forward(self, door: Door, client: Peer, request: h11.Request, tunnel: Target | None) -> None:
        headers, is_secure = end_to_end(request.headers), False
        if tunnel and request.target.startswith(b"/"):
            target, path, authority = tunnel, request.target, tunnel.host.encode()
        elif not tunnel and (url := _URL.fullmatch(request.target)):
            scheme, authority, path = url[1].lower(), url[2], url[3]
            target, is_secure = _target(authority, _PORTS[scheme]), scheme == b"https"
            path = path if path.startswith(b"/") else b"/" + path
        else:
            raise StatusError(400, "This proxy takes http:// and https:// URLs, and CONNECT")
        if not (named := dict(request.headers).get(b"host")):
            headers = [(b"Host", authority), *(header for header in headers if header[0].lower() != b"host")]
        # The server reads no second request, whatever it makes of the first one's body.
        headers.append((b"Connection", b"close"))
        async with await self._dial_inside(door, target) or await self._dial(target, named) as stream:
            try:
                server = Peer(await _secured(stream, target) if is_secure else stream, h11.CLIENT)
                await server.send(h11.Request(method=request.method, target=path, headers=headers))
                await exchange(client, server)
            except (h11.ProtocolError, *STREAM_ERRORS) as error:
                if not client.has_hung_up:
                    raise Outage(target.host, "gave no valid answer") from error

    async def _dial_inside(self, door: Door, target: Target) -> ByteStream | None:
        """BusyBox's wget ignores `no_proxy`, and an own name that is on the list is left out of that."""
        if target.host in self._own_names and target.port != door.port:
            with suppress(OSError):
                return await door.connect(*target)
        return None

    async def _dial(self, target: Target, host_header: bytes | None = None) -> ByteStream:
        """Looks up only a name that is allowed, and connects to the very address that it has checked."""
        if not self._allowed.allows_host(target.host):
            if target.host in self._own_names:
                why = f"is not in allowed_hosts, and has no port {target.port} open in the sandbox"
                raise Refusal(target.host, why)
            raise Refusal(target.host)
        if host_header:
            _require_same(_target(host_header, target.port), target)
        addresses = list(filter(self._allowed.allows_address, await self._look_up(target.host)))
        if not addresses:
            raise Refusal(target.host, "has a private address, which must itself be in allowed_hosts")
        for address in addresses[:MAX_ADDRESSES]:
            with suppress(OSError), anyio.fail_after(DIAL_SECONDS):
                return await anyio.connect_tcp(address, target.port)
        raise _out_of_reach(target.host, f"does not answer on port {target.port}")

    async def _look_up(self, host: str) -> list[Address]:
        if address := as_address(host):
            return [address]
        look_up = partial(socket.getaddrinfo, host.encode(), None, type=socket.SOCK_STREAM)
        try:
            with anyio.fail_after(LOOKUP_SECONDS):
                found = await anyio.to_thread.run_sync(look_up, abandon_on_cancel=True, limiter=self._lookups)
        except OSError as error:
            raise _out_of_reach(host, "cannot be resolved") from error
        addresses = filter(None, (as_address(str(place[0])) for *_, place in found))
        # IPv4 first, as a route for IPv6 that leads nowhere is common.
        return sorted(dict.fromkeys(addresses), key=lambda address: address.version)


def _out_of_reach(host: str, why: str) -> Outage:
    # Another proxy would resolve names itself, so no address could be checked.
    if getproxies_environment().keys() & {"http", "https", "all"}:
        why += " (the server connects directly, and does not use its own http_proxy or https_proxy)"
    return Outage(host, why)


def _target(authority: bytes, default_port: int | None) -> Target:
    parts = _AUTHORITY.fullmatch(authority)
    port = int(parts[3]) if parts and parts[3] else default_port
    if not parts or not port or port > 65535:
        raise StatusError(400, "The host or the port is not valid")
    host = (parts[1] or parts[2]).decode().lower().removesuffix(".")
    address = as_address(host)
    if parts[2] and not address:
        raise StatusError(400, "The IPv6 address is not valid")
    return Target(str(address or host), port)


def _require_same(named: Target, target: Target) -> None:
    if named.host != target.host:
        raise Refusal(named.host, f"cannot be asked for on a connection to {target.host}")


async def _secured(stream: ByteStream, target: Target) -> ByteStream:
    """For a client that leaves TLS to its proxy, as BusyBox's wget does."""
    context = await anyio.to_thread.run_sync(_certificates)
    try:
        with anyio.fail_after(DIAL_SECONDS):
            return await TLSStream.wrap(
                stream, hostname=target.host, ssl_context=context, standard_compatible=False
            )
    except (ssl.SSLCertVerificationError, UnicodeError) as error:
        raise Outage(target.host, "has a certificate that is not trusted") from error


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()
