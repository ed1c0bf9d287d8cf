"""JUnit XML reports that a row's command prints into the log."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

_STATUS = {"failure": "FAILED", "error": "ERROR", "skipped": "SKIPPED"}
_CASE = re.compile(r"<testcase\b")
_ATTRIBUTE = re.compile(r'(?<!\w)(\w+)="([^"]*)"')
_UNCLOSED_CASE_CHARS = 4096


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
