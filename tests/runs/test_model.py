import gzip
import json
import socket
import threading
import time
from contextlib import suppress

import pytest
from pydantic import Field

from taskbay.episodes.tools import Submit
from taskbay.model import InfraError
from tests.support.judge import DROP, HANG, Raw, completion, text_of, tool_calls
from tests.support.runs import (
    FERRIES,
    GOLD,
    QUESTIONS,
    SQL,
    cli,
    lines,
    play,
    query,
    run,
    solver,
    stored_bytes,
    submit,
)
from tests.support.toy import Toy, write_toy

KEY = "sk-MARKER-0123456789"
OVERFLOW = Raw(400, {"error": {"message": "request (9000 tokens) exceeds the available context size"}})


def test_a_model_explores_submits_and_is_scored(server):
    server.replies = [query("SELECT count(*) AS n FROM vessels"), submit(GOLD)]
    result = run(server, "--task", "0", "--temperature", "0")
    (outcome,) = lines(result)
    assert (result.exit_code, outcome["task"], outcome["reward"]) == (0, "ferries/0", 1)
    assert (outcome["prompt_tokens"], outcome["completion_tokens"], outcome["exposed"]) == (20, 10, False)
    first, second = server.requests
    assert (first["temperature"], sorted(first)) == (0.0, ["messages", "model", "temperature", "tools"])
    assert [tool["function"]["name"] for tool in first["tools"]] == ["run_sql", "submit"]
    assert second["messages"][-1]["tool_call_id"] == "call_0"
    assert text_of(second).startswith("n\n")
    assert "Authorization" not in server.headers[0]
    assert GOLD not in json.dumps(server.requests)
    assert "mean reward 1.0000" in result.stderr


def test_settings_come_from_the_set_then_the_row_then_the_flags(server, tmp_path):
    own = {"temperature": 0.0, "top_p": 0.5, "n": 8, "extra_body": {"min_p": 0.1}}
    row = {name: QUESTIONS[0][name] for name in ("db_id", "question", "evidence", "SQL")}
    (source := tmp_path / "trinity.jsonl").write_text(json.dumps({**row, "rollout_args": own}))
    of_the_set = ["-o", 'rollout={"temperature": 1, "top_p": 1, "max_tokens": 99, "reasoning_effort": "low"}']
    flags = ["--top-p", 0.9, "--seed", 7, "--extra-body", '{"user": "me"}', "--samples", 2]
    server.replies = [submit(GOLD)]
    result = run(server, "-o", f"db_root={FERRIES / 'dev_databases'}", *of_the_set, *flags, source=source)
    assert [outcome["reward"] for outcome in lines(result)] == [1, 1]
    expected = {"temperature": 0.0, "top_p": 0.9, "max_tokens": 99, "reasoning_effort": "low"}
    assert server.requests[0].items() >= {**expected, "min_p": 0.1, "user": "me"}.items()
    assert sorted(request["seed"] for request in server.requests) == [7, 8]


def test_a_row_with_bad_settings_is_unscored_and_the_others_play(server, tmp_path):
    rows = [{**QUESTIONS[0], "rollout_args": {"temperature": "hot"}}, QUESTIONS[1]]
    (source := tmp_path / "rows.json").write_text(json.dumps(rows))
    server.replies = [solver]
    bad, good = lines(run(server, "-j", 1, "-o", f"db_root={FERRIES / 'dev_databases'}", source=source))
    assert (bad["reward"], good["reward"]) == (None, 1)
    assert bad["reason"].startswith("rows/0: bad rollout setting temperature")


def test_a_task_that_cannot_be_loaded_is_unscored_and_the_others_play(server, tmp_path, monkeypatch):
    def complete(_, task):
        if task.id == "t0":
            raise InfraError("cannot download it")
        return task

    source, server.replies = write_toy(tmp_path, {}, {}), ["42"]
    with monkeypatch.context() as outage:
        outage.setattr(Toy, "complete", complete)
        assert [outcome["reward"] for outcome in lines(run(server, "-j", 1, source=source))] == [None, 1]
    assert lines(cli("report", "--json"))[0]["unscored_reasons"] == {"cannot download it": 1}
    assert [outcome["reward"] for outcome in lines(run(server, source=source))] == [1, 1]


def test_a_task_with_no_tools_is_answered_by_the_visible_reply(server, tmp_path):
    server.replies = ["Ready.", "<think>41?</think>42"]
    assert play(server, source=write_toy(tmp_path, {"then": ["Now answer."]}))["reward"] == 1
    assert "tools" not in server.requests[0]
    assert text_of(server.requests[1]).endswith("Now answer.")


def test_a_reply_too_long_to_submit_does_not_void_the_episode(server, tmp_path, monkeypatch):
    class ShortSubmit(Submit):
        answer: str = Field(max_length=3)

    monkeypatch.setattr("taskbay.bay.Submit", ShortSubmit)
    server.replies = ["far too long", OVERFLOW]
    assert play(server, source=write_toy(tmp_path))["reward"] == 0


def test_a_sandbox_task_with_systems_and_two_steps(server, tmp_path, image):
    source = write_toy(tmp_path, {"image": image, "systems": {"crm": ["find"]}, "then": ["Now write it."]})
    write = ("bash", {"command": "echo 42 > answer.txt"})
    server.replies = [tool_calls(("find", {"q": 1}), ("submit", "")), tool_calls(write, ("submit", {}))]
    outcome = play(server, "--sandbox", "local", source=source)
    assert (outcome["reward"], outcome["exposed"]) == (1, True)
    found, handed_in = server.requests[1]["messages"][-2:]
    assert (found["content"], handed_in["content"][-13:]) == ('crm.find {"q": 1}', "Now write it.")


@pytest.mark.parametrize(
    "written",
    ['{"sql": ', "[1]", '{"sql": NaN}', '{"sql": 1e999}', '{"sql": "\\ud800"}', "[" * 5000],
    ids=len,
)
def test_malformed_arguments_are_told_and_never_sent_back(server, written):
    server.replies = [tool_calls(("run sql?", written)), submit(GOLD)]
    assert play(server)["reward"] == 1
    echo, told = server.requests[1]["messages"][-2:]
    assert echo["tool_calls"][0]["function"] == {"name": "run_sql_", "arguments": "{}"}
    assert told["content"].startswith("Error: the arguments must be one JSON object")


@pytest.mark.parametrize(
    ("replies", "requests", "reason"),
    [
        ([completion(None)], 3, "called no tool in 3 replies"),
        ([completion("\ud800 and on", "length")], 3, "called no tool in 3 replies"),
        ([query("SELECT 1")], 5, "limit of 4 steps"),
        ([tool_calls(("run_sql", "{"))], 5, "limit of 4 steps"),
        ([tool_calls(("submit", {}))], 5, "limit of 4 steps"),
        ([completion(tool_calls=[{}, {"id": 3, "function": {"name": None}}])], 3, "limit of 4 steps"),
        ([query("SELECT 1"), OVERFLOW], 2, "context was full"),
        ([Raw(500, {"error": {"message": "Failed to parse input at pos 12"}})], 1, "could not parse"),
    ],
)
def test_what_a_model_can_cause_is_its_zero(server, replies, requests, reason):
    server.replies = replies
    outcome = play(server, "--max-steps", 4)
    assert (outcome["reward"], len(server.requests)) == (0, requests)
    assert reason in outcome["reason"]


def test_auto_submit_grades_the_work_of_a_model_that_ran_out(server):
    server.replies = [query(GOLD), OVERFLOW]
    outcome = play(server, "--auto-submit")
    assert (outcome["reward"], outcome["info"]["submitted"]) == (1, 0)


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ([(12, "Hm."), (8, HANG)], 0),
        ([(12, "Hm."), (0, 503), (8, HANG)], None),
        ([(0, "Hm."), (20, HANG)], None),
        ([(20, HANG)], None),
    ],
)
def test_time_that_a_failing_endpoint_used_up_is_not_the_models_zero(
    server, tmp_path, skip_minutes, monkeypatch, script, reward
):
    """A script gives each reply, and the minutes that it takes."""
    monkeypatch.setattr("taskbay.runs.rollouts.run.MAX_FAILURES_IN_A_ROW", 1)
    server.replies = [lambda _, step=step: skip_minutes(step[0]) or step[1] for step in script]
    result = run(server, "--timeout-minutes", 20, source=write_toy(tmp_path, {"systems": {"crm": ["find"]}}))
    (outcome,) = lines(result)
    assert (outcome["reward"], "in a row failed" in result.stderr) == (reward, reward is None)
    assert "the time limit of 20 minutes" in outcome["reason"]


@pytest.mark.parametrize(
    ("reply", "requests", "reason"),
    [
        (500, 5, "failed 5 times: HTTP 500"),
        (DROP, 5, "the connection broke"),
        (Raw(200, {"choices": []}), 5, "not a chat completion"),
        (HANG, 5, "no reply in 0.05 s"),
        (Raw(400, {"error": "it does not support tools"}), 1, "--protocol text"),
        (OVERFLOW, 1, "the task's prompt, with max_tokens, does not fit"),
    ],
)
def test_an_endpoint_failure_is_unscored(server, reply, requests, reason):
    server.replies = [reply]
    result = run(server, "--limit", 1, "--request-timeout-seconds", 0.05 if reply is HANG else 60)
    (outcome,) = lines(result)
    assert (result.exit_code, outcome["reward"]) == (1, None)
    assert reason in outcome["reason"]
    assert reply is HANG or len(server.requests) == requests


@pytest.mark.parametrize(("status", "reason"), [(200, "went on for over 2 MB"), (400, "HTTP 400")])
@pytest.mark.parametrize("is_packed", [False, True])
def test_an_answer_is_read_only_up_to_a_size(server, monkeypatch, status, reason, is_packed):
    """It promises more than it sends, so reading to its end would break the connection."""
    monkeypatch.setattr("taskbay.llm.client.MAX_REPLY_BYTES", 2**21)
    body, headers = b" " * 2**22, {"Content-Length": 2**40}
    if is_packed:
        body, headers = gzip.compress(body), {**headers, "Content-Encoding": "gzip"}
    server.replies = [Raw(status, body, headers)]
    outcome = play(server)
    assert (outcome["reward"], reason in outcome["reason"], len(server.requests)) == (None, True, 1)


@pytest.mark.parametrize(
    ("limit", "reason"),
    [(["--request-timeout-seconds", 60], "failed 5 times"), (["--timeout-minutes", 20], "20 minutes")],
)
def test_an_answer_that_trickles_for_ever_is_unscored(skip_minutes, limit, reason):
    """A byte comes every ten seconds on the run's clock, so no single read is ever slow."""

    def trickle(listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, suppress(OSError):
                    connection.recv(2**16)
                    connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                    while True:
                        connection.sendall(b" ")
                        time.sleep(0.002)
                        with suppress(RuntimeError):  # The run is over, and its loop is closed.
                            skip_minutes(1 / 6)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = threading.Thread(target=trickle, args=(listener,), daemon=True)
        sender.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        result = cli("run", SQL, "--model", "m", "--base-url", url, "--limit", 1, "--json", *limit)
        listener.shutdown(socket.SHUT_RDWR)
        sender.join()
    (outcome,) = lines(result)
    assert (result.exit_code, outcome["reward"]) == (1, None)
    assert reason in outcome["reason"]


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        (completion("41?</think>42"), 1),
        (completion("<think>42", "length"), 0),
        (completion(None, reasoning_content="42"), 0),
        (completion([{"type": "reasoning", "text": "41?"}, {"type": "text", "text": "42"}]), 1),
    ],
)
def test_reasoning_is_never_the_answer(server, tmp_path, reply, reward):
    server.replies = [reply]
    assert play(server, source=write_toy(tmp_path))["reward"] == reward


def test_passing_failures_and_refused_fields_cost_nothing(server):
    renamed = Raw(400, {"error": {"message": "Unsupported: 'max_tokens'. Use 'max_completion_tokens'."}})
    unknown = Raw(400, {"error": {"message": "Unknown parameter: 'return_token_ids'."}})
    server.replies = [429, DROP, renamed, unknown, submit(GOLD)]
    assert play(server, "--max-tokens", 9, "--token-ids")["reward"] == 1
    assert server.requests[-1]["max_completion_tokens"] == 9
    assert not server.requests[-1].keys() & {"max_tokens", "return_token_ids"}


@pytest.mark.parametrize(
    ("reply", "played", "advice"),
    [
        (Raw(401, {"error": {"message": f"Incorrect key {KEY}"}}), 1, "check the key"),
        (404, 1, "check --model"),
        (Raw(200, b"<html>", {"Content-Type": "text/html"}), 1, "is a web page"),
        (400, 10, "10 episodes in a row failed"),
    ],
)
def test_a_hopeless_endpoint_stops_the_run_and_the_key_stays_out(
    server, monkeypatch, home, reply, played, advice
):
    monkeypatch.setenv("MY_KEY", KEY)
    server.replies = [reply]
    result = run(server, "-j", 1, "--limit", 3, "--samples", 4, "--api-key-env", "MY_KEY")
    assert (result.exit_code, len(lines(result))) == (1, played)
    assert advice in result.stderr
    assert f"stopped with {12 - played} to go" in result.stderr
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert KEY not in result.output
    assert KEY.encode() not in stored_bytes(home)


def test_a_closed_port_stops_the_run_and_the_url_keeps_its_password(home):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://me:{KEY}@127.0.0.1:{reserved.getsockname()[1]}/v1"
        result = cli("run", SQL, "--model", "m", "--base-url", url, "-j", 1, "--json")
    assert (result.exit_code, [outcome["reward"] for outcome in lines(result)]) == (1, [None])
    assert "check --base-url" in result.stderr
    assert KEY.encode() not in stored_bytes(home) + result.output.encode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--base-url", "localhost:8000"], "must look like http://"),
        (["--temperature", "nan"], "temperature"),
        (["--max-steps", "-1"], "max_steps"),
        (["--protocol", "xml"], "tools or text"),
        (["--extra-body", '{"n": 2}'], "must not set 'n'"),
        (["--extra-body", "{"], "JSON object"),
        (["-o", "rollout.temprature=1"], "Did you mean 'temperature'?"),
        (["--api-key-env", KEY], "not the key itself"),
        (["--name", "../up"], "a run's name"),
        (["--agent-env", "HOME"], "go with --agent"),
        (["--agent", "true", "--protocol", "text"], "--protocol is for"),
        (["--judge-model", "j"], "unknown option 'judge_model'"),
    ],
)
def test_bad_usage_is_refused_before_any_request(server, arguments, message):
    result = run(server, *arguments)
    assert (result.exit_code, result.stdout, server.requests) == (2, "", [])
    assert message in result.stderr
