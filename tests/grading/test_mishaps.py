"""Plug-ins that misbehave, control runs that are cut short, and real sandboxes on a troubled machine."""

import asyncio
import os
import subprocess
import sys

import anyio
import pytest

from taskbay import Bay
from taskbay.grading.faults import Fault
from taskbay.grading.machine import run_in_time
from taskbay.model import Scored, ToolError
from taskbay.sandboxes.base import SandboxSpec
from tests.sandboxes.test_oci import require_oci
from tests.support import faults, machine
from tests.support.faults import until
from tests.support.toy import Toy, ToySession, write_toy


@pytest.fixture
def image(tmp_path):
    (folder := tmp_path / "image").mkdir()
    return str(folder)


async def exits(*_):
    sys.exit("the gold")


async def exits_in_a_group(*_):
    async with anyio.create_task_group():
        sys.exit("the gold")


async def awaits_a_cancelled_future(*_):
    future = asyncio.Future()
    future.cancel("the gold")
    await future


@pytest.mark.parametrize("mishap", [exits, exits_in_a_group, awaits_a_cancelled_future])
@pytest.mark.parametrize("verb", ["obstacle", "prepare", "collect", "grade", "solve"])
async def test_no_verb_ends_the_server(tmp_path, monkeypatch, verb, mishap):
    async with Bay.open(write_toy(tmp_path), format=Toy) as bay:
        with monkeypatch.context() as patch:
            patch.setattr(ToySession if verb == "collect" else Toy, verb, mishap)
            view = await bay.submit((await bay.start_episode("t0")).episode, "41")
        assert view.status == "unscored" and "the gold" not in view.model_dump_json()
        assert b"the gold" in b"".join((await bay.all_episode_files(view.episode)).values())
        assert (await bay.grade("t0", "42")).reward == 1


@pytest.mark.parametrize(
    ("verb", "mishap", "reason"),
    [
        ("key", lambda *_: sys.exit("the gold"), "internal error"),
        ("submission", lambda *_: None, "gave NoneType from `submission`"),
    ],
)
async def test_nor_does_a_plain_method(tmp_path, monkeypatch, verb, mishap, reason):
    monkeypatch.setattr(Toy, verb, mishap)
    async with Bay.open(write_toy(tmp_path), format=Toy) as bay:
        view = await bay.grade("t0", "42")
    assert view.status == "unscored" and reason in view.reason


async def test_nor_does_a_tool_or_a_close_which_cost_no_reward_either(tmp_path, monkeypatch):
    monkeypatch.setattr(ToySession, "call_system", exits)
    monkeypatch.setattr(ToySession, "close", exits)
    async with Bay.open(write_toy(tmp_path, {"systems": {"shop": ["buy"]}}), format=Toy) as bay:
        episode = (await bay.start_episode("t0")).episode
        with pytest.raises(ToolError, match="internal error"):
            await bay.call(episode, "buy")
        assert (await bay.submit(episode, "41")).reward == 0


async def test_the_raw_verdict_outlives_a_control_that_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr(Toy, "key_digest", lambda *_: 1 / 0)
    async with Bay.open(write_toy(tmp_path), format=Toy) as bay:
        view = await bay.grade("t0", "41")
    assert (view.reward, view.info["raw_reward"], "no control run" in view.reason) == (None, 0, True)


async def test_a_reference_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("taskbay.episodes.grader._SOLVING_SECONDS", 0.05)
    monkeypatch.setattr(Toy, "solve", lambda *_: anyio.sleep_forever())
    async with Bay.open(write_toy(tmp_path), format=Toy) as bay:
        assert (await bay.grade("t0", "41")).status == "unscored"
        assert "did not finish" in (await bay.solve("t0")).reason


async def test_why_a_references_call_failed_is_kept_privately(tmp_path, monkeypatch):
    monkeypatch.setattr(Toy, "solve", lambda _, task, key, player: player.call("the gold"))
    async with Bay.open(write_toy(tmp_path), format=Toy) as bay:
        view = await bay.solve("t0")
        assert b"the gold" in (await bay.all_episode_files(view.episode))["private/output.txt"]
    assert view.status == "unscored" and "the gold" not in view.model_dump_json()


def test_a_keys_digest_repeats_in_other_processes_and_sees_through_a_secret():
    code = (
        "import sys, pydantic; from taskbay.adapters.base import Adapter, Key\n"
        "class Mine(Key): tests: frozenset[str]; gold: pydantic.SecretStr\n"
        "for gold in 'ab': print(Adapter.key_digest(None, None, Mine(tests=set('abcdefgh'), gold=gold)))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and len(set(first.split())) == 2


async def test_a_stop_during_a_control_leaves_no_sandbox_and_loses_no_0(tmp_path, home, image):
    source = write_toy(tmp_path, {"image": image})
    with anyio.CancelScope() as server:
        async with Bay.open(source, format=Toy, sandbox="local") as bay:
            episodes = [(await bay.start_episode("t0")).episode for _ in range(2)]
            own = faults.folders(home)
            (tmp_path / "hold-start").touch()
            for episode in episodes:
                await bay.submit(episode, wait_seconds=0)
            await until(lambda: faults.folders(home) - own)
            server.cancel()
    assert not faults.folders(home)
    (tmp_path / "hold-start").unlink()
    async with Bay.open(source, format=Toy, sandbox="local") as bay:
        assert [(await bay.view_episode(episode, 60)).reward for episode in episodes] == [0, 0]


async def test_an_answer_file_that_was_never_written_is_a_0(tmp_path, image, monkeypatch):
    async def read_unguarded(sandbox):
        return (await sandbox.read("answer.txt")).data

    monkeypatch.setattr("tests.support.toy._answer_file", read_unguarded)
    async with Bay.open(write_toy(tmp_path, {"image": image}), format=Toy, sandbox="local") as bay:
        assert (await bay.submit((await bay.start_episode("t0")).episode)).reward == 0


async def test_a_sandbox_is_marked_as_tested_though_the_adapter_attached_it_earlier(tmp_path, image):
    class Attaching(Toy):
        async def prepare(self, task, key, lease):
            session = await super().prepare(task, key, lease)
            await lease.attach(session.sandbox.handle)
            return session

    source = write_toy(tmp_path, {"image": image, "holds": True})
    async with Bay.open(source, format=Attaching, sandbox="local") as bay:
        view = await bay.submit((await bay.start_episode("t0")).episode)
        assert (await bay.episodes.store.ownership(view.episode)).tested


async def test_a_call_that_met_a_neighbours_full_disk_is_no_0_even_when_regraded(tmp_path, home, image):
    (disk := home / "sandboxes").mkdir(parents=True)
    with faults.small_disk(disk, 16):
        async with Bay.open(write_toy(tmp_path, {"image": image}), format=Toy, sandbox="local") as bay:
            unlucky, liar = [(await bay.start_episode("t0")).episode for _ in range(2)]
            await bay.call(liar, "bash", command="echo No space left on device")
            neighbour = faults.fill(disk / "neighbour")
            with pytest.raises(ToolError, match="No space left"):
                await bay.call(unlucky, "write_file", path="answer.txt", content="42")
            neighbour.unlink()
            for view in (await bay.submit(unlucky), await bay.regrade(unlucky)):
                assert (view.reward, view.info["raw_reward"]) == (None, 0)
                assert "the disk was full" in view.reason
            assert (await bay.submit(liar)).reward == 0


@pytest.mark.parametrize("when", ["working", "grading"])
@pytest.mark.parametrize(
    ("given", "fault", "reward"),
    [(0.5, Fault.MACHINERY, None), (0.5, Fault.FILLED_DISK, 0.5), (0.5, None, 0.5), (1, Fault.MACHINERY, 1)],
)
async def test_a_partial_reward_on_a_neighbours_full_disk_is_null(
    tmp_path, monkeypatch, image, when, given, fault, reward
):
    class Partial(Toy):
        async def grade(self, task, key, submission, lease):
            return Scored(reward=given)

    async def disk_fault(sandboxes):
        return fault

    module = "calls" if when == "working" else "grader"
    monkeypatch.setattr(f"taskbay.episodes.{module}.disk_fault", disk_fault)
    async with Bay.open(write_toy(tmp_path, {"image": image}), format=Partial, sandbox="local") as bay:
        episode = (await bay.start_episode("t0")).episode
        await bay.call(episode, "bash", command="echo No space left on device")
        for view in (await bay.submit(episode), await bay.regrade(episode)):
            assert (view.reward, view.info["raw_reward"]) == (reward, given)
            assert reward or view.reason == "the grader gave 0.5 (the disk was full)"


@pytest.mark.parametrize("provider", ["oci", "bubblewrap"])
async def test_auto_recovers_a_sandbox_that_no_engine_holds(tmp_path, home, monkeypatch, provider):
    if provider == "oci":
        require_oci()
    else:
        machine.require_program("bwrap")
        monkeypatch.setattr("taskbay.sandboxes.oci.provider.OciProvider.rank", 0)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    (root := tmp_path / "root").mkdir()
    source = write_toy(tmp_path, {"image": str(machine.busybox_rootfs(root)), "holds": True})
    (hold := tmp_path / "hold").touch()
    with anyio.CancelScope() as server:
        async with Bay.open(source, format=Toy, sandbox="auto") as bay:
            episode = (await bay.start_episode("t0")).episode
            assert (await bay.provider.resolve()).name == provider
            await bay.call(episode, "write_file", path="answer.txt", content="42")
            await bay.submit(episode, wait_seconds=0)
            server.cancel()
    hold.unlink()
    async with Bay.open(source, format=Toy, sandbox="auto") as bay:
        assert (await bay.view_episode(episode, 60)).reward == 1
    assert not faults.folders(home)


async def test_tests_that_a_neighbour_starves_are_no_0_but_tests_that_sleep_are(tmp_path, image):
    machine.require_program("taskset")
    pinned = f"taskset -c {min(os.sched_getaffinity(0))}"
    spin = "sh -c 'while :; do :; done'"

    class Timed(Toy):
        async def grade(self, task, key, submission, lease):
            if submission.answer != key.secret:
                sandbox = await lease.start(SandboxSpec(image=image))
                await run_in_time(sandbox, submission.answer, timeout=2, what="the tests")
            return Scored(reward=1, info={"test_seconds": 0.75})

    async with Bay.open(write_toy(tmp_path), format=Timed, sandbox="local") as bay:
        with subprocess.Popen(f"exec {pinned} {spin}", shell=True) as neighbour:
            try:
                starved = await bay.grade("t0", f"{pinned} nice -n 19 {spin}")
            finally:
                neighbour.kill()
        asleep = await bay.grade("t0", "sleep 60")
    assert (starved.reward, "too busy" in starved.reason, asleep.reward) == (None, True, 0)
