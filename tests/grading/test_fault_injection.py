"""The adapter contract, faults and all, for every built-in format and each way in which it grades."""

import os

import pytest

from taskbay.adapters import harbor, mimo, sql, swe
from taskbay.adapters.base import Options, Source
from taskbay.adapters.contract import AdapterContract
from taskbay.adapters.mimo.kinds.webdev import DIMENSIONS
from taskbay.model import InfraError, Scored
from tests.harbor.tasks import ANSWERED, write_steps, write_task
from tests.sql.support import make_source, row
from tests.support import machine
from tests.support import mimo as made_up
from tests.support import swe as swe_rows
from tests.support.judge import fake_judge, text_of
from tests.support.mimo_image import mimo_image
from tests.support.mimo_play import require_browser
from tests.support.toy import Toy, write_toy

pytestmark = pytest.mark.timeout(900)


class BuiltIn(AdapterContract):
    every_step = True
    """False for a kind whose steps are those of a grader that another class goes through."""

    def choose_injections(self, possible, *, is_right):
        """In CI, a fault strikes the right answer once at every step, and the rest at each phase's end."""
        if not os.environ.get("CI"):
            return possible[-2:-1] if is_right else []
        if not is_right:  # Before the work, a right answer fares no differently.
            possible = [it for it in possible if it.step.phase in ("collect", "grade")]
        ends = {it.step.phase: it.step for it in possible}.values()
        return [
            it for it in possible if it.step in ends or (self.every_step and is_right and not it.for_good)
        ]


class TestSql(BuiltIn):
    adapter_type = sql.ADAPTER
    secrets = ("zq_secret",)
    must_fork = True

    @pytest.fixture
    def source(self, tmp_path):
        make_source(tmp_path / "shop", [row("SELECT name AS zq_secret FROM t")])
        return tmp_path / "shop"


class TestSwe(BuiltIn):
    adapter_type = swe.ADAPTER
    secrets = (swe_rows.MARKER,)
    must_fork = True
    sandbox = "local"

    @pytest.fixture
    def source(self, tmp_path):
        machine.require_program("git")
        project = tmp_path / "project"
        for name, text in {
            "calc/__init__.py": "def add(a, b):\n    return a - b\n",
            "tests/test_calc.py": "from calc import add\n\n\ndef test_zero():\n    assert add(1, 0) == 1\n",
        }.items():
            (project / name).parent.mkdir(parents=True)
            (project / name).write_text(text)
        fields = {
            "instance_id": "calc-1",
            "repo": "made/calc",
            "problem_statement": "add() subtracts",
            "image": "./project",
            "test_cmd": "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -rA tests",
            "patch": swe_rows.GOLD,
            "test_patch": swe_rows.TEST_PATCH,
            "FAIL_TO_PASS": [swe_rows.HIDDEN],
            "PASS_TO_PASS": [swe_rows.KEPT],
        }
        return swe_rows.write_rows(tmp_path / "rows.jsonl", [fields])


class Harbor(BuiltIn):
    adapter_type = harbor.ADAPTER
    secrets = (ANSWERED,)
    must_fork = True
    sandbox = "docker"


class TestHarborShared(Harbor):
    @pytest.fixture
    def source(self, tmp_path, base_image):
        return write_task(tmp_path / "task", {"environment/notes.txt": "Think of 6 times 7."})


class TestHarborSeparate(Harbor):
    @pytest.fixture
    def source(self, tmp_path, base_image):
        verifier = {"environment_mode": "separate"}
        return write_task(tmp_path / "task", artifacts=["/app/answer"], verifier=verifier)


class TestHarborSteps(Harbor):
    every_step = False

    @pytest.fixture
    def source(self, tmp_path, base_image):
        return write_steps(tmp_path / "task", {"name": "one"}, {"name": "two"})


class Mimo(BuiltIn):
    """The release has no reference solutions, so each kind gives its right answer as a command and a text."""

    adapter_type = mimo.ADAPTER
    secrets = (made_up.MARKER,)
    sandbox = "docker"
    must_fork = True
    command = answer = None
    test_the_reference_earns_the_full_reward = None

    async def right_answer(self, adapter, task, key, player):
        if self.command:
            await player.call("bash", command=self.command)
        return self.answer

    def release(self, tmp_path, image, **rows):
        ((fields,),) = rows.values()
        self.images = {fields["extra_info"]["instance_id"]: image}
        return made_up.write_release(tmp_path / "mimo", **rows)

    def folder_image(self, tmp_path):
        (tmp_path / "image").mkdir()
        (tmp_path / "image" / "notes.txt").touch()
        return str(tmp_path / "image")


class TestMimoCode(Mimo):
    every_step = False
    sandbox = "local"
    command = "echo fixed > notes.txt"

    @pytest.fixture
    def source(self, tmp_path):
        machine.require_program("git")
        tests = "--- /dev/null\n+++ b/check.sh\n@@ -0,0 +1 @@\n+grep -q fixed notes.txt # MARKER-test\n"
        fields = made_up.code_row(test_patch=tests, test_command="sh check.sh")
        return self.release(tmp_path, self.folder_image(tmp_path), code=[fields])


class TestMimoTerminal(Mimo):
    every_step = False
    command = "echo 6 > total.txt"

    @pytest.fixture
    def source(self, tmp_path):
        return self.release(tmp_path, mimo_image(), general=[made_up.terminal_row()])


class TestMimoCyber(Mimo):
    command = "printf N0123456789 > input && bash submit.sh input"

    @pytest.fixture
    def source(self, tmp_path):
        return self.release(tmp_path, mimo_image(), cyber=[made_up.cyber_row()])


class TestMimoWorkplace(Mimo):
    sandbox = "local"
    answer = "Acme still owes seventy-five."

    async def right_answer(self, adapter, task, key, player):
        await player.call("mark_paid", invoice_id=2)
        return self.answer

    @pytest.fixture
    def source(self, tmp_path):
        with fake_judge(lambda request: {"score": int("seventy-five" in text_of(request))}) as judge:
            self.options = judge.options
            yield self.release(tmp_path, self.folder_image(tmp_path), general=[made_up.workplace_row()])


class TestMimoWebdev(Mimo):
    sandbox = "local"
    command = "mkdir -p dist && echo '<!DOCTYPE html><h1>Pots</h1>' > dist/index.html"

    @pytest.fixture
    def source(self, tmp_path, monkeypatch):
        require_browser()
        monkeypatch.setattr("taskbay.adapters.mimo.webdev.render.PACE", 0)
        with fake_judge({**dict.fromkeys(DIMENSIONS, 0.6), "reason": "plain"}) as judge:
            self.options = judge.options
            yield self.release(tmp_path, self.folder_image(tmp_path), webdev=[made_up.webdev_row()])


class TestMimoMusic(Mimo):
    answer = (
        "```abc\nX:1\nT:Steps\nM:4/4\nL:1/4\nK:C\n" + "C D E F | G A B c | c B A G | F E D C |\n" * 4 + "```"
    )

    @pytest.fixture
    def source(self, tmp_path):
        machine.require_program("abc2midi")
        return made_up.write_release(tmp_path / "mimo", music=[made_up.music_row()])


class Hasty(Toy):
    """Takes whatever goes wrong in its own sandbox for a wrong answer."""

    async def grade(self, task, key, submission, lease):
        try:
            result = await (await lease.start(self._spec(task))).run("true", timeout=60)
        except InfraError:
            return Scored(reward=0)
        return await super().grade(task, key, submission, lease) if result.ok else Scored(reward=0)


@pytest.mark.parametrize("fault", ["lost sandbox", "time-out"])
def test_the_suite_catches_an_adapter_that_blames_the_agent(tmp_path, fault, request):
    (tmp_path / "image").mkdir()
    source = Source(
        "toy", write_toy(tmp_path, {"image": str(tmp_path / "image")}), tmp_path / "home" / "cache"
    )
    adapter, contract = Hasty(source, Options()), AdapterContract()
    contract.sandbox = "local"
    with pytest.raises(AssertionError, match=r"it earns 1.0\n.*phase='grade'.* gave 0"):
        contract.test_a_fault_gives_the_true_reward_or_none(adapter, list(adapter.scan()), fault, request)
