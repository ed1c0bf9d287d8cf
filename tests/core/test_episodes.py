import sqlite3
from contextlib import closing

import anyio
import pytest

from taskbay import Bay
from taskbay.model import BusyError, InputError, NotFoundError, ToolError
from tests.support.leaks import assert_no_leak
from tests.support.toy import times_graded, write_toy

SYSTEM = {"systems": {"crm": ["find"]}}


async def test_an_episode_is_stored_with_its_steps_submission_and_outcome(tmp_path, image):
    source = write_toy(tmp_path, {"image": image})
    async with Bay.open(source, sandbox="local") as bay:
        episode = (await bay.start_episode("t0")).episode
        await bay.call(episode, "bash", command="echo 42 > answer.txt")
        with pytest.raises(ToolError):
            await bay.call(episode, "read_file", path="nothing")
        await bay.submit(episode, "done")
    async with Bay.open(source) as bay:
        stored = await bay.get_episode(episode)
        assert (stored.status, stored.reward, stored.answer, stored.step_count) == ("scored", 1, "done", 3)
        assert [(step.tool, step.is_error) for step in stored.steps] == [
            ("bash", False),
            ("read_file", True),
            ("submit", False),
        ]
        assert stored.files == ["answer.txt", "verdict.txt"]
        assert await bay.read_episode_file(episode, "answer.txt") == b"42\n"
        with pytest.raises(NotFoundError):
            await bay.read_episode_file(episode, "private/log")


async def test_submit_is_graded_once_however_often_it_is_called(tmp_path):
    source, rewards = write_toy(tmp_path), []
    async with Bay.open(source) as bay:
        episode = (await bay.start_episode("t0")).episode

        async def submit(answer):
            rewards.append((await bay.submit(episode, answer)).reward)

        async with anyio.create_task_group() as group:
            for answer in ("wrong", "42", "42"):
                group.start_soon(submit, answer)
        await submit("42")
        assert (await bay.regrade(episode)).reward == 0
    assert (rewards, times_graded(source)) == ([0] * 4, 2)  # The answer, and the reference as its control.


async def test_a_caller_that_gives_up_loses_nothing(tmp_path):
    (hold := tmp_path / "hold").touch()
    async with Bay.open(write_toy(tmp_path)) as bay:
        episode = (await bay.start_episode("t0")).episode
        with anyio.move_on_after(0.05):
            await bay.submit(episode, "42")
        assert (await bay.submit(episode, "other", wait_seconds=0)).status == "grading"
        hold.unlink()
        assert (await bay.get_episode(episode, 60)).reward == 1


async def test_a_text_task_needs_an_answer_and_goes_on_without_one(tmp_path):
    async with Bay.open(write_toy(tmp_path)) as bay:
        episode = (await bay.start_episode("t0")).episode
        with pytest.raises(ToolError, match="answer"):
            await bay.submit(episode)
        assert (await bay.submit(episode, "\ud800")).reward == 0


@pytest.mark.parametrize(("auto_submit", "reward"), [(False, 0), (True, 1)])
async def test_a_step_limit_ends_the_episode(tmp_path, image, auto_submit, reward):
    async with Bay.open(write_toy(tmp_path, {"image": image}), sandbox="local") as bay:
        episode = (await bay.start_episode("t0", max_steps=1, auto_submit=auto_submit)).episode
        await bay.call(episode, "write_file", path="answer.txt", content="42")
        with pytest.raises(ToolError, match="limit of 1 steps"):
            await bay.call(episode, "write_file", path="answer.txt", content="spoilt")
        view = await bay.submit(episode)
        assert (view.status, view.reward) == ("scored", reward)
        assert "limit of 1 steps" in view.reason


async def test_the_last_step_can_still_be_submitted(tmp_path):
    async with Bay.open(write_toy(tmp_path, SYSTEM)) as bay:
        episode = (await bay.start_episode("t0", max_steps=1)).episode
        await bay.call(episode, "find")
        assert (await bay.submit(episode, "42")).reward == 1


async def test_a_time_limit_stops_a_running_command_and_scores_0(tmp_path, image):
    async with Bay.open(write_toy(tmp_path, {"image": image}), sandbox="local") as bay:
        episode = (await bay.start_episode("t0", timeout_minutes=0.01)).episode
        with pytest.raises(ToolError, match=r"episode (ended|is over)"):
            await bay.call(episode, "bash", command="sleep 600")
        view = await bay.get_episode(episode, 60)
        assert (view.reward, "time limit" in view.reason) == (0, True)


async def test_a_limit_of_0_is_none_and_stays_0(tmp_path):
    row = {**SYSTEM, "limits": {"timeout_minutes": 0.0001, "max_steps": 1}}
    async with Bay.open(write_toy(tmp_path, row)) as bay:
        episode = (await bay.start_episode("t0", max_steps=0, timeout_minutes=0)).episode
        await anyio.sleep(0.05)
        for _ in range(3):
            await bay.call(episode, "find")
        await bay.submit(episode, "42")
        stored = await bay.get_episode(episode)
        assert (stored.reward, stored.limits.timeout_minutes, stored.limits.max_steps) == (1, 0, 0)


async def test_an_idle_episode_expires(tmp_path):
    async with Bay.open(write_toy(tmp_path), idle_minutes=0.002) as bay:
        view = await bay.get_episode((await bay.start_episode("t0")).episode, 60)
        assert (view.status, view.reward) == ("abandoned", None)


async def test_an_outage_is_unscored_and_can_be_graded_again_by_another_server(tmp_path):
    source = write_toy(tmp_path)
    (outage := tmp_path / "outage").touch()
    async with Bay.open(source) as bay:
        view = await bay.grade("t0", "42")
        assert (view.status, view.reward, view.reason) == ("unscored", None, "the grader is down")
        assert (await bay.regrade(view.episode)).status == "unscored"
    outage.unlink()
    async with Bay.open(source) as bay:
        again = await bay.regrade(view.episode)
        assert (again.status, again.reward, again.reason) == ("scored", 1, None)


async def test_a_regrade_refuses_a_ref_that_now_names_another_task(tmp_path):
    (tmp_path / "outage").touch()
    async with Bay.open(write_toy(tmp_path)) as bay:
        view = await bay.grade("t0", "42")
        write_toy(tmp_path, {"ask": "Something else"})
        with pytest.raises(InputError, match="no longer the task"):
            await bay.regrade(view.episode)


@pytest.mark.parametrize("row", [{"unrunnable": "needs a GPU"}, {"image": "/no/such/image"}])
async def test_a_task_that_cannot_start_is_unscored(tmp_path, row):
    async with Bay.open(write_toy(tmp_path, row), sandbox="local") as bay:
        view = await bay.start_episode("t0")
        assert (view.status, view.reward) == ("unscored", None)
        assert next(iter(row.values())) in view.reason


async def test_a_crash_is_unscored_and_quotes_no_secret(tmp_path, caplog):
    (tmp_path / "crash").touch()
    async with Bay.open(write_toy(tmp_path, {"secret": "MARKER"})) as bay:
        view = await bay.grade("t0", "42")
    assert (view.status, "KeyError" in view.reason) == ("unscored", True)
    assert "MARKER" not in view.reason + caplog.text


async def test_a_reference_solution_leaves_no_secret_in_its_episode(tmp_path, image):
    rows = [{"secret": "MARKER"}, {"secret": "MARKER", "image": image}]
    async with Bay.open(write_toy(tmp_path, *rows), sandbox="local") as bay:
        assert [(await bay.solve(ref)).reward for ref in ("t0", "t1")] == [1, 1]
        await assert_no_leak(bay, "MARKER")


async def test_the_leak_walk_notices_a_leak(tmp_path, image):
    async with Bay.open(write_toy(tmp_path, {"image": image}), sandbox="local") as bay:
        with pytest.raises(BaseExceptionGroup) as caught:
            await assert_no_leak(bay, "two")
    assert caught.group_contains(AssertionError, match="leaks")


async def test_a_task_of_several_steps_gives_each_prompt_before_it_moves_on(tmp_path):
    async with Bay.open(write_toy(tmp_path, {"then": ["Second", "Third"]})) as bay:
        episode = (await bay.start_episode("t0")).episode
        with anyio.move_on_after(0):  # The caller drops before it has seen the next prompt.
            await bay.submit(episode, "a")
        await bay.get_episode(episode, 60)
        assert (await bay.submit(episode, "a")).prompt == "Second"
        assert (await bay.call(episode, "submit", answer="b")).endswith("Third")
        assert (await bay.submit(episode, "42")).reward == 1
        assert [(await play("t0")).reward for play in (bay.solve, bay.do_nothing)] == [1, 0]


async def test_starts_queue_in_order_and_a_full_queue_refuses(tmp_path, image):
    source = write_toy(tmp_path, {"image": image}, {})
    async with Bay.open(source, sandbox="local", max_sandboxes=1, max_queued=3) as bay:
        first = await bay.start_episode("t0")
        dropped, second, third = [(await bay.start_episode("t0", wait_seconds=0)).episode for _ in range(3)]
        with pytest.raises(BusyError, match="Retry in"):
            await bay.start_episode("t0")
        assert (await bay.start_episode("t1")).status == "running"
        assert (await bay.end_episode(dropped)).status == "abandoned"
        await bay.end_episode(first.episode)
        assert (await bay.get_episode(second, 60)).status == "running"
        waiting = await bay.get_episode(third)
        assert (waiting.status, "queued" in waiting.reason) == ("starting", True)


async def test_a_stored_submission_outlives_its_server_with_the_sandbox_it_holds(tmp_path, image):
    source = write_toy(tmp_path, {"image": image, "holds": True})
    (hold := tmp_path / "hold").touch()
    with anyio.CancelScope() as server:
        async with Bay.open(source, sandbox="local") as bay:
            episode, unsubmitted = [(await bay.start_episode("t0")).episode for _ in range(2)]
            await bay.call(episode, "write_file", path="answer.txt", content="42")
            await bay.submit(episode, wait_seconds=0)
            while not (await bay.list_episodes(status="grading")).total:
                await anyio.sleep(0.01)
            server.cancel()
    hold.unlink()
    async with Bay.open(source, sandbox="local") as bay:
        assert (await bay.get_episode(episode, 60)).reward == 1
        assert (await bay.get_episode(unsubmitted)).status == "abandoned"
    assert times_graded(source) == 1


async def test_two_servers_share_a_store_and_leave_each_other_alone(tmp_path, image):
    source = write_toy(tmp_path, {"image": image})
    async with Bay.open(source, sandbox="local") as first:
        episode = (await first.start_episode("t0")).episode
        await first.list_episodes()
        async with Bay.open(source, sandbox="local") as second:
            await second.start_episode("t0")
            with pytest.raises(ToolError, match="another running server"):
                await second.call(episode, "bash", command="true")
        await first.call(episode, "write_file", path="answer.txt", content="42")
        assert (await first.submit(episode)).reward == 1
        assert (await first.list_episodes(task="t0")).total == 2


async def test_a_store_of_a_newer_version_is_refused_untouched(tmp_path, home):
    with closing(sqlite3.connect(home / "store.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    before = (home / "store.sqlite").read_bytes()
    with pytest.raises(InputError, match="newer taskbay"):
        async with Bay.open(write_toy(tmp_path)):
            pass
    assert (home / "store.sqlite").read_bytes() == before


async def test_the_callers_own_exception_comes_out_unwrapped(tmp_path):
    with pytest.raises(ZeroDivisionError):
        async with Bay.open(write_toy(tmp_path)) as bay:
            await bay.start_episode("t0")
            raise ZeroDivisionError
