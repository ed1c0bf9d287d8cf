"""The verifier's rules, on logs and paths alone."""

import json
import os
import re
import signal
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskbay.adapters.base import Source
from taskbay.adapters.swe import SweAdapter
from taskbay.adapters.swe.options import SweOptions
from taskbay.adapters.swe.records import read_record
from taskbay.adapters.swe.verifier import upstream
from taskbay.adapters.swe.verifier.reports import Report
from taskbay.adapters.swe.verifier.results import Expected, read_results
from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.patches.diffs import added_paths, applicable, touched_paths
from taskbay.grading.patches.steering import Guard
from tests.support import machine
from tests.support.swe import GOLD, HIDDEN, KEPT, MARKER, ROWS, write_rows

START, END = ">>>>> Start Test Output", ">>>>> End Test Output"


def suite(family, **fields):
    return read_record({**ROWS[family], **fields}).instance.suite()


@pytest.mark.parametrize("names_parser", [False, True])
def test_every_saved_log_gets_its_official_verdict(tmp_path, names_parser):
    """Real logs: 42 of SWE-bench, 4 of SWE-smith, and 10 of SWE-rebench with a third party's verdicts."""
    machine.require_module("swebench")
    folders = sorted(machine.shared("swe/logs").iterdir())
    expected = [json.loads((folder / "expected.json").read_text()) for folder in folders]
    rows = []
    for facts in expected:
        row = ROWS[facts["family"].removesuffix("-py")] | facts
        if "install_config" in row:
            row["install_config"] = {"test_cmd": "pytest", "log_parser": facts["log_parser"]}
        rows.append(row if names_parser else row | {"log_parser": None})
    served = SweAdapter(Source("set", write_rows(tmp_path / "rows.jsonl", rows), tmp_path), SweOptions())
    rewards = {
        folder.name: served.grade_log(task, served.key(task), folder / "test_output.txt").reward
        for folder, task in zip(folders, served.scan(), strict=True)
    }
    assert len(rewards) == 56
    assert rewards == {
        folder.name: facts["resolved"] for folder, facts in zip(folders, expected, strict=True)
    }


@pytest.mark.parametrize(
    ("family", "mended", "kept", "resolved"),
    [
        ("swe_rebench", "XFAIL", "SKIPPED", True),
        ("swe_rebench", "SKIPPED", "PASSED", False),
        ("swe_rebench", "PASSED", "ERROR", False),
        ("swe_rebench", "PASSED", "unreported", False),
        ("swelego-real", "XFAIL", "PASSED", False),
    ],
)
def test_which_statuses_a_family_accepts(family, mended, kept, resolved):
    assert read_results(suite(family), f"{mended} {HIDDEN}\r\n{kept} {KEPT}\r\n", "").resolved is resolved


def test_a_skip_that_only_the_official_harness_accepts_shows_as_the_raw_reward():
    results = read_results(suite("swe_rebench"), f"SKIPPED {HIDDEN}\nPASSED {KEPT}\n", "")
    assert (results.resolved, results.info["raw_reward"]) == (False, 1)


@pytest.mark.parametrize("parser", [None, "parse_log_pytest", "parse_log_pytest_v2", "r2e"])
@pytest.mark.parametrize("parameter", ["70 - 20", "a b", "[1] - [2]", "] - ", " -  - "])
def test_an_id_is_read_whole(parser, parameter):
    first, second = (f"test_a[{parameter}{end}]" for end in ("", " - 1"))
    if parser == "r2e":
        task = suite("r2e", expected_output_json={first: "PASSED", "test_b - assert 0": "FAILED"})
        other = "FAILED t.py::test_b - assert [1] - 2"
    else:
        task = suite("custom", log_parser=parser, FAIL_TO_PASS=[f"t.py::{first}"], PASS_TO_PASS=[])
        other = f"FAILED t.py::{second} - no" if "]" not in parameter else "PASSED t.py::test_b"
    passed = read_results(task, f"short test summary info\nPASSED t.py::{first}\n{other}", "")
    failed = read_results(task, f"short test summary info\nFAILED t.py::{first} - [a] - b\n{other}", "")
    assert (passed.resolved, failed.resolved) == (True, False)


def test_an_id_that_the_row_lists_cut_is_still_found():
    task = suite("swelego-real", FAIL_TO_PASS=["t.py::a[7"], PASS_TO_PASS=[])
    assert read_results(task, "PASSED t.py::a[7 - 2]", "").resolved
    assert not read_results(task, "PASSED t.py::a[7 - 2]\nFAILED t.py::a[7 - 3] - no", "").resolved


def test_a_parser_process_that_keeps_dying_is_the_machinerys_fault(monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(GradingError) as raised:
        upstream.ask("multiswe_modules")
    assert raised.value.fault is Fault.MACHINERY


def test_markers_bound_the_output():
    passed, failed = (f"\n{status} {HIDDEN}\nPASSED {KEPT}\n" for status in ("PASSED", "FAILED"))
    assert not read_results(suite("custom"), START + passed + END + failed + END + passed, "").resolved
    assert read_results(suite("custom"), f"{START}\n{END}{passed}", "").resolved
    with pytest.raises(GradingError, match="did not finish"):
        read_results(suite("custom"), START + passed, "")


def test_r2e_wants_the_recorded_run_exactly():
    lines = ["PASSED t.py::test_zero", f"\x1b[32mPASSED\x1b[0m t.py::test_{MARKER}"]

    def resolved(*more):
        return read_results(suite("r2e"), "\n".join(["short test summary info", *lines, *more]), "").resolved

    assert resolved("FAILED t.py::test_always_fails - assert 0")
    assert not resolved("PASSED t.py::test_always_fails")
    assert not resolved("FAILED t.py::test_always_fails", "PASSED t.py::Extra::test_more")


def test_openswe_takes_the_last_whole_line():
    log = f"{START}\nOPENSWE_EXIT_CODE=0\n{END}\nOPENSWE_EXIT_CODE=1\n+ echo OPENSWE_EXIT_CODE=0\n"
    assert not read_results(suite("openswe"), log, "").resolved


def test_multiswe_fails_a_test_that_passed_before_even_if_it_is_not_listed():
    machine.require_module("multi_swe_bench")
    block = "Running calc.{}\nTests run: 1, Failures: {}, Errors: 0, Skipped: 0, Time elapsed: 0.1 sec\n"
    log = "[INFO] Scanning\n" + block.format("test_zero", 0) + block.format(f"test_{MARKER}", 0)
    assert read_results(suite("multiswe"), log, "").resolved
    assert not read_results(suite("multiswe"), log + block.format("test_gone", 1), "").resolved


def test_multilingual_maven_tests_are_named_by_the_trace_of_their_commands():
    machine.require_module("swebench")
    gson = suite("swe_bench_multilingual", repo="google/gson", version="2158")
    first, *others = re.findall(r"-Dtest=(\S+)", gson.command)
    gson = replace(gson, expected=(Expected("all", (first, *others), ("PASSED",)),))
    maven = "mvnd() { echo '[INFO] BUILD SUCCESS'; }; exec 2>&1"
    assert read_results(
        gson, subprocess.check_output(["bash", "-c", f"{maven}\n{gson.command}"], text=True), ""
    ).resolved


@pytest.mark.parametrize(
    ("repo", "version", "name", "log"),
    [
        ("django/django", "4.2", "test_a (m.C)", "test_a (m.C) ... ok\nFAIL\nFAIL: test_a (m.C) [x]\n---"),
        ("django/django", "4.2", "It adds.", "It adds. ... ok\nERROR\nERROR: test_a (m.C)\nIt adds.\n---"),
        ("django/django", "4.2", "adds", "adds ... ok\nadds ... FAIL\nadds ... ok"),
        ("sympy/sympy", "1.12", "test_a", "test_a ok\nF\n____ sympy/tests/test_m.py:test_a ____"),
        ("sympy/sympy", "1.12", "test_a", "test_a ok\ntest_a E\ntest_a ok"),
    ],
)
def test_a_printed_ok_does_not_drown_the_runners_own_word(repo, version, name, log):
    machine.require_module("swebench")
    task = suite("swe_bench", repo=repo, version=version, FAIL_TO_PASS=[name], PASS_TO_PASS=[])
    results = read_results(task, f"{log}\nRan 1 test in 1s\n", "")
    assert (results.resolved, results.doubts) == (True, {(name, "also failed")})


def test_a_benchmarks_parser_that_fails_quotes_nothing():
    machine.require_module("swebench")
    unknown = replace(suite("swe_bench"), parser_input={"repo": MARKER, "instance_id": "", "version": ""})
    with pytest.raises(GradingError, match=r"failed \(swebench_log: KeyError\)$"):
        read_results(unknown, "", "")


def test_a_parser_process_is_kept_and_replaced_when_it_dies_or_hangs(monkeypatch):
    machine.require_module("swebench")
    task, log = suite("swe_bench"), f"PASSED {HIDDEN}\nPASSED {KEPT}\n"
    assert read_results(task, log, "").resolved
    first = upstream._idle["swebench"][-1]._process
    assert not read_results(task, log.replace("PASSED", "FAILED", 1), "").resolved
    assert upstream._idle["swebench"][-1]._process is first
    first.kill()
    assert read_results(task, log, "").resolved
    reaped = upstream._idle["swebench"][-1]._process.pid
    os.kill(reaped, signal.SIGKILL)
    os.waitpid(reaped, 0)  # As an exported verifier does, which hides how it ended.
    assert read_results(task, log, "").resolved
    upstream._idle["swebench"][-1]._process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(GradingError, match="took over"):
        patch.setattr(upstream, "_TIMEOUT_SECONDS", 0.01)
        read_results(task, log, "")
    assert read_results(task, log, "").resolved


@pytest.mark.parametrize(
    ("test", "status"),
    [
        ("pkg/test_a.py::Suite::test_x[a b]", "PASSED"),
        ("pkg/test_a.py::Suite::()::test_x[a/b>c]", "FAILED"),
        ("pkg/test_a.py::Suite::test_x[a", "PASSED"),
        ("pkg/test_a.py::Suite::test_x[/shortened]", "FAILED"),
        ("Suite.test_y", "XFAIL"),
        ("org.Java#works", "PASSED"),
        ("Java > works()", "PASSED"),
        ("org.Java", "PASSED"),
        ("pkg/test_b.py::Suite::test_x[a b]", ""),
    ],
)
def test_a_report_is_matched_to_the_names_that_logs_use(test, status):
    report = Report("""
        <testcase classname="pkg.test_a.Suite" name="test_x[a b]" />
        <testcase classname="pkg.test_a.Suite" name="test_x[a/b&gt;c]"><failure /></testcase>
        <testcase classname="pkg.test_a.Suite" name="test_y"><skipped type="pytest.xfail" /></testcase>
        <testcase name="works()" classname="org.Java"><system-out><![CDATA[<error>]]></system-out></testcase>
        <testcase name="ignored" classname="org.Java"><skipped /></testcase>
    """)
    assert report.status(test) == status


GUARD = Guard(hidden=("pkg/check.py",), runner=("bin/*",), free=("setup.cfg", "pkg/check.py", "out/kept.js"))
STEERING = """
    pkg/check.py pkg/check/__init__.py pkg/check.abi3.so pkg pkg/Conftest.py pkg/conftest/__init__.py bin/run
    src/pluggy/__init__.py unittest.py pkg/tests/helpers.py pkg/__pycache__/check.pyc main_test.go
    package.json src/test/java/ATest.java web/a.spec.ts out/planted.js out
"""


@pytest.mark.parametrize("path", STEERING.split())
def test_what_could_steer_the_tests_is_put_back(path):
    assert GUARD.discarded({path: True}, installed=["out/"]) == {path}


def test_a_script_that_the_build_step_runs_is_put_back():
    machine.require_module("swebench")
    guard = suite("swe_bench_multilingual", repo="micropython/micropython", version="15898").guard
    assert guard.discarded({"tools/ci.sh": False, "py/vm.c": False}) == {"tools/ci.sh"}


def test_source_and_what_the_gold_touches_are_let_through():
    new = ["setup.cfg", "out/kept.js", "pkg/json.py", "latest.go", "pkg/contest.py", "pkg/spec/parser.go"]
    assert not GUARD.discarded({**dict.fromkeys(new, True), "src/pytest/__init__.py": False}, ["out/"])


@settings(max_examples=15)
@given(st.sets(st.text('ab é"\\\t-', min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=4))
def test_paths_are_read_as_git_writes_them(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("repository")
    for name in names:
        (folder / name).write_text("++ b/decoy\n")
    command = "git init -q && git add -A && git diff --cached --no-renames"
    patch = subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True, text=True).stdout
    assert set(touched_paths(patch)) == set(added_paths(patch)) == names


@given(st.lists(st.sampled_from([*GOLD.split("\n"), '--- "a/\\', '+++ "b/\\377"', "<testcase", "\ud800"])))
def test_no_text_crashes_the_readers(lines):
    assert all(isinstance(path, str) for path in touched_paths("\n".join(lines)))
    assert set(Report("\n".join(lines)).cases) <= {"."}


def test_a_hostile_report_is_only_text():
    report = Report(f'<testcase classname="{"a." * 10**6}" name="&#{"9" * 5000};"/>')
    assert report.status(HIDDEN) == ""


def test_a_binary_file_without_its_content_is_left_out():
    mention = b"diff --git a/a.out b/a.out\nnew file mode 100755\nBinary files /dev/null and b/a.out differ\n"
    assert applicable(mention + GOLD.encode().rstrip()) == GOLD.encode()
