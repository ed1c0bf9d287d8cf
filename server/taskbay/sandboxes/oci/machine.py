"""What a machine must have before a container is worth trying, and what to do about each lack."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from taskbay.sandboxes.oci import cgroups, programs

if sys.platform != "win32":
    import pwd

# Since then an overlay can be mounted without root, and processes are counted by user namespace.
OLDEST_KERNEL = (5, 14)
PACKAGES = {"unshare": "util-linux", "nsenter": "util-linux", "mount": "mount"}
ROOTLESS_PACKAGES = {"newuidmap": "uidmap", "newgidmap": "uidmap"}


def runtime() -> str | None:
    """crun refuses hybrid cgroups, and would put v1 groups outside the server's."""
    for name in ("runc", "crun") if cgroups.is_v2() else ("runc",):
        if programs.has_program(name):
            return programs.find_program(name)
    return None


def lacks() -> list[str]:
    if sys.platform != "linux":
        return ["Linux"]
    found = []
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        found.append(f"Linux 5.14 or later (this is {release})")
    if not runtime():
        found.append("the package `runc`" + (" or `crun`" if cgroups.is_v2() else ""))
    wanted = PACKAGES | ROOTLESS_PACKAGES if programs.is_rootless() else PACKAGES
    packages = {package for program, package in wanted.items() if not programs.has_program(program)}
    found += [f"the package `{package}`" for package in sorted(packages)]
    if programs.is_rootless() and not all(map(_has_subordinate_ids, ("/etc/subuid", "/etc/subgid"))):
        found.append(
            "root, or subordinate ids for this user in /etc/subuid and /etc/subgid "
            "(`usermod --add-subuids 100000-165535 --add-subgids 100000-165535 USER`)"
        )
    return found


def privileges() -> str:
    """What a container that failed to start most likely lacked."""
    if programs.is_rootless():
        rights = "unprivileged user namespaces and util-linux 2.38"
    else:
        rights = (
            "the right to mount and to make cgroups with memory, cpu and pids (in a container, --privileged)"
        )
    return f"{rights}, and a state folder on a local file system such as ext4 or xfs"


def _has_subordinate_ids(path: str) -> bool:
    names = {str(os.geteuid())}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.geteuid()).pw_name)
    try:
        return any(line.partition(":")[0] in names for line in Path(path).read_text().splitlines())
    except OSError:
        return False
