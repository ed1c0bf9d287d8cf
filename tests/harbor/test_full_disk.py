"""An agent that fills the disk, which the server and all sandboxes share, is still scored."""

import tempfile

import pytest

from taskbay.bay import Bay
from tests.harbor.tasks import play_steps, write_steps
from tests.support import faults, machine

FILL = "cat /dev/zero > /ballast"
TESTS = "#!/bin/sh\nls /app/$(cat /tests/wanted) | wc -l > /logs/verifier/reward.txt\n"
SEPARATE = {"verifier": {"environment_mode": "separate"}, "artifacts": ["/app"]}


@pytest.fixture
def disk(home):
    machine.require_program("bwrap")
    (home / "sandboxes").mkdir()
    with faults.small_disk(home / "sandboxes", 16):
        yield home / "sandboxes"


@pytest.fixture
def play(root, disk, tmp_path_factory):
    """Gives each step's reward, in a task of the steps `one` and `two`."""
    image = machine.busybox_rootfs(tmp_path_factory.mktemp("image"))

    async def play(*commands, files=None, **config):
        solutions = {f"steps/{name}/solution/solve.sh": f"#!/bin/sh\ntouch {name}" for name in ("one", "two")}
        files = {"tests/test.sh": TESTS, **solutions, **(files or {})}
        environment = {"docker_image": str(image)}
        write_steps(root, {"name": "one"}, {"name": "two"}, files=files, environment=environment, **config)
        async with Bay.open(root, sandbox="bubblewrap") as bay:
            view = await play_steps(bay, *commands)
        assert view.status == "scored", view.reason
        return [metrics.get("reward", 0) for metrics in view.info["steps"].values()]

    return play


async def test_before_a_shared_verifier(play):
    assert await play(f"touch two; {FILL}") == [0, 0]


async def test_before_the_last_shared_verifier(play):
    assert await play("touch one", FILL) == [1, 0]


async def test_before_a_separate_verifier_of_an_earlier_step(play):
    assert await play(f"touch one; {FILL}", **SEPARATE) == [0, 0]


async def test_before_the_next_step_is_set_up(play):
    files = {"steps/two/workdir/given": bytes(2**21)}
    assert await play(
        f"touch one; {FILL}; truncate -s $(($(wc -c < /ballast) - 100000)) /ballast", files=files
    ) == [1, 0]


async def test_before_the_server_unpacks_the_last_artifacts(play, disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    assert await play("true", f"echo done > two; {FILL}", **SEPARATE) == [0, 1]
