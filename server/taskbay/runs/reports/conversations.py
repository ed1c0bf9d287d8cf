"""Model calls joined into the conversations that they were part of, by their messages."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from taskbay.llm.recording import Json, ModelCall, ModelCalls


@dataclass
class Conversation:
    messages: list[Json]
    tools: list[Json]
    calls: dict[int, ModelCall]
    """By the place of its reply in `messages`. An assistant message with none came from elsewhere."""


def conversations(recorded: ModelCalls) -> list[Conversation]:
    """The main one first. Each answered call is in exactly one, with its reply as the model gave it.

    A sub-agent, a compacted history and a reply that was asked for again each make another.
    """
    found: list[Conversation] = []
    waiting = defaultdict[Hashable, list[Conversation]](list)
    for call in recorded.calls:
        if call.reply is None:
            continue
        conversation = _take_continued(waiting, call.messages)
        if conversation is None:
            found.append(conversation := Conversation([], [], {}))
        conversation.messages += call.messages[len(conversation.messages) :]
        conversation.calls[len(conversation.messages)] = call
        conversation.messages.append(call.reply)
        conversation.tools = call.tools or conversation.tools
        waiting[len(conversation.messages), _gist(call.reply)].append(conversation)
    if (ending := recorded.ending) and ending.messages:
        main = _take_continued(waiting, ending.messages) or Conversation([], ending.tools, {})
        main.messages += ending.messages[len(main.messages) :]
    elif found:
        main = max(found, key=_weight)
    else:
        return []
    return [main, *(other for other in found if other is not main)]


def text_of(content: Any) -> str:
    """A part that is no text, such as an image, is named."""
    if isinstance(content, list):
        return "\n".join(map(text_of, content))
    if isinstance(content, dict):
        return str(content.get("text", f"[{content.get('type')}]"))
    return "" if content is None else str(content)


def _weight(conversation: Conversation) -> tuple[bool, int]:
    """Agents ask for titles and summaries without tools."""
    return bool(conversation.tools), len(conversation.calls)


def _take_continued(
    waiting: dict[Hashable, list[Conversation]], messages: Sequence[Json]
) -> Conversation | None:
    """The longest conversation that `messages` go on from."""
    for length in range(len(messages), 0, -1):
        if messages[length - 1].get("role") != "assistant":
            continue
        candidates = waiting.get((length, _gist(messages[length - 1])), [])
        for place in reversed(range(len(candidates))):
            if all(map(_is_same, candidates[place].messages, messages)):
                return candidates.pop(place)
    return None


def _is_same(earlier: Json, later: Json) -> bool:
    # Some agents put the time or a checksum in their system prompt.
    if earlier is later or earlier.get("role") == later.get("role") == "system":
        return True
    return _gist(earlier) == _gist(later)


def _gist(message: Json) -> Hashable:
    """What stays of a message when an agent sends it back: not its reasoning, spacing or cache marks."""
    tools = tuple(call.get("function", {}).get("name") for call in message.get("tool_calls") or ())
    ids = tuple(call.get("id") for call in message.get("tool_calls") or ())
    return message.get("role"), "".join(text_of(message.get("content")).split()), tools, ids
