"""Terminal-Bench 1's rules for reading a verdict from what the tests print."""

import re
from collections.abc import Callable
from functools import partial

from taskbay.grading.faults import Fault, Run

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_SUMMARY = re.compile(r"=\s*short test summary info\s*=+", re.IGNORECASE)
_PASSING = ("PASSED", "XFAIL", "SKIPPED")
_FAILING = ("FAILED", "XPASS", "ERROR")


def read_output(parser: str, output: str) -> Run:
    """Upstream reads a terminal's screen, which has no colour codes."""
    return PARSERS[parser](_COLOURS.sub("", output))


def _verdict(has_passed: bool) -> Run:
    metrics = {"reward": float(has_passed)}
    return Run(metrics["reward"], info={"metrics": metrics, "raw_metrics": metrics})


def _no_verdict(reason: str, upstream_reward: float = 0) -> Run:
    return Run(0, reason, Fault.NO_VERDICT, {"raw_metrics": {"reward": upstream_reward}})


def _pytest(output: str) -> Run:
    """Every test after the first summary heading must pass. A test's last line counts."""
    heading = _SUMMARY.search(output)
    if heading is None:
        return _no_verdict("the tests printed no pytest summary")
    passed = {}
    for line in output[heading.end() :].splitlines():
        if line.startswith("FAILED"):
            line = line.rsplit(" - ", 1)[0]  # Less the failure's message.
        words = line.split(maxsplit=1)
        if len(words) < 2:
            continue
        status, test = words[0].strip(":"), words[1].strip().split("::", 1)[-1]
        if test and status in (*_PASSING, *_FAILING):
            passed[test] = status in _PASSING
    if not passed:
        return _no_verdict("pytest's summary lists no test", upstream_reward=1)
    return _verdict(all(passed.values()))


def _between_markers(benchmark: str, success: str, output: str) -> Run:
    start, end = f"{benchmark} results starts here", f"{benchmark} results ends here"
    if start not in output or end not in output:
        return _no_verdict(f"the tests printed no {benchmark} results")
    return _verdict(output.partition(start)[2].rsplit(end, 1)[0].strip() == success)


def _swelancer(output: str) -> Run:
    text = output.lower()
    if "swe lancer success" in text:
        return _verdict(True)
    return _verdict("swe lancer failure" not in text and "user_tool" in text and "completed" in text)


PARSERS: dict[str, Callable[[str], Run]] = {
    "pytest": _pytest,
    "swebench": partial(_between_markers, "SWEBench", "PASSED"),
    "sweperf": partial(_between_markers, "SWE-Perf", "PASSED"),
    "mlebench": partial(_between_markers, "MLEBench", "ALL TESTS PASSED"),
    "swelancer": _swelancer,
}
