"""Stored runs, read with no task set open. Only `all_files` gives private files."""

from taskbay.episodes.store import Store
from taskbay.llm.recording import TRANSCRIPT, ModelCalls, read_calls
from taskbay.model import InputError, NotFoundError, suggest


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.runs = store.listings.runs
        self.results = store.listings.results
        self.view = store.view
        self.steps = store.steps

    async def has_file(self, episode: str, name: str) -> bool:
        return name in await self._store.public_file_names(episode)

    async def file(self, episode: str, name: str) -> bytes | None:
        return await self._store.file(episode, name) if await self.has_file(episode, name) else None

    async def all_files(self, episode: str) -> dict[str, bytes]:
        """With the private ones, which may quote answers: for the user's own terminal, and no surface."""
        return {name: await self._store.file(episode, name) for name in await self._store.file_names(episode)}

    async def model_calls(self, episode: str) -> ModelCalls:
        return read_calls(await self.file(episode, TRANSCRIPT))

    async def find_episode(self, wanted: str | None) -> str:
        """By its id, or a task's ref for the latest attempt at that. With none, the latest of all."""
        if found := await self._store.latest(wanted):
            return found
        if wanted is None:
            raise NotFoundError(f"{self._store.database.path.parent} holds no episode yet")
        raise NotFoundError(f"{wanted[:100]!r} is neither an episode nor the ref of a task that has one")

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
