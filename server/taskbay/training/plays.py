"""The episodes of trainers' environments: how they start, who may move in them, and their clocks.

Pickled or forked copies of an environment name one episode. It goes, with its reward, to the first that
moves. So each move has a name, `COPY:NUMBER`, and the episode's note `env_move` holds the last.
"""

import asyncio
import logging
import math
from typing import Annotated, Any, Literal, NamedTuple

import anyio
from cachetools import TTLCache
from pydantic import Field, StrictInt

from taskbay.bay import Bay
from taskbay.episodes import unconfirmed
from taskbay.episodes.tools import agent_tools
from taskbay.episodes.views import LOST, EpisodeView
from taskbay.model import Frozen, InfraError, InputError, JsonObject, NotFoundError, Opening, Task, describe
from taskbay.runs.reports.transcripts import as_function, first_messages, full_info
from taskbay.runs.rollouts import text
from taskbay.runs.rollouts.settings import Settings
from taskbay.training import moves

log = logging.getLogger(__name__)

MAX_PAUSE_MINUTES = 24 * 60
_QUEUE_POLL_SECONDS = 1
_WARNING_PAUSE_SECONDS = 60
_STOPPED = "the trainer stopped the episode"


class Terms(Frozen):
    """What an environment was made with."""

    protocol: Literal["tools", "text"]
    settings: JsonObject = {}
    run: str | None = Field(default=None, min_length=1, max_length=256)
    step: StrictInt | None = Field(default=None, ge=0, lt=2**63)
    queue_seconds: float = Field(default=300, ge=0, allow_inf_nan=False)

    def flags(self) -> Settings:
        return Settings.parse(self.settings, "the environment")


class Claim(Frozen):
    """A copy's right to an episode."""

    episode: str | None
    """None if it never got the answer to its reset."""
    title: str
    """Its reset, or the last move before it was copied. Its own moves may arrive in any order."""
    move: str


class _Seat(NamedTuple):
    gym: str
    first_move: str


class Plays:
    def __init__(self, bay: Bay, is_remote: bool) -> None:
        self._bay = bay
        self._is_remote = is_remote
        self._seats: dict[str, _Seat] = {}
        """By episode. Those that have ended by themselves are swept out now and then."""
        self._sweep_at = 0
        self._paused_until: dict[str, float] = {}
        """By gym."""
        self._lookups: TTLCache[str, asyncio.Task[tuple[Task, Settings]]] = TTLCache(1024, ttl=5)
        self._warned_at = -math.inf
        self._moving = 0
        self._stalled_since: float | None = None
        """Since when resets have waited for a sandbox, while no environment did anything to free one."""

    async def reset(self, task: str, terms: Terms, gym: str, move: str, earlier: Claim | None) -> JsonObject:
        bay = self._bay
        if earlier:
            await self.drop(earlier)
        notes: JsonObject = {"protocol": terms.protocol, "env_move": move}
        if self._is_remote:
            notes[unconfirmed.NOTE] = True
        if terms.step is not None:
            notes["step"] = terms.step
        settings = terms.flags()
        try:
            found, settings = await self._settings_for(task, terms, settings)
            notes["exposed"] = found.uses_sandbox and not bay.isolates
            if terms.protocol == "text":
                notes["env_max_rounds"] = settings.max_steps
            view = await bay.start_episode(
                task,
                0 if terms.protocol == "text" else settings.max_steps,
                settings.timeout_minutes,
                settings.auto_submit,
                wait_seconds=0 if found.needs_sandbox else None,
                run=terms.run,
                notes=notes,
                system_prompt=settings.system_prompt,
            )
        except Exception as error:  # One bad row must not stop the training. An unknown task raises again.
            view = await bay.record_failed_start(task, describe(error), run=terms.run, notes=notes)
        self._seat(view.episode, _Seat(gym, move))
        if view.status == "starting":
            view = await self._started(view, terms.queue_seconds)
        try:
            opening = opening_of(bay, view.task, view, terms.protocol, settings)
        except InputError:
            await self._end(view)
            raise
        return {**await self._state(view), **opening}

    async def _settings_for(self, ref: str, terms: Terms, flags: Settings) -> tuple[Task, Settings]:
        """The samples of a group share one look at their task, also when they start together."""

        async def look_up() -> tuple[Task, Settings]:
            (task,) = await self._bay.whole_tasks([ref])
            return task, flags.for_task(task, terms.protocol, default_minutes=0)

        key = repr((ref, terms.protocol, terms.settings))
        if not (lookup := self._lookups.get(key)):
            lookup = self._lookups[key] = asyncio.create_task(look_up())
        return await lookup

    async def _started(self, view: EpisodeView, patience: float) -> EpisodeView:
        """A trainer that resets more environments than there are sandboxes, and steps none, would hang."""
        bay = self._bay
        while view.status == "starting":
            if bay.is_queued(view.episode):
                now = anyio.current_time()
                if self._moving or self._stalled_since is None:
                    self._stalled_since = now
                if now > self._warned_at + _WARNING_PAUSE_SECONDS:
                    self._warned_at = now
                    log.warning(self.notice())
                if now - self._stalled_since >= patience:
                    return await bay.fail_episode(view.episode, f"no sandbox came free. {self.notice()}")
            view = await bay.view_episode(view.episode, _QUEUE_POLL_SECONDS)
        self._stalled_since = None
        return view

    def notice(self) -> str | None:
        """Why resets are waiting, if any are."""
        load = self._bay.load()
        if not load.queued:
            return None
        return (
            f"All {load.max_sandboxes} sandboxes are in use, so a reset waits for an episode to end. If a "
            "whole batch is reset before any of it is stepped, max_sandboxes must be the batch's size"
        )

    async def move(
        self,
        claim: Claim,
        kind: Literal["call", "reply", "finish", "turn", "trimmed_turn", "give_up", "fork", "confirm"],
        written: str | None = None,
        tool: str = "",
        count: StrictInt = 1,
    ) -> JsonObject:
        """Gives the episode's state and the model's `text`, or `taken` if another copy has gone on."""
        bay = self._bay
        view = await self._claimed(claim)
        if view is None:
            return {"taken": True}
        if kind == "fork":
            return await self._fork(view, count, claim.move)
        if kind == "confirm":
            return await self._state(await bay.confirm_time_limit(view.episode))
        self._moving, self._stalled_since = self._moving + 1, None
        try:
            told = ""
            if kind == "call":
                told, view = await moves.call(bay, view, tool, written)
            elif kind in ("reply", "finish"):
                told, view = await moves.reply(bay, view, written)
            elif kind == "turn":
                told, view = await moves.take_turn(bay, view, written)
            elif kind == "trimmed_turn":
                written = text.restore_closing_tag(written or "", ["</action>", "</answer>"])
                told, view = await moves.take_turn(bay, view, written)
            if kind == "give_up" and not view.is_over:
                view = await bay.expire_episode(view.episode, written or _STOPPED)
            elif kind == "finish" and not view.is_over:
                view = await bay.expire_episode(view.episode, "the model gave its last reply")
            restored: JsonObject = {"written": written} if kind == "trimmed_turn" else {}
            return {**await self._state(view), "text": told, **restored}
        finally:
            self._moving -= 1

    async def _fork(self, view: EpisodeView, count: int, move: str) -> JsonObject:
        if view.status == "grading":
            view = await self._bay.view_episode(view.episode, None)
        if view.is_over:
            return {**await self._state(view), "forks": []}
        notes = {**view.notes, "env_move": move}
        forks = await self._bay.fork_episode(view.episode, count, run=view.run, notes=notes)
        if seat := self._seats.get(view.episode):
            self._seats |= {fork.episode: _Seat(seat.gym, "") for fork in forks.episodes}
        return {
            "done": False,
            "forks": [{**await self._state(fork), "move": move} for fork in forks.episodes],
        }

    async def drop(self, claim: Claim) -> None:
        if claim.episode is None:
            seated = (episode for episode, seat in self._seats.items() if seat.first_move == claim.title)
            claim = claim.model_copy(update={"episode": next(seated, None)})
        if self._bay.live_episode(claim.episode or "") and (view := await self._claimed(claim)):
            await self._end(view)

    async def drop_all(self, gym: str) -> None:
        self._paused_until.pop(gym, None)
        for episode in self._episodes_of(gym):
            if view := self._bay.live_episode(episode):
                await self._end(view)

    async def pause(
        self, gym: str, episode: str | None, minutes: Annotated[float, Field(ge=0, le=MAX_PAUSE_MINUTES)]
    ) -> None:
        """Of one episode, or else of all the gym's. After `minutes` their clocks go on, and 0 is now."""
        if episode is None:
            now = anyio.current_time()
            self._paused_until = {gym: until for gym, until in self._paused_until.items() if until > now}
            self._paused_until[gym] = now + 60 * minutes
        for each in [episode] if episode else self._episodes_of(gym):
            self._bay.pause_clock(each, 60 * minutes)

    async def _claimed(self, claim: Claim) -> EpisodeView | None:
        """The episode, which is now this copy's. None if another has moved in it."""
        try:
            view = await self._bay.view_episode(claim.episode or "")
        except NotFoundError:
            raise InfraError(LOST) from None
        last = str(view.notes.get("env_move"))
        last_copy, _, last_number = last.partition(":")
        copy, _, number = claim.move.partition(":")
        if copy != last_copy and claim.title != last:
            return None
        if copy != last_copy or int(number) > int(last_number):
            await self._bay.annotate_episode(view.episode, {"env_move": claim.move})
        return view

    async def _end(self, view: EpisodeView) -> None:
        self._seats.pop(view.episode, None)
        self._stalled_since = None
        if view.limits.auto_submit and view.status != "grading":  # `end_episode` would grade it.
            await self._bay.fail_episode(view.episode, "the trainer dropped the episode")
        else:
            await self._bay.end_episode(view.episode, wait_seconds=0)

    async def _state(self, view: EpisodeView) -> JsonObject:
        if view.status == "grading":
            view = await self._bay.view_episode(view.episode, None)
        if view.is_over:
            self._seats.pop(view.episode, None)
            outcome: JsonObject = {"reward": view.reward, "reason": view.reason, "info": full_info(view)}
            outcome["is_unconfirmed"] = view.reason == unconfirmed.REASON
            return {"episode": view.episode, "done": True, **outcome}
        if (
            not self._bay.live_episode(view.episode)
            and not (await self._bay.view_episode(view.episode)).is_over
        ):
            raise InfraError(f"episode {view.episode} belongs to another server")
        return {"episode": view.episode, "done": False}

    def _seat(self, episode: str, seat: _Seat) -> None:
        if len(self._seats) >= self._sweep_at:
            self._seats = {id: seat for id, seat in self._seats.items() if self._bay.live_episode(id)}
            self._sweep_at = 2 * len(self._seats) + 1024
        self._seats[episode] = seat
        if (seconds := self._paused_until.get(seat.gym, 0) - anyio.current_time()) > 0:
            self._bay.pause_clock(episode, seconds)

    def _episodes_of(self, gym: str) -> list[str]:
        return [episode for episode, seat in self._seats.items() if seat.gym == gym]


def opening_of(bay: Bay, ref: str, opening: Opening, protocol: str, settings: Settings) -> dict[str, Any]:
    """The first messages and the tools, of a task or of its episode."""
    if protocol == "text":
        messages = text.opening(bay, ref, opening, settings.max_steps or 0, bool(settings.system_prompt))
        return {"messages": messages, "tools": []}
    tools = list(map(as_function, agent_tools(opening)))
    return {"messages": first_messages(opening.system_prompt, opening.prompt), "tools": tools}
