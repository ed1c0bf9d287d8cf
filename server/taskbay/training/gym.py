"""`Gym`, the blocking face of `Bay`, and `TextEnv`, the text protocol as `reset` and `step`."""

import copy
import json
import logging
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self, TypeVar, cast

from taskbay.bay import Bay
from taskbay.catalog.config import home_folder
from taskbay.episodes.views import EpisodeView
from taskbay.model import InputError, JsonObject, TaskbayError
from taskbay.runs.reports.transcripts import full_info
from taskbay.runs.rollouts import text
from taskbay.runs.rollouts.settings import Settings
from taskbay.training import service

log = logging.getLogger(__name__)

P = ParamSpec("P")
ResultT = TypeVar("ResultT")
_MOST_STARTS_AT_ONCE = 64


class Gym(AbstractContextManager["Gym"]):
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
        return cast(ResultT, service.call(self._opening, (verb, args, kwargs)))

    def tasks(self, query: str = "", **filters: str) -> list[str]:
        """Refs, in source order unless there is a query."""
        wanted = {facet: [value] for facet, value in filters.items()}
        return [card.ref for card in self.call(Bay.all_tasks, query, filters=wanted)]

    def env(self, **limits: Any) -> "TextEnv":
        """`limits` are `max_env_steps`, `auto_submit` and `timeout_minutes`, over the task's own."""
        return TextEnv(self, **limits)

    def group(self, task: str, size: int, **limits: Any) -> list["TextEnv"]:
        """So many separate episodes of one task, started together and ready for `step`."""
        with ExitStack() as on_failure, ThreadPoolExecutor(_MOST_STARTS_AT_ONCE) as pool:
            envs = [on_failure.enter_context(self.env(**limits)) for _ in range(size)]
            list(pool.map(lambda env: env.reset(task), envs))
            on_failure.pop_all()
        return envs

    def close(self) -> None:
        """Ends the helper process and its open episodes, as the end of this process would."""
        service.stop(self._opening)

    def __exit__(self, *error: object) -> None:
        self.close()


class Step(NamedTuple):
    observation: str
    reward: float | None
    """0.0 until `done`. Then None means Unscored: mask the sample, and do not take it for a 0."""
    done: bool
    info: JsonObject


class TextEnv(AbstractContextManager["TextEnv"]):
    """One episode at a time. `messages` is the conversation so far, ready for a chat template."""

    _sole_owner_at: int | None = None
    """The fork count when its episode began. None once it is pickled, since a copy may then go on."""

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
        self._sole_owner_at = service.fork_count
        return list(self.messages)

    def step(self, reply: str, *, trimmed: bool = False) -> Step:
        """Takes the model's whole reply. `trimmed` says that a stop string has cost it its closing tag."""
        if self._dialogue is None or self.done:
            raise InputError("no episode is under way: call reset")
        if not isinstance(reply, str):
            raise InputError(f"a reply must be text, not {type(reply).__name__}")
        if trimmed:
            reply = text.restore_closing_tag(reply, ["</action>", "</answer>"])
        self._dialogue = dialogue = self._gym.call(_step, self._dialogue, reply)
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
            view = self._gym.call(_give_up, self._dialogue, reason)
            self.done, self.reward = True, view.reward
        return self.reward

    def close(self) -> None:
        """Drops an episode that is under way. It gets no reward, under `auto_submit` too."""
        dialogue, self._dialogue = self._dialogue, None
        if dialogue and not self.done and service.is_running(self._gym._opening):
            self._gym.call(_drop, dialogue)

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._sole_owner_at == service.fork_count:
            with suppress(TaskbayError):
                self.close()

    def __getstate__(self) -> dict[str, Any]:
        self._sole_owner_at = None
        return vars(self)

    def __copy__(self) -> Self:
        if self._dialogue and not self.done:
            raise InputError("a copy would share this episode and its reward: use gym.group for several")
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), messages=list(self.messages))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self.__copy__()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


async def _start(bay: Bay, task: str, limits: Settings) -> tuple[text.Dialogue, list[JsonObject]]:
    card = await bay.get_task(task)
    settings = limits.for_task(card, "text", default_minutes=0)
    load = bay.load()
    if card.needs_sandbox and load.sandboxes == load.max_sandboxes and not load.queued:
        # A trainer that resets all its environments before it steps any would wait in silence.
        log.warning("reset waits for one of the %d open episodes to end: see max_sandboxes", load.sandboxes)
    view = await bay.start_episode(task, 0, settings.timeout_minutes, settings.auto_submit)
    dialogue = text.Dialogue(view, settings.max_steps or 0)
    try:
        return dialogue, text.opening(bay, dialogue)
    except InputError:
        await _drop(bay, dialogue)
        raise


async def _step(bay: Bay, dialogue: text.Dialogue, reply: str) -> text.Dialogue:
    return await text.take_turn(bay, await _own_dialogue(bay, dialogue), reply)


async def _give_up(bay: Bay, dialogue: text.Dialogue, reason: str) -> EpisodeView:
    episode = (await _own_dialogue(bay, dialogue)).view.episode
    await bay.annotate_episode(episode, {"env_left": True})
    return await bay.expire_episode(episode, reason)


async def _drop(bay: Bay, dialogue: text.Dialogue) -> None:
    if await _is_taken(bay, dialogue):
        return
    episode = dialogue.view.episode
    await bay.annotate_episode(episode, {"env_left": True})
    if dialogue.view.limits.auto_submit:  # `end_episode` would grade it.
        await bay.fail_episode(episode, "the trainer dropped the episode")
    else:
        await bay.end_episode(episode, wait_seconds=0)


async def _own_dialogue(bay: Bay, dialogue: text.Dialogue) -> text.Dialogue:
    """Pickled or forked copies hold one episode. It goes, with its reward, to the first that moves."""
    if not await _is_taken(bay, dialogue):
        return dialogue
    if dialogue.turns:
        raise InputError("a copy of this environment has gone on with its episode: call reset")
    task, limits = dialogue.view.task, dialogue.view.limits
    view = await bay.start_episode(task, 0, limits.timeout_minutes, limits.auto_submit)
    return replace(dialogue, view=view)


async def _is_taken(bay: Bay, dialogue: text.Dialogue) -> bool:
    notes = (await bay.view_episode(dialogue.view.episode)).notes
    return "env_left" in notes or notes.get("env_rounds", 0) != dialogue.turns
