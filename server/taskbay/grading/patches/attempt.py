"""One patch, applied and graded once. The format says what to run and how to read it."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.grading.patches.diffs import applicable
from taskbay.grading.patches.shell import FULL_DISK, Shell, run_chore, script
from taskbay.grading.patches.steering import Guard

T = TypeVar("T")
_REJECTED = 3
_SUBMODULE = b"160000"
_KILLED_CODES = (137, 143)
# Where a script went on after its runner was killed: what bash, dash, go, make, jest and OpenSWE print.
_KILLED = re.compile(
    r"(?:^|: line \d+: +\d+ )(?:Killed|Terminated)(?:$|  )|^signal: (?:killed|terminated)$"
    r"|(?:\] Error |_EXIT_CODE=)(?:137|143)$|\bsignal=SIG(?:KILL|TERM)\b",
    re.MULTILINE,
)


class Patch(NamedTuple):
    diff: bytes = b""
    reverse: bool = False


class _Change(NamedTuple):
    is_new: bool
    index_entry: bytes


class HiddenTests(Protocol):
    @property
    def reference(self) -> Patch | None: ...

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
        try:
            reason = await tests.shortfall(patch, self)
            run = Run(int(reason is None), reason)
        except GradingError as error:
            run = error.as_run()
            self.log += error.output
        self._files["private/test_output.txt"] = self.log.encode()
        return replace(run, info=self.info, files=self._files)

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
        """What `run` gives, once a task. Its failure is never the submission's.

        Neither a failure nor None is remembered.
        """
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


async def apply(
    shell: Shell, patch: Patch, test_patch: str, guard: Guard, deliver_to: str = ""
) -> tuple[list[str], list[str]]:
    """Applies the tests, and all of `patch` that `guard` lets through, or saves both as `deliver_to`.

    Gives the paths that were kept and those that were put back. Git itself says which paths a patch
    changes, so none can be smuggled past a parser of ours.
    """
    try:
        hidden = await _stage(shell, "tests", Patch(test_patch.encode()))
    except GradingError as error:  # It may name a hidden file, and the submission has had no part yet.
        if error.fault is Fault.WRONG_ANSWER:
            reason = "the hidden tests do not apply to the image's repository"
            raise GradingError(reason, Fault.UNGRADABLE) from error
        raise GradingError(str(error), Fault.MACHINERY, output=error.output) from error
    changes = await _stage(shell, "patch", patch)
    installed = os.fsdecode(await shell.read(f"{shell.tmp}/installed")).split("\0")[:-1] if changes else []
    guard = replace(guard, hidden=(*guard.hidden, *hidden))
    novelty = {path: change.is_new for path, change in changes.items()}
    discarded = await asyncio.to_thread(guard.discarded, novelty, installed)
    kept = {path: change for path, change in changes.items() if path not in discarded}
    entries = b"".join(change.index_entry for change in [*kept.values(), *hidden.values()])
    await shell.write(f"{shell.tmp}/entries", entries)
    command = script("store", "apply", store=shell.store, tmp=shell.tmp, deliver_to=deliver_to)
    await run_chore(shell, command, "writing the changed files")
    return list(kept), sorted(discarded)


async def _stage(shell: Shell, name: str, patch: Patch) -> dict[str, _Change]:
    if not (diff := applicable(patch.diff)):
        return {}
    await shell.write(f"{shell.tmp}/{name}.diff", diff)
    reverse = "--reverse" if patch.reverse else ""
    command = script("store", "stage", store=shell.store, tmp=shell.tmp, name=name, reverse=reverse)
    await run_chore(shell, command, "reading the patch", rejection=_REJECTED)
    fields = (await shell.read(f"{shell.tmp}/{name}.changes")).split(b"\0")[:-1]
    changes = {}
    for summary, path in zip(fields[::2], fields[1::2], strict=True):
        _, mode, _, blob, status = summary.split()
        if mode != _SUBMODULE:
            changes[os.fsdecode(path)] = _Change(status == b"A", b"%s %s\t%s\0" % (mode, blob, path))
    return changes
