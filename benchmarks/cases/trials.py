"""A trivial Harbor task from start to reward: a new container, the solution, the tests, the removal.

taskbay's `submit` returns once the container is removed. The bare container runs `true` through the engine's
API. Harbor's trials follow one another in one `harbor run`, with a prebuilt image and `--no-delete`.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from benchmarks import measure, peers, sources
from benchmarks.client import StdioClient, expect
from benchmarks.measure import Row, interleave, timed
from tests.support import machine

TRIALS, HARBOR_TRIALS = 20, 7
# Spares Harbor a network for each trial, and the wait for a container that ignores SIGTERM.
_FASTEST = {"services": {"main": {"network_mode": "none", "stop_grace_period": "0s"}}}


def run(scratch: Path) -> Iterator[Row]:
    task, api, image = sources.trivial_task(scratch), machine.engine().api, machine.base_image()

    @timed
    def bare() -> None:
        container = api.create_container(
            image, "true", host_config=api.create_host_config(network_mode="none")
        )
        api.start(container)
        api.wait(container)
        api.remove_container(container)

    command = [machine.require_program("docker"), "run", "--rm", "--network=none", image, "true"]
    with (
        sources.docker_server(scratch / "docker", task) as docker,
        sources.oci_server(scratch / "oci", task) as oci,
    ):
        on_docker, on_oci, floor, docker_run = interleave(
            timed(lambda: _trial(docker)),
            timed(lambda: _trial(oci)),
            bare,
            timed(lambda: subprocess.run(command, check=True)),
            rounds=TRIALS,
        )
    harbor = _harbor_trials(task, scratch, 1 if measure.is_smoke else HARBOR_TRIALS)
    work = "oracle trial of a trivial Harbor task"
    yield Row(f"{work} in Docker", on_docker, "a bare container's life", floor, at_most=1.5)
    yield Row("the same", on_docker, "`harbor run`", harbor, times_faster=6)
    yield Row(f"{work} on `oci`", on_oci, "`docker run --rm IMAGE true`", docker_run, at_most=0.4)
    yield Row("the same", on_oci, "`harbor run`", harbor, times_faster=30)


def _trial(client: StdioClient) -> None:
    episode = client.start_episode("trivial")
    client.text("write_file", episode=episode, path="/solution/solve.sh", content=sources.SOLUTION)
    client.text("bash", episode=episode, command="bash /solution/solve.sh")
    outcome = client.fields("submit", episode=episode)
    expect(outcome["reward"] == 1, outcome)


def _harbor_trials(task: Path, scratch: Path, count: int) -> list[float]:
    """As Harbor itself times them, which leaves out its start-up."""
    harbor, env = peers.harbor()
    (compose := scratch / "fastest.yaml").write_text(json.dumps(_FASTEST))
    job = ["-p", task, "-a", "oracle", f"-k{count}", "-n1", "-o", scratch / "jobs", "-qy"]
    command = [harbor, "run", *job, "--no-delete", "--extra-docker-compose", compose]
    subprocess.run(command, env=env, stdout=subprocess.DEVNULL, stderr=sys.stderr, check=True)
    samples = []
    for file in scratch.glob("jobs/*/*/result.json"):
        trial = json.loads(file.read_text())
        expect(trial["verifier_result"] == {"rewards": {"reward": 1}}, trial["exception_info"] or trial)
        started, ended = (datetime.fromisoformat(trial[name]) for name in ("started_at", "finished_at"))
        samples.append((ended - started).total_seconds() * 1000)
    expect(len(samples) == count, samples)
    return samples
