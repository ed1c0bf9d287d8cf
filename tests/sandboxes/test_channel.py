"""The channel in each shell that may be an image's `sh`. They make a command's pipe in different ways."""

import os
import subprocess

import psutil
import pytest

from taskbay.sandboxes.channel import PipeStream
from taskbay.sandboxes.contract.fixtures import output
from taskbay.sandboxes.shell import ShellSandbox
from tests.support import machine
from tests.support.faults import until


class HostShells(ShellSandbox):
    def __init__(self, program, folder):
        super().__init__(f"test{os.getpid()}", str(folder))
        self.program = program
        self.shells = []

    async def open_shell(self, user):
        env = {"PATH": f"{self.workdir}/bin:{os.environ['PATH']}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        shell = subprocess.Popen(
            ["sh", "-s"], executable=self.program, env=env, start_new_session=True, **pipes
        )
        self.shells.append(shell)
        return PipeStream(shell.stdout, shell.stdin)

    async def restart(self):
        pytest.fail("the sandbox had to be restarted")

    async def remove(self):
        for shell in self.shells:
            shell.wait(60)


@pytest.fixture(params=["dash", "bash", "busybox"])
async def sandbox(request, tmp_path):
    sandbox = HostShells(machine.require_program(request.param), tmp_path)
    yield sandbox
    await sandbox.close()


async def test_a_call_leaves_no_process_and_no_open_file(sandbox):
    await output(sandbox, "true")
    shell = psutil.Process(sandbox.shells[0].pid)
    await sandbox.answers()
    open_files = shell.num_fds()
    for env in (None, {"A": "b"}, None):
        assert await output(sandbox, "ls /proc/$$/fd; :", env=env) == "0\n1\n2\n"
    await sandbox.answers()
    assert shell.children() == []
    await until(lambda: shell.num_fds() <= open_files)


async def test_a_later_timeout_spares_the_reader_of_a_background_process(sandbox, tmp_path):
    chatter = "until [ -e go ]; do sleep 0.05; done; head -c 1000000 /dev/zero; echo $? > status"
    await output(sandbox, f"({chatter}) &")
    assert (await sandbox.run("sleep 600", timeout=0.2)).timed_out
    assert await output(sandbox, "touch go; until [ -s status ]; do sleep 0.05; done; cat status") == "0\n"


@pytest.mark.parametrize("command", ["yes", "kill -STOP $PPID; yes"])
async def test_a_stopped_flood_keeps_the_channel(sandbox, command):
    await output(sandbox, "true")
    assert (await sandbox.run(command, timeout=0.5)).timed_out
    assert await output(sandbox, "echo next") == "next\n"
    assert len(sandbox.shells) == 1


async def test_the_images_path_is_for_commands_only(sandbox):
    await output(
        sandbox, "mkdir bin; for p in cat head; do echo 'echo planted' > bin/$p; done; chmod +x bin/*"
    )
    assert await output(sandbox, "echo real > file; head file") == "planted\n"
    assert (await sandbox.read("file")).data == b"real\n"
