"""What is particular to bubblewrap's forks. The contract has the rest."""

import pytest

from taskbay.sandboxes.base import SandboxSpec
from taskbay.sandboxes.bubblewrap import provider as bubblewrap
from taskbay.sandboxes.contract.fixtures import eventually, output
from tests.support import machine

# It keeps one token in motion between two folders.
JUGGLER = "while :; do mv a/token z/; mv z/token a/; : > moving; done > /dev/null 2>&1 &"


@pytest.fixture(params=["overlay", "copy"])
async def parent(request, open_provider, busybox_root, monkeypatch):
    machine.require_program("bwrap")
    if request.param == "copy":
        monkeypatch.setattr(bubblewrap, "_can_overlay", lambda parent: False)
    spec = SandboxSpec(image=str(busybox_root), workdir="/work", setup="mkdir old; touch old/file")
    return await open_provider("bubblewrap").start(spec)


async def test_a_fork_is_of_one_moment_and_counts_what_its_parent_wrote(parent):
    await output(parent, "rm -r old; mkdir old a z; touch a/token; head -c 3000000 /dev/urandom > big")
    await output(parent, f"chmod 0 big; ln big twin; mkfifo pipe; {JUGGLER}")
    for fork in await parent.fork(2):
        seen = await output(
            fork, "ls old; find . -name token | wc -l; [ big -ef twin -a -p pipe ] && rm twin"
        )
        assert seen == "1\n"
        assert 3_000_000 <= await fork.written_bytes() < 3_500_000
    await output(parent, "rm -f moving")
    await eventually(parent, "[ -e moving ]")
