"""Fetching what a page wants from the hosts that the operator allows. The browser itself has no network."""

import ipaddress
import socket
import ssl
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

import anyio
import httpx2

from taskbay.sandboxes import allow_lists

TIMEOUT_SECONDS = 15
MAX_BYTES = 128 * 2**20
_MAX_REDIRECTS = 5


class Asset(NamedTuple):
    body: bytes
    content_type: str


class FetchError(Exception):
    """Why an asset did not load."""


class Outside:
    """For one page, whose downloads share one budget."""

    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = allowed
        self._room = MAX_BYTES

    async def get(self, address: str, user_agent: str) -> Asset:
        try:
            with anyio.fail_after(TIMEOUT_SECONDS):
                url = httpx2.URL(address)
                for _ in range(_MAX_REDIRECTS + 1):
                    found = await self._hop(url, user_agent)
                    if isinstance(found, Asset):
                        return found
                    url = url.join(found)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, OverflowError) as error:
            raise FetchError(f"unreachable ({type(error).__name__})") from None
        raise FetchError("too many redirects")

    async def _hop(self, url: httpx2.URL, user_agent: str) -> Asset | str:
        """The asset, or where it has moved to."""
        # It connects to the address that was checked: a second look-up could give another.
        pinned = url.copy_with(host=await self._address(url), userinfo=b"")
        headers = {"Host": url.netloc.decode(), "User-Agent": user_agent, "Accept-Encoding": "identity"}
        async with (
            httpx2.AsyncClient(verify=_certificates(), trust_env=False, timeout=None) as client,
            client.stream("GET", pinned, headers=headers, extensions={"sni_hostname": url.host}) as response,
        ):
            if response.has_redirect_location:
                return response.headers["location"]
            if not response.is_success:
                raise FetchError(f"HTTP {response.status_code}")
            body = bytearray()
            async for chunk in response.aiter_bytes():
                self._room -= len(chunk)
                if self._room < 0:
                    raise FetchError(f"the page loads over {MAX_BYTES >> 20} MB")
                body += chunk
            return Asset(bytes(body), response.headers.get("content-type", "application/octet-stream"))

    async def _address(self, url: httpx2.URL) -> str:
        place = url.netloc.decode()
        if url.scheme not in ("http", "https") or not any(
            fnmatchcase(place, pattern) and (":" in pattern or url.port is None) for pattern in self._allowed
        ):
            raise FetchError(f"{place or url.scheme} is not in allow_hosts")
        found = await anyio.getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
        addresses = [address for *_, (address, _) in sorted(found)]
        spelled_out = addresses == [url.host] and place in self._allowed
        if not spelled_out and not all(map(is_public, addresses)):
            raise FetchError(f"{place} is not a public host")
        return addresses[0]


def is_public(address: str) -> bool:
    return allow_lists.is_public(ipaddress.ip_address(address))


@cache
def _certificates() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
