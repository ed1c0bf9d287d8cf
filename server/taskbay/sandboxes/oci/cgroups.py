"""Where the runtime puts a sandbox's control groups, under v1, hybrid and v2.

They lie within the server's own (v1) or beside it (v2, where a group with processes can have no children
with limits), so what limits a job or a pod also limits its sandboxes.

In a container under v2, the container's own processes must have left its top group.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


def is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


@cache
def parents() -> tuple[Path, ...]:
    """The folder that gets a sandbox's group, in each hierarchy."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: Path(path) for _, controllers, path in rows}
    if is_v2():
        return (ROOT / own[""].parent.relative_to("/"),)
    found = []
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        _, _, _, top, place, *_, kind, _, options = line.split(" ")
        if kind not in ("cgroup", "cgroup2") or not place.startswith(f"{ROOT}/"):
            continue
        for controllers, path in own.items():
            is_here = (
                controllers.partition(",")[0] in options.split(",") if controllers else kind == "cgroup2"
            )
            # In a container, only the container's part of a hierarchy is mounted.
            if is_here and path.is_relative_to(top):
                found.append(place / path.relative_to(top))
    return tuple(found)


def are_writable() -> bool:
    return bool(parents()) and all(os.access(parent, os.W_OK) for parent in parents())


def runtime_path(name: str) -> str:
    """The `cgroupsPath` of a container's configuration."""
    return f"/{(parents()[0] / name).relative_to(ROOT)}" if is_v2() else name


def can_limit_swap() -> bool:
    return is_v2() or any((parent / "memory.memsw.limit_in_bytes").exists() for parent in parents())


def has_killed_for_memory(groups: list[Path]) -> bool:
    for group in groups:
        for name in ("memory.events", "memory.oom_control"):
            with suppress(OSError):
                counts = dict(line.split() for line in (group / name).read_text().splitlines())
                return counts.get("oom_kill", "0") != "0"
    return False
