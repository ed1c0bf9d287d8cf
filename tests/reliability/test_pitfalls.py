"""Known ways in which task runners go wrong, where no one part's tests have them."""

import re
import tracemalloc

import anyio
import pytest
from anyio.abc import ByteStream

from taskbay import Bay
from taskbay.model import ToolError
from taskbay.sandboxes.base import SandboxBrokenError
from taskbay.sandboxes.shell import ShellSandbox
from tests.harbor import tasks as harbor
from tests.support import machine
from tests.support.faults import until
from tests.support.toy import write_toy


@pytest.fixture
async def bash(tmp_path, folder_image):
    async with Bay.open(write_toy(tmp_path, {"image": folder_image}), sandbox="local") as bay:
        episode = (await bay.start_episode("t0")).episode
        yield lambda command, **more: bay.call(episode, "bash", command=command, **more)


async def test_a_detached_process_holds_up_no_command(bash):
    assert await bash("setsid sleep 600 & echo hi") == "hi\n"


async def test_a_character_split_between_reads_is_whole_and_one_split_by_the_cut_is_marked(bash):
    assert await bash(r"printf '\342\202'; sleep 0.1; printf '\254'") == "€"
    cuts = [await bash(f"printf {start}; yes € | head -n 20000 | tr -d '\\n'") for start in ("x", "xa")]
    assert all(cut.startswith(("x€", "xa€")) for cut in cuts)
    assert any("€\ufffd\n[... " in cut for cut in cuts)


async def test_a_flood_with_no_newline_is_never_held(bash):
    tracemalloc.start()
    try:
        flood = await bash("head -c 200000000 /dev/zero", timeout_seconds=200)
        omitted = re.search(r"([\d,]+) bytes cut", flood)[1]
        assert int(omitted.replace(",", "")) + flood.count("\0") == 200_000_000
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


async def test_the_servers_own_deadline_ends_a_command_whose_shell_is_frozen(bash, monkeypatch):
    monkeypatch.setattr("taskbay.sandboxes.pool.STOP_SECONDS", 0.1)
    with pytest.raises(ToolError, match="timed out"):
        await bash("kill -STOP $PPID; sleep 600", timeout_seconds=0.3)
    assert await bash("echo next") == "next\n"


class Silence(ByteStream):
    async def receive(self, max_bytes=0):
        await anyio.sleep_forever()

    async def send(self, item=b""):
        """Nothing comes of it."""

    send_eof = aclose = send


class SilentSandbox(ShellSandbox):
    async def open_shell(self, user):
        return Silence()

    async def restart(self):
        """That does not help."""

    remove = restart


async def test_a_sandbox_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr("taskbay.sandboxes.pool.ANSWER_SECONDS", 0.05)
    with pytest.raises(SandboxBrokenError, match="no answer"):
        await SilentSandbox("silent", "/").run("true", timeout=600)


async def test_a_workspace_that_is_itself_a_link_is_read(tmp_path, folder_image):
    (tmp_path / "image" / "file").write_text("inside")
    (link := tmp_path / "link").symlink_to(folder_image)
    source = write_toy(tmp_path, {"files": str(link)}, {"image": str(link)})
    async with Bay.open(source, sandbox="local") as bay:
        episode = (await bay.start_episode("t1")).episode
        assert await bay.read_task_file("t0", "file") == "inside"
        assert await bay.call(episode, "read_file", path="file") == "inside"


async def test_a_reward_file_that_links_to_the_host_is_not_followed(tmp_path, base_image):
    (marker := tmp_path / "marker").write_text("1")
    link = harbor.script(f"ln -s {marker} /logs/verifier/reward.txt")
    view = await harbor.outcome(harbor.write_task(tmp_path / "task", {"tests/test.sh": link}))
    assert (view.status, marker.read_text()) == ("unscored", "1")


async def test_hidden_tests_that_cannot_be_copied_are_no_0(tmp_path, base_image):
    root = harbor.write_task(tmp_path / "task")
    async with harbor.serve(root) as bay:
        episode = (await bay.start_episode("task")).episode
        await bay.call(episode, "bash", command=harbor.ANSWER)
        (root / "tests").rename(tmp_path / "elsewhere")
        view = await bay.submit(episode)
    assert (view.status, "tests" in view.reason, "internal" in view.reason) == ("unscored", True, False)


async def test_a_sandbox_that_dies_under_its_verifier_is_no_0(tmp_path, base_image, containers):
    # On the untouched task this verifier works, so running it there would blame the agent.
    verifier = harbor.script(f"{harbor.ANSWERED} && sleep 599\n{harbor.rewarding(harbor.ANSWERED)}")
    api = machine.engine().api
    async with harbor.serve(harbor.write_task(tmp_path / "task", {"tests/test.sh": verifier})) as bay:
        episode = (await bay.start_episode("task")).episode
        await bay.call(episode, "bash", command=harbor.ANSWER)
        await bay.submit(episode, wait_seconds=0)
        (name,) = containers()
        await until(lambda: any(process[-1] == "sleep 599" for process in api.top(name)["Processes"]))
        await anyio.to_thread.run_sync(lambda: api.remove_container(name, force=True))
        view = await bay.submit(episode)
    assert (view.status, "has been removed" in view.reason) == ("unscored", True)
