"""`Gym`: tasks and environments for a trainer, from a helper process or from a server."""

import base64
import json
import logging
import os
import pickle
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self, TypeVar, cast, get_type_hints

from taskbay.model import InfraError, InputError, TaskbayError
from taskbay.training import remote, service, wire
from taskbay.training.base_env import PAUSE_MINUTES, Env
from taskbay.training.envs import Step, TextEnv, ToolEnv
from taskbay.training.wire import Link, TooLargeError, blocking

if TYPE_CHECKING:
    from taskbay.bay import Bay

__all__ = ["Gym", "Step", "TextEnv", "ToolEnv"]

log = logging.getLogger(__name__)

P = ParamSpec("P")
ResultT = TypeVar("ResultT")
EnvT = TypeVar("EnvT", bound=Env)
_MOST_STARTS_AT_ONCE = 64
_MOST_RETRY_SECONDS = 1500  # A server refuses a request that is much older.
_LIMITS = ("max_env_steps", "max_steps", "auto_submit", "timeout_minutes", "system_prompt")


class Gym(AbstractContextManager["Gym"]):
    """Takes the arguments of `Bay.open`. Threads may share one, and it can be forked or pickled.

    The task sets are opened once, in a helper process that all equal gyms of a process and its forks share.
    """

    def __init__(self, *sources: str | Path, **settings: Any) -> None:
        if not find_spec("taskbay.bay"):
            raise InputError(
                "only taskbay-client is installed, which serves no tasks. Install taskbay in its place, or "
                "run `taskbay serve SOURCE --http PORT` elsewhere and use Gym.connect(url, token)"
            )
        from taskbay.catalog.config import home_folder

        home = home_folder(settings.pop("home", None))
        given = {name: value for name, value in settings.items() if value not in (None, {})}
        fields = {**given, "sources": sources, "home": home, "folder": os.getcwd()}
        opening = json.dumps(fields, sort_keys=True, default=os.fspath).encode()
        service.connect(opening)
        self._use(service.LocalLink(opening))

    @classmethod
    def connect(cls, url: str, token: str | None = None, *, retry_seconds: float = 120) -> Self:
        """A gym on `taskbay serve --http`, given its /mcp URL and the operator's token (or TASKBAY_TOKEN).

        Calls wait for a server that cannot be reached. After `retry_seconds` their samples are Unscored.
        """
        if not 0 <= retry_seconds <= _MOST_RETRY_SECONDS:
            raise InputError(f"retry_seconds must be from 0 to {_MOST_RETRY_SECONDS}")
        token = os.environ.get("TASKBAY_TOKEN") if token is None else token
        link = remote.RemoteLink(url, token, retry_seconds)
        blocking(link.greet)()
        gym = cls.__new__(cls)
        gym._use(link)
        return gym

    def _use(self, link: Link) -> None:
        self._link = link
        self._name = secrets.token_hex(8)
        """Its copies have it too. The host knows a gym's episodes by it."""
        self._checked_terms: deque[bytes] = deque(maxlen=16)
        self._maker: int | None = os.getpid()

    def call(
        self, verb: Callable[Concatenate["Bay", P], Awaitable[ResultT]], /, *args: P.args, **kwargs: P.kwargs
    ) -> ResultT:
        """Any verb of `Bay`, as in `gym.call(Bay.get_task, ref)`.

        A server offers those that look up, play and list. It also takes a verb's name, and then gives JSON.
        """
        ask = blocking(self._link.ask)
        if isinstance(verb, str):
            return ask("call_verb", name=verb, args=args, kwargs=kwargs)
        if isinstance(self._link, service.LocalLink):
            call = base64.b64encode(pickle.dumps((verb, args, kwargs))).decode()
            result = pickle.loads(base64.b64decode(ask("call_pickled", call=call)))
            if isinstance(result, TaskbayError):
                raise result
            return cast(ResultT, result)
        from pydantic import TypeAdapter

        name = getattr(verb, "__qualname__", repr(verb)).removeprefix("Bay.")
        result = ask("call_verb", name=name, args=args, kwargs=kwargs)
        return cast(ResultT, TypeAdapter(get_type_hints(verb)["return"]).validate_python(result))

    def tasks(self, query: str = "", **filters: str) -> list[str]:
        """Refs, in source order unless there is a query."""
        wanted = {facet: [value] for facet, value in filters.items()}
        return list(blocking(self._link.ask)("tasks", query=query, filters=wanted))

    def choose(self, **choice: Any) -> list[str]:
        """Refs, chosen as `taskbay run` chooses them. The arguments are the fields of `Choice`."""
        return list(blocking(self._link.ask)("choose", choice=choice))

    def rows(self, *, protocol: Literal["tools", "text"] = "tools", **fields: Any) -> list[dict[str, Any]]:
        """A dataset with no answers in it: each task's `ref`, first `messages`, `tools` and `facets`.

        It takes the arguments of `choose`, and an environment's limits and `system_prompt`.
        No episode starts, so tools that only a running sandbox can list are missing.
        A task that no machine can run has no row.
        """
        settings = {name: fields.pop(name) for name in _LIMITS if name in fields}
        terms = {"protocol": protocol, "settings": settings}
        return list(blocking(self._link.ask)("rows", choice=fields, terms=terms))

    def env(self, **limits: Any) -> TextEnv:
        """`limits` are `max_env_steps`, `auto_submit` and `timeout_minutes`, over the task's own.

        It also takes `system_prompt`, `queue_seconds`, and the labels `run` and `step`.
        """
        return TextEnv(self, **limits)

    def tool_env(self, **limits: Any) -> ToolEnv:
        """As `env`, for a model that calls tools."""
        return ToolEnv(self, **limits)

    def group(self, task: str, size: int, **limits: Any) -> list[TextEnv]:
        """So many separate episodes of one task, started together and ready for `step`."""
        return _started([self.env(**limits) for _ in range(size)], task)

    def tool_group(self, task: str, size: int, **limits: Any) -> list[ToolEnv]:
        """As `group`, for a model that calls tools."""
        return _started([self.tool_env(**limits) for _ in range(size)], task)

    async def ascore(
        self, task: str, response: str, *, run: str | None = None, step: int | None = None
    ) -> float | None:
        """The reward of a model's whole response to a task that needs no work in a sandbox, or None."""
        return await self._score(task, response, run=run, step=step, is_source_named=True)

    score = blocking(ascore)

    async def _score(self, task: str, response: str, **details: Any) -> float | None:
        if not isinstance(response, str):
            raise InputError(f"a response must be text, not {type(response).__name__}")
        try:
            try:
                reward = await self._link.ask("score", task=str(task), response=response, **details)
            except TooLargeError:
                reward = await self._link.ask("score", task=str(task), response=None, **details)
        except InfraError as error:
            log.warning("a sample of %s is Unscored: %s", task, error)
            return None
        return cast(float | None, reward)

    async def apause(self, minutes: float = PAUSE_MINUTES) -> None:
        """Stops the time limits and idle expiry of this gym's episodes, also of those that start meanwhile.

        They go on at `resume`, or after `minutes`, so that a trainer that has died holds nothing for ever.
        """
        await self._pause(None, minutes)

    pause = blocking(apause)

    async def aresume(self) -> None:
        """Ends a `pause`."""
        await self.apause(0)

    resume = blocking(aresume)

    @contextmanager
    def paused(self, minutes: float = PAUSE_MINUTES) -> Iterator[None]:
        """`pause` and `resume` around a block, such as an update of the weights."""
        self.pause(minutes)
        try:
            yield
        finally:
            self.resume()

    async def _pause(self, episode: str | None, minutes: float) -> None:
        try:
            await self._link.ask("pause", gym=self._name, episode=episode, minutes=minutes)
        except InfraError as error:
            log.warning("the clocks could not be %s: %s", "paused" if minutes else "resumed", error)

    def _check(self, terms: dict[str, Any]) -> None:
        """So that a bad limit is told where it was given. A batch's environments cost one request."""
        if (
            encoded := wire.encode({**terms, "step": type(terms["step"]).__name__})
        ) not in self._checked_terms:
            with suppress(InfraError):
                blocking(self._link.ask)("check", terms=terms)
            self._checked_terms.append(encoded)

    def close(self) -> None:
        """Ends the open episodes, and the helper process if there is one. A copy leaves a server's alone."""
        if isinstance(self._link, remote.RemoteLink) and self._maker == os.getpid():
            blocking(self._link.tell)("drop_all", gym=self._name)
            self._name = secrets.token_hex(8)  # If that arrives late, it must spare later episodes.
        self._link.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maker": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _started(envs: list[EnvT], task: str) -> list[EnvT]:
    with ExitStack() as on_failure, ThreadPoolExecutor(_MOST_STARTS_AT_ONCE) as pool:
        for env in envs:
            on_failure.enter_context(env)
        list(pool.map(lambda env: env.reset(task), envs))
        on_failure.pop_all()
    return envs
