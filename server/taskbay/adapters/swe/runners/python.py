"""pytest. Ids end at their first space, as they do in the rows' lists."""

import re
from collections.abc import Callable, Iterable, Iterator

_VERDICTS = ("PASSED", "FAILED", "SKIPPED", "ERROR")
_COLOUR_OR_CONTROL = re.compile(r"\[\d+m|[\x01-\x1f]")


def summary(log: str) -> dict[str, str]:
    """The `STATUS id` lines of `-rA`."""
    return _collect(_reports(log.split("\n")))


def summary_with_short_paths(log: str) -> dict[str, str]:
    """As `summary`, with a parameter that is an absolute path cut to its last part."""
    return _collect(_reports(log.split("\n")), _shorten_path)


def coloured(log: str) -> dict[str, str]:
    """As `summary`, through colour codes, and also the `id STATUS` lines of an old `-v`."""
    lines = (_COLOUR_OR_CONTROL.sub("", line) for line in log.split("\n"))
    return _collect(_reports(lines, status_may_trail=True))


def _reports(lines: Iterable[str], *, status_may_trail: bool = False) -> Iterator[list[str]]:
    """The words of each line that reports on a test, the status first and the id second."""
    for line in lines:
        if line.startswith("FAILED"):
            yield line.replace(" - ", " ").split(maxsplit=2)
        elif line.startswith(_VERDICTS):
            yield line.split(maxsplit=2)
        elif status_may_trail and line.endswith(_VERDICTS):
            yield line.split(maxsplit=2)[:2][::-1]
        elif line.startswith("XFAIL "):
            yield line.split(maxsplit=2)


def _collect(reports: Iterable[list[str]], rename: Callable[[str], str] = str) -> dict[str, str]:
    results: dict[str, str] = {}
    for words in reports:
        if len(words) < 2:
            continue
        status, name = words[0], rename(words[1])
        if status == "XFAIL":
            # The lists were made without XFAIL lines, so one must not hide a pass of the same cut id.
            results.setdefault(name, status)
        else:
            results[name] = status if status in _VERDICTS else "ERROR"
    return results


def _shorten_path(name: str) -> str:
    test, _, rest = name.partition("[")
    parameter, closed, _ = rest.rpartition("]")
    if not closed:
        return name
    if parameter.startswith("/") and not parameter.startswith("//") and "*" not in parameter:
        parameter = parameter[parameter.rindex("/") :]
    return f"{test}[{parameter}]"
