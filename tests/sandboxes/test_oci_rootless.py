"""Runs the oci tests as an ordinary user, who has subordinate ids in a mount namespace of the test's own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import machine

NOBODY = 65534
# Most distributions open /dev/net/tun to all users.
AS_NOBODY = f"""
mount --bind "$HOME/ids" /etc/subuid && mount --bind "$HOME/ids" /etc/subgid &&
    mknod -m 666 "$HOME/tun" c 10 200 && mount --bind "$HOME/tun" /dev/net/tun &&
    exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"
"""
CHOSEN = (
    "users_hold or processes_are_limited or limited_or_refused or kill_from_outside or another_user_hides "
    "or outlive_their_parent and None or killed_servers or dockers_capabilities or someone_elses "
    "or public_network or door_outlives"
)


def opening(folders, home):
    """Shell lines that make `folders` reachable for every user, in a mount namespace of their own."""
    views, covers, returns = [], {}, []
    for number, folder in enumerate(folders):
        closed = [path for path in [folder, *folder.parents] if not path.stat().st_mode & 0o001]
        if closed:
            top, view = home / f"top{number}", home / f"view{number}"
            top.mkdir(mode=0o755)
            view.mkdir()
            views.append(["mount", "-t", "overlay", "-o", f"lowerdir={top}:{folder}", "none", view])
            covers[closed[-1]] = ["mount", "-t", "tmpfs", "-o", "mode=755", "none", closed[-1]]
            returns += [["mkdir", "-p", folder], ["mount", "--bind", view, folder]]
    commands = [*views, *covers.values(), *returns, ["cd", machine.ROOT]]
    return "".join(f"{shlex.join(map(str, command))} || exit\n" for command in commands)


def test_an_ordinary_user_with_subordinate_ids():
    machine.require(os.geteuid() == 0, "root, to become another user")
    for program in ("runc", "newuidmap", "setpriv", "slirp4netns"):
        machine.require_program(program)
    # Not in tmp_path, which only its owner can reach.
    home = Path(tempfile.mkdtemp(prefix="taskbay-rootless-"))
    try:
        (home / "ids").write_text("nobody:3000000:65536\n")
        (home / "image").mkdir()
        machine.busybox_rootfs(home / "image")
        os.chown(home, NOBODY, NOBODY)
        tests = ["tests/sandboxes/test_oci.py", "-k", os.environ.get("OCI_TESTS", CHOSEN)]
        pytest = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            f"--basetemp={home}/t",
            *tests,
        ]
        script = opening([machine.ROOT, Path(sys.base_prefix).resolve()], home) + AS_NOBODY
        run = subprocess.run(
            ["unshare", "--mount", "sh", "-c", script, "sh", *pytest],
            cwd=machine.ROOT,
            env={"PATH": os.environ["PATH"], "HOME": str(home), "ROOTS_IMAGE": str(home / "image")},
            capture_output=True,
            text=True,
            check=False,
        )
    finally:
        shutil.rmtree(home)
    assert re.search(r"\n\d+ passed, \d+ deselected in", run.stdout), run.stdout + run.stderr
