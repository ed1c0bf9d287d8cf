"""Reading `<action>` and `<answer>` out of a reply. Scans are linear: models may repeat a tag for ever."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_TAG = re.compile(r"<(/?)(action|answer)>", re.IGNORECASE | re.ASCII)
_REASONING_MARKS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_REASONING_MARK = re.compile(
    "|".join(map(re.escape, [*_REASONING_MARKS, *_REASONING_MARKS.values()])), re.IGNORECASE | re.ASCII
)
# What stands between two tags that a sentence only names, as in "between <answer> and </answer>".
_PLACEHOLDERS = {"", "and", "...", "…", "/", "SQL", "COMMAND", "MESSAGE"}
_QUOTES = ("'", '"', "`")
_SQL_LABEL = re.compile(r"(sqlite|sql)\b", re.IGNORECASE)
_ANY_LABEL = re.compile(r"[\w+-]*\n")


@dataclass(frozen=True)
class Tag:
    name: str
    body: str


def visible(reply: str) -> str:
    """Without its reasoning: closed spans, all before a lone closing mark, and a span that was cut off.

    A lone opening mark in the middle of a line is taken to be only named, and hides nothing.
    """
    kept: list[str] = []
    position, opening = 0, None
    for mark in _REASONING_MARK.finditer(reply):
        if mark[0].lower() in _REASONING_MARKS:
            opening = opening or mark
        elif opening is None:  # The chat template wrote the opening mark.
            kept, position = [], mark.end()
        elif mark[0].lower() == _REASONING_MARKS[opening[0].lower()]:
            kept.append(reply[position : opening.start()])
            position, opening = mark.end(), None
    if opening:
        before = reply[position : opening.start()]
        if not before.rpartition("\n")[2].strip():
            return "".join([*kept, before])
    return "".join([*kept, reply[position:]])


def follows_reasoning(reply: str) -> bool:
    """Whether it closes reasoning that it did not open."""
    first = _REASONING_MARK.search(reply)
    return first is not None and first[0].lower() not in _REASONING_MARKS


def tags(reply: str) -> list[Tag]:
    """The outermost pairs outside reasoning, in order. A closing tag pairs with the nearest opening one."""
    text = visible(reply)
    opened: dict[str, int] = {}
    pairs: list[tuple[int, Tag]] = []
    for mark in _TAG.finditer(text):
        name = mark[2].lower()
        if not mark[1]:
            is_quoted = text.endswith(_QUOTES, 0, mark.start())
            if not (is_quoted and name in opened):
                opened[name] = mark.end()
        elif name in opened:
            start = opened[name]
            while pairs and pairs[-1][0] > start:
                pairs.pop()
            pairs.append((start, Tag(name, text[start : mark.start()])))
            opened = {other: position for other, position in opened.items() if position < start}
    found = [tag for _, tag in pairs]
    return [tag for tag in found if _is_used(tag)] or found


def _is_used(tag: Tag) -> bool:
    return tag.body.strip("`'\" \t\r\n") not in _PLACEHOLDERS


def restore_closing_tag(reply: str, stops: Iterable[str]) -> str:
    """Servers leave out the stop string that ended a reply. It is put back if it closes the last tag."""
    marks = _TAG.findall(visible(reply))
    if not marks:
        return reply
    slash, name = marks[-1]
    closing = f"</{name.lower()}>"
    if not slash and any(stop.strip().lower().startswith(closing.removesuffix(">")) for stop in stops):
        return reply + closing
    return reply


def bare_query(body: str) -> str:
    """Without a fence around it, or semicolons at its end."""
    return _unfenced(body, _SQL_LABEL).strip().rstrip("; \t\r\n")


def bare_command(body: str) -> str:
    return _unfenced(body, _ANY_LABEL).strip()


def final_answer(reply: str, *, is_query: bool) -> str:
    """For a whole response: its last `<answer>`, else (of a query) its last fenced block, else all of it."""
    answers = [tag.body for tag in tags(reply) if tag.name == "answer"]
    text = answers[-1] if answers else visible(reply)
    if not is_query:
        return text
    blocks = [] if answers else text.split("```")[1:-1:2]
    return bare_query(f"```{blocks[-1]}```" if blocks else text)


def _unfenced(body: str, label: re.Pattern[str]) -> str:
    body = body.strip()
    if len(body) < 6 or not (body.startswith("```") and body.endswith("```")):
        return body
    found = label.match(inner := body[3:-3])
    return inner[found.end() :] if found else inner
