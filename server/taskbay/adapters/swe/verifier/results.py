"""From a test log to each test's status, and what those prove."""

import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from taskbay.adapters.swe.verifier import upstream
from taskbay.adapters.swe.verifier.reports import Report
from taskbay.adapters.swe.verifier.runners import PARSERS, strip_timing
from taskbay.grading.faults import GradingError

if TYPE_CHECKING:
    from taskbay.adapters.swe.verifier.suite import Suite

ABSENT = "ABSENT"
"""The status of a test that the run did not mention."""
EXIT_CODE = "exit code"
"""The one "test" of a script that gives only its exit code."""
START, END = ">>>>> Start Test Output", ">>>>> End Test Output"
EXIT_STATUS = ">>>>> Test Exit Code"
"""Before the status of the test command in a row's own script, as swebench 5 records it."""
PRO_RESULTS = ">>>>> Parsed Results"
"""Before the JSON that the parser of a SWE-bench Pro instance wrote."""

Doubt = tuple[str, str]
"""An accepted result that falls short of a proven pass, as (test, what is wrong)."""

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_SUMMARY = re.compile(r"^(PASSED|FAILED|ERROR|XFAIL|XPASS) +(.+)", re.MULTILINE)
_ID_WITH_PARAMETERS = re.compile(r"[^\[ ]*\[.*?\](?= - |$)")
_MOST_DASHES = 32
_FAILURES = (
    # unittest: a test's own line, then the heading of its traceback with the docstring's line below it.
    re.compile(r"^(.+) \.\.\. (?:FAIL|ERROR)$", re.MULTILINE),
    re.compile(r"^(?:FAIL|ERROR): (\S+ \(\S+\)).*(?=\n(.*))", re.MULTILINE),
    # The same two of SymPy's runner.
    re.compile(r"^(test_\w+) [FE]\b", re.MULTILINE),
    re.compile(r"^_* \S+\.py:(test_\w+) _*$", re.MULTILINE),
)
_CLOSING_LINE = re.compile(r"^Ran \d+ tests? in |\d passed|^=+ tests finished: ", re.MULTILINE)
# How karma, mocha, jest, TAP, jasmine and OpenLayers' own runner say that some tests ran.
_SOME_RAN = re.compile(
    r"(Executed |TOTAL: |Tests: +|^# tests )[1-9]|Test Suites: .{0,200}\b[1-9]\d* total"
    r"|(?<!\d)[1-9]\d* (passing|specs?, \d+ failure)|': ok$",
    re.MULTILINE,
)
_PARSERS_OF_ROWS = ("swebench_named_log", "pro")
_REPORTLESS_RUNNERS = ("runtests.py", "bin/test", "unittest")


@dataclass(frozen=True, repr=False)
class Expected:
    label: str
    names: tuple[str, ...]
    accepted: tuple[str, ...]
    accepted_upstream: tuple[str, ...] = ()
    """Further statuses, which only the benchmark's own harness lets through."""


class NoResultsError(GradingError):
    """The run came to its end, and reported none of the expected tests."""


@dataclass(frozen=True)
class Results:
    shortfall: str | None
    """Why the family's rule gives 0, or None for 1."""
    info: dict[str, Any]
    doubts: frozenset[Doubt] = field(repr=False)

    @property
    def resolved(self) -> bool:
        return self.shortfall is None


def read_results(suite: "Suite", log: str, xml: str) -> Results:
    """The family's own rule. Raises `GradingError` if the run says nothing of the expected tests."""
    output = log = log.replace("\r\n", "\n").replace("\r", "\n")
    if START in log:
        # The last end marker, because the code under test may print one of its own.
        output, finished, _ = log.partition(START)[2].rpartition(END)
        if not finished:
            raise GradingError("the test run did not finish")
    report = Report(xml)
    spell = strip_timing if suite.raw_names else str
    # Where stdout and stderr were saved out of order, the results lie outside the markers.
    # So does OpenSWE's exit code, which its scripts print after markers of their own.
    inside = {} if suite.parser == "openswe" else _statuses(suite, output, report)
    parsed = inside or _statuses(suite, log, report)
    statuses = {spell(name): status for name, status in parsed.items()}
    listed = {spell(name) for group in suite.expected for name in group.names}
    if suite.fail_only:
        if not statuses and not _SOME_RAN.search(uncoloured(output)):
            raise NoResultsError("the test run does not show that any test ran")
    elif listed.isdisjoint(statuses):
        raise NoResultsError("the test run reported none of the expected tests")
    counts: dict[str, dict[str, int]] = {}
    accepted: dict[str, str] = {}
    missed = []
    has_extra_tests = suite.closed and not statuses.keys() <= listed
    resolved_upstream = not has_extra_tests
    for group in suite.expected:
        found = {name: statuses.get(name, ABSENT) for name in map(spell, group.names)}
        good = {name: status for name, status in found.items() if status in group.accepted}
        counts[group.label] = {"ok": len(good), "total": len(found)}
        if len(good) < len(found):
            missed.append(f"{len(found) - len(good)} of {len(found)} {group.label}")
        resolved_upstream &= set(found.values()) <= {*group.accepted, *group.accepted_upstream}
        if suite.fail_only or ("PASSED" in group.accepted and ABSENT not in group.accepted):
            accepted |= good
    if has_extra_tests and not missed:
        missed.append("the run has other tests than the task lists")
    if _hides_failure(log, statuses):
        missed.append("the test command failed, though its output shows no failure")
        resolved_upstream = False
    if suite.fail_only and "PASSED" not in statuses.values():  # To such a parser, silence is a pass.
        accepted = {name: "PASSED" if status == ABSENT else status for name, status in accepted.items()}
    shortfall = f"not as expected: {', '.join(missed)}" if missed else None
    info = {"tests": counts, "raw_reward": float(resolved_upstream)}
    return Results(shortfall, info, frozenset(_doubts(suite, accepted, output, report)))


def _hides_failure(log: str, statuses: dict[str, str]) -> bool:
    # The last status, because the code under test may print one of its own.
    codes = re.findall(rf"^{EXIT_STATUS}: (\d+)$", log, re.MULTILINE)
    has_failed = bool(codes) and codes[-1] != "0"
    return has_failed and bool(statuses) and {"FAILED", "ERROR"}.isdisjoint(statuses.values())


def _statuses(suite: "Suite", output: str, report: Report) -> dict[str, str]:
    """Raises `GradingError` if a benchmark's own parser fails."""
    listed = {name for group in suite.expected for name in group.names}
    if suite.parser == "junit":
        return {name: status for name in listed if (status := report.exact_status(name))}
    text = output if suite.raw_names else uncoloured(output)
    if own := _OWN.get(suite.parser):
        return own(text, listed)
    if parser := PARSERS.get(suite.parser):
        statuses = parser(text)
    else:
        statuses = upstream.ask(suite.parser, log=output, **suite.parser_input)
    # Those parsers cut a pytest id at its first space, but a row may list it whole.
    if spaced := {name for name in listed - statuses.keys() if " " in name and "::" in name}:
        whole = _pytest_summary(uncoloured(output), spaced)
        statuses |= {name: whole[name] for name in spaced & whole.keys()}
    if suite.parser == "swebench_named_log" and not suite.fail_only:
        statuses |= _cut_ids(listed - statuses.keys(), statuses)
    return statuses


def _cut_ids(names: set[str], statuses: dict[str, str]) -> dict[str, str]:
    """An id that is cut off inside its brackets stands for all that begin so, if they agree."""
    found = {}
    for name in names:
        if name.count("[") > name.count("]"):
            matches = [status for whole, status in statuses.items() if whole.startswith(name)]
            if matches:
                agree = len({status in ("PASSED", "XFAIL") for status in matches}) == 1
                found[name] = matches[0] if agree else "FAILED"
    return found


def _doubts(suite: "Suite", accepted: dict[str, str], output: str, report: Report) -> Iterator[Doubt]:
    # The code under test can raise a skip or an expected failure.
    yield from ((name, status) for name, status in accepted.items() if status != "PASSED")
    passed = [name for name, status in accepted.items() if status == "PASSED"]
    if suite.reports and not report.cases:
        yield "", "no report"
    elif suite.parser == "openswe":
        yield from (case for case in report.cases.items() if case[1] != "PASSED" and EXIT_CODE in passed)
    elif suite.reports:
        look_up = report.status_by_title if suite.parser in _PARSERS_OF_ROWS else report.status
        yield from ((name, f"report: {found}") for name in passed if (found := look_up(name)) != "PASSED")
    if suite.fail_only and not _SOME_RAN.search(uncoloured(output)):
        yield "", "no summary"
    if not report.cases and any(runner in suite.command for runner in _REPORTLESS_RUNNERS):
        if not _CLOSING_LINE.search(output):
            yield "", "no closing line"
        # The benchmark's parsers let the last word win, even an "ok" that the code under test prints.
        matches = (match for pattern in _FAILURES for match in pattern.finditer(output))
        failed = {name.strip() for match in matches for name in match.groups()}
        yield from ((name, "also failed") for name in failed.intersection(passed))


def pytest_id(text: str, listed: Container[str] = ()) -> str:
    """`text` less the message that pytest puts after " - ". An id may hold that too, so a listed one wins."""
    parts = text.strip().split(" - ", _MOST_DASHES)
    for end in range(len(parts), 0, -1):
        if (name := " - ".join(parts[:end])) in listed:
            return name
    match = _ID_WITH_PARAMETERS.match(text.strip())
    return match[0] if match else parts[0].strip()


def uncoloured(text: str) -> str:
    return _COLOUR.sub("", text)


def _pytest_summary(output: str, listed: Container[str]) -> dict[str, str]:
    """The lines of `-rA`, with ids that keep their spaces."""
    return {pytest_id(rest, listed): status for status, rest in _SUMMARY.findall(output)}


def _r2e(output: str, listed: Container[str]) -> dict[str, str]:
    """pytest's summary, with names that leave out the file."""
    statuses = {}
    # Only the first summary, as in the recorded results, where tests that run pytest print several.
    heading = "short test summary info"
    for line in output.partition(heading)[2].partition(heading)[0].split("\n"):
        if status := next((word for word in ("PASSED", "FAILED", "ERROR") if word in line), None):
            statuses[pytest_id(".".join(line.split("::")[1:]), listed)] = status
    return statuses


def _openswe(output: str, listed: Container[str]) -> dict[str, str]:
    codes = re.findall(r"^OPENSWE_EXIT_CODE=(\d+)$", output, re.MULTILINE)
    return {EXIT_CODE: "PASSED" if codes[-1] == "0" else "FAILED"} if codes else {}


def _pro(output: str, listed: Container[str]) -> dict[str, str]:
    """The instance's own parser has run already. A name that it gives twice passes if either does."""
    try:
        tests = json.loads(output.rpartition(PRO_RESULTS)[2])["tests"]
        passes_last = sorted(tests, key=lambda test: test["status"] == "PASSED")
        return {str(test["name"]): str(test["status"]) for test in passes_last}
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}


_OWN = {"pytest_summary": _pytest_summary, "r2e": _r2e, "openswe": _openswe, "pro": _pro}
