"""Which hosts and addresses an allow-list lets through, and the record of those that it did not."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated

from pydantic import AfterValidator

from taskbay.model import JsonObject

log = logging.getLogger(__name__)

Address = IPv4Address | IPv6Address
MAX_REFUSED_HOSTS = 100
MAX_TOLD = 3
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_ENTRY_NAME = re.compile(rf"(?:\*\.)?{_LABEL}(?:\.{_LABEL})*")
_GLOBAL_IPV6 = ip_network("2000::/3")
# Global to some Pythons: the IETF's own block, Azure's host services, and 6to4, which carries any address.
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "168.63.129.16/32", "2002::/16")))
# That of the widest private range, fc00::/7.
_SHORTEST_PRIVATE_PREFIX = 7


def as_address(host: str) -> Address | None:
    """An IPv4 address within an IPv6 one counts as itself. Odd spellings, such as 127.1, count as names."""
    with suppress(ValueError):
        address = ip_address(host)
        return getattr(address, "ipv4_mapped", None) or address
    return None


def is_public(address: Address) -> bool:
    if address.is_multicast or (address.version == 6 and address not in _GLOBAL_IPV6):
        return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)


def checked_entry(given: str) -> str:
    """An entry of an allow-list in its plain form. Raises `ValueError`."""
    entry = given.strip().lower().rstrip(".")
    if _ENTRY_NAME.fullmatch(entry):
        if entry.startswith("*.") and as_address(entry[2:]):
            raise ValueError(f"{given!r}: a wildcard is for names, so give addresses as a CIDR range")
        return entry
    if "%" not in entry:
        with suppress(ValueError):
            return str(ip_network(entry) if "/" in entry else ip_address(entry))
    if "/" in entry and as_address(entry.partition("/")[0]):
        raise ValueError(f"{given!r} is not a CIDR range with no host bits set, such as 10.1.0.0/16")
    raise ValueError(
        f"{given[:100]!r} is not a host name, `*.name`, an IP address or a CIDR range. "
        "Leave out any scheme, port or path"
    )


AllowedHosts = tuple[Annotated[str, AfterValidator(checked_entry)], ...]


class AllowList:
    """`entries` are checked ones. With `any_public`, every public host is allowed besides."""

    def __init__(self, entries: Iterable[str] = (), *, any_public: bool = False) -> None:
        self.entries = frozenset(entries)
        self.any_public = any_public
        self._ranges = [ip_network(entry) for entry in self.entries if "/" in entry]
        self._addresses = set(filter(None, map(as_address, self.entries)))

    def allows_host(self, host: str) -> bool:
        """As a client names it. A name that is allowed may still lead to an address that is not."""
        if address := as_address(host):
            return self._lists(address) or (self.any_public and is_public(address))
        labels = host.split(".")
        wildcards = (".".join(["*", *labels[start:]]) for start in range(1, len(labels)))
        return self.any_public or not self.entries.isdisjoint([host, *wildcards])

    def allows_address(self, address: Address) -> bool:
        """For one that an allowed name leads to."""
        return is_public(address) or self._lists(address)

    def _lists(self, address: Address) -> bool:
        prefixes = [network.prefixlen for network in self._ranges if address in network]
        # 0.0.0.0/0 means the internet, and not this machine or its cloud's metadata.
        shortest = 0 if is_public(address) else _SHORTEST_PRIVATE_PREFIX
        return address in self._addresses or any(prefix >= shortest for prefix in prefixes)


class Refusal(Exception):
    info_key = "refused_hosts"
    heading = "network access refused"

    def __init__(self, host: str, why: str = "is not in allowed_hosts") -> None:
        super().__init__(f"{host} {why}")
        self.host = host


class Outage(Refusal):
    """An allowed host could not be reached. It decides no reward: an agent can ask for a closed port."""

    info_key = "unreachable_hosts"
    heading = "network access failed"


class Refusals:
    """Those of one episode: the first hosts of each kind, and what the agent has yet to be told."""

    def __init__(self) -> None:
        self._hosts: dict[str, list[str]] = {Refusal.info_key: [], Outage.info_key: []}
        self._untold: dict[str, str] = {}

    @property
    def info(self) -> JsonObject:
        """Entries for an episode's `info`."""
        return {key: list(hosts) for key, hosts in self._hosts.items() if hosts}

    def take_over(self, info: Mapping[str, object]) -> None:
        """Goes on from the record of a parent, or of an earlier server."""
        for key, hosts in self._hosts.items():
            if isinstance(earlier := info.get(key), list):
                hosts += map(str, earlier)

    def add(self, refusal: Refusal, *, tells_agent: bool) -> None:
        hosts = self._hosts[refusal.info_key]
        if refusal.host not in hosts and len(hosts) < MAX_REFUSED_HOSTS:
            hosts.append(refusal.host)
            if isinstance(refusal, Outage):
                log.warning("the allowed host %s", refusal)
        if tells_agent and len(self._untold) < MAX_TOLD:
            self._untold[refusal.host] = f"[{refusal.heading}: {refusal}]"

    def take_note(self) -> str:
        """Lines to add to a tool's result, as many clients show only a proxy's status code. Mostly empty."""
        untold, self._untold = self._untold, {}
        return "\n".join(untold.values())
