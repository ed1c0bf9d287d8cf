"""Runs a suite on a patch, and compares a doubtful pass with the gold patch's."""

import asyncio
import re
from dataclasses import dataclass
from typing import Any

from taskbay.adapters.swe.verifier.results import Results, read_results
from taskbay.adapters.swe.verifier.suite import Expected, Suite
from taskbay.grading.faults import GradingError
from taskbay.grading.patches.attempt import Attempt
from taskbay.grading.patches.patching import Patch, apply
from taskbay.grading.patches.shell import run_chore, script, source
from taskbay.grading.patches.steering import Guard

_NEEDS_BUILD = re.compile(
    r"\.(pyx|pxd|pxi|c|cc|cpp|cxx|cu|h|hh|hpp|hxx|f|f90|pyf|rs)(\.(in|tp|src|templ))?$"
    r"|(^|/)(setup(_package)?\.py|setup\.cfg|pyproject\.toml|meson\.build|CMakeLists\.txt)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SweTests:
    suite: Suite

    @property
    def gold(self) -> Patch | None:
        return Patch(self.suite.gold.encode(), self.suite.gold_reversed) if self.suite.gold else None

    async def shortfall(self, patch: Patch, attempt: Attempt) -> str | None:
        results = await self._run(patch, attempt)
        if not results.resolved or not results.doubts:
            return results.shortfall
        usual = await attempt.compare("gold" if self.gold else "untouched", self._usual_doubts)
        if doubts := results.doubts - usual:
            attempt.info["unconfirmed"] = len(doubts)
            return "the output shows a pass, but tests were skipped or the runner does not confirm it"
        return None

    async def _usual_doubts(self, attempt: Attempt) -> frozenset[tuple[str, str]]:
        results = await self._run(self.gold or Patch(), attempt)
        if self.gold and not results.resolved:
            raise GradingError("the gold patch does not pass")
        return results.doubts

    async def _run(self, patch: Patch, attempt: Attempt) -> Results:
        suite, shell = self.suite, await attempt.fresh_shell()
        attempt.info["patch_applied"] = False
        kept, put_back = await apply(shell, patch, suite.test_patch, suite.guard, suite.deliver_to)
        attempt.info.update(patch_applied=True, files_changed=len(kept), files_put_back=len(put_back))
        for path, text in suite.files.items():
            await shell.write(path, text.encode())
        reports = f"{shell.tmp}/reports"
        command = script(
            "test",
            command=suite.command,
            prelude=suite.prelude,
            install=suite.install if needs_install(suite.install, kept) else "",
            reports=reports,
            node_reports=source("node_reports.cjs") if suite.runs_on_node else "",
        )
        await attempt.run_tests(shell, command, suite.timeout_seconds)
        log, xml = attempt.log, ""
        if suite.reports:
            xml = await run_chore(shell, script("reports", reports=reports), "reading the tests' reports")
            attempt.log += xml
        results = await asyncio.to_thread(read_results, suite, log, xml)
        attempt.info.update(results.info)
        if not results.resolved:
            attempt.check_undisturbed(suite.test_patch + suite.command)
        return results


def needs_install(install: str, changed: list[str]) -> bool:
    """An editable install sees changed Python files by itself."""
    return " -e " not in install or any(map(_NEEDS_BUILD.search, changed))


def from_json(fields: dict[str, Any]) -> SweTests:
    expected = tuple(Expected(**group) for group in fields["expected"])
    return SweTests(Suite(**{**fields, "expected": expected, "guard": Guard(**fields["guard"])}))
