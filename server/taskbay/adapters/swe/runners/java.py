"""What Maven and Gradle print. Maven names no passing method, so a class or module stands for its tests."""

import re

from . import junit

# The rows' lists hold these two as if they were tests.
_UNNAMED_BUILD = "---NO TEST NAME FOUND YET---"
_FIRST_TOTALS = "__suite__"

_OUTCOMES = {"SUCCESS": "PASSED", "FAILURE": "FAILED", "SKIPPED": "SKIPPED"}
_SELECTION = re.compile(r".*-Dtest=(\S+)")
_RUNNING = re.compile(r"(?:\[INFO\]\s+)?Running\s+([A-Za-z0-9_$.]+)")
_BROKEN_METHOD = re.compile(r"\[ERROR\]\s+([A-Za-z0-9_$.]+)\.([A-Za-z0-9_]+|\$+)\b")
_TOTALS = re.compile(
    r"Tests run:\s*(\d{1,99}),\s*Failures:\s*(\d{1,99}),\s*Errors:\s*(\d{1,99}),\s*Skipped:\s*(\d{1,99})"
)
_INFO = re.compile(r"\[INFO\]\s+")
_MODULE_OUTCOME = re.compile(r"(?<=\S)\s+\.{2,}\s+(SUCCESS|FAILURE|SKIPPED)(?![^\s\[])")
_GRADLE_OUTCOME = re.compile(r"\s(PASSED|FAILED)(?:\s+\(\d+(?:\.\d+)?s\))?$")


def maven_builds(log: str) -> dict[str, str]:
    """One result per build, named by the last `-Dtest=` that the log shows before it."""
    results = {}
    name = _UNNAMED_BUILD
    for line in map(str.strip, log.split("\n")):
        if selection := _SELECTION.match(line):
            name = selection[1]
        if line.endswith(("BUILD SUCCESS", "BUILD FAILURE")):
            results[name] = _OUTCOMES[line.rpartition(" ")[2]]
    return results


def maven_classes(log: str) -> dict[str, str]:
    """Surefire's classes and broken methods, then any XML reports and builds in the log.

    Unlike the dataset's reader, this never passes a class that started and gave no result.
    """
    results: dict[str, str] = {}
    running = ""
    for line in map(str.strip, log.splitlines()):
        if started := _RUNNING.fullmatch(line):
            running = started[1]
        elif broken := _BROKEN_METHOD.match(line):
            crashed = "Exception" in line and "AssertionError" not in line
            results[f"{broken[1]}.{broken[2]}"] = "ERROR" if crashed else "FAILED"
            results.setdefault(broken[1], "FAILED")
        elif totals := _TOTALS.search(line):
            _, failures, errors, skipped = map(int, totals.groups())
            _, named, tail = line.rpartition(" in ")
            name = tail.strip().rstrip(".:;") if named else running
            if name:
                results.setdefault(name, _worst(FAILED=failures + errors, SKIPPED=skipped))
            running = ""
    return {**maven_builds(log), **junit.fragments(log), **results}


def maven_modules(log: str) -> dict[str, str]:
    """The reactor summary's modules, and the first line of totals."""
    results: dict[str, str] = {}
    for line in map(str.strip, log.splitlines()):
        info = _INFO.match(line)
        if info and (outcome := _MODULE_OUTCOME.search(line, info.end())):
            results[line[info.end() : outcome.start()]] = _OUTCOMES[outcome[1]]
        elif totals := _TOTALS.search(line):
            run, failures, errors, skipped = map(int, totals.groups())
            results.setdefault(_FIRST_TOTALS, _worst(FAILED=failures, ERROR=errors, SKIPPED=skipped == run))
    return results


def _worst(**counts: int) -> str:
    return next((status for status, count in counts.items() if count), "PASSED")


def gradle_console(log: str) -> dict[str, str]:
    """`Class > test PASSED`. Lines that start with `>` are Gradle's own tasks."""
    results = {}
    for line in map(str.strip, log.split("\n")):
        if not line.startswith(">") and (outcome := _GRADLE_OUTCOME.search(line, 2)):
            results[line[: outcome.start()].rstrip()] = outcome[1]
    return results
