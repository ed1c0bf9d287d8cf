"""A Docker engine whose overlay2 storage is on a disk of the test's choice."""

import os
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import docker

from tests.support import machine


@contextmanager
def storage_engine(disk):
    """Gives its address. It is CI's current engine if there is one, else the machine's."""
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="engine", suffix="x") as name:
        folder, address = Path(name), f"unix://{name}/docker.sock"
        command = [machine.ROOT / ".ci/engine", os.environ.get("TASKBAY_TEST_ENGINE_ROOT", "/"), folder, disk]
        machine.require_program("dockerd")
        with (folder / "log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                while not _answers(address):
                    assert process.poll() is None, (folder / "log").read_text()
                    time.sleep(0.1)
                yield address
            finally:
                process.terminate()


def _answers(address):
    with suppress(OSError), closing(docker.APIClient(address, version="1.41")) as client:
        return client.ping()
    return False
