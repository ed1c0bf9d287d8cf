"""Oracle trials of a trivial Harbor task, many at once.

Each HTTP client plays two in a row, and a round lasts until its last reward. A small machine's cores bound
it.
"""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import measure, sources
from benchmarks.client import HttpClient
from benchmarks.measure import Row, interleave

CLIENTS = 32


def run(scratch: Path) -> Iterator[Row]:
    task, trials = sources.trivial_task(scratch), 1 if measure.is_smoke else 2
    with (
        sources.http_server(scratch / "oci", task, "oci") as oci,
        sources.http_server(scratch / "docker", task, "docker") as docker,
    ):
        for server in oci, docker:
            asyncio.run(_play(server, 1))
        ours, theirs = interleave(
            lambda: asyncio.run(_rate(oci, trials)),
            lambda: asyncio.run(_rate(docker, trials)),
            rounds=2,
            warm_up=0,
        )
    yield Row(f"trials on `oci`, {CLIENTS} at once", ours, "in Docker", theirs, "trials/s", at_least=5)


async def _rate(server: dict[str, str], trials: int) -> float:
    started = time.perf_counter()
    await asyncio.gather(*(_play(server, trials) for _ in range(CLIENTS)))
    return CLIENTS * trials / (time.perf_counter() - started)


async def _play(server: dict[str, str], trials: int) -> None:
    async with HttpClient(server["url"], server["token"]) as client:
        for _ in range(trials):
            episode = await client.start_episode("trivial")
            await client.call(
                "write_file", episode=episode, path="/solution/solve.sh", content=sources.SOLUTION
            )
            await client.call("bash", episode=episode, command="bash /solution/solve.sh")
            await client.submit(episode, reward=1)
