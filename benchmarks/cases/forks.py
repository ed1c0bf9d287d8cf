"""Forks of an episode that has changed 20 MB, against as many new episodes started at once.

The time is that of one `fork_episode`, until all forks run. Each must then have its parent's checksum.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks import sources
from benchmarks.client import HttpClient, expect
from benchmarks.measure import Row, interleave

FORKS = 16
_CHANGE = "mkdir made && head -c 20000000 /dev/urandom | split -b 100000 - made/"
_CHECKSUM = "cat made/* | cksum"


def run(scratch: Path) -> Iterator[Row]:
    with sources.http_server(scratch / "home", sources.trivial_task(scratch), "oci") as server:
        ours, theirs = interleave(
            lambda: asyncio.run(_fork(server)), lambda: asyncio.run(_start(server)), rounds=4
        )
    yield Row(
        f"{FORKS} forks with 20 MB of changes on `oci`", ours, f"{FORKS} fresh starts", theirs, at_most=1.5
    )


async def _fork(server: dict[str, str]) -> float:
    async with HttpClient(server["url"], server["token"]) as client:
        parent = await client.start_episode("trivial")
        checksum = await _bash(client, parent, f"{_CHANGE} && {_CHECKSUM}")
        expect(checksum.split()[1] == "20000000", checksum)
        started = time.perf_counter()
        forked = await client.fields("fork_episode", episode=parent, count=FORKS)
        forks = [await client.settled(view) for view in forked["episodes"]]
        milliseconds = (time.perf_counter() - started) * 1000
        expect(len(forks) == FORKS, forks)
        for fork in forks:
            expect(await _bash(client, fork["episode"], _CHECKSUM) == checksum, fork)
            await client.call("end_episode", episode=fork["episode"])
        await client.call("end_episode", episode=parent)
    return milliseconds


async def _start(server: dict[str, str]) -> float:
    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(HttpClient(server["url"], server["token"])) for _ in range(FORKS)
        ]
        started = time.perf_counter()
        episodes = await asyncio.gather(*(client.start_episode("trivial") for client in clients))
        milliseconds = (time.perf_counter() - started) * 1000
        for episode in episodes:
            await clients[0].call("end_episode", episode=episode)
    return milliseconds


async def _bash(client: HttpClient, episode: str, command: str) -> str:
    return str((await client.call("bash", episode=episode, command=command))["content"][0]["text"])
