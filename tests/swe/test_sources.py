"""What a folder of SWE rows serves and reports, and rows that need swebench 4."""

import pytest

from taskbay.adapters.base import Source
from taskbay.adapters.fields import FieldMap
from taskbay.adapters.swe import SweAdapter
from taskbay.adapters.swe.families import bench
from taskbay.adapters.swe.options import SweOptions
from taskbay.adapters.swe.records import read_record
from taskbay.model import BadRow, InputError
from tests.support import machine
from tests.support.swe import ROWS, write_rows

BENCH = ROWS["swe_bench"]


def test_files_that_were_meant_as_tasks_are_served_or_counted(tmp_path):
    write_rows(tmp_path / "good.jsonl", [BENCH])
    write_rows(tmp_path / "late.jsonl", [{"note": 1}] * 5 + [BENCH | {"instance_id": "late"}])
    write_rows(tmp_path / "lacking.jsonl", [{"instance_id": "a", "problem_statement": "It fails."}])
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    (tmp_path / "torn.jsonl").write_text('{"instance_id": "b", "pro')
    write_rows(tmp_path / "preds.jsonl", [{"instance_id": "a", "model_patch": ""}])
    (tmp_path / "ids.json").write_text('["a", "b"]')
    found = list(SweAdapter(Source("set", tmp_path, tmp_path), SweOptions()).scan())
    assert [entry.id for entry in found if not isinstance(entry, BadRow)] == [BENCH["instance_id"], "late"]
    assert {entry.file for entry in found if isinstance(entry, BadRow)} == {
        str(tmp_path / name) for name in ("late.jsonl", "lacking.jsonl", "cut.parquet", "torn.jsonl")
    }


@pytest.mark.parametrize("secret", ["patch", "run_script", "f2p_script", "expected_output_json", "f2p_tests"])
def test_no_familys_secret_can_be_mapped_to_the_statement(tmp_path, secret):
    # Naming the column of some other secret excuses nothing.
    columns = {"problem_statement": secret, "test_cmd": "command"}
    with pytest.raises(InputError, match="has the name of a secret"):
        FieldMap(columns, tmp_path).refuse_leaks(SweAdapter.secret_fields)


def test_a_row_whose_command_only_swebench_4_has(monkeypatch):
    machine.require_module("swebench")
    row = ROWS["swe_bench_multilingual"] | {"repo": "rubocop/rubocop", "version": "13705"}
    instance = read_record(row).instance
    if bench.upstream_table("swebench_specs"):
        assert instance.setup_obstacle() is None
        assert "bundle exec rspec" in instance.suite().command
    else:
        assert "swebench<5" in instance.setup_obstacle()
    specs = {"rubocop/rubocop": {"13705": {"test_cmd": ["rake one"], "build": ["rake build"]}}}
    monkeypatch.setattr(bench, "upstream_table", {"swebench_specs": specs}.__getitem__)
    assert instance.setup_obstacle() is None
    assert (instance.suite().prelude, instance.suite().command) == ("rake build", "set -x\nrake one")
