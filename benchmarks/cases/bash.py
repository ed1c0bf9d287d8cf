"""A command that does nothing.

All sides have the same image. `docker exec` runs `true` itself, with no MCP client. taskbay starts a new
bash, a `cat` that keeps background processes out of later replies, `setsid` to kill the whole family by, and
a watcher for the time limit.
"""

import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import sources
from benchmarks.client import StdioClient, expect
from benchmarks.measure import Row, interleave, timed
from tests.support import machine


def run(scratch: Path) -> Iterator[Row]:
    docker, image = machine.require_program("docker"), machine.base_image()
    task = sources.trivial_task(scratch)
    container = machine.engine().containers.run(image, "sleep infinity", detach=True, network_mode="none")
    try:
        with (
            sources.docker_server(scratch / "docker", task) as on_docker,
            sources.oci_server(scratch / "oci", task) as on_oci,
        ):
            theirs = timed(lambda: subprocess.run([docker, "exec", container.id, "true"], check=True))
            peer, *ours = interleave(theirs, *_calls(on_docker), *_calls(on_oci), rounds=6, burst=10)
    finally:
        container.remove(force=True)
    for place, target, (steady, paused) in ("in Docker", 15, ours[:2]), ("on `oci`", 20, ours[2:]):
        yield Row(f"`bash` `true` {place}", steady, "`docker exec`", peer, times_faster=target)
        yield Row("the same, 50 ms after the last call", paused, "`docker exec`", peer, times_faster=target)


def _calls(client: StdioClient) -> list[Callable[[], float]]:
    """A call at once, and one after a pause."""
    episode = client.start_episode("trivial")

    @timed
    def call() -> None:
        said = client.text("bash", episode=episode, command="true")
        expect(said == "[exit code 0]", said)

    def after_a_pause() -> float:
        time.sleep(0.05)
        return call()

    return [call, after_a_pause]
