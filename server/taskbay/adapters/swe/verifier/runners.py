"""Readers of test runners' output, under the names that SWE-rebench-V2 rows give in `log_parser`.

A row's test lists hold whatever the dataset's own reader made of the log, quirks included, so
each reader here must spell names the same way. Logs come from untrusted code: every pattern runs
in linear time, which is what the lookbehinds are for.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from xml.etree import ElementTree

Parser = Callable[[str], dict[str, str]]

_STATUSES = {
    **dict.fromkeys(["PASS", "PASSED", "SUCCESS", "ok", "✓"], "PASSED"),
    **dict.fromkeys(["FAIL", "FAILED", "FAILURE", "✕", "×"], "FAILED"),
    **dict.fromkeys(["SKIP", "SKIPPED", "○", "↓"], "SKIPPED"),
}
_DURATION = r"\s*\d+(?:\.\d+)?\s*m?s\s*"
_TIMINGS = (
    re.compile(rf"\[{_DURATION}\]\s*$", re.IGNORECASE),
    re.compile(r"(?<!\s)\s+in\s+\d+(?:\.\d+)?\s+m?sec\b", re.IGNORECASE),
    re.compile(rf"\({_DURATION}\)\s*$", re.IGNORECASE),
)


def _by_line(pattern: str) -> Parser:
    """For a runner that gives each test a line with its `name` and `status`. The last report wins."""
    report = re.compile(pattern)

    def parse(log: str) -> dict[str, str]:
        matches = (report.match(line.strip()) for line in log.split("\n"))
        return {match["name"]: _STATUSES[match["status"]] for match in matches if match}

    return parse


def strip_timing(name: str) -> str:
    """A test's name without its duration. Apply it once to both the parsed and the expected names."""
    for timing in _TIMINGS:
        name = timing.sub("", name)
    return name.strip()


# pytest. Ids end at their first space, as they do in the rows' lists.
_VERDICTS = ("PASSED", "FAILED", "SKIPPED", "ERROR")
_COLOUR_OR_CONTROL = re.compile(r"\[\d+m|[\x01-\x09\x0b-\x1f]")


def _pytest(log: str, *, short_paths: bool = False, status_may_trail: bool = False) -> dict[str, str]:
    """The `STATUS id` lines of `-rA`. `short_paths` cuts an absolute path in a parameter to its last part."""
    results: dict[str, str] = {}
    for line in log.split("\n"):
        if line.startswith("FAILED"):
            line = line.replace(" - ", " ")
        words = line.split(maxsplit=2)
        if len(words) < 2:
            continue
        status, name = words[:2]
        if status_may_trail and line.endswith(_VERDICTS) and not line.startswith(_VERDICTS):
            status, name = name, status
        elif not line.startswith((*_VERDICTS, "XFAIL ")):
            continue
        if short_paths:
            name = _shorten_path(name)
        if status == "XFAIL":
            # The lists were made without XFAIL lines, so one must not hide a pass of the same cut id.
            results.setdefault(name, status)
        else:
            results[name] = status if status in _VERDICTS else "ERROR"
    return results


def _coloured_pytest(log: str) -> dict[str, str]:
    """As `_pytest`, through colour codes, and also the `id STATUS` lines of an old `-v`."""
    return _pytest(_COLOUR_OR_CONTROL.sub("", log), status_may_trail=True)


def _shorten_path(name: str) -> str:
    test, _, rest = name.partition("[")
    parameter, closed, _ = rest.rpartition("]")
    if not closed:
        return name
    if parameter.startswith("/") and not parameter.startswith("//") and "*" not in parameter:
        parameter = parameter[parameter.rindex("/") :]
    return f"{test}[{parameter}]"


# mocha, and other runners that put a symbol before each test's title.
_MOCHA_TIME = re.compile(r"(?<=\S)\s+\(\d+(?:ms)?\)$")
_ANY_TIME = re.compile(r"(?:\(\s*)?(?<!\d)\d+(?:\.\d+)?\s*m?s\s*\)?$", re.IGNORECASE)
_OPENING = re.compile(r"\s\(")

_MOCHA_MARK = re.compile(r"(✔|-|\d+\))\s+")
_WARNED_FAILURE = re.compile(r"\[W\]\s*\d+\)\s+")

_SYMBOLS = {
    **dict.fromkeys("✔✓", "PASSED"),
    **dict.fromkeys("✘✖×", "FAILED"),
    **dict.fromkeys("○◌◦⚪", "SKIPPED"),
}
_SKIP_NOTES = ("(skipped)", "[skip]", "[skipped]", "[pending]", "[todo]")


def _mocha(log: str, *, headers_only: bool = False) -> dict[str, str]:
    """mocha's spec reporter. A failure is any numbered line, or only `1) title:` and `[W] 1) title`."""
    results: dict[str, str] = {}
    for line in map(str.strip, log.splitlines()):
        status, title = _mocha_line(line)
        if headers_only and (warned := _WARNED_FAILURE.match(line)):
            _record(results, "FAILED", line[warned.end() :])
        elif status != "FAILED" or not headers_only:
            _record(results, status, title)
        elif title.endswith(":"):
            _record(results, status, title[:-1])
    return results


def _mocha_last_wins(log: str) -> dict[str, str]:
    """mocha's spec reporter without pending tests. A failure loses its last bracketed remark."""
    results = {}
    for line in log.splitlines():
        status, title = _mocha_line(line.strip())
        if status == "PASSED":
            results[_MOCHA_TIME.sub("", title)] = status
        elif status == "FAILED":
            results[_without_remark(title)] = status
    return results


def _any_symbol(log: str) -> dict[str, str]:
    """Any runner that starts a line with a tick, a cross or a ring."""
    results: dict[str, str] = {}
    for line in map(str.strip, log.splitlines()):
        if status := _SYMBOLS.get(line[:1]):
            title = line[1:].strip()
            if title.startswith("[") and "]:" in title:
                title = title.partition("]:")[2].strip()
            _record(results, status, title[1:] if title.startswith(":") else title)
        elif any(note in line.lower() for note in _SKIP_NOTES):
            for note in _SKIP_NOTES:
                line = line.replace(note, "")
            _record(results, "SKIPPED", line)
    return results


def _mocha_line(line: str) -> tuple[str, str]:
    """The status and title on a line, or two empty strings."""
    mark = _MOCHA_MARK.match(line)
    if not mark:
        return "", ""
    return {"✔": "PASSED", "-": "SKIPPED"}.get(mark[1], "FAILED"), line[mark.end() :]


def _record(results: dict[str, str], status: str, title: str) -> None:
    """Titles repeat across suites, so a pass never replaces another report."""
    name = _ANY_TIME.sub("", title.strip()).strip()
    if name and not (status == "PASSED" and name in results):
        results[name] = status


def _without_remark(title: str) -> str:
    if not title.endswith(")"):
        return title
    opening = _OPENING.search(title, title.rfind(")", 0, -1) + 1, len(title) - 2)
    return title[: opening.start()].rstrip() if opening else title


# Maven, Gradle and JUnit reports. Maven names no passing method, so a class or module stands for its tests.

# The rows' lists hold these two as if they were tests.
_UNNAMED_BUILD = "---NO TEST NAME FOUND YET---"
_FIRST_TOTALS = "__suite__"

_SELECTION = re.compile(r".*-Dtest=(\S+)")
_RUNNING = re.compile(r"(?:\[INFO\]\s+)?Running\s+([A-Za-z0-9_$.]+)")
_BROKEN_METHOD = re.compile(r"\[ERROR\]\s+([A-Za-z0-9_$.]+)\.([A-Za-z0-9_]+|\$+)\b")
_TOTALS = re.compile(
    r"Tests run:\s*(\d{1,99}),\s*Failures:\s*(\d{1,99}),\s*Errors:\s*(\d{1,99}),\s*Skipped:\s*(\d{1,99})"
)
_INFO = re.compile(r"\[INFO\]\s+")
_MODULE_OUTCOME = re.compile(r"(?<=\S)\s+\.{2,}\s+(SUCCESS|FAILURE|SKIPPED)(?![^\s\[])")
_XML_STATUSES = {"failure": "FAILED", "error": "ERROR", "skipped": "SKIPPED"}
_SUITE_END = re.compile(r"\n[^\S\n]*</testsuite>.*")
_CASE = re.compile(r"<testcase\b")
_ATTRIBUTE = re.compile(r'(?<!\w)(\w+)="([^"]*)"')
_UNCLOSED_CASE_CHARS = 4096


def _maven_builds(log: str) -> dict[str, str]:
    """One result per build, named by the last `-Dtest=` that the log shows before it."""
    results = {}
    name = _UNNAMED_BUILD
    for line in map(str.strip, log.split("\n")):
        if selection := _SELECTION.match(line):
            name = selection[1]
        if line.endswith(("BUILD SUCCESS", "BUILD FAILURE")):
            results[name] = _STATUSES[line.rpartition(" ")[2]]
    return results


def _maven_classes(log: str) -> dict[str, str]:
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
    return {**_maven_builds(log), **_junit_fragments(log), **results}


def _maven_modules(log: str) -> dict[str, str]:
    """The reactor summary's modules, and the first line of totals."""
    results: dict[str, str] = {}
    for line in map(str.strip, log.splitlines()):
        info = _INFO.match(line)
        if info and (outcome := _MODULE_OUTCOME.search(line, info.end())):
            results[line[info.end() : outcome.start()]] = _STATUSES[outcome[1]]
        elif totals := _TOTALS.search(line):
            run, failures, errors, skipped = map(int, totals.groups())
            results.setdefault(_FIRST_TOTALS, _worst(FAILED=failures, ERROR=errors, SKIPPED=skipped == run))
    return results


def _worst(**counts: int) -> str:
    return next((status for status, count in counts.items() if count), "PASSED")


def _gradle_reports(log: str) -> dict[str, str]:
    """`name (class)`, from documents whose root is `testsuite`."""
    results = {}
    for piece in f"\n{log}".split("\n<?xml")[1:]:
        if end := _SUITE_END.search(piece):
            for case in _cases(f"<?xml{piece[: end.end()]}"):
                name, owner = case.get("name", ""), case.get("classname")
                title = f"{name} ({owner})" if name and owner else name
                results[title] = _status(case, "skipped", "failure", "error")
    return results


def _junit_collections(log: str) -> dict[str, str]:
    """`class::name`, from documents whose root is `testsuites`."""
    results = {}
    for piece in log.split("</testsuites>")[:-1]:
        _, declaration, rest = piece.partition("<?xml")
        for case in _cases(f"{declaration}{rest}</testsuites>"):
            title = f"{case.get('classname')}::{case.get('name')}"
            results[title] = _status(case, "failure", "skipped", "error")
    return results


def _junit_fragments(log: str) -> dict[str, str]:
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
        found = (status for child, status in _XML_STATUSES.items() if f"<{child}" in body)
        results[f"{owner} {name}".strip() if owner else name] = next(found, "PASSED")
    return results


def _cases(document: str) -> Iterator[ElementTree.Element]:
    try:
        return ElementTree.fromstring(document).iterfind(".//testcase")
    except (ElementTree.ParseError, ValueError):
        return iter(())


def _status(case: ElementTree.Element, *children: str) -> str:
    return next((_XML_STATUSES[child] for child in children if case.find(child) is not None), "PASSED")


PARSERS: dict[str, Parser] = {
    "parse_log_pytest": _pytest,
    "parse_log_pytest_options": partial(_pytest, short_paths=True),
    "parse_log_pytest_v2": _coloured_pytest,
    "parse_log_gotest": _by_line(r"--- (?P<status>PASS|FAIL|SKIP): (?=.*\)$)(?P<name>.+) \(.."),
    # Doc tests and `should panic` tests have spaces in their names, and are in no row's lists.
    "parse_log_cargo": _by_line(r"test\s+(?P<name>\S+)\s+\.\.\.\s+(?P<status>ok|FAILED)$"),
    # Automake's `make check`.
    "parse_log_jq": _by_line(r"(?P<status>PASS|FAIL):\s(?P<name>.+)"),
    "parse_log_jest": _by_line(r"(?P<status>[✓✕○])\s(?P<name>.+?)(\s\(\d+\s*m?s\))?$"),
    # `jest --json`, as the row's command rewrites it.
    "parse_log_jest_json": _by_line(r"\[(?P<status>PASSED|FAILED)\]\s(?P<name>.+)"),
    "parse_log_vitest": _by_line(r"(?P<status>[✓×↓])\s(?P<name>.+?)(\s\d+\s*m?s?|\s\[skipped\])?$"),
    "parse_log_js": partial(_mocha, headers_only=True),
    "parse_log_js_2": _mocha,
    "parse_log_js_4": _any_symbol,
    "parse_log_npx": _mocha_last_wins,
    "parse_log_maven": _maven_builds,
    "parse_java_mvn": _maven_classes,
    "parse_log_java_mvn": _maven_classes,
    "parse_java_mvn_v2": _maven_modules,
    "parse_log_java_mvn_v2": _maven_modules,
    # Lines that start with `>` are Gradle's own tasks.
    "parse_log_gradle_custom": _by_line(
        r"(?P<name>[^>].*?\S)\s+(?P<status>PASSED|FAILED)(\s+\(\d+(\.\d+)?s\))?$"
    ),
    "parse_log_gradlew_v1": _gradle_reports,
    "parse_combined_test_reports": _junit_collections,
    "parse_log_junit": _junit_fragments,
    "parse_log_sbt": _junit_fragments,
}
"""Each gives {test name: PASSED, FAILED, ERROR, SKIPPED or XFAIL}."""
