"""The verifier of an exported Harbor task, which runs in a container that the agent never saw."""

import asyncio
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from taskbay.grading.faults import Fault, GradingError, Run
from taskbay.grading.patches.attempt import Attempt, Comparison, HiddenTests, Patch
from taskbay.grading.patches.shell import STORE, Shell, run_chore, script
from taskbay.grading.procedure import run_with_retries, why_unscored

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


class _WreckedError(Exception):
    """The code under test has left the container so that the work tree cannot be put back."""


class _Container:
    """This container, as the grader's `Shell` and the procedure's `Controls`."""

    store = STORE
    tmp = "/tmp/taskbay-git"

    def __init__(self, tests: HiddenTests) -> None:
        self._tests = tests
        self._comparison = Comparison()
        self._workdir = os.getcwd()
        self._is_used = False

    async def grade(self, patch: Patch) -> Run:
        run = await run_with_retries(lambda: Attempt(self._fresh, self._comparison).grade(self._tests, patch))
        sys.stdout.buffer.writelines(run.files.values())
        return run

    async def reference(self, *, fresh: bool) -> Run | None:
        return await self.grade(self._tests.reference) if self._tests.reference else None

    async def untouched(self, *, fresh: bool) -> Run:
        return await self.grade(Patch())

    async def _fresh(self) -> Shell:
        """There is no second container, so later runs get this one with its work tree put back."""
        is_used = "yes" if self._is_used else ""
        reset = script("reset", is_used=is_used, workdir=self._workdir, store=self.store, tmp=self.tmp)
        try:
            await run_chore(self, reset, "copying the work tree")
        except GradingError as error:
            if self._is_used:
                raise _WreckedError from error
            raise GradingError(str(error), Fault.UNGRADABLE, output=error.output) from error
        os.chdir(self._workdir)
        self._is_used = True
        return self

    async def run(self, command: str, timeout: float, what: str) -> tuple[int, str]:
        code = None
        try:
            with tempfile.TemporaryFile() as output, tempfile.NamedTemporaryFile(delete=False) as source:
                Path(source.name).write_text(command, encoding="utf-8")
                program = [shutil.which("bash") or "sh", source.name]
                child = subprocess.Popen(program, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
                with suppress(subprocess.TimeoutExpired):
                    code = child.wait(timeout)
                _end_descendants()
                Path(source.name).unlink(missing_ok=True)
                output.seek(0)
                text = output.read(2**28).decode(errors="replace")
        except OSError as error:
            raise GradingError("the container became unusable") from error
        if code is None:
            raise GradingError(f"{what} did not finish in {timeout:g} s", Fault.TIMED_OUT, output=text)
        return (code if code >= 0 else 128 - code), text

    async def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    async def write(self, path: str, data: bytes) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data)


def _end_descendants() -> None:
    """One that lived on could write the reward file."""
    with suppress(ChildProcessError):
        while True:
            for stat in Path("/proc").glob("[0-9]*/stat"):
                with suppress(OSError):
                    if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                        os.kill(int(stat.parent.name), signal.SIGKILL)
            os.wait()


async def _decide(tests: HiddenTests, patch: Patch) -> tuple[float | None, str | None]:
    container = _Container(tests)
    try:
        run = await container.grade(patch)
        reason = await why_unscored(run, container)
    except _WreckedError:
        return 0, "the code under test wrecked the container"
    return (None, reason) if reason else (run.reward, run.reason)


def main(grader: str, key: Path, patch: Path, logs: Path) -> None:
    """`grader` is the format's module, whose `from_json` gives its `HiddenTests`."""
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    tests = import_module(grader).from_json(json.loads(key.read_bytes()))
    key.unlink()  # It holds the gold patch, which the code under test could otherwise read.
    reward, reason = asyncio.run(_decide(tests, Patch(patch.read_bytes() if patch.is_file() else b"")))
    print(f"\n{reason or 'resolved'}")
    for planted in logs.glob("reward.*"):
        shutil.rmtree(planted, ignore_errors=True)
        planted.unlink(missing_ok=True)
    if reward is not None:
        logs.mkdir(parents=True, exist_ok=True)
        (logs / "reward.txt").write_text(f"{reward}\n")


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
