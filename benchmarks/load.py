"""Many episodes through one HTTP server: `python -m benchmarks.load [LOAD]...`.

The loads are sql, docker, oci, killed and endurance.
Every other episode is solved wrongly. A load fails if a reward is wrong or is not in the store.

An episode is a start, one work call and a submit. `oci` and `killed` also fail if a process, mount, cgroup or
loop device of their sandboxes is left.
"""

import asyncio
import json
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
import psutil

from benchmarks import traces
from benchmarks.client import TASKBAY, HttpClient, environment, expect, listening
from benchmarks.measure import p95
from benchmarks.sources import DATABASES, questions, trivial_task
from tests.support import faults, machine

Figures = dict[str, float]
Pause = Callable[[], Awaitable[object]]
_SQL_TASKS = 10
_CLEARING_SECONDS = 60


@dataclass
class Server:
    url: str
    token: str
    process: psutil.Process
    rewards: dict[str, int] = field(default_factory=dict)
    """What each episode has to earn."""
    pings: list[float] = field(default_factory=list)

    def usage(self) -> tuple[float, int]:
        """Megabytes and open files, its workers included."""
        family = [self.process, *self.process.children()]
        return sum(each.memory_info().rss for each in family) / 2**20, self.process.num_fds()

    async def keep_pinging(self) -> None:
        headers = {"Authorization": f"Bearer {self.token}", "Accept": "application/json, text/event-stream"}
        async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as web:
            while True:
                started = time.perf_counter()
                reply = await web.post(self.url, json={"jsonrpc": "2.0", "id": 1, "method": "ping"})
                expect(reply.json().get("result") == {}, reply.text)
                self.pings.append((time.perf_counter() - started) * 1000)
                await asyncio.sleep(0.1)


@asynccontextmanager
async def serving(home: Path, *arguments: str | Path) -> AsyncIterator[Server]:
    command = [TASKBAY, "serve", *arguments, "--http=0", "--json", "--log-level=warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(home)) as process:
        try:
            assert process.stdout
            server = Server(**json.loads(process.stdout.readline()), process=psutil.Process(process.pid))
            async with asyncio.TaskGroup() as group:
                pinging = group.create_task(server.keep_pinging())
                while not server.pings:
                    await asyncio.sleep(0.01)
                yield server
                pinging.cancel()
        finally:
            process.terminate()
    with closing(sqlite3.connect(home / "store.sqlite")) as db:
        stored = dict(db.execute("SELECT episode, reward FROM episodes WHERE step_count = 2"))
    expect(stored == server.rewards, server.rewards.items() ^ stored.items())


async def play(
    server: Server, client: HttpClient, number: int, task: str | None, pause: Pause | None
) -> None:
    """With no `task`, one of the SQL tasks."""
    person, reward = number % _SQL_TASKS * len(DATABASES), number % 2
    episode = await client.start_episode(task or str(person))
    answer = f"SELECT name FROM people WHERE id = {person + 1 - reward} -- {number}"
    if pause:
        await pause()
    if task:
        command = f"echo {41 + reward} > answer; echo mark{number}."
        result = await client.call("bash", episode=episode, command=command)
    else:
        result = await client.call("run_sql", episode=episode, sql=f"SELECT 'mark{number}.' AS mark")
    expect(f"mark{number}." in result["content"][0]["text"], result)
    await client.submit(episode, reward, answer=answer)
    server.rewards[episode] = reward


async def at_once(
    server: Server, count: int, task: str | None, when_running: Callable[[], object] = lambda: None
) -> Figures:
    """Each episode has a connection of its own, and none begins its work until all are running."""
    all_running, started, usage = asyncio.Barrier(count), time.perf_counter(), []

    async def pause() -> None:
        if await all_running.wait() == count - 1:
            usage.extend(server.usage())
            when_running()

    async def connect_and_play(number: int) -> None:
        async with HttpClient(server.url, server.token) as client:
            await play(server, client, number, task, pause)

    async with asyncio.TaskGroup() as group:
        for number in range(count):
            group.create_task(connect_and_play(number))
    return {
        "episodes": len(server.rewards),
        "seconds": time.perf_counter() - started,
        "server CPU seconds": sum(server.process.cpu_times()[:2]),
        "megabytes with all running": usage[0],
        "pings": len(server.pings),
        "median ping ms": statistics.median(server.pings),
        "p95 ping ms": p95(server.pings),
        "longest ping ms": max(server.pings),
    }


def _questions(scratch: Path) -> Path:
    return questions(scratch / "sql", _SQL_TASKS * len(DATABASES))


async def sql(scratch: Path, count: int = 2000) -> Figures:
    async with serving(scratch / "home", _questions(scratch)) as server:
        return await at_once(server, count, None)


async def docker(scratch: Path, count: int = 128) -> Figures:
    async with serving(
        scratch / "home", trivial_task(scratch), "--sandbox=docker", "-onetwork=none"
    ) as server:
        figures = await at_once(server, count, "trivial")
        expect(not (left := faults.containers(machine.engine(), scratch / "home")), left)
    return figures


class _OciLoad:
    """A server's arguments, and the traces of its sandboxes."""

    def __init__(self, scratch: Path, count: int) -> None:
        self.home = scratch / "home"
        self.arguments = trivial_task(scratch), "--sandbox=oci", "-onetwork=none", f"--max-sandboxes={count}"
        self._count = count
        self._handles: set[str] = set()

    def note_sandboxes(self) -> None:
        self._handles = faults.folders(self.home)
        expect(len(self._handles) == self._count, f"{len(self._handles)} sandboxes open")

    def traces(self) -> dict[str, int]:
        return traces.count(self.home, self._handles)


async def oci(scratch: Path, count: int = 512) -> Figures:
    load = _OciLoad(scratch, count)
    async with serving(load.home, *load.arguments) as server:
        figures = await at_once(server, count, "trivial", load.note_sandboxes)
        left = load.traces()
        expect(not any(left.values()), left)
    return figures


async def killed(scratch: Path, count: int = 512) -> Figures:
    """A SIGKILL at the first reward. Half the episodes are idle then, and the others work or are graded."""
    load = _OciLoad(scratch, count)
    command = [TASKBAY, "serve", *load.arguments, "--http=0", "--json", "--log-level=warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(load.home)) as process:
        try:
            assert process.stdout
            server = Server(**json.loads(process.stdout.readline()), process=psutil.Process(process.pid))
            idle = count // 2
            async with HttpClient(server.url, server.token) as client:
                for _ in range(idle):
                    await client.start_episode("trivial")
            playing = asyncio.create_task(at_once(server, count - idle, "trivial", load.note_sandboxes))
            while not server.rewards and not playing.done():
                await asyncio.sleep(0.01)
            if playing.done():
                playing.result()
            playing.cancel()
        finally:
            process.kill()
    await asyncio.gather(playing, return_exceptions=True)
    before, started = load.traces(), time.perf_counter()
    with listening(load.home, *command):
        while faults.folders(load.home) and time.perf_counter() < started + _CLEARING_SECONDS:
            await asyncio.sleep(0.2)
        seconds, left = time.perf_counter() - started, load.traces()
    expect(all(before.values()), f"a kind of trace was never seen: {before}")
    expect(not any(left.values()), left)
    figures: Figures = {f"{kind} at the kill": number for kind, number in before.items()}
    return figures | {"seconds to clear them": seconds}


async def endurance(scratch: Path, count: int = 10_000) -> Figures:
    figures: Figures = {"episodes": count}
    async with (
        serving(scratch / "home", _questions(scratch)) as server,
        HttpClient(server.url, server.token) as client,
    ):
        started = time.perf_counter()
        for number in range(1, count + 1):
            await play(server, client, number, None, None)
            if number % (count // 5) == 0:
                figures[f"megabytes at {number}"], figures[f"open files at {number}"] = server.usage()
    return figures | {"seconds": time.perf_counter() - started}


def main() -> None:
    loads = {load.__name__: load for load in (sql, docker, oci, killed, endurance)}
    if not loads.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    process = psutil.Process()
    process.rlimit(psutil.RLIMIT_NOFILE, (process.rlimit(psutil.RLIMIT_NOFILE)[1],) * 2)
    for name in sys.argv[1:] or loads:
        with tempfile.TemporaryDirectory() as scratch:
            figures = asyncio.run(loads[name](Path(scratch)))
        print(
            json.dumps({"load": name} | {key: round(value, 1) for key, value in figures.items()}), flush=True
        )


if __name__ == "__main__":
    main()
