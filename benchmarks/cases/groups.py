"""A training step of 64 SQL tasks with 8 samples each: through `ToolEnv`, and as the same calls on `Bay`.

That `Bay` is in this process, with Python's own settings for garbage collection, as a trainer would have it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil
from anyio.from_thread import start_blocking_portal

from benchmarks import measure, sources
from benchmarks.client import TASKBAY, expect, listening
from benchmarks.measure import Row, interleave, timed
from taskbay import Bay
from taskbay.training import Gym

TASKS, SAMPLES, STEPS = 64, 8, 100
# Only the first database exists, and these are its tasks.
NUMBERS = [len(sources.DATABASES) * position for position in range(TASKS)]
GOLD = "SELECT name FROM people WHERE id = {}"
LOOK = "SELECT name, city FROM people WHERE id < 5"
T = TypeVar("T")
Play = Callable[[int, str], Awaitable[float | None]]


def run(scratch: Path) -> Iterator[Row]:
    source = sources.questions(scratch / "dev", NUMBERS[-1] + 1)
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Bay.open(source, home=scratch / "bay")) as bay,
    ):
        with_local = _new_process(lambda: Gym(source, home=scratch / "local"))
        with_server = _new_process(
            lambda: listening(scratch / "server", TASKBAY, "serve", source, "--http=0", "--json")
        )
        with with_local as (local, helper), with_server as (ready, server):
            remote = Gym.connect(ready["url"], ready["token"])
            plays = [partial(_on_bay, bay), partial(_on_gym, local), partial(_on_gym, remote)]
            steps = [partial(portal.call, _step, play) for play in plays]
            floor, by_helper, by_server = interleave(*map(timed, steps), rounds=7)
            work, against = f"{TASKS} SQL tasks × {SAMPLES} samples", "the same calls on `Bay`"
            yield Row(f"{work}, `ToolEnv`", by_helper, against, floor, at_most=1.5)
            yield Row(f"{work}, `Gym.connect`", by_server, against, floor, at_most=3)
            yield from _growth("`ToolEnv`", steps[1], {"trainer": psutil.Process(), "helper": helper})
            yield from _growth("`Gym.connect`", steps[2], {"trainer": psutil.Process(), "server": server})


@contextmanager
def _new_process(opening: Callable[[], AbstractContextManager[T]]) -> Iterator[tuple[T, psutil.Process]]:
    earlier = set(psutil.Process().children())
    with opening() as opened:
        (process,) = set(psutil.Process().children()) - earlier
        yield opened, process


def _growth(way: str, step: Callable[[], None], processes: dict[str, psutil.Process]) -> Iterator[Row]:
    """The last tenth of the steps against the second tenth. The first fills caches and pools."""
    megabytes: dict[str, list[float]] = {name: [] for name in processes}
    files: dict[str, list[float]] = {name: [] for name in processes}
    for _ in range(2 if measure.is_smoke else STEPS):
        step()
        for name, process in processes.items():
            megabytes[name].append(process.memory_info().rss / 2**20)
            files[name].append(process.num_fds())
    for name in processes:
        for what, unit, samples in ("memory", "MB", megabytes[name]), ("open files", "files", files[name]):
            tenth = max(1, len(samples) // 10)
            work = f"{way}: the {name}'s {what} after {len(samples)} steps"
            yield Row(
                work, samples[-tenth:], f"after {2 * tenth}", samples[tenth : 2 * tenth], unit, at_most=1.1
            )


async def _step(play: Play) -> None:
    """All at once. Each sample looks at the data and submits, and every other one is right."""
    wanted = [(number, sample % 2) for number in NUMBERS for sample in range(SAMPLES)]
    answers = [(number, GOLD.format(number) if right else LOOK) for number, right in wanted]
    rewards = await asyncio.gather(*(play(number, answer) for number, answer in answers))
    expect(rewards == [right for _, right in wanted], rewards)


async def _on_bay(bay: Bay, number: int, answer: str) -> float | None:
    episode = (await bay.start_episode(f"dev/{number}", run="training", notes={"step": 1})).episode
    await bay.call(episode, "run_sql", sql=LOOK)
    return (await bay.submit(episode, answer)).reward


async def _on_gym(gym: Gym, number: int, answer: str) -> float | None:
    env = gym.tool_env(run="training", step=1)
    await env.areset(f"dev/{number}")
    await env.acall("run_sql", sql=LOOK)
    await env.acall("submit", answer=answer)
    return env.reward
