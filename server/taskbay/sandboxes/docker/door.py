"""A door's relay as a container of its own, on the sandbox's network. It needs only the engine's API."""

import io
import json
import os
import re
import secrets
import subprocess
import sys
import tarfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from taskbay.model import InfraError
from taskbay.sandboxes.base import is_native
from taskbay.sandboxes.docker.cache import DOORS, HOME_LABEL
from taskbay.sandboxes.docker.engine import Engine, EngineRefusedError, EngineStream, remove_container
from taskbay.sandboxes.door import program
from taskbay.sandboxes.door.relay import PYTHON_OPTIONS, python_arguments
from taskbay.sandboxes.files import digest

if TYPE_CHECKING:
    from docker import APIClient

IMAGE_VARIABLE = "TASKBAY_DOOR_IMAGE"
PUBLIC_IMAGE = "python:3.13-alpine"
NOBODY = "65534:65534"
# Prints the files that Python reads to run the program in its argument.
LIST_MODULES = """
import sys
exec(open(sys.argv[1]).read(), {"__name__": "relay"})
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", ""), getattr(module, "__cached__", ""), sep="\\n")
print(*(folder for folder in sys.path if folder.endswith("lib-dynload")), sep="\\n")
"""
_obtaining = threading.Lock()


class RelayContainer(EngineStream):
    def __init__(self, engine: Engine, name: str, upgraded: Any) -> None:
        super().__init__(upgraded)
        self._engine = engine
        self._name = name

    async def aclose(self) -> None:
        # Should that fail, it ends with its stdin and the engine removes it.
        with anyio.CancelScope(shield=True), suppress(InfraError):
            await remove_container(self._engine, self._name)
        await super().aclose()


async def start_relay(engine: Engine, container: str, labels: dict[str, str]) -> RelayContainer:
    """`labels` make it part of the sandbox, for whoever reaps that."""
    name = f"{container}-door-{secrets.token_hex(4)}"
    runs_our_programs = sys.platform == "linux" and is_native(
        f"linux/{(await engine.info())['Architecture']}"
    )

    def start(api: "APIClient") -> RelayContainer:
        with _obtaining:
            if runs_our_programs and not os.environ.get(IMAGE_VARIABLE):
                image, python = _own_image(api, labels[HOME_LABEL]), os.path.realpath(sys.executable)
            else:
                image, python = _public_image(api), "python3"
        host = {
            "NetworkMode": f"container:{container}",
            "AutoRemove": True,
            "CapDrop": ["ALL"],
            "ReadonlyRootfs": True,
            "LogConfig": {"Type": "none"},
        }
        config = {
            "Image": image,
            "Entrypoint": [python, *python_arguments()],
            "Cmd": [],
            "User": NOBODY,
            "OpenStdin": True,
            "StdinOnce": True,
            "Healthcheck": {"Test": ["NONE"]},
            "Labels": labels,
            "HostConfig": host,
        }
        api.create_container_from_config(config, name)
        streams = dict.fromkeys(("stdin", "stdout", "stream"), 1)
        relays.append(RelayContainer(engine, name, api.attach_socket(name, streams)))
        api.start(name)
        return relays[0]

    relays: list[RelayContainer] = []
    try:
        try:
            return await engine.call(start)
        except EngineRefusedError as error:
            if "No such image" not in str(error):  # The cache may have evicted it a moment ago.
                raise
            return await engine.call(start)
    except BaseException as error:
        for relay in relays:
            await relay.aclose()
        if isinstance(error, EngineRefusedError):
            advice = f"{IMAGE_VARIABLE} may name any image that has python3"
            raise InfraError(f"the sandbox's door cannot be opened ({error}): {advice}") from error
        raise


def _public_image(api: "APIClient") -> str:
    name = os.environ.get(IMAGE_VARIABLE) or PUBLIC_IMAGE
    if not _has_image(api, name):
        api.pull(name)
    return name


def _own_image(api: "APIClient", home: str) -> str:
    """As much of this machine's Python as the relay needs, so that no registry is asked."""
    files = _python_files()
    tag = digest(home, [(str(path), path.stat().st_mtime_ns) for path in files])
    if not _has_image(api, f"{DOORS}:{tag}"):
        libraries = ":".join(sorted({str(path.parent) for path in files if ".so" in path.name}))
        changes = [f"ENV LD_LIBRARY_PATH={_quoted(libraries)}", f"LABEL {HOME_LABEL}={_quoted(home)}"]
        api.import_image_from_data(_pack(files), DOORS, tag, changes=changes)
    return f"{DOORS}:{tag}"


def _has_image(api: "APIClient", name: str) -> bool:
    from docker.errors import ImageNotFound

    try:
        return bool(api.inspect_image(name))
    except ImageNotFound:
        return False


@cache
def _python_files() -> list[Path]:
    python = os.path.realpath(sys.executable)
    try:
        listing = [python, *PYTHON_OPTIONS, "-c", LIST_MODULES, program.__file__]
        modules = subprocess.check_output(listing, text=True).splitlines()
        binaries = [python, *(module for module in modules if module.endswith(".so"))]
        # It fails for a static program, which needs no library.
        linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        advice = f"set {IMAGE_VARIABLE} to an image that has python3"
        raise InfraError(
            f"this Python cannot be copied for the sandbox's door ({error}): {advice}"
        ) from error
    libraries = re.findall(r"(?m)^\s*(?:\S+ => )?(/.*) \(0x", linked)
    paths = {os.path.normpath(path) for path in (python, *modules, *libraries) if os.path.isabs(path)}
    return sorted(Path(path) for path in paths if os.path.exists(path))


def _pack(files: list[Path]) -> bytes:
    def for_anyone(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.mode, entry.uid, entry.gid = 0o755, 0, 0
        return entry

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
        for path in sorted({*files, *(folder for file in files for folder in file.parents[:-1])}):
            archive.add(path, recursive=False, filter=for_anyone)
    return packed.getvalue()


def _quoted(value: str) -> str:
    """As a Dockerfile reads it."""
    return json.dumps(value, ensure_ascii=False).replace("$", "\\$")
