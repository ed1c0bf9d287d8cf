"""Hands the user's Docker logins to skopeo and buildah, which know nothing of Docker's `credsStore`."""

import base64
import ipaddress
import json
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import anyio.to_thread

from taskbay.model import InfraError


def registry_of(reference: str) -> str:
    host, slash, _ = reference.partition("/")
    if slash and (host == "localhost" or "." in host or ":" in host):
        return host.replace("index.docker.io", "docker.io")
    return "docker.io"


def is_loopback(registry: str) -> bool:
    """Docker asks no TLS of such a registry, and nor do we."""
    host = registry.rpartition(":")[0] or registry
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


@asynccontextmanager
async def login_options(registries: Iterable[str]) -> AsyncIterator[list[str]]:
    """In a file, as any user can see a command line. With no Docker login, the program looks for its own."""
    logins = await anyio.to_thread.run_sync(_logins, registries)
    if not logins:
        yield []
        return
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "auth.json").write_text(json.dumps({"auths": logins}))
        yield [f"--authfile={file}"]


def _logins(registries: Iterable[str]) -> dict[str, dict[str, str]]:
    from docker import auth
    from docker.errors import DockerException

    logins = {}
    for registry in registries:
        try:
            found = auth.load_config().resolve_authconfig(registry) or {}
        except (DockerException, ValueError) as error:
            raise InfraError(f"Docker's login for {registry} cannot be read: {error}") from error
        fields = {name.lower(): value for name, value in found.items()}  # Helpers capitalise them.
        if token := fields.get("identitytoken"):
            logins[registry] = {"auth": base64.b64encode(b"<token>:").decode(), "identitytoken": token}
        elif "password" in fields:
            pair = f"{fields['username']}:{fields['password']}"
            logins[registry] = {"auth": base64.b64encode(pair.encode()).decode()}
    return logins
