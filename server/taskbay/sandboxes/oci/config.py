"""A sandbox's record, and the runtime's `config.json` that follows from it: what a container may do.

The seccomp filter lists what is blocked, where Docker's lists what is allowed, so a call that a later kernel
adds is open. No AppArmor or SELinux profile is applied.
"""

import errno
import math
import os
import sys
from pathlib import Path
from typing import Any

from taskbay.model import Frozen
from taskbay.sandboxes.base import Mount
from taskbay.sandboxes.oci import cgroups
from taskbay.sandboxes.oci.users import User
from taskbay.sandboxes.pipes import init_command

if sys.platform != "win32":
    import resource

HOSTNAME = "sandbox"
READY = "taskbay-ready"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Docker's default capabilities and hidden paths.
CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
MASKED_PATHS = (
    *("/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats"),
    *("/proc/sched_debug", "/proc/scsi", "/proc/timer_list", "/proc/timer_stats"),
    *("/sys/devices/virtual/powercap", "/sys/firmware"),
)
READ_ONLY_PATHS = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
BLOCKED_CALLS = (
    # Namespaces and mounts.
    *("unshare", "setns", "mount", "umount", "umount2", "pivot_root", "mount_setattr", "move_mount"),
    *("open_tree", "fsopen", "fsconfig", "fsmount", "fspick", "open_by_handle_at"),
    # Parts of the kernel that no namespace divides, or that exploits favour.
    *("add_key", "keyctl", "request_key", "bpf", "perf_event_open", "userfaultfd"),
    *("io_uring_setup", "io_uring_enter", "io_uring_register"),
    # The machine itself.
    *("init_module", "finit_module", "delete_module", "kexec_load", "kexec_file_load", "reboot"),
    *("swapon", "swapoff", "acct", "syslog", "quotactl", "settimeofday", "clock_settime", "iopl", "ioperm"),
)
ARCHITECTURES = {"x86_64": ("X86_64", "X86", "X32"), "aarch64": ("AARCH64", "ARM")}
CLONE_NEWUSER, AF_VSOCK, INT_BITS = 0x10000000, 40, 0xFFFFFFFF
CPU_PERIOD = 100_000


class Record(Frozen):
    """What a sandbox is made from, and what another server needs to take it over."""

    server: str
    runtime: str
    layers: tuple[Path, ...]
    """The image's, lowest first. The image store evicts none that a record names."""
    entrypoint: tuple[str, ...] = ()
    inherited: tuple[str, ...] = ()
    """For a fork, the snapshots of what its ancestors changed, oldest first."""
    inherited_bytes: int = 0
    workdir: str = "/"
    user: User = User(uid=0, gid=0)
    env: dict[str, str] = {}
    cpus: float | None = None
    memory_mb: int | None = None
    max_processes: int = 4096
    disk_mb: int | None = None
    """The size of its own disk. With None it writes to the state folder's."""
    cap_drop: tuple[str, ...] = ()
    no_new_privileges: bool = False
    writable: tuple[str, ...] | None = None
    """The only folders that can be written to, none within another. None is all."""
    tmpfs: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    public: bool = False
    switches_network: bool = False
    shares_network: bool = False
    """Whether its public network is the host's own."""
    has_cgroups: bool = True
    cgroup_parents: tuple[Path, ...] = ()
    host_folders: tuple[str, ...] = ()
    """Shown read-only. Only the trial of a machine has any, as it has no image."""

    @property
    def capabilities(self) -> list[str]:
        dropped = set(self.cap_drop)
        if self.public or self.switches_network:
            dropped.add("NET_RAW")  # A packet made by hand could name the host's loopback.
        return [f"CAP_{name}" for name in CAPABILITIES if dropped.isdisjoint((name, "ALL"))]


def container_config(record: Record, folder: Path) -> dict[str, Any]:
    namespaces = ["pid", "mount", "ipc", "uts", "cgroup"]
    if not record.shares_network:
        namespaces.append("network")
    linux: dict[str, Any] = {
        "namespaces": [{"type": kind} for kind in namespaces],
        "maskedPaths": MASKED_PATHS,
        "readonlyPaths": READ_ONLY_PATHS,
        "seccomp": _seccomp(),
    }
    if record.has_cgroups:
        linux |= {
            "cgroupsPath": cgroups.runtime_path(container_name(folder)),
            "resources": _resources(record),
        }
    if not record.shares_network:
        linux["sysctl"] = {"net.ipv4.ip_unprivileged_port_start": "0"}
    init = init_command(f"echo {READY}")
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "root", "readonly": record.writable is not None},
        "hostname": HOSTNAME,
        "process": process_config(record, record.user, init),
        "mounts": _mounts(record, folder),
        "linux": linux,
    }


def container_name(folder: Path) -> str:
    return f"taskbay-{folder.name}"


def process_config(record: Record, user: User, arguments: list[str]) -> dict[str, Any]:
    held = record.capabilities if user.uid == 0 else []
    env = {"PATH": DEFAULT_PATH, "HOSTNAME": HOSTNAME, "HOME": user.home} | record.env
    limits = [_rlimit("NOFILE", 2**20)]
    if not record.has_cgroups:
        # The kernel counts this for each user of each user namespace, and each sandbox has its own.
        limits.append(_rlimit("NPROC", record.max_processes))
    return {
        "args": arguments,
        "cwd": "/",
        "env": [f"{name}={value}" for name, value in env.items()],
        "user": {"uid": user.uid, "gid": user.gid, "additionalGids": user.groups, "umask": 0o022},
        "capabilities": {"bounding": record.capabilities, "effective": held, "permitted": held},
        "noNewPrivileges": record.no_new_privileges,
        "rlimits": limits,
    }


def _rlimit(name: str, wanted: int) -> dict[str, Any]:
    _, most = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    value = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
    return {"type": f"RLIMIT_{name}", "soft": value, "hard": value}


def _resources(record: Record) -> dict[str, Any]:
    # With no limit at all, one agent could take the machine down with everyone's episodes.
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    memory = half if record.memory_mb is None else record.memory_mb * 2**20
    no_swap = {"swap": memory} if cgroups.can_limit_swap() else {"swappiness": 0}
    resources: dict[str, Any] = {
        "memory": {"limit": memory, **no_swap},
        "pids": {"limit": record.max_processes},
        # The runtime adds the harmless ones, such as /dev/null.
        "devices": [{"allow": False, "access": "rwm"}],
    }
    if record.cpus:
        resources["cpu"] = {"quota": math.ceil(record.cpus * CPU_PERIOD), "period": CPU_PERIOD}
    return resources


def _mounts(record: Record, folder: Path) -> list[dict[str, Any]]:
    table = [
        ("/proc", "proc", "proc", "nosuid,noexec,nodev"),
        ("/dev", "tmpfs", "tmpfs", "nosuid,mode=755,size=64m"),
        ("/dev/pts", "devpts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
        ("/dev/shm", "tmpfs", "shm", "nosuid,noexec,nodev,mode=1777,size=64m"),
        ("/dev/mqueue", "mqueue", "mqueue", "nosuid,noexec,nodev"),
        ("/dev/.taskbay", "bind", str(folder / "pipes"), "bind,ro,nosuid,noexec,nodev"),
    ]
    # Only the owner of a network may mount the sysfs that shows it.
    if not record.shares_network:
        table.append(("/sys", "sysfs", "sysfs", "ro,nosuid,noexec,nodev"))
    # Java, Go and others size themselves by the limits that they read there.
    if record.has_cgroups:
        table.append(("/sys/fs/cgroup", "cgroup", "cgroup", "ro,nosuid,noexec,nodev"))
    table += [(path, "bind", f"{folder}/root{path}", "bind,rw") for path in record.writable or ()]
    for entry in sorted(record.tmpfs):
        path, _, options = entry.partition(":")
        table.append((path, "tmpfs", "tmpfs", f"nosuid,nodev,mode=1777,{options}".rstrip(",")))
    table += [(path, "bind", path, "rbind,ro") for path in record.host_folders]
    table += [(it.target, "bind", str(it.source), "bind,ro,nosuid,nodev") for it in record.mounts]
    return [
        {"destination": place, "type": kind, "source": source, "options": options.split(",")}
        for place, kind, source, options in table
    ]


def _seccomp() -> dict[str, Any]:
    def refuse_if(call: str, argument: int, mask: int, value: int) -> dict[str, Any]:
        test = {"index": argument, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": value}
        return {"names": [call], "action": "SCMP_ACT_ERRNO", "args": [test]}

    return {
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": [f"SCMP_ARCH_{name}" for name in ARCHITECTURES.get(os.uname().machine, ())],
        "syscalls": [
            {"names": BLOCKED_CALLS, "action": "SCMP_ACT_ERRNO"},
            refuse_if("clone", 0, CLONE_NEWUSER, CLONE_NEWUSER),
            # A filter cannot read its flags. On this error the C library falls back to `clone`.
            {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS},
            # It would reach a virtual machine's host.
            refuse_if("socket", 0, INT_BITS, AF_VSOCK),
            # A debugger could kill process 1, which would pass for a kill from outside.
            refuse_if("ptrace", 1, INT_BITS, 1),
        ],
    }
