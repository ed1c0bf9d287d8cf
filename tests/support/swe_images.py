"""The images of the SWE tests. `python -m tests.support.swe_images` builds them all ahead of time.

The real instances of `swe/runnable.jsonl` are built from their releases. They are what a user's own image
looks like: no conda, and one commit that is not the row's base. Each family also has a made-up one.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from filelock import FileLock

from tests.support import machine
from tests.support.images import derive

RECIPES = machine.ROOT / "tests" / "swe" / "images"
# The arguments of calc/layout.sh, by family.
LAYOUTS = {
    "swe_bench": "miniconda",
    "swe_bench_multilingual": "go",
    "swe_bench_multimodal": "pictures",
    "swe_gym": "miniconda",
    "swe_bench_pro": "pro /app",
    "swe_rebench": "miniconda",
    "swerebench-v2": "go /calc",
    "r2e": "r2e",
    "multiswe": "multiswe /home/gson",
    "openswe": "conda",
    "scaleswe": "scaleswe /workspace/calc",
    "swelego-real": "conda",
    "swesmith": "swesmith",
    "custom": None,
}
INSTANCES = (
    "marshmallow-code__marshmallow-1359",
    "pallets__flask-4992",
    "pallets__flask-4045",
    "django__django-16527",
    "sympy__sympy-24152",
)

# The bubblewrap of Debian copies the whole folder for each sandbox.
_UNUSED = ("usr/share/*", "usr/lib/*/perl*", "usr/lib/*/gconv", "var/lib/dpkg")


@cache
def image(instance):
    release = json.loads(machine.shared("swe/runnable-envs.json").read_text())[instance]
    return derive(
        instance.partition("__")[2],
        machine.base_image(),
        RECIPES / "release",
        f"sh install.sh {shlex.quote(release['test_command'])}",
        fill=lambda context: _download(release, context),
        inputs=release,
        changes=["ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "WORKDIR /testbed"],
    )


@cache
def made_up(family):
    if layout := LAYOUTS[family]:
        name = f"calc-{layout.split()[0]}"
        changes = ['ENTRYPOINT ["/bin/bash"]'] if family == "swe_bench_pro" else []
        return derive(name, made_up("custom"), RECIPES / "calc", f"bash layout.sh {layout}", changes=changes)
    return derive("calc", machine.base_image(), RECIPES / "calc", "bash install.sh")


def rootfs(instance):
    """The same image as a folder."""
    root = machine.CACHE / f"{instance}-{image(instance).partition(':')[2]}"
    with FileLock(machine.CACHE / f"{instance}.rootfs.lock"):
        if not root.exists():
            container = machine.engine().containers.create(image(instance), network_mode="none")
            draft = Path(tempfile.mkdtemp(dir=machine.CACHE))
            try:
                unpack = ["tar", "-xC", draft, *(f"--exclude={pattern}" for pattern in _UNUSED)]
                subprocess.run(unpack, input=b"".join(container.export()), check=True)
            finally:
                container.remove()
            draft.chmod(0o755)
            draft.rename(root)
    return root


def _pip(*arguments, **variables):
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments, "--no-deps"]
    subprocess.run(command, check=True, env={**os.environ, **variables})


def _build_tools():
    """Pip asks each source release for its name, and would install these anew for every one."""
    folder = machine.CACHE / "build-tools-1"
    with FileLock(machine.CACHE / "build-tools.lock"):
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=machine.CACHE))
            _pip("install", "--no-compile", "--target", draft, "setuptools==70.0.0", "wheel==0.43.0")
            draft.rename(folder)
    return str(folder)


def _download(release, context):
    name = release["sdist"].partition("==")[0]
    options = [f"--python-version={release['python']}", f"--no-binary={name}", "--no-build-isolation"]
    packages = [release["sdist"], *release["requirements"]]
    _pip("download", "--dest", context / "packages", *options, *packages, PYTHONPATH=_build_tools())
    (source,) = (path for path in (context / "packages").iterdir() if path.name.startswith(f"{name}-"))
    source.rename(context / "source.tar.gz")


if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        builds = [pool.map(image, INSTANCES), pool.map(made_up, LAYOUTS), pool.map(rootfs, INSTANCES[:1])]
        print(*(name for names in builds for name in names), sep="\n")
