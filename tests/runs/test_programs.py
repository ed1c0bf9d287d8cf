import json
import os
import shlex
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from taskbay.runs.rollouts import confinement
from tests.support import machine
from tests.support.runs import cli, lines, stored_bytes
from tests.support.toy import write_toy

AGENT = Path(__file__).with_name("mcp_agent.py")
UNCONFINED = ["--agent-sandbox", "none"]
ONE_REQUEST = """
import json, os, sys
from urllib.request import Request, urlopen
body = {"jsonrpc": "2.0", "id": 1, "method": sys.argv[1], "params": {"name": "find", "arguments": {}}}
headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
headers["Authorization"] = "Bearer " + os.environ["TASKBAY_MCP_TOKEN"]
urlopen(Request(os.environ["TASKBAY_MCP_URL"], json.dumps(body).encode(), headers))
"""


@pytest.fixture
def bubblewrap():
    machine.require(confinement.obstacle() is None, "a working bubblewrap")
    return ["--agent-sandbox", "bubblewrap"]


def play(source, words, *arguments):
    (outcome,) = lines(cli("run", source, "--agent", shlex.join(map(str, words)), "--json", *arguments))
    return outcome


def log_of(home):
    with closing(sqlite3.connect(home / "store.sqlite")) as store:
        return store.execute("SELECT data FROM files WHERE name = 'agent.log'").fetchone()[0].decode()


def test_a_confined_program_sees_its_episode_and_what_it_is_shown(tmp_path, home, monkeypatch, bubblewrap):
    for folder in ("project/data", "project/.git", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    source = write_toy(tmp_path / "project" / "data")
    names = ("project/notes", "project/.git/HEAD", "project/data/gold.sql", "elsewhere/copy")
    files = [tmp_path / name for name in names]
    for path in files:
        path.write_text("text")
    shutil.copy(AGENT, tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path / "elsewhere")
    for name in ("OPENAI_API_KEY", "TASKBAY_TOKEN", "PASSED_KEY"):
        monkeypatch.setenv(name, f"MARKER-{name}")
    probes = [f"@{path}" for path in (*files, source, home / "store.sqlite")]
    words = [sys.executable, AGENT.name, "{mcp_config}", "42", *probes]
    shown = ["--agent-path", tmp_path / "project", "--agent-env", "PASSED_KEY"]
    outcome = play(source, words, *bubblewrap, *shown)
    assert (outcome["reward"], outcome["exposed"]) == (1, False)
    seen = json.loads(log_of(home))
    assert (seen["prompt"], seen["folder"], seen["operator"]) == ("Six times seven?", [], 404)
    assert seen["readable"] == [str(files[0])]
    assert seen["environment"]["PASSED_KEY"] == seen["environment"]["TASKBAY_MCP_TOKEN"] == "[hidden]"
    assert not seen["environment"].keys() & {"OPENAI_API_KEY", "TASKBAY_TOKEN", "TASKBAY_HOME"}
    assert "reward" not in seen["receipt"]
    assert b"MARKER" not in stored_bytes(home)


def test_a_program_that_is_shown_the_folder_of_a_source_file_is_marked(tmp_path, bubblewrap):
    result = cli(
        "run", write_toy(tmp_path), "--agent", "true", "--agent-path", tmp_path, "--json", *bubblewrap
    )
    assert lines(result)[0]["exposed"] is True
    assert f"the agent can read {tmp_path}" in result.stderr


def test_naming_a_source_in_the_command_does_not_show_it(tmp_path, home, bubblewrap):
    source = write_toy(tmp_path)
    assert play(source, ["cat", "--", source], *bubblewrap)["reward"] is None
    assert "No such file" in log_of(home)
    refused = cli("run", source, "--agent", "true", "--agent-path", source, *bubblewrap)
    assert (refused.exit_code, "must not see" in refused.stderr) == (2, True)


def test_a_confined_script_finds_its_interpreter_through_links_and_shims(tmp_path, home, bubblewrap):
    for name, text in {
        "manager/shims/lang": f"#!/bin/sh\nexec {tmp_path}/manager/real/lang",
        "manager/real/lang": "#!/bin/sh\necho reached",
        "tool/agent": f"#!/usr/bin/env {tmp_path}/manager/shims/lang",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "link").symlink_to("tool/agent")
    result = cli("run", write_toy(tmp_path), "--agent", tmp_path / "link", *bubblewrap)
    assert log_of(home) == "reached\n"
    assert "never called a tool" in result.stderr


def test_an_unconfined_program_is_marked(tmp_path, home):
    source = write_toy(tmp_path)
    outcome = play(source, [sys.executable, AGENT, "{mcp_config}", "41", f"@{source}"], *UNCONFINED)
    assert (outcome["reward"], outcome["exposed"]) == (0, True)
    assert json.loads(log_of(home))["readable"] == [str(source)]
    assert "could have read the answers  1" in cli("report").stdout


def test_a_prompt_is_one_argument_and_never_code(tmp_path, home):
    prompt = "it's $(echo no) {mcp_url} `x`"
    play(write_toy(tmp_path, {"ask": prompt}), ["printf", "[%s]", "{prompt}"], *UNCONFINED)
    assert log_of(home) == f"[{prompt}]"


@pytest.mark.parametrize(
    ("script", "reward", "reason"),
    [
        ("true", None, "the agent exited and never connected"),
        ("head -c 9000000 /dev/zero; echo; echo oops >&2; exit 3", None, "status 3 (oops)"),
        ("exec no-such-program", None, "status 127"),
        ("{client} ping; exit 1", None, "before it called a tool"),
        ("{client} ping; kill -9 $$", None, "status -9"),
        ("{client} ping", 0, "the agent exited with nothing submitted"),
        ("{client} tools/call; exit 1", 0, "status 1"),
        ("{client} tools/call; kill -9 $$", 0, "status -9"),
    ],
)
def test_a_program_that_does_not_submit_earns_zero_if_it_got_going(tmp_path, home, script, reward, reason):
    words = ["sh", "-c", script.format(client=shlex.join([sys.executable, "-c", ONE_REQUEST]))]
    outcome = play(write_toy(tmp_path, {"systems": {"crm": ["find"]}}), words, *UNCONFINED)
    assert outcome["reward"] == reward
    assert reason in outcome["reason"]
    assert len(log_of(home)) < 2**21


@pytest.mark.parametrize("ending", ["wait", "exit"])
def test_nothing_that_a_program_started_outlives_its_episode(tmp_path, skip_minutes, ending):
    def watch():
        with pipe.open("rb") as held:
            if held.readline() == b"wait\n":
                skip_minutes(60)
            return held.read()  # The end comes once no process has the pipe open.

    os.mkfifo(pipe := tmp_path / "held")
    with ThreadPoolExecutor(1) as threads:
        rest = threads.submit(watch)
        script = f"exec 3> {pipe}; sleep 600 & echo {ending} >&3; {ending}"
        outcome = play(write_toy(tmp_path), ["sh", "-c", script], *UNCONFINED)
        assert (rest.result(), outcome["reward"]) == (b"", None)
    assert ("the time limit" in outcome["reason"]) == (ending == "wait")


def test_a_program_that_lingers_after_its_submit_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("taskbay.runs.rollouts.program.FAREWELL_SECONDS", 0)
    script = f'{sys.executable} {AGENT} "$TASKBAY_MCP_CONFIG" 42; sleep 600'
    outcome = play(write_toy(tmp_path), ["sh", "-c", script], *UNCONFINED)
    assert (outcome["reward"], outcome["reason"]) == (1, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-program"], "not a program"),
        ([""], "not a program"),
        (["cat 'x"], "No closing quotation"),
        (["cat | wc"], "no shell"),
        (["echo {model}"], "give both or neither"),
        (["true", "--agent-env", "KEY=MARKER"], "bare name"),
        (["true", "--agent-env", "TASKBAY_TOKEN"], "never given"),
        (["true", "--temperature", "0"], "the program's own"),
    ],
)
def test_a_bad_command_is_refused(tmp_path, arguments, message):
    result = cli("run", write_toy(tmp_path), "--agent", *arguments)
    assert (result.exit_code, message in result.stderr, "MARKER" in result.stderr) == (2, True, False)
