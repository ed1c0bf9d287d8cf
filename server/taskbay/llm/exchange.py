"""One answer of an endpoint, read as it comes: its bytes or chat chunks, and then a reply or a fault."""

import json
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from taskbay.llm import Json
from taskbay.llm.apis import Dialect, chat, chunk_of, text_of
from taskbay.llm.faults import BROKEN_OFF, Answer, CallError, TryAgainError, broken_off
from taskbay.llm.replies import Reply, load_json, read_reply

if TYPE_CHECKING:
    from taskbay.llm.connection import Response

MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)
"""What reading JSON of the wrong shape raises."""
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_PIECES = ("content", "reasoning_content", "reasoning")


class Piece(NamedTuple):
    data: bytes
    """A whole event or body, as the endpoint sent it."""
    chunk: Json | None = None


class Exchange:
    def __init__(
        self,
        response: "Response",
        dialect: Dialect,
        turn: int,
        fault_of: Callable[[Answer], CallError],
        finish: Callable[[Reply], Awaitable[None]],
    ) -> None:
        self.status, self.headers, self.is_stream = response.status, response.headers, response.is_stream
        self.reply: Reply
        """Is there once `is_over`."""
        self.is_over = False
        self._response, self._dialect, self._turn = response, dialect, turn
        self._fault_of, self._finish = fault_of, finish
        self._pieces = self._read()
        self._ahead: list[Piece] = []
        self._has_begun = False

    async def begin(self, until: Callable[[Piece], object]) -> None:
        """Reads ahead to the first piece that meets `until`, so that a fault before it can be retried."""
        async for piece in self._pieces:
            self._ahead.append(piece)
            if until(piece):
                break
        self._has_begun = True

    async def events(self) -> AsyncIterator[bytes]:
        """The body unchanged, event by event if it is a stream. An error event comes before its fault."""
        async for piece in self._all():
            yield piece.data

    async def chunks(self) -> AsyncIterator[Json]:
        """The last have the finish reason and usage. Only `reply` mends missing or repeated call ids."""
        if self._dialect is chat and self._response.is_stream:
            async for piece in self._all():
                # The finish reason of a reply that is broken off must not pass for a proper end.
                if piece.chunk and not _is_broken_off(piece.chunk):
                    yield piece.chunk
            return
        sent = chat.Events()
        head = {"id": f"chatcmpl-{time.time_ns():x}", "created": int(time.time())}
        role = {"role": "assistant"}
        async for piece in self._all():
            if piece.chunk:
                piece.chunk["choices"][0]["delta"] |= role
                role = {}
                sent.feed(piece.chunk)
                yield head | piece.chunk
        yield head | _closing_chunk(self.reply, sent.message)

    async def _all(self) -> AsyncIterator[Piece]:
        while self._ahead:
            yield self._ahead.pop(0)
        async for piece in self._pieces:
            yield piece

    async def _read(self) -> AsyncIterator[Piece]:
        if not self._response.is_stream:
            data = await self._response.read()
            await self._conclude(load_json(data) if self.status < 300 else None, data)
            yield Piece(data)
            return
        events, is_done = self._dialect.Events(), False
        async for data in _split(self._response.pieces()):
            payload = _payload(data)
            event = load_json(payload) if payload else None
            is_done |= payload == b"[DONE]"
            if not isinstance(event, dict):
                yield Piece(data)
            elif event.get("error") or event.get("type") == "error" or event.get("object") == "error":
                if self._has_begun:
                    yield Piece(self._response.answer(data).body)
                raise self._fault_of(self._response.answer(payload))
            else:
                try:
                    chunk = events.feed(event)
                except MISSHAPEN:
                    raise TryAgainError("its stream held an event that cannot be read") from None
                if not _is_failure(event):
                    yield Piece(data, chunk)
                elif self._has_begun:
                    yield Piece(self._response.answer(data).body, chunk)
        whole = events.whole()
        if whole is None and is_done and isinstance(events, chat.Events) and events.has_choice:
            whole = events.so_far()
        if whole is None:
            raise TryAgainError("its stream ended before the reply did")
        await self._conclude(whole, b"")

    async def _conclude(self, body: Json | None, data: bytes) -> None:
        try:
            completion = self._dialect.completion(body or {})
            choice = completion["choices"][0]
            if _is_broken_off(completion):
                # OpenRouter has "error" for a tool call that Gemini could not parse.
                why = choice.get("native_finish_reason") or choice.get("finish_reason")
                raise self._fault_of(self._response.answer(broken_off(why, choice.get("error"))))
            self.reply = read_reply(completion, self._turn)
        except MISSHAPEN:
            raise self._fault_of(self._response.answer(data)) from None
        await self._finish(self.reply)
        self.is_over = True

    async def aclose(self) -> None:
        await self._response.aclose()


def _is_failure(event: Json) -> bool:
    return event.get("type") == "response.failed" or _is_broken_off(event)


def _is_broken_off(completion: Json) -> bool:
    choices = completion.get("choices") or ()
    return any(each.get("error") or BROKEN_OFF.search(str(each.get("finish_reason"))) for each in choices)


async def _split(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Server-sent events, each with the blank line that ends it."""
    held = bytearray()
    async for data in pieces:
        searched, start = max(0, len(held) - 3), 0
        held += data
        for end in [found.end() for found in _EVENT_END.finditer(held, searched)]:
            yield bytes(held[start:end])
            start = end
        del held[:start]
    if held:
        yield bytes(held)


def _payload(event: bytes) -> bytes:
    lines = event.splitlines()
    for line in lines:
        if line.startswith(b"error:"):  # As llama.cpp's older builds send one.
            return json.dumps({"error": load_json(line[6:]) or "unreadable"}).encode()
    return b"\n".join(line[5:] for line in lines if line.startswith(b"data:")).strip()


def _closing_chunk(reply: Reply, sent: Json) -> Json:
    """All of the reply that the chunks so far have not held."""
    delta = {**reply.message, "content": reply.text}
    for name in _PIECES:
        if isinstance(delta.get(name), str):
            whole, earlier = delta[name], text_of(sent.get(name))
            delta[name] = whole[len(earlier) :] if whole.startswith(earlier) else ""
    delta["tool_calls"], opened = [], sent.get("tool_calls", [])
    for index, call in enumerate(reply.calls):
        if index >= len(opened):
            function = {"name": call.tool, "arguments": call.written}
            delta["tool_calls"].append({"index": index, **call.echo(), "function": function})
        elif not opened[index]["function"]["arguments"]:
            delta["tool_calls"].append({"index": index, "function": {"arguments": call.written}})
    chunk = chunk_of(**{name: value for name, value in delta.items() if value})
    rest = {name: value for name, value in reply.choice.items() if name != "message"}
    chunk["choices"][0] |= {**rest, "finish_reason": reply.finish_reason or "stop"}
    return {"model": reply.model, "usage": reply.completion.get("usage"), **chunk}
