import csv
import json
import os
import random
import subprocess
import sys
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest

from taskbay import demo
from taskbay.episodes.views import LOST, Result
from taskbay.runs.reports.summary import Outcomes, mean_interval, pass_at, student_interval
from tests.support import machine
from tests.support.judge import completion, tool_calls
from tests.support.runs import GOLD, SQL, asked, cli, lines, play, query, run, solver, submit
from tests.support.toy import write_toy

VALIDATE = """
import sys
from harbor.models.trajectories import Trajectory
for path in sys.argv[1:]:
    print(len(Trajectory.model_validate_json(open(path).read()).steps))
"""


def results(*rows):
    """Each row is a task, a sample, a reward or a status, and optionally a reason."""
    for started, (task, sample, end, *reason) in enumerate(rows):
        status, reward = (end, None) if isinstance(end, str) else ("scored", end)
        outcome = status, reward, "".join(reason), started, None
        yield Result(f"e{started}", task, sample, *outcome, None, 0, 0, 0, {"tag": ("x", "x", task)})


def test_each_task_and_sample_counts_once_and_each_task_weighs_the_same():
    outcomes = Outcomes(
        results(
            ("a", 0, "abandoned"),
            ("a", 0, "unscored", "mended since"),
            ("a", 0, 1),
            ("a", 1, 1),
            ("a", 2, 0),
            ("a", 2, 1),
            ("b", 0, 0),
            ("b", 1, "unscored", "down"),
            ("b", 1, "abandoned"),
            ("b", 2, "unscored", LOST),
        )
    )
    summary = outcomes.summary()
    assert (summary.tasks, summary.scored, summary.unfinished) == (2, 4, 1)
    assert (summary.mean, summary.unscored_reasons) == (pytest.approx(1 / 3), {"down": 1})
    assert [(rate.k, rate.tasks) for rate in summary.pass_at] == [(1, 2), (2, 1), (3, 1)]
    assert [rate.rate for rate in summary.pass_at] == pytest.approx([1 / 3, 1, 1])
    assert {tag: group.scored for tag, group in outcomes.by_facet("tag").items()} == {"a": 3, "b": 1, "x": 4}


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    samples = [1, 1, 0, 0, 0, 0, 0]
    for k in range(1, 8):
        assert pass_at(k, 7, 2) == pytest.approx(fmean(map(any, combinations(samples, k))))


def test_intervals_equal_the_textbook_ones():
    assert mean_interval([[1]] * 81 + [[0]] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert mean_interval([[0]] * 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert mean_interval([[2], [4], [9]]) == pytest.approx((-3.957, 13.957), abs=1e-3)
    assert mean_interval([[0.2], [0.4], [0.9]]) == (0, 1)
    assert student_interval(range(7)) == pytest.approx((1.0021, 4.9979), abs=1e-3)
    assert mean_interval([]) is mean_interval([[0.5]]) is student_interval([1, 1]) is None


def test_repeating_each_sample_adds_no_confidence():
    assert mean_interval([[1] * 8] * 5 + [[0] * 8] * 15) == mean_interval([[1]] * 5 + [[0]] * 15)


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.3), (0.2, 2), (20, 20)])
def test_the_interval_covers_the_true_mean_however_much_tasks_differ(a, b):
    chance = random.Random(1)
    covered = 0
    for _ in range(400):
        rates = [chance.betavariate(a, b) for _ in range(25)]
        low, high = mean_interval([[float(chance.random() < rate) for _ in range(6)] for rate in rates])
        covered += low <= a / (a + b) <= high
    assert 0.92 <= covered / 400 <= 0.99


def test_two_runs_side_by_side(server):
    server.replies = [lambda request: [solver(request), submit("SELECT 1"), 400, 400][asked(request)]]
    totals = run(server, "--limit", 4, "--samples", 2, "--name", "before").stderr
    assert "pass@2 0.5000 (of 2 tasks)" in totals
    server.replies = [solver]
    run(server, "--limit", 3, "--name", "after")
    first, second = lines(cli("report", "bef", "after", "--by", "evidence", "--json"))
    assert (first["mean"], first["unscored"], second["mean"]) == (0.5, 4, 1)
    assert second["against_first"].items() >= {"tasks": 2, "difference": 0.5, "better": 1, "worse": 0}.items()
    assert (first["by"]["evidence"]["no"]["mean"], second["by"]["evidence"]["no"]["scored"]) == (None, 1)
    page = cli("report", "before", "after")
    assert page.exit_code == 1
    for words in ("pass@2", "by evidence", "better on 1, worse on 0", "4  the endpoint refused the request"):
        assert words in page.stdout
    assert cli("report").stdout.split()[:2] == ["run", "after"]
    for arguments, message in [
        (["befor3"], "Did you mean 'before'?"),
        (["--by", "colour"], "no facet 'colour'"),
        (["--sample", 1], "has no sample 1"),
        (["--export", "xml"], "no export 'xml'"),
        (["after", "--export", "swebench"], "no SWE-bench predictions"),
        (["before", "--export", "swebench"], "--sample N"),
    ]:
        refused = cli("report", *arguments)
        assert (refused.exit_code, message in refused.stderr) == (2, True)


def test_with_no_run_there_is_advice():
    assert "`taskbay run` makes one" in cli("report").stderr


def test_csv_cells_stay_text(server, tmp_path):
    answers = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", 'é "two"\nlines, 007']
    server.replies = list(answers)
    run(server, "-j", 1, "--samples", len(answers), source=write_toy(tmp_path, {"facets": {"level": ["=x"]}}))
    cli("report", "--export", "csv", "--to", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [*rows[0]][4:10] == ["sample", "episode", "run", "steps", "prompt_tokens", "completion_tokens"]
    assert [row["answer"] for row in rows] == [*(f"'{answer}" for answer in answers[:-1]), answers[-1]]
    assert (rows[0]["facet:level"], rows[0]["reward"]) == ("'=x", "0.0")


def test_predictions_grade_as_the_run_did(server, tmp_path):
    machine.require_program("git")
    source = demo.SOURCES[1]
    solution = json.loads((demo.FOLDERS["demo-code"] / "plays.json").read_text())[0]
    server.replies = [tool_calls(*((call["tool"], call["arguments"]) for call in solution["calls"]))]
    assert play(server, "--sandbox", "local", "--task", solution["task"], source=source)["reward"] == 1
    (prediction,) = lines(cli("report", "--export", "swebench"))
    assert (prediction["instance_id"], prediction["model_name_or_path"]) == (solution["task"], "fake")
    assert prediction["model_patch"].startswith("diff --git a/timespan/parsing.py")


def test_trajectories_keep_token_ids_and_pass_harbors_own_model(server, tmp_path):
    rich = completion(
        "Look.",
        reasoning_content="Hm.",
        tool_calls=query("SELECT 1").body["choices"][0]["message"]["tool_calls"],
    )
    rich.body["prompt_token_ids"] = [1, 2]
    rich.body["choices"][0] |= {"token_ids": [3], "logprobs": {"content": [{"token": "L", "logprob": -0.5}]}}
    server.replies = [rich, "Nothing.", tool_calls(("run_sql", "{"), ("submit", {"answer": GOLD})), 400]
    run(server, "--limit", 2, "-j", 1, "--logprobs", "--token-ids", "--name", "tools")
    assert server.requests[0].items() >= {"logprobs": True, "return_token_ids": True}.items()
    server.replies = ["<action>SELECT 1</action>", f"<answer>{GOLD}</answer>"]
    run(server, "--limit", 1, "--protocol", "text", "--name", "text")
    agent = f"{sys.executable} {Path(__file__).with_name('mcp_agent.py')} {{mcp_config}} 'SELECT 1'"
    cli("run", SQL, "--limit", 1, "--agent", agent, "--agent-sandbox", "none", "--name", "program")
    for name in ("tools", "text", "program"):
        cli("report", name, "--export", "atif", "--to", tmp_path / name)
    paths = sorted(tmp_path.glob("*/*.json"))
    first = json.loads(paths[2].read_text())
    step = first["steps"][2]
    assert (first["extra"]["reward"], step["reasoning_content"]) == (1, "Hm.")
    ids = {"prompt_token_ids": [1, 2], "completion_token_ids": [3], "logprobs": [-0.5]}
    assert step["metrics"] == {"prompt_tokens": 10, "completion_tokens": 5, **ids}
    assert step["observation"]["results"] == [{"source_call_id": "call_0", "content": "1\n1\n(1 rows)"}]

    python = os.environ.get("TASKBAY_TEST_HARBOR_PYTHON")
    machine.require(python, "a Python with harbor, named in TASKBAY_TEST_HARBOR_PYTHON")
    checked = subprocess.run([python, "-I", "-c", VALIDATE, *paths], capture_output=True, text=True)
    assert checked.stdout.split() == ["3", "4", "6", "2"], checked.stderr
