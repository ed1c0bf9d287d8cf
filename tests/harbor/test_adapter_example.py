"""The example adapter, and the contract suite that it passes."""

import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from taskbay.adapters.base import Options, Source
from taskbay.adapters.contract import AdapterContract
from taskbay.model import Scored, Unscored
from tests.support import machine

EXAMPLE = machine.ROOT / "examples" / "adapter"
QuizAdapter = runpy.run_path(str(EXAMPLE / "taskbay_quiz.py"))["QuizAdapter"]


def run(*command, site):
    env = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, env=env, cwd=site, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_once_installed_it_is_found_and_passes_the_contract(tmp_path):
    machine.require_module("hatchling")
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(EXAMPLE)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    taskbay = Path(sys.executable).with_name("taskbay")
    lines = run(taskbay, "check", EXAMPLE / "riddles.jsonl", "--json", site=tmp_path).splitlines()
    assert [(row["gold"], row["noop"]) for row in map(json.loads, lines)] == [(1, 0), (1, 0)]
    assert "14 passed" in run(
        sys.executable, "-m", "pytest", "-p", "no:cacheprovider", EXAMPLE, site=tmp_path
    )


def test_it_is_short():
    assert len((EXAMPLE / "taskbay_quiz.py").read_text().splitlines()) < 60


class Leaky(QuizAdapter):
    def grading(self, task):
        return f"It must be {self.key(task).solution}."


class Generous(QuizAdapter):
    async def grade(self, task, key, submission, lease):
        return Scored(reward=1)


class Talkative(QuizAdapter):
    async def grade(self, task, key, submission, lease):
        return Scored(reward=0, reason=f"expected {key.solution}")


class Undecided(QuizAdapter):
    async def grade(self, task, key, submission, lease):
        return Unscored(reason="no answer")


@pytest.mark.parametrize(
    ("faulty", "check", "complaint"),
    [
        (Leaky, "test_nothing_public_holds_a_secret", "grading text of 0 holds a secret"),
        (Generous, "test_doing_nothing_is_scored_and_earns_less", "rewards doing nothing"),
        (Talkative, "test_doing_nothing_is_scored_and_earns_less", "outcome of 0 holds a secret"),
        (Undecided, "test_doing_nothing_is_scored_and_earns_less", "is unscored"),
        (Undecided, "test_the_reference_earns_the_full_reward", "no answer"),
    ],
)
def test_the_contract_catches_a_faulty_adapter(faulty, check, complaint, tmp_path):
    contract = type("Contract", (AdapterContract,), {"secrets": ("piano",)})()
    adapter = faulty(Source("quiz", EXAMPLE / "riddles.jsonl", tmp_path / "cache"), Options())
    with pytest.raises(AssertionError, match=complaint):
        getattr(contract, check)(adapter, list(adapter.scan()))
