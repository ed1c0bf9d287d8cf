"""A disk of a sandbox's own: ext4 in a sparse file, on a loop device that goes with its last user.

About 95% of it is room for files. Room on the host is not set aside, so many sandboxes can fill the host
together, and what one deletes returns to the host only when it ends.
"""

import errno
import io
import os
import stat
import struct
import subprocess
import sys
import tempfile
from functools import lru_cache
from pathlib import Path

from taskbay.sandboxes.oci.programs import find_program

if sys.platform != "win32":
    import fcntl

BLOCK_BYTES = 4096
# With no journal and no spare superblocks, an empty disk is a few blocks whatever its size.
FORMAT = (
    *("-q", "-F", "-m", "0", "-b", str(BLOCK_BYTES), "-i", "8192", "-I", "256"),
    *("-O", "^has_journal,^resize_inode,sparse_super2", "-E", "lazy_itable_init=1,num_backup_sb=0,nodiscard"),
)
LOOP_CTL_GET_FREE, LOOP_CONFIGURE, LO_FLAGS_AUTOCLEAR = 0x4C82, 0x4C0A, 4
# Of `struct loop_config`, only the file and the flags are set.
LOOP_CONFIG = struct.Struct("=I56xI240x")


def make_disk(path: Path, megabytes: int) -> io.FileIO:
    """The open loop device of an empty disk. It is detached once it is neither open nor mounted."""
    with path.open("x+b", buffering=0) as file:
        file.truncate(megabytes * 2**20)
        for offset, block in _empty_disk(megabytes, path.parent.parent).items():
            os.pwrite(file.fileno(), block, offset)
        return _attach(file.fileno())


@lru_cache(32)
def _empty_disk(megabytes: int, folder: Path) -> dict[int, bytes]:
    """The blocks of a new file system that are not all zero, by offset."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.truncate(megabytes * 2**20)
        command = [find_program("mkfs.ext4"), *FORMAT, "/proc/self/fd/0"]
        made = subprocess.run(command, stdin=file, capture_output=True, text=True, check=False)
        if made.returncode:
            raise OSError(f"a disk of {megabytes:,} MB cannot be made: {made.stderr.strip()}")
        blocks = {}
        offset = 0
        while (found := _next_data(file.fileno(), offset)) is not None:
            block = os.pread(file.fileno(), BLOCK_BYTES, found)
            if block != bytes(BLOCK_BYTES):
                blocks[found] = block
            offset = found + BLOCK_BYTES
        return blocks


def _next_data(file: int, offset: int) -> int | None:
    try:
        return os.lseek(file, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno == errno.ENXIO:
            return None
        raise


def _attach(file: int) -> io.FileIO:
    """`mount -o loop` would first look at every loop device of the machine."""
    with io.FileIO("/dev/loop-control", "r+") as control:
        while True:
            device = _open_device(f"loop{fcntl.ioctl(control, LOOP_CTL_GET_FREE)}")
            try:
                fcntl.ioctl(device, LOOP_CONFIGURE, LOOP_CONFIG.pack(file, LO_FLAGS_AUTOCLEAR))
                return device
            except OSError as error:
                device.close()
                if error.errno != errno.EBUSY:  # Which means that another start took it first.
                    raise


def _open_device(name: str) -> io.FileIO:
    path = f"/dev/{name}"
    if not os.path.exists(path):  # A container's /dev has only the devices that there were at its start.
        major, minor = Path(f"/sys/block/{name}/dev").read_text().split(":")
        os.mknod(path, stat.S_IFBLK | 0o600, os.makedev(int(major), int(minor)))
    return io.FileIO(path, "r+")
