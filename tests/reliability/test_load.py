"""The loads of benchmarks/load.py, small. Each checks its own rewards, pings and leftovers."""

import gc
import weakref

from benchmarks import load
from taskbay import Bay
from tests.support.toy import write_toy


async def test_sql_episodes_at_once(tmp_path):
    assert (await load.sql(tmp_path, 200))["episodes"] == 200


async def test_docker_episodes_at_once(tmp_path):
    assert (await load.docker(tmp_path, 6))["episodes"] == 6


async def test_episodes_in_a_row_leave_memory_and_open_files_flat(tmp_path):
    figures = await load.endurance(tmp_path, 300)
    assert figures["open files at 300"] <= figures["open files at 120"] + 2
    assert figures["megabytes at 300"] < figures["megabytes at 120"] + 20


async def test_nothing_holds_on_to_an_episode_that_is_over(tmp_path, folder_image):
    async with Bay.open(write_toy(tmp_path, {"image": folder_image}), sandbox="local") as bay:
        episodes = weakref.WeakSet()
        for end in (bay.submit, bay.end_episode):
            id = (await bay.start_episode("t0")).episode
            episodes.add(bay.episodes.live[id])
            await bay.call(id, "bash", command="true")
            await end(id)
        await bay.list_episodes()
        gc.collect()
        assert (len(episodes), bay.load().sandboxes) == (0, 0)
