"""What a sandbox had changed when it was forked: a read-only layer that its forks share.

A snapshot's folder holds the layer, and in `users` a file for each sandbox that needs it.

Each generation is one more layer, and the kernel stacks at most 500.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.oci import programs
from taskbay.sandboxes.oci.holder import Holder

COPY_SECONDS = 1800
# The sandbox runs on meanwhile, and could swap a link or a device in for what `cp` is about to open.
# A file that it deletes meanwhile is no fault.
COPY = """
set -e
mount -n --bind -o nosymfollow,nodev disk/upper disk/upper
grep -q '/disk/upper .*nosymfollow' /proc/self/mountinfo || { echo mount is too old; exit 1; }
{ cp -a --reflink=auto disk/upper "$0" || [ $? -eq 1 ] || echo cp was killed; } 2>&1 |
    grep -v -e ': No such file or directory$' -e ' it was replaced while being copied$' || [ -d "$0" ]
"""


class Snapshots:
    def __init__(self, root: Path) -> None:
        self._root = root

    def layer(self, name: str) -> Path:
        return self._root / name / "layer"

    def reserve(self, user: str) -> str:
        """The name of a new one."""
        name = secrets.token_hex(10)
        (self._root / name / "users").mkdir(parents=True)
        self.use(name, user)
        return name

    async def fill(self, name: str, holder: Holder) -> None:
        command = holder.enter(["unshare", "--mount", "/bin/sh", "-c", COPY, self.layer(name)])
        with anyio.move_on_after(COPY_SECONDS):
            code, output = await programs.call(command)
            if code or output:
                raise InfraError(f"the sandbox's files cannot be copied: {output[:500]}")
            return
        raise InfraError(f"the sandbox's files were not copied in {COPY_SECONDS} seconds")

    def use(self, name: str, user: str) -> None:
        (self._root / name / "users" / user).touch()

    async def sweep(self, exists: Callable[[str], bool]) -> None:
        """Removes those that a killed server was making or removing."""
        for folder in list(self._root.glob("*")):
            for user in [path.name for path in folder.glob("users/*")]:
                if not exists(user):
                    await self.release(folder.name, user)
            if (folder / "layer").exists() and not (folder / "users").exists():
                await programs.remove(folder)

    async def release(self, name: str, user: str) -> None:
        """The last user removes it."""
        users = self._root / name / "users"
        (users / user).unlink(missing_ok=True)
        with suppress(OSError):  # Unless it is empty.
            users.rmdir()
        if not users.exists():
            await programs.remove(users.parent)
