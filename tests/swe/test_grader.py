"""What one run makes of sandboxes that fail. The shells are scripted, as a real one cannot fail on cue."""

from dataclasses import dataclass, replace

import pytest

from taskbay.adapters.swe.verifier.results import Expected
from taskbay.adapters.swe.verifier.suite import Suite, needs_install
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.patches.attempt import Attempt, Comparison, Patch

SUITE = Suite(
    command="run-the-tests",
    parser="pytest_summary",
    expected=(
        Expected("FAIL_TO_PASS", ("mended",), ("PASSED",)),
        Expected("kept", ("kept",), ("PASSED", "XFAIL")),
    ),
    gold="gold",
)
PASS, DOUBTFUL_PASS = "PASSED mended\nPASSED kept", "PASSED mended\nXFAIL kept"
PARTIAL = "PASSED kept\n"


@dataclass
class ScriptedShell:
    """Its tests print `log` and end with `code`. With an `error`, every command raises that."""

    log: str = ""
    code: int = 0
    error: Fault | None = None
    hangs: bool = False
    store = tmp = "unused"

    async def run(self, command, timeout, what):
        if self.error:
            raise GradingError("it failed", self.error)
        if self.hangs and SUITE.command in command:
            raise GradingError("the tests did not finish", Fault.TIMED_OUT)
        return (self.code, self.log) if SUITE.command in command else (0, "")

    async def read(self, path):
        return b":100644 100644 a b M\0calc.py\0" if path.endswith(".changes") else b""

    async def write(self, path, data):
        pass


async def grade(*shells, comparison=None, suite=SUITE):
    unused = list(shells)

    async def fresh():
        return unused.pop(0)

    run = await Attempt(fresh, comparison or Comparison()).grade(suite, Patch(b"fix"))
    assert not unused
    return run


@pytest.mark.parametrize(
    ("shell", "fault"),
    [
        (ScriptedShell(PASS + "\nNo space left on device"), None),
        (ScriptedShell(PARTIAL, 1), Fault.WRONG_ANSWER),
        (ScriptedShell("crash", 1), Fault.NO_VERDICT),
        (ScriptedShell(PARTIAL, 137), Fault.NO_VERDICT),
        (ScriptedShell(PARTIAL, 143), Fault.NO_VERDICT),
        (ScriptedShell(PARTIAL + "run.sh: line 5:    12 Killed      pytest"), Fault.NO_VERDICT),
        (ScriptedShell(PARTIAL + "OSError: [Errno 28] No space left on device", 1), Fault.NO_VERDICT),
        (ScriptedShell(error=Fault.STARVED), Fault.MACHINERY),
    ],
)
async def test_only_tests_that_ran_undisturbed_give_a_verdict(shell, fault):
    assert (await grade(shell)).fault is fault


@pytest.mark.parametrize(("gold", "reward"), [(DOUBTFUL_PASS, 1), (PASS, 0)])
async def test_a_doubtful_pass_is_compared_with_a_gold_run_that_worked(gold, reward):
    doubtful, comparison = ScriptedShell(DOUBTFUL_PASS), Comparison()
    for bad_moment in (ScriptedShell(error=Fault.NO_VERDICT), ScriptedShell(PARTIAL, 1)):
        assert (await grade(doubtful, bad_moment, comparison=comparison)).fault is Fault.MACHINERY
    first = await grade(doubtful, ScriptedShell(gold), comparison=comparison)
    later = await grade(doubtful, comparison=comparison)
    assert (first.reward, later.reward, later.info["raw_reward"]) == (reward, reward, 1)
    assert "test_seconds" in later.info


@pytest.mark.parametrize(
    ("untouched", "fault"),
    [
        (ScriptedShell("ImportError", 2), Fault.WRONG_ANSWER),
        (ScriptedShell(hangs=True), Fault.WRONG_ANSWER),
        (ScriptedShell("", 137), Fault.MACHINERY),
        (ScriptedShell("No space left on device", 1), Fault.MACHINERY),
        (ScriptedShell(error=Fault.NO_VERDICT), Fault.MACHINERY),
    ],
)
async def test_with_no_gold_tests_that_need_the_fix_to_run_excuse_no_doubt(untouched, fault):
    doubtful = ScriptedShell(DOUBTFUL_PASS)
    task = {"comparison": Comparison(), "suite": replace(SUITE, gold=None)}
    assert (await grade(doubtful, untouched, **task)).fault is fault
    # Such a run is not remembered, as it may have been a bad moment.
    assert (await grade(doubtful, ScriptedShell("XFAIL kept", 1), **task)).reward == 1


@pytest.mark.parametrize(
    ("changed", "rebuilt"), [("a.py", False), ("a.pyx", True), ("a.pxi.in", True), ("a/meson.build", True)]
)
def test_an_editable_install_is_repeated_only_for_what_is_compiled(changed, rebuilt):
    assert needs_install("pip install -e .", [changed]) == rebuilt
