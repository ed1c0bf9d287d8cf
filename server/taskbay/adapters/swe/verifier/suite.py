"""One task's hidden tests, in the same terms for every family, and how they are run on a patch."""

import asyncio
import re
from dataclasses import dataclass, field
from typing import Any

from taskbay.adapters.swe.verifier.results import (
    ABSENT,
    Doubt,
    Expected,
    NoResultsError,
    Results,
    read_results,
)
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.patches.attempt import Attempt, Patch, apply
from taskbay.grading.patches.shell import run_chore, script, source
from taskbay.grading.patches.steering import Guard

_NEEDS_BUILD = re.compile(
    r"\.(pyx|pxd|pxi|c|cc|cpp|cxx|cu|h|hh|hpp|hxx|f|f90|g4|pyf|rs)(\.(in|tp|src|templ))?$"
    r"|(^|/)(setup(_package)?\.py|setup\.cfg|pyproject\.toml|meson\.build|CMakeLists\.txt)$",
    re.IGNORECASE,
)


@dataclass(frozen=True, repr=False)
class Suite:
    command: str
    parser: str
    expected: tuple[Expected, ...]
    guard: Guard = field(default_factory=Guard)
    test_patch: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """Written after the patches."""
    prelude: str = ""
    """Runs before `command`, in the same shell. Its output is not parsed."""
    install: str = ""
    """Builds the project again, if a change calls for it."""
    deliver_to: str = ""
    """Set if `command` applies the patch itself, from this file."""
    parser_input: dict[str, Any] = field(default_factory=dict)
    """Set if `parser` is a benchmark's own: what it needs to know of the row."""
    closed: bool = False
    """Whether a test that is not expected fails the run."""
    raw_names: bool = False
    """Whether names are as the log had them: with colour codes, and with durations that do not count."""
    reports: bool = False
    """Whether the runner is likely to write a JUnit report."""
    runs_on_node: bool = False
    """Whether the runner may be jest, vitest or mocha, which write one only when asked."""
    gold: str | None = None
    gold_reversed: bool = False
    timeout_seconds: float = 1800

    @property
    def reference(self) -> Patch | None:
        return Patch(self.gold.encode(), self.gold_reversed) if self.gold else None

    @property
    def fail_only(self) -> bool:
        """Whether a test passes unless the run says that it failed."""
        return all(ABSENT in group.accepted for group in self.expected)

    async def shortfall(self, patch: Patch, attempt: Attempt) -> str | None:
        results = await self._run(patch, attempt)
        if not results.resolved or not results.doubts:
            return results.shortfall
        usual = await attempt.compare("gold" if self.gold else "untouched", self._usual_doubts)
        if doubts := results.doubts.difference(usual or ()):
            attempt.info["unconfirmed"] = len(doubts)
            return "the output shows a pass, but tests were skipped or the runner does not confirm it"
        return None

    async def _usual_doubts(self, attempt: Attempt) -> frozenset[Doubt] | None:
        try:
            results = await self._run(self.reference or Patch(), attempt)
        except GradingError as error:
            if self.gold or not (isinstance(error, NoResultsError) or error.fault is Fault.TIMED_OUT):
                raise
            attempt.check_undisturbed(self.test_patch + self.prelude + self.command)
            return None  # Hidden tests may well crash or hang until the fix is in. That excuses no doubt.
        if self.gold and not results.resolved:
            raise GradingError("the gold patch does not pass")
        return results.doubts

    async def _run(self, patch: Patch, attempt: Attempt) -> Results:
        shell = await attempt.fresh_shell()
        attempt.info["patch_applied"] = False
        kept, put_back = await apply(shell, patch, self.test_patch, self.guard, self.deliver_to)
        attempt.info.update(patch_applied=True, files_changed=len(kept), files_put_back=len(put_back))
        for path, text in self.files.items():
            await shell.write(path, text.encode())
        reports = f"{shell.tmp}/reports"
        command = script(
            "test",
            command=self.command,
            prelude=self.prelude,
            install=self.install if needs_install(self.install, kept) else "",
            reports=reports,
            node_reports=source("node_reports.cjs") if self.runs_on_node else "",
        )
        await attempt.run_tests(shell, command, self.timeout_seconds)
        log, xml = attempt.log, ""
        if self.reports:
            xml = await run_chore(shell, script("reports", reports=reports), "reading the tests' reports")
            attempt.log += xml
        results = await asyncio.to_thread(read_results, self, log, xml)
        attempt.info.update(results.info)
        if not results.resolved:
            attempt.check_undisturbed(self.test_patch + self.prelude + self.command)
        return results


def needs_install(install: str, changed: list[str]) -> bool:
    """An editable install sees changed Python files by itself."""
    return " -e " not in install or any(map(_NEEDS_BUILD.search, changed))


def from_json(fields: dict[str, Any]) -> Suite:
    expected = tuple(Expected(**group) for group in fields["expected"])
    return Suite(**{**fields, "expected": expected, "guard": Guard(**fields["guard"])})
