"""The processor and C library of an image, which decide the build of a program that runs in it."""

from platform import machine
from typing import Literal, NamedTuple

_CPUS = {"amd64": "x86_64", "arm64": "aarch64"}
# An image may have the other library's loader as well, so the one that its own programs use comes first.
PROBE = """
if getconf GNU_LIBC_VERSION; then libc=glibc
elif ls /lib/ld-musl-*; then libc=musl
elif ls /lib*/ld-linux*; then libc=glibc
else libc=none
fi >/dev/null 2>&1
echo "$(uname -m) $libc"
"""


class Platform(NamedTuple):
    cpu: str
    """As Linux's `uname -m` names it."""
    libc: Literal["glibc", "musl"] | None

    @classmethod
    def usual(cls) -> "Platform":
        """That of most images on this machine."""
        cpu = machine().lower()
        return cls(_CPUS.get(cpu, cpu), "glibc")

    @classmethod
    def parse(cls, output: str) -> "Platform | None":
        """From what `PROBE` printed."""
        match output.split()[-2:]:
            case [cpu, "glibc" | "musl" as libc]:
                return cls(cpu, "musl" if libc == "musl" else "glibc")
            case [cpu, "none"]:
                return cls(cpu, None)
        return None

    @property
    def npm_cpu(self) -> str | None:
        return {"x86_64": "x64", "aarch64": "arm64"}.get(self.cpu)

    def __str__(self) -> str:
        return f"{self.cpu} with {self.libc or 'neither glibc nor musl'}"
