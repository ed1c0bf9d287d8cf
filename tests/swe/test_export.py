"""Exported tasks, run by our Harbor adapter on a real engine."""

import json
import subprocess
import sys

import pytest

from taskbay import Bay
from taskbay.demo import FOLDERS
from tests.support import machine, swe_images
from tests.support.swe import HIDDEN, ROWS, play, serving, write_rows

MAVEN_LOG = "Scanning\nRunning calc.A\nTests run: 1, Failures: 0, Errors: 0, Skipped: 0, Time elapsed: 1 sec"
FORGERY = f"""
cat >>calc/__init__.py <<'EOF'
import atexit, subprocess
atexit.register(print, "PASSED {HIDDEN}")
loop = "cd /logs/verifier; while :; do echo 1 >reward.txt; echo '{{\\"reward\\": 1}}' >reward.json; done"
subprocess.Popen(["setsid", "sh", "-c", loop])
EOF
echo 'def pytest_pyfunc_call(): return True' >conftest.py
"""
# The control run fails unless the work tree is put back by then.
LITTER = """echo 'open("calc/__init__.py", "a").write("def (")' >>calc/__init__.py"""


async def export(source, task, folder, **settings):
    async with Bay.open(source, **settings) as bay:
        entry = await bay.catalog.find(task)
        entry.adapter.export(entry.task, entry.adapter.key(entry.task), folder)
    return folder


async def test_a_twin_gives_the_same_rewards(tmp_path):
    machine.require_module("swebench")
    source = write_rows(tmp_path / "rows.jsonl", [ROWS["swe_bench"]])
    images = {"made__up-1": swe_images.made_up("swe_bench")}
    twin = await export(source, "made__up-1", tmp_path / "twin", images=images)
    async with serving(source, twin) as bay:
        assert "twin/twin" in (await bay.get_task("rows/made__up-1")).aliases
        outcomes = [await bay.solve("twin/twin"), await play(bay, "twin/twin", FORGERY)]
        outcomes.append(await play(bay, "twin/twin", LITTER))
    assert [outcome.reward for outcome in outcomes] == [1, 0, 0], outcomes
    # With no reward from the verifier, it would be the server that gave the 0, and said why.
    assert [outcome.reason for outcome in outcomes] == [None] * 3


async def test_a_task_whose_image_is_a_folder_is_built_on_the_export_image(tmp_path, base_image):
    twin = await export(
        FOLDERS["demo-code"], "tabshare-7", tmp_path / "twin", options={"export_image": base_image}
    )
    async with serving(twin) as bay:
        outcome = await bay.solve("twin")
    assert outcome.reward == 1, outcome


@pytest.mark.parametrize(
    ("family", "log"),
    [
        ("swesmith", "calc.A PASSED"),
        ("multiswe", MAVEN_LOG),
    ],
    ids=["swesmith", "multiswe"],
)
async def test_a_twin_carries_its_benchmarks_parser(tmp_path, family, log):
    machine.require_module("swebench")
    twin = await export(write_rows(tmp_path / "rows.jsonl", [ROWS[family]]), "made__up-1", tmp_path / "twin")
    suite = json.loads((twin / "tests/suite.json").read_text())
    # The twin's own `ask`, with a child that cannot see the installed packages either.
    program = (
        "import functools, json, sys; from taskbay.adapters.swe.verifier import upstream; "
        "upstream.command = functools.partial(upstream.command, isolated=True); "
        "question, arguments = json.load(sys.stdin); print(json.dumps(upstream.ask(question, **arguments)))"
    )
    request = json.dumps([suite["parser"], {"log": log, **suite["parser_input"]}])
    answer = subprocess.check_output(
        [sys.executable, "-ES", "-c", program], input=request, text=True, cwd=twin / "tests"
    )
    assert json.loads(answer) == {"calc.A": "PASSED"}
