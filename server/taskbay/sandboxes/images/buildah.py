"""Builds a Dockerfile with buildah, where there is no engine that can.

Here-documents need buildah 1.33 or later. A base that `FROM` names through a variable gets no Docker login.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import anyio
import tomli
import tomli_w

from taskbay.model import InfraError
from taskbay.sandboxes.base import Build, Progress
from taskbay.sandboxes.docker.builder import BuildLog, run_builder
from taskbay.sandboxes.docker.dockerfile import Dockerfile
from taskbay.sandboxes.images.credentials import is_loopback, login_options, registry_of


async def build_with_buildah(build: Build, storage: Path, archive: Path, progress: Progress) -> None:
    """Writes `archive`. Only the base images stay in `storage`, and the user's own storage is not used."""
    registries = set(map(registry_of, Dockerfile(build).bases()))
    log = BuildLog(build, progress)
    settings, image_id = archive.with_name("registries.conf"), archive.with_name("id")
    settings.write_text(_registry_settings(sorted(filter(is_loopback, registries))))
    env = ["env", f"CONTAINERS_REGISTRIES_CONF={settings}", f"TMPDIR={archive.parent}"]
    # So that not even a killed build leaves a mount. For other users buildah makes a namespace itself.
    private = ["unshare", "--mount"] if os.geteuid() == 0 else []
    buildah = [*env, *private, "buildah", f"--root={storage / 'images'}", f"--runroot={storage / 'run'}"]
    async with login_options(registries) as logins:
        options = [
            "--format=docker",
            "--no-cache",
            "--force-rm",
            f"--iidfile={image_id}",
            *logins,
            *_options(build),
        ]
        await run_builder([*buildah, "build", *options], build, log)
    built = image_id.read_text().strip().removeprefix("sha256:")
    try:
        await run_builder([*buildah, "push", built, f"docker-archive:{archive}"], build, log)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.run_process([*buildah, "rmi", built], check=False)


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
