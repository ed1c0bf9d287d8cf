"""From a test log to each test's status."""

import re
from collections.abc import Callable, Container, Iterator

from ..runners import parser_for
from . import upstream
from .suite import Suite

EXIT_CODE = "exit code"
"""The one "test" of a script that gives only its exit code."""

_START, _END = ">>>>> Start Test Output", ">>>>> End Test Output"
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


def test_output(log: str) -> str | None:
    """The part between the markers, or all of a log that has none. None if the run did not finish."""
    log = log.replace("\r\n", "\n").replace("\r", "\n")
    if _START not in log:
        return log
    # The last end marker, because the code under test may print one of its own.
    output, finished, _ = log.partition(_START)[2].rpartition(_END)
    return output if finished else None


def parse(suite: Suite, output: str) -> dict[str, str]:
    """Raises `GradingError` if a benchmark's own parser fails."""
    listed = {name for group in suite.expected for name in group.names}
    text = uncoloured(output) if suite.uncolour else output
    if own := _OWN.get(suite.parser):
        return own(text, listed)
    if parser := parser_for(suite.parser):
        statuses = parser(text)
    else:
        statuses = upstream.ask(suite.parser, log=output, **suite.parser_input)
    # Those parsers cut a pytest id at its first space, but a row may list it whole.
    if spaced := {name for name in listed - statuses.keys() if " " in name and "::" in name}:
        whole = _pytest_summary(uncoloured(output), spaced)
        statuses |= {name: whole[name] for name in spaced & whole.keys()}
    return statuses


def pytest_id(text: str, listed: Container[str] = ()) -> str:
    """`text` less the message that pytest puts after " - ". An id may hold that too, so a listed one wins."""
    parts = text.strip().split(" - ", _MOST_DASHES)
    for end in range(len(parts), 0, -1):
        if (name := " - ".join(parts[:end])) in listed:
            return name
    match = _ID_WITH_PARAMETERS.match(text.strip())
    return match[0] if match else parts[0].strip()


def named_as_failed(output: str) -> Iterator[str]:
    """The tests that unittest or SymPy's runner says have failed, whatever else is printed about them.

    The benchmark's parsers let the last word win, and take an "ok" that the code under test prints for one.
    """
    for pattern in _FAILURES:
        for match in pattern.finditer(output):
            yield from map(str.strip, match.groups())


def is_upstream(parser: str) -> bool:
    return parser not in _OWN and parser != "junit" and parser_for(parser) is None


def uncoloured(text: str) -> str:
    return _COLOUR.sub("", text)


def _pytest_summary(output: str, listed: Container[str]) -> dict[str, str]:
    """The lines of `-rA`, with ids that keep their spaces."""
    return {pytest_id(rest, listed): status for status, rest in _SUMMARY.findall(output)}


def _r2e(output: str, listed: Container[str]) -> dict[str, str]:
    """pytest's summary, with names that leave out the file."""
    statuses = {}
    for line in output.partition("short test summary info")[2].split("\n"):
        if status := next((word for word in ("PASSED", "FAILED", "ERROR") if word in line), None):
            statuses[pytest_id(".".join(line.split("::")[1:]), listed)] = status
    return statuses


def _openswe(output: str, listed: Container[str]) -> dict[str, str]:
    codes = re.findall(r"^OPENSWE_EXIT_CODE=(\d+)$", output, re.MULTILINE)
    return {EXIT_CODE: "PASSED" if codes[-1] == "0" else "FAILED"} if codes else {}


_OWN: dict[str, Callable[[str, Container[str]], dict[str, str]]] = {
    "pytest_summary": _pytest_summary,
    "r2e": _r2e,
    "openswe": _openswe,
}
