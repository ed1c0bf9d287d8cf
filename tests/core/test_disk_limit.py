"""`disk_mb`, where the provider has no quota and the episode watches the size."""

import pytest

from taskbay import Bay
from taskbay.grading.faults import Fault
from taskbay.grading.machine import disk_fault
from taskbay.sandboxes.base import DiskSpace, SandboxSpec, Service
from taskbay.sandboxes.disk_limits import DiskMeter, OwnDiskSpace, limited
from tests.support.toy import Toy, ToySession, write_toy

ANSWER = "echo 42 > answer.txt"
MB = 2**20


def ballast(megabytes, name="ballast"):
    return f"head -c {megabytes * MB} /dev/urandom > {name}"


@pytest.fixture
def serve(tmp_path, image):
    source = write_toy(tmp_path, {"image": image})
    return lambda disk_mb=8: Bay.open(source, sandbox="local", options={"disk_mb": disk_mb})


async def work(bay, command):
    episode = (await bay.start_episode("t0")).episode
    await bay.call(episode, "bash", command=command)
    return episode


@pytest.mark.parametrize(
    ("option", "own", "limit"),
    [(None, None, 20_480), (None, 50, 50), (None, 0, None), (70, 50, 70), (0, 50, None), (70, 0, 70)],
)
def test_the_option_wins_over_the_tasks_own_and_that_over_the_default(option, own, limit):
    side = Service(name="db", spec=SandboxSpec(image="db"))
    spec = limited(SandboxSpec(image="any", disk_mb=own, services=(side,)), option)
    assert spec.disk_mb == spec.services[0].spec.disk_mb == limit


async def test_a_background_writer_earns_0_and_its_neighbour_goes_on(serve):
    async with serve() as bay:
        neighbour = await work(bay, f"{ANSWER}; {ballast(4)}")
        writer = await work(bay, f"{ANSWER}; (sleep 0.2; {ballast(20)}) > /dev/null 2>&1 &")
        ended = await bay.view_episode(writer, 60)
        assert (ended.reward, ended.reason) == (0, "a sandbox wrote more than its limit of 8 MB (disk_mb)")
        assert len(await bay.provider.list_handles()) == 1
        assert (await bay.submit(neighbour)).reward == 1


@pytest.mark.parametrize(("disk_mb", "reward"), [(8, 0), (0, 1)])
async def test_submitting_before_the_watch_looks_changes_nothing(serve, disk_mb, reward):
    async with serve(disk_mb) as bay:
        assert (await bay.submit(await work(bay, f"{ANSWER}; {ballast(20)}"))).reward == reward


async def test_a_limit_that_the_reference_cannot_meet_is_null(serve, monkeypatch):
    async def solve(self, task, key, player):
        await player.call("bash", command=f"{ANSWER}; {ballast(20)}")

    monkeypatch.setattr(Toy, "solve", solve)
    async with serve(100) as bay:
        assert (await bay.solve("t0")).reward == 1
    async with serve() as bay:  # What passed under another limit is no evidence.
        views = [await bay.submit(await work(bay, command)) for command in ("true", ballast(20))]
        check = await bay.solve("t0")
    assert [(view.reward, "does not pass here either" in view.reason) for view in views] == [(None, True)] * 2
    assert (check.reward, "limit of 8 MB" in check.reason) == (None, True)


async def test_a_grading_sandbox_is_limited_too(serve, monkeypatch):
    grade = Toy.grade

    async def grade_by_running(self, task, key, submission, lease):
        sandbox = await lease.start(self._spec(task))
        if submission.answer == "greedy":
            await sandbox.run(f"{ballast(20)}; sleep 600", timeout=100)
        return await grade(self, task, key, submission, lease)

    monkeypatch.setattr(Toy, "grade", grade_by_running)
    async with serve() as bay:
        view = await bay.submit(await work(bay, ANSWER), "greedy")
    assert (view.reward, "limit of 8 MB" in view.reason) == (0, True)


async def test_a_fork_has_only_the_room_that_its_parent_had_left(serve, monkeypatch):
    monkeypatch.setattr(ToySession, "can_fork", True)
    async with serve() as bay:
        forks = (await bay.fork_episode(await work(bay, f"{ANSWER}; {ballast(5)}"), 2)).episodes
        rewards = []
        for fork, command in zip(forks, ["echo more >> ballast", ballast(5, "more")], strict=True):
            await bay.call(fork.episode, "bash", command=command)
            rewards.append((await bay.submit(fork.episode)).reward)
    assert rewards == [1, 0]


class Reporting:
    def __init__(self, space):
        self.space, self.written, self.measured = space, 0, 0

    async def disk_space(self):
        return self.space

    async def written_bytes(self):
        self.measured += 1
        return self.written


async def test_files_are_measured_only_when_the_free_space_has_moved_enough():
    sandbox = Reporting(DiskSpace(1000 * MB, 500 * MB))
    meter = DiskMeter(sandbox, 100)
    await meter.start()
    seen = []
    # A neighbour writes, and then frees more than this sandbox writes meanwhile.
    for free, written in [(500, 0), (440, 0), (380, 0), (380, 0), (600, 101)]:
        sandbox.space, sandbox.written = DiskSpace(1000 * MB, free * MB), written * MB
        seen.append((await meter.is_over(), sandbox.measured))
    assert seen == [(False, 0), (False, 0), (False, 1), (False, 1), (True, 2)]


async def test_a_full_quota_is_never_a_neighbours_doing():
    assert await disk_fault([Reporting(OwnDiskSpace(1000 * MB, 0))]) is Fault.FILLED_DISK
