"""An episode's model calls, as the conversations that they were part of."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from anyio import to_thread
from starlette.responses import PlainTextResponse, Response

from taskbay.bay import Bay
from taskbay.llm.recording import TRANSCRIPT, Json, ModelCall
from taskbay.model import InputError, NotFoundError, printable
from taskbay.runs.reports.conversations import Conversation, conversations, text_of
from taskbay.surfaces.explorer import episode_facts
from taskbay.surfaces.explorer.pages import Address, Page
from taskbay.surfaces.explorer.wording import plain

MESSAGES = 100


@dataclass(frozen=True)
class Message:
    place: int
    role: str
    reasoning: str
    text: str
    tool_calls: list[tuple[str, str]]
    """Names and arguments."""
    facts: Json | None
    """Of the call that it was the reply to."""


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    calls: int

    @property
    def opening(self) -> str:
        return next((message.text for message in self.messages if message.role == "user"), "")


@dataclass(frozen=True)
class Recorded:
    chats: list[Chat]
    """The main one first."""
    failures: list[ModelCall]


async def read(bay: Bay, episode: str) -> Recorded:
    try:
        recorded = await bay.model_calls(episode)
        chats = await to_thread.run_sync(lambda: list(map(_chat, conversations(recorded))))
    except (ValueError, LookupError, TypeError, AttributeError) as error:  # Any harness may write this file.
        raise InputError(f"this episode's {TRANSCRIPT} is not a record of model calls") from error
    return Recorded(chats, [call for call in recorded.calls if call.reply is None])


async def page(bay: Bay, here: Address) -> Page:
    view = await bay.view_episode(here.required("id"))
    recorded = await read(bay, view.episode)
    number, messages = _asked_chat(recorded, here)
    shown, pager = here.page_of(messages, MESSAGES)
    title = await episode_facts.title(bay, view.episode, view.task)
    return Page(
        "messages", episode=view, title=title, recorded=recorded, number=number, messages=shown, pager=pager
    )


async def whole_message(bay: Bay, here: Address) -> Response:
    """One that is too long for the page, as plain text."""
    _, messages = _asked_chat(await read(bay, here.required("id")), here)
    for message in messages[here.offset : here.offset + 1]:
        parts = [("reasoning", message.reasoning), (message.role, message.text), *message.tool_calls]
        return PlainTextResponse(
            printable("\n\n".join(f"== {name} ==\n{text}" for name, text in parts if text))
        )
    raise NotFoundError("this conversation has no such message")


def _asked_chat(recorded: Recorded, here: Address) -> tuple[int, Sequence[Message]]:
    number = here.number("conversation", int) or 0
    if number and not 0 < number < len(recorded.chats):
        raise NotFoundError("this episode has no such conversation")
    return number, recorded.chats[number].messages if recorded.chats else []


def _chat(conversation: Conversation) -> Chat:
    messages = []
    for place, message in enumerate(conversation.messages):
        functions = [call.get("function", {}) for call in message.get("tool_calls") or ()]
        call = conversation.calls.get(place)
        messages.append(
            Message(
                place=place,
                role=str(message.get("role")),
                reasoning=text_of(message.get("reasoning_content") or message.get("reasoning")),
                text=text_of(message.get("content")),
                tool_calls=[
                    (str(each.get("name")), _arguments(each.get("arguments", ""))) for each in functions
                ],
                facts=dict(call.facts) if call else None,
            )
        )
    return Chat(messages, len(conversation.calls))


def _arguments(written: Any) -> str:
    """A line or a block for each, so that a command reads as it would be typed."""
    with suppress(ValueError, TypeError, RecursionError):
        written = json.loads(written)
    if not isinstance(written, dict):
        return plain(written)
    texts = {name: plain(value) for name, value in written.items()}
    return "\n".join(
        f"{name}:\n{text}" if "\n" in text else f"{name}: {text}" for name, text in texts.items()
    )
