"""Readers of test runners' output, under the names that SWE-rebench-V2 rows give in `log_parser`.

A row's test lists hold whatever the dataset's own reader made of the log, quirks included, so
each reader here must spell names the same way. Logs come from untrusted code: every pattern runs
in linear time, which is what the lookbehinds are for. Standard library only.
"""

import re
from collections.abc import Callable

from . import compiled, java, javascript, junit, python

_PARSERS: dict[str, Callable[[str], dict[str, str]]] = {
    "parse_log_pytest": python.summary,
    "parse_log_pytest_options": python.summary_with_short_paths,
    "parse_log_pytest_v2": python.coloured,
    "parse_log_gotest": compiled.go_test,
    "parse_log_cargo": compiled.cargo,
    "parse_log_jq": compiled.automake,
    "parse_log_jest": javascript.jest,
    "parse_log_jest_json": javascript.jest_json,
    "parse_log_vitest": javascript.vitest,
    "parse_log_js": javascript.mocha_failure_headers,
    "parse_log_js_2": javascript.mocha,
    "parse_log_js_4": javascript.any_symbol,
    "parse_log_npx": javascript.mocha_last_wins,
    "parse_log_maven": java.maven_builds,
    "parse_java_mvn": java.maven_classes,
    "parse_log_java_mvn": java.maven_classes,
    "parse_java_mvn_v2": java.maven_modules,
    "parse_log_java_mvn_v2": java.maven_modules,
    "parse_log_gradle_custom": java.gradle_console,
    "parse_log_gradlew_v1": junit.gradle_reports,
    "parse_combined_test_reports": junit.suite_collections,
    "parse_log_junit": junit.fragments,
    "parse_log_sbt": junit.fragments,
}

_DURATION = r"\s*\d+(?:\.\d+)?\s*m?s\s*"
_TIMINGS = (
    re.compile(rf"\[{_DURATION}\]\s*$", re.IGNORECASE),
    re.compile(r"(?<!\s)\s+in\s+\d+(?:\.\d+)?\s+m?sec\b", re.IGNORECASE),
    re.compile(rf"\({_DURATION}\)\s*$", re.IGNORECASE),
)


def parser_for(name: str) -> Callable[[str], dict[str, str]] | None:
    """A function from a log to {test name: PASSED, FAILED, ERROR, SKIPPED or XFAIL}, if we have one."""
    return _PARSERS.get(name)


def strip_timing(name: str) -> str:
    """A test's name without its duration. Apply it once to both the parsed and the expected names."""
    for timing in _TIMINGS:
        name = timing.sub("", name)
    return name.strip()
