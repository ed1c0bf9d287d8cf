"""Through mini-swe-agent's own loop, with its own configuration."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from minisweagent.config import get_config_from_spec
from minisweagent.models.test_models import DeterministicModel, make_output
from minisweagent.run.mini import app

from taskbay.integrations.mini_swe_agent import GymAgent, GymEnvironment, dataset, summary
from tests.integrations.cases import policies
from tests.integrations.cases.policies import (
    BROKEN_SQL,
    GOLD,
    NO_IMAGE,
    OWN_TOOLS,
    QUIZ,
    RECIPES,
    SANDBOX,
    SQL,
    recorded,
)

CONFIG = get_config_from_spec("mini.yaml")
DONE = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class ContextWindowExceededError(Exception):
    pass


def outputs(*commands):
    actions = [{"command": each} if isinstance(each, str) else {"raise": each} for each in commands]
    return [make_output("", [action], cost=0) for action in actions]


def agent_of(gym, *commands, **limits):
    env = GymEnvironment(gym=gym, limits=limits, **CONFIG["environment"])
    model = DeterministicModel(outputs=outputs(*commands))
    model.serialize = dict  # Its own cannot hold an exception.
    return GymAgent(model, env, **CONFIG["agent"] | {"step_limit": len(commands)})


@pytest.mark.parametrize(
    ("task", "commands", "reward"),
    [
        (SQL, ["tool run_sql SELECT 1", f"tool submit {GOLD}"], 1),
        (SQL, [f"tool submit <<'EOF'\n{GOLD}\nEOF"], 1),
        (SQL, ["tool submit 'SELECT 1'"], 0),
        (SQL, [DONE], 0),
        (BROKEN_SQL, [f"tool submit {GOLD}"], None),
        (QUIZ, ['tool submit "42"'], 1),
        (SANDBOX, ["echo 42 > answer.txt", DONE], 1),
        (SANDBOX, ["echo 41 > answer.txt", DONE], 0),
        (SANDBOX, ["echo 42 > answer.txt", f"{DONE}; false"], 0),
        (SANDBOX, ["echo 42 > answer.txt", ContextWindowExceededError()], 0),
        (SANDBOX, ["echo boom > answer.txt", DONE], None),
        (NO_IMAGE, [], None),
    ],
)
def test_rewards_are_the_gyms(gym, task, commands, reward):
    agent = agent_of(gym, *commands)
    result = agent.run(task)
    assert result["reward"] == agent.serialize()["info"]["taskbay"]["reward"] == reward
    assert gym.call("view_episode", result["episode"])["reward"] == reward


def test_limits_end_the_run_and_auto_submit_grades_it(gym):
    result = agent_of(gym, "echo 42 > answer.txt", *["ls"] * 5, max_env_steps=2, auto_submit=True).run(
        SANDBOX
    )
    assert (result["exit_status"], result["reward"]) == ("EpisodeOver", 1)


def test_a_failing_model_server_gives_no_reward(gym):
    with pytest.raises(ConnectionError):
        agent_of(gym, "ls", ConnectionError(), run="down").run(SANDBOX)
    assert recorded(gym, "down") == {SANDBOX: None}


def test_commands_give_what_a_shell_does(gym):
    env = GymEnvironment(gym=gym, env={"GREETING": "it's me"})

    def run(command, **options):
        return tuple(env.execute({"command": command}, **options).values())

    assert json.dumps(policies.NAME_SCHEMA) in env.reset(OWN_TOOLS)
    assert run(f"tool reset '{json.dumps(policies.RESET)}'") == (policies.RESET_RESULT, 0, "")
    assert run("tool reset nonsense")[1] == 1
    assert run("echo Error: $GREETING") == ("Error: it's me\n", 0, "")
    assert run("mkdir sub") == ("", 0, "")
    assert run("basename $PWD; exit 3", cwd="sub") == ("sub\n", 3, "")
    assert run("sleep 600", timeout=0.2)[1:] == (
        -1,
        "Error: the command timed out after 0.2 s and was stopped",
    )
    assert "tool run_sql QUERY" in env.reset(SQL)
    assert "6789" in run("tool run_sql SELECT 6000 + 789 WHERE 'a' = 'a'")[0]
    assert "tool submit ANSWER" in run("ls")[0]
    assert env.finish() == 0


def test_the_dataset_has_no_answers_and_no_mean_is_made_of_nothing(gym):
    policies.assert_no_answers(dataset(gym))
    assert summary([{"reward": None}]) == {"reward": None, "scored": 0, "unscored": 1}


def model_specs(*commands):
    return [
        "model.model_class=deterministic",
        "model.model_name=x",
        f"model.outputs={json.dumps(outputs(*commands))}",
    ]


def test_the_command_line(config):
    specs = ["mini.yaml", f"environment.gym.config={config}", *model_specs("echo 42 > answer.txt", DONE)]
    flags = [flag for spec in specs for flag in ("-c", spec)]
    flags += ["--agent-class", "taskbay.integrations.mini_swe_agent.GymAgent"]
    flags += ["--environment-class", "taskbay.integrations.mini_swe_agent.GymEnvironment"]
    app([*flags, "-t", SANDBOX, "-o", "run.json"], standalone_mode=False)
    info = json.loads(Path("run.json").read_text())["info"]
    assert (info["exit_status"], info["taskbay"]["reward"]) == ("Submitted", 1)


def test_the_recipe(config, monkeypatch, capsys):
    specs = model_specs(*[f"tool submit {GOLD}"] * 2)
    monkeypatch.setattr(sys, "argv", ["", str(config.with_name("ferries")), "mini.yaml", *specs])
    runpy.run_path(RECIPES / "mini_swe_agent_eval.py")
    assert capsys.readouterr().out.endswith("{'reward': 1.0, 'scored': 1, 'unscored': 1}\n")
