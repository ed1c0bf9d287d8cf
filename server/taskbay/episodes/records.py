"""Stored runs, read with no task set open. Private files stay out of it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from taskbay.episodes.database import open_database
from taskbay.episodes.store import PRIVATE_PREFIX, Store
from taskbay.model import InputError, NotFoundError, suggest


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.runs = store.runs
        self.results = store.results
        self.view = store.view
        self.steps = store.steps

    async def has_file(self, episode: str, name: str) -> bool:
        return not name.startswith(PRIVATE_PREFIX) and name in await self._store.file_names(episode)

    async def file(self, episode: str, name: str) -> bytes | None:
        return await self._store.file(episode, name) if await self.has_file(episode, name) else None

    async def find_run(self, wanted: str | None) -> str:
        """By its name or the start of it. With none, the run that was last worked on."""
        names = [run.name for run in await self.runs()]
        if not names:
            raise NotFoundError(
                f"{self._store.database.path.parent} holds no run yet: `taskbay run` makes one"
            )
        if wanted is None:
            found = names[:1]
        else:
            found = [wanted] if wanted in names else [name for name in names if name.startswith(wanted)]
            if not found:
                raise NotFoundError(f"no run {wanted!r}. {suggest(wanted, names)}")
            if len(found) > 1:
                raise InputError(f"{wanted!r} could be {', '.join(found[:20])}: use one")
        return found[0]


@asynccontextmanager
async def open_records(home: Path) -> AsyncIterator[Records]:
    async with open_database(home / "store.sqlite") as database:
        yield Records(Store(database, server=""))
