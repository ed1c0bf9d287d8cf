"""What was written against release 1b91218 keeps working. The other files here come from that release."""

import inspect
import json
import os
import pkgutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from taskbay import Bay
from tests.support import machine
from tests.support.judge import fake_judge
from tests.support.runs import GOLD, SQL, cli, lines, query, submit

HERE = Path(__file__).parent
ADAPTER, RECIPES = HERE / "examples" / "adapter", HERE / "examples" / "recipes"


def python(*arguments):
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ADAPTER), env.get("PYTHONPATH")]))
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def model(monkeypatch):
    with fake_judge() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


def test_its_public_names_take_the_same_arguments():
    for line in (HERE / "names.txt").read_text().splitlines():
        name, *arguments = line.split()
        found = pkgutil.resolve_name(name)
        if arguments:
            today = [it for it in inspect.signature(found).parameters if it in arguments]
            assert today == arguments, name


def test_its_example_adapter_passes_check_and_the_contract():
    command = ["check", ADAPTER / "riddles.jsonl", "--format", "taskbay_quiz:QuizAdapter", "--json"]
    rows = map(json.loads, python("-m", "taskbay", *command).splitlines())
    assert [(row["gold"], row["noop"]) for row in rows] == [(1, 0), (1, 0)]
    assert " passed" in python("-m", "pytest", "-p", "no:cacheprovider", ADAPTER / "check_quiz.py")


def test_its_verl_recipe(tmp_path):
    printed = python(RECIPES / "verl_rewards.py", SQL, tmp_path / "train.parquet")
    assert printed == "{'score': 0.0, 'scored': 1.0}\n"


def test_its_grpo_recipe(model):
    machine.require_module("openai")
    model.replies = [f"<answer>{GOLD}</answer>", *["<answer>SELECT 1</answer>"] * 3]
    samples = map(json.loads, python(RECIPES / "grpo_group.py", SQL, "fake").splitlines())
    assert sorted(sample["reward"] for sample in samples) == [0, 0, 0, 1]


def test_its_agents_sdk_recipe(model):
    machine.require_module("agents")
    model.replies = [query("SELECT 40 + 2"), submit(GOLD), "Done."]
    model.replies[1].body["choices"][0]["message"]["tool_calls"][0]["id"] = "call_1"
    command = f"{sys.executable} {RECIPES / 'agents_sdk.py'} {{model}}"
    passed = ["--agent-env", "OPENAI_API_KEY", "--agent-env", "OPENAI_BASE_URL"]
    (outcome,) = lines(
        cli("run", SQL, "--limit", 1, "--agent", command, "--model", "fake", *passed, "--json")
    )
    assert (outcome["reward"], outcome["steps"]) == (1, 2), outcome["reason"]


async def test_its_store_opens_whole(home):
    with closing(sqlite3.connect(home / "store.sqlite")) as db:
        db.executescript("PRAGMA journal_mode = WAL;" + (HERE / "store.sql").read_text(encoding="utf-8"))
    ended = json.loads((HERE / "episodes.json").read_text())
    async with Bay.open(sandbox="local") as bay:
        for told in ended:
            today = (await bay.get_episode(told["episode"])).model_dump(mode="json")
            assert {name: today[name] for name in told} == told
        patched, *_, solved = (told["episode"] for told in ended)
        assert b"+hm" in await bay.read_episode_file(patched, "patch.diff")
        assert await bay.read_episode_file(solved, "agent.log") == "größe\n".encode()
        assert [result.reward for result in await bay.run_results("trial")] == [1, 0, None]
        working, submitted, *_ = (await bay.list_episodes()).episodes
        assert (working.status, (await bay.regrade(submitted.episode)).reward) == ("unscored", 1)
