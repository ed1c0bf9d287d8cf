"""Full disks, and values that are hard to store."""

import sqlite3
from contextlib import closing

import anyio
import httpx2
import pytest
from mcp import Client

from taskbay import Bay
from taskbay.episodes import database
from taskbay.model import InfraError, InputError, Scored, ToolError
from taskbay.surfaces.operator import operator_server
from tests.support.faults import fill, folders, small_disk, until
from tests.support.servers import ask, http_client, http_server, refused
from tests.support.toy import Toy, times_graded, write_toy

SYSTEM = {"systems": {"crm": ["find"]}}


@pytest.fixture
def small_home(home):
    with small_disk(home, 16):
        yield home


async def test_on_a_full_disk_a_reward_waits_until_it_is_stored(tmp_path, small_home):
    source, rewards = write_toy(tmp_path), []
    with http_server(source) as server:

        def health():
            return httpx2.get(server.url.replace("/mcp", "/healthz"), trust_env=False)

        async def submit():
            await client.call_tool("submit", {"episode": episode, "answer": "42" + " " * 100_000})
            rewards.append((await ask(client, "get_episode", episode=episode, wait_seconds=40))["reward"])

        async with http_client(server.url, server.token) as client, anyio.create_task_group() as group:
            episode = (await ask(client, "start_episode", task="t0"))["episode"]
            await ask(client, "list_episodes")
            ballast = fill(small_home / "ballast")
            group.start_soon(submit)
            await until(lambda: health().status_code == 503)
            assert ("disk is full" in health().text, str(small_home) in health().text) == (True, False)
            assert "disk is full" in await refused(client, "start_episode", task="t0")
            assert (await ask(client, "get_episode", episode=episode))["reward"] is None
            ballast.unlink()
        assert (rewards, health().json()) == ([1], {"status": "ok"})
        server.kill()
    async with Bay.open(source) as bay:
        assert ((await bay.get_episode(episode)).reward, times_graded(source)) == (1, 1)


async def test_a_caller_is_told_why_it_waits_and_work_goes_on(tmp_path, small_home, monkeypatch):
    monkeypatch.setattr("taskbay.episodes.episode._STORE_RECOVERY_SECONDS", 0.05)
    monkeypatch.setattr(database, "_MOST_PENDING", 3)
    async with Bay.open(write_toy(tmp_path, SYSTEM)) as bay:
        episode = (await bay.start_episode("t0")).episode
        await bay.list_episodes()
        ballast = fill(small_home / "ballast")
        for _ in range(10):
            await bay.call(episode, "find", text="x" * 20_000)
        with pytest.raises(InfraError, match=r"disk is full.*kept in memory"):
            await bay.submit(episode, "42")
        ballast.unlink()
        await until(lambda: not bay.episodes.store.database.write_error)
        view = await bay.get_episode(episode, 60)
        assert (view.reward, len(view.steps), "not recorded" in view.steps[9].result) == (1, 11, True)


@pytest.mark.parametrize(("answer", "holds", "reward"), [(41, False, 0), (42, True, 1)])
async def test_an_agent_that_fills_the_stores_disk_is_scored_and_frees_it(
    tmp_path, small_home, folder_image, answer, holds, reward
):
    async with Bay.open(write_toy(tmp_path, {"image": folder_image, "holds": holds}), sandbox="local") as bay:
        episode = (await bay.start_episode("t0")).episode
        command = f"echo {answer} > answer.txt; head -c 20000000 /dev/zero > ballast"
        assert "No space left" in await bay.call(episode, "bash", command=command)
        with pytest.raises(ToolError, match="Error writing"):
            await bay.call(episode, "write_file", path="answer.txt", content="x" * 100_000)
        assert (await bay.submit(episode)).reward == reward
        assert folders(small_home) == set()
        assert (await bay.solve("t0")).reward == 1


async def test_a_sandbox_that_finds_no_room_is_unscored_and_leaves_nothing(tmp_path, home, folder_image):
    (tmp_path / "image" / "large").write_bytes(bytes(2**21))
    (home / "sandboxes").mkdir()
    with small_disk(home / "sandboxes", 1):
        async with Bay.open(write_toy(tmp_path, {"image": folder_image}), sandbox="local") as bay:
            view = await bay.start_episode("t0")
        assert (view.status, "No space left" in view.reason, folders(home)) == ("unscored", True, set())


@pytest.mark.parametrize("size", [4000, 40_000], ids=["small", "large"])
async def test_an_edit_that_finds_no_room_leaves_the_file_as_it_was(tmp_path, home, folder_image, size):
    (home / "sandboxes").mkdir()
    text = "start\n" + "é" * 10 + "x" * size
    with small_disk(home / "sandboxes", 1):
        async with Bay.open(write_toy(tmp_path, {"image": folder_image}), sandbox="local") as bay:
            episode = (await bay.start_episode("t0")).episode
            await bay.call(episode, "write_file", path="file", content=text)
            (file,) = home.glob("sandboxes/**/file")
            before = set(file.parent.iterdir())
            fill(home / "sandboxes" / "filler")
            with pytest.raises(ToolError, match="Error writing file: No space left"):
                await bay.call(episode, "edit", path="file", old_str="start", new_str="longer" * 2000)
            assert (file.read_text(), set(file.parent.iterdir())) == (text, before)


async def test_no_argument_keeps_a_reward_from_the_operator(tmp_path, folder_image):
    deep = []
    for _ in range(5000):
        deep = [deep]
    async with (
        Bay.open(write_toy(tmp_path, {"image": folder_image}), sandbox="local") as bay,
        Client(operator_server(bay)) as client,
    ):
        episode = (await bay.start_episode("t0")).episode
        for value in (deep, "\ud800", {"\ud800": float("nan")}, [0] * 200_000, b"bytes"):
            with pytest.raises(ToolError):
                await bay.call(episode, "read_file", path=value)
        with pytest.raises(ToolError, match="no tool"):
            await bay.call(episode, "\ud800" * 100_000)
        await bay.submit(episode, "\ud800\0")
        told = await ask(client, "get_episode", episode=episode)
        assert (told["reward"], len(told["steps"])) == (0, 7)


async def test_a_reward_is_kept_whatever_its_details_hold(tmp_path, monkeypatch):
    async def grade(*_):
        outcome = Scored(reward=0.5, reason="test_\udcff failed", info={"\udcff": float("inf")})
        return outcome.model_copy(update={"files": {"log": object()}})

    monkeypatch.setattr(Toy, "grade", grade)
    async with Bay.open(write_toy(tmp_path)) as bay, Client(operator_server(bay)) as client:
        told = await ask(client, "grade", task="t0", answer="")
        info = {"raw_reward": 0.5, "?": "Infinity"}
        assert (told["reward"], told["reason"], told["info"]) == (0.5, "test_? failed", info)
        assert (await ask(client, "get_episode", episode=told["episode"]))["reward"] == 0.5


async def test_one_bad_write_stalls_no_other(tmp_path):
    async with Bay.open(write_toy(tmp_path)) as bay:
        episode = (await bay.start_episode("t0")).episode
        bay.episodes.store.database.write_soon(("UPDATE nothing SET x = ?", (1,)))
        await bay.annotate_episode(episode, {"loss": float("nan")})
        assert (await bay.submit(episode, "42")).reward == 1
        assert (await bay.get_episode(episode)).notes == {"loss": "NaN"}
        for labels in ({"sample": 2**64}, {"run": "\ud800"}):
            with pytest.raises(InputError, match=next(iter(labels))):
                await bay.grade("t0", "42", **labels)


async def test_past_its_share_of_the_store_an_episode_goes_on_unrecorded(tmp_path, monkeypatch):
    monkeypatch.setattr("taskbay.episodes.calls.MAX_RECORDED_BYTES", 3000)
    async with Bay.open(write_toy(tmp_path, SYSTEM)) as bay:
        episode = (await bay.start_episode("t0")).episode
        for _ in range(3):
            assert "x" * 1000 in await bay.call(episode, "find", text="x" * 1000)
        assert (await bay.submit(episode, "42")).reward == 1
        steps = (await bay.get_episode(episode)).steps
        assert ["not recorded" in step.result for step in steps] == [False, False, True, True]


async def test_ending_a_task_of_several_steps_needs_no_caller_to_wait(tmp_path):
    async with Bay.open(write_toy(tmp_path, {"then": ["Second", "Third"]})) as bay:
        episode = (await bay.start_episode("t0")).episode
        await bay.submit(episode, "a", wait_seconds=0)
        await bay.end_episode(episode, wait_seconds=0)
        assert (await bay.get_episode(episode, 60)).status == "abandoned"


async def test_a_score_cannot_be_written_over_and_an_older_store_is_migrated(tmp_path, home):
    with closing(sqlite3.connect(home / "store.sqlite")) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; {database.MIGRATIONS[0]}; PRAGMA user_version = 1")
    async with Bay.open(write_toy(tmp_path)) as bay:
        episode = (await bay.grade("t0", "42")).episode
        await bay.episodes.store.database.write(("UPDATE episodes SET status = 'grading', reward = 0", ()))
        assert (await bay.regrade(episode)).reward == 1
