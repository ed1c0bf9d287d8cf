"""One episode with its steps, log and files, and two of them side by side."""

from contextlib import suppress
from dataclasses import dataclass

from starlette.responses import PlainTextResponse, Response

from taskbay.bay import Bay
from taskbay.catalog.previews import image_type
from taskbay.episodes.listings import Listing
from taskbay.episodes.views import EpisodeDetail, EpisodeSummary
from taskbay.llm.recording import TRANSCRIPT
from taskbay.model import InputError, NotFoundError, TaskbayError, as_text, printable
from taskbay.runs.reports.exports import PATCH
from taskbay.runs.rollouts.program import LOG
from taskbay.surfaces.explorer import episode_facts, model_calls
from taskbay.surfaces.explorer.pages import Address, Page, Pager, download
from taskbay.surfaces.explorer.wording import plain

_STEPS = 100
_PATCH_BYTES = 300_000
_LOG_BYTES = 50_000
_FILES_LOOKED_AT = 50
_RELATIVES = 64


@dataclass
class Work:
    """What was done in an episode."""

    episode: EpisodeDetail
    title: str | None
    pager: Pager
    images: list[str]
    patch: str | None = None
    patch_is_cut: bool = False
    log: str | None = None
    log_is_cut: bool = False
    chat: model_calls.Chat | None = None
    """Of an agent that works inside the sandbox, and so calls none of our tools."""


async def episode(bay: Bay, here: Address) -> Page:
    work = await _work(bay, here.required("id"), here.offset)
    detail = work.episode
    forks = await bay.list_episodes(
        limit=_RELATIVES, listing=Listing(parent=detail.episode, descending=False)
    )
    source = None if work.title is not None else (await bay.episode_origin(detail.episode)).source
    return Page("episode", work=work, forks=forks, samples=await _samples(bay, detail), source=source)


async def side_by_side(bay: Bay, here: Address) -> Page:
    return Page("pair", works=[await _work(bay, here.required(side), 0) for side in ("first", "second")])


async def _work(bay: Bay, episode: str, offset: int) -> Work:
    detail = await bay.get_episode(episode, 0, offset, _STEPS)
    # A call that is still running is counted but not yet stored, so only a full page can have a next one.
    total = offset + len(detail.steps) if 0 < len(detail.steps) < _STEPS else detail.step_count
    others = [name for name in detail.files if name not in (PATCH, LOG, TRANSCRIPT)][:_FILES_LOOKED_AT]
    work = Work(
        episode=detail,
        title=await episode_facts.title(bay, episode, detail.task),
        pager=Pager(offset, len(detail.steps), total, _STEPS),
        images=[name for name in others if image_type(await bay.read_episode_file(episode, name))],
    )
    if PATCH in detail.files:
        patch = await bay.read_episode_file(episode, PATCH)
        work.patch, work.patch_is_cut = as_text(patch[:_PATCH_BYTES]), len(patch) > _PATCH_BYTES
    if LOG in detail.files:
        log = await bay.read_episode_file(episode, LOG)
        work.log, work.log_is_cut = as_text(log[-_LOG_BYTES:]), len(log) > _LOG_BYTES
    if not offset and all(step.tool == "submit" and not step.is_error for step in detail.steps):
        with suppress(InputError):  # The page of its model calls says what is wrong with them.
            work.chat = next(iter((await model_calls.read(bay, episode)).chats), None)
    return work


async def _samples(bay: Bay, episode: EpisodeDetail) -> list[EpisodeSummary]:
    """The attempts that stand for its task in its run."""
    if episode.run is None or episode.sample is None:
        return []
    try:
        page = await bay.list_episodes(
            episode.task, None, episode.run, _RELATIVES, 0, Listing(replaced=False)
        )
    except TaskbayError:  # Its task set cannot be read at the moment.
        return []
    return [other for other in page.episodes if other.task == episode.task and other.sample is not None]


async def whole_step(bay: Bay, here: Address) -> Response:
    """A step that is too long for the transcript, as plain text."""
    for step in (await bay.get_episode(here.required("id"), 0, here.offset, 1)).steps:
        parts = [*step.arguments.items(), ("result", step.result)]
        text = "\n\n".join(f"== {name} ==\n{plain(part)}" for name, part in parts)
        return PlainTextResponse(printable(text))
    raise NotFoundError("this episode has no such step")


async def whole_log(bay: Bay, here: Address) -> Response:
    return PlainTextResponse(as_text(await bay.read_episode_file(here.required("id"), LOG)))


async def raw_file(bay: Bay, here: Address) -> Response:
    name = here.required("name")
    return download(name, await bay.read_episode_file(here.required("id"), name))
