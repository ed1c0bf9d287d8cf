"""Episodes of one real SWE task, from `start_episode` until work can begin.

The image is built from Django's release, whose history is one commit. A real history makes the first episode
slower, and no other. The bare start is a create and a start through the engine's API.
"""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import sources
from benchmarks.client import StdioClient
from benchmarks.measure import Row, interleave
from tests.support import machine, swe_images

TASK = "django__django-16527"
_REFILL_SECONDS = 0.6


def run(scratch: Path) -> Iterator[Row]:
    image, api = swe_images.image(TASK), machine.engine().api
    arguments = machine.shared("swe/runnable.jsonl"), f"--image={TASK}={image}"

    def bare() -> float:
        started, offline = time.perf_counter(), api.create_host_config(network_mode="none")
        api.start(container := api.create_container(image, "sleep infinity", host_config=offline))
        milliseconds = (time.perf_counter() - started) * 1000
        api.remove_container(container, force=True)
        return milliseconds

    with (
        sources.docker_server(scratch / "docker", *arguments) as cold,
        sources.docker_server(scratch / "docker", *arguments, "--warm=1") as warm,
        sources.oci_server(scratch / "oci", *arguments) as oci,
    ):

        def from_pool() -> float:
            milliseconds = _start(warm)
            time.sleep(_REFILL_SECONDS)  # Or the refill would slow down whoever is next.
            return milliseconds

        first = [_start(cold)]
        later, pooled, on_oci, floor = interleave(
            lambda: _start(cold), from_pool, lambda: _start(oci), bare, rounds=12
        )
    yield Row("later episodes of a SWE task in Docker", later, "its first, with set-up", first)
    yield Row("the same", later, "a bare container's start", floor, at_most=1.5)
    yield Row("the same, with `--warm 1`", pooled, "a bare container's start", floor, at_most=0.1)
    yield Row("the same on `oci`, with no pool", on_oci, "a bare container's start", floor, at_most=0.25)


def _start(client: StdioClient) -> float:
    started = time.perf_counter()
    episode = client.start_episode(TASK)
    milliseconds = (time.perf_counter() - started) * 1000
    client.fields("end_episode", episode=episode)
    return milliseconds
