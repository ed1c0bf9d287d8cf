"""Forks of Harbor episodes, on bubblewrap."""

import pytest

from taskbay.bay import Bay
from taskbay.model import InputError
from tests.harbor.tasks import busybox_environment, write_steps, write_task

TESTS = "#!/bin/sh\nls /app/$(cat /tests/wanted) | wc -l > /logs/verifier/reward.txt\n"
DAEMON = "sleep 600 > /dev/null 2>&1 &"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return busybox_environment(tmp_path_factory.mktemp("image"))


def compose(script):
    return {
        "environment/docker-compose.yaml": f"services: {{main: {{entrypoint: [sh, -c, '{script}', sh]}}}}"
    }


async def test_a_fork_keeps_earlier_steps_and_goes_on_alone(root, environment):
    files = {"tests/test.sh": TESTS, "steps/two/workdir/setup.sh": "echo once >> made"}
    write_steps(
        root, *({"name": name} for name in ("one", "two", "three")), files=files, environment=environment
    )
    async with Bay.open(root, sandbox="bubblewrap") as bay:
        parent = (await bay.start_episode("task")).episode
        await bay.call(parent, "bash", command=f"touch one; {DAEMON}")
        await bay.submit(parent)
        [fork] = (await bay.fork_episode(parent, 1)).episodes
        assert fork.prompt == "Make the file two."
        assert await bay.call(fork.episode, "bash", command="touch two three; cat made") == "once\n"
        rewards = []
        for episode in (parent, fork.episode):
            assert (await bay.submit(episode)).prompt == "Make the file three."
            rewards.append([step["reward"] for step in (await bay.submit(episode)).info["steps"].values()])
    assert rewards == [[1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("files", "settings", "can_fork"),
    [
        (compose('touch /ready; exec "$$@"'), {"healthcheck": {"command": "test -e /ready"}}, True),
        (compose(f'{DAEMON} exec "$$@"'), {}, False),
        (compose("touch /logs/agent/.started; exec sleep 600"), {}, False),
        ({}, {"healthcheck": {"command": DAEMON}}, False),
    ],
    ids=["nothing stays", "entrypoint's daemon", "entrypoint's own server", "healthcheck's daemon"],
)
async def test_a_task_whose_programs_live_on_is_refused(root, environment, files, settings, can_fork):
    write_task(root, files, environment | settings)
    async with Bay.open(root, sandbox="bubblewrap") as bay:
        parent = await bay.start_episode("task")
        assert parent.status == "running", parent.reason
        if can_fork:
            assert (await bay.fork_episode(parent.episode, 1)).episodes[0].status == "running"
        else:
            with pytest.raises(InputError, match="started a program, and a fork gets no processes"):
                await bay.fork_episode(parent.episode, 1)
