"""What one test run shows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from taskbay.grading.faults import GradingError

from ..runners import strip_timing
from .parsers import EXIT_CODE, named_as_failed, parse, test_output
from .reports import Report
from .suite import ABSENT, Suite

_CLOSING_LINE = re.compile(r"^Ran \d+ tests? in |\d passed|^=+ tests finished: ", re.MULTILINE)
_REPORTLESS_RUNNERS = ("runtests.py", "bin/test", "unittest")


@dataclass(frozen=True)
class Results:
    resolved: bool
    resolved_upstream: bool
    counts: dict[str, dict[str, int]]
    """For each group of tests, how many ended as expected, and out of how many."""
    doubts: frozenset[tuple[str, str]] = field(repr=False)
    """Accepted results that fall short of a proven pass, as (test, what is wrong)."""

    @property
    def info(self) -> dict[str, Any]:
        return {"tests": self.counts, "raw_reward": float(self.resolved_upstream)}

    @property
    def shortfall(self) -> str | None:
        if self.resolved:
            return None
        missed = [
            f"{count['total'] - count['ok']} of {count['total']} {label}"
            for label, count in self.counts.items()
            if count["ok"] < count["total"]
        ]
        return f"not as expected: {', '.join(missed) or 'the run has other tests than the task lists'}"


def read_results(suite: Suite, log: str, xml: str) -> Results:
    """The family's own rule. Raises `GradingError` if the run says nothing of the expected tests."""
    if (output := test_output(log)) is None:
        raise GradingError("the test run did not finish")
    report = Report(xml)
    spell = strip_timing if suite.timed_names else str
    # Where stdout and stderr were saved out of order, the results lie outside the markers.
    # So does OpenSWE's exit code, which its scripts print after markers of their own.
    inside = {} if suite.parser == "openswe" else _statuses(suite, output, report)
    parsed = inside or _statuses(suite, log.replace("\r", "\n"), report)
    statuses = {spell(name): status for name, status in parsed.items()}
    listed = {spell(name) for group in suite.expected for name in group.names}
    if listed.isdisjoint(statuses):
        raise GradingError("the test run reported none of the expected tests")
    counts: dict[str, dict[str, int]] = {}
    accepted: dict[str, str] = {}
    resolved = resolved_upstream = not suite.closed or statuses.keys() <= listed
    for group in suite.expected:
        found = {name: statuses.get(name, ABSENT) for name in map(spell, group.names)}
        good = {name: status for name, status in found.items() if status in group.accepted}
        counts[group.label] = {"ok": len(good), "total": len(found)}
        resolved &= len(good) == len(found)
        resolved_upstream &= set(found.values()) <= {*group.accepted, *group.accepted_upstream}
        if "PASSED" in group.accepted and ABSENT not in group.accepted:
            accepted |= good
    return Results(resolved, resolved_upstream, counts, frozenset(_doubts(suite, accepted, output, report)))


def _statuses(suite: Suite, output: str, report: Report) -> dict[str, str]:
    if suite.parser == "junit":
        names = (name for group in suite.expected for name in group.names)
        return {name: status for name in names if (status := report.exact_status(name))}
    return parse(suite, output)


def _doubts(suite: Suite, accepted: dict[str, str], output: str, report: Report) -> Iterator[tuple[str, str]]:
    # The code under test can raise a skip or an expected failure.
    yield from ((name, status) for name, status in accepted.items() if status != "PASSED")
    passed = [name for name, status in accepted.items() if status == "PASSED"]
    if suite.reports and not report.cases:
        yield "", "no report"
    elif suite.parser == "openswe":
        yield from (case for case in report.cases.items() if case[1] != "PASSED" and EXIT_CODE in passed)
    elif suite.reports:
        yield from (
            (name, f"report: {found}") for name in passed if (found := report.status(name)) != "PASSED"
        )
    if not report.cases and any(runner in suite.command for runner in _REPORTLESS_RUNNERS):
        if not _CLOSING_LINE.search(output):
            yield "", "no closing line"
        yield from ((name, "also failed") for name in set(named_as_failed(output)).intersection(passed))
