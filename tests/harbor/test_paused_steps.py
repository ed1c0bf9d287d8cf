import pytest

from taskbay.model import ToolError
from tests.harbor.tasks import serve, write_steps

pytestmark = pytest.mark.usefixtures("engine")


async def test_a_paused_clock_holds_each_steps_own_time_limit(root):
    write_steps(root, *({"name": name, "agent": {"timeout_sec": 1e-6}} for name in ("one", "two")))
    async with serve(root) as bay:
        episode = (await bay.start_episode("task", timeout_minutes=0, wait_seconds=0)).episode
        bay.pause_clock(episode, 600)
        assert await bay.call(episode, "bash", command="printf one") == "one"
        await bay.submit(episode)
        assert await bay.call(episode, "bash", command="printf two") == "two"
        bay.pause_clock(episode, 0)
        with pytest.raises(ToolError, match=r"time for this step is over|timed out"):
            await bay.call(episode, "bash", command="sleep 60")
