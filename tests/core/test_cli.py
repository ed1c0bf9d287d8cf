import json

import pytest

from taskbay import demo
from tests.support.runs import GOLD, SQL
from tests.support.servers import json_lines, taskbay
from tests.support.toy import write_toy


def test_tasks_lists_searches_and_reports_bad_rows(tmp_path):
    source = write_toy(tmp_path, {"ask": "red fox"}, {"ask": 3}, {"ask": "blue \x1b[2J fox"})
    listing = taskbay("tasks", source)
    assert (listing.returncode, listing.stdout) == (0, "toy/t0  red fox\ntoy/t2  blue \ufffd[2J fox\n")
    assert f"{source}, row 1: ask: must be text" in listing.stderr
    assert [task["ref"] for task in json_lines(taskbay("tasks", source, "--query", "blue", "--json"))] == [
        "toy/t2"
    ]
    assert taskbay("tasks", source, "--query", "toy/t0").stdout == "toy/t0  red fox\n"


def test_show_gives_the_prompt_and_the_grading_in_any_encoding(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    page = taskbay("show", write_toy(tmp_path, {"ask": "6 × 7?"}), "--task", "t0").stdout
    assert "== Prompt ==\n6 \\xd7 7?\n\n== Grading ==\nExact match." in page


@pytest.mark.parametrize(("flag", "status", "rewards"), [("fine", 0, [1, 0]), ("outage", 1, [None, None])])
def test_grade_prints_a_line_for_each_prediction(tmp_path, flag, status, rewards):
    (tmp_path / flag).touch()
    predictions = tmp_path / "my predictions.jsonl"
    predictions.write_text('{"task": "t1", "answer": "42"}\r\n\r\n{"task": "toy/t0", "answer": ""}', "utf-16")
    result = taskbay("grade", write_toy(tmp_path, {}, {}), "--predictions", predictions, "--json")
    assert [(line["task"], line["reward"]) for line in json_lines(result)] == [
        *zip(["toy/t1", "toy/t0"], rewards, strict=True)
    ]
    assert (result.returncode, list(json_lines(result)[0])) == (status, ["task", "reward", "reason", "info"])


def test_a_bad_prediction_is_named_and_the_others_are_graded(tmp_path):
    rows = [
        {"task": "t0"},
        {"task": "t0", "answer": None},
        {"task": "t9", "answer": ""},
        {"task": "t0", "answer": "42"},
    ]
    (predictions := tmp_path / "p.json").write_text(json.dumps(rows))
    result = taskbay("grade", write_toy(tmp_path, {}, {}), "--predictions", predictions, "--json")
    assert (result.returncode, [line["reward"] for line in json_lines(result)]) == (2, [None, None, None, 1])
    assert "cover 1 of the 2 tasks" in result.stderr
    for fault in ("row 0: answer: is missing", "row 1: answer: must be text", "row 2: task: no task 't9'"):
        assert f"{predictions}, {fault}" in result.stderr


def test_check_finds_unsound_tasks_and_serve_can_be_limited_to_the_rest(tmp_path):
    source = write_toy(tmp_path, {}, {"secret": ""}, {"secret": " never matches"}, {"unrunnable": "no GPU"})
    sound, logs = tmp_path / "sound.txt", tmp_path / "logs"
    result = taskbay("check", source, "--json", "--repeat", 2, "--sound", sound, "--save-logs", logs)
    assert result.returncode == 1
    assert [(line["gold"], line["noop"], line["ok"], line["reason"]) for line in json_lines(result)] == [
        (1, 0, True, None),
        (1, 1, False, "doing nothing earned 1"),
        (0, 0, False, "the reference solution earned 0"),
        (None, None, False, "the reference solution got no score: no GPU"),
    ]
    assert (logs / "toy%2Ft0" / "gold-2" / "log").read_text() == "42"
    assert [task["ref"] for task in json_lines(taskbay("tasks", source, "--only", sound, "--json"))] == [
        "toy/t0"
    ]


def test_check_saves_the_error_of_a_grader_that_crashed(tmp_path):
    (tmp_path / "crash").touch()
    result = taskbay("check", write_toy(tmp_path, {"secret": "MARKER"}), "--save-logs", tmp_path / "logs")
    assert (result.returncode, "got no score" in result.stdout, "MARKER" in result.stdout) == (1, True, False)
    assert "KeyError: 'MARKER'" in (tmp_path / "logs" / "toy%2Ft0" / "gold-1" / "error.txt").read_text()


def test_grading_in_bulk_tells_the_raw_reward(tmp_path):
    rows = [{"task": "0", "answer": answer} for answer in (GOLD, "SELECT 'no'", None)]
    (predictions := tmp_path / "p.json").write_text(json.dumps(rows))
    result = taskbay("grade", SQL, "--predictions", predictions, "--json")
    assert [line["info"]["raw_reward"] for line in json_lines(result)] == [1, 0, None]


def test_doctor_names_missing_images(tmp_path, base_image):
    source = write_toy(tmp_path, {"image": base_image}, {"image": "taskbay-test/absent:1"})
    result = taskbay("doctor", source, "--sandbox", "docker")
    assert (result.returncode, result.stdout) == (1, "missing image: taskbay-test/absent:1\n")
    assert taskbay("doctor", source, "--image", f"t1={base_image}").returncode == 0


def test_export_writes_a_folder_for_each_task_and_overwrites_none(tmp_path):
    arguments = ("export", demo.SOURCES[0], "--to", tmp_path, "--json", "--limit")
    assert taskbay(*arguments, 1).returncode == 0
    (tmp_path / "0" / "task.toml").write_text("mine")
    again = taskbay(*arguments, 2)
    assert (again.returncode, [line["folder"] for line in json_lines(again)]) == (
        1,
        [None, str(tmp_path / "1")],
    )
    assert (tmp_path / "0" / "task.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--format", "toi"], "Did you mean 'toy'"),
        (["-o", "max_step=3"], "Did you mean 'max_steps'"),
        (["-o", "max_steps=-1"], "max_steps: Input should be greater than or equal to 0"),
        (["--image", "nothing"], "--image takes REF=IMAGE"),
        (["--sandbox", "doker"], "docker"),
    ],
)
def test_bad_usage_exits_2_with_a_short_message(tmp_path, arguments, message):
    result = taskbay("tasks", write_toy(tmp_path), *arguments)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert message in result.stderr
