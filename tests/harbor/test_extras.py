"""What a program that runs inside the agent's sandbox is given: a folder of ours, and a door."""

import pytest

from taskbay.model import InputError
from taskbay.sandboxes.base import Mount
from taskbay.sandboxes.contract.doors import assert_leads_out
from tests.harbor.tasks import rewarding, serve, write_task
from tests.support import machine


async def test_the_agent_and_its_forks_get_them_and_the_verifier_does_not(root, tmp_path, engine, home):
    files = {"tests/test.sh": rewarding("[ ! -e /opt/taskbay ]")}
    write_task(root, files, verifier={"environment_mode": "separate"})
    (folder := tmp_path / "program").mkdir()
    (folder / "version").write_text("1.0\n")
    mount = Mount(source=folder, target="/opt/taskbay/program", key="program-1.0")
    ours = {"label": f"taskbay.home={home}"}
    async with serve(root) as bay:
        with pytest.raises(InputError, match="gone is not a folder"):
            await bay.start_episode("task", mounts=[mount.model_copy(update={"source": folder / "gone"})])
        parent = await bay.start_episode("task", mounts=[mount], has_door=True)
        [fork] = (await bay.fork_episode(parent.episode, 1)).episodes
        assert await bay.call(fork.episode, "bash", command="cat /opt/taskbay/program/version") == "1.0\n"
        sandbox = bay.episode_sandbox(fork.episode)
        await assert_leads_out(sandbox, await sandbox.listen())
        await bay.provider.clean()
        assert len(machine.engine().volumes.list(filters=ours)) == 1
        assert (await bay.submit(fork.episode)).reward == 1
        await bay.end_episode(parent.episode)
        await bay.provider.clean()
    assert not machine.engine().volumes.list(filters=ours)
    assert not machine.engine().images.list(filters=ours)
