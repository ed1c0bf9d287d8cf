"""Through `vf-eval`, with the recipe as its configuration."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
import verifiers.v1 as vf
from verifiers.v1.cli.eval.main import main
from verifiers.v1.cli.replay import main as replay
from verifiers.v1.utils.format import format_mean

from tests.integrations.cases import policies
from tests.integrations.cases.policies import OWN_TOOLS, RECIPES, REWARDS, SANDBOX, SQL, recorded

REQUESTS = []
FAILURES = {"full": (400, "This model's maximum context length is 9 tokens"), "denied": (401, "no such key")}


class Model(BaseHTTPRequestHandler):
    """Its name is its policy."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        REQUESTS.append(body)
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        if body["model"] == "slow" and turn:
            time.sleep(600)
        if body["model"] in FAILURES and turn:
            status, message = FAILURES[body["model"]]
            return self.answer(status, {"error": {"message": message}})
        policy = "forgetful" if body["model"] == "held" else body["model"]
        said = policies.reply(policy, [tool["function"]["name"] for tool in body["tools"]], turn)
        message = {"role": "assistant", "content": said}
        if not isinstance(said, str):
            function = {"name": said[0], "arguments": json.dumps(said[1])}
            calls = [{"id": f"call_{turn}", "type": "function", "function": function}]
            message = {"role": "assistant", "content": None, "tool_calls": calls}
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "stop" if isinstance(said, str) else "tool_calls",
        }
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        head = {"id": "1", "object": "chat.completion", "created": 1, "model": body["model"]}
        return self.answer(200, {**head, "choices": [choice], "usage": usage})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture(scope="module", autouse=True)
def model():
    with ThreadingHTTPServer(("127.0.0.1", 8766), Model) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


def evaluate(policy, tasks, *flags, **limits):
    """The traces by task. The run has the policy's name."""
    REQUESTS.clear()
    taskset = {"choice": {"tasks": list(tasks)}, "task": {"limits": {"run": policy, **limits}}}
    Path("taskset.json").write_text(json.dumps(taskset))
    files = ["@", str(RECIPES / "verifiers_eval.toml"), "--env.taskset", "@", "taskset.json"]
    client = ["--client.base-url", "http://127.0.0.1:8766/v1", "--client.api-key-var", "NO_KEY"]
    main([*files, *client, "--no-push", "--no-rich", "--model", policy, "--run.name", policy, *flags])
    lines = Path("outputs", policy, "traces.jsonl").read_text().splitlines()
    traces = [trace for line in lines for trace in vf.WireEpisode.model_validate_json(line).traces]
    return {trace.task.data.id: trace for trace in traces}


def rewards(traces):
    return {task: None if trace.has_error else trace.reward for task, trace in traces.items()}


@pytest.mark.parametrize("policy", REWARDS)
def test_rewards_are_the_gyms_and_unscored_is_an_error(gym, policy):
    traces = evaluate(policy, REWARDS[policy], "--env.agent.max-turns", "4")
    assert rewards(traces) == recorded(gym, policy) == REWARDS[policy]
    for task, trace in traces.items():
        assert trace.metrics["unscored"] == (REWARDS[policy][task] is None)
    if policy == "right":
        assert format_mean(list(traces.values()), lambda trace: trace.reward).startswith("1.00")
        assert traces[OWN_TOOLS].tool_messages[0].content == policies.RESET_RESULT
        assert json.dumps(policies.NAME_SCHEMA) in json.dumps(REQUESTS)
        policies.assert_no_answers([trace.task.data for trace in traces.values()])


def test_a_full_context_is_graded_under_auto_submit_with_the_system_prompt():
    assert rewards(evaluate("full", [SANDBOX], auto_submit=True, system_prompt="Be brief.")) == {SANDBOX: 1}
    assert REQUESTS[0]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_failing_model_server_gives_no_reward(gym):
    assert (
        rewards(evaluate("denied", [SQL, SANDBOX])) == recorded(gym, "denied") == {SQL: None, SANDBOX: None}
    )


def test_a_rollout_out_of_time_gets_0(gym):
    traces = evaluate("slow", [SQL], "--env.agent.timeout.rollout", "1")
    assert rewards(traces) == recorded(gym, "slow") == {SQL: 0}


def test_grading_that_runs_out_of_time_is_unscored(config):
    config.with_name("hold").touch()
    try:
        (trace,) = evaluate(
            "held", [SANDBOX], "--env.agent.timeout.finalize", "0.2", auto_submit=True
        ).values()
    finally:
        config.with_name("hold").unlink()
    assert trace.has_error
    assert trace.metrics["unscored"] == 1


def test_a_replay_keeps_the_reward():
    evaluate("replayed", [SQL])
    replay(["outputs/replayed", "--no-rich", "-o", "again"])
    (path,) = Path("again").rglob("traces.jsonl")
    assert vf.WireEpisode.model_validate_json(path.read_text()).traces[0].reward == 1


def test_a_harness_that_cannot_reach_the_tools_is_refused():
    (trace,) = evaluate("other", [SQL], "--env.agent.harness.id", "null").values()
    assert "cannot reach the task's tools" in trace.last_error.message


def test_a_token_is_not_taken_where_it_would_be_saved(capsys):
    with pytest.raises(SystemExit):
        evaluate("token", [SQL], "--env.taskset.task.gym.token", "x")
    assert "TASKBAY_TOKEN" in capsys.readouterr().err
