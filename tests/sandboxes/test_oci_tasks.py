"""Tasks of real formats get their rewards on the oci provider."""

import pytest

from taskbay.bay import Bay
from tests.harbor.tasks import play, write_task
from tests.sandboxes.test_oci import require_oci, traces
from tests.support import machine, swe_images
from tests.support.swe import serving


@pytest.mark.parametrize("user", ["root", "nobody"])
async def test_a_harbor_task(tmp_path, home, user):
    require_oci()
    environment = {"docker_image": str(machine.base_rootfs()), "workdir": "/tmp", "storage_mb": 50}
    files = {
        "solution/solve.sh": "#!/bin/sh\necho 42 > /tmp/answer\n",
        "tests/test.sh": "#!/bin/sh\ngrep -cx 42 /tmp/answer > /logs/verifier/reward.txt\n",
    }
    root = write_task(tmp_path / "task", files, environment, agent={"user": user})
    async with Bay.open(root, sandbox="oci") as bay:
        solved, wrong = await bay.solve("task"), await play(bay, "echo 41 > answer")
    assert (solved.reward, wrong.reward) == (1, 0)
    assert not traces(home, [])


async def test_a_real_swe_instance(home):
    require_oci()
    machine.require_module("swebench")
    instance = swe_images.INSTANCES[0]
    source, images = machine.shared("swe/runnable.jsonl"), {instance: str(swe_images.rootfs(instance))}
    # An unpacked image has lost its ENV.
    options = {"env": {"PATH": "/opt/venv/bin:/usr/bin:/bin"}}
    async with serving(source, sandbox="oci", images=images, options=options) as bay:
        gold, nothing = await bay.solve(instance), await bay.grade(instance, "")
    assert (gold.reward, gold.reason, nothing.reward) == (1, None, 0)
    assert not traces(home, [])
