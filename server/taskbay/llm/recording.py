"""An episode's model calls: how they are kept, and how they are read back.

Each call repeats most of an earlier one, so messages are stored once, and so is the start that lists share.
"""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

TRANSCRIPT = "transcript.json"
TOKEN_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens")
MAX_BYTES = 128 * 2**20
"""Later calls still count towards tokens and cost, but their text and ids are not kept."""
_BLOCK = 32

Json = dict[str, Any]


class Recording:
    """Calls may overlap and branch. Add each when it ends."""

    def __init__(self) -> None:
        self.before_call: Callable[[], Awaitable[None]] = _go_ahead
        """Await it before each call. It never returns once the run's money is spent."""
        self.on_call: Callable[[float | None], None] = lambda cost: None
        """Hears the cost of each call, which is None for an answer with no price."""
        self.cost: float | None = None
        """In US dollars, of the calls that have a price."""
        self._counts = {"turns": 0}
        self._messages, self._tool_lists, self._blocks = _Values(), _Values(), _Blocks()
        self._calls: list[str] = []
        self._call_bytes = 0
        self._ending: Json | None = None

    @property
    def tokens(self) -> int:
        """In and out, so far."""
        return self._counts.get("prompt_tokens", 0) + self._counts.get("completion_tokens", 0)

    def add(
        self, request: Mapping[str, Any], message: Mapping[str, Any] | None, facts: Mapping[str, Any]
    ) -> None:
        """`request` has `messages` and maybe `tools`, in the form of Chat Completions, as has `message`.

        A call that failed has no `message`, and an `error` among its `facts`. Nothing given is held on to.
        """
        facts = {name: value for name, value in facts.items() if value is not None}
        self._count(facts, is_answered=message is not None)
        if self._is_full:
            self._increase("calls_not_kept")
        else:
            call = self._stored(request)
            if message is not None:
                call["reply"] = self._messages.number(message)
            if prompt_ids := facts.pop("prompt_token_ids", None):
                call["prompt_ids"] = self._blocks.add(prompt_ids)
            self._calls.append(text := _dumps({**call, "facts": facts}))
            self._call_bytes += len(text)
        if message is not None or "cost" in facts:
            self.on_call(facts.get("cost"))

    def add_control(self, facts: Mapping[str, Any]) -> None:
        """Counts the tokens and cost of a call that taskbay made to test the endpoint, and keeps no more."""
        self._increase("control_calls")
        self._count_usage(facts)
        self.on_call(facts.get("cost"))

    def end_with(self, request: Mapping[str, Any]) -> None:
        """The conversation as it stands, with what came after the last call. A repeat replaces it."""
        self._ending = None if self._is_full else self._stored(request)

    def notes(self) -> Json:
        """What is unknown is absent."""
        return dict(self._counts) if self.cost is None else {**self._counts, "cost": self.cost}

    def files(self) -> dict[str, bytes]:
        lists = {
            "messages": self._messages.texts,
            "tool_lists": self._tool_lists.texts,
            "blocks": self._blocks.texts,
            "calls": self._calls,
        }
        fields = "".join(f'"{name}":[{",".join(texts)}],' for name, texts in lists.items())
        return {TRANSCRIPT: f'{{{fields}"ending":{_dumps(self._ending)}}}'.encode()}

    @property
    def _is_full(self) -> bool:
        return self._call_bytes + self._messages.size + self._tool_lists.size + self._blocks.size > MAX_BYTES

    def _stored(self, request: Mapping[str, Any]) -> Json:
        (tools,) = self._tool_lists.numbers([request.get("tools") or []])
        return {"messages": self._blocks.add(self._messages.numbers(request["messages"])), "tools": tools}

    def _count(self, facts: Json, *, is_answered: bool) -> None:
        self._increase("turns" if is_answered else "failed_calls")
        self._count_usage(facts)
        if is_answered and "cost" not in facts:
            self._increase("unpriced_calls")

    def _count_usage(self, facts: Mapping[str, Any]) -> None:
        for name in TOKEN_COUNTS:
            if name in facts:
                self._increase(name, facts[name])
        if "cost" in facts:
            self.cost = (self.cost or 0) + facts["cost"]

    def _increase(self, name: str, amount: int = 1) -> None:
        self._counts[name] = self._counts.get(name, 0) + amount


class _Values:
    """Distinct JSON values, numbered as they are first seen."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.size = 0
        self._numbers: dict[str, int] = {}
        self._copies: list[Any] = []
        self._last: list[int] = []

    def number(self, value: Any) -> int:
        text = _dumps(value)
        if text not in self._numbers:
            self._numbers[text] = len(self.texts)
            self.texts.append(text)
            self._copies.append(json.loads(text))
            self.size += len(text)
        return self._numbers[text]

    def numbers(self, values: Sequence[Any]) -> list[int]:
        # Most are where they were in the last list, and comparing is far cheaper than serialising.
        numbers = [
            known if value == self._copies[known] else self.number(value)
            for value, known in zip(values, self._last, strict=False)
        ]
        numbers += map(self.number, values[len(numbers) :])
        self._last = numbers
        return numbers


class _Blocks:
    """Lists of integers as a tree of blocks. A block is its parent's number, or -1, and then its values."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.size = 0
        self._numbers: dict[tuple[int, ...], int] = {}

    def add(self, values: Sequence[int]) -> list[int]:
        """Gives what is left over, in the form of a block."""
        parent, whole = -1, len(values) - len(values) % _BLOCK
        for start in range(0, whole, _BLOCK):
            block = (parent, *values[start : start + _BLOCK])
            parent = self._numbers.setdefault(block, len(self.texts))
            if parent == len(self.texts):
                self.texts.append(text := _dumps(block))
                self.size += len(text)
        return [parent, *values[whole:]]


@dataclass(frozen=True)
class ModelCall:
    messages: list[Json]
    """The request's. Calls share these objects, so do not change them."""
    tools: list[Json]
    reply: Json | None
    """None if the call failed, and then `facts` has its `error`."""
    facts: Json
    prompt_token_ids: Callable[[], list[int]] = list
    """Empty if there are none. Made on demand, as all calls' together can be a thousand times the file."""


class ModelCalls(NamedTuple):
    calls: list[ModelCall]
    """In the order in which they ended."""
    ending: ModelCall | None = None
    """The whole conversation of taskbay's own model loop, as a request with no reply."""


def read_calls(data: bytes | None) -> ModelCalls:
    """Of the file named `TRANSCRIPT`, or of None for an episode that has no such file."""
    if not data:
        return ModelCalls([])
    stored = json.loads(data)
    if "calls" not in stored:
        return _read_conversation(stored)
    messages, blocks = stored["messages"], stored["blocks"]

    def read(call: Json) -> ModelCall:
        return ModelCall(
            messages=[messages[number] for number in _joined(call["messages"], blocks)],
            tools=stored["tool_lists"][call["tools"]],
            reply=messages[call["reply"]] if "reply" in call else None,
            facts=call.get("facts", {}),
            prompt_token_ids=lambda: _joined(call.get("prompt_ids", [-1]), blocks),
        )

    return ModelCalls(list(map(read, stored["calls"])), stored["ending"] and read(stored["ending"]))


def _read_conversation(stored: Json) -> ModelCalls:
    """The file's other form: one conversation, and under `replies` the facts of its assistant messages."""
    messages, tools = stored["messages"], stored.get("tools", [])
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    calls = []
    for place, facts in zip(places, stored.get("replies", ()), strict=False):
        prompt_ids = facts.pop("prompt_token_ids", [])
        calls.append(ModelCall(messages[:place], tools, messages[place], facts, prompt_ids.copy))
    return ModelCalls(calls, ModelCall(messages, tools, None, {}))


def _joined(last: list[int], blocks: list[list[int]]) -> list[int]:
    chain = [last]
    while (parent := chain[-1][0]) >= 0:
        chain.append(blocks[parent])
    values = []
    for block in reversed(chain):
        values += block[1:]
    return values


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


async def _go_ahead() -> None:
    pass
