"""Readers of test runners' output, under the names that SWE-rebench-V2 rows give in `log_parser`.

A row's test lists hold whatever the dataset's own reader made of the log, quirks included, so
each reader here must spell names the same way. Logs come from untrusted code: every pattern runs
in linear time, which is what the lookbehinds are for. Standard library only.
"""

import re
from collections.abc import Callable
from functools import partial

from . import java, javascript, python

Parser = Callable[[str], dict[str, str]]

_STATUSES = {
    **dict.fromkeys(["PASS", "PASSED", "ok", "✓"], "PASSED"),
    **dict.fromkeys(["FAIL", "FAILED", "✕", "×"], "FAILED"),
    **dict.fromkeys(["SKIP", "○", "↓"], "SKIPPED"),
}


def _by_line(pattern: str) -> Parser:
    """For a runner that gives each test a line with its `name` and `status`. The last report wins."""
    report = re.compile(pattern)

    def parse(log: str) -> dict[str, str]:
        matches = (report.match(line.strip()) for line in log.split("\n"))
        return {match["name"]: _STATUSES[match["status"]] for match in matches if match}

    return parse


PARSERS: dict[str, Parser] = {
    "parse_log_pytest": python.summary,
    "parse_log_pytest_options": partial(python.summary, short_paths=True),
    "parse_log_pytest_v2": python.coloured,
    "parse_log_gotest": _by_line(r"--- (?P<status>PASS|FAIL|SKIP): (?=.*\)$)(?P<name>.+) \(.."),
    # Doc tests and `should panic` tests have spaces in their names, and are in no row's lists.
    "parse_log_cargo": _by_line(r"test\s+(?P<name>\S+)\s+\.\.\.\s+(?P<status>ok|FAILED)$"),
    # Automake's `make check`.
    "parse_log_jq": _by_line(r"(?P<status>PASS|FAIL):\s(?P<name>.+)"),
    "parse_log_jest": _by_line(r"(?P<status>[✓✕○])\s(?P<name>.+?)(\s\(\d+\s*m?s\))?$"),
    # `jest --json`, as the row's command rewrites it.
    "parse_log_jest_json": _by_line(r"\[(?P<status>PASSED|FAILED)\]\s(?P<name>.+)"),
    "parse_log_vitest": _by_line(r"(?P<status>[✓×↓])\s(?P<name>.+?)(\s\d+\s*m?s?|\s\[skipped\])?$"),
    "parse_log_js": javascript.mocha_failure_headers,
    "parse_log_js_2": javascript.mocha,
    "parse_log_js_4": javascript.any_symbol,
    "parse_log_npx": javascript.mocha_last_wins,
    "parse_log_maven": java.maven_builds,
    "parse_java_mvn": java.maven_classes,
    "parse_log_java_mvn": java.maven_classes,
    "parse_java_mvn_v2": java.maven_modules,
    "parse_log_java_mvn_v2": java.maven_modules,
    # Lines that start with `>` are Gradle's own tasks.
    "parse_log_gradle_custom": _by_line(
        r"(?P<name>[^>].*?\S)\s+(?P<status>PASSED|FAILED)(\s+\(\d+(\.\d+)?s\))?$"
    ),
    "parse_log_gradlew_v1": java.gradle_reports,
    "parse_combined_test_reports": java.suite_collections,
    "parse_log_junit": java.fragments,
    "parse_log_sbt": java.fragments,
}
"""Each gives {test name: PASSED, FAILED, ERROR, SKIPPED or XFAIL}."""

_DURATION = r"\s*\d+(?:\.\d+)?\s*m?s\s*"
_TIMINGS = (
    re.compile(rf"\[{_DURATION}\]\s*$", re.IGNORECASE),
    re.compile(r"(?<!\s)\s+in\s+\d+(?:\.\d+)?\s+m?sec\b", re.IGNORECASE),
    re.compile(rf"\({_DURATION}\)\s*$", re.IGNORECASE),
)


def strip_timing(name: str) -> str:
    """A test's name without its duration. Apply it once to both the parsed and the expected names."""
    for timing in _TIMINGS:
        name = timing.sub("", name)
    return name.strip()
