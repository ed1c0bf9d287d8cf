"""What Ray adds to a call, a start and a reservation. Needs root and a Docker engine.

python -m benchmarks.ray_call

Two real nodes run on this machine. The CPU that Ray's processes use at rest is counted in. A reservation
costs the head more the more are held, so try your own size before planning on these figures.
"""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks import sources
from benchmarks.client import TASKBAY, HttpClient, StdioClient, environment, expect, serve
from benchmarks.measure import Row, interleave, timed
from taskbay.sandboxes.base import SandboxSpec, Tenant
from taskbay.sandboxes.lease import Lease
from taskbay.sandboxes.providers import make_provider
from taskbay.sandboxes.ray.placement import Demand, reserve
from tests.ray.cluster import Node, is_confined, run_confined, server_folder
from tests.support import machine

SANDBOXES, CLIENTS, CALLS = 100, 20, 4000
RESERVATIONS = (100, 1000)
Groups = Mapping[str, Sequence[psutil.Process]]
Sampler = Callable[[], float]


def main() -> int:
    if is_confined():
        return on_a_cluster(server_folder())
    status = run_confined("-m", __spec__.name).returncode
    # Here, as a container's processes cannot be seen from inside the namespaces.
    asyncio.run(containers())
    return int(status)


def on_a_cluster(scratch: Path) -> int:
    head = Node("head", cpus=0).ready()
    worker = Node("worker", cpus=2000).ready()
    task = sources.trivial_task(scratch)
    rows = [*tool_calls(scratch, task), provider_calls(scratch)]
    print(Row.HEADER, *rows, "", sep="\n", flush=True)
    asyncio.run(many_episodes(scratch, task, head, worker))
    asyncio.run(many_reservations(head, worker))
    return int(any(row.is_missed for row in rows))


def tool_calls(scratch: Path, task: Path) -> Iterator[Row]:
    def caller(client: StdioClient) -> tuple[Sampler, Sampler]:
        episode = client.start_episode("trivial")

        @timed
        def call() -> None:
            expect((said := client.text("bash", episode=episode, command="true")) == "[exit code 0]", said)

        def call_after_a_pause() -> float:
            time.sleep(0.05)
            return call()

        return call, call_after_a_pause

    with (
        serve(scratch / "ray", task, "--sandbox=ray", "-o", "network=none") as ray,
        sources.docker_server(scratch / "docker", task) as docker,
    ):
        samples = interleave(*caller(ray), *caller(docker), rounds=15, burst=10, warm_up=10)
    yield Row("`bash` `true` through Ray", samples[0], "`--sandbox docker`", samples[2], at_most=3)
    yield Row("the same, 50 ms after the last call", samples[1], "`--sandbox docker`", samples[3], at_most=3)


def provider_calls(scratch: Path) -> Row:
    async def measure() -> list[list[float]]:
        spec, tenant = SandboxSpec(image=machine.base_image()), Tenant(scratch / "bare", "benchmarks")
        async with Lease(make_provider("ray", tenant)) as far, Lease(make_provider("docker", tenant)) as near:
            sandboxes = [await far.start(spec), await near.start(spec)]
            samples: list[list[float]] = [[], []]
            for turn in range(600):
                started = time.perf_counter()
                expect((result := await sandboxes[turn // 10 % 2].run("true", timeout=60)).ok, result)
                samples[turn // 10 % 2].append((time.perf_counter() - started) * 1000)
        return samples

    ours, theirs = asyncio.run(measure())
    return Row("`Sandbox.run` alone, with no MCP", ours, "the Docker provider", theirs)


async def many_episodes(scratch: Path, task: Path, head: Node, worker: Node) -> None:
    command = [TASKBAY, "serve", task, "--sandbox=ray", "-o", "network=none", "--http=0", "--json"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "env": environment(scratch / "http")}
    with subprocess.Popen(command, **options) as server:
        try:
            address = json.loads(server.stdout.readline())
            episodes: list[str] = []

            async def start(count: int) -> None:
                async with HttpClient(address["url"], address["token"]) as client:
                    for _ in range(count):
                        view = (await client.call("start_episode", task="trivial"))["structuredContent"]
                        expect(view["status"] == "running", view)
                        episodes.append(view["episode"])

            async def work(own: list[str]) -> None:
                async with HttpClient(address["url"], address["token"]) as client:
                    for turn in range(CALLS // CLIENTS):
                        await client.call("bash", episode=own[turn % len(own)], command="true")

            await start(1)
            groups = {"server": [psutil.Process(server.pid)], **ray_groups(head, worker)}
            print("At rest:", ", ".join(f"{name} {usage(each)[1]:,.0f} MB" for name, each in groups.items()))
            with costs("starts", SANDBOXES, groups):
                await asyncio.gather(*(start(SANDBOXES // 4) for _ in range(4)))
            with costs(f"calls over HTTP by {CLIENTS} clients", CALLS, groups):
                await asyncio.gather(*(work(episodes[first::CLIENTS]) for first in range(CLIENTS)))
        finally:
            server.terminate()


async def many_reservations(head: Node, worker: Node) -> None:
    """With no sandbox behind them: whether Ray can keep the books."""
    groups, held = ray_groups(head, worker), []

    async def take(count: int) -> None:
        for _ in range(count):
            held.append(await reserve(Demand(0.1, 256), [], [], print))

    for total in RESERVATIONS:
        await asyncio.gather(*(take((total - 100 - len(held)) // 10) for _ in range(10)))
        with costs(f"reservations, up to {total:,}", 100, groups):
            await asyncio.gather(*(take(10) for _ in range(10)))


async def containers() -> None:
    with TemporaryDirectory() as home:
        async with Lease(make_provider("docker", Tenant(Path(home), "benchmarks"))) as lease:
            sandboxes = [await lease.start(SandboxSpec(image=machine.base_image())) for _ in range(20)]
            shims = [
                psutil.Process(machine.engine().api.inspect_container(each.handle)["State"]["Pid"]).parent()
                for each in sandboxes
            ]
            processes = [each for shim in shims for each in (shim, *shim.children(recursive=True))]
            print(f"An idle container with its shim: {usage(processes)[1] / len(sandboxes):.1f} MB")
            with costs("calls", 1000, {"container and shim": processes}):
                for turn in range(1000):
                    await sandboxes[turn % len(sandboxes)].run("true", timeout=60)


def ray_groups(head: Node, worker: Node) -> Groups:
    return {"head node": head.processes(), "worker node": worker.processes()}


def usage(processes: Sequence[psutil.Process]) -> tuple[float, float]:
    """CPU seconds, with those of ended children, and megabytes with shared pages split."""
    seconds = megabytes = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
            megabytes += process.memory_full_info().pss / 2**20
    return seconds, megabytes


@contextmanager
def costs(what: str, count: int, groups: Groups) -> Iterator[None]:
    before, started = {name: usage(each) for name, each in groups.items()}, time.perf_counter()
    yield
    print(f"{count:,} {what}: {count / (time.perf_counter() - started):,.1f} a second. Each took")
    for name, each in groups.items():
        seconds, megabytes = (new - old for new, old in zip(usage(each), before[name], strict=True))
        print(f"  {name}: {1000 * seconds / count:.2f} ms of CPU, {megabytes / count:.3f} MB", flush=True)


if __name__ == "__main__":
    sys.exit(main())
