"""What Maven and Gradle print, and the JUnit XML reports that a row's command prints after them.

Maven names no passing method, so a class or module stands for its tests.
"""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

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
_STATUS = {"failure": "FAILED", "error": "ERROR", "skipped": "SKIPPED"}
_CASE = re.compile(r"<testcase\b")
_ATTRIBUTE = re.compile(r'(?<!\w)(\w+)="([^"]*)"')
_UNCLOSED_CASE_CHARS = 4096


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
    return {**maven_builds(log), **fragments(log), **results}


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


def gradle_reports(log: str) -> dict[str, str]:
    """`name (class)`, from documents whose root is `testsuite`."""
    results = {}
    document: list[str] = []
    for line in log.split("\n"):
        start = line.lstrip()
        if start.startswith("<?xml"):
            document = [line]
        elif document:
            document.append(line)
            if start.startswith("</testsuite>"):
                for case in _cases("\n".join(document)):
                    name, owner = case.get("name", ""), case.get("classname")
                    title = f"{name} ({owner})" if name and owner else name
                    results[title] = _status(case, "skipped", "failure", "error")
                document = []
    return results


def suite_collections(log: str) -> dict[str, str]:
    """`class::name`, from documents whose root is `testsuites`."""
    results = {}
    for piece in log.split("</testsuites>")[:-1]:
        _, declaration, rest = piece.partition("<?xml")
        for case in _cases(f"{declaration}{rest}</testsuites>"):
            title = f"{case.get('classname')}::{case.get('name')}"
            results[title] = _status(case, "failure", "skipped", "error")
    return results


def fragments(log: str) -> dict[str, str]:
    """`class name`, from `testcase` tags in any text. Entities stay escaped, as in the rows' lists."""
    results = {}
    last_close = log.rfind("</testcase>")
    position = 0
    while (case := _CASE.search(log, position)) and (tag_end := log.find(">", case.end())) >= 0:
        tag = log[case.end() : tag_end]
        attributes = dict(_ATTRIBUTE.findall(tag))
        position = tag_end + 1
        name, owner = attributes.get("name"), attributes.get("classname")
        if not name:
            continue
        if tag.rstrip().endswith("/"):
            body = ""
        elif position <= last_close:
            body = log[position : log.index("</testcase>", position)]
            position += len(body)
        else:
            body = log[position : position + _UNCLOSED_CASE_CHARS]
        found = (status for child, status in _STATUS.items() if f"<{child}" in body)
        results[f"{owner} {name}".strip() if owner else name] = next(found, "PASSED")
    return results


def _cases(document: str) -> Iterator[ElementTree.Element]:
    try:
        return ElementTree.fromstring(document).iterfind(".//testcase")
    except (ElementTree.ParseError, ValueError):
        return iter(())


def _status(case: ElementTree.Element, *children: str) -> str:
    return next((_STATUS[child] for child in children if case.find(child) is not None), "PASSED")
