"""One patch, graded once. The format says what to run and how to read it."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar, cast

from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.grading.patches.patching import Patch
from taskbay.grading.patches.shell import FULL_DISK, Shell

T = TypeVar("T")
_KILLED_CODES = (137, 143)
# Where a script went on after its runner was killed: what bash, dash, go, make, jest and OpenSWE print.
_KILLED = re.compile(
    r"(?:^|: line \d+: +\d+ )(?:Killed|Terminated)(?:$|  )|^signal: (?:killed|terminated)$"
    r"|(?:\] Error |_EXIT_CODE=)(?:137|143)$|\bsignal=SIG(?:KILL|TERM)\b",
    re.MULTILINE,
)


class HiddenTests(Protocol):
    @property
    def gold(self) -> Patch | None: ...

    async def shortfall(self, patch: Patch, attempt: "Attempt") -> str | None:
        """Why `patch` earns 0, or None for 1. Raises `GradingError` where the tests give no verdict."""


class Comparison:
    """What one task's doubtful passes are compared with, once a run has shown it."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.result: object = None


class Attempt:
    """Keeps the details and logs of a run, so that they outlast its failure."""

    def __init__(self, fresh_shell: Callable[[], Awaitable[Shell]], comparison: Comparison) -> None:
        self.fresh_shell = fresh_shell
        """Gives a shell in an untouched repository. The one before it is of no more use."""
        self.info: dict[str, Any] = {}
        self.log = ""
        self._comparison = comparison
        self._files: dict[str, bytes] = {}
        self._exit_code = 0

    async def grade(self, tests: HiddenTests, patch: Patch) -> Run:
        failure = None
        try:
            reason = await tests.shortfall(patch, self)
        except GradingError as error:
            failure = error
            self.log += error.output
        files = {**self._files, "private/test_output.txt": self.log.encode()}
        if failure:
            return failure.as_run(info=self.info, files=files)
        return Run(int(reason is None), reason, info=self.info, files=files)

    async def run_tests(self, shell: Shell, command: str, timeout: float) -> int:
        started = time.monotonic()
        self._exit_code, self.log = await shell.run(command, timeout, "the tests")
        self.info["test_seconds"] = round(time.monotonic() - started, 3)
        return self._exit_code

    def check_undisturbed(self, test_source: str) -> None:
        """For tests that have failed: raises if the machine may have made them fail."""
        if self._exit_code in _KILLED_CODES or _KILLED.search(self.log):
            raise GradingError("the tests were killed")
        # Tests that are about a full disk speak of one whenever they fail.
        if not FULL_DISK.search(test_source) and FULL_DISK.search(self.log):
            raise GradingError("the tests ran out of disk space")

    async def compare(self, name: str, run: Callable[["Attempt"], Awaitable[T]]) -> T:
        """What `run` gives, once a task. Its failure is never the submission's, and is not remembered."""
        self.info["raw_reward"] = 1.0  # Upstream has no such doubts.
        comparison, other = self._comparison, Attempt(self.fresh_shell, self._comparison)
        async with comparison.lock:
            if comparison.result is None:
                try:
                    comparison.result = await run(other)
                except GradingError as error:
                    is_lasting = error.fault in (Fault.WRONG_ANSWER, Fault.UNGRADABLE)
                    cause = "its patch does not apply" if is_lasting else error
                    reason = f"the pass cannot be confirmed by the {name} run: {cause}"
                    raise GradingError(reason, Fault.UNGRADABLE if is_lasting else Fault.MACHINERY) from error
                finally:
                    self._files[f"private/{name}_output.txt"] = other.log.encode()
        return cast(T, comparison.result)
