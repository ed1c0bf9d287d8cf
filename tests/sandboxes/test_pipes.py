"""A sandbox that holds the kernel's lock on one of its pipes stalls only itself."""

import os
import subprocess
import sys
from contextlib import contextmanager

import anyio
import psutil
import pytest

from taskbay.sandboxes import pipes
from tests.support import machine

# It ends by itself, so that a server that does freeze fails the test rather than hangs it.
LOCK = """
import os, signal, socket, sys
signal.alarm(20)
idle, _ = socket.socketpair()
pipe = os.open(sys.argv[1], os.O_RDWR)
os.write(pipe, b"\\n")
print(flush=True)
os.splice(idle.fileno(), pipe, 1)
"""


@contextmanager
def locked(pipe):
    with subprocess.Popen([sys.executable, "-c", LOCK, pipe], stdout=subprocess.PIPE) as locker:
        try:
            locker.stdout.readline()
            while psutil.Process(locker.pid).status() == "running":
                os.sched_yield()
            yield
            assert locker.poll() is None, "the event loop stood still until the lock was let go"
        finally:
            locker.kill()


@pytest.fixture
def init(tmp_path):
    machine.require(sys.platform == "linux", "Linux")
    pipes.make_pipes(tmp_path)
    command = [word.replace("/dev/.taskbay", str(tmp_path / "pipes")) for word in pipes.init_command("")]
    with (tmp_path / "control").open("r+b", 0) as control:
        process = subprocess.Popen(command, stdin=control, start_new_session=True)
    yield
    os.killpg(process.pid, 9)
    process.wait()


@pytest.mark.parametrize("descriptor", [0, 1])
async def test_a_locked_channel(init, tmp_path, descriptor):
    stream = await pipes.open_shell(tmp_path)
    await stream.send(b"echo $$\n")
    shell = int(await stream.receive())
    with locked(f"/proc/{shell}/fd/{descriptor}"):
        with anyio.move_on_after(0.1):
            await stream.send(b"echo\n")
            await stream.receive()
        await stream.aclose()


async def test_a_cancelled_request_leaves_process_1_free(init, tmp_path):
    for seconds in (0.0002, 0.001, 0.003):
        with anyio.move_on_after(seconds):
            await (await pipes.open_shell(tmp_path)).aclose()
    async with await pipes.open_shell(tmp_path) as stream:
        await stream.send(b"echo up\n")
        assert await stream.receive() == b"up\n"


async def test_a_locked_control_pipe(init, tmp_path):
    with locked(tmp_path / "control"), anyio.move_on_after(0.1):
        await pipes.tell_init(tmp_path)
