"""The servers that share a state folder: which are alive, and what the dead ones left behind."""

import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import count
from pathlib import Path

import anyio
from filelock import FileLock, Timeout

from taskbay.episodes.database import Write
from taskbay.episodes.store import Store
from taskbay.model import InputError, TaskbayError
from taskbay.sandboxes.base import Provider, Tenant
from taskbay.sandboxes.files import is_held
from taskbay.sandboxes.providers import make_provider

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.05
_POLLS_BEFORE_NOTE = 60


@asynccontextmanager
async def alive(tenant: Tenant) -> AsyncIterator[None]:
    """Holds this server's lock, which the system drops however the process ends."""
    path = _lock_path(tenant.home, tenant.server)
    with ExitStack() as stack:
        async with start_lock(tenant.home):
            stack.callback(path.unlink, missing_ok=True)
            stack.enter_context(FileLock(path, thread_local=False))
        yield


@asynccontextmanager
async def start_lock(home: Path) -> AsyncIterator[None]:
    """No server starts while this is held."""
    lock = FileLock(home / "entrance.lock", thread_local=False, blocking=False)
    for attempt in count():
        if attempt == _POLLS_BEFORE_NOTE:
            log.warning("waiting for `taskbay clean` to finish in %s", home)
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock.acquire()
            break
        except Timeout:
            await anyio.sleep(_POLL_SECONDS)
        except OSError as error:
            raise InputError(f"cannot use {home}: {error}. TASKBAY_HOME chooses another folder.") from error
    try:
        yield
    finally:
        lock.release()


def living(home: Path) -> list[str]:
    """Ask this within `start_lock`, where no server is halfway to its lock."""
    return [path.stem for path in (home / "servers").glob("*.lock") if is_alive(home, path.stem)]


def is_alive(home: Path, server: str) -> bool:
    path = _lock_path(home, server)
    if is_held(path):
        return True
    with suppress(OSError):
        path.unlink()
    return False


class Cleanup:
    """Sees to it that no sandbox stays behind: neither this server's, nor those of dead ones."""

    def __init__(self, store: Store, provider: Provider) -> None:
        self.provider = provider
        self._store = store
        self._registration: Write | None = None
        self.failure: str | None = None
        """Why sandboxes last could not be removed."""

    async def register(self) -> None:
        """Before a sandbox starts: tells other servers where to look if this one dies."""
        chosen = await self.provider.resolve()
        self._registration = self._registration or self._store.database.write_soon(
            ("INSERT INTO servers VALUES (?, ?)", (self._store.server, chosen.name))
        )
        await self._store.database.committed(self._registration, unless_failing=True)

    async def reap_dead(self, *, dry_run: bool = False) -> int:
        """Removes the sandboxes of dead servers, except those that grading still needs, and counts them."""
        home, listed = self.provider.tenant.home, await self._listed()
        dead = [server for server in listed if not is_alive(home, server)]
        return sum([await self._reap(server, listed[server], dry_run) for server in dead])

    async def close(self) -> None:
        """After the last episode: closes the provider, and removes whatever that has left."""
        await self.provider.close()
        if self._registration and (sandbox := (await self._listed()).get(self._store.server)):
            await self._reap(self._store.server, sandbox)

    async def _listed(self) -> dict[str, str]:
        rows = await self._store.database.read("SELECT server, sandbox FROM servers")
        return {row["server"]: row["sandbox"] for row in rows}

    async def _reap(self, server: str, sandbox: str, dry_run: bool = False) -> int:
        """If any of its sandboxes has to stay, the server stays listed for a later try."""
        held = {handle for ownership in await self._store.ungraded() for handle in ownership.held}
        found = set()

        def is_wanted(owner: str, handle: str) -> bool:
            if owner == server:
                found.add(handle)
            return dry_run or owner != server or handle in held

        try:
            provider = make_provider(sandbox, self.provider.tenant)
            try:
                await provider.reap(is_wanted)
            finally:
                await provider.close()
        except (TaskbayError, OSError) as error:
            if self.failure != str(error):
                log.warning("the sandboxes of a stopped server cannot be removed now: %s", error)
            self.failure = str(error)
            return 0
        if not dry_run and held.isdisjoint(found):
            self._store.database.write_soon(("DELETE FROM servers WHERE server = ?", (server,)))
        return len(found - held)


def _lock_path(home: Path, server: str) -> Path:
    return home / "servers" / f"{server}.lock"
