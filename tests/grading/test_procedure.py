"""The table, through a toy format whose grader follows a script."""

import sqlite3
from contextlib import closing

import anyio
import pytest

from taskbay import Bay
from taskbay.adapters.base import Adapter, NoSolutionError
from taskbay.grading.faults import TABLE, Fault, GradingError
from taskbay.model import InfraError, Scored, Unscored
from tests.support import machine
from tests.support.toy import Toy, write_toy

RIGHT, UNTOUCHED = "42", None
CRASH = GradingError("the tests crashed")
HANG = GradingError("the tests hung", Fault.TIMED_OUT)
STARVED = GradingError("the tests were slow", Fault.STARVED, usable_seconds=10)
OUTAGE = InfraError("the engine is down")


def passing(seconds=1):
    return Scored(reward=1, info={"test_seconds": seconds})


def scripted(script, *, has_reference=True):
    """`script` gives each answer's results in turn, and then the last one again."""

    class Scripted(Toy):
        graded = []

        async def grade(self, task, key, submission, lease):
            results = script[submission.answer]
            result = results[min(self.graded.count(submission.answer), len(results) - 1)]
            self.graded.append(submission.answer)
            await anyio.sleep(0.01)
            if isinstance(result, BaseException):
                raise result
            return Scored(reward=result) if isinstance(result, int) else result

    if not has_reference:
        Scripted.solve = Adapter.solve
    return Scripted


async def grade(tmp_path, adapter, *answers, **options):
    source = tmp_path / "toy" if (tmp_path / "toy").exists() else write_toy(tmp_path)
    async with Bay.open(source, format=adapter, options=options) as bay:
        return [await bay.grade("t0", answer) for answer in answers]


@pytest.mark.parametrize(
    ("mine", "reference", "reward", "runs"),
    [
        ([1], [0], 1, 1),
        ([0], [1], 0, 1),
        ([0], [0], None, 1),
        ([0], [CRASH], None, 1),
        ([0], [OUTAGE, 1], 0, 1),
        ([OUTAGE, OUTAGE, 1], [1], 1, 3),
        ([OUTAGE, 0], [1], 0, 2),
        ([OUTAGE], [1], None, 3),
        ([CRASH, 1], [1], 1, 2),
        ([CRASH], [1], 0, 2),
        ([CRASH], [CRASH], None, 2),
        ([HANG], [1], 0, 1),
        ([HANG], [HANG], None, 1),
        ([STARVED, 1], [1], 1, 2),
        ([STARVED], [passing(5)], 0, 2),
        ([STARVED], [passing(6)], None, 2),
        ([Unscored(reason="no judge")], [1], None, 1),
    ],
)
async def test_with_a_reference(tmp_path, mine, reference, reward, runs):
    adapter = scripted({"mine": mine, RIGHT: reference})
    (view,) = await grade(tmp_path, adapter, "mine")
    assert (view.reward, adapter.graded.count("mine")) == (reward, runs), view.reason
    assert reward is not None or view.reason


@pytest.mark.parametrize(
    ("mine", "untouched", "reward"),
    [
        (0, CRASH, 0),
        (CRASH, 0, 0),
        (CRASH, CRASH, None),
        (HANG, 0, 0),
        (HANG, HANG, None),
        (STARVED, 0, None),
    ],
)
async def test_with_no_reference(tmp_path, mine, untouched, reward):
    adapter = scripted({"mine": [mine], UNTOUCHED: [untouched]}, has_reference=False)
    assert [view.reward for view in await grade(tmp_path, adapter, "mine")] == [reward]


async def test_a_task_without_a_solution_among_others_keeps_its_0(tmp_path):
    class Unsolved(Toy):
        async def solve(self, task, key, player):
            raise NoSolutionError("none is published")

    assert [view.reward for view in await grade(tmp_path, Unsolved, "41", "41")] == [0, 0]


async def test_a_control_is_run_once_for_a_group_and_for_later_servers_until_the_gold_changes(tmp_path):
    adapter = scripted({"mine": [0], RIGHT: [1], "43": [0]})
    async with Bay.open(write_toy(tmp_path), format=adapter) as bay, anyio.create_task_group() as group:
        for _ in range(8):
            group.start_soon(bay.grade, "t0", "mine")
    assert [view.reward for view in await grade(tmp_path, adapter, "mine")] == [0]
    assert adapter.graded.count(RIGHT) == 1
    write_toy(tmp_path, {"secret": "43"})
    assert [view.reward for view in await grade(tmp_path, adapter, "mine")] == [None]


async def test_check_fills_the_control_ahead_of_time(tmp_path):
    adapter = scripted({"mine": [0], RIGHT: [1]})
    async with Bay.open(write_toy(tmp_path), format=adapter) as bay:
        await bay.solve("t0")
    assert [view.reward for view in await grade(tmp_path, adapter, "mine")] == [0]
    assert adapter.graded == [RIGHT, "mine"]


async def test_a_remembered_control_does_not_vouch_for_a_run_with_no_verdict(tmp_path):
    adapter = scripted({"wrong": [0], "mine": [CRASH], RIGHT: [1, CRASH]})
    assert [view.reward for view in await grade(tmp_path, adapter, "wrong", "mine")] == [0, None]


async def test_a_failed_reference_is_shared_by_its_group_and_tried_again_by_regrade(tmp_path):
    adapter = scripted({"mine": [0], RIGHT: [0, 1]})
    views = await grade(tmp_path, adapter, "mine", "mine")
    assert [(view.reward, view.info["raw_reward"]) for view in views] == [(None, 0), (None, 0)]
    async with Bay.open(tmp_path / "toy", format=adapter) as bay:
        assert (await bay.regrade(views[0].episode)).reward == 0


async def test_a_limit_is_no_0_on_a_task_that_nobody_can_pass(tmp_path):
    for reference, reward in [(0, None), (1, 0)]:
        source = write_toy(tmp_path, {"secret": str(reference)})
        async with Bay.open(source, format=scripted({str(reference): [reference]})) as bay:
            episode = (await bay.start_episode("t0")).episode
            assert (await bay.expire_episode(episode, "it gave up")).reward == reward


async def test_without_controls_the_raw_verdict_stands_but_an_outage_is_still_null(tmp_path):
    adapter = scripted({"wrong": [0], "hangs": [HANG], "unlucky": [OUTAGE], RIGHT: [0]})
    views = await grade(tmp_path, adapter, "wrong", "hangs", "unlucky", controls=False)
    assert [(view.reward, view.info["raw_reward"]) for view in views] == [(0, 0), (0, 0), (None, None)]
    assert RIGHT not in adapter.graded


@pytest.mark.parametrize("returned", [1.0, None, "1", {"reward": 1}])
async def test_a_plug_in_that_returns_no_outcome_is_named(tmp_path, returned):
    first, second = await grade(tmp_path, scripted({"odd": [returned], "mine": [1]}), "odd", "mine")
    assert (first.status, second.reward) == ("unscored", 1)
    assert "toy adapter (Scripted)" in first.reason and "`grade`" in first.reason


@pytest.mark.parametrize("verb", ["prepare", "collect"])
async def test_so_is_one_that_returns_no_session_or_submission(tmp_path, monkeypatch, verb):
    async def nothing(*_):
        return None

    monkeypatch.setattr(f"tests.support.toy.Toy{'Session' if verb == 'collect' else ''}.{verb}", nothing)
    async with Bay.open(write_toy(tmp_path), format=Toy) as bay:
        view = await bay.submit((await bay.start_episode("t0")).episode, "42")
    assert view.status == "unscored" and f"gave NoneType from `{verb}`" in view.reason


@pytest.mark.parametrize("error", [KeyError("the gold"), SystemExit("the gold")])
async def test_an_internal_errors_message_is_kept_privately(tmp_path, home, caplog, error):
    (view,) = await grade(tmp_path, scripted({"mine": [error]}), "mine")
    with closing(sqlite3.connect(home / "store.sqlite")) as db:
        ((name, data),) = db.execute("SELECT name, data FROM files")
    assert (view.status, name, b"the gold" in data) == ("unscored", "private/error.txt", True)
    assert "the gold" not in view.model_dump_json() + caplog.text


@pytest.mark.parametrize("verb", ["submit", "grade", "end_episode"])
async def test_work_is_stored_before_anyone_is_told_that_it_is_being_graded(tmp_path, home, verb):
    source = write_toy(tmp_path)
    (tmp_path / "hold").touch()
    async with Bay.open(source, format=Toy) as bay:
        episode = (await bay.start_episode("t0", auto_submit=True)).episode
        arguments = {"submit": (episode, "42"), "grade": ("t0", "42"), "end_episode": (episode,)}[verb]
        view = await getattr(bay, verb)(*arguments, wait_seconds=0)
        with closing(sqlite3.connect(home / "store.sqlite")) as db:
            stored = db.execute("SELECT episode FROM episodes WHERE submission IS NOT NULL").fetchall()
        (tmp_path / "hold").unlink()
    assert (view.status, view.reason, stored) == ("grading", None, [(view.episode,)])


def test_the_docs_show_the_table():
    text = (machine.ROOT / "docs" / "debug.md").read_text()
    assert set(TABLE) == set(Fault)
    for fault, rule in TABLE.items():
        assert f"| `{fault.name}` | {fault.value} | {rule.retries} | {rule.zero_needs.value} |" in text
