"""The rules that need only the text: `exact`, `number` and `choice`."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from string import ascii_uppercase

from taskbay.adapters.qa.replies import MAX_ANSWER_CHARACTERS, conclusion, stated

# For choices that are written out in the question.
_USUAL_LETTERS = "ABCDEFGHIJ"
_TOLERANCE = Fraction(1, 10**6)

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?<![\w^.])-?(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}}(?!\d)|/\d+)?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?\d+)\}|(\d))(?:\{(\d+)\}|(\d))")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
_DECORATION = re.compile(r"\\?[$%]|[€£¥]|(?<!\d)\*\*|\*\*(?!\d)|\\[!,()\[\]]|\^\{?\\circ\}?")
_ALTERNATIVES = re.compile(r"\b(?:or|and)\b|[;\n]|, ")
# With one of these, the number that is written is not the value that is meant.
_CHANGES_VALUE = re.compile(
    r"\\[a-zA-Z]|[\d)}] ?\^|[√π±<>≤≥≠]|\d[kKMB]\b|\b(?:not|hundred|thousand|[mb]illion)\b"
)
_CAPITAL = re.compile(r"(?<![\w'’\\-])[A-Z](?![\w'’])")
_ENGLISH_CAPITAL = re.compile(r"(?:\bI|(?:^|(?<=[.!?] ))A)(?= (?!(?:or|and|is)\b)[a-z])", re.MULTILINE)


def is_exact(text: str, references: Sequence[str]) -> bool:
    answers = {_plain(text), _plain(stated(text) or "")} - {""}
    return not answers.isdisjoint(map(_plain, references))


def _plain(text: str) -> str:
    text = _LATEX_TEXT.sub(r"\1", unicodedata.normalize("NFC", text))
    text = " ".join(text.casefold().split())
    text = text.removesuffix(".") or text
    for mark in ("**", "`", '"'):
        if len(text) > 2 * len(mark) and text.startswith(mark) and text.endswith(mark):
            text = text[len(mark) : -len(mark)]
    return text


def plain_number(text: str) -> Fraction | None:
    """Its value, if it is a number and nothing else."""
    text = _undecorated(text).strip()
    return _value(text) if _NUMBER.fullmatch(text) else None


def given_number(text: str) -> Fraction | None:
    """The number that a reply concludes with. None if that is no number, or several."""
    answer = conclusion(text)
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return None
    results = [part.rpartition("=")[2] for part in _ALTERNATIVES.split(_undecorated(answer))]
    if any(map(_CHANGES_VALUE.search, results)):
        return None
    values = {_value(number) for result in results for number in _NUMBER.findall(result)}
    return values.pop() if len(values) == 1 else None


def is_same_number(given: Fraction, reference: Fraction) -> bool:
    """A whole number must be met exactly. Others have room for a decimal that was cut off."""
    if reference.denominator == 1:
        return given == reference
    return abs(given - reference) <= _TOLERANCE * min(Fraction(1), abs(reference))


def _undecorated(text: str) -> str:
    text = _DECORATION.sub("", text.replace("−", "-").replace("{,}", ","))
    text = _LATEX_FRACTION.sub(lambda found: f" {found[1] or found[2]}/{found[3] or found[4]}", text)
    return _LATEX_TEXT.sub(r" \1", text).replace("\\ ", " ").replace("- ", "-")


def _value(number: str) -> Fraction | None:
    try:
        return Fraction(number.replace(",", ""))
    except (ValueError, ZeroDivisionError):
        return None


def letters(choices: Sequence[str]) -> str:
    return ascii_uppercase[: len(choices)] or _USUAL_LETTERS


def given_letter(text: str, choices: Sequence[str]) -> str | None:
    """The choice that a reply makes, by its letter or its text. None if it makes none, or several."""
    answer = _LATEX_TEXT.sub(r"\1", stated(text) or text)
    bare = answer.strip(" \t\n*$()[].:`'\"").upper()
    if len(bare) == 1 and bare in letters(choices):
        return bare
    said = _plain(answer)
    named = [
        letter
        for letter, choice in zip(ascii_uppercase, choices, strict=False)
        if said in [_plain(form.format(letter) + choice) for form in ("", "{}. ", "{}) ", "({}) ", "{}: ")]
    ]
    if not named:
        capitals = _CAPITAL.findall(_ENGLISH_CAPITAL.sub("", answer))
        named = list(set(capitals).intersection(letters(choices)))
    return named[0] if len(named) == 1 else None
