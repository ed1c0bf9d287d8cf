"""The steps of grading one SQL answer. The server and exported tasks share them, so they cannot differ."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from taskbay_tools.sql import MAX_SQL_BYTES
from taskbay_tools.sql_compare import spider_rewrite
from taskbay_tools.sql_worker import EXHAUSTED, OK, Reply

Ask = Callable[..., Awaitable[Reply]]
"""Has a worker do `(verb, database, *arguments)` and gives its reply."""

# SQLite's messages quote the query, so of the gold's only these words may be repeated.
_SAFE_CAUSES = re.compile(
    r"no such (table|column|function)|syntax error|ambiguous column name|not authorized|empty query"
    r"|^timeout|^out of memory(, or a crash)?|^its worker is killed|^result too large"
    r"|Could not decode to UTF-8"
)
_VOLATILE = re.compile(
    r"""['"]now['"]|current_(date|time)|random|(date|time|julianday|unixepoch)\s*\(\s*('[^'%]*%[^']*'\s*)?\)"""
)


@dataclass(frozen=True)
class Rule:
    comparator: str
    """`bird` or `spider`."""
    parity: bool = False
    """Keeps two official quirks: Spider turns `value` into `1`, and a blank answer equals an empty result."""
    keep_distinct: bool = False

    def rewrite(self, sql: str) -> str:
        return spider_rewrite(sql, keep_distinct=self.keep_distinct) if self.comparator == "spider" else sql


@dataclass(frozen=True)
class Verdict:
    correct: bool | None
    """None if the gold is broken."""
    reason: str | None = None
    """It never quotes the gold."""
    gold_empty: bool = False
    status: str = OK
    """The worker's, for the query that failed: the gold if that is broken, else the answer."""


def is_volatile(sql: str) -> bool:
    """Whether the result may depend on the clock or on chance."""
    return _VOLATILE.search(sql.lower()) is not None


async def grade(ask: Ask, databases: Sequence[str], rule: Rule, gold: str, answer: str | None) -> Verdict:
    """The answer must give the gold's result on every database."""
    gold = rule.rewrite(gold)
    results = []
    for database in databases:
        status, result = await ask("gold", database, gold, rule.comparator)
        if status != OK:
            return _broken_gold(status, result)
        results.append(result)
    gold_empty = not any(count for _, count in results)
    if answer is None:
        return Verdict(False, "no query was submitted", gold_empty)
    if len(answer) > MAX_SQL_BYTES:
        return Verdict(False, f"the query has over {MAX_SQL_BYTES:,} characters", gold_empty)
    if rule.parity and rule.comparator == "spider":
        answer = answer.replace("value", "1")
    answer = rule.rewrite(answer)
    if answer == gold and not is_volatile(gold):
        return Verdict(True, None, gold_empty)
    ordered = "order by" in gold.lower()
    for database, (rows, _) in zip(databases, results, strict=True):
        against = rows, rule.comparator, ordered, rule.parity
        status, result = await ask("check", database, answer, *against)
        if status == EXHAUSTED:  # The gold's result may be an old one: does it still fit in its place?
            control_status, message = await ask("control", database, gold, *against)
            if control_status != OK:
                return _broken_gold(control_status, message)
        if status != OK:
            return Verdict(False, f"the query fails: {result}", gold_empty, status)
        if not result:
            return Verdict(False, "the result differs from the gold query's", gold_empty)
    return Verdict(True, None, gold_empty)


def _broken_gold(status: str, message: str) -> Verdict:
    cause = _SAFE_CAUSES.search(message)
    return Verdict(None, f"the gold query fails ({cause[0] if cause else 'SQL error'})", status=status)
