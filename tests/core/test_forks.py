"""`fork_episode`, on the toy format and the local sandbox."""

import anyio
import pytest
from mcp import Client

from taskbay import Bay
from taskbay.adapters.base import Session
from taskbay.episodes import episode as episode_module
from taskbay.model import BusyError, InfraError, InputError, ToolError
from taskbay.sandboxes.local import LocalProvider, LocalSandbox
from taskbay.surfaces.agent import agent_server
from taskbay.surfaces.operator import operator_server
from tests.support.toy import Toy, ToySession, write_toy


@pytest.fixture(autouse=True)
def _opt_in(monkeypatch):
    monkeypatch.setattr(ToySession, "can_fork", True)


@pytest.fixture
def serve(tmp_path, image):
    return lambda **settings: Bay.open(write_toy(tmp_path, {"image": image}, {}), sandbox="local", **settings)


async def forks_of(bay, episode, count=1):
    return [fork.episode for fork in (await bay.fork_episode(episode, count)).episodes]


async def until_exists(bay, episode, name):
    while not await anyio.Path(bay.episodes.live[episode]._session.sandbox.workdir, name).exists():
        await anyio.sleep(0.01)


async def test_over_mcp_each_fork_is_as_get_episode_gives_it_and_is_graded_alone(serve):
    async with serve() as bay, Client(operator_server(bay)) as client:
        parent = (await bay.start_episode("t0", run="a run", sample=0)).episode
        await bay.call(parent, "bash", command="printf 4 > answer.txt")
        result = await client.call_tool("fork_episode", {"episode": parent, "count": 2})
        forks = result.structured_content["episodes"]
        for fork in forks:
            told = await client.call_tool("get_episode", {"episode": fork["episode"]})
            assert fork == told.structured_content
            assert (fork["status"], fork["parent"], fork["step_count"]) == ("running", parent, 1)
        right, wrong = (fork["episode"] for fork in forks)
        async with Client(agent_server(bay, right)) as agent:
            assert "fork_episode" not in [tool.name for tool in (await agent.list_tools()).tools]
            assert (await agent.call_tool("fork_episode", {"episode": right, "count": 1})).is_error
        await bay.call(wrong, "bash", command="printf 1 >> answer.txt")
        assert (await bay.submit(parent)).reward == 0
        await bay.call(right, "bash", command="printf 2 >> answer.txt")
        assert [(await bay.submit(each)).reward for each in (right, wrong)] == [1, 0]
        assert [each.episode for each in (await bay.list_episodes(run="a run")).episodes] == [parent]
    async with serve() as bay:
        stored = await bay.get_episode(wrong)
    assert stored.parent == parent
    commands = [step.arguments.get("command") for step in stored.steps]
    assert commands == ["printf 4 > answer.txt", "printf 1 >> answer.txt", None]


async def test_where_agents_have_an_endpoint_each_fork_has_its_own_way_in(serve):
    def access(context, episode):
        return {"agent_url": "/agent", "agent_token": f"for {episode}"}

    async with serve() as bay, Client(operator_server(bay, access)) as client:
        parent = (await bay.start_episode("t1")).episode
        result = await client.call_tool("fork_episode", {"episode": parent, "count": 2})
    first, second = result.structured_content["episodes"]
    for fork in (first, second):
        assert (fork["agent_url"], fork["agent_token"]) == ("/agent", f"for {fork['episode']}")


async def test_many_forks_of_a_long_history_are_all_named(tmp_path):
    source = write_toy(tmp_path, {"ask": "Why? " * 2000})
    async with Bay.open(source) as bay, Client(operator_server(bay)) as client:
        parent = (await bay.start_episode("t0")).episode
        with pytest.raises(ToolError):
            await bay.call(parent, "bash", command="true")
        result = await client.call_tool("fork_episode", {"episode": parent, "count": 64})
    forks = result.structured_content["episodes"]
    assert len({fork["episode"] for fork in forks}) == 64
    assert {(fork["step_count"], fork["next_offset"]) for fork in forks} == {(1, 0)}


async def test_ten_deep_with_the_steps_used_so_far(serve):
    async with serve(max_sandboxes=2) as bay:
        episode = (await bay.start_episode("t0", max_steps=11)).episode
        for depth in range(10):
            await bay.call(episode, "bash", command=f"printf {depth} >> trail")
            [fork] = await forks_of(bay, episode)
            await bay.end_episode(episode)
            episode = fork
        assert await bay.call(episode, "bash", command="cat trail") == "0123456789"
        with pytest.raises(ToolError, match="limit of 11 steps"):
            await bay.call(episode, "bash", command="true")
        assert await bay.provider.list_handles() == set()


async def test_a_fork_has_only_the_time_that_its_parent_had_left(serve):
    async with serve() as bay:
        parent = await bay.start_episode("t1", timeout_minutes=0.05)
        await anyio.sleep(1)
        [fork] = await forks_of(bay, parent.episode)
        ended = [await bay.view_episode(each, None) for each in (parent.episode, fork)]
    assert "time limit" in ended[1].reason
    assert ended[1].ended - ended[1].started < 3


async def test_a_running_call_is_waited_for_and_a_later_one_is_left_out(serve):
    async with serve() as bay, anyio.create_task_group() as group:
        parent = (await bay.start_episode("t0")).episode
        group.start_soon(lambda: bay.call(parent, "bash", command="touch a; sleep 0.5; touch b"))
        await until_exists(bay, parent, "a")
        [fork] = (await bay.fork_episode(parent, 1, wait_seconds=0)).episodes
        group.start_soon(lambda: bay.call(parent, "bash", command="echo 42 > answer.txt"))
        await anyio.lowlevel.checkpoint()
        assert (await bay.submit(parent)).reward == 1
        assert await bay.call(fork.episode, "bash", command="ls") == "a\nb\nnotes.txt\n"
        assert [step.number for step in (await bay.get_episode(fork.episode)).steps] == [1, 2]


async def test_a_call_that_goes_on_makes_the_fork_fail_and_the_parent_is_unharmed(serve, monkeypatch):
    monkeypatch.setattr(episode_module, "_FORK_WAIT_SECONDS", 0.05)
    async with serve() as bay, anyio.create_task_group() as group:
        parent = (await bay.start_episode("t0")).episode
        waiting = "touch a; until [ -e b ]; do sleep 0.05; done"
        group.start_soon(lambda: bay.call(parent, "bash", command=waiting))
        await until_exists(bay, parent, "a")
        with pytest.raises(BusyError, match="still running"):
            await bay.fork_episode(parent, 1)
        await bay.call(parent, "bash", command="touch b; echo 42 > answer.txt")
        assert (await bay.submit(parent)).reward == 1


async def test_too_few_slots_refuse_at_once_and_make_no_fork(serve):
    async with serve(max_sandboxes=3) as bay:
        parent = (await bay.start_episode("t0")).episode
        with pytest.raises(BusyError, match="2 of 3 are free"):
            await bay.fork_episode(parent, 3)
        assert (await bay.list_episodes()).total == 1
        await forks_of(bay, parent, 2)
        assert bay.load().sandboxes == 3


async def test_a_failed_copy_leaves_nothing(serve, monkeypatch):
    copy_files, copies = LocalSandbox.copy_files, []

    def fail_second(self, fork):
        copies.append(fork)
        if len(copies) == 2:
            raise OSError("no room")
        copy_files(self, fork)

    monkeypatch.setattr(LocalSandbox, "copy_files", fail_second)
    async with serve() as bay:
        parent = (await bay.start_episode("t0")).episode
        with pytest.raises(InfraError, match=r"could not be forked.*no room"):
            await bay.fork_episode(parent, 3)
        assert (len(await bay.provider.list_handles()), bay.load().sandboxes) == (1, 1)
        assert await bay.call(parent, "bash", command="echo alive") == "alive\n"


async def test_a_link_to_the_parents_folder_leads_to_the_forks(serve):
    async with serve() as bay:
        parent = (await bay.start_episode("t0")).episode
        await bay.call(parent, "bash", command='ln -s "$PWD/answer.txt" link')
        [fork] = await forks_of(bay, parent)
        await bay.call(fork, "bash", command="echo 42 > link")
        assert [(await bay.submit(each)).reward for each in (parent, fork)] == [0, 1]


async def test_what_cannot_be_forked_says_why(serve, monkeypatch):
    async def plain(*arguments):
        return Session()

    async with serve() as bay:
        working, text = [(await bay.start_episode(task)).episode for task in ("t0", "t1")]
        for count in (0, -1, 1.5, True, "2"):
            with pytest.raises(InputError, match="count"):
                await bay.fork_episode(text, count)
        monkeypatch.setattr(LocalProvider, "features", ())
        with pytest.raises(InputError, match="the local sandbox has no forks"):
            await bay.fork_episode(working, 1)
        monkeypatch.setattr(ToySession, "can_fork", False)
        with pytest.raises(InputError, match=r"ToySession\) does not support forks"):
            await bay.fork_episode(text, 1)
        await bay.submit(text, "42")
        with pytest.raises(InputError, match="is scored, and only a running one"):
            await bay.fork_episode(text, 1)
        monkeypatch.setattr(Toy, "prepare", plain)
        [fork] = await forks_of(bay, (await bay.start_episode("t1")).episode)
        assert (await bay.submit(fork, "42")).reward == 1
