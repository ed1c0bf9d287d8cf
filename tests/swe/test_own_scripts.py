"""Rows that name their image, script and parser: swebench 5's and SWE-bench Pro's."""

import json
import re
import subprocess

import pyarrow.parquet
import pytest

from taskbay import Bay
from taskbay.adapters.base import Source
from taskbay.adapters.swe import SweAdapter
from taskbay.adapters.swe.options import SweOptions
from taskbay.adapters.swe.records import read_record
from taskbay.adapters.swe.verifier.results import END, EXIT_STATUS, PRO_RESULTS, START, read_results
from taskbay.grading.faults import GradingError
from taskbay.grading.patches.diffs import touched_paths
from tests.support import machine, swe_images
from tests.support.swe import (
    GOLD,
    HIDDEN,
    KEPT,
    MARKER,
    ROWS,
    TEST_PATCH,
    scripted,
    serving,
    task_shaped,
    work,
    write_rows,
)

BENCH, PRO, TASK = ROWS["swe_bench"], ROWS["swe_bench_pro"], "made__up-1"
OWN_COLUMNS = dict.fromkeys(["image", "eval_script", "log_parser", "eval_type"])


def suite(row):
    return read_record(row).instance.suite()


def adapter(path, **options):
    return SweAdapter(Source("set", path, path.parent), SweOptions(**options))


@pytest.fixture(scope="module")
def published():
    machine.require_module("swebench")
    files = sorted(machine.shared("swe/v5").glob("*/*.parquet"))
    return [row for file in files for row in pyarrow.parquet.read_table(file).to_pylist()]


def test_published_rows_have_their_own_image_script_and_parser(published):
    refused = []
    for row in published:
        record = read_record(row)
        assert record.image == row["image"]
        if record.instance.row_obstacle() or record.instance.setup_obstacle():
            refused.append(row["instance_id"])
            continue
        found = record.instance.suite()
        assert found.parser_input["name"] == row["log_parser"]
        assert found.fail_only == (row["eval_type"] == "fail_only")
        assert re.search(f"{START}'\n(.*)\n[^\n]*{END}", row["eval_script"], re.DOTALL)[1] in found.command
        assert re.search(r"<<'EOF_\d+'\n(.*)\nEOF", row["eval_script"], re.DOTALL)[1] in found.prelude
        assert set(touched_paths(row["test_patch"])) <= set(found.guard.hidden)
    assert (len(published), refused) == (301, ["tokio-rs__axum-1730"])


def test_older_rows_get_the_commands_of_their_published_scripts(published):
    rows = [row for row in published if "image_assets" not in row]
    assert len(rows) == 281
    left_to_swebench_4 = 0
    for row in rows:
        record = read_record(row | OWN_COLUMNS)
        assert record.image == row["image"]
        if obstacle := record.instance.setup_obstacle():
            assert "pip install 'swebench<5'" in obstacle
            left_to_swebench_4 += 1
            continue
        found = record.instance.suite()
        command = found.command.removeprefix("set -x\n").partition(" --junitxml")[0]
        for line in "\n".join([found.prelude, found.install, command]).split("\n"):
            assert line.strip() in row["eval_script"], row["instance_id"]
    assert left_to_swebench_4 <= 46


@pytest.mark.parametrize("column", ["image", "docker_image", "image_name"])
@pytest.mark.parametrize("family", ["swe_bench", "swe_gym", "swe_rebench", "swe_bench_pro", "multiswe"])
def test_a_rows_image_wins(family, column):
    record = read_record(ROWS[family] | {column: "my/own"})
    assert (record.image, record.instance.family) == ("my/own", family)


def test_a_script_and_a_parser_each_win_alone():
    machine.require_module("swebench")
    only_parser = suite(BENCH | {"log_parser": "parse_log_tap", "FAIL_TO_PASS": ["a"], "PASS_TO_PASS": []})
    assert only_parser.command == suite(BENCH).command
    assert read_results(only_parser, "ok 1 a\n", "").resolved
    row = scripted(BENCH, "./mine", log_parser=None, image=None, image_name="my/own")
    assert "./mine" in suite(row).command
    assert suite(row).parser == suite(BENCH).parser
    assert suite(row | {"eval_script": row["eval_script"].replace("\n", "\r\n")}) == suite(row)


CUT = {"FAIL_TO_PASS": ["t.py::a[x"], "PASS_TO_PASS": [], "log_parser": "parse_log_pytest_v2"}
OLD_CUT = BENCH | CUT | {"repo": "astropy/astropy", "version": "5.0", "log_parser": None}
FAIL_ONLY = {"FAIL_TO_PASS": ["adds"], "log_parser": "parse_log_marked", "eval_type": "fail_only"}


@pytest.mark.parametrize(
    ("row", "log", "resolved"),
    [
        (scripted(BENCH), f"PASSED {HIDDEN}\nSKIPPED {KEPT}\n{EXIT_STATUS}: 0", True),
        (scripted(BENCH), f"SKIPPED {HIDDEN}\nPASSED {KEPT}", False),
        (scripted(BENCH), f"PASSED {HIDDEN}\nPASSED {KEPT}\n{EXIT_STATUS}: 0\n{EXIT_STATUS}: 1", False),
        (scripted(BENCH), f"PASSED {HIDDEN}\nPASSED {KEPT}\nFAILED other\n{EXIT_STATUS}: 1", True),
        (scripted(BENCH, **CUT), "PASSED t.py::a[x y]\nXFAIL t.py::a[x z]", True),
        (scripted(BENCH, **CUT), "PASSED t.py::a[x y]\nFAILED t.py::a[x z]", False),
        (OLD_CUT, "PASSED t.py::a[x y]\nPASSED t.py::a[x z]", True),
        (OLD_CUT, "PASSED t.py::a[x y]\nFAILED t.py::a[x z]", False),
        (scripted(BENCH, **FAIL_ONLY), "12 specs, 0 failures", True),
        (scripted(BENCH, **FAIL_ONLY), "1) another\n12 specs, 1 failure", True),
        (scripted(BENCH, **FAIL_ONLY), "1) adds\n12 specs, 1 failure", False),
    ],
)
def test_the_rule(row, log, resolved):
    machine.require_module("swebench")
    results = read_results(suite(row), log, "")
    assert (results.resolved, results.info["raw_reward"]) == (resolved, resolved)


@pytest.mark.parametrize("log", ["", "0 specs, 0 failures", "Executed 0 of 0", "cannot start the browser"])
def test_where_only_failures_count_silence_is_no_pass(log):
    machine.require_module("swebench")
    with pytest.raises(GradingError, match="any test ran"):
        read_results(suite(scripted(BENCH, **FAIL_ONLY)), log, "")


def test_pro_finds_a_javascript_test_in_the_report_by_its_title():
    name = "test/a.js | Sums should add"
    found = suite(PRO | {"fail_to_pass": [name], "pass_to_pass": [], "run_script": "npx mocha"})
    log = f"{PRO_RESULTS}\n" + json.dumps({"tests": [{"name": name, "status": "PASSED"}]})
    case = '<testcase classname="" name="should add">{}</testcase>'
    assert not read_results(found, log, case.format("")).doubts
    assert read_results(found, log, case.format("<failure/>")).doubts == {(name, "report: FAILED")}


def test_pro_rows_take_their_scripts_from_a_clone_as_windows_checks_it_out(tmp_path):
    files = {
        "run_script": f"run_scripts/{TASK}/run_script.sh",
        "parser_script": f"run_scripts/{TASK}/parser.py",
        "instance_dockerfile": f"dockerfiles/instance_dockerfile/{TASK}/Dockerfile",
    }
    clone, bare = tmp_path / "clone", PRO | dict.fromkeys(files)
    for field, name in files.items():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        (clone / name).write_text(PRO[field], encoding="utf-8-sig", newline="\r\n")
    elsewhere = write_rows(tmp_path / "a/b/rows.jsonl", [bare])
    for served in (
        adapter(write_rows(clone / "data/rows.jsonl", [bare])),
        adapter(elsewhere, scripts=clone),
        adapter(elsewhere, scripts=clone / "run_scripts"),
    ):
        (task,) = served.scan()
        assert served.key(task).suite == suite(PRO)
    assert task.image == "jefzda/sweap-images:made.up-1"
    assert task.brief == "add() subtracts\n\nSee?\n\nRequirements:\n- It adds.\n- No more."


def test_pro_predictions_are_read(tmp_path):
    path = write_rows(tmp_path / "patches.json", [{"instance_id": "a", "patch": GOLD, "prefix": "mine"}])
    assert [(found.task, found.answer) for found in adapter(path).predictions(path)] == [("a", GOLD)]


def test_uni_agents_rows_give_the_suites_of_the_bare_ones():
    r2e = {field: ROWS["r2e"][field] for field in ("problem_statement", "expected_output_json")}
    r2e |= {"instance_id": "calc__1", "repo": "calc", "patch": TEST_PATCH + GOLD}
    pro = PRO | {"parser": PRO["parser_script"], "parser_script": None, "dockerhub_tag": None}
    pro |= {"selected_test_files_to_run": "tests/test_calc.py,tests"}
    for name, fields, family in (
        ("r2e_gym", r2e, "r2e"),
        ("swe_bench_pro", pro, "swe_bench_pro"),
        ("swe_bench_multilingual", ROWS["swe_bench_multilingual"], "swe_bench_multilingual"),
        ("swe_bench", ROWS["swe_gym"], "swe_gym"),
    ):
        record = read_record(task_shaped(fields, "an/image", name))
        assert (record.image, record.instance.suite()) == ("an/image", suite(ROWS[family]))


def test_node_gets_no_hook_where_the_tests_run_as_another_user():
    assert suite(scripted(BENCH, "npm test", log_parser=None)).runs_on_node
    assert not suite(scripted(BENCH, "xvfb-run su browser -c 'npm test'", log_parser=None)).runs_on_node


def test_r2e_reads_the_first_summary_only():
    row = ROWS["r2e"] | {"expected_output_json": {"inner": "PASSED"}}
    log = "short test summary info\nPASSED a.py::inner\nshort test summary info\nPASSED b.py::outer\n"
    assert read_results(suite(row), log, "").resolved


def test_swe_gym_selects_mypys_cases_by_name():
    patch = TEST_PATCH + "+[case testOne]\n [case testTwo]\n"
    row = ROWS["swe_gym"] | {"repo": "python/mypy", "test_patch": patch}
    assert suite(row).command.startswith("pytest -n0 -rA -k 'testOne or testTwo' ")


def test_options_are_spelled_as_stored_runs_have_them(tmp_path):
    assert "scripts" not in str(SweOptions())
    assert str(tmp_path) in str(SweOptions(scripts=tmp_path))


@pytest.mark.parametrize("family", ["swe_bench_multimodal", "swe_bench_pro"])
async def test_neither_the_index_nor_an_exports_environment_holds_a_script(tmp_path, family):
    machine.require_module("swebench")
    home, twin = tmp_path / "home", tmp_path / "twin"
    async with Bay.open(write_rows(tmp_path / "rows.jsonl", [ROWS[family]]), home=home) as bay:
        entry = await bay.catalog.find(TASK)
        entry.adapter.export(entry.task, entry.adapter.key(entry.task), twin)

    def holding(text):
        files = [path for folder in (home, twin) for path in folder.rglob("*") if path.is_file()]
        return {str(path.relative_to(tmp_path)) for path in files if text.encode() in path.read_bytes()}

    assert any(name.startswith("home/") for name in holding("add() subtracts"))
    assert holding(MARKER) == {"twin/tests/suite.json", "twin/solution/gold.diff"}


async def test_an_exported_pro_task_holds_no_fix_though_its_image_is_checked_out_at_it(tmp_path):
    image, workdir = swe_images.made_up("scaleswe"), "/workspace/calc"
    command = ["git", "-C", workdir, "rev-parse", "base"]
    base = machine.engine().containers.run(image, command, remove=True, network_mode="none").decode().strip()
    source = write_rows(tmp_path / "rows.jsonl", [PRO | {"base_commit": base, "image": image}])
    served = adapter(source, workdir=workdir)
    (task,) = served.scan()
    served.export(task, served.key(task), tmp_path / "twin")
    async with serving(tmp_path / "twin") as bay:
        search = f"git cat-file --batch-all-objects --batch | cat - calc/*.py | grep -ac {MARKER}"
        await work(bay, "twin", "grep 'a - b' calc/__init__.py", f'test "$({search})" = 0')
        assert (await bay.solve("twin")).reward == 1


@pytest.mark.parametrize(("before", "trace"), [([], ["+ true one"]), (["set +x"], [])])
def test_the_shell_traces_the_test_command_if_the_script_does(before, trace):
    script = ["#!/bin/bash", *before, f"echo '{START}'", "true one", f"echo '{END}'"]
    found = suite(BENCH | {"eval_script": "\n".join(script)})
    program = f"{{ {found.prelude}\n}} 2>/dev/null\n{found.command}"
    run = subprocess.run(["bash", "-c", program], capture_output=True, text=True)
    assert run.stderr.splitlines()[:1] == trace


def test_tests_that_do_not_apply_end_the_script(tmp_path):
    row = scripted(BENCH, "echo ran", log_parser=None)
    found = suite(row | {"eval_script": row["eval_script"].replace("/testbed", str(tmp_path))})
    run = subprocess.run(["bash", "-c", f"{found.prelude}\n{found.command}"], capture_output=True, text=True)
    assert "No such file" in run.stderr
    assert "ran" not in run.stdout
