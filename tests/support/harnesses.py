"""The real programs, in a cache that outlives a test's state folder. Run as a module, it fetches them all."""

import anyio

from taskbay.runs.harnesses.base import find_harness
from taskbay.runs.harnesses.packages import PackageCache
from taskbay.runs.harnesses.platforms import Platform
from tests.support import machine

NAMES = ("claude-code", "codex", "opencode", "mini-swe-agent")
_HOME = machine.CACHE / "harness-home"


async def fetch(name):
    harness = find_harness(name)
    packages = harness.packages(harness.version, Platform.usual())
    cache = PackageCache(_HOME)
    machine.require(not cache.obstacle(str(harness), packages), "npm and micromamba")
    return await cache.fetch(str(harness), packages)


async def provide(name, home):
    """Makes `home` a state folder that has it."""
    folder = await fetch(name)
    (home / "cache").mkdir(parents=True, exist_ok=True)
    if not (link := home / "cache" / "harnesses").exists():
        link.symlink_to(folder.parent)


async def _fetch_all():
    async with anyio.create_task_group() as group:
        for name in NAMES:
            group.start_soon(fetch, name)


if __name__ == "__main__":
    anyio.run(_fetch_all)
