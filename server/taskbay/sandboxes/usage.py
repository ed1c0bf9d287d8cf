"""Measures a sandbox's use of disk and processor from outside, where nothing in it can interfere.

A file that is deleted but still open is not counted.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio.to_thread
import psutil

from taskbay.sandboxes.base import CpuUse, DiskSpace

# A file counts for at least this, as a disk can also run out of inodes.
FILE_BYTES = 4096


def disk_space(path: str | Path) -> DiskSpace:
    disk = os.statvfs(path)
    has_inodes = disk.f_favail > 0 or disk.f_files == 0
    return DiskSpace(disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize if has_inodes else 0)


def bytes_changed(root: Path, since_ns: int) -> int:
    """The room that the files changed since then take. Unlike `os.walk`, it copes with any depth."""
    total = 0
    linked: set[int] = set()  # Package managers link one file into many places.
    paths = [str(root)]
    while paths:
        path = paths.pop()
        with suppress(OSError):
            status = os.lstat(path)
            if status.st_ctime_ns > since_ns:
                total += 0 if status.st_ino in linked else max(status.st_blocks * 512, FILE_BYTES)
                if status.st_nlink > 1:
                    linked.add(status.st_ino)
            if not os.path.islink(path):
                paths += [entry.path for entry in os.scandir(path)]
    return total


class CpuTotal:
    """Adds up the samples of some processes' time, so that it never drops."""

    def __init__(self, sample: Callable[[], CpuUse]) -> None:
        self._sample = sample
        self._last_sum = 0.0
        self._seconds = 0.0

    async def read(self) -> CpuUse:
        # A limiter of its own, as a wait for a thread would look like a frozen machine.
        now = await anyio.to_thread.run_sync(
            self._sample, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
        )
        # The sum drops when a process ends that none of the others waits for.
        self._seconds += max(0, now.seconds - self._last_sum)
        self._last_sum = now.seconds
        return CpuUse(self._seconds, now.is_runnable)


class CpuMeter(CpuTotal):
    """Watches the processes that `belongs` picks, with their descendants."""

    def __init__(self, belongs: Callable[[psutil.Process], bool]) -> None:
        super().__init__(self._measure)
        self._belongs = belongs

    def _measure(self) -> CpuUse:
        seconds, is_runnable = 0.0, False
        for process in self._processes():
            with suppress(psutil.Error):
                times = process.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
                is_runnable = is_runnable or _is_runnable(process)
        return CpuUse(seconds, is_runnable)

    def _processes(self) -> set[psutil.Process]:
        found, children = [], defaultdict(list)
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                children[process.ppid()].append(process)
                if self._belongs(process):
                    found.append(process)
        for process in found:
            found.extend(children.pop(process.pid, ()))
        return set(found)


def _is_runnable(process: psutil.Process) -> bool:
    # On Linux a process has the status of its first thread.
    threads = [psutil.Process(thread.id) for thread in process.threads()] if psutil.LINUX else [process]
    return any(thread.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for thread in threads)
