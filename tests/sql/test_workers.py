import asyncio
import os
import signal
import sys
from pathlib import Path

import anyio
import pytest

from taskbay.adapters.sql import pool, runner
from taskbay.model import InfraError, ToolError
from taskbay_tools import sql_worker
from tests.sql.support import ENDLESS, NUMBERS, bulk, grade, make_source, row, serving, start
from tests.support import machine
from tests.support.faults import is_running, until

ONE_LONG_CALL = "SELECT instr(hex(zeroblob(490000)), hex(zeroblob(240000)) || 'x') FROM t, t, t"
NAMES = "SELECT name FROM t"
NEVER = 3600


@pytest.fixture
def source(tmp_path):
    machine.require(Path("/proc/self/fd").exists(), "/proc, to see the workers")
    return make_source(tmp_path, [row()])


def workers(source, parent=None):
    """The children of this process that have this test's database open."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_child = int((process / "stat").read_text().rpartition(")")[2].split()[1]) == (
                parent or os.getpid()
            )
            if is_child and any(str(source) in os.readlink(link) for link in (process / "fd").iterdir()):
                found.append(int(process.name))
        except OSError:
            continue
    return found


@pytest.fixture
def kill_at(tmp_path, monkeypatch):
    """Makes workers die, as by the kernel's hand, at the jobs that hold a word. Gives a count of deaths."""
    deaths, command = tmp_path / "deaths", sql_worker.command

    def arrange(word, times=1000, cause=signal.SIGKILL):
        deaths.touch()
        wrapper = Path(__file__).with_name("mortal_worker.py")
        start = [sys.executable, "-IS", wrapper, deaths, word, str(times), str(cause.value)]
        monkeypatch.setattr(sql_worker, "command", lambda memory_mb: [*start, *command(memory_mb)[-4:]])
        own_pool = pool.Pool(1024)
        monkeypatch.setattr(runner, "shared_pool", lambda _: own_pool)
        return lambda: deaths.stat().st_size

    return arrange


@pytest.mark.parametrize("sql", [ENDLESS, ONE_LONG_CALL])
async def test_a_query_is_stopped_at_its_deadline(source, sql, monkeypatch):
    monkeypatch.setattr("taskbay.adapters.sql.runner._MAX_QUEUE_SECONDS", NEVER)
    async with serving(source, query_timeout_seconds=0.1) as hasty, serving(source) as patient:
        with pytest.raises(ToolError, match=r"^Error: timeout$"):
            await (await start(hasty)).run_sql(sql)
        assert await (await start(patient)).run_sql("SELECT 7 AS a") == "a\n7\n(1 rows)"
    assert not workers(source)


async def test_a_query_that_eats_memory_fails_alone(source):
    hog = f"{NUMBERS} SELECT hex(zeroblob(400000)) || i FROM n ORDER BY 1"
    async with serving(source, query_memory_mb=64) as adapter:
        session = await start(adapter)
        with pytest.raises(ToolError, match="out of memory"):
            await session.run_sql(hog)
        for answer in (hog, f"SELECT '{'𝄞' * 2**24}'"):
            assert (await grade(adapter, answer)).reward == 0
        assert (await grade(adapter, "SELECT name FROM t -- fine")).reward == 1


async def test_the_kernel_is_asked_to_kill_workers_before_the_server(source):
    async with serving(source) as adapter:
        await grade(adapter, "SELECT 1")
        assert {Path(f"/proc/{pid}/oom_score_adj").read_text() for pid in workers(source)} == {"1000\n"}


async def test_cancelling_a_call_stops_its_query(source):
    async with serving(source, query_timeout_seconds=NEVER) as adapter:
        session = await start(adapter)
        async with anyio.create_task_group() as group:
            group.start_soon(session.run_sql, ENDLESS)
            await until(lambda: workers(source))
            group.cancel_scope.cancel()
        await until(lambda: not workers(source))


async def test_a_call_cancelled_at_any_moment_passes_no_reply_to_the_next(source):
    async with serving(source) as adapter:
        session = await start(adapter)
        for turns in range(1, 9):
            call = asyncio.create_task(session.run_sql("SELECT 'stale'"))
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            assert "stale" not in await session.run_sql("SELECT 1")
            if turns % 2:
                await adapter.close()


async def test_a_worker_killed_while_idle_changes_no_reward(source):
    async with serving(source) as adapter:
        await grade(adapter, "SELECT 1")
        (victim,) = workers(source)
        os.kill(victim, signal.SIGKILL)
        assert (await grade(adapter, f"{NAMES} -- right")).reward == 1


@pytest.mark.parametrize(
    ("word", "times", "cause", "reward"),
    [
        ("right", 1, signal.SIGKILL, 1),
        ("right", 2 * pool._ATTEMPTS, signal.SIGKILL, 1),
        ("gold", pool._ATTEMPTS, signal.SIGKILL, 1),
        ("right", 1000, signal.SIGKILL, None),
        ("right", 1000, signal.SIGTERM, None),
        ("right", 1000, signal.SIGSEGV, 0),
        ("check|control", 1000, signal.SIGSEGV, None),
    ],
)
@pytest.mark.parametrize("in_bulk", [False, True])
async def test_workers_that_die_give_0_only_if_the_answer_is_the_cause(
    source, kill_at, word, times, cause, reward, in_bulk
):
    deaths, answer = kill_at(word, times, cause), f"{NAMES} -- right"
    async with serving(source) as adapter:
        outcome = (await bulk(adapter, [(0, answer)]))[0] if in_bulk else await grade(adapter, answer)
    assert outcome.reward == reward and deaths()


async def test_a_query_that_the_kernel_kills_for_its_memory_earns_0(source, kill_at):
    deaths = kill_at("zeroblob.* 1024 MB")
    async with serving(source) as adapter:
        outcome = await grade(adapter, f"{NUMBERS} SELECT hex(zeroblob(400000)) || i FROM n ORDER BY 1")
    assert outcome.reward == 0 and deaths()


async def test_a_starved_query_is_not_timed_out(source):
    slow = f"{NAMES} WHERE (SELECT count(*) FROM ({NUMBERS} SELECT i FROM n LIMIT 100000))"
    async with serving(source, query_timeout_seconds=0.5) as adapter:
        await grade(adapter, "SELECT 1")
        (worker,) = workers(source)
        grading = asyncio.create_task(grade(adapter, slow))
        await asyncio.sleep(0.01)
        os.kill(worker, signal.SIGSTOP)
        await asyncio.sleep(0.7)
        os.kill(worker, signal.SIGCONT)
        assert (await grading).reward == 1


async def test_a_frozen_worker_is_the_machinerys_fault_and_is_replaced(source, monkeypatch):
    async with serving(source) as adapter:
        await grade(adapter, "SELECT 1")
        (worker,) = workers(source)
        os.kill(worker, signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(InfraError, match="frozen"):
            patch.setattr(pool, "_frozen_after", lambda _: 0.1)
            await grade(adapter, f"{NAMES} -- right")
        await until(lambda: not is_running(worker))
        assert (await grade(adapter, f"{NAMES} -- right")).reward == 1


async def test_in_bulk_workers_that_stay_frozen_give_null(source, kill_at, monkeypatch):
    kill_at("right", cause=signal.SIGSTOP)
    monkeypatch.setattr(pool, "_frozen_after", lambda _: 0.5)
    async with serving(source) as adapter:
        (outcome,) = await bulk(adapter, [(0, f"{NAMES} -- right")])
    assert outcome.reward is None and "frozen" in outcome.reason


async def test_auto_submit_takes_a_last_query_that_only_the_machine_kept_from_working(source, monkeypatch):
    async with serving(source, query_timeout_seconds=0.2) as adapter:
        session = await start(adapter)
        monkeypatch.setattr("taskbay.adapters.sql.runner._MAX_QUEUE_SECONDS", -1)
        for sql in (NAMES, ENDLESS):
            with pytest.raises(ToolError, match="timeout"):
                await session.run_sql(sql)
            assert (await session.collect_unfinished()).answer == NAMES


async def test_in_bulk_a_deadly_answer_earns_0_and_is_not_run_once_for_each_other(source, kill_at):
    deaths = kill_at("deadly", cause=signal.SIGSEGV)
    async with serving(source) as adapter:
        outcomes = await bulk(adapter, [(0, f"{NAMES} -- {word}") for word in [*range(200), "deadly"]])
    assert [outcome.reward for outcome in outcomes] == [1] * 200 + [0]
    assert deaths() <= 3 * pool._ATTEMPTS


async def test_more_endless_queries_than_workers_starve_nobody(source, monkeypatch):
    monkeypatch.setattr(pool, "QUICK_LANE", 1)
    monkeypatch.setattr(pool, "SLOW_LANE", 1)
    # Another memory limit gets a pool of its own.
    async with serving(source, query_memory_mb=99, query_timeout_seconds=NEVER) as adapter:
        session = await start(adapter)
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(session.run_sql, ENDLESS)
            await until(lambda: workers(source))
            assert (await grade(adapter, "SELECT name FROM t -- quick")).reward == 1
            group.cancel_scope.cancel()


async def test_two_thousand_episodes_at_once_each_get_their_own_results(source):
    async with serving(source, query_timeout_seconds=NEVER) as adapter:
        task = next(adapter.scan())
        key = adapter.key(task)

        async def play(number):
            session = await adapter.prepare(task, key, None)
            assert await session.run_sql(f"SELECT {number} AS a") == f"a\n{number}\n(1 rows)"
            submission = await session.collect(f"SELECT name FROM t WHERE {number} % 2")
            return (await adapter.grade(task, key, submission, None)).reward

        assert await asyncio.gather(*map(play, range(2000))) == [number % 2 for number in range(2000)]
        await until(lambda: len(workers(source)) <= pool.QUICK_LANE + pool.SLOW_LANE)


async def test_a_busy_worker_dies_with_a_killed_server(source):
    job = ("preview", str(source / "dev_databases/shop/shop.sqlite"), 0, NEVER, ENDLESS, 1, 1, 1000)
    script = (
        "import subprocess; from taskbay_tools import child, sql_worker as w; "
        f"subprocess.run(w.command(99), input=child.frame([{job!r}]))"
    )
    async with await anyio.open_process([sys.executable, "-c", script]) as server:
        try:
            (worker,) = await until(lambda: workers(source, server.pid))
        finally:
            server.kill()
    await until(lambda: not is_running(worker))
