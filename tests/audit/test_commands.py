"""`audit` and `check` as a user runs them, on tasks that need no container."""

import json
import shutil
from itertools import cycle

import pytest

from taskbay.grading.faults import GradingError
from taskbay.model import InfraError, Scored
from tests.support.runs import FERRIES, QUESTIONS, SQL, cli, lines
from tests.support.toy import Toy, write_toy

pytestmark = pytest.mark.usefixtures("toy_format")
SECRET = "heliotrope-7731"


def checks(result):
    return [(row["ok"], [finding["check"] for finding in row["findings"]]) for row in lines(result)]


def test_a_demo_task_of_each_kind_is_sound(tmp_path):
    options = ("--sandbox", "local", "--task", "demo-sql/1", "--task", "timespan-12")
    options += ("--check", "leak,prompt,conftest")  # Each further check costs runs of pytest.
    result = cli("audit", *options, "--json", "--sound", tmp_path / "sound")
    assert result.exit_code == 0 and checks(result) == [(True, [])] * 2
    assert (tmp_path / "sound").read_text().split() == [row["task"] for row in lines(result)]


def test_an_outside_format_is_audited_by_its_key_and_its_solution(tmp_path):
    for name, files in {"clean": {}, "leaky": {".old": f"# saved\r\n{SECRET}\r\n"}}.items():
        (tmp_path / name).mkdir()
        for file, text in {"notes.txt": "one\ntwo\n", **files}.items():
            (tmp_path / name / file).write_text(text)
    rows = [
        {"image": str(tmp_path / "clean"), "secret": SECRET},
        {"image": str(tmp_path / "leaky"), "secret": SECRET},
        {"ask": f"Name the colour. The answer is {SECRET}.", "secret": SECRET},
        {"secret": ""},
        {"unrunnable": "it needs a GPU"},
    ]
    source, sound = write_toy(tmp_path, *rows), tmp_path / "sound"
    result = cli("audit", source, "--sandbox", "local", "--repeat", 1, "--json", "--sound", sound)
    assert checks(result) == [
        (True, []),
        (False, ["leak"]),
        (False, ["prompt"]),
        (False, ["noop"]),
        (None, []),
    ]
    assert result.exit_code == 1 and "1 of 5 sound; 1 could not be examined" in result.stderr
    assert SECRET not in result.output and "it needs a GPU" in lines(result)[4]["reason"]
    assert sound.read_text() == "toy/t0\n"
    kept = cli("check", source, "--sandbox", "local", "--skip-unsound", "--json")
    assert [row["task"] for row in lines(kept)] == ["toy/t0", "toy/t4"]


def test_a_gold_that_passes_only_some_of_the_time_is_flaky(tmp_path, monkeypatch):
    rewards = cycle([1, 1, 0, 0])

    async def grade(*arguments):
        return Scored(reward=next(rewards))

    monkeypatch.setattr(Toy, "grade", grade)
    (row,) = lines(cli("audit", write_toy(tmp_path), "--check", "flaky", "--json"))
    assert row["findings"] == [{"check": "flaky", "evidence": "the reference solution earned 1.0, 1.0, 0.0"}]


def test_a_query_whose_gold_has_no_rows_passes_junk(tmp_path):
    source = tmp_path / "ferries"
    shutil.copytree(FERRIES, source)
    (source / "dev.json").write_text(json.dumps([{**QUESTIONS[0], "SQL": "SELECT 1 WHERE 2 > 3"}]))
    assert checks(cli("audit", source, "--repeat", 1, "--json")) == [(False, ["junk"])]


def test_the_list_that_is_being_read_is_not_written_over(tmp_path):
    (listing := tmp_path / "sound").write_text("toy/t0\n")
    result = cli("audit", write_toy(tmp_path), "--only", listing, "--sound", listing)
    assert result.exit_code == 2 and "name another file" in result.stderr
    assert listing.read_text() == "toy/t0\n"


def test_checks_can_be_chosen_and_skipped(tmp_path):
    source = write_toy(tmp_path, {"ask": "The answer is 42."})
    assert cli("audit", source, "--check", "gold,prompt").exit_code == 1
    assert cli("audit", source, "--skip", "prompt").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--skip", "leaks"], "Did you mean 'leak'?"),
        (["--check", "junk", "--skip", "junk"], "leave no check"),
        (["--run", "none"], "no run yet"),
        (["--run", "none", "--sound", "file"], "are for an audit of tasks"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    result = cli("audit", SQL, *arguments)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("error", "verdict"), [(GradingError, (False, ["flaky", "gold"])), (InfraError, (None, []))]
)
def test_a_grader_that_crashes_at_times_is_a_finding_and_an_outage_is_none(
    tmp_path, monkeypatch, error, verdict
):
    outcomes = [Scored(reward=1)]

    async def grade(*arguments):
        if outcomes:
            return outcomes.pop()
        raise error("no reward")

    monkeypatch.setattr(Toy, "grade", grade)
    assert checks(cli("audit", write_toy(tmp_path), "--check", "gold,flaky", "--json")) == [verdict]
