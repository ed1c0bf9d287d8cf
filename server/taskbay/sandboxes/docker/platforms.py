"""Which processors an engine can run images for."""

from pathlib import Path

from taskbay.sandboxes.docker.engine import Engine

EMULATORS = Path("/proc/sys/fs/binfmt_misc")
# The kernel's and QEMU's names, and Docker's.
_DOCKER_NAMES = {"x86_64": "amd64", "aarch64": "arm64", "i386": "386", "armv7l": "arm", "armhf": "arm"}


def architecture(platform: str) -> str | None:
    """`linux/arm64/v8` and `aarch64` give `arm64`. None if it names only the system."""
    name = platform.lower().removeprefix("linux").lstrip("/").partition("/")[0]
    return _DOCKER_NAMES.get(name, name) or None


async def foreign(engine: Engine, platform: str | None) -> bool:
    """Whether `platform` is not the engine's own."""
    if platform is None:
        return False
    return architecture(platform) not in (None, architecture((await engine.info())["Architecture"]))


async def obstacle(engine: Engine, platform: str | None) -> str | None:
    if platform is None or not await foreign(engine, platform):
        return None
    if "/" in platform and not platform.lower().startswith("linux/"):
        return f"the platform {platform} is not supported: sandboxes run Linux"
    wanted, own = architecture(platform), architecture((await engine.info())["Architecture"])
    # What an engine elsewhere can emulate is not known here. If it cannot, the start fails.
    if (wanted, own) == ("386", "amd64") or not await engine.is_local() or wanted in _emulated():
        return None
    return (
        f"the platform {platform} is not this engine's (linux/{own}) and is not emulated: "
        "use such a machine, or `apt install qemu-user-static binfmt-support`"
    )


def _emulated() -> set[str | None]:
    enabled = [path for path in EMULATORS.glob("qemu-*") if path.read_text().startswith("enabled")]
    return {architecture(path.name.removeprefix("qemu-")) for path in enabled}
