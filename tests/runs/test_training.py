import copy
import json
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from taskbay import Bay
from taskbay.episodes.tools import MAX_TEXT_CHARACTERS
from taskbay.model import InfraError, InputError, NotFoundError
from taskbay.training import Gym, compute_score, group_advantages, service
from tests.support.runs import FERRIES, GOLD, QUESTIONS
from tests.support.toy import write_toy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "rows.json").write_text(json.dumps([*QUESTIONS[:4], {**QUESTIONS[0], "SQL": "SELECT broken"}]))
    return folder


@pytest.fixture(scope="module")
def score(folder):
    """One helper process serves the whole module."""
    options = {"db_root": FERRIES / "dev_databases"}
    with Gym(folder / "rows.json", home=folder / "home", options=options) as gym:
        yield gym, partial(compute_score, "taskbay", source=folder / "rows.json", options=options)


@pytest.fixture
def gym(score):
    return score[0]


@pytest.fixture
def scorer(score, folder, monkeypatch):
    monkeypatch.setenv("TASKBAY_HOME", str(folder / "home"))
    return score[1]


def test_reset_and_step(gym):
    env = gym.env(max_env_steps=3)
    system, user = env.reset(gym.tasks()[0])
    assert "3 turns" in system["content"]
    assert QUESTIONS[0]["question"] in user["content"]
    assert env.step("<action>SELECT 1 AS n</action>") == ("n\n1\n(1 rows)", 0.0, False, {})
    _, reward, done, info = env.step(f"<answer>{GOLD}</answer>")
    assert (reward, done, info["env_rounds"], info["final_reward"]) == (1, True, 2, 1)
    assert [message["role"] for message in env.messages[2:]] == ["assistant", "user", "assistant"]
    with pytest.raises(InputError, match="call reset"):
        env.step("again")
    with pytest.raises(NotFoundError):
        env.reset("rows/99")
    assert (env.reward, env.give_up(), env.messages) == (None, None, [])


def test_a_group_is_separate_episodes_and_a_broken_gold_is_no_zero(gym):
    right, silent, cut, dropped = gym.group("rows/0", 4, max_env_steps=1, auto_submit=True)
    assert right.step(f"<action>{GOLD}</action>")[1:3] == (1, True)
    assert silent.step("")[1:3] == (0, True)
    assert cut.give_up() == 0
    dropped.reset("rows/4")
    assert dropped.step("<answer>SELECT 1</answer>")[1:3] == (None, True)
    assert gym.call(Bay.list_episodes, status="running").total == 0


def test_compute_score_marks_what_is_unscored(scorer):
    assert scorer(f"<think>…</think><answer>{GOLD}</answer>", "rows/0", {"a": 1}) == {"score": 1, "scored": 1}
    assert scorer("I give up.", 0, reward_router_address=None) == {"score": 0, "scored": 1}
    broken = scorer("SELECT 1", "rows/4")
    assert broken == {"score": 0, "scored": 0}
    assert scorer("SELECT 1", "rows/4", unscored=-1.0)["score"] == -1
    assert scorer("x" * (MAX_TEXT_CHARACTERS + 1), 0) == {"score": 0, "scored": 1}
    with pytest.raises(NotFoundError):
        scorer("SELECT 1", "SELECT the gold, where a ref belongs")


def graded(scorer, number):
    """Odd numbers get their task's gold, and even ones a wrong query."""
    response = QUESTIONS[number % 4]["SQL"] if number % 2 else "SELECT 'no'"
    return scorer(response, f"rows/{number % 4}")["score"], [s._address for s in service._services.values()]


def test_threads_and_forked_workers_share_one_open_index(scorer):
    work = partial(graded, scorer)
    expected = [(number % 2, work(0)[1]) for number in range(40)]
    with ThreadPoolExecutor(8) as threads:
        beside = threads.map(work, range(40))
        with multiprocessing.get_context("fork").Pool(3) as forks:
            assert forks.map(work, range(40), chunksize=1) == expected
        assert list(beside) == expected
    assert work(1) == expected[1]


async def test_a_pickled_env_goes_on_and_an_event_loop_is_no_obstacle(gym):
    env = gym.env()
    env.reset("rows/0")
    assert pickle.loads(pickle.dumps(env)).step(f"<answer>{GOLD}</answer>").reward == 1


def test_copies_never_share_a_reward(gym):
    first = copy.deepcopy(gym.env())
    first.reset("rows/0")
    for duplicate in (copy.copy, copy.deepcopy):
        with pytest.raises(InputError, match=r"gym\.group"):
            duplicate(first)
    idle, quitter, closer = (pickle.loads(pickle.dumps(first)) for _ in range(3))
    first.step("<action>SELECT 1</action>")
    late = pickle.loads(pickle.dumps(first))
    closer.close()
    assert quitter.give_up() == 0
    assert first.step(f"<answer>{GOLD}", trimmed=True).reward == 1
    assert idle.step("<answer>SELECT 1</answer>").reward == 0
    with pytest.raises(InputError, match="a copy"):
        late.step("<answer>SELECT 1</answer>")


@pytest.mark.parametrize("way", ["close", "reset", "with", "collected"])
def test_a_dropped_episode_is_not_graded_under_auto_submit(gym, way):
    env = gym.env(auto_submit=True)
    env.reset("rows/0")
    env.step(f"<action>{GOLD}</action>")
    episode = gym.call(Bay.list_episodes).episodes[0].episode
    if way == "close":
        env.close()
    elif way == "reset":
        env.reset("rows/1")
    elif way == "with":
        with env:
            pass
    else:
        del env
    view = gym.call(Bay.view_episode, episode)
    assert (view.is_over, view.reward) == (True, None)


async def test_a_closed_gym_grades_nothing():
    with Gym(FERRIES) as gym:
        env = gym.env(auto_submit=True)
        env.reset("0")
        env.step(f"<action>{GOLD}</action>")
    env.close()
    assert gym._link.opening not in service._services
    async with Bay.open(FERRIES) as bay:
        assert [(each.status, each.reward) for each in (await bay.list_episodes()).episodes] == [
            ("abandoned", None)
        ]


def test_the_former_import_path_works():
    from taskbay.runs import training

    assert (training.Gym, training.compute_score) == (Gym, compute_score)


def test_unscored_samples_have_no_advantage_and_do_not_move_the_baseline():
    assert group_advantages([1, None, 0, math.nan, math.inf], scale=False) == [0.5, 0, -0.5, 0, 0]
    assert group_advantages([1, 0, None]) == pytest.approx([0.7071, -0.7071, 0], abs=1e-4)
    assert group_advantages([1, None]) == group_advantages([1, 1]) == [0, 0]


def test_a_bad_source_is_told_at_once(tmp_path):
    with pytest.raises(InputError, match="no such file or folder"):
        Gym(tmp_path / "absent")


def test_a_killed_helper_is_an_error_and_then_replaced(tmp_path):
    with Gym(write_toy(tmp_path)) as gym:
        os.kill(service.connect(gym._link.opening)._process.pid, signal.SIGKILL)
        with pytest.raises(InfraError, match="has ended"):
            gym.tasks()
        assert gym.call(Bay.grade, "t0", "42").reward == 1


def test_the_helper_ends_with_a_killed_trainer(tmp_path, home):
    code = "import os, sys; from taskbay.training import Gym; Gym(sys.argv[1]); os.kill(os.getpid(), 9)"
    # The helper inherits stderr, so this returns only when it has gone.
    result = subprocess.run([sys.executable, "-c", code, write_toy(tmp_path)], capture_output=True)
    assert (result.returncode, result.stderr, list(home.glob("servers/*"))) == (-9, b"", [])
