"""Through OpenEnv's `CollectRunner`, and through its client against the recipe's server."""

import json
import runpy
import sys
import time
from pathlib import Path
from threading import Thread

import httpx
import pytest
import uvicorn
from openenv.core import GenericEnvClient
from openenv.core.harness import HarnessRunLimits, MCPHarnessAdapter, ModelStepResult
from openenv.core.harness.collect import CollectRunner, RolloutSerializer
from openenv.core.llm_client import LLMResponse, ToolCall

from taskbay.integrations.openenv import FINISH, GymSessions, dataset
from tests.integrations.cases import policies
from tests.integrations.cases.policies import OWN_TOOLS, RECIPES, REWARDS, SANDBOX, SQL, recorded

BASE = "http://127.0.0.1:8767"


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    raise TimeoutError


@pytest.fixture(scope="module")
def server(url):
    servers, serve = [], uvicorn.Server.run

    def run_in_thread(server):
        servers.append((server, thread := Thread(target=serve, args=[server])))
        thread.start()
        wait_until(lambda: server.started)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.Server, "run", run_in_thread)
        patch.setattr(sys, "argv", ["", url, "8767"])
        runpy.run_path(RECIPES / "openenv_server.py")
    yield
    ((running, thread),) = servers
    running.should_exit = True
    thread.join()


def connect():
    return GenericEnvClient(base_url=BASE, connect_timeout_s=120, message_timeout_s=120).sync()


def call(client, name, arguments):
    return client.step({"type": "call_tool", "tool_name": name, "arguments": arguments})


def collect(gym, policy, tasks):
    def model_step(messages, tools, sampling):
        turn = sum(message["role"] == "assistant" for message in messages)
        if policy == "down" and turn:
            raise RuntimeError("the model server is down")
        said = policies.reply(policy, [tool.name for tool in tools], turn)
        is_text = isinstance(said, str)
        return ModelStepResult(LLMResponse(said) if is_text else LLMResponse("", [ToolCall("1", *said)]))

    runner = CollectRunner(
        session_factory=GymSessions(gym, limits={"run": f"collect-{policy}"}),
        harness_adapter=MCPHarnessAdapter(),
        serializer=RolloutSerializer("collected"),
        tasks=dataset(gym, tasks=list(tasks)),
        limits=HarnessRunLimits(max_turns=4),
    )
    return runner.run(model_step=model_step, num_episodes=len(tasks))


@pytest.mark.parametrize("policy", REWARDS)
def test_the_runner_leaves_out_and_counts_what_is_unscored(gym, policy):
    expected = REWARDS[policy]
    result = collect(gym, policy, expected)
    records = map(json.loads, Path("collected/results.jsonl").read_text().splitlines())
    scored = {task: reward for task, reward in expected.items() if reward is not None}
    assert {record["task"]["task"]: record["reward"] for record in records} == scored
    assert (result.avg_reward, result.num_failed) == (policy == "right", len(expected) - len(scored))
    assert recorded(gym, f"collect-{policy}") == expected


def test_a_failing_model_server_gives_no_reward(gym):
    assert collect(gym, "down", [SANDBOX]).num_failed == 1
    assert recorded(gym, "collect-down") == {SANDBOX: None}


@pytest.mark.parametrize("policy", ["right", "wrong", "forgetful"])
def test_a_client_gets_the_gyms_rewards(gym, server, policy):
    with connect() as client:
        for task, expected in REWARDS[policy].items():
            result, turn = client.reset(task=task, run=policy), 0
            tools = [tool["name"] for tool in result.observation["tools"]]
            while not result.done:
                assert result.reward is None
                said = policies.reply(policy, tools, turn)
                result = (
                    call(client, FINISH, {"text": said}) if isinstance(said, str) else call(client, *said)
                )
                turn += 1
            assert (result.reward, result.metadata["unscored"]) == (expected, expected is None)
    assert recorded(gym, policy) == REWARDS[policy]


def test_a_client_that_leaves_ends_its_episodes(gym, server):
    with connect() as client:
        client.reset(task=SQL, run="left")
        client.reset(task=OWN_TOOLS, run="left")
        tools = {tool["name"]: tool for tool in client.step({"type": "list_tools"}).observation["tools"]}
        assert tools["reset"]["input_schema"]["properties"]["name"]["properties"] == policies.NAME_SCHEMA
        assert call(client, "reset", policies.RESET).observation["result"] == policies.RESET_RESULT
        assert client.state()["step_count"] == 1
    wait_until(lambda: recorded(gym, "left") == {SQL: None, OWN_TOOLS: 0})


def test_the_server_lists_its_splits_with_no_answers(gym, server):
    def tasks(split):
        return httpx.post(f"{BASE}/taskbay/tasks", json={"split": split}, timeout=120)

    policies.assert_no_answers(tasks("all").json())
    for split in ("train", "test"):
        assert [row["task"] for row in tasks(split).json()["tasks"]] == gym.choose(split=split)
    assert tasks("dev").status_code == 400
    with connect() as client:
        assert client.reset(split="all", index=0).observation["task"] == SQL
        assert client.reset(seed=1).observation["task"] == client.reset(seed=1).observation["task"]
        for asked, told in [
            ({"task": "toy/none"}, "no task"),
            ({"index": -1}, "none at -1"),
            ({"ref": 1}, "ref"),
        ]:
            with pytest.raises(RuntimeError, match=told):
                client.reset(**asked)
        call(client, FINISH, {})
