"""A Docker engine that stops, and containers that vanish."""

import anyio
import pytest

from taskbay import Bay
from taskbay.model import ToolError
from tests.support import faults, machine
from tests.support.faults import until
from tests.support.toy import times_graded, write_toy


async def solved(bay, task):
    episode = (await bay.start_episode(task)).episode
    await bay.call(episode, "write_file", path="answer.txt", content="42")
    return episode


async def test_an_engine_that_stops_costs_no_0_and_leaves_nothing_once_it_is_back(
    tmp_path, home, monkeypatch
):
    monkeypatch.setattr("taskbay.bay._RECOVERY_PAUSE_SECONDS", 0.2)
    with faults.own_engine() as engine:
        monkeypatch.setenv("DOCKER_HOST", engine.address)
        source = write_toy(tmp_path, {"image": engine.IMAGE}, {"image": engine.IMAGE, "holds": True}, {})
        (hold := tmp_path / "hold").touch()

        async def command_is_cut_short():
            with pytest.raises(ToolError, match="does not answer"):
                await bay.call(busy, "bash", command="touch begun; sleep 600", timeout_seconds=600)

        async with Bay.open(source, sandbox="docker") as bay:
            busy, submitted, idle = [await solved(bay, "t0") for _ in range(3)]
            with anyio.CancelScope() as stopped:
                async with Bay.open(source, sandbox="docker") as other:
                    held = await solved(other, "t1")
                    await other.submit(held, wait_seconds=0)
                    async with anyio.create_task_group() as group:
                        group.start_soon(command_is_cut_short)
                        await bay.call(busy, "bash", command="until [ -e begun ]; do sleep 0.05; done")
                        await anyio.to_thread.run_sync(engine.stop)
                    stopped.cancel()
            hold.unlink()
            views = [await bay.submit(busy), await bay.submit(submitted), await bay.start_episode("t0")]
            assert [(view.status, "does not answer" in view.reason) for view in views] == [
                ("unscored", True)
            ] * 3
            assert (await bay.grade("t2", "42")).reward == 1
            assert (await bay.get_episode(held)).status == "grading"

            await anyio.to_thread.run_sync(engine.start)
            view = await bay.submit(idle)
            assert (view.status, view.reason) == ("unscored", "the Docker engine was restarted")
            view = await bay.get_episode(held, 60)
            assert (view.status, "stopped while no server" in view.reason) == ("unscored", True)
            before = faults.containers(engine.client, home)
            later = await solved(bay, "t0")
            (name,) = faults.containers(engine.client, home) - before
            engine.client.api.kill(name)
            view = await bay.submit(later)
            assert (view.status, "was stopped from outside" in view.reason) == ("unscored", True)
            await until(lambda: not faults.containers(engine.client, home))
    assert times_graded(source) == 1


async def test_a_container_removed_from_under_an_episode_is_no_0(tmp_path, base_image, containers):
    source = write_toy(tmp_path, {"image": base_image}, {"image": base_image, "holds": True})
    (hold := tmp_path / "hold").touch()
    async with Bay.open(source, sandbox="docker") as bay:
        working, submitting, held = [await solved(bay, task) for task in ("t0", "t0", "t1")]
        await bay.submit(held, wait_seconds=0)
        for name in containers():
            machine.engine().api.remove_container(name, force=True)
        hold.unlink()
        with pytest.raises(ToolError, match="The episode is over"):
            await bay.call(working, "bash", command="true")
        for episode in (working, submitting, held):
            view = await bay.submit(episode)
            assert (view.status, view.reward, "has been removed" in view.reason) == ("unscored", None, True)
