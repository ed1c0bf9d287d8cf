"""Fetching programs on this machine. Each registry's own client does it, with the user's settings for it.

The clients check what they download against the registry's digests. No package's own code is run.
"""

import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import anyio
from anyio.to_thread import run_sync
from filelock import AsyncFileLock

from taskbay.model import InfraError, as_text, digest
from taskbay.sandboxes.files import remove_tree

progress_log = logging.getLogger("taskbay.progress")

PYTHON = "3.12"
SITE_PACKAGES = f"lib/python{PYTHON}/site-packages"
_CONDA_CLIENTS = ("micromamba", "mamba", "conda")
_CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_OLDEST_GLIBC = "2.17"


class Package(Protocol):
    """Its `repr` names its content in the cache."""

    def obstacle(self) -> str | None:
        """What this machine lacks to fetch it."""

    async def install(self, folder: Path) -> None:
        """Into a folder of its own in `folder`, which will be moved. Raises `InfraError`."""


@dataclass(frozen=True)
class Npm:
    """One package's files, without its dependencies."""

    name: str
    version: str
    folder: str

    def obstacle(self) -> str | None:
        return None if shutil.which("npm") else "needs npm on this machine: install Node.js"

    async def install(self, folder: Path) -> None:
        (own := folder / self.folder).mkdir()
        options = ["--ignore-scripts", "--loglevel=error", "--no-update-notifier"]
        await _run(
            "npm", "npm", "pack", *options, "--pack-destination", folder, f"{self.name}@{self.version}"
        )
        for archive in folder.glob("*.tgz"):
            await _run("tar", "tar", "-xzof", archive, "--strip-components=1", "-C", own)
            archive.unlink()


@dataclass(frozen=True)
class Pypi:
    """A package with its dependencies, in a Python of its own from conda-forge, for glibc 2.17 or later."""

    name: str
    version: str
    cpu: str
    folder: str

    def obstacle(self) -> str | None:
        if any(map(shutil.which, _CONDA_CLIENTS)):
            return None
        return "needs micromamba, mamba or conda on this machine, to get a Python for the sandbox"

    async def install(self, folder: Path) -> None:
        prefix = folder / self.folder
        conda, packages = next(filter(shutil.which, _CONDA_CLIENTS)), prefix / SITE_PACKAGES
        await _run(
            conda,
            *(conda, "create", "--quiet", "--yes", "--copy", "--prefix", prefix),
            *("--override-channels", "--channel", "conda-forge", "--platform", _CONDA_PLATFORMS[self.cpu]),
            *(f"python={PYTHON}", "pip"),
            CONDA_OVERRIDE_GLIBC=_OLDEST_GLIBC,
        )
        # That Python's pip, run by ours, since this machine may be of another kind and ours may have none.
        await _run(
            "pip",
            *(sys.executable, packages / "pip", "install", "--quiet", "--no-user", "--no-compile"),
            *("--upgrade", "--target", packages, "--only-binary", ":all:", "--python-version", PYTHON),
            *("--platform", f"manylinux2014_{self.cpu}", "--platform", f"manylinux_2_17_{self.cpu}"),
            f"{self.name}=={self.version}",
            PIP_REQUIRE_VIRTUALENV="0",
        )
        # The folder is read-only in the sandbox, so each start would compile it anew. It is for speed alone.
        with suppress(InfraError):
            await _run(
                "compileall",
                *(prefix / "bin" / "python", "-I", "-m", "compileall", "-qq", "-f", "-j0"),
                *("-x", "/site-packages/(.*/tests|pandas|pyarrow|pip)/"),
                *("--invalidation-mode", "unchecked-hash", prefix / "lib" / f"python{PYTHON}"),
            )


class PackageCache:
    """It is among the caches that `taskbay clean` empties."""

    def __init__(self, home: Path) -> None:
        self._root = home / "cache" / "harnesses"

    def folder(self, label: str, packages: Sequence[Package]) -> Path:
        """It exists once all of them are in it."""
        return self._root / f"{label}-{digest(*map(repr, packages))[:12]}"

    def labels(self) -> list[str]:
        folders = (path for path in self._root.glob("*") if path.is_dir() and path.suffix != ".part")
        return sorted({folder.name.rpartition("-")[0] for folder in folders})

    def obstacle(self, label: str, packages: Sequence[Package]) -> str | None:
        if self.folder(label, packages).is_dir():
            return None
        return next(filter(None, (package.obstacle() for package in packages)), None)

    async def fetch(self, label: str, packages: Sequence[Package]) -> Path:
        """Once, however many ask at the same time. Raises `InfraError`."""
        folder = self.folder(label, packages)
        if obstacle := self.obstacle(label, packages):
            raise InfraError(f"{label} {obstacle}")
        try:
            if not folder.is_dir():
                self._root.mkdir(parents=True, exist_ok=True)
                async with AsyncFileLock(f"{folder}.lock"):
                    if not folder.is_dir():
                        progress_log.info("fetching %s", label)
                        await _install(packages, folder)
        except (InfraError, OSError) as error:
            raise InfraError(f"{label} cannot be fetched: {error}") from error
        return folder


async def _install(packages: Sequence[Package], folder: Path) -> None:
    draft = Path(f"{folder}.part")
    await run_sync(remove_tree, draft)  # A process that was killed has left it.
    draft.mkdir()
    try:
        for package in packages:
            await package.install(draft)
        await _run("chmod", "chmod", "-R", "a+rX", draft)  # For an agent that is not root.
        draft.rename(folder)
    finally:
        remove_tree(draft)


async def _run(name: str, *words: str | Path, **variables: str) -> None:
    try:
        result = await anyio.run_process(
            words, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, env=os.environ | variables, check=False
        )
    except OSError as error:
        raise InfraError(f"{name} cannot be run: {error.strerror}") from error
    if result.returncode:
        last_lines = "\n".join(as_text(result.stdout).strip().splitlines()[-8:])
        raise InfraError(f"{name} exited with status {result.returncode}:\n{last_lines}")
