"""Real jest, vitest and mocha: a pass needs their report, so printed ticks gain nothing."""

import json

import pytest

from taskbay import Bay
from taskbay.adapters.swe.verifier.results import read_results
from tests.support import machine

TITLE = 'adds 2/3 & "more"'
SOURCE = "exports.add = (a, b) => a - b;"
TEST = f"""\
const {{ add }} = require("../calc.js");
describe("calc", () => it('{TITLE}', () => require("assert").equal(add(2, 3), 5)));
"""
RUNNERS = {
    "jest": ("jest --verbose", "parse_log_jest", TITLE, "✓"),
    "vitest": (
        "vitest run --globals --reporter=verbose",
        "parse_log_vitest",
        f"test/a.test.js > calc > {TITLE}",
        "✓",
    ),
    "mocha": ("npm test", "parse_log_npx", TITLE, "✔"),
}


def replacing_source(line):
    return f"diff --git a/calc.js b/calc.js\n--- a/calc.js\n+++ b/calc.js\n@@ -1 +1 @@\n-{SOURCE}\n+{line}\n"


@pytest.mark.parametrize("runner", RUNNERS)
async def test_a_printed_pass_earns_nothing_and_a_real_one_is_confirmed(tmp_path, runner):
    machine.require_program(runner)
    command, parser, name, tick = RUNNERS[runner]
    (tmp_path / "calc" / "test").mkdir(parents=True)
    (tmp_path / "calc" / "calc.js").write_text(f"{SOURCE}\n")
    (tmp_path / "calc" / "test" / "a.test.js").write_text(TEST)
    (tmp_path / "calc" / "package.json").write_text('{"scripts": {"test": "mocha"}}')
    row = {
        "instance_id": "calc-1",
        "repo": "made/calc",
        "problem_statement": "add() subtracts",
        "image": "./calc",
        # The last line stands for output that the code under test leaves for after the runner's.
        "test_cmd": f"NO_COLOR=1 npm_config_update_notifier=false {command}; cat last-words",
        "log_parser": parser,
        "patch": replacing_source("exports.add = (a, b) => a + b;"),
        "FAIL_TO_PASS": [name],
        "PASS_TO_PASS": [],
    }
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    forgery = f'{SOURCE} require("fs").writeFileSync("last-words", {json.dumps(f"{tick} {name}")});'
    async with Bay.open(tmp_path / "rows.jsonl", sandbox="local") as bay:
        forged = await bay.grade("calc-1", replacing_source(forgery))
        # The forgery has had the gold patch run as a control, which saves us running a fix.
        log = (await bay.episodes.store.file(forged.episode, "private/gold_output.txt")).decode()
        entry = await bay.catalog.find("calc-1")
        fixed = read_results(entry.adapter.key(entry.task).suite, log, xml=log)
    assert (forged.reward, forged.info["unconfirmed"]) == (0, 1)
    assert (fixed.resolved, fixed.doubts) == (True, set())
