"""What exists on the machine of some `oci` sandboxes, found without asking the provider."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from taskbay.sandboxes.oci import cgroups


def count(home: Path, handles: Collection[str]) -> dict[str, int]:
    """A container's processes are those in its cgroups."""
    any_handle = re.compile("|".join(handles))

    def naming(files: Iterable[Path]) -> int:
        found = 0
        for file in files:
            with suppress(OSError):
                found += bool(any_handle.search(file.read_text()))
        return found

    groups = [group.name for parent in cgroups.parents() for group in parent.iterdir()]
    return {
        "folders": len(list(home.glob("sandboxes/oci/live/*"))),
        "processes": naming(process / "cgroup" for process in Path("/proc").glob("[0-9]*")),
        "processes with mounts": naming(process / "mountinfo" for process in Path("/proc").glob("[0-9]*")),
        "cgroups": len(list(filter(any_handle.search, groups))),
        "loop devices": naming(loop / "loop/backing_file" for loop in Path("/sys/block").glob("loop*")),
    }
