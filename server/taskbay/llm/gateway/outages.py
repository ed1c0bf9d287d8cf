"""Whether an episode's model was down, or its agent only made it look so.

An agent can get any error out of an endpoint: a 500 with a request that the server trips over, a 429 with a
flood, silence by hanging up. So no error is an outage until a control call, a request that is known to be
sound, has failed too.
"""

from contextlib import AsyncExitStack, suppress

import anyio

from taskbay.llm import Json
from taskbay.llm import client as clients
from taskbay.llm.client import ModelClient
from taskbay.llm.faults import (
    CallError,
    HopelessError,
    ModelError,
    NoConnectionError,
    ProviderError,
    RefusedError,
    TryAgainError,
    with_retries,
)
from taskbay.llm.gateway.calls import Call, Outlet
from taskbay.llm.replies import Reply

QUIET_SECONDS = 60
"""By then, what an episode has used of a rate limit is forgotten."""
CONTROL_SECONDS = 30
_REPLAY_SECONDS = 120
_CONTROL_TRIES = 2
_GREETING = {"messages": [{"role": "user", "content": "Reply with OK."}], "max_tokens": 256}


class Outages:
    def __init__(self, client: ModelClient, sampling: Json) -> None:
        self.outage: ProviderError | None = None
        """The one that no call has worked since."""
        self._client, self._sampling = client, sampling
        self._recovering = anyio.Lock()
        """Held by a call that has failed, so that its episode's others add nothing to the load."""
        self._worked: Call | None = None
        self._used_at: float | None = None
        """When the endpoint last took one of the episode's requests in."""
        self._unexplained: tuple[Call, CallError | None] | None = None
        """One that was refused or left unanswered, with no call working since."""
        self._broken: tuple[Call, ProviderError] | None = None
        """One whose stream broke off, which is too late to try it again."""

    async def make(self, call: Call, outlet: Outlet) -> Reply:
        """Tries as often as the client would."""
        if self._recovering.locked():
            async with self._recovering:
                pass
        try:
            async with AsyncExitStack() as held:
                reply = await self._make(call, outlet, held)
        except anyio.get_cancelled_exc_class():
            self._unexplained = call, None
            raise
        self.outage = self._unexplained = self._broken = None
        self._worked = call
        return reply

    async def settle(self) -> ProviderError | None:
        """Decides what is still in doubt, and gives `outage`. No call of the agent's may be running."""
        if self._broken and not self.outage:
            call, fault = self._broken
            self._unexplained = call, None
            with anyio.move_on_after(_REPLAY_SECONDS), suppress(CallError):
                await call.send(Outlet())
                self.outage = fault  # There was nothing wrong with the request.
        if self._unexplained and not self.outage:
            call, refusal = self._unexplained
            self.outage = await self._control(None, call.is_streamed)
            # The run's settings may suit an agent's requests and not the greeting.
            is_another_refusal = isinstance(self.outage, RefusedError) and str(self.outage) != str(refusal)
            if is_another_refusal and self._client.answered_at is not None:
                self.outage = None
        self._unexplained = self._broken = None
        return self.outage

    async def _make(self, call: Call, outlet: Outlet, held: AsyncExitStack) -> Reply:
        is_alone = False

        async def try_once() -> Reply:
            nonlocal is_alone
            try:
                return await self._send(call, outlet)
            except (ModelError, RefusedError) as fault:
                # It may be the run's key or settings that are refused, or its max_tokens that has no room.
                if isinstance(fault, RefusedError) or self._client.answered_at is None:
                    self._unexplained = call, fault
                raise
            except ProviderError as fault:
                if outlet.has_begun:
                    self._broken = call, fault
                    raise ProviderError(str(fault), fault.answer) from None
                if not is_alone:
                    await held.enter_async_context(self._recovering)
                    is_alone = True
                raise self._hopeless_or(fault) from None

        try:
            return await with_retries(try_once, clients.TRIES, clients.FIRST_PAUSE_SECONDS)
        except ProviderError as fault:
            if outlet.has_begun or isinstance(fault, RefusedError) or self.outage:
                raise
            # Each is repeated once at most, so that control calls cost no more than the cap allows.
            worked, self._worked = self._worked, None
            self.outage = await self._control(worked, call.is_streamed)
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
                self._used_at = anyio.current_time()

    async def _control(self, worked: Call | None, is_streamed: bool) -> ProviderError | None:
        """Repeats a call that `worked`, which is like the agent's in size, or else sends a greeting."""

        async def try_once() -> object:
            try:
                return await (worked.send(Outlet()) if worked else self._greet(is_streamed))
            except TryAgainError as fault:
                if fault.status == 429 and self._used_at is not None:
                    await anyio.sleep_until(self._used_at + QUIET_SECONDS)
                raise self._hopeless_or(fault) from None

        try:
            await with_retries(try_once, _CONTROL_TRIES, clients.FIRST_PAUSE_SECONDS)
        except ModelError:
            return None
        except ProviderError as fault:
            return fault
        return None

    async def _greet(self, is_streamed: bool) -> None:
        request, answered_at = _GREETING | self._sampling, self._client.answered_at
        with anyio.move_on_after(CONTROL_SECONDS):
            if not is_streamed:
                await self._client.complete(request, retry=False)
                return
            async with self._client.stream(request, retry=False) as exchange:
                async for _ in exchange.events():
                    pass
            return
        if self._client.answered_at == answered_at:  # Or it is only busy.
            raise ProviderError(f"it answered no one for {CONTROL_SECONDS} s")

    def _hopeless_or(self, fault: ProviderError) -> ProviderError:
        if isinstance(fault, NoConnectionError) and self._client.answered_at is None:
            return HopelessError(f"{fault}: check --base-url, and that the server is up")
        return fault
