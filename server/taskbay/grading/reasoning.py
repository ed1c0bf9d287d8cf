"""A model's reasoning is a draft, and is never graded."""

from taskbay.llm import REASONING_MARK, REASONING_MARKS


def visible(reply: str) -> str:
    """Without its reasoning: closed spans, all before a lone closing mark, and a span that was cut off.

    A lone opening mark in the middle of a line is taken to be only named, and hides nothing.
    """
    kept: list[str] = []
    position, opening = 0, None
    for mark in REASONING_MARK.finditer(reply):
        if mark[0].lower() in REASONING_MARKS:
            opening = opening or mark
        elif opening is None:  # The chat template wrote the opening mark.
            kept, position = [], mark.end()
        elif mark[0].lower() == REASONING_MARKS[opening[0].lower()]:
            kept.append(reply[position : opening.start()])
            position, opening = mark.end(), None
    if opening:
        before = reply[position : opening.start()]
        if not before.rpartition("\n")[2].strip():
            return "".join([*kept, before])
    return "".join([*kept, reply[position:]])
