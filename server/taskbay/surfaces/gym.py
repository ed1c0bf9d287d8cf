"""The endpoint of `Gym.connect`. It carries out each request once, however often that arrives."""

from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import anyio
from pydantic import Field, ValidationError
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from taskbay.bay import Bay
from taskbay.model import Frozen, InfraError, explain

if TYPE_CHECKING:
    from taskbay.training.host import Host

# Shorter than proxies wait for a reply. The client then asks again, under the same id.
PENDING_SECONDS = 20
REMEMBERED_SECONDS = 3600


class _Order(Frozen):
    verb: str
    arguments: dict[str, Any]


class _Request(_Order):
    id: str = Field(min_length=1, max_length=64)
    age: float
    """Seconds since it was first sent."""
    answered: list[str]
    """Earlier ids that will not come again."""
    owed: list[_Order]
    """To be carried out first. They need no reply, and do no harm if repeated."""


@dataclass
class _Work:
    asked_at: float
    reply: bytes = b""
    done: anyio.Event = field(default_factory=anyio.Event)


class GymEndpoint:
    def __init__(self, bay: Bay) -> None:
        self._bay = bay
        self._works: OrderedDict[str, _Work] = OrderedDict()
        """By id. The one that was last asked for is the last."""

    @cached_property
    def _host(self) -> "Host":
        from taskbay.training.host import Host  # Late: most servers never see a trainer.

        return Host(self._bay, is_remote=True)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The work is the server's, so that it goes on when its connection drops."""
        async with anyio.create_task_group() as self._group:
            yield
            self._group.cancel_scope.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from taskbay.training.wire import MAX_REQUEST_BYTES

        body, more = bytearray(), True
        while more and len(body) <= MAX_REQUEST_BYTES:
            message = await receive()
            if message["type"] != "http.request":
                return
            body += message.get("body", b"")
            more = message.get("more_body", False)
        response: Response
        if scope["method"] != "POST":
            response = PlainTextResponse("This is for Gym.connect.\n", 405, {"Allow": "POST"})
        elif len(body) > MAX_REQUEST_BYTES:
            response = PlainTextResponse(f"A request may have at most {MAX_REQUEST_BYTES:,} bytes.\n", 413)
        else:
            response = await self._respond(body)
        await response(scope, receive, send)

    async def _respond(self, body: bytearray) -> Response:
        try:
            request = _Request.model_validate_json(body)
        except ValidationError as error:
            return PlainTextResponse(f"This is no request of Gym.connect: {explain(error)}\n", 400)
        work = self._work_for(request)
        with anyio.move_on_after(PENDING_SECONDS):
            await work.done.wait()
        return Response(work.reply or self._host.pending_reply(), media_type="application/json")

    def _work_for(self, request: _Request) -> _Work:
        now, works = anyio.current_time(), self._works
        for id in request.answered:
            works.pop(id, None)
        while works and next(iter(works.values())).asked_at < now - REMEMBERED_SECONDS:
            works.popitem(last=False)
        if request.id not in works:
            works[request.id] = _Work(now)
            self._group.start_soon(self._carry_out, request, works[request.id])
        works.move_to_end(request.id)
        works[request.id].asked_at = now
        return works[request.id]

    async def _carry_out(self, request: _Request, work: _Work) -> None:
        for order in request.owed:
            await self._host.answer(order.verb, order.arguments)
        if request.age < REMEMBERED_SECONDS / 2:
            work.reply = await self._host.answer(request.verb, request.arguments)
        else:
            doubt = InfraError("the request is so old that it may have been carried out and forgotten")
            work.reply = self._host.error_reply(doubt)
        work.done.set()
