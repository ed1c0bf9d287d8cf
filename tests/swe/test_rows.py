"""Reading rows: families, verl envelopes, options and sources. Nothing here starts a sandbox."""

import gzip
import json
from importlib.util import find_spec
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from taskbay import Bay
from taskbay.adapters.base import Source
from taskbay.adapters.swe import SweAdapter
from taskbay.adapters.swe.families.multiswe import ON_SWE_BENCH_IMAGES
from taskbay.adapters.swe.options import SweOptions
from taskbay.adapters.swe.verifier import upstream
from taskbay.grading.patches.diffs import touched_paths
from taskbay.model import BadRow, InfraError, InputError
from tests.support import machine
from tests.support.swe import GOLD, MARKER, ROWS, legacy, real_rows, scripted, task_shaped, write_rows

BENCH = ROWS["swe_bench"]


def adapter(path, **options):
    return SweAdapter(Source("set", path, path.parent), SweOptions(**options))


@pytest.fixture
def scan(tmp_path):
    return lambda *rows, **options: list(adapter(write_rows(tmp_path / "rows.jsonl", rows), **options).scan())


def texts(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return [text for item in value for text in texts(item)] if isinstance(value, list) else [str(value)]


@pytest.mark.parametrize(
    ("name", "family", "image", "unrunnable"),
    [
        ("swe_bench", "swe_bench", "swebench/sweb.eval.x86_64.astropy_1776_astropy-12907:latest", None),
        (
            "swe_bench_verified",
            "swe_bench",
            "swebench/sweb.eval.x86_64.astropy_1776_astropy-12907:latest",
            None,
        ),
        ("swe_gym", "swe_gym", "xingyaoww/sweb.eval.x86_64.getmoto_s_moto-7365:latest", None),
        ("swe_rebench", "swe_rebench", "swerebench/sweb.eval.x86_64.fair-workflows_1776_nanopub-140", None),
        ("multiswe", "multiswe", "mswebench/google_m_gson:pr-1093", None),
        ("swerebench-v2", "swerebench-v2", "swerebenchv2/unidata-netcdf-c:1925-ad6bff3", None),
        ("swesmith-py", "swesmith", "swesmith.x86_64.pandas-dev__pandas.95280573", None),
    ],
)
def test_real_rows_load_and_show_no_secret(name, family, image, unrunnable):
    machine.require_module("swebench")
    rows, served = real_rows(f"rows/{name}"), adapter(machine.shared(f"swe/rows/{name}.jsonl"))
    tasks = list(served.scan())
    assert SweAdapter.detect(served.source.path)
    assert tasks[0].image == image
    for row, task in zip(rows, tasks, strict=True):
        assert (task.id, task.facets["family"]) == (row["instance_id"], (family,))
        assert unrunnable in task.unrunnable if unrunnable else task.unrunnable is None
        shown = "\n".join([*texts(task.model_dump(mode="json")), served.grading(task)])
        shown = shown.replace(task.brief.strip(), "").replace(task.title, "")
        public = ("instance_id", "repo", "image_name", "docker_image", "resolved_issues", "difficulty")
        secrets = texts([value for field, value in row.items() if field not in public])
        assert not [secret for secret in secrets if len(secret) > 25 and secret in shown]
        if not unrunnable:
            suite = served.key(task).suite
            assert not suite.guard.discarded(dict.fromkeys(touched_paths(suite.gold), False))


def test_multi_swe_rows_have_the_workdir_of_their_own_images(scan):
    machine.require_module("multi_swe_bench")
    root = Path(find_spec("multi_swe_bench").origin).parents[1]
    in_testbed = {
        name
        for name, module in upstream.ask("multiswe_modules").items()
        if b"SWEImageDefault" in (root / f"{module.replace('.', '/')}.py").read_bytes()
    }
    assert in_testbed == set(ON_SWE_BENCH_IMAGES.split())
    flask = {**ROWS["multiswe"], "instance_id": "flask", "org": "pallets", "repo": "flask"}
    assert [task.setup["workdir"] for task in scan(flask, ROWS["multiswe"])] == ["/testbed", "/home/gson"]


def test_both_envelopes_in_one_parquet_file_give_the_same_task(tmp_path):
    rebench = {**BENCH, "test_cmd": ["pytest", "-rA"], "log_parser": "parse_log_pytest", "install": None}
    rows = [legacy(rebench, "an/image", "swe_rebench"), task_shaped(rebench, "an/image", "swe_rebench")]
    table = pyarrow.Table.from_struct_array(pyarrow.array(rows))
    assert table.to_pylist()[0]["extra_info"]["tools_kwargs"]["task"] is None
    pyarrow.parquet.write_table(table, tmp_path / "train.parquet")
    served = adapter(tmp_path / "train.parquet")
    old, new = served.scan()

    assert old.model_dump(exclude={"locator"}) == new.model_dump(exclude={"locator"})
    assert (old.image, old.system_prompt, old.prompt) == ("an/image", "Be brief.", BENCH["problem_statement"])
    assert served.key(old).suite == served.key(new).suite
    assert served.key(old).suite.command == "pytest -rA tests/test_calc.py"
    assert served.workspace(old) == served.workspace(new)
    assert "pack-objects" in served.workspace(old).setup
    assert "post-setup-ran" not in served.workspace(old).model_dump_json()


def test_the_task_wins_over_the_reward_and_fields_may_lie_under_ground_truth(scan):
    row = task_shaped(BENCH, "new/image")
    tools = row["extra_info"]["tools_kwargs"]
    tools["task"]["metadata"] = {"ground_truth": BENCH}
    tools |= legacy(BENCH, "old/image", "unknown")["extra_info"]["tools_kwargs"]
    (task,) = scan(row)
    assert (task.image, task.facets["family"]) == ("new/image", ("swe_bench",))


def with_tools(row, **tools):
    return {**row, "extra_info": {"tools_kwargs": row["extra_info"]["tools_kwargs"] | tools}}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (task_shaped(BENCH, "i", "nebius/SWE-rebench"), "task.name: unknown task 'nebius/SWE-rebench'"),
        (legacy(BENCH, "i", "r2e"), "reward.name: unknown task 'r2e'"),
        (with_tools(legacy(BENCH, "i"), task=MARKER), "tools_kwargs.task must be an object, not str"),
        (with_tools(legacy(BENCH, "i"), task={}), "task.name is missing"),
        (with_tools(legacy(BENCH, "i"), env=[]), "tools_kwargs.env must be an object, not list"),
        (
            with_tools(legacy(BENCH, "i"), reward={"name": "swe_bench", "metadata": MARKER}),
            "metadata must be",
        ),
        (task_shaped(BENCH, None), "task.sandbox.image is missing"),
        ({**legacy(BENCH, "i"), "prompt": ["hello"]}, "prompt must be a list of messages"),
        (legacy({**BENCH, "version": 3.1}, "i"), "reward.metadata: version: Input should be a valid string"),
        ({**BENCH, "FAIL_TO_PASS": f"['{MARKER}']"}, "FAIL_TO_PASS: Value error, the text is not valid JSON"),
        ({**BENCH, "PASS_TO_PASS": None}, "PASS_TO_PASS: Field required"),
        ({**ROWS["r2e"], "expected_output_json": {MARKER: 1}}, "expected_output_json: Input should be"),
        ({**ROWS["swe_rebench"], "install_config": {}}, "install_config.test_cmd: Field required"),
        ({**ROWS["custom"], "image": "../elsewhere"}, "not below the row file's"),
        (legacy(BENCH, "i", "ScaleAI/SWE-bench_Pro"), "unknown task 'ScaleAI/SWE-bench_Pro'"),
        (scripted(BENCH, eval_type=MARKER), "eval_type: Input should be"),
        (scripted(BENCH, eval_script=[MARKER]), "eval_script: Input should be a valid string"),
        (
            {**ROWS["swe_bench_pro"], "fail_to_pass": f"[{MARKER}"},
            "fail_to_pass: Value error",
        ),
        ({**ROWS["swe_bench_pro"], "dockerhub_tag": None}, "dockerhub_tag is missing"),
        ({"question": MARKER}, "fit no SWE family"),
    ],
)
def test_a_bad_row_names_its_field_and_the_others_are_served(scan, row, cause):
    bad, good = scan(row, BENCH)
    assert isinstance(bad, BadRow)
    assert cause in bad.cause
    assert MARKER not in bad.cause
    assert (bad.position, good.id) == (0, BENCH["instance_id"])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**BENCH, "FAIL_TO_PASS": "[]"}, "FAIL_TO_PASS is empty"),
        ({**ROWS["r2e"], "expected_output_json": "{}"}, "expected_output_json is empty"),
        ({**ROWS["openswe"], "eval_script": f"git apply <<EOF\n{GOLD}EOF"}, "applies the fix itself"),
        ({**BENCH, "repo": "made/calc"}, "needs an eval_script and a log_parser"),
        (scripted(BENCH, before=[f"git apply <<EOF\n{GOLD}EOF"]), "applies the fix itself"),
        ({**ROWS["multiswe"], "f2p_tests": {}}, "no test that a fix mends"),
        ({**ROWS["multiswe"], "resolved_issues": []}, "no problem statement"),
        ({**ROWS["custom"], "log_parser": "parse_log_cobol"}, "parse_log_cobol"),
    ],
)
def test_a_row_that_cannot_be_graded_is_listed_as_unrunnable(scan, row, reason):
    assert reason in scan(row)[0].unrunnable


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({**BENCH, "version": "99"}, "no test command for version 99"),
        (scripted(BENCH, log_parser="parse_log_cobol"), "no log parser parse_log_cobol"),
        ({**ROWS["swe_bench_pro"], "run_script": None}, "-o scripts=FOLDER"),
        ({**ROWS["swesmith"], "repo": "swesmith/no__such.1"}, "no profile for no__such.1"),
        ({**ROWS["multiswe"], "number_interval": "gson_9_to_1"}, "no parser for google/gson_9_to_1"),
    ],
)
def test_a_row_that_its_package_does_not_know_says_so(tmp_path, row, reason):
    machine.require_module("swebench")
    served = adapter(write_rows(tmp_path / "rows.jsonl", [row]))
    with pytest.raises(InfraError, match=reason):
        served.key(*served.scan())


async def test_without_the_extra_a_task_is_listed_with_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr("taskbay.extras.find_spec", lambda name: None)
    async with Bay.open(write_rows(tmp_path / "rows.jsonl", [BENCH])) as bay:
        task = await bay.get_task(BENCH["instance_id"])
    assert (task.title, task.runnable) == ("add() subtracts", False)
    assert "pip install '.[swe]'" in task.why_not


def test_a_file_that_was_replaced_never_gives_another_rows_key(tmp_path):
    served = adapter(write_rows(tmp_path / "rows.jsonl", [ROWS["custom"]]))
    (task,) = served.scan()
    write_rows(served.source.path, [{**ROWS["custom"], "instance_id": "another"}])
    with pytest.raises(InfraError, match="has changed since"):
        served.key(task)


def test_task_type_overrides_detection(scan):
    both = {**ROWS["swelego-real"], **ROWS["swe_rebench"]}
    assert scan(both)[0].facets["family"] == ("swelego-real",)
    assert scan(both, task_type="swe_rebench")[0].facets["family"] == ("swe_rebench",)
    assert "task_type contradicts" in scan(legacy(BENCH, "i"), task_type="r2e")[0].cause
    with pytest.raises(ValueError, match="Did you mean 'swelego-real'"):
        SweOptions(task_type="swelego")


def test_repositories_are_included_and_excluded_by_either_name(scan):
    rows = [BENCH, ROWS["r2e"], ROWS["multiswe"]]

    def repos(**options):
        return [task.facets["repo"][0] for task in scan(*rows, **options)]

    assert repos(repos="Flask, google/gson") == ["pallets/flask", "google/gson"]
    assert repos(exclude_repos=["calc", "pallets/flask"]) == ["google/gson"]


async def test_options_reach_the_sandbox_and_a_timeout_of_0_stays_0(tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", [ROWS["custom"]])
    options = {"image_prefix": "mirror.invalid/swe/", "cpus": 2, "memory_mb": 512, "env": {"JOBS": 3}}
    served = adapter(source, workdir="/src", **options)
    spec = served.workspace(*served.scan())
    assert (spec.image, spec.workdir, spec.network) == ("mirror.invalid/swe/made/up", "/src", "none")
    assert (spec.cpus, spec.memory_mb, spec.env["JOBS"]) == (2, 512, "3")
    for given, minutes in (({}, 60), ({"timeout_minutes": 0}, 0)):
        async with Bay.open(source, options=given) as bay:
            assert (await bay.get_task("made__up-1")).limits.timeout_minutes == minutes


def test_a_folder_serves_one_split(tmp_path):
    for split in ("dev", "test", "train"):
        write_rows(tmp_path / f"data/{split}-00000-of-00001.parquet", [{**BENCH, "instance_id": split}])
    (tmp_path / "dataset_infos.json").write_text("{}")
    assert SweAdapter.detect(tmp_path)
    assert [task.id for task in adapter(tmp_path).scan()] == ["test"]
    assert [task.id for task in adapter(tmp_path, split="dev").scan()] == ["dev"]
    with pytest.raises(InputError, match="no file is of the split 'valid'"):
        list(adapter(tmp_path, split="valid").scan())


def test_only_the_needed_files_of_a_hub_dataset_are_fetched():
    rebench = ["README.md", "data/filtered-00000-of-00001.parquet", "data/test-00000-of-00002.parquet"]
    assert SweAdapter.hub_files(rebench, {}) == [rebench[1]]
    assert SweAdapter.hub_files(rebench, {"split": "test"}) == [rebench[2]]
    openswe = ["openswe_oss.jsonl", "openswe_other.jsonl"]
    assert SweAdapter.hub_files(openswe, {"dataset": "openswe_oss"}) == ["openswe_oss.jsonl"]
    assert not SweAdapter.hub_files(["dev.json", "databases/a/a.sqlite"], {})


SAVED_AS = {
    "bom and crlf": lambda rows: "\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"),
    "utf-16 array": lambda rows: json.dumps(rows, indent=2).encode("utf-16"),
    "gzip": lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode()),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_load_as_people_save_them(tmp_path, form):
    rows, predictions = tmp_path / "my rows.json", tmp_path / "my predictions.json"
    rows.write_bytes(SAVED_AS[form]([BENCH, {**BENCH, "instance_id": "é"}]))
    predictions.write_bytes(SAVED_AS[form]([{"instance_id": "é", "model_patch": GOLD}]))
    assert [task.id for task in adapter(rows).scan()] == ["made__up-1", "é"]
    assert [(found.task, found.answer) for found in adapter(rows).predictions(predictions)] == [("é", GOLD)]


def test_prediction_files_of_both_harnesses(tmp_path):
    def read(*rows):
        path = write_rows(tmp_path / "predictions.json", rows)
        return [(found.task, found.answer) for found in adapter(path).predictions(path)]

    assert read({"a": {"model_patch": GOLD}, "b": {"model_patch": None}}) == [("a", GOLD), ("b", "")]
    assert read({"org": "google", "repo": "gson", "number": 1, "fix_patch": GOLD}) == [
        ("google__gson-1", GOLD)
    ]
    with pytest.raises(InputError, match="row 1: model_patch is missing"):
        read({"instance_id": "a", "model_patch": ""}, {"instance_id": "b", "patch": GOLD})
    with pytest.raises(InputError, match="row 0: model_patch must be text"):
        read({"instance_id": "a", "model_patch": 0})
