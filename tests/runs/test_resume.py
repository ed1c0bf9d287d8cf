import json
import signal
import sqlite3
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from unittest.mock import AsyncMock

import pytest

from tests.support.judge import HANG, fake_judge, tool_calls
from tests.support.runs import FERRIES, GOLD, QUESTIONS, SQL, asked, cli, lines, play, run, solver, submit
from tests.support.servers import TASKBAY
from tests.support.toy import Toy, times_graded, write_toy


@contextmanager
def running(server, source, *arguments):
    command = [
        *TASKBAY,
        "run",
        source,
        "--model",
        "fake",
        "--base-url",
        server.base_url,
        "--json",
        *arguments,
    ]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def slots(outcomes):
    return sorted((outcome["task"], outcome["sample"]) for outcome in outcomes)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_resumes_to_one_outcome_for_each_task_and_sample(server, number):
    arguments, stuck = ["--limit", 4, "--samples", 2, "-j", 2], threading.Semaphore(0)
    server.replies = [solver, solver, solver, lambda _: stuck.release() or HANG]
    with running(server, SQL, *arguments) as process:
        assert stuck.acquire(timeout=120) and stuck.acquire(timeout=120)
        rival = run(server, *arguments)
        process.send_signal(number)
        before = [json.loads(line) for line in process.stdout]
    assert rival.exit_code == 2
    assert "another process is running" in rival.stderr
    (midway,) = lines(cli("report", "--json"))
    assert (len(before), midway["scored"], midway["unscored"]) == (3, 3, 0)

    server.replies, server.requests = [solver], []
    result = run(server, *arguments)
    everything = [(f"ferries/{task}", sample) for task in range(4) for sample in range(2)]
    assert (result.exit_code, slots(lines(result)), len(server.requests)) == (0, everything, 5)
    assert all(outcome in lines(result) for outcome in before)
    assert slots(lines(cli("report", "--export", "jsonl"))) == everything
    (summary,) = lines(cli("report", "--json"))
    assert (summary["scored"], summary["unscored"], summary["unfinished"], summary["mean"]) == (8, 0, 0, 1)


def test_work_that_was_submitted_before_a_kill_is_graded_and_not_played_again(server, tmp_path, home):
    source, server.replies = write_toy(tmp_path), ["42"]
    (tmp_path / "hold").touch()
    with running(server, source) as process:
        while not (server.requests and is_grading(home)):
            assert process.poll() is None
            time.sleep(0.05)
    (tmp_path / "hold").unlink()
    outcome = play(server, source=source)
    assert (outcome["reward"], outcome["prompt_tokens"]) == (1, 10)
    assert (len(server.requests), times_graded(source)) == (1, 1)


def is_grading(home):
    with closing(sqlite3.connect(home / "store.sqlite")) as store:
        return store.execute("SELECT 1 FROM episodes WHERE status = 'grading'").fetchone()


def test_unscored_episodes_are_played_or_graded_again_unless_kept(server, tmp_path):
    source, server.replies = write_toy(tmp_path, {}, {}), [400, "42"]
    (tmp_path / "outage").touch()
    assert [outcome["reward"] for outcome in lines(run(server, "-j", 1, source=source))] == [None, None]
    (tmp_path / "outage").unlink()
    assert [outcome["reward"] for outcome in lines(run(server, "--keep-unscored", source=source))] == [
        None,
        None,
    ]
    assert [outcome["reward"] for outcome in lines(run(server, source=source))] == [1, 1]
    assert len(server.requests) == 3
    assert [(row["scored"], row["unscored"]) for row in lines(cli("report", "--json"))] == [(2, 0)]


def test_a_run_grows_but_other_settings_make_another(server):
    server.replies = [solver]
    first = play(server)
    assert lines(run(server, "--limit", 2, "--samples", 2))[0] == first
    assert sorted(map(asked, server.requests)) == [0, 0, 1, 1]
    others = [play(server, *change)["run"] for change in (["--temperature", 0], ["-o", "max_obs_rows=2"])]
    assert len({first["run"], *others}) == 3


def test_a_named_run_follows_its_model_but_not_other_settings(server):
    server.replies = [submit(GOLD)]
    first = play(server, "--name", "base")
    with fake_judge(submit("SELECT 1")) as moved:
        assert play(moved, "--name", "base") == first
        assert "--fresh" in run(moved, "--name", "base", "--temperature", 1).stderr
        assert play(moved, "--name", "base", "--fresh")["reward"] == 0
    assert {row["run"]: row["mean"] for row in lines(cli("report", "--list", "--json"))} == {
        "base": 0,
        "base~1": 1,
    }


def test_a_ref_that_now_names_another_question_is_not_resumed(server, tmp_path):
    (source := tmp_path / "rows.json").write_text(json.dumps(QUESTIONS[:2]))
    server.replies, root = [solver], ["-o", f"db_root={FERRIES / 'dev_databases'}"]
    assert play(server, *root, source=source)["reward"] == 1
    source.write_text(json.dumps(QUESTIONS[1:2]))
    assert "rows/0 has changed since" in run(server, *root, source=source).stderr


def test_a_score_by_another_gold_is_not_resumed_but_an_unscored_episode_is(server, tmp_path, home):
    source, root = tmp_path / "rows.json", ["-o", f"db_root={FERRIES / 'dev_databases'}"]
    server.replies = [submit(GOLD)]
    for gold, reward in [("SELECT broken", None), (GOLD, 1), (GOLD, 1)]:
        source.write_text(json.dumps([{**QUESTIONS[0], "SQL": gold}]))
        assert play(server, *root, source=source)["reward"] == reward
    source.write_text(json.dumps([{**QUESTIONS[0], "SQL": "SELECT 1"}]))
    refused = run(server, *root, source=source)
    assert (refused.exit_code, "rows/0 has changed its gold" in refused.stderr) == (2, True)
    with closing(sqlite3.connect(home / "store.sqlite")) as store, store:  # As older versions left it.
        store.execute("DELETE FROM files WHERE name = 'private/graded-by.json'")
    assert (play(server, *root, source=source)["reward"], len(server.requests)) == (1, 1)


def test_a_key_whose_digest_does_not_repeat_is_no_obstacle_to_resuming(server, tmp_path, monkeypatch):
    monkeypatch.setattr(Toy, "key_digest", lambda *_: str(time.monotonic_ns()))
    source, server.replies = write_toy(tmp_path), ["42"]
    assert play(server, source=source) == play(server, source=source)


def test_another_image_is_refused_and_a_rebuilt_one_is_told(server, tmp_path, image, monkeypatch, caplog):
    source, server.replies = write_toy(tmp_path, {"image": image}), [tool_calls(("submit", {}))]
    for content in ("first", "first", "second"):
        assert not caplog.text
        monkeypatch.setattr("taskbay.bay.Bay.image_id", AsyncMock(return_value=content))
        assert play(server, "--sandbox", "local", source=source)["reward"] == 0
    assert "images have changed" in caplog.text
    assert "--fresh" in run(server, "--sandbox", "local", "--image", "t0=other", source=source).stderr


def test_unscored_work_that_lived_in_its_sandbox_is_played_again(server, tmp_path, image):
    source = write_toy(tmp_path, {"image": image, "holds": True})
    server.replies = [tool_calls(("write_file", {"path": "answer.txt", "content": "42"}), ("submit", {}))]
    (tmp_path / "outage").touch()
    assert play(server, "--sandbox", "local", source=source)["reward"] is None
    (tmp_path / "outage").unlink()
    assert play(server, "--sandbox", "local", source=source)["reward"] == 1
