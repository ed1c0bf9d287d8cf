"""The disk that ten images on one base take, pulled from a registry and set up for a sandbox.

Each is a Debian base and 5 MB of its own, on loopback. The figure is `du` of the state folder, less those 50
MB.
"""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import anyio

from benchmarks.measure import Row
from taskbay.sandboxes.archives import pack
from taskbay.sandboxes.base import SandboxSpec, Tenant
from taskbay.sandboxes.providers import make_provider
from tests.support import machine
from tests.support.registry import running_registry

_IMAGES = 10
_OWN_BYTES = 5 * 10**6


def _megabytes(folder: Path) -> float:
    return int(subprocess.check_output(["du", "-sk", folder]).split()[0]) * 1024 / 1e6


async def _prepare(name: str, home: Path, images: list[str]) -> None:
    provider = make_provider(name, Tenant(home, "benchmark"))
    for image in images:
        await provider.prepare(SandboxSpec(image=image))
    await provider.close()


def run(scratch: Path) -> Iterator[Row]:
    machine.require_program("skopeo")
    root = machine.base_rootfs()
    base = subprocess.check_output(["tar", "-C", root, "-c", "."])
    with (
        running_registry(scratch) as registry,
        patch.dict(os.environ, DOCKER_CONFIG=str(registry.docker_config)),
    ):
        images = [
            registry.push(f"image{number}", [base, pack({"own": os.urandom(_OWN_BYTES)})], compression="zstd")
            for number in range(_IMAGES)
        ]
        for name in ("oci", "bubblewrap"):
            anyio.run(_prepare, name, scratch / name, images)
            shared = _megabytes(scratch / name) - _IMAGES * _OWN_BYTES / 1e6
            work = f"disk for {_IMAGES} images on one base, less their own layers, on `{name}`"
            yield Row(work, [shared], "the base", [_megabytes(root)], "MB", at_most=1.2)
