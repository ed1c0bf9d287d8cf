import asyncio
import json
import math
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from taskbay import Bay
from taskbay.model import InputError, NotFoundError
from taskbay.training import Gym, wire
from tests.support.gyms import gym_server, started
from tests.support.runs import GOLD, QUESTIONS, SQL, cli, lines
from tests.support.toy import Toy, ToySession, write_toy


@pytest.fixture(scope="module")
def sql_server(tmp_path_factory):
    with gym_server(SQL, home=tmp_path_factory.mktemp("served")) as server:
        yield server


@pytest.fixture(scope="module", params=["local", "remote"])
def gym(request, sql_server):
    is_local = request.param == "local"
    with (
        Gym(SQL, home=sql_server.bay.home)
        if is_local
        else Gym.connect(sql_server.url, sql_server.token) as gym
    ):
        yield gym


@pytest.fixture
def toys(tmp_path, image):
    """A gym with two sandboxes."""
    rows = [
        {},
        {"id": "box", "image": image},
        {"id": "steps", "image": image, "then": ["Now the second."]},
        {"id": "office", "image": image, "systems": {"crm": ["find"]}},
        {"id": "broken", "image": image, "unrunnable": "it is for Windows"},
    ]
    settings = {"format": Toy, "sandbox": "local", "max_sandboxes": 2}
    with (
        gym_server(write_toy(tmp_path, *rows), **settings) as server,
        Gym.connect(server.url, server.token) as gym,
    ):
        yield gym


def names(tools):
    return [tool["function"]["name"] for tool in tools]


def test_an_episode_by_tool_calls(gym):
    env = gym.tool_env(system_prompt="Be brief.")
    system, user = env.reset("ferries/0")
    assert system == {"role": "system", "content": "Be brief."}
    assert QUESTIONS[0]["question"] in user["content"]
    assert names(env.tools) == ["run_sql", "submit"]
    assert env.call_tool("run_sql", '{"sql": "SELECT 1 AS n"}') == "n\n1\n(1 rows)"
    assert (env.done, env.reward) == (False, None)
    assert env.call("submit", answer=GOLD) == "Submitted. The episode is over."
    assert env.call("submit", answer="SELECT 1").startswith("Error: the episode is over")
    env.close()
    assert (env.done, env.reward, env.give_up(), env.finish("Bye"), env.info["raw_reward"]) == (
        True,
        1,
        1,
        1,
        1,
    )
    assert gym.call(Bay.get_episode, env.episode).step_count == 2


def test_nothing_that_a_model_writes_raises_or_voids_its_zero(gym, monkeypatch):
    monkeypatch.setattr(wire, "MAX_REQUEST_BYTES", 50_000)
    deep = {}
    for _ in range(5000):
        deep = {"sql": deep}
    arguments = [
        "{",
        "[]",
        "[" * 5000,
        '{"sql": "\\ud800"}',
        {"sql": math.nan},
        deep,
        {"sql": b""},
        {(): 1},
        7,
    ]
    arguments += [{"name": 1, "self": 2}, {"answer": [], "sql": []}, {"answer": "x" * 60_000}, None]
    env = started(gym, "ferries/0", max_steps=0)
    for tool in "run_sql", "submit", "", None, "\ud800" * 9999:
        for given in arguments:
            assert env.call_tool(tool, given).startswith("Error"), (tool, given)
    assert env.call("run_sql", sql="SELECT '\ud800'").endswith("?\n(1 rows)")
    assert not env.done
    env.call("submit", answer="\ud800\0")
    assert env.reward == 0
    assert gym.group("ferries/0", 1, max_env_steps=1)[0].step("x" * 60_000).reward == 0
    assert gym.score("ferries/0", "x" * 60_000) == 0


@pytest.mark.parametrize(("tool", "given"), [("run_sql", "{"), ("submit", "{}"), ("nope", "{}")])
def test_a_model_that_repeats_a_mistake_meets_the_step_limit(gym, tool, given):
    env = started(gym, "ferries/0", max_env_steps=2)
    assert [(env.call_tool(tool, given), env.done)[1] for _ in range(3)] == [False, False, True]
    assert env.reward == 0


def test_plain_replies_follow_the_rule_of_run(toys):
    assert started(toys, "t0").finish("<think>41?</think>42") == 1
    assert started(toys, "t0").finish(None) == 0
    env = started(toys, "box")
    assert "called no tool" in env.reply("Hm") + env.reply("Hm")
    env.call("bash", command="echo 42 > answer.txt")
    assert [(env.reply("Done"), env.done)[1] for _ in range(3)] == [False, False, True]
    assert env.reward == 0
    env = started(toys, "box", auto_submit=True)
    env.call("bash", command="echo 42 > answer.txt")
    assert env.finish("Done") == 1


def test_a_tasks_own_tools_and_several_steps(toys):
    env = started(toys, "office")
    assert names(env.tools)[-1] == "find"
    assert env.call("find", name="Ann", self=1) == 'crm.find {"name": "Ann", "self": 1}'
    env.reset("steps")
    assert env.call("submit").endswith("Now the second.")
    env.call("write_file", path="answer.txt", content="42")
    env.call("submit")
    assert env.reward == 1


def test_a_task_that_cannot_start_is_unscored_and_an_unknown_one_is_an_error(toys):
    env = started(toys, "broken")
    assert (env.done, env.reward, env.finish("42"), env.fork(1)[0].done) == (True, None, None, True)
    assert "Windows" in env.reason
    (text,) = toys.group("broken", 1)
    assert text.step("<answer>42</answer>")[1:3] == (None, True)
    with pytest.raises(NotFoundError):
        env.reset("absent")
    for limits in {"max_steps": -1}, {"step": "1"}, {"run": ""}:
        with pytest.raises(InputError, match=next(iter(limits))):
            toys.tool_env(**limits)


def test_a_source_that_breaks_during_training_gives_unscored_samples(toys, monkeypatch):
    monkeypatch.setattr(Toy, "complete", lambda self, task: {}[task.id])
    env = started(toys, "t0", run="grpo")
    assert (env.done, env.reward, toys.rows()) == (True, None, [])
    assert [each.status for each in toys.call(Bay.list_episodes, run="grpo").episodes] == ["unscored"]


def test_rows_are_what_reset_gives_and_start_nothing(gym):
    before = gym.call(Bay.list_episodes).total
    rows = gym.rows(shuffle=3, limit=2, system_prompt="Be brief.")
    (text,) = gym.rows(tasks=["0"], protocol="text", max_env_steps=3, system_prompt="Be brief.")
    assert gym.call(Bay.list_episodes).total == before
    assert [row["ref"] for row in rows] == gym.choose(shuffle=3, limit=2) != gym.tasks()[:2]
    assert not any(question["SQL"] in json.dumps(gym.rows()) for question in QUESTIONS)
    with started(gym, rows[0]["ref"], system_prompt="Be brief.") as env:
        assert (rows[0]["messages"], rows[0]["tools"]) == (env.messages, env.tools)
    assert rows[0]["facets"]["difficulty"]
    with gym.env(max_env_steps=3, system_prompt="Be brief.") as env:
        assert text["messages"] == env.reset("0")
    assert text["messages"][0]["content"].startswith("Be brief.\n\nYou are a data analyst")
    with pytest.raises(InputError, match="shuffle"):
        gym.rows(shufle=1)


def test_forks_go_their_own_ways_in_the_same_run_and_step(gym, sql_server, monkeypatch):
    run = f"grpo-{type(gym._link).__name__}"
    env = gym.tool_env(run=run, step=0)
    env.reset("ferries/0", step=7)
    right, wrong = env.fork(2)
    right.call("submit", answer=GOLD)
    assert (right.reward, wrong.finish(), env.done, env.give_up()) == (1, 0, False, 0)
    (text,) = gym.group("ferries/0", 1, run=run, step=7, max_env_steps=2)
    text.step("Hm")
    assert [each.step("Hm")[1:3] for each in (*text.fork(1), text)] == [(0, True)] * 2
    episodes = gym.call(Bay.list_episodes, run=run).episodes
    assert [(each.notes["step"], each.sample) for each in episodes] == [(7, None)] * 5
    monkeypatch.setenv("TASKBAY_HOME", str(sql_server.bay.home))
    (report,) = lines(cli("report", run, "--json"))
    assert (report["scored"], report["mean"]) == (5, 0.2)


def test_a_fork_with_no_sandbox_to_spare_is_unscored_and_its_parent_goes_on(toys, monkeypatch):
    monkeypatch.setattr(ToySession, "can_fork", True)
    env = started(toys, "box")
    env.call("bash", command="echo 42 > answer.txt")
    assert [(fork.done, fork.reward) for fork in env.fork(2)] == [(True, None)] * 2
    (fork,) = env.fork(1)
    env.call("bash", command="rm answer.txt")
    assert [(each.call("submit"), each.reward)[1] for each in (env, fork)] == [0, 1]


def _submit_gold(env):
    env.call("submit", answer=GOLD)
    return env.reward


def test_copies_in_other_processes_never_share_a_reward(gym):
    env = started(gym, "ferries/0")
    env.call("run_sql", sql="SELECT 1")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(_submit_gold, [env]) == 1
    with pytest.raises(InputError, match="a copy"):
        env.call("submit", answer="SELECT 1")
    env.reset("ferries/0")
    assert _submit_gold(pickle.loads(pickle.dumps(env))) == 1
    assert env.finish() == 0


async def test_many_async_calls_are_under_way_at_once_with_no_threads(toys, tmp_path):
    (tmp_path / "hold").touch()
    envs = [toys.tool_env() for _ in range(60)]
    await asyncio.gather(*(env.areset("t0") for env in envs))
    rewards = asyncio.gather(*(env.afinish(str(42 + n % 2)) for n, env in enumerate(envs)))
    while sum(toys.call(Bay.view_episode, env.episode).status == "grading" for env in envs[-2:]) < 2:
        await asyncio.sleep(0.02)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("asyncio_")]
    (tmp_path / "hold").unlink()
    assert await rewards == [1, 0] * 30


async def test_a_cancelled_reset_can_still_be_closed(toys, tmp_path):
    (tmp_path / "hold-start").touch()
    env = toys.tool_env()
    reset = asyncio.create_task(env.areset("box"))
    while not (episodes := toys.call(Bay.list_episodes).episodes):
        await asyncio.sleep(0.01)
    reset.cancel()
    await env.aclose()
    assert toys.call(Bay.view_episode, episodes[0].episode, None).status == "abandoned"


def test_a_batch_with_too_few_sandboxes_says_so_and_does_not_hang(toys, caplog):
    envs = [started(toys, "box", queue_seconds=0) for _ in range(4)]
    assert [env.done for env in envs] == [False, False, True, True]
    assert (envs[3].reward, "max_sandboxes" in envs[3].reason, "max_sandboxes" in caplog.text) == (
        None,
        True,
        True,
    )
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(started, toys, "box")
        envs[0].give_up()
        last = waiting.result()
    assert not last.done
    last.reset("box")  # With no close, it frees its own sandbox.
    assert not last.done


async def test_a_fork_is_its_own_whatever_its_parent_does_meanwhile(toys, monkeypatch):
    env, ask = started(toys, "t0"), toys._link.ask
    monkeypatch.setattr(ToySession, "can_fork", True)

    async def answer_forks_late(verb, **arguments):
        answer = await ask(verb, **arguments)
        if arguments.get("kind") == "fork":
            await env.afinish("42")
        return answer

    monkeypatch.setattr(toys._link, "ask", answer_forks_late)
    (fork,) = await env.afork(1)
    assert (env.reward, fork.done, await fork.afinish("41")) == (1, False, 0)


async def test_the_calls_of_a_copy_may_arrive_in_any_order(gym, monkeypatch):
    (fork,) = started(gym, "ferries/0").fork(1)
    ask, overtaken = type(gym._link).ask, asyncio.Event()

    async def hold_the_first(link, verb, **arguments):
        if "1" in (arguments.get("written") or ""):
            await overtaken.wait()
        answer = await ask(link, verb, **arguments)
        overtaken.set()
        return answer

    monkeypatch.setattr(type(gym._link), "ask", hold_the_first)
    told = await asyncio.gather(*(fork.acall("run_sql", sql=f"SELECT {n} AS n") for n in (1, 2)))
    assert told == ["n\n1\n(1 rows)", "n\n2\n(1 rows)"]
    assert _submit_gold(pickle.loads(pickle.dumps(fork))) == 1
