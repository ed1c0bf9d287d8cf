"""`Gym`, the blocking face of `Bay`, and `TextEnv`, the text protocol as `reset` and `step`."""

import json
import logging
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar

from taskbay.bay import Bay
from taskbay.catalog.config import home_folder
from taskbay.model import InputError, JsonObject
from taskbay.runs.reports.rows import full_info
from taskbay.runs.rollouts import text
from taskbay.runs.rollouts.settings import Settings
from taskbay.runs.training import service

log = logging.getLogger(__name__)

P = ParamSpec("P")
ResultT = TypeVar("ResultT")
_MOST_STARTS_AT_ONCE = 64


class Gym:
    """Takes the arguments of `Bay.open`. Threads may share one, and it can be forked or pickled.

    The task sets are opened once, in a helper process that all equal gyms of a process and its forks share.
    """

    def __init__(self, *sources: str | Path, **settings: Any) -> None:
        home = home_folder(settings.pop("home", None))
        given = {name: value for name, value in settings.items() if value not in (None, {})}
        opening = {**given, "sources": sources, "home": home, "folder": os.getcwd()}
        self._opening = json.dumps(opening, sort_keys=True, default=os.fspath).encode()
        service.connect(self._opening)

    def call(
        self, verb: Callable[Concatenate[Bay, P], Awaitable[ResultT]], /, *args: P.args, **kwargs: P.kwargs
    ) -> ResultT:
        """Any verb of `Bay`, as in `gym.call(Bay.get_task, ref)`."""
        result: ResultT = service.call(self._opening, (verb, args, kwargs))
        return result

    def tasks(self, query: str = "", **filters: str) -> list[str]:
        """Refs, in source order unless there is a query."""
        wanted = {facet: [value] for facet, value in filters.items()}
        return [card.ref for card in self.call(Bay.all_tasks, query, filters=wanted)]

    def env(self, **limits: Any) -> "TextEnv":
        """`limits` are `max_env_steps`, `auto_submit` and `timeout_minutes`, over the task's own."""
        return TextEnv(self, **limits)

    def group(self, task: str, size: int, **limits: Any) -> list["TextEnv"]:
        """So many separate episodes of one task, started together and ready for `step`."""
        envs = [self.env(**limits) for _ in range(size)]
        try:
            with ThreadPoolExecutor(_MOST_STARTS_AT_ONCE) as pool:
                list(pool.map(lambda env: env.reset(task), envs))
        except BaseException:
            for env in envs:
                env.close()
            raise
        return envs

    def close(self) -> None:
        """Ends the helper process and its open episodes, as the end of this process would."""
        service.stop(self._opening)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Step(NamedTuple):
    observation: str
    reward: float | None
    """0.0 until `done`. Then None means Unscored: mask the sample, and do not take it for a 0."""
    done: bool
    info: JsonObject


class TextEnv:
    """One episode at a time. `messages` is the conversation so far, ready for a chat template."""

    def __init__(
        self,
        gym: Gym,
        *,
        max_env_steps: int | None = None,
        auto_submit: bool | None = None,
        timeout_minutes: float | None = None,
    ) -> None:
        limits = {"max_steps": max_env_steps, "auto_submit": auto_submit, "timeout_minutes": timeout_minutes}
        self._gym = gym
        self._limits = Settings.parse(limits, "TextEnv")
        self._dialogue: text.Dialogue | None = None
        self.messages: list[JsonObject] = []
        self.done = False
        self.reward: float | None = None

    def reset(self, task: str) -> list[JsonObject]:
        """Starts an episode, and gives its first messages. If it cannot start, `step` ends it Unscored."""
        self.close()
        self.messages, self.done, self.reward = [], False, None
        self._dialogue, self.messages = self._gym.call(_start, str(task), self._limits)
        return list(self.messages)

    def step(self, reply: str) -> Step:
        """Takes the model's whole reply."""
        if self._dialogue is None or self.done:
            raise InputError("no episode is under way: call reset")
        if not isinstance(reply, str):
            raise InputError(f"a reply must be text, not {type(reply).__name__}")
        self._dialogue = dialogue = self._gym.call(text.take_turn, self._dialogue, reply)
        view = dialogue.view
        self.messages.append({"role": "assistant", "content": reply})
        if not view.is_over:
            self.messages.append({"role": "user", "content": dialogue.observation})
            return Step(dialogue.observation, 0.0, False, {})
        self.done, self.reward = True, view.reward
        info = {**full_info(view), "episode": view.episode, "reason": view.reason}
        return Step(dialogue.observation, view.reward, True, info)

    def give_up(self, reason: str = "the trainer stopped the episode") -> float | None:
        """Ends the episode as a limit does, as when the model's context is full, and gives the reward."""
        if self._dialogue and not self.done:
            view = self._gym.call(Bay.expire_episode, self._dialogue.view.episode, reason)
            self.done, self.reward = True, view.reward
        return self.reward

    def close(self) -> None:
        """Drops an episode that is under way."""
        dialogue, self._dialogue = self._dialogue, None
        if dialogue and not self.done:
            self._gym.call(_drop, dialogue.view.episode)


async def _start(bay: Bay, task: str, limits: Settings) -> tuple[text.Dialogue, list[JsonObject]]:
    card = await bay.get_task(task)
    settings = limits.for_task(card, "text", default_minutes=0)
    turns = settings.max_steps or 0
    if card.needs_sandbox and (slots := bay.episodes.slots).taken == slots.most and not slots.queue:
        # A trainer that resets all its environments before it steps any would wait in silence.
        log.warning("reset waits for one of the %d open episodes to end: see max_sandboxes", slots.most)
    view = await bay.start_episode(task, 0, settings.timeout_minutes, settings.auto_submit)
    try:
        return text.Dialogue(view, turns), text.opening(bay, view, turns)
    except InputError:
        await _drop(bay, view.episode)
        raise


async def _drop(bay: Bay, episode: str) -> None:
    await bay.end_episode(episode, wait_seconds=0)
