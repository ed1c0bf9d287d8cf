"""What runs on a node: the actor that has one server's sandboxes there, and removes them when it ends."""

import logging
import os
import pickle
import secrets
import subprocess
import sys
import traceback
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
from anyio.abc import ByteStream
from filelock import FileLock
from platformdirs import user_data_path

from taskbay.model import InfraError, TaskbayError, sole_cause
from taskbay.sandboxes.base import Door, Provider, Sandbox, SandboxLostError, SandboxSpec, Tenant
from taskbay.sandboxes.channel import STREAM_ERRORS
from taskbay.sandboxes.files import is_held
from taskbay.sandboxes.providers import make_provider
from taskbay.sandboxes.ray.uploads import UploadCache

log = logging.getLogger(__name__)

Address = tuple[str, ...]
"""Whose method a call is for: one of those below, or a sandbox's, or its service, door or stream."""
ACTOR, PROVIDER, UPLOADS = ("actor",), ("provider",), ("uploads",)

# Where the errors that callers tell apart are. A provider's own arrives as the first that it derives from.
_ERROR_MODULES = ("taskbay.model", "taskbay.sandboxes.base", "anyio", "builtins")
# The engine may still be making a container that the actor asked for, or be down for a while.
# `auto` passes over an engine that is down, so a pass with no error may not be the last that is needed.
_PAUSES = (0, 2, 10, 60)
# Runs its arguments once stdin ends. It waits as an orphan, as Ray kills the children of a worker.
_AFTER_STDIN = 'exec 3<&0; (read -r _ <&3; exec "$@") &'


@dataclass
class Offer:
    """What a node says to a spec."""

    obstacle: str | None = None
    has_image: bool = False
    image_id: str | None = None
    kills_for_memory: bool = False


def failure(error: BaseException) -> bytes:
    """The reply to a call that raised. Calls and replies are pickled, as Ray cannot carry every string."""
    error = sole_cause(error)
    if isinstance(error, (TaskbayError, *STREAM_ERRORS)):
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ in _ERROR_MODULES)
        return pickle.dumps((kind, str(error)))
    # Its text may quote a command, and so a `Key`.
    log.error("%s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return pickle.dumps((InfraError, f"internal error ({type(error).__name__}): see the Ray node's log"))


def outcome(message: bytes) -> Any:
    kind, value = pickle.loads(message)
    if kind:
        error = kind.__new__(kind)  # The message is finished, so `__init__` must not word it again.
        error.args = (value,)
        raise error
    return value


class NodeActor:
    """Ray calls `call` and `cancel`. The other methods are reached through `call`."""

    def __init__(self, server_version: str) -> None:
        if (own := version("taskbay")) != server_version:
            raise InfraError(f"it has taskbay {own}, and the server has {server_version}")
        # Ray offers its workers to the kernel as the first to kill, which an agent could bring about.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("0")
        self._provider = _provider()
        self._sign_of_life = FileLock(_lock_path(self._provider.tenant.server), thread_local=False)
        self._sign_of_life.acquire()
        _start_reaper(self._provider.tenant.server)
        self._uploads = UploadCache(self._provider.tenant.home / "parcels")
        self._scopes: defaultdict[int, anyio.CancelScope] = defaultdict(anyio.CancelScope)
        self._targets: dict[Address, Any] = {ACTOR: self, PROVIDER: self._provider, UPLOADS: self._uploads}
        self._notes: dict[str, str] = {}

    async def call(self, number: int, request: bytes) -> bytes:
        address, method, arguments, options = pickle.loads(request)
        value = None
        try:
            with self._scopes[number]:
                value = await getattr(self._find(address), method)(*arguments, **options)
            return pickle.dumps((None, value))
        except Exception as error:
            return failure(error)
        finally:
            del self._scopes[number]

    async def cancel(self, number: int) -> None:
        """Ray's own cancellation would cut through the shields that a provider cleans up behind."""
        self._scopes[number].cancel()

    async def offer(self, spec: SandboxSpec | None, will_upload: bool) -> Offer:
        """`will_upload` says that the spec's image is a path of the server's, which is yet to come."""
        offer = Offer(kills_for_memory=os.environ.get("RAY_memory_monitor_refresh_ms") != "0")  # noqa: SIM112
        if spec and will_upload:
            obstacle = await self._provider.obstacle(spec.model_copy(update={"image": sys.executable}))
            offer.obstacle = obstacle and obstacle.replace(sys.executable, str(spec.image))
            return offer
        offer.obstacle = await self._provider.obstacle(spec)
        if spec and isinstance(spec.image, str) and not offer.obstacle:
            offer.has_image = await self._provider.has_image(spec.image)
            offer.image_id = await self._provider.image_id(spec.image)
        return offer

    async def start(self, handle: str, spec: SandboxSpec) -> dict[str, Any]:
        try:
            sandbox = await self._provider.start(spec, lambda note: self._notes.update({handle: note}))
        finally:
            self._notes.pop(handle, None)
        return self._keep((handle,), sandbox)

    async def fork(self, parent: Address, handles: list[str]) -> list[dict[str, Any]]:
        forks = await self._find(parent).fork(len(handles))
        return [self._keep((handle,), fork) for handle, fork in zip(handles, forks, strict=True)]

    async def note(self, handle: str) -> str | None:
        """How a start is getting on."""
        return self._notes.get(handle)

    async def open(self, address: Address, method: str, *arguments: object, **options: object) -> Any:
        """Keeps the service, door or stream that its owner's `method` gives."""
        return self._keep(address, await getattr(self._find(address[:-1]), method)(*arguments, **options))

    async def release(self, address: Address) -> None:
        """Closes what is at that address, and forgets whatever belongs to it."""
        target = self._targets.get(address)
        for each in [each for each in self._targets if each[: len(address)] == address]:
            del self._targets[each]
        if isinstance(target, Sandbox):
            await target.close()
        elif isinstance(target, ByteStream | Door):
            await target.aclose()

    async def clean(self, dry_run: bool) -> int:
        if not dry_run:
            await reap_dead(self._provider)
        count = await self._provider.clean(dry_run=dry_run)
        # A sandbox may be a view of an upload.
        if not await self._provider.list_handles():
            count += await anyio.to_thread.run_sync(self._uploads.clear, dry_run)
        return count

    def _find(self, address: Address) -> Any:
        if address not in self._targets:
            raise SandboxLostError(f"the sandbox {address[0]} has been removed")
        return self._targets[address]

    def _keep(self, address: Address, target: Sandbox | Door | ByteStream) -> dict[str, Any]:
        """Gives the attributes that the server needs of a sandbox."""
        self._targets[address] = target
        if isinstance(target, ByteStream):
            return {}
        if isinstance(target, Door):
            return {"port": target.port}
        return {"workdir": target.workdir, "scratch": target.scratch, "entrypoint": target.entrypoint}


def _start_reaper(actor: str) -> None:
    """Has the sandboxes of this process removed when it ends."""
    # Nothing closes the other end but our exit.
    ended, _ = os.pipe()
    command = ["/bin/sh", "-c", _AFTER_STDIN, "sh", sys.executable, "-m", __name__, actor]
    quiet = subprocess.DEVNULL
    subprocess.run(command, stdin=ended, stdout=quiet, stderr=quiet, start_new_session=True, check=True)
    os.close(ended)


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


async def _reaper(actor: str) -> None:
    """The program that runs after an actor, which Ray kills outright when its server or its node dies."""
    _lock_path(actor).unlink(missing_ok=True)
    provider = _provider()
    for pause in _PAUSES:
        await anyio.sleep(pause)
        with suppress(TaskbayError, OSError):
            await reap_dead(provider)
    await provider.close()


if __name__ == "__main__":
    anyio.run(_reaper, sys.argv[1])
