"""The steps of grading one SQL answer. The server and exported tasks share them, so they cannot differ."""

import marshal
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from taskbay_tools.sql import MAX_SQL_BYTES
from taskbay_tools.sql_compare import Row, spider_rewrite
from taskbay_tools.sql_worker import EXHAUSTED, OK, Reply

Ask = Callable[..., Awaitable[Reply]]
"""Has a worker do `(verb, database, *arguments)` and gives its reply."""

# SQLite's messages quote the query, so of the gold's only these words may be repeated.
_SAFE_CAUSES = re.compile(
    r"no such (table|column|function)|syntax error|ambiguous column name|not authorized|empty query"
    r"|^timeout|^out of memory(, or a crash)?|^its worker is killed|^result too large"
    r"|Could not decode to UTF-8"
)
_FENCE = re.compile(r"```sql\n(.*?)\n```", re.DOTALL)
_VOLATILE = re.compile(
    r"""['"]now['"]|current_(date|time)|random|(date|time|julianday|unixepoch)\s*\(\s*('[^'%]*%[^']*'\s*)?\)"""
)


@dataclass(frozen=True)
class Rule:
    comparator: str
    """`bird`, `spider` or `spider2`."""
    parity: bool = False
    """Keeps official quirks: `value` becomes `1`, a blank answer gives no rows, and `official_columns`."""
    keep_distinct: bool = False

    def rewrite(self, sql: str) -> str:
        return spider_rewrite(sql, keep_distinct=self.keep_distinct) if self.comparator == "spider" else sql


@dataclass(frozen=True)
class GoldTables:
    """Spider 2.0's gold."""

    results: list[list[list[Any]]]
    """The rows of each result that is right. With none, the gold query gives one."""
    columns: list[list[int]]
    """For each result, the columns that count. An empty list means all."""
    ignore_order: bool
    official_columns: list[list[int]] | None = None
    """Those that the official evaluator counts, where it misreads the list."""

    def counted(self, results: Sequence[Sequence[Sequence[Any]]], *, parity: bool) -> list[list[Row]]:
        """`results` with only the columns that count. Raises `IndexError`."""
        columns = self.official_columns if parity and self.official_columns else self.columns
        return [
            [tuple(row[number] for number in numbers or range(len(rows[0]))) for row in rows]
            for rows, numbers in zip(results, columns, strict=False)
        ]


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


async def grade(
    ask: Ask,
    databases: Sequence[str],
    rule: Rule,
    gold: str,
    answer: str | None,
    tables: GoldTables | None = None,
) -> Verdict:
    """The answer must give the gold's result on every database, or match one of Spider 2.0's `tables`."""
    if tables:
        return await _grade_by_tables(ask, databases[0], rule, gold, answer, tables)
    gold = rule.rewrite(gold)
    results = []
    for database in databases:
        status, result = await ask("gold", database, gold, rule.comparator)
        if status != OK:
            return _broken_gold(status, result)
        results.append(result)
    gold_empty = not any(count for _, count in results)
    if answer is None or len(answer) > MAX_SQL_BYTES:
        return _not_run(answer, gold_empty)
    if rule.parity and rule.comparator == "spider":
        answer = answer.replace("value", "1")
    answer = rule.rewrite(answer)
    if answer == gold and not is_volatile(gold):
        return Verdict(True, None, gold_empty)
    ordered = "order by" in gold.lower()
    for database, (rows, _) in zip(databases, results, strict=True):
        against = rows, rule.comparator, ordered, rule.parity
        verdict = await _check(ask, database, answer, gold, against, gold_empty)
        if not verdict.correct:
            return verdict
    return Verdict(True, None, gold_empty)


async def _grade_by_tables(
    ask: Ask, database: str, rule: Rule, gold: str, answer: str | None, tables: GoldTables
) -> Verdict:
    results = tables.results
    if not results:
        status, result = await ask("gold", database, gold, rule.comparator)
        if status != OK:
            return _broken_gold(status, result)
        results = [marshal.loads(result[0])]
    try:
        counted = tables.counted(results, parity=rule.parity)
    except IndexError:
        return Verdict(None, "condition_cols lists a column that the gold result does not have")
    gold_empty = not all(counted)
    if answer is None or len(answer) > MAX_SQL_BYTES:
        return _not_run(answer, gold_empty)
    if fenced := _FENCE.search(answer):
        answer = fenced[1]
    against = marshal.dumps(counted), rule.comparator, not tables.ignore_order, False
    # With no gold query to run, the control shows that the gold results fit a worker.
    return await _check(ask, database, answer, "SELECT 1" if tables.results else gold, against, gold_empty)


async def _check(
    ask: Ask, database: str, answer: str, control: str, against: Sequence[object], gold_empty: bool
) -> Verdict:
    status, result = await ask("check", database, answer, *against)
    if status == EXHAUSTED:  # The gold's result may be an old one: does it still fit in its place?
        control_status, message = await ask("control", database, control, *against)
        if control_status != OK:
            return _broken_gold(control_status, message)
    if status != OK:
        return Verdict(False, f"the query fails: {result}", gold_empty, status)
    if not result:
        return Verdict(False, "the result differs from the gold query's", gold_empty)
    return Verdict(True, None, gold_empty)


def _not_run(answer: str | None, gold_empty: bool) -> Verdict:
    if answer is None:
        return Verdict(False, "no query was submitted", gold_empty)
    return Verdict(False, f"the query has over {MAX_SQL_BYTES:,} characters", gold_empty)


def _broken_gold(status: str, message: str) -> Verdict:
    cause = _SAFE_CAUSES.search(message)
    return Verdict(None, f"the gold query fails ({cause[0] if cause else 'SQL error'})", status=status)
