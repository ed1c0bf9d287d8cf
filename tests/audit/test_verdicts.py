import sqlite3
from contextlib import closing

from taskbay import Bay
from taskbay.episodes import database
from taskbay.episodes.verdicts import Finding, Verdict
from taskbay.runs.batches import check_task
from tests.support.toy import Toy, write_toy

FAILED = Verdict(task="toy/t0", command="audit", ok=False, findings=[Finding(check="junk", evidence="1")])


async def test_a_verdict_outlives_its_server_and_lapses_when_the_task_is_edited(tmp_path):
    async with Bay.open(write_toy(tmp_path, {}, {}), format=Toy) as bay:
        await bay.record_verdict(FAILED)
    for row, verdicts in [({}, [FAILED]), ({"secret": "43"}, []), ({"ask": "Seven times six?"}, [])]:
        async with Bay.open(write_toy(tmp_path, row, {"secret": "another task's edit"}), format=Toy) as bay:
            assert await bay.task_verdicts("t0") == verdicts
            assert await bay.unsound_tasks() == {verdict.task for verdict in verdicts}


async def test_only_a_later_pass_of_the_same_command_clears_a_failure(tmp_path):
    async with Bay.open(write_toy(tmp_path), format=Toy) as bay:
        await bay.record_verdict(FAILED)
        await bay.record_verdict(Verdict(task="toy/t0", command="audit", ok=None, reason="no engine"))
        await check_task(bay, "toy/t0")
        assert [(it.command, it.ok) for it in await bay.task_verdicts("t0")] == [
            ("check", True),
            ("audit", False),
        ]
        assert await bay.unsound_tasks() == {"toy/t0"}
        await bay.record_verdict(Verdict(task="toy/t0", command="audit", ok=True))
        assert await bay.unsound_tasks() == set()


async def test_a_check_fails_a_task_for_its_rewards_but_not_for_an_outage(tmp_path):
    async with Bay.open(write_toy(tmp_path, {"secret": ""}, {}), format=Toy) as bay:
        await check_task(bay, "toy/t0")
        (tmp_path / "outage").touch()
        await check_task(bay, "toy/t1")
        assert await bay.unsound_tasks() == {"toy/t0"}
        (verdict,) = await bay.task_verdicts("t1")
        assert verdict.ok is None and "the grader is down" in verdict.reason


async def test_a_store_from_before_verdicts_takes_them(tmp_path, home):
    with closing(sqlite3.connect(home / "store.sqlite")) as db:
        db.executescript(
            ";".join(["PRAGMA journal_mode = WAL", *database.MIGRATIONS[:4], "PRAGMA user_version = 4"])
        )
    async with Bay.open(write_toy(tmp_path), format=Toy) as bay:
        await bay.record_verdict(FAILED)
        assert await bay.task_verdicts("t0") == [FAILED]
