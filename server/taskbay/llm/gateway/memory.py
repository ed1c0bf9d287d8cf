"""What an endpoint wants back of its earlier replies, and an agent in another API has no place for.

That is signed or encrypted reasoning, and the exact text of a call's arguments, on which token prefixes rest.
"""

import re
from dataclasses import dataclass, field

from pydantic_core import to_json

from taskbay.llm import Json
from taskbay.llm.gateway.wire import Writer, new_id, read_object

_USABLE_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_VISIBLE = ("role", "content", "tool_calls")


def _reasoning(message: Json) -> object:
    return message.get("reasoning_content") or message.get("reasoning")


@dataclass
class Replies:
    _messages: dict[str, Json] = field(default_factory=dict)
    """By the id of the first call as the agent knows it or, with no call, by their text."""
    _calls: dict[str, tuple[tuple[str, ...], Json]] = field(default_factory=dict)
    """The forms in which its arguments may come back, and the call as the endpoint takes it back."""
    _ids: set[str] = field(default_factory=set)

    def copy(self) -> "Replies":
        return Replies(dict(self._messages), dict(self._calls), set(self._ids))

    def unique_id(self, given: object) -> str:
        """Some servers number each reply's calls from 0, and agents then take a call for a repeat."""
        is_usable = isinstance(given, str) and _USABLE_ID.fullmatch(given) and given not in self._ids
        id = str(given) if is_usable else new_id("call_")
        self._ids.add(id)
        return id

    def remember(self, message: Json, told: Writer) -> None:
        ids = [call.id for call in told.calls]
        text = "".join(block.text for block in told.blocks if block.kind == "text")
        self._messages[ids[0] if ids else text.strip()] = message
        for block, call in zip(told.calls, message.get("tool_calls") or (), strict=False):
            self._calls[block.id] = (block.text, to_json(read_object(block.text)).decode()), call

    def restore(self, messages: list[Json], *, may_drop_reasoning: bool) -> None:
        """What the agent has changed in a message stays changed.

        An agent that speaks the endpoint's own API `may_drop_reasoning`, as it could without a gateway.
        """
        for message in messages:
            if message.get("role") != "assistant":
                continue
            message.pop("reasoning_details", None)  # The client would send what is in it unscreened.
            calls, text = message.get("tool_calls") or (), message.get("content")
            key = calls[0]["id"] if calls else isinstance(text, str) and text.strip()
            made = self._messages.get(key) if key else None
            if made and not (may_drop_reasoning and _reasoning(made) and not _reasoning(message)):
                message.pop("reasoning_content", None)  # The endpoint may have another name for it.
                message |= {name: value for name, value in made.items() if name not in _VISIBLE}
            for call in calls:
                forms, made = self._calls.get(call["id"], ((), None))
                if made and call["function"]["name"] == made["function"]["name"]:
                    if call["function"]["arguments"] in forms:
                        call["function"] = made["function"]
                    if "extra_content" in made:
                        call["extra_content"] = made["extra_content"]
