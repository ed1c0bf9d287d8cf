"""Who may make an HTTP request: Host and Origin checks, the operator's token and the agents'."""

import hmac
import ipaddress
import secrets
import socket
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import urlsplit

from taskbay.model import InputError


class Access:
    def __init__(self, host: str, operator_token: str | None, allowed_hosts: Iterable[str] = ()) -> None:
        """With no `operator_token` the operator's endpoint is open, which only loopback may be."""
        self._is_public = not _is_loopback(host)
        if operator_token is None and self._is_public:
            raise InputError(f"--no-auth works on loopback only, and {host} is not: bind 127.0.0.1")
        self.operator_token = operator_token
        own_names = [host, socket.gethostname()] if self._is_public else []
        self._names = {_hostname(f"//{name}") for name in [*own_names, *allowed_hosts]} - {""}
        self._secret = secrets.token_bytes(32)

    def allows_host(self, header: str) -> bool:
        """Rebinding needs a name, so on a public interface any address is fine."""
        name = _hostname(f"//{header}")
        return _is_loopback(name) or name in self._names or (self._is_public and _is_address(name))

    def allows_origin(self, origin: str | None, host: str) -> bool:
        if origin is None:
            return True
        name = _hostname(origin)
        return bool(name) and (_is_loopback(name) or name in self._names or name == _hostname(f"//{host}"))

    def is_operator(self, token: str) -> bool:
        return self.operator_token is None or _same(token, self.operator_token)

    def agent_token(self, episode: str) -> str:
        """Derived, so that no token is stored and none outlives the server."""
        return f"{episode}.{hmac.digest(self._secret, episode.encode(), 'sha256').hex()[:32]}"

    def episode_of(self, token: str) -> str | None:
        episode = token.partition(".")[0]
        return episode if _same(token, self.agent_token(episode)) else None


def bearer(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


@lru_cache(64)
def _hostname(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return "" if "@" in parts.netloc else parts.hostname or ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


@lru_cache(64)
def _is_loopback(name: str) -> bool:
    return name == "localhost" or (_is_address(name) and ipaddress.ip_address(name).is_loopback)
