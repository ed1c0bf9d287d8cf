"""One episode's gateway. It holds the real key, and every call of the agent's model goes through it."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import anyio
import anyio.lowlevel
from pydantic_core import to_json

from taskbay.llm import Json
from taskbay.llm.cap import Cap, Meter
from taskbay.llm.client import ModelClient
from taskbay.llm.exchange import MISSHAPEN
from taskbay.llm.faults import (
    CallError,
    ContextFullError,
    ModelError,
    ProviderError,
    RefusedError,
)
from taskbay.llm.gateway import lookups
from taskbay.llm.gateway.calls import (
    Call,
    Relayed,
    RelayedChat,
    Translated,
    with_sampling,
)
from taskbay.llm.gateway.chat import CHAT
from taskbay.llm.gateway.memory import Replies
from taskbay.llm.gateway.messages import MESSAGES, asks_for_thinking
from taskbay.llm.gateway.outages import Outages
from taskbay.llm.gateway.requests import COUNT_PATH, DIALECTS, Request, blaming_the_request, misshapen, tell
from taskbay.llm.gateway.shape import require_shape
from taskbay.llm.gateway.wire import AgentError, read_object
from taskbay.llm.recording import Recording
from taskbay.model import describe

MAX_PARALLEL = 8
MAX_WAITING = 64
# An agent may act on a stream's last event before the endpoint has closed that stream.
GRACE_SECONDS = 2
_LEAST_THINKING = 1024


class Gateway:
    def __init__(
        self,
        client: ModelClient,
        sampling: Json,
        cap: Cap,
        recording: Recording,
        on_limit: Callable[[str], Awaitable[object]],
        prompt: Callable[[], str],
    ) -> None:
        """`sampling` has Chat's names. `on_limit` ends the episode, for a call that comes after the cap.

        `prompt` gives the task's, for control calls.
        """
        self.sampling, self.cap, self.recording = sampling, cap, recording
        self._meter = Meter(client, recording)
        self.outages = Outages(client, sampling, self._meter, prompt)
        self.replies = Replies()
        self.was_used = False
        self._calls_not_refused = 0
        self._last_error: str | None = None
        self._client, self._on_limit = client, on_limit
        # Under a cap calls take turns, since what one will use is not known until it ends.
        self._slots = anyio.Semaphore(1 if cap else MAX_PARALLEL, fast_acquire=True)
        self._running: dict[anyio.CancelScope, anyio.Event] = {}

    @property
    def has_reached_model(self) -> bool:
        """Whether the model may have written anything: a request was not refused, here or by the endpoint."""
        return self._calls_not_refused > 0

    @property
    def why_unanswered(self) -> str | None:
        """The last error, if no call of the episode has had a reply."""
        return None if self.recording.notes()["turns"] else self._last_error

    def continue_from(self, parent: "Gateway") -> None:
        """For a fork, which starts with what its parent has used."""
        self.replies = parent.replies.copy()
        self._meter.continue_from(parent._meter)

    async def answer(self, request: Request) -> None:
        """It always responds, and raises nothing."""
        try:
            if len(self._running) >= MAX_PARALLEL + MAX_WAITING:
                raise AgentError("too many of this episode's calls are waiting", 429, "rate_limit_exceeded")
            with self._stoppable() as scope:
                async with self._slots:
                    await self._route(request)
            if scope.cancelled_caught and not request.outlet.has_begun:
                raise AgentError("the agent's turn is over", 403)
        except _LimitError as error:
            await self._on_limit(str(error))
            request.refuse(AgentError(f"{error}, so the episode is over", 403))
        except AgentError as error:
            request.refuse(error)
        except Exception as error:
            reason = describe(error)
            if not request.outlet.has_begun:
                request.refuse(AgentError(reason, 500))

    async def stop_calls(self, grace_seconds: float = 0) -> None:
        with anyio.move_on_after(grace_seconds):
            for ended in list(self._running.values()):
                await ended.wait()
        running = dict(self._running)
        for scope in running:
            scope.cancel()
        for ended in running.values():
            await ended.wait()

    async def settle(self) -> ProviderError | None:
        """Ends the calls that are running, and tells the outage that the agent was left with, if any."""
        await self.stop_calls(GRACE_SECONDS)
        return await self.outages.settle()

    @contextmanager
    def _stoppable(self) -> Iterator[anyio.CancelScope]:
        with anyio.CancelScope() as scope:
            self._running[scope] = anyio.Event()
            try:
                yield scope
            finally:
                self._running.pop(scope).set()

    async def _route(self, request: Request) -> None:
        if request.method == "GET" and request.path.startswith("/v1/models"):
            model = await lookups.model(self._client)
            request.outlet.send_whole(
                to_json(lookups.listed(model) if request.path == "/v1/models" else model)
            )
        elif request.method != "POST" or request.path not in DIALECTS:
            raise AgentError(f"the gateway takes GET /v1/models, and POST to {', '.join(DIALECTS)}", 404)
        elif request.path == COUNT_PATH:
            body, chat = self._parse(request, await request.read())
            count = await lookups.count_tokens(self._client, body, chat, request.anthropic_headers)
            request.outlet.send_whole(to_json(count))
        else:
            self.was_used = True
            if reason := self.cap.reached(*self._meter.used()):
                raise _LimitError(reason)
            await self.recording.before_call()
            await self._call(request)

    async def _call(self, request: Request) -> None:
        chat: Json = {"messages": []}
        try:
            body, chat = self._parse(request, await request.read())
            with blaming_the_request():
                call = self._new_call(request, body, chat)
            self._calls_not_refused += 1
            try:
                reply = await self.outages.make(call, request.outlet)
            except MISSHAPEN as error:  # The client has translated it further.
                raise misshapen(error) from None
        except AgentError as error:
            self._add_failure(chat, str(error))
            raise
        except CallError as fault:
            self._add_failure(chat, str(fault))
            has_generated = isinstance(fault, ModelError) and not isinstance(fault, ContextFullError)
            if has_generated or request.outlet.has_begun:
                self._meter.add_estimate(chat)
            elif isinstance(fault, RefusedError | ContextFullError):
                self._calls_not_refused -= 1
            tell(fault, request, call)
        except anyio.get_cancelled_exc_class():
            self._add_failure(chat, "the agent's turn ended before the reply did")
            raise
        else:
            await anyio.lowlevel.cancel_shielded_checkpoint()  # The reply leaves before it is recorded.
            for made, told in zip(reply.calls, call.writer.calls if call.writer else (), strict=False):
                made.id = told.id  # Later requests name it as the agent was told it.
            message = self._meter.add_reply(chat, reply)
            if call.writer:
                self.replies.remember(message, call.writer)

    def _parse(self, request: Request, data: bytes) -> tuple[Json, Json]:
        """What is allowed of a body, in its own API and in Chat form."""
        if (body := read_object(data)) is None:
            raise AgentError("the request's body must be one JSON object")
        with blaming_the_request():
            if body.get("model") != self._client.model and str(body.get("model")).endswith(":online"):
                raise AgentError("taskbay's gateway does not allow an :online model, which searches the web")
            body = request.dialect.screen(body)
            chat = request.dialect.to_chat(body)
        require_shape(chat)
        return body, chat

    def _new_call(self, request: Request, body: Json, chat: Json) -> Call:
        client, dialect, is_streamed = self._client, request.dialect, body.get("stream") is True
        new_writer = partial(dialect.writer, body, client.model, self.replies.unique_id)
        is_native = dialect.name == client.api
        if not is_native or (dialect is CHAT and self.sampling.get("return_token_ids")):
            if dialect is MESSAGES and asks_for_thinking(body) and "reasoning_effort" not in self.sampling:
                _warn_of_thinking(client.api)
            self.replies.restore(chat["messages"], may_drop_reasoning=is_native)
            return Translated(client, chat, with_sampling(chat, self.sampling), is_streamed, new_writer)
        if dialect is CHAT:
            return RelayedChat(client, chat, with_sampling(body, self.sampling), is_streamed, new_writer)
        body = _overlaid(body, client.native_fields(self.sampling))
        body |= {"model": client.model} | ({"stream": is_streamed} if "stream" in body else {})
        query = "beta=true" if request.is_beta else ""
        return Relayed(client, chat, body, is_streamed, new_writer, request.anthropic_headers, query)

    def _add_failure(self, chat: Json, error: str) -> None:
        self._last_error = error
        self.recording.add(chat, None, {"error": error, "time": time.time()})


class _LimitError(Exception):
    """The episode's cap was reached."""


@cache
def _warn_of_thinking(api: str) -> None:
    message = "the agent's settings for thinking do not reach an endpoint of --api %s: see --reasoning-effort"
    logging.getLogger(__name__).warning(message, api)


def _overlaid(body: Json, settings: Json) -> Json:
    body = dict(body)
    for name, value in settings.items():
        if isinstance(value, dict) and name != "thinking":
            value = body.get(name, {}) | value
        elif name == "include":
            value = list(dict.fromkeys([*body.get(name, ()), *value]))
        body[name] = value
    # Anthropic refuses a budget for thinking that the run's limit has no room for.
    if body.get("thinking", {}).get("budget_tokens", 0) >= settings.get("max_tokens", float("inf")):
        budget = settings["max_tokens"] - 1
        has_room = budget >= _LEAST_THINKING
        body["thinking"] = body["thinking"] | {"budget_tokens": budget} if has_room else {"type": "disabled"}
    return body
