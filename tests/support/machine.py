"""What tests need of the machine. Where it is missing they skip, except in CI, where they fail."""

import os
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock
from platformdirs import user_cache_path

from tests.support import extras

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared" / "data"
CACHE = user_cache_path("taskbay-tests", ensure_exists=True)
BASE_IMAGE = "taskbay-test/base:1"
LOOPBACK_ALONE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
BASE_PACKAGES = "python3,python3-pytest,python3-venv,python-is-python3,git,patch,procps"


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_module(name):
    """In CI, this is also what makes the extra that brings it available."""
    extras.declare(name)
    require(find_spec(name), f"the Python package {name}")


def require_program(name):
    require(shutil.which(name), f"the program {name}")
    return shutil.which(name)


def shared(relative):
    """A path under ../shared/data."""
    require((SHARED / relative).exists(), f"../shared/data/{relative}")
    return SHARED / relative


@cache
def _engine():
    import docker

    try:
        client = docker.from_env(timeout=300)
        client.ping()
    except Exception:
        return None
    return client


def engine():
    require(_engine(), "a Docker engine")
    return _engine()


def base_rootfs():
    """A Debian root with Python, pytest and git. Made here, so that tests need no image registry."""
    root = CACHE / "rootfs-1"
    with FileLock(CACHE / "rootfs.lock"):
        if not root.exists():
            require(shutil.which("debootstrap") and os.geteuid() == 0, "debootstrap, as root")
            draft = CACHE / "rootfs.part"
            shutil.rmtree(draft, ignore_errors=True)
            command = ["debootstrap", "--variant=minbase", f"--include={BASE_PACKAGES}", "bookworm", draft]
            subprocess.run(command, check=True, capture_output=True)
            for litter in ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/locale"):
                shutil.rmtree(draft / litter, ignore_errors=True)
            draft.rename(root)
    return root


def base_image():
    """`base_rootfs` as a Docker image."""
    client = engine()
    with FileLock(CACHE / "base-image.lock"):
        if not client.images.list(BASE_IMAGE):
            archive = CACHE / "rootfs.tar"
            subprocess.run(["tar", "-C", base_rootfs(), "-cf", archive, "."], check=True)
            repository, tag = BASE_IMAGE.split(":")
            path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            client.api.import_image(str(archive), repository, tag, changes=[path])
            archive.unlink()
    return BASE_IMAGE


def busybox_rootfs(root):
    """The least that an image can be: no bash, no Python, no GNU programs."""
    busybox = require_program("busybox")
    require(subprocess.run(["ldd", busybox], capture_output=True).returncode, "busybox-static")
    for folder in ("bin", "etc", "tmp", "root"):
        (root / folder).mkdir()
    root.chmod(0o755)
    (root / "tmp").chmod(0o1777)
    shutil.copy(busybox, root / "bin" / "busybox")
    for applet in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / applet).symlink_to("busybox")
    (root / "etc" / "passwd").write_text("root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/tmp:/bin/sh\n")
    return root
