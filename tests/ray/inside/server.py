"""Holds a sandbox of the image `argv[1]` for each further argument, its CPUs, until SIGTERM."""

import signal
import sys
from pathlib import Path

import anyio

from taskbay.sandboxes.base import SandboxSpec, Tenant
from taskbay.sandboxes.lease import Lease
from taskbay.sandboxes.providers import make_provider
from taskbay.sandboxes.ray.placement import VALID_SECONDS
from tests.ray.patience import START_TRIES, be_patient


async def join(provider):
    for _ in range(START_TRIES):
        refusal = await provider.obstacle()
        if "did not start" not in (refusal or ""):
            break
        await anyio.sleep(VALID_SECONDS + 1)
    return refusal


async def main(image, *sizes):
    provider = make_provider("ray", Tenant(Path("unused"), "server"))
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        if refusal := await join(provider):
            sys.exit(refusal)
        async with Lease(provider) as lease:
            for cpus in sizes:
                await lease.start(SandboxSpec(image=image, cpus=cpus))
            print("huge:", await provider.obstacle(SandboxSpec(image=image, cpus=10**4)), file=sys.stderr)
            print("ready", file=sys.stderr)
            await anext(signals)
    print("closed", file=sys.stderr)


if __name__ == "__main__":
    be_patient()
    anyio.run(main, *sys.argv[1:])
