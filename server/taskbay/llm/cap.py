"""The most that one episode's model may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic_core import to_json

from taskbay.llm import Json
from taskbay.llm.recording import Recording
from taskbay.llm.replies import Reply

if TYPE_CHECKING:
    from taskbay.llm.client import ModelClient

_BYTES_A_TOKEN = 4
_TOKENS_A_FILE = 1600


@dataclass(frozen=True)
class Cap:
    """None and 0 are no limit. The call that passes one is the last."""

    tokens: int | None = None
    cost: float | None = None

    def __bool__(self) -> bool:
        return bool(self.tokens or self.cost)

    def reached(self, tokens: int, cost: float | None) -> str | None:
        """The reason to end the episode, if there is one."""
        if self.tokens and tokens >= self.tokens:
            return f"the limit of {self.tokens:,} tokens was reached"
        if self.cost and (cost or 0) >= self.cost:
            return f"the limit of ${self.cost:g} was reached"
        return None


class Meter:
    """What counts towards an episode's cap."""

    def __init__(self, client: "ModelClient", recording: Recording) -> None:
        self._client, self._recording = client, recording
        self._other_tokens, self._other_cost = 0, 0.0
        """What the recording does not count: a parent's, and estimates where the endpoint told no usage."""

    def used(self) -> tuple[int, float]:
        """Tokens and US dollars."""
        return self._recording.tokens + self._other_tokens, (self._recording.cost or 0) + self._other_cost

    def continue_from(self, parent: "Meter") -> None:
        self._other_tokens, self._other_cost = parent.used()

    def add_reply(self, request: Json, reply: Reply) -> Json:
        """Records the call, and gives the reply's message."""
        self._recording.add(request, message := reply.echo(), reply.facts())
        if not reply.prompt_tokens or reply.completion_tokens is None:
            self.add_estimate(request, [message])
        return message

    def add_estimate(self, request: Json, written: Sequence[Json] = ()) -> None:
        prompt, completion = estimate(request), estimate({"messages": written})
        self._other_tokens += prompt + completion
        self._other_cost += self._client.cost_of(prompt, completion) or 0

    def add_control(self, reply: Reply) -> None:
        """A call of ours is paid for like any other, but is no part of the transcript."""
        self._recording.add_control(reply.facts())


def estimate(chat: Json) -> int:
    """The tokens of a request in Chat form."""
    size, files = len(to_json([chat["messages"], chat.get("tools", [])])), 0
    for message in chat["messages"]:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if part["type"] in ("image_url", "file"):
                size, files = size - len(to_json(part)), files + 1
    return size // _BYTES_A_TOKEN + files * _TOKENS_A_FILE
