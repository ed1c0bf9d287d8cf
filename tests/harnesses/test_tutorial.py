"""Every command of the README and the tutorial, as written."""

import os
import re
import subprocess
import sys

import pytest

from tests.core.test_docs import blocks
from tests.support import harnesses, machine

pytestmark = pytest.mark.timeout(900)

# CI itself ends with this one.
THE_TESTS = "python3 bootstrap.py test"
TEMPLATES_IMAGE = "debian:stable-slim"


@pytest.fixture
def stand_in_image(base_image, home):
    """There may be no registry to pull the real one from."""
    engine = machine.engine()
    is_missing = not engine.images.list(TEMPLATES_IMAGE)
    if is_missing:
        engine.api.tag(base_image, TEMPLATES_IMAGE)
    yield
    subprocess.run([sys.executable, "-m", "taskbay", "clean"], capture_output=True)
    if is_missing:
        engine.api.remove_image(TEMPLATES_IMAGE)


def follow(page, folder):
    """In a network namespace with loopback alone, where the pages' ports are free."""
    folder.mkdir()
    for name in ("bootstrap.py", ".venv"):
        (folder / name).symlink_to(machine.ROOT / name)
    lines = "".join(blocks("sh", (machine.ROOT / page).read_text())).splitlines()
    script = "\n".join(line for line in lines if not line.startswith(THE_TESTS))
    done = subprocess.run(
        [*machine.LOOPBACK_ALONE, sys.executable, "-m", "tests.support.walkthrough"],
        input=script,
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(machine.ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1000:]
    return done.stdout


async def test_the_readme_and_the_tutorial_lead_to_a_scored_run(stand_in_image, home, tmp_path):
    machine.require(
        os.geteuid() == 0 and list(machine.ROOT.glob(".venv/installed-*")), "root and bootstrap.py"
    )
    assert f"\n{THE_TESTS} " in (machine.ROOT / ".ci" / "run").read_text()
    await harnesses.provide("claude-code", home)
    readme = follow("README.md", tmp_path / "readme")
    assert re.search(r"^my-tasks/primes +1\b", readme, re.MULTILINE)
    tutorial = follow("docs/tutorial.md", tmp_path / "tutorial")
    assert re.findall(r"^my-tasks/primes +([01])\b", tutorial, re.MULTILINE) == ["0", "1", "1"]
    for shown in ("pass@2", "> 4", "I will list the primes.", "Second minus first", "name=claude"):
        assert shown in tutorial
