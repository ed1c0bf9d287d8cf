"""When two SQL results count as the same, by the rules of BIRD, Spider and Spider 2.0."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

Row = tuple[object, ...]

BAD_TEXT = {"bird": "strict", "spider": "ignore", "spider2": "strict"}
"""What each benchmark does with text that is not UTF-8."""

_QUOTED = r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^\]]*\]?|--[^\n]*|/\*.*?(?:\*/|\Z)"""
_SPIDER_TOKEN = re.compile(
    rf"{_QUOTED}|\bIS\s+(?:NOT\s+)?DISTINCT\s+FROM\b|(?P<dropped>\bDISTINCT\b|;.*)", re.IGNORECASE | re.DOTALL
)
_THIS_YEAR = re.compile(r"YEAR\s*\(\s*CURDATE\s*\(\s*\)\s*\)\s*", re.IGNORECASE)
# What pandas reads from a CSV file as missing, as a number and as a truth value.
_MISSING = {
    *("", "None", "NULL", "null", "NA", "<NA>", "N/A", "n/a", "#NA", "#N/A", "#N/A N/A"),
    *("NaN", "-NaN", "nan", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
}
_NUMBER = re.compile(r"\s*[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?\s*|[+-]?inf(inity)?", re.ASCII | re.IGNORECASE)
_TRUTH = {"true": 1.0, "false": 0.0}
_LINE_END = re.compile(r"\r\n?")
_TOLERANCE = 0.01


def spider_rewrite(sql: str, *, keep_distinct: bool = False) -> str:
    """The query as Spider's evaluator runs it, except that `IS DISTINCT FROM` is left whole."""
    sql = sql.replace("> =", ">=").replace("< =", "<=").replace("! =", "!=")
    lowered = sql.lower()
    if not keep_distinct and ("distinct" in lowered or ";" in sql):
        sql = _SPIDER_TOKEN.sub(lambda token: "" if token["dropped"] else token[0], sql)
    return _THIS_YEAR.sub("2020", sql) if "curdate" in lowered else sql


def bird_match(gold: Iterable[Row], answer: Iterable[Row]) -> bool:
    """Equal as sets of rows. It stops at the first wrong row, so `answer` may be of any size."""
    expected, seen = set(gold), set()
    for row in answer:
        if row not in expected:
            return False
        seen.add(row)
    return len(seen) == len(expected)


def spider_match(gold: Sequence[Row], answer: Iterable[Row], *, ordered: bool) -> bool:
    """Equal as lists or bags of rows, under some one order of the answer's columns."""
    rows = list(islice(answer, len(gold) + 1))
    if not gold or len(rows) != len(gold):
        return not gold and not rows
    if len(rows[0]) != len(gold[0]):
        return False
    if len(gold[0]) == 1:
        return rows == list(gold) if ordered else Counter(rows) == Counter(gold)
    gold_columns, columns = list(zip(*gold, strict=True)), list(zip(*rows, strict=True))
    if ordered:
        return Counter(columns) == Counter(gold_columns) and _cells_sorted(rows) == _cells_sorted(gold)
    if set(_cells_sorted(rows)) != set(_cells_sorted(gold)):
        return False
    return Counter(rows) == Counter(gold) or _can_be_arranged(gold_columns, columns)


def spider2_match(golds: Sequence[Sequence[Row]], answer: Iterable[Row], *, ordered: bool) -> bool:
    """Whether, for one of the `golds`, each of its columns equals some column of the answer."""
    rows = list(islice(answer, max(map(len, golds)) + 1))
    candidates = [gold for gold in golds if len(gold) == len(rows)]
    columns = _columns_as_read(rows, ordered) if candidates else []
    for gold in candidates:
        wanted = _columns_as_read(gold, ordered)
        if all(any(all(map(_is_close, column, other)) for other in columns) for column in wanted):
            return True
    return False


def _columns_as_read(rows: Sequence[Row], ordered: bool) -> list[list[float | str]]:
    columns = [_as_read(column) for column in zip(*rows, strict=True)]
    return columns if ordered else [sorted(column, key=_as_sorted) for column in columns]


def _as_read(column: Row) -> list[float | str]:
    """The column as the evaluator has it after writing it to CSV: with a guessed type, and 0 for a null."""
    texts = [_LINE_END.sub("\n", str(cell)) for cell in column]
    present = [text for text in texts if text not in _MISSING]
    if all(map(_NUMBER.fullmatch, present)):
        return [0.0 if text in _MISSING else float(text) for text in texts]
    if all(text.lower() in _TRUTH for text in present):
        return [_TRUTH.get(text.lower(), 0.0) for text in texts]
    return [0.0 if text in _MISSING else text for text in texts]


def _as_sorted(cell: float | str) -> tuple[str, bool]:
    """As text, even numbers: so 9.999 and 10.001 are close, but take different places."""
    return str(cell), isinstance(cell, float)


def _is_close(one: float | str, other: float | str) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, abs_tol=_TOLERANCE)
    return one == other


def _cells_sorted(rows: Iterable[Row]) -> list[Row]:
    """Not just a shortcut: by this official test, (1.0, 1.5) differs from (1, 1.5)."""
    return [tuple(sorted(row, key=lambda cell: f"{cell}{type(cell)}")) for row in rows]


def _can_be_arranged(gold_columns: list[Row], columns: list[Row]) -> bool:
    """Places one column at a time, and goes on only while the rows so far are the same bag."""
    pending: list[list[Row]] = [[]]
    while pending:
        placed = pending.pop()
        if len(placed) == len(columns):
            return True
        wanted = Counter(zip(*gold_columns[: len(placed) + 1], strict=True))
        pending += [
            [*placed, column]
            for column in Counter(columns) - Counter(placed)
            if Counter(zip(*placed, column, strict=True)) == wanted
        ]
    return False
