"""One request of an agent's on its way to the endpoint, relayed or translated, and the reply's way back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from pydantic_core import to_json

from taskbay.llm import Json
from taskbay.llm.client import ModelClient
from taskbay.llm.exchange import Exchange
from taskbay.llm.gateway.wire import Ending, Writer, read_object
from taskbay.llm.replies import Reply

JSON_HEADERS = {"content-type": "application/json"}
STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache"}
_RELAYED_HEADERS = ("content-type", "request-id", "x-request-id", "retry-after", "anthropic-ratelimit-")
# The client blames a full context on the task if the model has had no turn. Here the agent wrote the prompt.
_TURN = 1
_SAME_SETTING = {"max_tokens", "max_completion_tokens"}, {"reasoning_effort", "reasoning"}


@dataclass
class Outlet:
    """Where a response goes. By default, nowhere."""

    start: Callable[[int, Mapping[str, str]], None] = lambda status, headers: None
    write: Callable[[bytes], None] = lambda data: None
    has_begun: bool = field(default=False, init=False)

    def send(self, data: bytes, headers: Mapping[str, str] = JSON_HEADERS, status: int = 200) -> None:
        """Only the first one's `headers` and `status` count."""
        if not self.has_begun:
            self.has_begun = True
            self.start(status, headers)
        if data:
            self.write(data)

    def send_whole(self, data: bytes, headers: Mapping[str, str] = JSON_HEADERS, status: int = 200) -> None:
        self.send(data, {**headers, "content-length": str(len(data))}, status)


@dataclass
class Call(ABC):
    client: ModelClient
    chat: Json
    """The agent's request in Chat form."""
    body: Json
    """What is sent."""
    is_streamed: bool
    new_writer: Callable[[], Writer]
    writer: Writer | None = field(default=None, init=False)
    """What wrote the last try's reply, unless that was relayed."""

    @abstractmethod
    async def send(self, outlet: Outlet) -> Reply:
        """One try. Nothing reaches `outlet` before the endpoint has begun a proper reply."""

    def _write_whole(self, reply: Reply, outlet: Outlet) -> Reply:
        self.writer = writer = self.new_writer()
        calls = [
            {"index": index, "id": call.id, "function": {"name": call.tool, "arguments": call.written}}
            for index, call in enumerate(reply.calls)
        ]
        ending = _ending(reply)
        events = writer.feed({**reply.message, "content": reply.text, "tool_calls": calls})
        events += writer.finish(ending)
        if self.is_streamed:
            outlet.send(events, STREAM_HEADERS)
        else:
            outlet.send_whole(to_json(writer.whole(ending)))
        return reply

    async def _pass_on(
        self, exchange: Exchange, outlet: Outlet, is_wanted: Callable[[bytes], bool] = bool
    ) -> Reply:
        headers = relayed_headers(self.client, exchange.headers)
        is_unstreamed = self.is_streamed and not exchange.is_stream
        send = outlet.send if exchange.is_stream else outlet.send_whole
        async for data in exchange.events():
            if not is_unstreamed and is_wanted(data):
                send(data, headers)
        return self._write_whole(exchange.reply, outlet) if is_unstreamed else exchange.reply


class Translated(Call):
    """`body` is in Chat form."""

    async def send(self, outlet: Outlet) -> Reply:
        if not self.is_streamed:
            return self._write_whole(await self.client.complete(self.body, turn=_TURN, retry=False), outlet)
        async with self.client.stream(self.body, turn=_TURN, retry=False) as exchange:
            self.writer = writer = self.new_writer()
            async for chunk in exchange.chunks():
                for choice in (chunk.get("choices") or ())[:1]:
                    outlet.send(writer.feed(choice.get("delta") or {}), STREAM_HEADERS)
            outlet.send(writer.finish(_ending(exchange.reply)), STREAM_HEADERS)
            return exchange.reply


class RelayedChat(Call):
    """It takes the client's usual way, which knows what each server refuses and asks for a stream's usage."""

    async def send(self, outlet: Outlet) -> Reply:
        if not self.is_streamed:
            reply = await self.client.complete(self.body, turn=_TURN, retry=False)
            outlet.send_whole(to_json(reply.completion))
            return reply
        async with self.client.stream(self.body, turn=_TURN, retry=False) as exchange:
            wants_usage = self.body.get("stream_options", {}).get("include_usage")
            return await self._pass_on(exchange, outlet, bool if wants_usage else _is_more_than_usage)


@dataclass
class Relayed(Call):
    """`body` is in the endpoint's own API."""

    headers: Mapping[str, str]
    query: str

    async def send(self, outlet: Outlet) -> Reply:
        relay = self.client.relay(self.body, turn=_TURN, headers=self.headers, query=self.query, retry=False)
        async with relay as exchange:
            return await self._pass_on(exchange, outlet)


def with_sampling(chat: Json, sampling: Json) -> Json:
    """The run's settings win, also over another name for the same thing."""
    overruled = {name for names in _SAME_SETTING if names & sampling.keys() for name in names}
    return {name: value for name, value in chat.items() if name not in overruled} | sampling


def relayed_headers(client: ModelClient, headers: Mapping[str, str]) -> dict[str, str]:
    """Others may name the key's owner, or set cookies."""
    kept = (name for name in headers if name.startswith(_RELAYED_HEADERS))
    return {name: client.redact(headers[name]) for name in kept}


def _is_more_than_usage(event: bytes) -> bool:
    """An agent that did not ask for the usage expects a choice in every chunk."""
    chunk = read_object(event.removeprefix(b"data:")) if b'"usage"' in event else None
    return not chunk or bool(chunk.get("choices") or chunk.get("error"))


def _ending(reply: Reply) -> Ending:
    counts = reply.prompt_tokens or 0, reply.cached_tokens or 0, reply.completion_tokens or 0
    return Ending("length" if reply.was_cut else reply.finish_reason, *counts, reply.choice.get("logprobs"))
