"""Things to break: a Docker engine and a disk that are one test's own."""

import errno
import inspect
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import anyio
import docker
import psutil
import pytest

from taskbay.sandboxes.archives import pack_folder
from taskbay.sandboxes.docker.images import HOME_LABEL
from tests.support import machine


async def until(condition):
    """Waits for a function, plain or async, to give something true, and gives that."""
    with anyio.fail_after(120):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await anyio.sleep(0.02)


def containers(engine, home):
    found = engine.api.containers(all=True, filters={"label": f"{HOME_LABEL}={home}"})
    return {container["Names"][0].lstrip("/") for container in found}


def folders(home):
    return {path.name for path in home.glob("sandboxes/*/live/*")}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def small_disk(folder, megabytes, inodes=100_000):
    command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,nr_inodes={inodes}", "tmpfs", folder]
    machine.require(
        subprocess.run(command, capture_output=True).returncode == 0, "the right to mount a tmpfs"
    )
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(path):
    """Writes `path` until its small disk is full."""
    assert os.statvfs(path.parent).f_blocks * os.statvfs(path.parent).f_frsize < 2**28
    with (
        path.open("wb", buffering=0) as file,
        pytest.raises(OSError, check=lambda e: e.errno == errno.ENOSPC),
    ):
        while True:
            file.write(bytes(2**16))
    return path


class Engine:
    IMAGE = "busybox:test"

    def __init__(self, folder):
        self.address = f"unix://{folder}/docker.sock"
        self.client = docker.DockerClient(self.address, version="1.41")
        self._folder = folder
        self._process = None

    def start(self):
        places = {"data-root": "data", "exec-root": "exec", "pidfile": "pid", "config-file": "daemon.json"}
        (self._folder / "daemon.json").write_text("{}")
        # In namespaces of its own, it cannot touch another engine's bridge or leave a mount behind.
        command = [
            *("unshare", "--net", "--mount", "dockerd", f"--host={self.address}"),
            *(f"--{flag}={self._folder / name}" for flag, name in places.items()),
            f"--containerd-namespace={self._folder.name}",
            *("--storage-driver=vfs", "--bridge=none", "--iptables=false", "--shutdown-timeout=1"),
        ]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        while not self._answers():
            assert self._process.poll() is None, (self._folder / "log").read_text()
            time.sleep(0.1)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def _answers(self):
        try:
            return self.client.ping()
        except OSError:
            return False


@contextmanager
def own_engine(megabytes=None):
    machine.require_program("dockerd")
    machine.require(os.geteuid() == 0, "root, to start a Docker engine")
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="engine", suffix="x") as name, ExitStack() as stack:
        if megabytes:
            Path(name, "data").mkdir()
            stack.enter_context(small_disk(Path(name, "data"), megabytes))
        (root := Path(name, "root")).mkdir()
        archive = pack_folder(machine.busybox_rootfs(root))
        engine = Engine(Path(name))
        try:
            engine.start()
            engine.client.api.import_image_from_data(archive, *engine.IMAGE.split(":"))
            yield engine
        finally:
            engine.stop()
