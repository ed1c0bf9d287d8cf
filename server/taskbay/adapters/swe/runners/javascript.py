"""mocha and other runners that put a symbol before each test's title."""

import re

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


def mocha(log: str) -> dict[str, str]:
    """mocha's spec reporter, where every numbered line is a failure."""
    results: dict[str, str] = {}
    for line in log.splitlines():
        status, title = _mocha_line(line.strip())
        _record(results, status, title)
    return results


def mocha_failure_headers(log: str) -> dict[str, str]:
    """mocha's spec reporter, where a failure is `1) title:` or `[W] 1) title`."""
    results: dict[str, str] = {}
    for line in map(str.strip, log.splitlines()):
        status, title = _mocha_line(line)
        if warned := _WARNED_FAILURE.match(line):
            _record(results, "FAILED", line[warned.end() :])
        elif status != "FAILED":
            _record(results, status, title)
        elif title.endswith(":"):
            _record(results, status, title[:-1])
    return results


def mocha_last_wins(log: str) -> dict[str, str]:
    """mocha's spec reporter without pending tests. A failure loses its last bracketed remark."""
    results = {}
    for line in log.splitlines():
        status, title = _mocha_line(line.strip())
        if status == "PASSED":
            results[_MOCHA_TIME.sub("", title)] = status
        elif status == "FAILED":
            results[_without_remark(title)] = status
    return results


def any_symbol(log: str) -> dict[str, str]:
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
