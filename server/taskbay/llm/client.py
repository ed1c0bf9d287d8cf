"""`ModelClient`: one model on one endpoint, for rollouts, judges and the gateway alike."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TypeVar

import anyio

from taskbay.llm import Api, Json, llama_cpp
from taskbay.llm.apis import Dialect, chat, messages, responses
from taskbay.llm.exchange import Exchange, Piece
from taskbay.llm.faults import (
    Answer,
    CallError,
    HopelessError,
    NoConnectionError,
    ProviderError,
    RefusedError,
    TryAgainError,
    fault_of,
    with_retries,
)
from taskbay.llm.prices import Price, Pricing
from taskbay.llm.replies import Reply, read_reply
from taskbay.model import printable

ResultT = TypeVar("ResultT")
OnFailure = Callable[[str], None] | None
Until = Callable[[Piece], object]

TRIES = 5
FIRST_PAUSE_SECONDS = 0.6
MAX_REPLY_BYTES = 128 * 2**20
"""Once unpacked. A long reply with 20 alternatives to each token takes about half of it."""
DIALECTS: dict[Api, Dialect] = {"chat": chat, "responses": responses, "messages": messages}
_COUNTING_PATHS = {"messages": "/messages/count_tokens", "responses": "/responses/input_tokens"}

_log = logging.getLogger(__name__)


class ModelClient:
    """Every failure is a `CallError`, whose class says whose fault it is.

    `turn` counts the model's earlier replies: with none, a full context is not its doing. `on_failure` hears
    of each try that may be repeated. With `retry=False` there is one try, which may raise `TryAgainError`.
    """

    def __init__(
        self,
        model: str,
        base_url: str,
        key: str | None,
        *,
        api: Api = "chat",
        timeout_seconds: float = 1800,
        price: Price | None = None,
        redirects: bool = False,
        most_bytes: int | None = None,
    ) -> None:
        from taskbay.llm.connection import Connection  # Late, to keep the server's start quick.

        self.model, self.api = model, api
        self.answered_at: float | None = None
        """The time of its last reply to anyone, on the event loop's clock."""
        self._connection = Connection(base_url, key, api, redirects=redirects)
        self._pricing = Pricing(model, self._connection.address, price)
        self._dialect = DIALECTS[api]
        self._limits = timeout_seconds, most_bytes or MAX_REPLY_BYTES
        self._remedies: list[chat.Remedy] = []
        """For the quirks that this server has shown."""
        self._has_warned_of_ids = False

    @property
    def has_price(self) -> bool:
        return self._pricing.is_known

    async def complete(
        self, request: Json, *, turn: int | None = None, retry: bool = True, on_failure: OnFailure = None
    ) -> Reply:
        """`request` is in chat form, and its `model` and `stream` are ours to set."""
        unstreamed = {name: value for name, value in request.items() if name != "stream"}
        ask = partial(self._ask, unstreamed, turn, until=lambda piece: False)
        async with aclosing(await (self._retry(ask, on_failure) if retry else ask())) as exchange:
            self._check_ids(request, exchange)
            return exchange.reply

    @asynccontextmanager
    async def stream(
        self, request: Json, *, turn: int | None = None, retry: bool = True, on_failure: OnFailure = None
    ) -> AsyncIterator[Exchange]:
        """Read its `chunks()`, then its `reply`. A fault before the first chunk is raised on entry."""
        ask = partial(self._ask, {**request, "stream": True}, turn, until=lambda piece: piece.chunk)
        async with aclosing(await (self._retry(ask, on_failure) if retry else ask())) as exchange:
            yield exchange
            self._check_ids(request, exchange)

    @asynccontextmanager
    async def relay(
        self,
        body: Json | bytes,
        *,
        turn: int,
        headers: Mapping[str, str] | None = None,
        query: str = "",
        retry: bool = True,
        on_failure: OnFailure = None,
    ) -> AsyncIterator[Exchange]:
        """Sends a body of the endpoint's own API as it is. Read `headers`, `events()`, then `reply`.

        A fault before the first event is raised on entry, with the provider's status and body.
        """
        path = f"{self._dialect.PATH}?{query}"
        send = partial(self._send, path, body, headers or {}, turn, until=lambda piece: True)
        async with aclosing(await (self._retry(send, on_failure) if retry else send())) as exchange:
            yield exchange

    async def models(self, headers: Mapping[str, str] | None = None) -> Answer:
        """The endpoint's own answer, whatever its status."""
        return await self._fetch("/models", None, headers)

    async def count_tokens(self, body: Json | bytes, headers: Mapping[str, str] | None = None) -> Answer:
        """As `models`. The body is in the form of Messages, unless `api` is responses."""
        return await self._fetch(
            _COUNTING_PATHS.get(self.api, _COUNTING_PATHS["messages"]), body, headers or {}
        )

    def native_fields(self, sampling: Json) -> Json:
        """Sampling fields of chat form as the endpoint's API names them, to lay over a relayed body."""
        fields = self._dialect.request({**sampling, "messages": []})
        ours = {"messages", "input"}
        if not sampling.keys() & {"max_tokens", "max_completion_tokens"}:
            ours.add("max_tokens")
        return {name: value for name, value in fields.items() if name not in ours}

    def cost_of(self, prompt_tokens: int, completion_tokens: int) -> float | None:
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
        return self._pricing.cost(read_reply({"choices": [{"message": {}}], "usage": counts}))

    def hopeless_or(self, fault: ProviderError) -> ProviderError:
        """An address that has never answered is not worth another try."""
        if isinstance(fault, NoConnectionError) and self.answered_at is None:
            return HopelessError(f"{fault}: check --base-url, and that the server is up")
        return fault

    def redact(self, text: str) -> str:
        return self._connection.redact(printable(text).encode()).decode()

    async def aclose(self) -> None:
        await self._connection.aclose()

    async def _retry(self, try_once: Callable[[], Awaitable[ResultT]], on_failure: OnFailure) -> ResultT:
        async def watched() -> ResultT:
            try:
                return await try_once()
            except TryAgainError as failure:
                if on_failure:
                    on_failure(f"the endpoint failed: {failure}")
                raise self.hopeless_or(failure) from None

        try:
            return await with_retries(watched, TRIES, FIRST_PAUSE_SECONDS)
        except TryAgainError as failure:
            raise ProviderError(f"the endpoint failed {TRIES} times: {failure}", failure.answer) from None

    async def _ask(self, request: Json, turn: int | None, until: Until) -> Exchange:
        """One try, asked again at once in another way if the server has a known quirk."""
        if turn is None:
            turn = sum(message.get("role") == "assistant" for message in request["messages"])
        body = self._dialect.request({**request, "model": self.model})
        wants_ids, tried = bool(request.get("return_token_ids")), [*self._remedies]
        for remedy in tried:
            body = remedy(body)
        learnt: list[chat.Remedy] = []
        while True:
            add_ids = partial(self._add_ids, body) if wants_ids else None
            try:
                exchange = await self._send(self._dialect.PATH, body, {}, turn, until, add_ids)
            except ProviderError as fault:
                remedy_found = chat.remedy_for(fault, body, tried) if self.api == "chat" else None
                if not remedy_found:
                    raise self._with_advice(fault, body) from None
                # Only the one that helps is kept. A refusal may merely quote a request, with all its fields.
                remedy, learnt = remedy_found, [remedy_found]
            else:
                if not body.get("return_token_ids") or not llama_cpp.has_answered(exchange):
                    break
                learnt.append(remedy := llama_cpp.with_logprobs)
                if body.get("logprobs"):
                    break
                await exchange.aclose()
            tried.append(remedy)
            body = remedy(body)
        self._remedies = list(dict.fromkeys([*self._remedies, *learnt]))
        return exchange

    async def _add_ids(self, body: Json, reply: Reply) -> None:
        if reply.prompt_token_ids is None and reply.tokens and "id" in reply.tokens[0]:
            await llama_cpp.add_prompt_ids(reply, body, self._fetch)

    def _check_ids(self, request: Json, exchange: Exchange) -> None:
        if request.get("return_token_ids") and exchange.is_over and not self._has_warned_of_ids:
            facts = exchange.reply.facts()
            if not (facts.get("prompt_token_ids") and facts.get("completion_token_ids")):
                self._has_warned_of_ids = True
                _log.warning(
                    "a reply came without exact token ids, which need --api chat on vLLM, SGLang or llama.cpp"
                )

    def _with_advice(self, fault: CallError, body: Json) -> CallError:
        is_first = isinstance(fault, RefusedError) and self.answered_at is None
        if is_first and "tools" in body and "tool" in str(fault).lower() and "--api" not in str(fault):
            return type(fault)(f"{fault}. For a model without tool calls, use --protocol text", fault.answer)
        return fault

    async def _send(
        self,
        path: str,
        body: Json | bytes,
        headers: Mapping[str, str],
        turn: int,
        until: Until,
        add_ids: Callable[[Reply], Awaitable[None]] | None = None,
    ) -> Exchange:
        started = anyio.current_time()

        def fault(answer: Answer) -> CallError:
            has_answered = self.answered_at is not None
            address = self._connection.address + path.partition("?")[0]
            return fault_of(answer, self._connection.quote, address, turn=turn, has_answered=has_answered)

        async def finish(reply: Reply) -> None:
            self.answered_at = anyio.current_time()
            reply.seconds = round(self.answered_at - started, 4)
            reply.model = reply.model if reply.model and isinstance(reply.model, str) else self.model
            reply.cost = self._pricing.cost(reply)
            if add_ids:
                await add_ids(reply)

        response = await self._connection.open(path, body, headers, *self._limits)
        exchange = Exchange(response, self._dialect, turn, fault, finish)
        try:
            await exchange.begin(until)
        except BaseException:
            await exchange.aclose()
            raise
        return exchange

    async def _fetch(
        self, path: str, body: Json | bytes | None, headers: Mapping[str, str] | None = None
    ) -> Answer:
        async with aclosing(
            await self._connection.open(path, body, headers or {}, *self._limits)
        ) as response:
            return response.answer(await response.read())
