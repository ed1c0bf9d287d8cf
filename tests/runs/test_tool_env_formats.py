"""`ToolEnv` on the formats whose episodes differ from a SQL task's."""

import json
from contextlib import ExitStack

import pytest

from taskbay.model import InputError
from taskbay.training import Gym
from tests.harbor import tasks as harbor
from tests.harbor.test_systems import FILES, STDIO
from tests.qa.support import GSM8K, write_rows
from tests.support import mimo
from tests.support.gyms import gym_server, started
from tests.support.judge import text_of


@pytest.fixture
def open_gym():
    """On a server in this process. A local gym has the same host, and would cost a Python each."""

    def open_gym(source, **settings):
        server = stack.enter_context(gym_server(source, **settings))
        return stack.enter_context(Gym.connect(server.url, server.token))

    with ExitStack() as stack:
        yield open_gym


def names(env):
    return [tool["function"]["name"] for tool in env.tools]


def test_a_question_is_answered_by_a_reply_or_by_submit(open_gym, tmp_path):
    gym = open_gym(write_rows(tmp_path / "sums.jsonl", GSM8K))
    (row,) = gym.rows()
    env = started(gym, row["ref"])
    assert (names(env), "SECRET" in json.dumps([row, env.messages])) == (["submit"], False)
    right, wrong = env.fork(2)
    env.call("submit", answer="18")
    assert (env.reward, right.finish("<think>17?</think>It is 18."), wrong.finish("17")) == (1, 1, 0)


def test_a_fork_of_a_harbor_task_has_its_finished_steps(open_gym, tmp_path, base_image):
    root = harbor.write_steps(tmp_path / "set" / "task", {"name": "one"}, {"name": "two"})
    env = started(open_gym(root, sandbox="docker", options={"controls": False}), "task")
    env.call("bash", command="touch one")
    assert ("Make the file two." in env.call("submit"), env.done) == (True, False)
    (fork,) = env.fork(1)
    fork.call("bash", command="touch two")
    fork.call("submit")
    assert (fork.reward, env.give_up()) == (1, 0.5)


def test_a_harbor_tasks_own_server_gives_tools_and_allows_no_fork(open_gym, tmp_path, base_image):
    root = harbor.write_task(tmp_path / "set" / "task", FILES, {"mcp_servers": [STDIO]})
    env = started(open_gym(root, sandbox="docker"), "task")
    assert "note_stdio" in names(env)
    with pytest.raises(InputError, match="MCP servers"):
        env.fork(1)
    assert env.call("note_stdio", text="").startswith("Error")
    assert [env.call("note_stdio", text="hello") for _ in range(3)] == ["noted hello"] * 3
    env.call("submit")
    assert env.reward == 1


def test_a_workplace_forks_with_its_systems_and_is_null_without_its_judge(open_gym, tmp_path, image, server):
    server.replies = [lambda request: {"score": int("seventy-five" in text_of(request)), "why": ""}]
    settings = {"images": {mimo.WORKPLACE: image}, "options": {**server.options, "judge_tries": 1}}
    env = started(
        open_gym(mimo.write_release(tmp_path / "mimo"), sandbox="local", **settings), mimo.WORKPLACE
    )
    assert {"mark_paid", "crm__search"} <= set(names(env))
    (unpaid,) = env.fork(1)
    assert env.call("mark_paid", invoice_id=2) == '{"id": 2, "status": "paid"}'
    (paid,) = env.fork(1)
    paid.call("submit", answer="Acme still owes seventy-five.")
    unpaid.call("submit", answer="Nothing is owed.")
    server.replies = [503]
    env.call("submit", answer="Acme still owes seventy-five.")
    assert [(each.done, each.reward) for each in (paid, unpaid, env)] == [
        (True, 1),
        (True, 0.125),
        (True, None),
    ]
