"""The operator's own tools, each a function whose parameters and docstring are what a client sees."""

import base64
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar
from urllib.parse import quote

import anyio
import mcp_types as types
from pydantic import BaseModel, BeforeValidator, Field, SerializeAsAny, create_model
from pydantic_core import to_json

from taskbay.bay import Bay
from taskbay.catalog import views
from taskbay.catalog.previews import file_image_type
from taskbay.catalog.search import FACET_VALUES
from taskbay.catalog.tables import DEFAULT_ROWS
from taskbay.episodes.arguments import Arguments
from taskbay.episodes.tools import Text
from taskbay.episodes.views import EpisodeDetail, EpisodePage, EpisodeView, Status, Step
from taskbay.model import Frozen, InputError, Opening, clip
from taskbay.surfaces.toolbox import Reply, structured_result, text_result
from taskbay_tools import tokens

if TYPE_CHECKING:
    from taskbay.runs.rollouts.gateways import Gateways

ModelT = TypeVar("ModelT", bound=BaseModel)
_Function = Callable[..., Awaitable[Reply]]
_MOST_LISTED = 200
# More would not fit one result.
_MOST_FORKS = 64
_STEP_BYTES = 4000
_MAX_IMAGE_BYTES = 3 * 2**20


def _without_nulls(given: object) -> object:
    if not isinstance(given, dict):
        return given
    return {facet: wanted for facet, wanted in given.items() if wanted is not None}


# SQL task ids, cursors and some facet values look like numbers, and clients send them as such.
Name = Annotated[str, Field(coerce_numbers_to_str=True)]
Ref = Annotated[Name, Field(description="A ref, NAME/ID.")]
Folder = Annotated[Name, Field(description="A folder in the workspace.")]
Filters = Annotated[
    dict[Name, Name | list[Name]],
    BeforeValidator(_without_nulls),
    Field(default={}, description="Facet name to a value or a list of values."),
]
GatewayWish = Annotated[
    bool | dict[str, Any],
    Field(description="Record the agent's model at gateway_url: true, or settings such as temperature."),
]
Count = Annotated[int, Field(ge=0)]
Seconds = Annotated[float, Field(ge=0)]


def _result(name: str, *told: str, **own: Any) -> type[BaseModel]:
    """A result that has some fields of an episode, and some of its own."""
    fields: dict[str, Any] = {field: EpisodeDetail.model_fields[field].annotation for field in told}
    return create_model(name, __base__=Frozen, **fields, **own)


_OUTCOME = ("episode", "status", "reward", "reason", "info")
_START = ("episode", "task", "status", "reason", *Opening.model_fields)
_HISTORY = ("task", "parent", "systems", "answer", "files", "step_count", "steps")
_OPTIONAL_TEXT = (str | None, None)
EpisodeOutcome = _result("EpisodeOutcome", *_OUTCOME)
_GATEWAY: dict[str, Any] = {"gateway_url": _OPTIONAL_TEXT, "gateway_key": _OPTIONAL_TEXT}
Started = _result("Started", *_START, agent_url=_OPTIONAL_TEXT, agent_token=_OPTIONAL_TEXT, **_GATEWAY)
# These two have a prompt only while there is work to do.
Submitted = _result("Submitted", *_OUTCOME, prompt=_OPTIONAL_TEXT)
Transcript = _result("Transcript", *_OUTCOME, *_HISTORY, prompt=_OPTIONAL_TEXT, next_offset=int | None)
ServedTranscript = create_model(
    "ServedTranscript", __base__=Transcript, agent_url=str, agent_token=str, **_GATEWAY
)
Forked = _result("Forked", episodes=list[SerializeAsAny[BaseModel]])


@dataclass(frozen=True)
class Call:
    """What a tool is given besides its arguments."""

    bay: Bay
    deadline: float
    agent_access: Callable[[str], Mapping[str, str]]
    gateways: "Gateways | None"

    def patience(self, asked: float | None = None) -> float:
        left = max(0, self.deadline - anyio.current_time())
        return left if asked is None else min(asked, left)


@dataclass(frozen=True)
class Tool:
    run: _Function
    arguments: type[Arguments]
    result: type[BaseModel] | None
    read_only: bool


TOOLS: dict[str, Tool] = {}


def _tool(result: type[BaseModel] | None = None, *, read_only: bool = True) -> Callable[[_Function], None]:
    def register(run: _Function) -> None:
        fields: dict[str, Any] = {}
        for given in list(inspect.signature(run).parameters.values())[1:]:
            is_required = given.default is given.empty
            fields[given.name] = given.annotation if is_required else (given.annotation, given.default)
        arguments = create_model(run.__name__, __base__=Arguments, __doc__=run.__doc__, **fields)
        TOOLS[run.__name__] = Tool(run, arguments, result, read_only)

    return register


@_tool(views.Tasksets)
async def list_tasksets(call: Call) -> Reply:
    """Start here: the task sets being served, with their facets, reward design and rows that failed to
    load. Then use search_tasks."""
    return await _shrinking(FACET_VALUES, lambda most: call.bay.list_tasksets(facet_values=most))


@_tool(views.Hits)
async def search_tasks(
    call: Call,
    *,
    taskset: Name | None = None,
    filters: Filters,
    query: Name = "",
    limit: Count = 20,
    cursor: Name | None = None,
) -> Reply:
    """Find tasks that have every word of the query; with none, list them. Pass next_cursor as cursor for
    more, and a hit's ref to get_task or start_episode."""
    return await _shrinking(limit, lambda most: call.bay.search_tasks(query, taskset, filters, most, cursor))


@_tool(views.Card)
async def random_task(
    call: Call, *, taskset: Name | None = None, filters: Filters, seed: int | None = None
) -> Reply:
    """Pick one task at random. The same seed gives the same task."""
    return await call.bay.random_task(taskset, filters, seed)


@_tool(views.TaskView)
async def get_task(call: Call, task: Ref) -> Reply:
    """Read a task before working on it: brief, the agent's exact prompt, set-up, and whether it can run
    here. Then use get_grading or start_episode."""
    view = await call.bay.get_task(task)
    return structured_result(view, f"the whole is the resource {task_uri(view.ref)}")


@_tool()
async def get_grading(call: Call, task: Ref) -> Reply:
    """Read how a task's reward is decided. The answers are withheld."""
    remedy = f"the whole is the resource {task_uri(task)}/grading"
    return tokens.clip(await call.bay.get_grading(task), remedy)


@_tool(views.Files)
async def list_task_files(
    call: Call, task: Ref, path: Folder = "", offset: int = 0, limit: int = 200
) -> Reply:
    """List a task's workspace as the agent finds it, with no episode. Read one with read_task_file."""
    return await call.bay.list_task_files(task, path, offset, limit)


@_tool()
async def read_task_file(
    call: Call, task: Ref, path: Name, offset: int = 0, limit: int | None = None
) -> Reply:
    """Read a workspace file with no episode: text, a document's text, or an image. offset and limit
    count bytes, up to 50 KB a call."""
    text = await call.bay.read_task_file(task, path, offset, limit)
    if not text.startswith(f"[{path} is a binary file"):
        return text
    result = text_result(f"{text}\nIts bytes are the resource {file_uri(task, path)}")
    file = await call.bay.locate_task_file(task, path)
    if file.stat().st_size <= _MAX_IMAGE_BYTES and (kind := file_image_type(file)):
        data = await call.bay.read_task_bytes(task, path)
        result.content.append(types.ImageContent(data=base64.b64encode(data).decode(), mime_type=kind))
    return result


@_tool(views.Tables)
async def list_tables(
    call: Call, task: Ref, system: Name | None = None, limit: int = DEFAULT_ROWS, offset: int = 0
) -> Reply:
    """List the tables of a task's databases, with columns and row counts. Read one with read_table."""
    return await call.bay.list_tables(task, system, limit, offset)


@_tool(views.Rows)
async def read_table(
    call: Call, task: Ref, table: Name, system: Name | None = None, limit: int = DEFAULT_ROWS, offset: int = 0
) -> Reply:
    """Read up to 500 rows of a task's untouched table. For a query, use start_episode and run_sql."""
    return await call.bay.read_table(task, table, system, limit, offset)


@_tool(Started, read_only=False)
async def start_episode(
    call: Call,
    task: Ref,
    max_steps: int | None = None,
    timeout_minutes: float | None = None,
    auto_submit: bool | None = None,
    gateway: GatewayWish = False,
) -> Reply:
    """Begin an attempt at a task. Follow its prompt with its tools, then submit. If status is `starting`,
    wait with get_episode; if `unscored`, it could not start: read reason. A limit of 0 is none; with
    auto_submit, work is graded when a limit ends it."""
    settings = None
    if gateway is not False:
        if call.gateways is None:
            raise InputError(
                "this server has no model for a gateway: serve with --http, --model and --base-url"
            )
        settings = await call.gateways.settings_for(task, {} if gateway is True else gateway)
    view = await call.bay.start_episode(task, max_steps, timeout_minutes, auto_submit, wait_seconds=0)
    if call.gateways and settings:
        call.gateways.open(view.episode, settings.request_fields(0), settings.cap)
    view = await call.bay.view_episode(view.episode, call.patience())
    if view.is_over:  # It could not start, so there is nothing to work with.
        return episode_result(Started, view, prompt="", system_prompt=None, tools=(), systems=())
    return episode_result(Started, view, **call.agent_access(view.episode))


@_tool(Transcript)
async def get_episode(
    call: Call, episode: str, wait_seconds: Seconds | None = None, offset: Count = 0
) -> Reply:
    """An episode's status, reward and steps (from offset). wait_seconds, up to 45, waits for a start or
    a grade, or for a running episode to end. A null reward is no score, never a 0: read reason."""
    detail = await call.bay.get_episode(episode, call.patience(wait_seconds or 0), offset, _MOST_LISTED)
    remedy = _whole_episode(episode)

    async def transcript(most: int) -> BaseModel:
        return _transcript(detail, offset, most)

    return structured_result(await _shrinking(len(detail.steps), transcript), remedy)


@_tool(Forked, read_only=False)
async def fork_episode(
    call: Call, episode: str, count: Annotated[int, Field(ge=1, le=_MOST_FORKS)] = 1
) -> Reply:
    """Copy a running episode's files, steps and used limits into new episodes, each graded alone.
    Processes are not copied. If a status is `starting`, wait with get_episode."""
    forks = await call.bay.fork_episode(episode, count, wait_seconds=call.patience())
    if call.gateways:
        for fork in forks.episodes:
            call.gateways.fork(episode, fork.episode)
    access = {fork.episode: call.agent_access(fork.episode) for fork in forks.episodes}

    def transcripts(most: int, **given: Any) -> BaseModel:
        told = [_transcript(fork, 0, most, access[fork.episode], **given) for fork in forks.episodes]
        return Forked.model_construct(episodes=told)

    async def page(most: int) -> BaseModel:
        return transcripts(most)

    # Every fork must be named, so the history that they share gives way: get_episode has it.
    result = await _shrinking(len(forks.episodes[0].steps), page)
    if not tokens.fits(to_json(result)):
        result = transcripts(0)
    if not tokens.fits(to_json(result)):
        result = transcripts(0, prompt="[cut: get_episode has it]", systems=())
    return result


@_tool(EpisodeOutcome, read_only=False)
async def end_episode(call: Call, episode: str, wait_seconds: Seconds | None = None) -> Reply:
    """Give an episode up and free its sandbox. To get a reward, use submit instead."""
    view = await call.bay.end_episode(episode, wait_seconds=call.patience(wait_seconds))
    return episode_result(EpisodeOutcome, view)


@_tool(EpisodeOutcome, read_only=False)
async def regrade(call: Call, episode: str, wait_seconds: Seconds | None = None) -> Reply:
    """Grade an `unscored` episode's stored submission again, once the cause is fixed. A score is final."""
    view = await call.bay.regrade(episode, wait_seconds=call.patience(wait_seconds))
    return episode_result(EpisodeOutcome, view)


@_tool(EpisodePage)
async def list_episodes(
    call: Call,
    task: Name | None = None,
    status: Status | None = None,
    run: Name | None = None,
    limit: Count = 50,
    offset: Count = 0,
) -> Reply:
    """List episodes, newest first, to find one or compare rewards. get_episode shows its steps."""
    return await _shrinking(limit, lambda most: call.bay.list_episodes(task, status, run, most, offset))


@_tool(EpisodeOutcome, read_only=False)
async def grade(call: Call, task: Name, answer: Text) -> Reply:
    """Grade a query, a text or a patch in one call, with no episode to start. If status is `grading`,
    wait with get_episode."""
    view = await call.bay.grade(task, answer, wait_seconds=0)
    return episode_result(EpisodeOutcome, await call.bay.view_episode(view.episode, call.patience()))


def episode_result(model: type[BaseModel], view: EpisodeView, **given: Any) -> Reply:
    return structured_result(_excerpt(model, view, **given), _whole_episode(view.episode))


async def _shrinking(limit: int, page: Callable[[int], Awaitable[ModelT]]) -> ModelT:
    """The longest page that fits a result, so that its cursor stays true."""
    limit = min(limit, _MOST_LISTED)
    found = await page(limit)
    while not tokens.fits(to_json(found)) and limit > 1:
        limit = limit * 2 // 3
        found = await page(limit)
    return found


def _excerpt(model: type[ModelT], view: EpisodeView, **given: Any) -> ModelT:
    shared = {name: value for name, value in vars(view).items() if name in model.model_fields}
    return model.model_construct(**shared | given)


def _transcript(
    detail: EpisodeDetail, offset: int, most: int, access: Mapping[str, str] | None = None, **given: Any
) -> BaseModel:
    """With the first `most` of the steps, which start at `offset`. `access` is an agent's way in."""
    remedy, is_running = _whole_episode(detail.episode), detail.status == "running"
    is_last = len(detail.steps) <= most and len(detail.steps) < _MOST_LISTED
    fields = {
        "prompt": detail.prompt if is_running else None,
        "systems": detail.systems if is_running else (),
        "answer": detail.answer and clip(detail.answer, 4 * _STEP_BYTES, remedy),
        "steps": [_abridged(step, remedy) for step in detail.steps[:most]],
        "next_offset": None if is_last else offset + most,
    }
    return _excerpt(ServedTranscript if access else Transcript, detail, **(fields | given), **(access or {}))


def _abridged(step: Step, remedy: str) -> Step:
    arguments = {
        name: clip(value, _STEP_BYTES, remedy) if isinstance(value, str) else value
        for name, value in step.arguments.items()
    }
    return step.model_copy(update={"arguments": arguments, "result": clip(step.result, _STEP_BYTES, remedy)})


def task_uri(task: str) -> str:
    return f"taskbay://tasks/{quote(task, safe='')}"


def file_uri(task: str, path: str) -> str:
    return f"{task_uri(task)}/files/{quote(path)}"


def _whole_episode(episode: str) -> str:
    return f"the whole is the resource taskbay://episodes/{episode}"
