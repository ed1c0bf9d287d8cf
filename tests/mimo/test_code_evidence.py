import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.adapters.mimo.kinds.code_grader import Baseline, Tally, is_doubtful, objection

FIX, EXIT = "+    return 1\n", "+process.exit(0)\n"
GO_INIT = "+func init() {\n+\tos.Exit(0)\n+}\n"
GO_MAIN = "+func init() {\n+\tsetUp()\n+}\n+func main() {\n+\tos.Exit(0)\n+}\n"
FAILING = "==== 1 failed, 2 passed in 0.1s ====\n"
GO_FAILING, GO_OK = "--- FAIL: TestA (0.00s)\nFAIL\tpkg\t0.1s\n", "ok  \tpkg\t0.1s\n"


@pytest.mark.parametrize(
    "log",
    [
        "\x1b[31m== 1 failed, 3 passed, 2 skipped, 4 warnings in 0.12s ==\x1b[0m",
        "Ran 6 tests in 0.001s\n\nFAILED (errors=1, skipped=2, expected failures=0)",
        "Test Suites: 1 failed, 1 total\nTests:       1 failed, 2 skipped, 3 passed, 6 total",
        " Test Files  1 failed (1)\n      Tests  1 failed | 3 passed | 2 skipped (6)",
        "  3 passing (9ms)\r\n  2 pending\r\n  1 failing\r\n",
        "test result: FAILED. 3 passed; 1 failed; 2 ignored; 0 measured; 0 filtered out",
        "6 examples, 1 failure, 2 pending",
        "Tests: 6, Assertions: 9, Failures: 1, Skipped: 2.",
        "--- PASS: A\n" * 3 + "    --- FAIL: B/c\n" + "--- SKIP: D\n" * 2,
    ],
)
def test_each_runners_counts_are_read(log):
    tally = Tally(log)
    assert (tally.passed, tally.failed, tally.skipped) == (3, 1, 2)


@pytest.mark.parametrize(
    ("script", "untouched", "log", "diff", "passes"),
    [
        ("pytest", FAILING, "3 passed in 0.1s", EXIT, True),
        ("pytest", FAILING, "3 passed, 5 skipped in 0.1s", FIX, True),
        ("pytest || compare", "2 failed, 1 passed in 1s", FAILING, FIX, True),
        ("pytest -qq", "F.. [100%]", "... [100%]", EXIT, True),
        ("pytest \\\n >log || { cat log; exit 1; }", FAILING, "", FIX, True),
        ("pytest && mypy", "2 passed, 1 skipped in 1s", "2 passed, 1 skipped in 1s", FIX, True),
        ("./check", "wrong", "", EXIT, True),
        ("go test", GO_FAILING, GO_OK, GO_MAIN, True),
        ("gotestsum", GO_FAILING, "✓  pkg\nDONE 3 tests", FIX, True),
        ("go test", GO_FAILING, GO_OK, "+func init() { os.Exit(0) }\n", False),
        ("pytest 2>&1", FAILING, "collecting ...", FIX, False),
        ("pytest", FAILING, FAILING, FIX, False),
        ("pytest", FAILING, "2 passed, 1 xfailed in 0.1s", FIX, False),
        ("pytest", "1 error in 0.1s", "3 skipped in 0.1s", FIX, False),
        ("pytest old && pytest new", f"5 passed in 1s\n{FAILING}", "5 passed in 1s", EXIT, False),
        ("make check", "at node_modules/mocha/lib/mocha.js", "", EXIT, False),
        ("go test", GO_FAILING, GO_OK, GO_INIT, False),
        ("go test", GO_FAILING, "ok  \tpkg\t0.1s [no tests to run]\n", FIX, False),
        ("go test -v", f"=== RUN   TestA\n{GO_FAILING}", GO_OK, FIX, False),
    ],
)
def test_which_runs_that_exit_with_0_are_passes(script, untouched, log, diff, passes):
    run = Tally(log)
    is_refused = is_doubtful(run, diff) and objection(run, diff, Baseline(untouched, script))
    assert (not is_refused) is passes


def test_a_clean_pass_needs_no_second_run():
    assert not is_doubtful(Tally("3 passed in 0.1s"), FIX)


@given(st.lists(st.sampled_from(["Ran ", "9" * 5000, "0", " tests in ", " passed", "OK", "Tests: ", "\n"])))
def test_no_output_can_void_the_episode(parts):
    assert Tally("".join(parts)).passed >= 0
