"""From a code task's patch to its reward. Exports carry a copy, so it imports nothing of the server's.

An exit status of 0 must be borne out by what the test runner printed.
The code under test shares the runner's process, so it can end it, skip its tests or change its status. A row
names neither its runner nor its tests. So a doubtful run is compared with one on the untouched repository,
and is refused only where an honest run could hardly look the same.
"""

import asyncio
import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.patches.attempt import Attempt, Patch, apply
from taskbay.grading.patches.diffs import touched_paths
from taskbay.grading.patches.shell import run_chore
from taskbay.grading.patches.steering import Guard

# A new source file is not built unless these list it.
_SOURCE_LISTS = ("CMakeLists.txt", "Makefile.am")
_TEST_HARNESS = (".build_env/*", "usercase-test-coderl/*")
_PRINT_SCRIPTS = (
    "cat mimo_test_command.sh test_commands.json .build_env/*.sh usercase-test-coderl/*.sh 2>/dev/null; true"
)

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_SUMMARY = re.compile(
    r"""^(?:
        [= ]*\d+\ (?:passed|failed|errors?|skipped|xfailed|deselected)\b.*\ in\ \d  # pytest
      | \ *Tests:?\ +\d+\ (?:passed|failed|skipped|todo|total)  # Jest, Vitest
      | \ *\d+\ (?:passing|failing|pending)\b  # Mocha
      | test\ result:  # Cargo
    ).*""",
    re.MULTILINE | re.VERBOSE,
)
_COUNT = re.compile(r"(\d{1,9}) ([a-z]+)")
_GO_TEST = re.compile(r"^ *--- (PASS|FAIL|SKIP): ", re.MULTILINE)
_GO_PACKAGE = re.compile(r"^(?:ok +\t(?!.*\[no tests to run])|PASS$)", re.MULTILINE)
# These give a total, and then those that did not pass: unittest, RSpec and PHPUnit.
_TOTAL = re.compile(
    r"^Ran (\d{1,9}) tests? in .*\n+((?:OK|FAILED).*)|^(\d{1,9}) examples?(, \d+ failures?.*)"
    r"|^OK \((\d{1,9}) tests?(,)|^Tests: (\d{1,9})(, Assertions.*)",
    re.MULTILINE,
)
_NAMED_COUNT = re.compile(r"(?<!expected )\b([a-z]+)(?:=|: )(\d{1,9})")
_OUTCOMES = {
    **dict.fromkeys(["pass", "passed", "passing"], "passed"),
    **dict.fromkeys(["fail", "failed", "failing", "failure", "failures", "error", "errors"], "failed"),
    **dict.fromkeys(["skip", "skipped", "pending", "ignored", "xfailed"], "skipped"),
}
_RUNNER = (
    r"\b(?:py\.?test|unittest|jest|vitest|mocha|rspec|phpunit|(?:go|cargo|npm|pnpm|yarn)(?: run)? test)\b"
)
_HOLDS_OUTPUT = re.compile(
    rf"{_RUNNER}.*(?<!2)> *[^&\s]|\$\(.*{_RUNNER}|^ *[)}}] *&?>|capture_output|output-on-failure",
    re.MULTILINE,
)
_SIGN_OF_PASS = re.compile(
    r"\b(?:pass(?:ed)?\b|success|ok\b(?!.{0,300}no tests to run))|100%|[✓✔]", re.IGNORECASE
)
_ADDS_EXIT = re.compile(
    r"^\+.*(?:\b(?:_?exit!?|Exit|reallyExit|halt|die)(?: ?\(0?\)| 0\b)|\bpytest\.exit\b)", re.MULTILINE
)
# Without -v, `go test` prints the same for this as for a pass.
_ADDS_GO_INIT_EXIT = re.compile(
    r"^\+func init\(\) ?\{(?:\n\+\t(?!if |switch |\t).*$){0,20}?(?:\n\+)?[ \t]{0,4}(?:os|syscall)\.Exit\(0\)",
    re.MULTILINE,
)


class Tally:
    """What the runners of one log report, added up."""

    def __init__(self, log: str) -> None:
        log = _COLOUR.sub("", log).replace("\r\n", "\n")
        summaries = _SUMMARY.findall(log)
        counts = _count(" ".join(summaries))
        counts.update(_OUTCOMES[word.lower()] for word in _GO_TEST.findall(log))
        for match in _TOTAL.finditer(log):
            total, rest = filter(None, match.groups())
            others = _count(_NAMED_COUNT.sub(r"\2 \1", rest.lower()))
            counts.update(others, passed=max(0, int(total) - others.total()))
        self.passed = counts["passed"]
        self.failed = counts["failed"]
        self.skipped = counts["skipped"]
        self.has_summary = bool(summaries or counts)
        self.has_go_package = bool(_GO_PACKAGE.search(log))
        self.has_sign_of_pass = bool(_SIGN_OF_PASS.search(log))


class Baseline(Tally):
    """What the hidden tests show on the untouched repository."""

    def __init__(self, log: str, scripts: str) -> None:
        super().__init__(log)
        self.names_runner = bool(re.search(_RUNNER, f"{scripts}\n{log}"))
        # Its scripts may hold the runner's output back, perhaps to print it only after a failure.
        self.may_pass_silently = bool(_HOLDS_OUTPUT.search(scripts.replace("\\\n", " ")))
        self.lists_go_tests = "=== RUN" in log


def is_doubtful(run: Tally, diff: str) -> bool:
    return bool(not run.passed or run.failed or run.skipped or _ADDS_EXIT.search(diff))


def objection(run: Tally, diff: str, before: Baseline) -> str | None:
    """Why a run that exited with 0 is no pass."""
    adds_exit = bool(_ADDS_EXIT.search(diff))
    if run.passed:
        is_no_better = before.failed > 0 and run.passed <= before.passed
        is_refused = is_no_better and (run.failed > 0 or run.skipped > before.skipped or adds_exit)
        return "no more tests passed than on the untouched repository" if is_refused else None
    if _ADDS_GO_INIT_EXIT.search(diff):
        return "the patch ends the process before any test runs"
    if run.has_go_package:
        is_refused = before.lists_go_tests
    elif run.has_summary:
        is_refused = before.has_summary
    elif before.has_summary and not before.may_pass_silently:
        # Some tools print the runner's own words only after a failure, and a pass in words of theirs.
        is_refused = adds_exit or not run.has_sign_of_pass
    else:
        is_refused = adds_exit and before.names_runner and not run.has_sign_of_pass
    return "the runner reports no test as passed" if is_refused else None


def _count(text: str) -> Counter[str]:
    counts = Counter[str]()
    for number, word in _COUNT.findall(text):
        if word in _OUTCOMES:
            counts[_OUTCOMES[word]] += int(number)
    return counts


@dataclass(frozen=True)
class CodeTests:
    patch: str
    command: str
    timeout_seconds: float
    brief: str
    put_back_test_files: bool
    reference = None

    async def shortfall(self, patch: Patch, attempt: Attempt) -> str | None:
        diff, shell = patch.diff.decode(errors="replace"), await attempt.fresh_shell()
        guard = Guard(runner=_TEST_HARNESS, free=tuple(filter(self._is_free, touched_paths(diff))))
        kept, put_back = await apply(shell, patch, self.patch, guard)
        names = [os.fsencode(path).decode(errors="replace") for path in put_back[:20]]
        attempt.info.update(files_changed=len(kept), files_put_back=names, exit_code=None)
        exit_code = await attempt.run_tests(shell, self.command, self.timeout_seconds)
        attempt.info["exit_code"] = exit_code
        if exit_code:
            attempt.check_undisturbed(self.patch)
            return f"the tests ended with exit code {exit_code}"
        tally = await asyncio.to_thread(Tally, attempt.log)
        if not kept or not is_doubtful(tally, diff):
            return None
        doubt = objection(tally, diff, await attempt.compare("untouched", self._baseline))
        return doubt and f"the tests ended with exit code 0, but {doubt}"

    async def _baseline(self, attempt: Attempt) -> Baseline:
        shell = await attempt.fresh_shell()
        await apply(shell, Patch(), self.patch, Guard())
        try:
            await attempt.run_tests(shell, self.command, self.timeout_seconds)
        except GradingError as error:
            if error.fault is not Fault.TIMED_OUT:  # Hidden tests may well hang until the fix is in.
                raise
            attempt.log = error.output
        attempt.check_undisturbed(self.patch)
        # Only now, as many tasks unpack their scripts when the tests start.
        scripts = await run_chore(shell, _PRINT_SCRIPTS, "reading the test scripts")
        return await asyncio.to_thread(Baseline, attempt.log, f"{self.command}\n{scripts}")

    def _is_free(self, path: str) -> bool:
        """No fix is published, so the brief has to say which of the guarded files a right answer may need."""
        name = path.rpartition("/")[2]
        is_named = re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", self.brief) and "." in name
        return bool(is_named or name in _SOURCE_LISTS or not self.put_back_test_files)


def from_json(fields: dict[str, Any]) -> CodeTests:
    return CodeTests(**fields)
