"""Whether an episode's model was down, or its agent only made it look so.

An agent can get any error out of an endpoint: a 500 with a request that the server trips over, a 429 with a
flood, silence by hanging up. So no error is an outage until a control call has failed too. That holds the
task's own prompt and nothing that the agent wrote, and is otherwise as like the failed call as it can be.
"""

from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

import anyio

from taskbay.llm import Json
from taskbay.llm import client as clients
from taskbay.llm.cap import Meter, estimate
from taskbay.llm.client import ModelClient
from taskbay.llm.exchange import MISSHAPEN
from taskbay.llm.faults import (
    CallError,
    ModelError,
    PromptTooLongError,
    ProviderError,
    RefusedError,
    TryAgainError,
    with_retries,
)
from taskbay.llm.gateway.calls import Call, Outlet, with_sampling
from taskbay.llm.replies import Reply

QUIET_SECONDS = 60
"""By then, what an episode has used of a rate limit is forgotten."""
CONTROL_SECONDS = 30
GROWTH_TOKENS = 32_000
"""The most by which a control call outgrows the last call that worked."""
_HARMLESS_CALLS, _HARMLESS_TOKENS = 2, 2000  # No rate limit is as low.
_SLOWEST_READING = 200  # Tokens a second.
_REPLAY_SECONDS = 120
_CONTROL_TRIES = 2
_FILLER, _FILLER_TOKENS = "Skip this line. ", 4
_TOOL = {"name": "wait", "description": "Does nothing.", "parameters": {"type": "object", "properties": {}}}


class _Doubt(NamedTuple):
    call: Call
    fault: CallError | None
    """None if it was left unanswered."""
    may_pass: bool = False
    """If so, and the request works when it is repeated, there was nothing wrong with it."""


class Outages:
    def __init__(self, client: ModelClient, sampling: Json, meter: Meter, prompt: Callable[[], str]) -> None:
        self.outage: ProviderError | None = None
        """The one that no call has worked since."""
        self._past_outage: ProviderError | None = None
        self._client, self._sampling, self._meter, self._prompt = client, sampling, meter, prompt
        self._recovering = anyio.Lock()
        """Held by a call that has failed, so that its episode's others add nothing to the load."""
        self._worked: Call | None = None
        self._taken, self._quiet_at = 0, 0.0
        """How many of the episode's requests the endpoint took in, and when it will have forgotten them."""
        self._doubt: _Doubt | None = None
        """The last failure, if no call has worked since."""

    async def make(self, call: Call, outlet: Outlet) -> Reply:
        """Tries as often as the client would."""
        if self._recovering.locked():
            async with self._recovering:
                pass
        try:
            async with AsyncExitStack() as held:
                reply = await self._make(call, outlet, held)
        except anyio.get_cancelled_exc_class():
            self._doubt = self._doubt or _Doubt(call, None)
            raise
        self._past_outage = self.outage or self._past_outage
        self.outage = self._doubt = None
        self._worked = call
        return reply

    def note_time_out(self) -> None:
        """An outage that has passed counts after all: the agent might have finished without it."""
        self.outage = self.outage or self._past_outage

    async def settle(self) -> ProviderError | None:
        """Decides what is still in doubt, and gives `outage`. No call of the agent's may be running."""
        doubt, self._doubt = self._doubt, None
        if doubt and not self.outage:
            call, fault, may_pass = doubt
            if may_pass and isinstance(fault, ProviderError) and await self._works_now(call):
                self.outage = fault
            else:
                self.outage = await self._control(call, fault)
        return self.outage

    async def _make(self, call: Call, outlet: Outlet, held: AsyncExitStack) -> Reply:
        is_alone = False

        async def try_once() -> Reply:
            nonlocal is_alone
            try:
                return await self._send(call, outlet)
            except (ModelError, RefusedError) as fault:
                # It may be the run's key or settings that are refused, or the task's prompt that has no room.
                is_clear = isinstance(fault, ModelError) and self._worked
                self._doubt = None if is_clear else _Doubt(call, fault)
                raise
            except ProviderError as fault:
                self._doubt = _Doubt(call, fault, may_pass=not self._may_be_flood(fault))
                if outlet.has_begun:  # It is too late to try again.
                    raise ProviderError(str(fault), fault.answer) from None
                if not is_alone:
                    await held.enter_async_context(self._recovering)
                    is_alone = True
                raise self._client.hopeless_or(fault) from None

        try:
            return await with_retries(try_once, clients.TRIES, clients.FIRST_PAUSE_SECONDS)
        except ProviderError as fault:
            if outlet.has_begun or isinstance(fault, RefusedError) or self.outage:
                raise
            self.outage = await self._control(call, fault)
            if self.outage or not isinstance(fault, TryAgainError):
                raise
        # The endpoint may have come back just now.
        return await with_retries(try_once, clients.TRIES, clients.FIRST_PAUSE_SECONDS)

    async def _send(self, call: Call, outlet: Outlet) -> Reply:
        is_taken = True
        try:
            return await call.send(outlet)
        except CallError as fault:
            is_taken = fault.status != 429
            raise
        finally:
            if is_taken:
                self._taken, self._quiet_at = self._taken + 1, anyio.current_time() + QUIET_SECONDS

    def _may_be_flood(self, fault: CallError) -> bool:
        tokens, _ = self._meter.used()
        is_harmless = self._taken <= _HARMLESS_CALLS and tokens <= _HARMLESS_TOKENS
        return fault.status == 429 and not is_harmless and anyio.current_time() < self._quiet_at

    async def _works_now(self, call: Call) -> bool:
        with anyio.move_on_after(_REPLAY_SECONDS), suppress(CallError, *MISSHAPEN):
            self._meter.add_control(await call.send(Outlet()))
            return True
        return False

    async def _control(self, failed: Call, failure: CallError | None) -> ProviderError | None:
        """The outage, if a control call shows one."""
        # An agent must not get its way by turning to tools or streams where the endpoint has none.
        usual, padding = self._worked or failed, 0
        if failure and not isinstance(failure, ModelError | RefusedError):  # Some limits go by size.
            known = estimate(self._worked.chat) if self._worked else 0
            padding = min(estimate(failed.chat), known + GROWTH_TOKENS) * 5 // 4  # Code has short tokens.
        request = _control_request(self._prompt(), padding, is_first_turn=not self._worked)
        if usual.chat.get("tools"):
            request["tools"] = [{"type": "function", "function": _TOOL}]

        async def try_once() -> None:
            try:
                await self._ask(request, usual.is_streamed, padding)
            except TryAgainError as fault:
                if self._may_be_flood(fault):
                    fault.pause = self._quiet_at - anyio.current_time()
                raise self._client.hopeless_or(fault) from None

        try:
            await with_retries(try_once, _CONTROL_TRIES, clients.FIRST_PAUSE_SECONDS)
        except ModelError:
            return None
        except RefusedError as fault:
            # The run's settings may suit an agent's requests and not this one.
            is_telling = isinstance(fault, PromptTooLongError) or str(fault) == str(failure)
            return fault if is_telling or self._client.answered_at is None else None
        except ProviderError as fault:
            return fault
        return None

    async def _ask(self, request: Json, is_streamed: bool, padding: int) -> None:
        client, answered_at = self._client, self._client.answered_at
        request, turn = with_sampling(request, self._sampling), int(bool(padding or self._worked))
        seconds = CONTROL_SECONDS + padding // _SLOWEST_READING
        with anyio.move_on_after(seconds):
            if is_streamed:
                async with client.stream(request, turn=turn, retry=False) as exchange:
                    async for _ in exchange.events():
                        pass
                reply = exchange.reply
            else:
                reply = await client.complete(request, turn=turn, retry=False)
            self._meter.add_control(reply)
            return
        if client.answered_at == answered_at:  # Or it is only busy.
            raise ProviderError(f"it answered no one for {seconds:g} s")


def _control_request(prompt: str, padding: int, *, is_first_turn: bool) -> Json:
    filler = _FILLER * ((padding - len(prompt) // 4) // _FILLER_TOKENS)
    wish = f"{filler}Do no work on this now. Reply with OK."
    turns = [("user", prompt or "Hello."), ("assistant", "I will."), ("user", wish)]
    if is_first_turn:
        turns = [("user", f"{prompt}\n\n{wish}")]
    return {"messages": [{"role": role, "content": text} for role, text in turns], "max_tokens": 256}
