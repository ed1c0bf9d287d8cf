"""Many HTTP clients at once, each with an episode of its own.

The floor is a bare SDK server under uvicorn, which takes uvloop if that is installed. taskbay uses asyncio's
own loop.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from itertools import count
from pathlib import Path

from benchmarks import sources
from benchmarks.client import EMPTY_SERVER, TASKBAY, HttpClient, listening
from benchmarks.measure import Row, interleave

CLIENTS = 32
_SECONDS = 1.0
Call = Callable[[], Awaitable[object]]


def run(scratch: Path) -> Iterator[Row]:
    source, numbers = sources.questions(scratch / "set", 1), count()

    async def querying(client: HttpClient) -> Call:
        episode = (await client.call("start_episode", task="set/0"))["structuredContent"]["episode"]
        sql = "SELECT * FROM people WHERE id = {}"
        return lambda: client.call("run_sql", episode=episode, sql=sql.format(next(numbers) % 10_000))

    async def idling(client: HttpClient) -> Call:
        return lambda: client.call("nothing")

    with (
        listening(scratch / "home", TASKBAY, "serve", source, "--http=0", "--json") as server,
        listening(scratch / "home", *EMPTY_SERVER, "--http") as empty,
    ):
        ours, theirs = interleave(
            lambda: asyncio.run(_rate(server, querying)), lambda: asyncio.run(_rate(empty, idling)), rounds=7
        )
    work = f"{CLIENTS} HTTP clients calling `run_sql`"
    yield Row(work, ours, "a no-op tool, JSON replies", theirs, "calls/s", at_least=0.5)


async def _rate(server: dict[str, str], prepare: Callable[[HttpClient], Awaitable[Call]]) -> float:
    async def keep_calling(call: Call) -> int:
        made = 0
        while time.perf_counter() < started + _SECONDS:
            await call()
            made += 1
        return made

    async with AsyncExitStack() as stack:
        clients = [HttpClient(server["url"], server["token"]) for _ in range(CLIENTS)]
        calls = [await prepare(await stack.enter_async_context(client)) for client in clients]
        started = time.perf_counter()
        return sum(await asyncio.gather(*map(keep_calling, calls))) / (time.perf_counter() - started)
