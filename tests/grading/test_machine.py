"""Starved or slow, and whose full disk: the arithmetic, on sandboxes that report what the test says."""

import anyio
import pytest

from taskbay.grading.faults import Fault, GradingError
from taskbay.grading.machine import disk_fault, run_in_time
from taskbay.sandboxes.base import CpuUse, DiskSpace, Result, SandboxLostError


class Hanging:
    """Its command never ends, and gets `share` of a processor. None is a provider that cannot tell."""

    def __init__(self, share, is_runnable):
        self.share, self.is_runnable, self.began = share, is_runnable, anyio.current_time()

    async def run(self, command, timeout):
        await anyio.sleep(timeout)
        return Result(None, b"so far", timed_out=True)

    async def cpu_use(self):
        if self.share is None:
            return None
        return CpuUse((anyio.current_time() - self.began) * self.share, self.is_runnable)


@pytest.mark.parametrize(
    ("share", "is_runnable", "fault"),
    [
        (1, True, Fault.TIMED_OUT),
        (0, False, Fault.TIMED_OUT),
        (0.2, True, Fault.STARVED),
        (None, False, Fault.STARVED),
    ],
)
async def test_a_time_out_is_the_submissions_only_if_it_did_not_wait(share, is_runnable, fault):
    with pytest.raises(GradingError, match="the tests did not finish in 1 s") as raised:
        await run_in_time(Hanging(share, is_runnable), "test", timeout=1, what="the tests")
    assert (raised.value.fault, raised.value.output) == (fault, "so far")
    assert (raised.value.usable_seconds < 0.7) is (fault is Fault.STARVED)


class OnDisk:
    def __init__(self, free, written):
        self.free, self.written = free, written

    async def disk_space(self):
        if self.free is None:
            raise SandboxLostError("it is closed")
        return DiskSpace(2**30, self.free)

    async def written_bytes(self):
        return self.written


@pytest.mark.parametrize(
    ("sandboxes", "fault"),
    [
        ([OnDisk(2**25, 2**29)], None),
        ([OnDisk(None, 2**29)], None),
        ([OnDisk(0, 2**20)], Fault.MACHINERY),
        ([OnDisk(0, None)], Fault.MACHINERY),
        ([OnDisk(0, 0), OnDisk(0, 2**29)], Fault.FILLED_DISK),
    ],
)
async def test_a_full_disk_is_blamed_only_on_who_wrote_much_of_it(sandboxes, fault):
    assert await disk_fault(sandboxes) is fault
