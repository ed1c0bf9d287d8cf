"""The least that a request in Chat form must be, so that reports and exports can read it back."""

from functools import cache
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Discriminator, Tag, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from taskbay.llm import Json
from taskbay.llm.gateway.wire import AgentError
from taskbay.model import explain


class _Part(TypedDict):
    type: str
    text: NotRequired[str]


_Content = Annotated[
    Annotated[str | None, Tag("text")] | Annotated[list[_Part], Tag("parts")],
    Discriminator(lambda content: "parts" if isinstance(content, list) else "text"),
]


class _Called(TypedDict):
    name: str
    arguments: str


class _Call(TypedDict):
    id: str
    function: _Called


class _Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[_Content]
    reasoning_content: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    tool_calls: NotRequired[list[_Call] | None]
    tool_call_id: NotRequired[str | None]


class _Function(TypedDict):
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]


class _Tool(TypedDict):
    function: _Function


class _Request(TypedDict):
    messages: list[_Message]
    tools: NotRequired[list[_Tool]]


def require_shape(chat: Json) -> None:
    try:
        _adapter().validate_python(chat, strict=True)
    except ValidationError as error:
        raise AgentError(f"the request is malformed. As Chat Completions: {explain(error)[:300]}") from None


@cache
def _adapter() -> TypeAdapter[_Request]:
    return TypeAdapter(_Request)
