"""Removes an actor's sandboxes when it ends. Ray kills an actor outright when its server or its node dies."""

import os
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
from filelock import FileLock
from platformdirs import user_data_path

from taskbay.model import InfraError, TaskbayError
from taskbay.sandboxes.base import Provider, Tenant
from taskbay.sandboxes.locks import is_held
from taskbay.sandboxes.providers import make_provider

# The engine may still be making a container that the actor asked for, or be down for a while.
# `auto` passes over an engine that is down, so a pass with no error may not be the last that is needed.
_PAUSES = (0, 2, 10, 60)
# Runs its arguments once stdin ends. It waits as an orphan, as Ray kills the children of a worker.
_AFTER_STDIN = 'exec 3<&0; (read -r _ <&3; exec "$@") &'
_held: list[FileLock] = []


def watched_provider() -> Provider:
    """This node's own provider, whose sandboxes end with this process."""
    provider = _provider()
    _held.append(FileLock(_lock_path(provider.tenant.server), thread_local=False))
    _held[-1].acquire()
    # Nothing closes the other end but our exit.
    ended, _ = os.pipe()
    command = ["/bin/sh", "-c", _AFTER_STDIN, "sh", sys.executable, "-m", __name__, provider.tenant.server]
    quiet = subprocess.DEVNULL
    subprocess.run(command, stdin=ended, stdout=quiet, stderr=quiet, start_new_session=True, check=True)
    os.close(ended)
    return provider


async def has_sandboxes(provider: Provider) -> bool:
    owners = []

    def note(actor: str, handle: str) -> bool:
        owners.append(actor)
        return True

    await provider.reap(note)
    return bool(owners)


async def reap_dead(provider: Provider) -> None:
    """Removes the sandboxes of every dead actor, also of one that went down with the machine."""
    await provider.reap(lambda actor, _: is_held(_lock_path(actor)))


def _home() -> Path:
    return Path(os.environ.get("TASKBAY_HOME") or user_data_path("taskbay")).expanduser() / "ray-node"


def _provider() -> Provider:
    name = os.environ.get("TASKBAY_NODE_SANDBOX") or "auto"
    provider = make_provider(name, Tenant(_home(), secrets.token_hex(6)))
    if provider.is_remote or not provider.isolates:
        raise InfraError(f"its TASKBAY_NODE_SANDBOX must be an isolated sandbox on the node, not {name!r}")
    return provider


def _lock_path(actor: str) -> Path:
    return _home() / "hosts" / f"{actor}.lock"


async def _main(actor: str) -> None:
    _lock_path(actor).unlink(missing_ok=True)
    provider = _provider()
    for pause in _PAUSES:
        await anyio.sleep(pause)
        with suppress(TaskbayError, OSError):
            await reap_dead(provider)
    await provider.close()


if __name__ == "__main__":
    anyio.run(_main, sys.argv[1])
