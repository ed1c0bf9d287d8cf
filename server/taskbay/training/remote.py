"""The way to `taskbay serve --http`, over connections that may drop. `surfaces/gym.py` is its other end.

Each request has an id, and is sent again until it is answered. The server carries out an id once.
"""

import errno
import json
import logging
import re
import secrets
import socket
import ssl
import time
from collections import deque
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from taskbay.model import InputError, TaskbayError
from taskbay.training import wire
from taskbay.training.wire import Connection, LostError, Pool, TooLargeError

log = logging.getLogger(__name__)

T = TypeVar("T")
_CONNECT_SECONDS = 10
_SILENT_SECONDS = 60  # The server says well within this that a request is still under way.
_LONGEST_PAUSE_SECONDS = 2
_MOST_OWED = 50_000
_REFUSALS = {
    401: "the token is not the operator's, or the URL is not the server's /mcp. "
    "A server makes a new token at each start, unless TASKBAY_TOKEN is set",
    421: "the server does not answer to this host name: start it with --allow-host NAME",
}
_NOT_A_GYM = "this is not the /mcp URL of a `taskbay serve --http` of this release"


class RefusedError(OSError):
    """Something answered, but not with a gym's reply."""


class RemoteLink:
    def __init__(self, url: str, token: str | None, retry_seconds: float) -> None:
        self._arguments = url, token, retry_seconds
        try:
            parts = urlsplit(url)
            self._host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            raise InputError("the URL has a malformed host or port") from None
        if parts.scheme not in ("http", "https") or not self._host or parts.query or "@" in parts.netloc:
            raise InputError("the URL must be like http://HOST:PORT/mcp, with no query and no password")
        if token is not None and not re.fullmatch(r"[ -~]+", token):
            raise InputError("the token must be printable ASCII, and not empty")
        self.url = url
        self.outage_at = 0.0
        self._retry_seconds = retry_seconds
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._port = port or (443 if self._tls else 80)
        path = quote(parts.path.rstrip("/").removesuffix("/mcp"), safe="/%:@") + "/gym"
        name = f"[{self._host}]" if ":" in self._host else self._host
        lines = [f"POST {path} HTTP/1.1", f"Host: {name}:{port}" if port else f"Host: {name}"]
        lines += [f"Authorization: Bearer {token}"] if token else []
        self._head = "\r\n".join([*lines, "Content-Type: application/json", "Content-Length: "]).encode()
        self._pool = Pool(self._dial)
        self._answered: deque[str] = deque()
        """Ids whose replies the server need keep no longer."""
        self._owed: deque[dict[str, Any]] = deque(maxlen=_MOST_OWED)
        """What `tell` could not deliver. It goes with the next request."""
        self._failing_since: float | None = None
        self._failed_at = 0.0
        self._notice: str | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _shared_link, self._arguments

    async def greet(self) -> None:
        """With no second try, since the likely cause of a failure is a wrong URL or token."""
        try:
            await self._ask("check", {}, retry_seconds=0)
        except LostError as error:
            raise InputError(str(error)) if isinstance(error.__cause__, RefusedError) else error from None

    async def ask(self, verb: str, /, **arguments: Any) -> Any:
        return await self._ask(verb, arguments, self._retry_seconds)

    async def tell(self, verb: str, /, **arguments: Any) -> None:
        if self._failing_since is None:
            with suppress(TaskbayError):
                await self._ask(verb, arguments, retry_seconds=0)
                return
        self._owed.append({"verb": verb, "arguments": arguments})

    def close(self) -> None:
        self._pool.hang_up()

    async def _ask(self, verb: str, arguments: dict[str, Any], retry_seconds: float) -> Any:
        answered, owed = _take_some(self._answered), _take_some(self._owed)
        request = {"verb": verb, "arguments": arguments, "answered": answered, "owed": owed}
        try:
            reply = await self._deliver(request, retry_seconds)
        except BaseException:  # Lost, too large or cancelled.
            self._owed.extend(owed)
            raise
        return wire.result_of(reply)

    async def _deliver(self, request: dict[str, Any], retry_seconds: float) -> dict[str, Any]:
        id, failures = secrets.token_hex(12), 0
        began = heard_at = time.monotonic()
        while True:
            tried_at, connection = time.monotonic(), None
            body = wire.encode({**request, "id": id, "age": tried_at - began})
            wire.require_sendable(body)
            try:
                async with self._pool.connection() as connection:
                    reply = await self._post(connection, body)
            except OSError as error:
                failures += 1
                was_idle = connection and connection.is_used and not isinstance(error, TimeoutError)
                # Others may be getting through, and so keep the outage from growing old.
                is_hopeless = tried_at - heard_at > retry_seconds + _SILENT_SECONDS
                if was_idle and failures == 1:
                    self._pool.hang_up()  # One that was closed while it lay idle is no sign of an outage.
                elif is_hopeless or not await self._wait_to_retry(error, tried_at, failures, retry_seconds):
                    raise LostError(f"cannot reach {self.url}: {_told(error)}") from error
                continue
            self._failing_since, heard_at = None, time.monotonic()
            if "pending" not in reply:
                break
            if reply["pending"] and reply["pending"] != self._notice:
                self._notice = reply["pending"]
                log.warning(self._notice)
        if not failures:  # Or else a try that seemed lost may yet arrive, and must be known for a repeat.
            self._answered.append(id)
        return reply

    async def _wait_to_retry(self, error: OSError, tried_at: float, failures: int, seconds: float) -> bool:
        """All requests share the patience for one outage, or a batch would wait it out once for each."""
        now = time.monotonic()
        if self._failing_since is None or tried_at - self._failed_at > seconds + _LONGEST_PAUSE_SECONDS:
            self._failing_since = now
            if seconds:
                log.warning("cannot reach %s (%s): trying again for %g s", self.url, _told(error), seconds)
        self._failed_at = now
        left = self._failing_since + seconds - now
        pause = max(0, min(0.02 * 2 ** min(failures, 10), _LONGEST_PAUSE_SECONDS, left))
        self.outage_at = time.time()
        await wire.sleep(pause)
        return left > 0

    async def _post(self, connection: Connection, body: bytes) -> dict[str, Any]:
        # A proxy may refuse a large body, and hang up, before all of it is sent.
        with suppress(ConnectionError, ssl.SSLError):
            await connection.send(b"%s%d\r\n\r\n%s" % (self._head, len(body), body))
        try:
            status, content = await _response(connection)
        except (ValueError, IndexError):
            raise RefusedError("the answer is not HTTP") from None
        if status == 413:
            raise TooLargeError("the request is too large for the server, or for a proxy in front of it")
        with suppress(ValueError):
            reply = json.loads(content)
            if status == 200 and isinstance(reply, dict) and reply.keys() & {"result", "message", "pending"}:
                return reply
        if status >= 500:
            raise OSError(f"HTTP {status}")
        raise RefusedError(f"{_REFUSALS.get(status, _NOT_A_GYM)} (HTTP {status})")

    async def _dial(self) -> Connection:
        failure = OSError(errno.EHOSTUNREACH, "its name has no address")
        for family, kind, _, _, address in await _addresses(self._host, self._port):
            try:
                connection = await Connection.open(socket.socket(family, kind), address, _CONNECT_SECONDS)
            except OSError as error:
                failure = error
                continue
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                await connection.start_tls(self._tls, self._host)
            connection.timeout = _SILENT_SECONDS
            return connection
        raise failure


@cache
def _shared_link(url: str, token: str | None, retry_seconds: float) -> RemoteLink:
    """Unpickled copies share their process's connections."""
    return RemoteLink(url, token, retry_seconds)


async def _addresses(host: str, port: int) -> list[Any]:
    try:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        return await wire.off_loop(socket.getaddrinfo, host, port, socket.AF_UNSPEC, socket.SOCK_STREAM)


async def _response(connection: Connection) -> tuple[int, bytes]:
    """Its status and body. The standard library reads HTTP only by blocking."""
    first, *lines = (await connection.receive_until(b"\r\n\r\n")).lower().splitlines()
    version, status = first.split()[:2]
    headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    connection.is_reusable = version == b"http/1.1" and headers.get(b"connection") != b"close"
    if headers.get(b"transfer-encoding") == b"chunked":
        chunks = []
        while size := int((await connection.receive_until(b"\r\n")).partition(b";")[0], 16):
            chunks.append((await connection.receive_exactly(size + 2))[:-2])
        while await connection.receive_until(b"\r\n") != b"\r\n":
            pass
        return int(status), b"".join(chunks)
    if b"content-length" in headers:
        return int(status), await connection.receive_exactly(int(headers[b"content-length"]))
    connection.is_reusable = False
    return int(status), await connection.receive_rest()


def _take_some(items: deque[T]) -> list[T]:
    """Other threads may be taking them too."""
    taken = []
    with suppress(IndexError):
        for _ in range(min(len(items), 100)):
            taken.append(items.popleft())
    return taken


def _told(error: OSError) -> str:
    return "it does not answer" if isinstance(error, TimeoutError) else error.strerror or str(error)
