"""Builds a Dockerfile with buildx or buildah."""

import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
import tomli
import tomli_w

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, Progress
from taskbay.sandboxes.images.credentials import is_loopback, login_options, registry_of

STOP_SECONDS = 10
_BASES = re.compile(
    r"(?:^\s*FROM\s+(?:--\S+\s+)*|--from=|^\s*ARG\s+\w+=\"?)([^\s\"]+)", re.IGNORECASE | re.MULTILINE
)
_BUILDKIT_ONLY = re.compile(
    r"^\s*(RUN|COPY|ADD)\s(.*<<|.*--(mount|chmod|link)\b)", re.IGNORECASE | re.MULTILINE
)
_STEP = re.compile(r"STEP \d+|#\d+ \[.*\d+/\d+\]")


async def has_buildx() -> bool:
    if not shutil.which("docker"):
        return False
    return (await anyio.run_process(["docker", "buildx", "version"], check=False)).returncode == 0


def needs_buildkit(build: Build) -> bool:
    """The engine's classic builder would fail, or turn a here-document into an empty file."""
    return bool(_BUILDKIT_ONLY.search(_recipe(build)))


async def build_with_buildx(build: Build, tag: str, progress: Progress) -> None:
    """Leaves the image in the engine."""
    command = ["docker", "buildx", "build", "--load", "--progress=plain", f"--tag={tag}"]
    await _run([*command, *_options(build)], build, progress)


async def build_with_buildah(build: Build, storage: Path, archive: Path, progress: Progress) -> None:
    """Writes `archive`. Only the base images stay in `storage`, and the user's own storage is not used."""
    registries = {registry_of(base) for base in (*_BASES.findall(_recipe(build)), *build.args.values())}
    settings, image_id = archive.with_name("registries.conf"), archive.with_name("id")
    settings.write_text(_registry_settings(sorted(filter(is_loopback, registries))))
    env = {"CONTAINERS_REGISTRIES_CONF": str(settings), "TMPDIR": str(archive.parent)}
    # So that not even a killed build leaves a mount. For other users buildah makes a namespace itself.
    private = ["unshare", "--mount"] if os.geteuid() == 0 else []
    buildah = [*private, "buildah", f"--root={storage / 'images'}", f"--runroot={storage / 'run'}"]
    async with login_options(registries) as logins:
        options = [
            "--format=docker",
            "--no-cache",
            "--force-rm",
            f"--iidfile={image_id}",
            *logins,
            *_options(build),
        ]
        await _run([*buildah, "build", *options], build, progress, env)
    built = image_id.read_text().strip().removeprefix("sha256:")
    try:
        await _run([*buildah, "push", built, f"docker-archive:{archive}"], build, progress, env)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.run_process([*buildah, "rmi", built], check=False)


def _recipe(build: Build) -> str:
    return os.fsdecode((build.context / build.dockerfile).read_bytes())


def _options(build: Build) -> list[str]:
    options = [f"--file={build.context / build.dockerfile}"]
    options += [f"--build-arg={name}={value}" for name, value in build.args.items()]
    if build.target:
        options.append(f"--target={build.target}")
    if build.network == "none":
        options.append("--network=none")
    return [*options, str(build.context.absolute())]


def _registry_settings(loopback: Sequence[str]) -> str:
    """The user's own, with what Docker assumes: a short name is Docker Hub's, and loopback needs no TLS."""
    places = (
        os.environ.get("CONTAINERS_REGISTRIES_CONF", ""),
        os.path.expanduser("~/.config/containers/registries.conf"),
        "/etc/containers/registries.conf",
    )
    settings = {}
    if own := next(filter(os.path.isfile, places), None):
        try:
            settings = tomli.loads(Path(own).read_text())
        except ValueError as error:
            raise InfraError(f"{own} cannot be read: {error}") from error
    settings["unqualified-search-registries"] = ["docker.io"]
    listed = settings.setdefault("registry", [])
    known = {registry.get("location") for registry in listed}
    listed += [{"location": host, "insecure": True} for host in loopback if host not in known]
    return tomli_w.dumps(settings)


async def _run(command: list[str], build: Build, progress: Progress, env: Mapping[str, str] = {}) -> None:
    log: deque[str] = deque(maxlen=20)
    process = await anyio.open_process(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, env={**os.environ, **env}
    )
    assert process.stdout
    try:
        with anyio.move_on_after(build.timeout_seconds) as limit:
            async for chunk in process.stdout:
                for line in filter(str.strip, chunk.decode(errors="replace").splitlines()):
                    log.append(line[:500])
                    if _STEP.match(line):
                        progress(f"Building the image: {line[:80]}")
            await process.wait()
    finally:
        with suppress(ProcessLookupError):
            process.terminate()  # A builder that is killed outright leaves its step running.
        with anyio.move_on_after(STOP_SECONDS, shield=True):
            await process.aclose()
    if limit.cancelled_caught or process.returncode:
        how = f"took over {build.timeout_seconds:g} seconds" if limit.cancelled_caught else "failed"
        raise InfraError("\n".join([f"the build of {build.context / build.dockerfile} {how}", *log]))
