import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
from contextlib import contextmanager

import pytest

from taskbay import Bay, demo
from taskbay.model import InputError
from tests.harbor.tasks import ANSWER, dockerfile, play, rewarding, script, serve, write_steps, write_task
from tests.support import machine
from tests.support.runs import SQL, cli
from tests.support.servers import TASKBAY, json_lines, taskbay

CODE = ("--sandbox", "local", "--task", "timespan-12", "--grade", "--json")


class Terminal:
    def __init__(self, screen):
        self.screen = screen

    def resize(self, rows, columns):
        fcntl.ioctl(self.screen, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys, until):
        os.write(self.screen, keys.encode())
        seen = ""
        while until not in seen:
            assert select.select([self.screen], [], [], 120)[0], seen
            seen += os.read(self.screen, 4096).decode()
        return seen


@contextmanager
def in_terminal(*arguments):
    screen, device = pty.openpty()
    terminal = Terminal(screen)
    terminal.resize(33, 111)
    command = ["setsid", "--ctty", "--wait", *TASKBAY, "shell", *map(str, arguments)]
    with subprocess.Popen(command, stdin=device, stdout=device, stderr=device) as process:
        try:
            yield terminal
            assert process.wait(120) == 0
            assert termios.tcgetattr(device)[3] & termios.ECHO, "the terminal was left raw"
        finally:
            process.terminate()
            os.close(device)
            os.close(screen)


@pytest.mark.parametrize("without", ["", "/usr/bin/script"])
def test_the_shell_is_a_real_terminal_of_the_agents_user(root, engine, without):
    image = dockerfile(f"RUN useradd agent && install -d -o agent /app && rm -f {without}")
    still_runs = "pgrep -u agent -fx 'sleep 600' >&2 && grep -qx 42 /app/answer"
    files = {"environment/Dockerfile": image, "tests/test.sh": rewarding(still_runs)}
    with in_terminal(write_task(root, files, agent={"user": "agent"}), "--grade") as terminal:
        terminal.type("", until="$ ")
        terminal.type("echo $(whoami) $PWD $(stty size)\n", until="agent /app 33 111")
        terminal.resize(44, 122)
        terminal.type("until [ \"$(stty size)\" = '44 122' ]; do sleep 0.1; done; echo $((6*7))\n", "42\r")
        terminal.type("sh -c 'echo $((7*7)); exec sleep 500'\n", until="49\r")
        terminal.type("\x03", until="$ ")
        terminal.type(f"{ANSWER}; nohup sleep 600 >/dev/null 2>&1 & sleep 0.2; exit\n", until="task/task  1")


async def test_an_episode_with_no_patch_is_replayed(root, engine):
    write_task(root, {"tests/test.sh": script("echo the answer was $(cat /app/answer)\nexit 1")})
    async with serve(root) as bay:
        episode = (await play(bay, "echo 41 > answer", "false")).episode
    result = taskbay("shell", root, "--episode", episode, input="cat answer")
    assert (result.returncode, result.stdout) == (0, "41\n")
    assert "replaying the 2 steps" in result.stderr


async def test_the_artifacts_of_a_separate_verifier_are_restored_as_the_agents_own(root, engine):
    files = {"environment/Dockerfile": dockerfile("RUN install -d -o nobody /app")}
    config = {"agent": {"user": "nobody"}, "verifier": {"environment_mode": "separate"}}
    write_task(root, files, artifacts=["/app/answer"], **config)
    async with serve(root) as bay:
        episode = (await bay.start_episode("task")).episode
        await bay.episode_sandbox(episode).write("answer", b"4")
        await bay.submit(episode)
    result = taskbay("shell", root, "--episode", episode, "--grade", "--json", input="echo 2 >> answer")
    assert [row["reward"] for row in json_lines(result)] == [1], result.stderr


def test_each_step_has_a_shell_that_gets_every_key(root, engine):
    with in_terminal(write_steps(root, {"name": "one"}, {"name": "two"}), "--grade") as terminal:
        terminal.type("", until="# ")
        terminal.type("touch one; exit\n", until="Make the file two.")
        terminal.type("touch two; exit\n", until="task/task  1")


def test_the_gold_can_be_applied_and_graded_while_a_job_holds_the_output_open():
    machine.require_program("git")
    gold = taskbay("shell", *CODE, "--gold", input="sleep 9999 &\ngit diff --stat")
    (outcome,) = json_lines(gold)
    assert (gold.returncode, outcome["reward"]) == (0, 1)
    assert "timespan/parsing.py" in gold.stderr


async def test_a_stored_patch_is_applied_and_the_gold_is_kept_from_attempts():
    machine.require_program("git")
    async with Bay.open(demo.FOLDERS["demo-code"], sandbox="local") as bay:
        attempt = (await bay.start_episode("timespan-12")).episode
        with pytest.raises(InputError, match="only a reference episode"):
            await bay.apply_solution(attempt)
        await bay.episode_sandbox(attempt).write("notes.txt", b"no step wrote this")
        await bay.submit(attempt)
        again = (await bay.start_reference_episode("timespan-12")).episode
        assert await bay.apply_submission(again, attempt)
        assert (await bay.episode_sandbox(again).read("notes.txt")).data == b"no step wrote this"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SQL,), "give --task REF: there are"),
        ((SQL, "--task", 0), "is answered in text and has no sandbox"),
        (("--gold", "--episode", "ep-1"), "not both"),
        (("--episode", "ep-1"), "no episode 'ep-1'"),
    ],
)
def test_a_shell_that_cannot_be_opened_says_why(arguments, message):
    result = cli("shell", *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_a_new_task_passes_its_audit_and_is_one_for_harbor_too(root, engine):
    assert cli("init", root, "--image", machine.BASE_IMAGE).exit_code == 0
    for command in (["check"], ["audit", "--repeat", 1]):
        result = cli(*command, root)
        assert result.exit_code == 0, result.output
    machine.require(python := os.environ.get("TASKBAY_TEST_HARBOR_PYTHON"), "a Python with harbor")
    load = "import sys; from harbor.models.task.task import Task; print(Task(sys.argv[1]).instruction)"
    assert "prime numbers" in subprocess.check_output([python, "-c", load, root], text=True)


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "instruction.md").write_text("mine")
    for folder, message in ((tmp_path, "is not empty"), (tmp_path / "instruction.md", "Not a directory")):
        result = cli("init", folder)
        assert result.exit_code == 2 and message in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
