"""A repository in one of the server's sandboxes: set up, captured, and graded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from shlex import quote

from cachetools import LRUCache

from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.machine import run_in_time, try_twice
from taskbay.grading.outcomes import report
from taskbay.grading.patches.attempt import Attempt, Comparison, HiddenTests, Patch
from taskbay.grading.patches.shell import STORE, run_chore, script
from taskbay.model import InfraError, Outcome, Submission, UngradableError, printable
from taskbay.sandboxes.base import Sandbox, SandboxBrokenError, SandboxFileError, SandboxSpec
from taskbay.sandboxes.lease import Lease

PATCH = "patch.diff"
ACTIVATE = f"{STORE}.activate"
"""As $BASH_ENV, this puts the image's conda or virtual environment on the PATH."""
_MAX_LOG_BYTES = 64 * 2**20


def setup_script(
    workdir: str, *, checkout: str = "", remove: Sequence[str] = (), new_root: bool = False
) -> str:
    """For `SandboxSpec.setup`: runs `checkout`, deletes `remove`, cuts history and records the tree."""
    return script(
        "setup",
        arguments=remove,
        workdir=workdir,
        checkout=checkout,
        activate=ACTIVATE,
        clean_history=script("history", new_root="yes" if new_root else ""),
        record=script("store", "baseline", store=STORE, tmp=f"{STORE}.tmp"),
    )


def patch_submission(diff: str) -> Submission:
    """With no episode, the answer is the patch."""
    return Submission(files={PATCH: printable(diff).encode()})


class Repository:
    """The grader's `Shell`, in a sandbox that `setup_script` has set up."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.store = STORE
        self.tmp = f"{sandbox.scratch}/taskbay-git"

    @classmethod
    async def start(cls, lease: Lease, spec: SandboxSpec) -> "Repository":
        repository = cls(await lease.start(spec))
        if repository.sandbox.workdir != spec.workdir:
            # With no file system of its own, set-up had no lasting place for the record.
            repository.store = f"{repository.sandbox.scratch}/taskbay-baseline"
            record = script("store", "baseline", store=repository.store, tmp=repository.tmp)
            try:
                await run_chore(repository, record, "recording the repository's files")
            except GradingError as error:
                raise InfraError(f"{error}: {error.output[-500:]}") from error
        return repository

    async def capture(self, wanted: Sequence[str] = ()) -> bytes:
        """The patch of all changes. `wanted` are paths that count even if the repository ignores them."""
        return await try_twice(lambda: self._capture(wanted))

    async def _capture(self, wanted: Sequence[str]) -> bytes:
        await self.sandbox.kill_processes()
        capture = script("store", "capture", arguments=wanted, store=self.store, tmp=self.tmp)
        await run_chore(self, f"rm -rf {quote(self.tmp)}\n{capture}", "reading the agent's changes")
        return await self.read(f"{self.tmp}/{PATCH}")

    async def run(self, command: str, timeout: float, what: str) -> tuple[int, str]:
        with _quoting_no_path():
            result = await run_in_time(
                self.sandbox, command, timeout=timeout, what=what, max_output=_MAX_LOG_BYTES
            )
        if result.exit_code is None:
            raise GradingError("the sandbox's shell was killed", output=result.text)
        return result.exit_code, result.text

    async def read(self, path: str) -> bytes:
        with _quoting_no_path():
            chunk = await self.sandbox.read(path)
        if chunk.file_size > len(chunk.data):
            raise GradingError(f"the changes come to more than {len(chunk.data) >> 20} MB")
        return chunk.data

    async def write(self, path: str, data: bytes) -> None:
        with _quoting_no_path():
            await self.sandbox.write(path, data)


class PatchGrader:
    """Grades one task set's patches, and remembers what doubtful passes are compared with."""

    def __init__(self) -> None:
        self._comparisons: LRUCache[tuple[str, str], Comparison] = LRUCache(1024)

    async def grade(
        self, tests: HiddenTests, key_digest: str, submission: Submission, lease: Lease, spec: SandboxSpec
    ) -> Outcome:
        async def fresh_shell() -> Repository:
            await lease.release()
            return await Repository.start(lease, spec)

        comparison = self._comparisons.setdefault((key_digest, str(spec.image)), Comparison())
        run = await Attempt(fresh_shell, comparison).grade(tests, Patch(submission.files[PATCH]))
        if run.failure is Fault.UNGRADABLE:
            raise UngradableError(run.reason)
        return report(run)


@contextmanager
def _quoting_no_path() -> Iterator[None]:
    """A sandbox's errors may name a hidden file."""
    try:
        yield
    except (SandboxBrokenError, SandboxFileError) as error:
        raise GradingError("the sandbox became unusable", output=printable(str(error))) from error
