"""The list of episodes, and one episode with its steps and the chat that `taskbay run` kept with it."""

from typing import get_args

from anyio import to_thread
from pydantic import BaseModel, JsonValue, ValidationError
from starlette.responses import PlainTextResponse, Response

from taskbay.bay import Bay
from taskbay.catalog.previews import image_type
from taskbay.episodes.views import Status
from taskbay.model import InputError, NotFoundError, TaskbayError, as_text, explain, printable, suggest
from taskbay.runs.reports.exports import PATCH
from taskbay.runs.reports.transcripts import TRANSCRIPT
from taskbay.surfaces.explorer.pages import Address, Page, download
from taskbay.surfaces.explorer.wording import plain

_EPISODES = 50
_STEPS = 100
_PATCH_BYTES = 300_000
_MESSAGES = 100


async def listing(bay: Bay, here: Address) -> Page:
    wanted = {name: here.query.get(name) or None for name in ("task", "status", "run")}
    statuses = get_args(Status)
    if (status := wanted["status"]) and status not in statuses:
        raise InputError(f"no status {status!r}. {suggest(status, statuses)}")
    page = await bay.list_episodes(wanted["task"], status, wanted["run"], _EPISODES, here.offset)
    pager = here.pager(page.episodes, page.total, _EPISODES)
    return Page("episodes", episodes=page.episodes, wanted=wanted, statuses=statuses, pager=pager)


async def episode(bay: Bay, here: Address) -> Page:
    detail = await bay.get_episode(here.required("id"), 0, here.offset, _STEPS)
    patch = await bay.read_episode_file(detail.episode, PATCH) if PATCH in detail.files else None
    try:
        title = (await bay.get_task(detail.task)).title
    except TaskbayError:  # The store is shared with servers of other task sets.
        title = None
    # A call that is still running is counted but not yet stored, so only a full page can have a next one.
    total = here.offset + len(detail.steps) if 0 < len(detail.steps) < _STEPS else detail.step_count
    context = {
        "episode": detail,
        "title": title,
        "patch": None if patch is None else as_text(patch[:_PATCH_BYTES]),
        "images": [
            name for name in detail.files if image_type(await bay.read_episode_file(detail.episode, name))
        ],
        "patch_is_cut": len(patch or b"") > _PATCH_BYTES,
        "pager": here.pager(detail.steps, total, _STEPS),
    }
    return Page("episode", **context)


async def whole_step(bay: Bay, here: Address) -> Response:
    """A step that is too long for the transcript, as plain text."""
    for step in (await bay.get_episode(here.required("id"), 0, here.offset, 1)).steps:
        parts = [*step.arguments.items(), ("result", step.result)]
        text = "\n\n".join(f"== {name} ==\n{plain(part)}" for name, part in parts)
        return PlainTextResponse(printable(text))
    raise NotFoundError("this episode has no such step")


async def raw_file(bay: Bay, here: Address) -> Response:
    name = here.required("name")
    return download(name, await bay.read_episode_file(here.required("id"), name))


class _Function(BaseModel):
    name: str
    arguments: JsonValue = ""


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    role: str
    content: JsonValue = None
    reasoning: JsonValue = None
    reasoning_content: JsonValue = None
    tool_calls: list[_Call] | None = None


class _Chat(BaseModel):
    messages: list[_Message]


async def messages(bay: Bay, here: Address) -> Page:
    episode = here.required("id")
    data = await bay.read_episode_file(episode, TRANSCRIPT)
    try:
        chat = (await to_thread.run_sync(_Chat.model_validate_json, data)).messages
    except ValidationError as error:
        raise InputError(f"this episode's {TRANSCRIPT} is not a chat: {explain(error)}") from error
    shown = chat[here.offset : here.offset + _MESSAGES]
    pager = here.pager(shown, len(chat), _MESSAGES)
    return Page("messages", episode=episode, messages=shown, pager=pager)
