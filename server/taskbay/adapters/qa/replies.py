"""Finds the one answer in a reply, with no look at the reference. Scans are linear: a model may loop.

The last mark of any kind counts, where GSM8K's evaluator takes the first `####` and no other.
"""

import re
import textwrap
from collections.abc import Collection

from taskbay.grading.reasoning import visible

# An answer is at the end of a reply, and is short.
_READ_CHARACTERS = 200_000
MAX_ANSWER_CHARACTERS = 2000

_BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox) ?\{)|\\.|[{}]")
_BARE_BOX = re.compile(r"\\boxed ([^\s{$]+)")
# With words after it, and more lines, it is a Markdown heading.
_HASHES = re.compile(r"(?<!#)####(?!#)(?:([^\n#A-Za-z\d]*\d[^\n#A-Za-z]*)$|([^\n#]+)\Z)", re.MULTILINE)
_FINAL = re.compile(r"(?:final |^[*# ]{0,8})answer\**(?: is\b:?| ?:)\**", re.IGNORECASE | re.MULTILINE)
_IN_PASSING = re.compile(r"\banswer\**(?: is\b:?| ?:)\**", re.IGNORECASE)
_SENTENCE_END = re.compile(r"\.\s")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}")
_FENCE = re.compile(r"( *)```+ *([\w+-]*)")


def without_drafts(reply: str) -> str:
    """What is outside its reasoning and, if it has `<answer>` tags, in the last pair."""
    text = visible(reply).replace("\r\n", "\n")
    before, closing, _ = text.rpartition("</answer>")
    _, opening, body = before.rpartition("<answer>")
    return (body if opening and closing else text)[-_READ_CHARACTERS:]


def stated(text: str) -> str | None:
    """What `text` last marks as its answer: by a box, by `####`, or in words."""
    text = text.rstrip()
    marked = [(found.start(), found[1] or found[2]) for found in _HASHES.finditer(text)]
    marked += [(found.start(), found[1]) for found in _BARE_BOX.finditer(text)]
    marked += _last_boxes(text)
    for place, answer in _last_phrase(_FINAL, text):
        is_remark = len(answer.split()) > 5 and not re.search(r"[\d$]", answer)
        if not (marked and is_remark):  # As in "The final answer is positive, because ...".
            marked.append((place, answer))
    marked = marked or _last_phrase(_IN_PASSING, text)
    return max(marked)[1].strip() if marked else None


def conclusion(text: str) -> str:
    """The first sentence of what is stated, or else the last line. Lines that are a list stay together."""
    if (answer := stated(text)) is not None:
        return _SENTENCE_END.split(answer)[0]
    lines = [line for line in text.splitlines() if line.strip()]
    last = lines[-1:]
    if last and (has_words(last[0]) or ":" in last[0]):
        return last[0]
    for line in reversed(lines[:-1]):
        if has_words(line) or "=" in line:
            break
        last.append(line)
    return ", ".join(reversed(last))


def has_words(text: str) -> bool:
    return bool(_WORD.search(text))


def last_box(text: str) -> str | None:
    """As MATH reads its own solutions."""
    boxes = _boxes(text) + [(found.start(), found[1]) for found in _BARE_BOX.finditer(text)]
    return max(boxes)[1] if boxes else None


def code(text: str, names: Collection[str]) -> str:
    """The last Python block that defines one of `names`, else the last one, else the whole text."""
    blocks = _python_blocks(text)
    if not blocks:
        return text.rpartition("[BEGIN]")[2].partition("[DONE]")[0]
    defining = [block for block in blocks if not defined_names(block).isdisjoint(names)]
    return (defining or blocks)[-1]


def defined_names(source: str) -> set[str]:
    """Of its functions and classes at the top level."""
    return set(re.findall(r"^(?:def|class)[ \t]+(\w+)", source, re.MULTILINE))


def _python_blocks(text: str) -> list[str]:
    blocks, opening, lines = [], None, list[str]()
    for line in text.split("\n"):
        fence = _FENCE.fullmatch(line.rstrip())
        if not fence:
            lines.append(line)
        elif not opening:
            opening, lines = fence, []
        else:
            if opening[2].lower() in ("", "py", "python", "python3"):
                block = "\n".join(lines)
                blocks.append(textwrap.dedent(block) if opening[1] else block)
            opening = None
    if opening and opening[2]:  # The closing fence was a stop string.
        blocks.append("\n".join(lines))
    return blocks


def _boxes(text: str) -> list[tuple[int, str]]:
    """The outermost ones that are closed, each with its place."""
    boxes, start, depth = [], 0, 0
    for mark in _BOX_OR_BRACE.finditer(text):
        if not depth:
            if mark[1]:
                start, depth = mark.end(), 1
        elif mark[0] == "}":
            depth -= 1
            if not depth:
                boxes.append((start, text[start : mark.start()]))
        elif mark[1] or mark[0] == "{":
            depth += 1
    return boxes


def _last_boxes(text: str) -> list[tuple[int, str]]:
    """The last box, as a list with those that only a comma, `or` or the like parts from it."""
    boxes = _boxes(text)
    listed = boxes[-1:]
    for start, content in reversed(boxes[:-1]):
        gap = text[start + len(content) : listed[-1][0]]
        if has_words(gap.replace("and", "")):
            break
        listed.append((start, content))
    contents = dict.fromkeys(content.strip() for _, content in reversed(listed))
    return [(listed[0][0], ", ".join(contents))] if listed else []


def _last_phrase(phrase: re.Pattern[str], text: str) -> list[tuple[int, str]]:
    """The rest of its line or, where it ends the line, the next paragraph."""
    for found in reversed(list(phrase.finditer(text))):
        line, _, below = text[found.end() :].partition("\n")
        if answer := line.strip() or below.strip().partition("\n\n")[0]:
            return [(found.start(), answer)]
    return []
