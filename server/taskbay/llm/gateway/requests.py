"""An agent's request, and the errors that it gets in its own API's shape."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from pydantic_core import to_json

from taskbay.llm.exchange import MISSHAPEN
from taskbay.llm.faults import (
    CallError,
    ContextFullError,
    ModelError,
    RefusedError,
    read_complaint,
)
from taskbay.llm.gateway.calls import (
    JSON_HEADERS,
    STREAM_HEADERS,
    Call,
    Outlet,
    Translated,
    relayed_headers,
)
from taskbay.llm.gateway.chat import CHAT
from taskbay.llm.gateway.messages import MESSAGES
from taskbay.llm.gateway.responses import RESPONSES
from taskbay.llm.gateway.wire import OVERFLOW, AgentError, Dialect, read_object

COUNT_PATH = "/v1/messages/count_tokens"
DIALECTS = {
    "/v1/chat/completions": CHAT,
    "/v1/responses": RESPONSES,
    "/v1/messages": MESSAGES,
    COUNT_PATH: MESSAGES,
}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    is_beta: bool
    headers: Mapping[str, str]
    read: Callable[[], Awaitable[bytes]]
    outlet: Outlet

    @property
    def dialect(self) -> Dialect:
        return DIALECTS.get(self.path) or (MESSAGES if "anthropic-version" in self.headers else CHAT)

    @property
    def anthropic_headers(self) -> dict[str, str]:
        """No other header of the agent's is passed on."""
        named = {name: value for name, value in self.headers.items() if name.startswith("anthropic-")}
        is_sound = all(text.isascii() and text.isprintable() for text in named.values())
        return named if is_sound and self.dialect is MESSAGES else {}

    def refuse(self, error: AgentError) -> None:
        headers = JSON_HEADERS if error.may_pass else {**JSON_HEADERS, "x-should-retry": "false"}
        self.outlet.send_whole(to_json(self.dialect.error(error)), headers, error.status)


def tell(fault: CallError, request: Request, call: Call) -> None:
    """Ends the response to a call that failed."""
    dialect, outlet, error = request.dialect, request.outlet, _for_the_agent(fault)
    is_relayed = not isinstance(call, Translated)
    if outlet.has_begun:
        if not (is_relayed and fault.status):  # Or the endpoint's own event has been passed on.
            outlet.send((call.writer or call.new_writer()).failed(error))
    elif error.code == OVERFLOW and dialect is RESPONSES and call.is_streamed:
        writer = call.new_writer()  # Codex knows a full context only by an event.
        outlet.send(writer.feed({}) + writer.failed(error), STREAM_HEADERS)
    elif is_relayed and _can_be_relayed(fault, dialect):
        outlet.send_whole(fault.body, relayed_headers(call.client, fault.headers), fault.status or 0)
    else:
        request.refuse(error)


def _for_the_agent(fault: CallError) -> AgentError:
    """With the endpoint's own words where it has some, since agents read numbers and field names there."""
    said = read_complaint(fault.body).message[:2000] or str(fault)
    if isinstance(fault, ContextFullError):
        return AgentError(said, 400, OVERFLOW)
    if fault.status == 429:
        return AgentError(said, 429, "rate_limit_exceeded")
    if isinstance(fault, RefusedError) or (isinstance(fault, ModelError) and (fault.status or 0) < 500):
        return AgentError(said)
    # A 401 would send the agent looking for a fault in its own key.
    return AgentError(said, fault.status if fault.status and fault.status >= 500 else 502)


def _can_be_relayed(fault: CallError, dialect: Dialect) -> bool:
    if isinstance(fault, ContextFullError) and not any(word in fault.body for word in dialect.overflow_words):
        return False
    return (fault.status or 0) >= 400 and "error" in (read_object(fault.body) or ())


@contextmanager
def blaming_the_request() -> Iterator[None]:
    try:
        yield
    except MISSHAPEN as error:
        raise misshapen(error) from None


def misshapen(error: Exception) -> AgentError:
    if isinstance(error, KeyError):
        return AgentError(f"the request lacks {str(error)[:100]}")
    return AgentError(f"a field of the request has the wrong type ({str(error)[:100]})")
