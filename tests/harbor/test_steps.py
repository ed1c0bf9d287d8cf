"""Tasks of several steps."""

import anyio
import pytest

from taskbay.model import ToolError
from tests.harbor.tasks import play_steps, script, serve, write_steps

pytestmark = pytest.mark.usefixtures("engine")


async def test_each_submit_grades_a_step_and_gives_the_next_prompt(root):
    files = {"steps/two/workdir/setup.sh": "cp given made\r\n", "steps/two/workdir/given": "hello"}
    second = {"name": "two", "healthcheck": {"command": "test -e made"}}
    write_steps(root, {"name": "one"}, second, files=files)
    async with serve(root) as bay:
        view = await bay.start_episode("task")
        assert view.prompt == "Make the file one."
        await bay.call(view.episode, "bash", command="touch one")
        view = await bay.submit(view.episode)
        assert (view.status, view.prompt, view.reward) == ("running", "Make the file two.", None)
        assert await bay.call(view.episode, "bash", command="find /tests /logs -type f; cat made") == "hello"
        view = await bay.submit(view.episode)
    assert view.reward == 0.5
    assert view.info["steps"] == {"one": {"reward": 1}, "two": {"reward": 0}}


async def test_the_reference_plays_every_step_and_min_reward_ends_the_task(root):
    separate = {"name": "two", "verifier": {"environment_mode": "separate"}, "artifacts": ["/app/two"]}
    write_steps(root, {"name": "one", "min_reward": 1}, separate, multi_step_reward_strategy="final")
    async with serve(root) as bay:
        gold = await bay.solve("task")
        early = await play_steps(bay, "touch two")
    assert (gold.reward, list(gold.info["steps"])) == (1, ["one", "two"])
    assert (early.reward, list(early.info["steps"])) == (0, ["one"])
    assert "min_reward" in early.reason


async def test_wrecking_the_next_step_does_not_keep_the_mean_up(root):
    steps = [{"name": name} for name in ("one", "two", "three", "four")]
    write_steps(root, *steps, files={"steps/two/workdir/setup.sh": "mkdir fresh"})
    async with serve(root) as bay:
        assert (await play_steps(bay, "touch one fresh")).reward == 0.25


@pytest.mark.parametrize(("last_tests", "reward"), [(None, 1 / 3), (script("exit"), None)])
async def test_with_no_reference_the_control_reaches_every_verifier(root, last_tests, reward):
    steps = [{"name": "one", "min_reward": 1}, {"name": "two"}, {"name": "three"}]
    files = {
        "solution/solve.sh": None,
        "steps/one/solution/solve.sh": None,
        "steps/three/workdir/setup.sh": "test -e two",
        "steps/three/tests/test.sh": last_tests,
    }
    write_steps(root, *steps, files=files)
    async with serve(root) as bay:
        view = await play_steps(bay, "touch one", "true")
    assert (view.reward, view.info["raw_reward"]) == (reward, 0.5)


@pytest.mark.parametrize("mode", ["shared", "separate"])
async def test_a_step_too_slow_for_the_reference_too_is_null(root, mode):
    slow = {"name": "two", "verifier": {"timeout_sec": 0.5, "environment_mode": mode}, "artifacts": ["/app"]}
    files = {
        "steps/two/tests/test.sh": script("[ ! -e two ] || sleep 600; echo 0 > /logs/verifier/reward.txt")
    }
    write_steps(root, {"name": "one"}, slow, files=files)
    async with serve(root) as bay:
        view = await play_steps(bay, "touch one", "touch two")
    assert (view.reward, "does not pass here either" in view.reason) == (None, True)


async def test_a_step_has_a_time_limit_of_its_own(root):
    write_steps(root, {"name": "one", "agent": {"timeout_sec": 0.1}}, {"name": "two"})
    async with serve(root) as bay:
        episode = (await bay.start_episode("task")).episode
        await anyio.sleep(0.1)
        with pytest.raises(ToolError, match="time for this step is over"):
            await bay.call(episode, "bash", command="touch one")
        await bay.submit(episode)
        await bay.call(episode, "bash", command="touch two")
        assert (await bay.submit(episode)).reward == 0.5
