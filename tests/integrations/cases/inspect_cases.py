"""Through Inspect's `eval`."""

import json
import math
import os

import inspect_ai
import pytest
from inspect_ai.agent import react
from inspect_ai.model import ModelOutput, ModelUsage, get_model

from taskbay.integrations.inspect import EpisodeTools, dataset, gym_task
from taskbay.model import InputError
from tests.integrations.cases import policies
from tests.integrations.cases.policies import BROKEN_SQL, OWN_TOOLS, RECIPES, REWARDS, SANDBOX, SQL, recorded

OFFERED = {}


def evaluate(task, policy, **options):
    def generate(messages, tools, choice, config):
        OFFERED.update({tool.name: tool for tool in tools})
        turn = sum(message.role == "assistant" for message in messages)
        if policy == "down" and turn:
            raise RuntimeError("the model server is down")
        said = policies.reply(policy, [tool.name for tool in tools], turn)
        if isinstance(said, str):
            output = ModelOutput.from_content("mockllm", said)
        else:
            output = ModelOutput.for_tool_call("mockllm", *said)
        output.usage = ModelUsage()  # Or else it would fetch a tokenizer.
        return output

    model = get_model("mockllm/model", custom_outputs=generate, memoize=False)
    (log,) = inspect_ai.eval(task, model=model, display="none", **options)
    return log


def rewards(log):
    values = {sample.id: sample.scores["reward"].value for sample in log.samples}
    return {task: None if math.isnan(value) else value for task, value in values.items()}


@pytest.mark.parametrize("policy", REWARDS)
def test_rewards_are_the_gyms_and_unscored_is_in_no_mean(gym, policy):
    expected = REWARDS[policy]
    log = evaluate(gym_task(gym, tasks=list(expected), limits={"run": policy}), policy, message_limit=12)
    assert log.status == "success", log.error
    assert rewards(log) == recorded(gym, policy) == expected
    (score,) = log.results.scores
    assert score.metrics["mean"].value == (policy == "right")
    assert score.unscored_samples == list(expected.values()).count(None)
    if policy == "right":
        messages = next(sample.messages for sample in log.samples if sample.id == OWN_TOOLS)
        assert [message.text for message in messages if message.role == "tool"][0:1] == [
            policies.RESET_RESULT
        ]
        assert messages[-1].text == "Submitted. The episode is over."
        name = OFFERED["reset"].parameters.properties["name"].model_dump(exclude_none=True)
        assert name["properties"] == policies.NAME_SCHEMA


def test_an_agent_takes_the_tools_and_auto_submit_grades_its_work(gym):
    task = gym_task(gym, tasks=[SANDBOX], limits={"auto_submit": True})
    log = evaluate(task, "forgetful", solver=react(tools=[EpisodeTools()], submit=False))
    assert rewards(log) == {SANDBOX: 1}


def test_a_failing_model_server_gives_no_reward(gym):
    log = evaluate(gym_task(gym, tasks=[SQL, SANDBOX], limits={"run": "down"}), "down")
    assert log.status == "error"
    assert set(recorded(gym, "down").values()) == {None}


def test_the_dataset_has_no_answers_and_bad_limits_are_told_at_once(gym):
    policies.assert_no_answers(list(dataset(gym)))
    with pytest.raises(InputError, match="max_steps"):
        gym_task(gym, limits={"max_env_steps": -1})


def test_the_recipe(config):
    arguments = {"source": str(config.with_name("ferries")), "shuffle": 1}
    log = evaluate(os.path.relpath(RECIPES / "inspect_eval.py"), "right", task_args=arguments, epochs=2)
    assert rewards(log) == {SQL: 1, BROKEN_SQL: None}
    assert log.results.scores[0].metrics["mean"].value == 1
    assert "Gym" not in json.dumps(log.plan.model_dump(), default=str)
