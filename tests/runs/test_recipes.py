import json
import re
import subprocess
import sys

from tests.support import machine
from tests.support.judge import Raw
from tests.support.runs import GOLD, RECIPES, SQL, cli, lines, query, submit


def recipe(name, *arguments):
    result = subprocess.run([sys.executable, RECIPES / name, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def point_at(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def test_the_docs_name_each_recipe():
    named = set(re.findall(r"examples/recipes/(\w+\.py)", (machine.ROOT / "docs" / "train.md").read_text()))
    assert named == {path.name for path in RECIPES.glob("*.py")}


def test_each_recipe_has_a_test():
    files = [path for path in (machine.ROOT / "tests").rglob("*.py") if "released" not in path.parts]
    tests = "".join(path.read_text() for path in files)
    assert [path.name for path in RECIPES.glob("*.*") if path.name not in tests] == []


def test_grpo_group(server, monkeypatch):
    machine.require_module("openai")
    point_at(server, monkeypatch)
    server.replies = [f"<answer>{GOLD}</answer>", "<answer>SELECT 1</answer>", Raw(400), Raw(401)]
    samples = [json.loads(line) for line in recipe("grpo_group.py", SQL, "fake").splitlines()]
    found = sorted((round(sample["advantage"], 2), sample["reward"], sample["mask"]) for sample in samples)
    assert found == [(-0.58, 0, True), (-0.58, 0, True), (0, None, False), (1.15, 1, True)]


def test_agents_sdk(server, monkeypatch):
    machine.require_module("agents")
    point_at(server, monkeypatch)
    server.replies = [query("SELECT 40 + 2"), submit(GOLD), "Done."]
    server.replies[1].body["choices"][0]["message"]["tool_calls"][0]["id"] = "call_1"
    command = f"{sys.executable} {RECIPES / 'agents_sdk.py'} {{model}}"
    passed = ["--agent-env", "OPENAI_API_KEY", "--agent-env", "OPENAI_BASE_URL"]
    (outcome,) = lines(
        cli("run", SQL, "--limit", 1, "--agent", command, "--model", "fake", *passed, "--json")
    )
    assert (outcome["reward"], outcome["steps"]) == (1, 2), outcome["reason"]
    assert "42" in json.dumps(server.requests[1]["messages"][-1])
