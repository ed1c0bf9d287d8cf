"""A run's cap counts its judge, whatever the outcome, and the calls of a program through the gateway."""

import shlex
import sys

import pytest

from taskbay.bay import Bay
from taskbay.grading.faults import Run
from taskbay.grading.judge import Judge, JudgeSettings
from taskbay.model import UngradableError
from tests.runs.test_records import Spender, spend
from tests.support.runs import cli, lines
from tests.support.toy import Toy, write_toy

A_DOLLAR_A_CALL = "100000,0"
ASKS_THRICE = """
import os, http.client
_, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
for _ in range(3):
    connection = http.client.HTTPConnection(host)
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    body = '{"messages": [{"role": "user", "content": "Hi"}]}'
    connection.request("POST", f"/{path}/chat/completions", body, headers)
    connection.getresponse().read()
"""


@pytest.fixture
def judge(server, monkeypatch):
    """The toy's grader asks it once. With `is_broken`, grading then fails."""
    server.replies, server.is_broken, server.price = [{"score": 1}], False, A_DOLLAR_A_CALL
    grade = Toy.grade

    async def judged(*arguments):
        await Judge(JudgeSettings(**server.options, judge_price=server.price)).ask("?", lambda _: Run(1), 9)
        if server.is_broken:
            raise UngradableError("the rubric is broken")
        return await grade(*arguments)

    monkeypatch.setattr(Toy, "grade", judged)
    return server


@pytest.fixture
async def bay(tmp_path):
    async with Bay.open(write_toy(tmp_path)) as bay:
        yield bay


@pytest.fixture
def free_agent():
    agent = Spender()
    agent.cost = 0
    return agent


async def test_an_unscored_episode_and_its_regrades_keep_all_usage(bay, judge):
    judge.is_broken = True
    view = await bay.grade("t0", "42")
    assert (view.reward, view.info["judge_usage"]["cost"]) == (None, 1)
    await bay.regrade(view.episode)
    judge.is_broken = False
    view = await bay.regrade(view.episode)
    usage = {"prompt_tokens": 30, "completion_tokens": 15, "cached_tokens": 0, "cost": 3}
    assert (view.reward, view.info["judge_usage"]) == (1, usage)


async def test_each_call_of_the_judge_is_charged_once(bay, judge, free_agent):
    judge.is_broken = True
    assert await spend(bay, free_agent, 2) == ([None] * 2, 0, "$2.0000 is spent, and --max-cost is $2")
    judge.is_broken = False
    rewards, _, obstacle = await spend(bay, free_agent, 5, retry_unscored=True)
    assert (rewards, obstacle, len(judge.requests)) == ([1] * 3, "$5.0000 is spent, and --max-cost is $5", 5)


async def test_a_judge_with_no_price_stops_a_run_that_has_a_cap(bay, judge, free_agent):
    judge.price = None
    rewards, _, obstacle = await spend(bay, free_agent, 5)
    assert (rewards, "judge_price" in obstacle) == ([1], True)
    assert await spend(bay, free_agent, None) == ([1] * 4, 0, None)


def test_a_program_is_stopped_between_its_calls_with_no_false_zero(server, tmp_path):
    server.replies = ["Hello"]
    agent = "--agent", shlex.join([sys.executable, "-S", "-c", ASKS_THRICE]), "--agent-sandbox", "none"
    model = "--model", "fake", "--base-url", server.base_url, "--price", A_DOLLAR_A_CALL
    command = "run", write_toy(tmp_path), *agent, *model, "--json", "--max-cost"
    stopped = cli(*command, 1.5)
    assert (stopped.exit_code, lines(stopped), len(server.requests)) == (1, [], 2)
    resumed = cli(*command, 9)
    assert [(row["reward"], row["cost"]) for row in lines(resumed)] == [(0, 3)]
    assert "$5.00" in resumed.stderr
