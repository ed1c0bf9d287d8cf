"""`taskbay run --agent` with a model behind a gateway."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.judge import completion, fake_judge
from tests.support.runs import cli, lines, stored_bytes
from tests.support.toy import write_toy

AGENT = Path(__file__).with_name("agent.py")


@pytest.fixture
def server():
    with fake_judge("42") as scripted:
        yield scripted


@pytest.fixture
def run(tmp_path, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-real-0123456789")

    def run(*flags, words=(), tasks=1):
        command = shlex.join([sys.executable, "-S", str(AGENT), *words])
        model = ["--model", "served", "--base-url", server.base_url, "--agent-sandbox", "none"]
        return cli("run", write_toy(tmp_path, *[{}] * tasks), "--agent", command, *model, "--json", *flags)

    return run


def test_a_black_box_gets_a_transcript_and_token_ids_but_no_key(run, server, home):
    reply = completion("42")
    reply.body["prompt_token_ids"], reply.body["choices"][0]["token_ids"] = [1, 2], [3]
    server.replies = [reply]
    (outcome,) = lines(run("--name", "r", "--temperature", 0, "--token-ids", "--price", "1,2"))
    assert (outcome["reward"], outcome["prompt_tokens"], outcome["cost"]) == (1, 10, 20e-6)
    assert (server.requests[0]["model"], server.requests[0]["temperature"]) == ("served", 0)
    assert server.headers[0]["Authorization"] == "Bearer sk-real-0123456789"
    (row,) = map(json.loads, cli("report", "r", "--export", "tokens").stdout.splitlines())
    assert (row["token_ids"], row["loss_mask"]) == ([1, 2, 3], [0, 0, 1])
    assert b"ANTHROPIC_BASE_URL" in stored_bytes(home)
    assert b"sk-real" not in stored_bytes(home)


@pytest.mark.parametrize("words", [[], ["0"], ["1"]])
def test_an_outage_is_null_however_the_agent_ends_and_is_played_again(run, server, words):
    server.replies = [503]
    (outcome,) = lines(run(words=words))
    assert (outcome["reward"], "HTTP 503" in outcome["reason"]) == (None, True)
    server.replies = ["42"]
    assert [outcome["reward"] for outcome in lines(run(words=words))] == [1]


def test_an_agent_that_dies_of_its_own_request_gets_0(run, server):
    server.replies = [lambda request: 400 if "temperature" in request else "OK"]
    (outcome,) = lines(run(words=["1"]))
    assert (outcome["reward"], "no call of its model worked" in outcome["reason"]) == (0, True)


def test_a_wrong_key_stops_the_run(run, server):
    server.replies = [401]
    result = run("--concurrency", 1, tasks=9)
    assert "check the key" in result.stderr
    assert {outcome["reward"] for outcome in lines(result)} == {None}
    assert len(lines(result)) < 9


@pytest.mark.parametrize(
    ("flags", "said"),
    [(["--agent-env", "OPENAI_API_KEY"], "not OPENAI_API_KEY"), (["--max-episode-cost", 1], "--price")],
)
def test_bad_flags(run, flags, said):
    result = run(*flags)
    assert (result.exit_code, said in result.stderr) == (2, True)


@pytest.mark.parametrize(("has_usage", "calls"), [(True, 2), (False, 1)])
def test_the_cap_holds_for_taskbays_own_loop_too(server, has_usage, calls):
    server.replies = [reply := completion("Thinking.")]
    if not has_usage:
        del reply.body["usage"]
    (outcome,) = lines(
        cli(
            "run",
            "--task",
            "demo-sql/0",
            "--model",
            "m",
            "--base-url",
            server.base_url,
            "--max-episode-tokens",
            20,
            "--json",
        )
    )
    assert (outcome["reward"], len(server.requests)) == (0, calls)
    assert "the limit of 20 tokens" in outcome["reason"]
