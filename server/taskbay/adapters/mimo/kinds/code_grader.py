"""From a code task's patch to its reward. Exports carry a copy, so it imports nothing of the server's."""

import asyncio
import os
import re
from dataclasses import dataclass
from typing import Any

from taskbay.adapters.mimo.kinds.code_evidence import Baseline, Tally, is_doubtful, objection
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
