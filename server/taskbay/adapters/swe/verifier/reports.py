"""JUnit reports: a runner's word on each test, which printing cannot change."""

import html
import re
from collections.abc import Iterator

_ATTRIBUTE = re.compile(r'\s(classname|name)="([^"]*)"')
_SEPARATOR = re.compile(r"\.py::|::|[/#]| > ")
_BEST_FIRST = ("", "PASSED", "XFAIL", "SKIPPED", "FAILED")
_MAX_CASES = 500_000


class Report:
    """Test cases, found by whatever name a log gives them."""

    def __init__(self, xml: str) -> None:
        self.cases: dict[str, str] = {}
        self._groups: dict[str, str] = {}
        for owner, name, status in _cases(xml):
            _keep_worst(self.cases, f"{owner}.{name}", status)
            if status != "SKIPPED":  # A class has passed if all its tests that ran have.
                _keep_worst(self._groups, owner, status)
            # JavaScript's titles are free text, which a log gives alone or after the file's name.
            for title in (name, f"{owner} > {name}"):
                _keep_worst(self._groups, _squeezed(_dotted(title)), status)
            # Logs may leave out the file, cut a parameter at its first space, or spell it their own way.
            for prefix in {f"{owner}.", f"{owner.rpartition('.')[2]}.", ""}:
                for spelling in {_squeezed(name), name.partition(" ")[0], _function(name)}:
                    _keep_worst(self._groups, prefix + spelling, status)

    def exact_status(self, test: str) -> str:
        """PASSED, FAILED, SKIPPED or XFAIL, or empty if there is no such case."""
        dotted = _dotted(test)
        return self.cases.get(dotted) or self._groups.get(_squeezed(dotted), "")

    def status(self, test: str) -> str:
        """As `exact_status`, else the worst among the cases of the same function."""
        return self.exact_status(test) or self._groups.get(_function(_dotted(test)), "")

    def status_by_title(self, test: str) -> str:
        """As `status`, for a name that has its file and suites before the title."""
        words = test.split()
        endings = (" ".join(words[start:]) for start in range(len(words)))
        return next(filter(None, map(self.status, endings)), "")


def _cases(xml: str) -> Iterator[tuple[str, str, str]]:
    # Not an XML parser: this is several documents in a row, any of which may be cut short.
    for case in xml.split("<testcase", _MAX_CASES)[1:]:
        body = case.partition("</testcase>")[0].partition("<system-")[0]
        attributes = dict(_ATTRIBUTE.findall(body.partition("<")[0]))
        if "<failure" in body or "<error" in body:
            status = "FAILED"
        elif "<skipped" in body:
            status = "XFAIL" if "pytest.xfail" in body or "expected test failure" in body else "SKIPPED"
        else:
            status = "PASSED"
        yield _unescaped(attributes.get("classname", "")), _unescaped(attributes.get("name", "")), status


def _unescaped(text: str) -> str:
    try:
        return html.unescape(text)
    except ValueError:  # A character number with thousands of digits.
        return text


def _keep_worst(statuses: dict[str, str], name: str, status: str) -> None:
    statuses[name] = max(statuses.get(name, ""), status, key=_BEST_FIRST.index)


def _dotted(test: str) -> str:
    path, bracket, parameters = test.partition("[")
    return _SEPARATOR.sub(".", path.replace("::()", "")) + bracket + parameters


def _squeezed(name: str) -> str:
    return "".join(name.split())


def _function(name: str) -> str:
    return name.partition("[")[0].removesuffix("()")
