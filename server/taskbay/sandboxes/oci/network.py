"""A public network, through slirp4netns: it needs no bridge or firewall, and hides the host's loopback.

The host's other addresses, the local network and cloud metadata stay in reach. Without slirp4netns,
`TASKBAY_OCI_HOST_NETWORK=1` gives such tasks the host's own network and `0` refuses them. The default is 1
only where `auto` chose `oci`.
"""

import os
from contextlib import suppress
from pathlib import Path

from taskbay.sandboxes.oci import programs
from taskbay.sandboxes.oci.config import HOSTNAME

SHARE_VARIABLE = "TASKBAY_OCI_HOST_NETWORK"
NAME_SERVER = "10.0.2.3"
# These two run beside the holder. The first prints 1 once the network is up, and leaves the program running.
CONNECT = """
read -r pid <init.pid
slirp4netns --configure --mtu=65520 --disable-host-loopback --enable-sandbox --enable-seccomp \
    --ready-fd=3 --netns-type=path "/proc/$pid/ns/net" tap0 3>&1 >/dev/null 2>&1 &
echo $! >network.pid
"""
DISCONNECT = """
read -r pid <network.pid
kill -9 "$pid"
while grep -q '^State:.[^Z]' "/proc/$pid/status"; do sleep 0.01; done
rm network.pid
"""


def may_share_hosts(default: bool) -> bool:
    if value := os.environ.get(SHARE_VARIABLE):
        return value == "1"
    return default


def lack() -> str | None:
    """What a network of the sandbox's own needs, and this machine does not have."""
    if not programs.has_program("slirp4netns"):
        return "the package `slirp4netns`"
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "access to /dev/net/tun"
    return None


def etc_files(shares_network: bool) -> dict[str, bytes]:
    resolver = f"nameserver {NAME_SERVER}\n".encode()
    if shares_network:
        with suppress(OSError):
            resolver = Path("/etc/resolv.conf").read_bytes()
    hosts = f"127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n127.0.1.1 {HOSTNAME}\n"
    return {"hosts": hosts.encode(), "hostname": f"{HOSTNAME}\n".encode(), "resolv.conf": resolver}
