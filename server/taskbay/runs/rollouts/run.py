"""A run: a name under which every task and sample gets one outcome, however often it is stopped."""

import hashlib
import json
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile

from filelock import FileLock, Timeout

from taskbay.bay import Bay
from taskbay.episodes.views import EpisodeSummary
from taskbay.model import InputError, JsonObject, NotFoundError
from taskbay.runs.parallel import map_in_order
from taskbay.runs.reports.summary import has_outcome, standing
from taskbay.runs.rollouts.attempt import Agent, play_once
from taskbay.runs.rollouts.settings import Settings

log = logging.getLogger(__name__)

Slot = tuple[str, int]
"""A task's ref and a sample's number."""
_GRADED_BY = "private/graded-by.json"
"""What an episode's reward rests on. It is private, since a short gold could be guessed from its digest."""
_NAME = re.compile(r"[A-Za-z0-9_][\w.~+@-]{0,119}", re.ASCII)


@dataclass(frozen=True)
class Run:
    bay: Bay
    agent: Agent
    flags: Settings
    name: str
    setup: str
    """A hash of all that makes results comparable: the task sets, the agent and the settings."""
    earlier: dict[tuple[str, int | None], EpisodeSummary]
    set_aside: str | None
    """The name that the earlier results were given, to start afresh."""

    def kept(self, slot: Slot, retry_unscored: bool) -> EpisodeSummary | None:
        """The earlier outcome, if it stands."""
        earlier = self.earlier.get(slot)
        if earlier and has_outcome(earlier) and not (retry_unscored and earlier.reward is None):
            return earlier
        return None

    async def play(
        self,
        slots: Sequence[Slot],
        concurrency: int,
        emit: Callable[[EpisodeSummary], None],
        *,
        retry_unscored: bool = True,
    ) -> None:
        """Emits the earlier outcomes, then the others as they come. It stops at the agent's obstacle."""
        waiting = []
        for slot in slots:
            if kept := self.kept(slot, retry_unscored):
                emit(kept)
            else:
                waiting.append(slot)

        async def fill(slot: Slot) -> None:
            task, _ = slot
            key = (await self.bay.key_digests([task])).get(task)
            episode = await self._finish_earlier(slot) or await self._play_anew(slot)
            # Only now has the image been pulled.
            images = await _image_ids(self.bay, [task])
            graded_by = json.dumps({"key": key, "image": images.get(task)})
            await self.bay.annotate_episode(episode.episode, {}, {_GRADED_BY: graded_by.encode()})
            emit(episode)

        await map_in_order(
            fill, takewhile(lambda _: not self.agent.obstacle, waiting), concurrency, lambda _: None
        )

    async def _finish_earlier(self, slot: Slot) -> EpisodeSummary | None:
        """Work that was submitted is graded, and never done again."""
        if not (earlier := self.earlier.get(slot)):
            return None
        if earlier.is_over and await self.bay.is_graded_in_place(earlier.episode):
            return None  # Grading needs the agent's own sandbox, which went with the episode.
        try:
            view = await self.bay.regrade(earlier.episode)
        except InputError:  # Nothing was submitted, or the task has changed since.
            return None
        return view if has_outcome(view) else None

    async def _play_anew(self, slot: Slot) -> EpisodeSummary:
        task, sample = slot
        notes: JsonObject = {"setup": self.setup, "wording": _wording(self.bay, task)}
        return await play_once(
            self.bay, self.agent, task, self.flags, run=self.name, sample=sample, notes=notes
        )


@asynccontextmanager
async def open_run(
    bay: Bay, agent: Agent, flags: Settings, *, name: str | None = None, place: str = "", fresh: bool = False
) -> AsyncIterator[Run]:
    """Holds the run against other processes. `place` is where the agent is served.

    It is part of the default name only, so that a named run can follow its model to another address.
    """
    for taskset, source in bay.sources.items():
        Settings.parse(source.common.rollout, taskset)
    setup = _digest([_tasksets(bay), agent.identity, flags.model_dump(exclude_none=True)])
    if name is None:
        words = [
            agent.name.rpartition("/")[2][:40],
            "-".join(bay.taskset_names)[:40],
            _digest([setup, place])[:8],
        ]
        name = re.sub(r"[^\w.]+", "-", "-".join(words), flags=re.ASCII).lstrip("-.")
    elif not _NAME.fullmatch(name):
        raise InputError("a run's name is a letter or digit, then up to 119 more of those or of _.~+@-")
    lock = FileLock(bay.home / "runs" / f"{name}.lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another process is running {name}: wait for it, or give this run a --name"
        ) from None
    try:
        await bay.recover()
        set_aside = await _set_aside(bay, name) if fresh else None
        episodes = (await bay.list_episodes(run=name, limit=None)).episodes
        _check_resumable(bay, name, setup, episodes)
        await _check_graders(bay, name, episodes)
        earlier = {(episode.task, episode.sample): episode for episode in standing(episodes)}
        yield Run(bay, agent, flags, name, setup, earlier, set_aside)
    finally:
        lock.release()


def _check_resumable(bay: Bay, name: str, setup: str, episodes: Sequence[EpisodeSummary]) -> None:
    if any(episode.notes.get("setup") != setup for episode in episodes):
        raise InputError(
            f"the run {name} was made with other sources, another agent or other settings: "
            "repeat those to resume it, or use another --name, or --fresh"
        )
    for task, wording in {episode.task: episode.notes.get("wording") for episode in episodes}.items():
        with suppress(NotFoundError):
            if _wording(bay, task) != wording:
                raise InputError(f"{task} has changed since the run {name} played it: use --fresh")


async def _check_graders(bay: Bay, name: str, episodes: Sequence[EpisodeSummary]) -> None:
    """Only scores are kept, so only they can be stale. Those of older versions have no record, and pass."""
    stored = await bay.run_files(name, _GRADED_BY)
    scored = [episode for episode in episodes if episode.reward is not None and episode.episode in stored]
    keys = await bay.key_digests({episode.task for episode in scored})
    images = await _image_ids(bay, keys)
    rebuilt = set()
    for episode in scored:
        task, then = episode.task, json.loads(stored[episode.episode])
        if _differ(then["key"], keys.get(task)):
            raise InputError(
                f"{task} has changed its gold, hidden tests or image since the run {name}: use --fresh"
            )
        if _differ(then["image"], images.get(task)):
            rebuilt.add(task)
    if rebuilt:  # Not refused: the same recipe, built again, has another id too.
        log.warning("images have changed since %d tasks were graded, such as %s", len(rebuilt), min(rebuilt))


def _differ(then: str | None, now: str | None) -> bool:
    return None not in (then, now) and then != now


async def _image_ids(bay: Bay, tasks: Iterable[str]) -> dict[str, str | None]:
    names = {task: bay.indexed_task(task).image for task in tasks}
    ids = {name: await bay.image_id(name) for name in set(names.values()) if name}
    return {task: ids[name] for task, name in names.items() if name}


def _wording(bay: Bay, task: str) -> str:
    """A SQL task is known by its position, so an edit of the file gives its ref to another question."""
    return _digest(bay.indexed_task(task).brief)


async def _set_aside(bay: Bay, name: str) -> str | None:
    taken = {run.name for run in await bay.list_runs()}
    if name not in taken:
        return None
    new = next(other for number in count(1) if (other := f"{name}~{number}") not in taken)
    await bay.rename_run(name, new)
    return new


def _tasksets(bay: Bay) -> list[object]:
    """Without the choice of tasks, so that a run can grow, or the judge's address, so that it can move."""
    return [
        [
            name,
            source.path.resolve(),
            source.format,
            source.common.model_dump(exclude={"only"}, exclude_defaults=True),
            source.options.model_dump(exclude={"judge_base_url"}, exclude_defaults=True),
        ]
        for name, source in sorted(bay.sources.items())
    ]


def _digest(value: object) -> str:
    """Stored runs are named and matched by it, so it cannot give way to `model.digest`."""
    text = json.dumps(
        value,
        sort_keys=True,
        default=lambda part: sorted(part) if isinstance(part, set | frozenset) else str(part),
    )
    return hashlib.sha256(text.encode()).hexdigest()[:16]
