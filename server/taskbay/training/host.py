"""What a `Gym` asks of a `Bay`, as JSON in and JSON out. The helper process and the server both have one."""

import logging
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from pydantic import ValidationError, validate_call
from pydantic_core import to_jsonable_python

from taskbay import model
from taskbay.bay import Bay
from taskbay.episodes.tools import MAX_TEXT_CHARACTERS
from taskbay.model import InputError, JsonObject, TaskbayError, describe, explain, suggest
from taskbay.runs.rollouts.text import final_answer
from taskbay.runs.selection import Choice, choose_tasks
from taskbay.training import wire
from taskbay.training.plays import Plays, Terms, opening_of

log = logging.getLogger(__name__)

REMOTE_VERBS = (
    *("list_tasksets", "search_tasks", "all_tasks", "random_task", "task_ref", "get_task", "get_grading"),
    *("list_task_files", "read_task_file", "list_tables", "read_table"),
    *("start_episode", "call", "call_tool", "submit", "grade", "regrade", "fork_episode"),
    *("end_episode", "expire_episode", "fail_episode"),
    *("view_episode", "get_episode", "list_episodes", "list_runs"),
)
"""The verbs of `Bay` that tell no more than the operator's tools do, and name no file of the server's."""


class Host:
    def __init__(self, bay: Bay, *, is_remote: bool) -> None:
        self._bay = bay
        self._plays = plays = Plays(bay, is_remote)
        own: list[Callable[..., Awaitable[Any]]] = [self.check, self.tasks, self.choose, self.rows]
        own += [self.score, self.call_verb, plays.reset, plays.move, plays.drop, plays.drop_all, plays.pause]
        self.verbs = {verb.__name__: _checked(verb) for verb in own}
        self._bay_verb = cache(lambda name: _checked(getattr(bay, name)))

    async def answer(self, verb: str, arguments: dict[str, Any]) -> bytes:
        try:
            if verb not in self.verbs:
                raise InputError(f"this server has no verb {verb[:100]!r}: give both ends the same release")
            return wire.encode({"result": await self.verbs[verb](**arguments)})
        except Exception as error:
            return self.error_reply(error)

    @staticmethod
    def error_reply(error: Exception) -> bytes:
        """It goes by the nearest of its classes that every client has."""
        kinds = type(error).__mro__ if isinstance(error, TaskbayError) else (model.InfraError,)
        kind = next(kind for kind in kinds if kind.__module__ == model.__name__)
        return wire.encode({"error": kind.__name__, "message": describe(error)})

    def pending_reply(self) -> bytes:
        return wire.encode({"pending": self._plays.notice()})

    async def check(self, terms: Terms | None = None) -> None:
        """Raises if an environment could not be reset with these."""
        if terms:
            terms.flags()

    async def tasks(self, query: str, filters: dict[str, list[str]]) -> list[str]:
        return [card.ref for card in await self._bay.all_tasks(query, filters=filters)]

    async def choose(self, choice: dict[str, Any]) -> list[str]:
        return await choose_tasks(self._bay, Choice.parse(choice))

    async def rows(self, choice: dict[str, Any], terms: Terms) -> list[JsonObject]:
        rows: list[JsonObject] = []
        flags, left_out = terms.flags(), []
        for task in await self._bay.whole_tasks(await self.choose(choice)):
            if task.unrunnable:
                left_out.append(f"{task.ref}: {task.unrunnable}")
                continue
            settings = flags.for_task(task, terms.protocol, default_minutes=0)
            if settings.system_prompt is not None:
                task = task.model_copy(update={"system_prompt": settings.system_prompt})
            opening = opening_of(self._bay, task.ref, task, terms.protocol, settings)
            facets: JsonObject = {name: list(values) for name, values in task.facets.items()}
            rows.append({"ref": task.ref, **opening, "facets": facets})
        if left_out:
            log.warning("%d tasks cannot run and have no row, such as %s", len(left_out), left_out[0])
        return rows

    async def score(
        self, task: str, response: str | None, run: str | None, step: int | None, is_source_named: bool
    ) -> float | None:
        """`response` is None if it was too large to send."""
        bay = self._bay
        ref = await bay.task_ref(task)
        if bay.is_demo and not is_source_named and task != ref:
            raise InputError("compute_score needs `source`, or a taskbay.toml that names the task sets")
        # What no submit would take is the policy's failure, and must not end the training with an error.
        if response is None:
            return 0.0
        answer = final_answer(response, is_query="run_sql" in bay.indexed_task(ref).tools)
        if len(answer) > MAX_TEXT_CHARACTERS:
            return 0.0
        view = await bay.grade(task, answer, run=run)
        if step is not None:
            await bay.annotate_episode(view.episode, {"step": step})
        return view.reward

    async def call_verb(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name not in REMOTE_VERBS:
            raise InputError(f"a server does not offer the verb {name!r}. {suggest(name, REMOTE_VERBS)}")
        return to_jsonable_python(await self._bay_verb(name)(*args, **kwargs))


def _checked(verb: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Its arguments are checked against its annotations."""
    validated = validate_call(config={"defer_build": True})(verb)

    async def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return await validated(*args, **kwargs)
        except ValidationError as error:
            if not error.title.endswith(verb.__name__):  # From deeper down, so it may quote a `Key`.
                raise
            raise InputError(f"bad argument {explain(error)}") from None

    return call
