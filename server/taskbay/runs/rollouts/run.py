"""A run: a name under which every task and sample gets one outcome, however often it is stopped.

On resuming, a score is kept, a stored submission is graded, and the rest is played again. A change of a
model's weights, an agent's code or a database's rows cannot be seen.
"""

import hashlib
import json
import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, takewhile

import anyio
from filelock import FileLock, Timeout

from taskbay.bay import Bay
from taskbay.catalog.views import TaskView
from taskbay.episodes.attempts import Earlier, has_outcome, replaces
from taskbay.episodes.views import OUT_OF_MONEY, EpisodeSummary, EpisodeView
from taskbay.grading.faults import Fault
from taskbay.llm.recording import Recording
from taskbay.model import InputError, JsonObject, NotFoundError, describe
from taskbay.runs.batches import map_in_order
from taskbay.runs.images import prefetching
from taskbay.runs.rollouts.budget import Budget
from taskbay.runs.rollouts.settings import Protocol, Settings
from taskbay.sandboxes.lease import Extras

MAX_FAILURES_IN_A_ROW = 10
log = logging.getLogger(__name__)

Slot = tuple[str, int]
"""A task's ref and a sample's number."""
_GRADED_BY = "private/graded-by.json"
"""What an episode's reward rests on. It is private, since a short gold could be guessed from its digest."""
_NOT_NOTED = {"extra_body", "system_prompt"}
_COUNT_OWN_STEPS = ("text", "harness")
_ENCODER = json.JSONEncoder(
    sort_keys=True, default=lambda part: sorted(part) if isinstance(part, set | frozenset) else str(part)
)
_NAME = re.compile(r"[A-Za-z0-9_][\w.~+@-]{0,119}", re.ASCII)


@dataclass
class Attempt:
    bay: Bay
    view: EpisodeView
    settings: Settings
    sample: int
    outage: str | None = None
    """The outside failure that the agent is waiting on. If time runs out now, that is not its 0."""
    recording: Recording = field(default_factory=Recording)
    """Where the agent adds its model's calls, so that the run learns what they cost."""


class Agent(ABC):
    name: str
    protocol: Protocol
    identity: JsonObject
    """What makes its results another agent's. Only a hash of it is stored."""
    can_read_answers = False
    is_priced = False
    """Whether its model's calls are recorded with their cost."""
    obstacle: str | None = None
    """Set once there is no use in starting more episodes."""
    failures_in_a_row = 0

    async def extras(self, bay: Bay, task: TaskView) -> Extras:
        """What it needs in the task's sandbox. An exception leaves the episode Unscored."""
        return Extras()

    @abstractmethod
    async def play(self, attempt: Attempt) -> str:
        """Works until the episode is over or the agent stops, and says why it stopped.

        An exception leaves the episode Unscored, so nothing that the agent does may raise one.
        """


async def _until_stopped(agent: Agent, attempt: Attempt, budget: Budget) -> tuple[Fault, str]:
    """The one place that names why an agent stopped: it ran out of something, or its harness failed."""
    minutes = attempt.settings.timeout_minutes or math.inf

    async def save_usage() -> None:
        await attempt.bay.annotate_episode(attempt.view.episode, attempt.recording.notes())

    stop = None
    with anyio.move_on_after(60 * minutes), budget.metering(attempt.recording, save_usage) as metered:
        try:
            stop = Fault.WRONG_ANSWER, await agent.play(attempt)
        except Exception as error:
            stop = Fault.UNGRADABLE, describe(error)
    if metered.cancel_called:  # Whatever the agent made of the call that it did not get.
        return Fault.UNGRADABLE, OUT_OF_MONEY
    if stop:
        return stop
    reason = f"the time limit of {minutes:g} minutes was reached"
    if attempt.outage:
        return Fault.UNGRADABLE, f"{attempt.outage}, and {reason}"
    return Fault.WRONG_ANSWER, reason


@dataclass(frozen=True)
class Run:
    bay: Bay
    agent: Agent
    flags: Settings
    name: str
    setup: str
    """A hash of all that makes results comparable: the task sets, the agent and the settings."""
    earlier: dict[tuple[str, int | None], Earlier]
    set_aside: str | None
    """The name that the earlier results were given, to start afresh."""
    budget: Budget

    @property
    def obstacle(self) -> str | None:
        """Why no more episodes start."""
        return self.agent.obstacle or self.budget.obstacle

    def divide(self, slots: Iterable[Slot], retry_unscored: bool) -> tuple[set[str], list[Slot]]:
        """The episodes whose earlier outcomes stand, and the slots left to play.

        Call it once: it forgets the former, as a long run needs the room.
        """
        kept, to_play = set(), []
        for slot in slots:
            earlier = self.earlier.get(slot)
            if earlier and (earlier.status == "scored" if retry_unscored else has_outcome(earlier)):
                kept.add(self.earlier.pop(slot).episode)
            else:
                to_play.append(slot)
        return kept, to_play

    async def play(
        self,
        slots: list[Slot],
        concurrency: int,
        emit: Callable[[EpisodeSummary], None],
        max_cache_bytes: int | None = None,
    ) -> None:
        """Emits the outcomes as they come. It stops at an obstacle."""

        async def fill(slot: Slot) -> None:
            task, _ = slot
            key = (await self.bay.key_digests([task])).get(task)
            async with prefetcher.playing(task):
                episode = await self._finish_earlier(slot) or await self._play_anew(slot)
                if episode.reason == OUT_OF_MONEY:
                    return
                # Only now has the image been pulled.
                images = await _image_ids(self.bay, [task])
                graded_by = json.dumps({"key": key, "image": images.get(task)})
                await self.bay.annotate_episode(episode.episode, {}, {_GRADED_BY: graded_by.encode()})
                emit(episode)

        until_obstacle = takewhile(lambda _: not self.obstacle, slots)
        tasks = [task for task, _ in slots]
        async with prefetching(self.bay, tasks, concurrency, max_cache_bytes) as prefetcher:
            await map_in_order(fill, until_obstacle, concurrency, lambda _: None)

    async def _finish_earlier(self, slot: Slot) -> EpisodeSummary | None:
        """Work that was submitted is graded, and never done again."""
        if slot not in self.earlier:
            return None
        earlier = await self.bay.view_episode(self.earlier[slot].episode)
        if earlier.is_over and earlier.notes.get("outage"):
            return None  # Its work was done while its model was down.
        if earlier.is_over and await self.bay.is_graded_in_place(earlier.episode):
            return None  # Grading needs the agent's own sandbox, which went with the episode.
        try:
            view = await self.bay.regrade(earlier.episode)
        except InputError:  # Nothing was submitted, or the task has changed since.
            return None
        self.budget.charge_judge(view, earlier)
        return view if has_outcome(view) else None

    async def _play_anew(self, slot: Slot) -> EpisodeSummary:
        task, sample = slot
        bay, agent = self.bay, self.agent
        notes: JsonObject = {"setup": self.setup, "wording": _digest(bay.indexed_task(task).brief)}
        notes |= {"agent": agent.name, "protocol": agent.protocol, "exposed": agent.can_read_answers}
        try:
            card = await bay.get_task(task)
            settings = self.flags.for_task(card, agent.protocol)
            extras = await agent.extras(bay, card)
        except Exception as error:  # One bad row or failed download must not stop the others.
            return await bay.record_failed_start(
                task, describe(error), run=self.name, sample=sample, notes=notes
            )
        if bay.indexed_task(task).uses_sandbox and not bay.isolates:
            notes["exposed"] = True
        view = await bay.start_episode(
            task,
            max_steps=0 if agent.protocol in _COUNT_OWN_STEPS else settings.max_steps,
            timeout_minutes=0,  # Timed here, where it is known whether the agent or its endpoint used it up.
            auto_submit=settings.auto_submit,
            run=self.name,
            sample=sample,
            system_prompt=settings.system_prompt,
            notes={**notes, "settings": settings.model_dump(exclude_none=True, exclude=_NOT_NOTED)},
            mounts=extras.mounts,
            has_door=extras.has_door,
        )
        if view.is_over:
            return view
        fault, reason = await _until_stopped(agent, Attempt(bay, view, settings, sample), self.budget)
        ended = await bay.stop_episode(view.episode, fault, reason)
        self.budget.charge_judge(ended)
        if reason == OUT_OF_MONEY:
            return ended
        agent.failures_in_a_row = agent.failures_in_a_row + 1 if fault is Fault.UNGRADABLE else 0
        if agent.failures_in_a_row >= MAX_FAILURES_IN_A_ROW and not agent.obstacle:
            agent.obstacle = f"{agent.failures_in_a_row} episodes in a row failed. The last: {reason}"
        return ended


@asynccontextmanager
async def open_run(
    bay: Bay,
    agent: Agent,
    flags: Settings,
    *,
    name: str | None = None,
    place: str = "",
    fresh: bool = False,
    max_cost: float | None = None,
) -> AsyncIterator[Run]:
    """Holds the run against other processes. `place` is where the agent is served.

    It is part of the default name only, so that a named run can follow its model to another address.
    """
    if max_cost is not None and not 0 <= max_cost < math.inf:
        raise InputError("--max-cost takes an amount of US dollars, 0 or more")
    if max_cost is not None and not agent.is_priced:
        raise InputError(f"--max-cost cannot be kept, since no price is known for the calls of {agent.name}")
    for taskset, source in bay.sources.items():
        Settings.parse(source.common.rollout, taskset)
    setup = _digest([_tasksets(bay), agent.identity, flags.model_dump(exclude_none=True)])
    if name is None:
        player, tasksets = agent.name.rpartition("/")[2], "-".join(bay.taskset_names)
        words = f"{player[:40]}-{tasksets[:40]}-{_digest([setup, place])[:8]}"
        name = re.sub(r"[^\w.]+", "-", words, flags=re.ASCII).lstrip("-.")
    elif not _NAME.fullmatch(name):
        raise InputError("a run's name is a letter or digit, then up to 119 more of those or of _.~+@-")
    lock = FileLock(bay.home / "runs" / f"{name}.lock", thread_local=False)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another process is running {name}: wait for it, or give this run a --name"
        ) from None
    with held:
        await bay.recover()
        set_aside = await _set_aside(bay, name) if fresh else None
        earlier = await _resumable(bay, name, setup)
        yield Run(bay, agent, flags, name, setup, earlier, set_aside, await _budget(bay, name, max_cost))


async def _budget(bay: Bay, name: str, max_cost: float | None) -> Budget:
    agent, judge = await bay.run_usage(name)
    if max_cost is not None and (unpriced := max(agent.unpriced, judge.unpriced)):
        log.warning("%d earlier episodes have calls with no price, which --max-cost cannot count", unpriced)
    return Budget(max_cost, (agent.cost or 0) + (judge.cost or 0))


async def _resumable(bay: Bay, name: str, setup: str) -> dict[tuple[str, int | None], Earlier]:
    """The attempt that stands for each slot. Raises `InputError` if the run cannot go on from them."""
    earlier, rebuilt = dict[tuple[str, int | None], Earlier](), set[str]()
    async for episodes in bay.run_episodes(name):
        _check_same_work(bay, name, setup, episodes)
        rebuilt |= await _check_same_grading(bay, name, episodes)
        for episode in episodes:
            slot, reason = (episode.task, episode.sample), episode.reason if episode.reward is None else None
            attempt = Earlier(episode.episode, episode.status, reason)
            if slot not in earlier or replaces(attempt, earlier[slot]):
                earlier[slot] = attempt
    if rebuilt:  # Not refused: the same recipe, built again, has another id too.
        log.warning("images have changed since %d tasks were graded, such as %s", len(rebuilt), min(rebuilt))
    return earlier


def _check_same_work(bay: Bay, name: str, setup: str, episodes: Sequence[EpisodeSummary]) -> None:
    if any(episode.notes.get("setup") != setup for episode in episodes):
        raise InputError(
            f"the run {name} was made with other sources, another agent or other settings: "
            "repeat those to resume it, or use another --name, or --fresh"
        )
    # A SQL task is known by its position, so an edit of the file gives its ref to another question.
    for task, wording in {episode.task: episode.notes.get("wording") for episode in episodes}.items():
        with suppress(NotFoundError):
            if _digest(bay.indexed_task(task).brief) != wording:
                raise InputError(f"{task} has changed since the run {name} played it: use --fresh")


async def _check_same_grading(bay: Bay, name: str, episodes: Sequence[EpisodeSummary]) -> set[str]:
    """Gives the tasks whose image has another id now."""
    # Only scores are kept, so only they can be stale. Those of older versions have no record, and pass.
    stored = await bay.run_files(name, _GRADED_BY, [episode.episode for episode in episodes])
    scored = [episode for episode in episodes if episode.reward is not None and episode.episode in stored]
    records = [(episode.task, json.loads(stored[episode.episode])) for episode in scored]
    keys = await bay.key_digests({task for task, _ in records})
    images = await _image_ids(bay, {task for task, then in records if then["image"] and task in keys})
    rebuilt = set()
    for task, then in records:
        if _differ(then["key"], keys.get(task)):
            raise InputError(
                f"{task} has changed its gold, hidden tests or image since the run {name}: use --fresh"
            )
        if _differ(then["image"], images.get(task)):
            rebuilt.add(task)
    return rebuilt


def _differ(then: str | None, now: str | None) -> bool:
    return None not in (then, now) and then != now


async def _image_ids(bay: Bay, tasks: Iterable[str]) -> dict[str, str | None]:
    names = {task: bay.indexed_task(task).image for task in tasks}
    ids = {name: await bay.image_id(name) for name in set(names.values()) if name}
    return {task: ids[name] for task, name in names.items() if name}


async def _set_aside(bay: Bay, name: str) -> str | None:
    taken = {run.name for run in await bay.list_runs()}
    if name not in taken:
        return None
    new = next(other for number in count(1) if (other := f"{name}~{number}") not in taken)
    await bay.rename_run(name, new)
    return new


def _tasksets(bay: Bay) -> list[object]:
    """Without the choice of tasks, so that a run can grow, or the judge's address and price."""
    return [
        [
            name,
            source.path.resolve(),
            source.format,
            source.common.model_dump(exclude={"only"}, exclude_defaults=True),
            source.options.model_dump(exclude={"judge_base_url", "judge_price"}, exclude_defaults=True),
        ]
        for name, source in sorted(bay.sources.items())
    ]


def _digest(value: object) -> str:
    """Stored runs are named and matched by it, so it cannot give way to `model.digest`."""
    return hashlib.sha256(_ENCODER.encode(value).encode()).hexdigest()[:16]
