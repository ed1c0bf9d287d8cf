"""Frees disk in a state folder, while other servers may be using it.

A `local` or bubblewrap sandbox whose server was killed in the moment of creating it has no record, so its
folder under `sandboxes/` has to be deleted by hand.
"""

import os
import sqlite3
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Literal

import anyio

from taskbay.episodes import servers
from taskbay.episodes.database import open_database
from taskbay.episodes.store import Store
from taskbay.model import Frozen, InfraError
from taskbay.sandboxes.base import Provider, Tenant
from taskbay.sandboxes.files import remove_tree
from taskbay.sandboxes.providers import clean_all, local_providers, make_provider

# Small steps, so that a server that wants to write never waits long.
_EPISODES_AT_ONCE = 200
_PAGES_AT_ONCE = 5000
_PAUSE_SECONDS = 0.02
# A run goes whole or not at all, so that no report is made of a part of one.
_OLD = """
SELECT episode FROM episodes WHERE ended <= :before AND (run IS NULL OR run NOT IN (
    SELECT run FROM episodes WHERE run IS NOT NULL AND (ended IS NULL OR ended > :before)))
"""
_SIZE = """
SELECT length(opening) + coalesce(length(answer), 0)
    + (SELECT total(length(arguments) + length(result)) FROM steps WHERE episode = :episode)
    + (SELECT total(length(data)) FROM files WHERE episode = :episode)
FROM episodes WHERE episode = :episode
"""


class Freed(Frozen):
    what: Literal["caches", "sandboxes", "snapshots", "episodes"]
    count: int = 0
    bytes: int | None = None
    """None where it is not known."""
    skipped: str | None = None
    """Why these were left alone."""
    failed: bool = False
    """They should have gone, but could not be reached."""


async def clean(
    home: Path, *, days: float, keep_caches: bool, dry_run: bool, sandbox: str | None = None
) -> AsyncGenerator[Freed, None]:
    """Caches go first: on a full disk, the store needs their room to delete anything."""
    tenant, path = Tenant(home, "clean"), home / "store.sqlite"
    # Asking a remote provider may join or start a cluster, so the user has to name it.
    providers = [make_provider(sandbox, tenant)] if sandbox else local_providers(tenant)
    async with servers.start_lock(home):
        skipped = "--keep-caches" if keep_caches else _why_in_use(home)
        if skipped:
            yield Freed(what="caches", skipped=skipped)
        else:
            yield await anyio.to_thread.run_sync(_caches, home / "cache", dry_run)
        async with open_database(path) as database:
            cleanup = servers.Cleanup(Store(database, tenant.server), make_provider("auto", tenant))
            reaped = await cleanup.reap_dead(dry_run=dry_run)
        yield Freed(what="sandboxes", count=reaped, skipped=cleanup.failure, failed=bool(cleanup.failure))
        yield Freed(what="snapshots", skipped=skipped) if skipped else await _snapshots(providers, dry_run)
    try:
        yield await anyio.to_thread.run_sync(_episodes, path, time.time() - days * 86_400, dry_run)
    except sqlite3.Error as error:
        raise InfraError(f"cannot remove episodes from {path}: {error}") from error


def _why_in_use(home: Path) -> str | None:
    count = len(servers.living(home))
    noun = "server" if count == 1 else "servers"
    return f"{count} running {noun} may be using them" if count else None


def _caches(folder: Path, dry_run: bool) -> Freed:
    paths = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    sizes = [os.lstat(path).st_size for path in paths]
    if not dry_run:
        for child in folder.glob("*"):  # The folder itself may be a link or a mount.
            remove_tree(child)
    return Freed(what="caches", count=len(sizes), bytes=sum(sizes))


async def _snapshots(providers: Sequence[Provider], dry_run: bool) -> Freed:
    """A provider that is not to be had is passed over, unless it is the only one asked for."""
    async with AsyncExitStack() as stack:
        working = []
        for provider in providers:
            stack.push_async_callback(provider.close)
            if not (obstacle := await provider.obstacle()):
                working.append(provider)
            elif len(providers) == 1:
                return Freed(what="snapshots", skipped=obstacle, failed=True)
        return Freed(what="snapshots", count=await clean_all(working, dry_run=dry_run))


def _episodes(path: Path, before: float, dry_run: bool) -> Freed:
    with closing(sqlite3.connect(path, timeout=60, isolation_level="IMMEDIATE")) as db:
        db.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL")
        old = [{"episode": id, "before": before} for (id,) in db.execute(_OLD, {"before": before})]
        size = sum(size for episode in old for (size,) in db.execute(_SIZE, episode))
        count = len(old) if dry_run else _delete(db, old, before)
    return Freed(what="episodes", count=count, bytes=int(size))


def _delete(db: sqlite3.Connection, old: list[dict[str, object]], before: float) -> int:
    with db:
        db.execute("DELETE FROM controls WHERE ended <= ?", (before,))
    count = 0
    for start in range(0, len(old), _EPISODES_AT_ONCE):
        with db:  # A regrade may have opened one since it was chosen.
            sql = "DELETE FROM episodes WHERE episode = :episode AND ended <= :before"
            count += db.executemany(sql, old[start : start + _EPISODES_AT_ONCE]).rowcount
        _give_way()
    for _ in range(0, db.execute("PRAGMA freelist_count").fetchone()[0], _PAGES_AT_ONCE):
        db.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")
        _give_way()
    db.executescript("PRAGMA busy_timeout = 1000; PRAGMA wal_checkpoint(TRUNCATE)")
    return count


def _give_way() -> None:
    anyio.from_thread.check_cancelled()
    time.sleep(_PAUSE_SECONDS)
