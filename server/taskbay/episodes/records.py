"""Stored runs, read with no task set open. Private files stay out of it."""

from taskbay.episodes.store import Store
from taskbay.model import InputError, NotFoundError, suggest


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.runs = store.runs
        self.results = store.results
        self.view = store.view
        self.steps = store.steps

    async def has_file(self, episode: str, name: str) -> bool:
        return name in await self._store.public_file_names(episode)

    async def file(self, episode: str, name: str) -> bytes | None:
        return await self._store.file(episode, name) if await self.has_file(episode, name) else None

    async def find_run(self, wanted: str | None) -> str:
        """By its name or the start of it. With none, the run that was last worked on."""
        names = [run.name for run in await self.runs()]
        if not names:
            home = self._store.database.path.parent
            raise NotFoundError(f"{home} holds no run yet: `taskbay run` makes one")
        if wanted is None or wanted in names:
            return names[0] if wanted is None else wanted
        found = [name for name in names if name.startswith(wanted)]
        if not found:
            raise NotFoundError(f"no run {wanted!r}. {suggest(wanted, names)}")
        if len(found) > 1:
            raise InputError(f"{wanted!r} could be {', '.join(found[:20])}: use one")
        return found[0]
