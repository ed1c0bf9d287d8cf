"""What `ToolEnv` and `TextEnv` share: starting, forking, pausing and ending an episode.

The rules are the host's. An environment holds only its episode's name and what it was last told.
"""

import copy
import logging
import os
import secrets
import time
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, Self

from taskbay.model import InfraError, InputError
from taskbay.training import wire
from taskbay.training.wire import TooLargeError, blocking

if TYPE_CHECKING:
    from taskbay.training.gym import Gym

log = logging.getLogger(__name__)

Message = dict[str, Any]
PAUSE_MINUTES = 60
_OVER = "Error: the episode is over, or its work has been submitted: no more tools can be used"


class Env(AbstractContextManager["Env"], AbstractAsyncContextManager["Env"]):
    """One episode at a time. Each method that starts with `a` is the async form of the one without."""

    protocol: str
    _sole_owner_at: int | None = None
    """The fork count when its episode began. None once it is pickled, since a copy may then go on."""

    def __init__(
        self,
        gym: "Gym",
        *,
        max_env_steps: int | None = None,
        auto_submit: bool | None = None,
        timeout_minutes: float | None = None,
        max_steps: int | None = None,
        system_prompt: str | None = None,
        run: str | None = None,
        step: int | None = None,
        queue_seconds: float = 300,
    ) -> None:
        """A limit that is not given is the task's own, and 0 is none. `max_steps` is `max_env_steps`.

        `system_prompt` takes the place of the task's. `run` and `step` label episodes for `taskbay report`.
        A reset that finds every sandbox in use gives up once no episode has moved for `queue_seconds`.
        """
        settings = {
            "max_steps": max_steps if max_env_steps is None else max_env_steps,
            "auto_submit": auto_submit,
            "timeout_minutes": timeout_minutes,
            "system_prompt": system_prompt,
        }
        self._gym = gym
        self._terms: dict[str, Any] = {"protocol": self.protocol, "settings": settings}
        self._terms |= {"run": run, "step": step, "queue_seconds": queue_seconds}
        gym._check(self._terms)
        self._copy_name, self._move_count = _new_name(), 0
        self._title = self._last_move = ""
        self._clear()

    def _clear(self) -> None:
        self.episode: str | None = None
        """The id, for `taskbay logs` and the explorer. None if no server could be reached."""
        self.messages: list[Message] = []
        self.tools: list[dict[str, Any]] = []
        self.done = False
        self.reward: float | None = None
        """None until `done`. Then None means Unscored: mask the sample, and do not take it for a 0."""
        self.reason: str | None = None
        self.info: dict[str, Any] = {}
        self._start: dict[str, Any] = {}
        self._is_open = self._has_moved = False
        self._began_at = time.time()

    async def areset(self, task: str, *, run: str | None = None, step: int | None = None) -> list[Message]:
        """Drops the episode under way, starts one of `task`, and gives its first messages.

        `run` and `step` are for this episode alone.
        An unknown task raises an error, and one that cannot start is Unscored.
        """
        labels = {name: value for name, value in {"run": run, "step": step}.items() if value is not None}
        await self._begin({"task": str(task), "terms": self._terms | labels})
        return list(self.messages)

    reset = blocking(areset)

    async def _begin(self, start: dict[str, Any]) -> None:
        was_open, claim = self._is_open, self._claim()
        self._clear()
        self._start, self._is_open, self._sole_owner_at = start, True, wire.fork_count
        self._title = claim["move"]
        try:
            state = await self._gym._link.ask(
                "reset", **start, gym=self._gym._name, move=claim["move"], earlier=claim if was_open else None
            )
        except InfraError as error:
            await self._lose(error)
        except InputError:
            self._clear()
            raise
        else:
            self.episode, self.messages, self.tools = state["episode"], state["messages"], state["tools"]
            self._take(state)

    async def agive_up(self, reason: str = "the trainer stopped the episode") -> float | None:
        """Ends the episode as a limit does, as when the model's context is full, and gives the reward."""
        if self._is_open:
            await self._move("give_up", reason)
        self.done = self.done or bool(self._start)
        return self.reward

    give_up = blocking(agive_up)

    async def afork(self, count: int = 1) -> list[Self]:
        """So many environments, each with its own copy of this episode as it stands, and of its labels.

        If the copies cannot be made, they are Unscored. Those of an episode that is over have its outcome.
        A task or a provider that allows no forks raises `InputError`.
        """
        if not self._start:
            raise InputError("no episode is under way: call reset")
        if not (isinstance(count, int) and count > 0):
            raise InputError(f"count must be a positive integer, not {count!r}")
        before = self._twin()  # A call beside this one may end the episode, and its outcome is not theirs.
        if not before._is_open:
            return [before._twin() for _ in range(count)]
        try:
            states = (await self._ask("fork", count=count))["forks"]
        except InfraError as error:
            log.warning("%d forks are Unscored: %s", count, error)
            states = [_unscored(error)] * count
        if not states:  # The episode had ended.
            return [self._twin() for _ in range(count)]
        return [before._as_fork(state) for state in states]

    fork = blocking(afork)

    def _as_fork(self, state: Mapping[str, Any]) -> Self:
        fork = self._twin()
        fork.episode, fork._last_move = state.get("episode"), state.get("move", "")
        fork._has_moved, fork._sole_owner_at = True, wire.fork_count
        fork._take(state)
        return fork

    async def apause(self, minutes: float = PAUSE_MINUTES) -> None:
        """Stops the episode's time limit and idle expiry until `resume`, or for `minutes` at most."""
        if self._is_open and self.episode:
            await self._gym._pause(self.episode, minutes)

    pause = blocking(apause)

    async def aresume(self) -> None:
        """Ends a `pause`."""
        await self.apause(0)

    resume = blocking(aresume)

    async def aclose(self) -> None:
        """Drops an episode that is under way. It gets no reward, under `auto_submit` too."""
        await self._drop("the trainer dropped the episode")

    close = blocking(aclose)

    async def _move(self, kind: str, written: str, **details: Any) -> dict[str, Any]:
        """Gives the host's answer, whose `text` is for the model."""
        if not self._start:
            raise InputError("no episode is under way: call reset")
        start = self._start
        try:
            try:
                return await self._ask(kind, written=written, **details)
            except TooLargeError:
                return await self._ask(kind, written=None, **details)
        except InfraError as error:
            if self._start is start:
                await self._lose(error)
            return {"text": _OVER}

    async def _ask(self, kind: str, **details: Any) -> dict[str, Any]:
        if not self._is_open:
            return {"text": _OVER, "forks": []}
        start, had_moved, self._has_moved = self._start, self._has_moved, True
        link = self._gym._link
        state: dict[str, Any] = await link.ask("move", claim=self._claim(), kind=kind, **details)
        if "taken" in state:
            self._is_open = False
            if had_moved:
                self._clear()
                raise InputError("a copy of this environment has gone on with its episode: call reset")
            await self._begin(start)
            return await self._ask(kind, **details)
        if state.get("is_unconfirmed") and self._start is start and link.outage_at < self._began_at:
            state |= await link.ask("move", claim=self._claim(), kind="confirm")
        if self._start is start:  # Or else it has been reset meanwhile.
            self._take(state)
        return state

    def _take(self, state: Mapping[str, Any]) -> None:
        if state["done"] and self._is_open:
            self._is_open, self.done = False, True
            self.reward, self.reason, self.info = state["reward"], state["reason"], state["info"]

    async def _lose(self, error: InfraError) -> None:
        if self._is_open:
            log.warning("a sample of %s is Unscored: %s", self._start["task"], error)
            await self._drop(error)

    async def _drop(self, reason: object) -> None:
        if self._is_open:
            self._take(_unscored(reason))
            await self._gym._link.tell("drop", claim=self._claim())

    def _claim(self) -> dict[str, Any]:
        """Names the next move. The host tells copies of an environment apart by these names."""
        copy_name, last_move = f"{self._copy_name}-{os.getpid()}:", self._last_move
        if not last_move.startswith(copy_name):
            self._title = last_move
        self._move_count += 1
        self._last_move = move = f"{copy_name}{self._move_count}"
        return {"episode": self.episode, "title": self._title, "move": move}

    def _twin(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(
            vars(self), messages=list(self.messages), _copy_name=_new_name(), _sole_owner_at=None
        )
        return twin

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if self._sole_owner_at == wire.fork_count:
            with suppress(Exception):  # The interpreter may be half gone.
                self.close()

    def __getstate__(self) -> dict[str, Any]:
        self._sole_owner_at = None
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _copy_name=_new_name())

    def __copy__(self) -> Self:
        if self._is_open:
            raise InputError("a copy would share this episode and its reward: use fork or gym.group")
        return self._twin()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self.__copy__()
        vars(twin).update(copy.deepcopy(vars(twin), memo))
        return twin


def _new_name() -> str:
    return secrets.token_hex(6)


def _unscored(reason: object) -> dict[str, Any]:
    return {"done": True, "reward": None, "reason": str(reason), "info": {}}
