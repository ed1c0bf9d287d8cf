"""How much text fits a tool result, by an estimate of its tokens that errs on the high side."""

import string
from collections.abc import Callable

# Claude Code rejects a result of over 25,000. The rest is for footers, and for the estimate's error.
MAX_TOKENS = 23_000
# No text counts as sparser than this many bytes to MAX_TOKENS: rare words look just like common ones.
MAX_BYTES = 50_000


def _byte_table(default: int, values: dict[str, int]) -> bytes:
    by_byte = {ord(character): value for group, value in values.items() for character in group}
    return bytes(by_byte.get(byte, default) for byte in range(256))


# Costs are in tenths of a token. A digit, a sign or a byte past ASCII may be a whole token, and
# JSON writes a control character as six characters, or as two.
_CONTROLS = "".join(map(chr, range(32)))
_CONTROL_BYTES = _CONTROLS.encode()
_BYTE_COSTS = _byte_table(
    10, {_CONTROLS: 60, "\n\r\t": 20, " ": 1, string.ascii_lowercase: 1, string.ascii_uppercase: 3}
)
_CASES = _byte_table(ord("."), {string.ascii_lowercase: ord("a"), string.ascii_uppercase: ord("A")})
_SOUNDS = _byte_table(ord("."), {string.ascii_letters: ord("c"), "aeiouyAEIOUY": ord("v")})
_SPACING = _byte_table(ord("."), {" ": ord(" "), string.digits: ord("0")})
# Letters are cheap inside a word. What costs is a word's start, and letters that spell no word.
_PATTERN_COSTS = [
    (_CASES, {b".a": 9, b".A": 7, b"aA": 9}),
    (_SOUNDS, {b"ccc": 15, b"ccccc": 30, b"vvv": 15}),
    (_SPACING, {b" 0": 9}),
]


def estimate(text: str | bytes) -> int:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    tenths = sum(data.translate(_BYTE_COSTS))
    for table, costs in _PATTERN_COSTS:
        kinds = data.translate(table)
        tenths += sum(cost * kinds.count(pattern) for pattern, cost in costs.items())
    return max(tenths // 10, len(data) * MAX_TOKENS // MAX_BYTES)


def fits(text: str | bytes, most: int = MAX_TOKENS) -> bool:
    """As comparing `estimate` with `most`, but at once for a text that is very short or very long."""
    if len(text) * 6 <= most:
        return True
    # Only a control character costs more than 2.3 tokens, and JSON has none.
    if isinstance(text, bytes) and len(text) * 2.3 <= most and text.translate(None, _CONTROL_BYTES) == text:
        return True
    return len(text) * MAX_TOKENS <= most * MAX_BYTES and estimate(text) <= most


def fitting_size(size: int, text_of: Callable[[int], str], most: int = MAX_TOKENS) -> int:
    """`size`, or else a smaller one whose text fits."""
    while size and not fits(text := text_of(size), most):
        size = int(size * min(most / estimate(text), 0.98))
    return size


def clip(text: str, remedy: str, most: int = MAX_TOKENS) -> str:
    """`text`, or its start with a note that says what was cut and how to get it."""
    if fits(text, most):
        return text
    kept = fitting_size(min(len(text), MAX_BYTES), lambda size: text[:size], most)
    return f"{text[:kept]}\n[cut: {len(text) - kept:,} more characters; {remedy}]"
